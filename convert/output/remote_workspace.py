"""OUT.partial in object storage, and the local folder in which its shards are built.

The objects alone decide what has been done. The local folder only saves converting an unfinished
shard again, and is cleared unless it belongs to the same work.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from convert import text
from convert.dataset import remote
from convert.errors import ConvertError, DamageError, UsageError
from convert.formats import manifest
from convert.formats.manifest import Manifest
from convert.output.lease import Lease
from convert.output.swap import Swap, delete_in_turn, read_manifest
from convert.output.workspace import LOCK, RECORD, REPLACED, Workspace, scratch_name
from convert.paths import PathLike
from convert.storage.s3 import Head, Prefix, in_parallel
from convert.system import disk


class RemoteWorkspace(Workspace):
    """Holds the lease on an s3:// OUT, and knows which objects its work has made."""

    def __init__(self, out: PathLike, scratch: PathLike | None, retry_seconds: float) -> None:
        url = os.fspath(out).rstrip("/")
        parts = url.removeprefix("s3://").split("/")
        if len(parts) < 2 or {"", ".", ".."} & set(parts) or text.without_secrets(url) != url:
            raise UsageError(
                f"OUT is {text.show(out)}. Name a folder in a bucket, such as s3://bucket/train."
            )
        name = scratch_name(f"{os.getuid()} {url}".encode())
        super().__init__(Path(scratch or tempfile.gettempdir(), name))
        self.shown = text.show(url)
        self.lease = Lease(Prefix(f"{url}.partial", retry_seconds), self.shown, retry_seconds)
        self.target = Prefix(url, retry_seconds, self.lease.check)
        self.partial = Prefix(f"{url}.partial", retry_seconds, self.lease.check)
        self.swap = Swap(self.target, self.partial, self.draft.name)
        self.mark: dict[str, str] = {}
        """The metadata of each object that this work makes. Empty until it has begun."""

    def __enter__(self) -> Self:
        with disk.writing(self.folder):
            disk.make_folder(self.folder.parent)
            self.folder.mkdir(0o700, exist_ok=True)
        if not self.folder.is_dir() or self.folder.lstat().st_uid not in (0, os.getuid()):
            raise ConvertError(f"{text.show(self.folder)} is another user's. Give --scratch.")
        with contextlib.ExitStack() as undo:
            super().__enter__()
            undo.push(super().__exit__)
            names = {name for name, _ in self.partial.objects()}
            if names and names.isdisjoint((LOCK, RECORD, REPLACED)):
                raise ConvertError(f"{self.partial.show()} is in the way, and is not ours.")
            # Whoever last held the local lock has ended, since we hold it now.
            self.lease.acquire(dead_holder=(self.folder / LOCK).read_text())
            undo.callback(self.lease.release)
            (self.folder / LOCK).write_text(self.lease.holder)
            self._fetch_record()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not self.shards.exists():  # The work was not taken up here, so no trace of it stays.
            self.mark = {}
            (self.folder / RECORD).unlink(missing_ok=True)
        self._undo.__exit__(kind, error, traceback)

    @property
    def kept_in(self) -> str:
        return f"{self.partial.show()} and {text.show(self.folder)}"

    @property
    def is_staged(self) -> bool:
        """Whether the shards wait in OUT.partial, because OUT holds a dataset that they replace."""
        return self.mark.get("staged") == "yes"

    def has_output(self) -> bool:
        return False  # Nothing is published on the local disk.

    def has_dataset(self) -> bool:
        return remote.is_ours(self.target)

    @cached_property
    def published(self) -> Manifest:
        if (content := read_manifest(self.target)) is None:
            raise DamageError(f"{self.target.show(manifest.NAME)} is missing.")
        return content

    def check_published(self) -> None:
        with remote.opened(self.target) as dataset:
            dataset.check_present()

    def read_published(self, name: str) -> bytes:
        if (content := self.target.read(name)) is None:
            raise DamageError(f"{self.target.show(name)} is missing.")
        return content

    def scratch(self, chosen: PathLike | None) -> Path:
        """The whole local folder already lies in the chosen one."""
        return super().scratch(None)

    def begin(self, record: dict[str, Any] | None) -> None:
        assert record
        self.swap.check_dispensable()
        super().begin(None)
        staged = record["overwrite"] and any(self.target.objects())
        self.mark = {"run": record["id"], "staged": "yes" if staged else "no"}
        self.amend(record)

    def amend(self, record: dict[str, Any]) -> None:
        super().amend(record)
        self.partial.write(RECORD, (self.folder / RECORD).read_bytes(), self.mark)

    def made(self, place: Prefix, names: Iterable[str]) -> set[str]:
        """Those of these objects that this work has made."""
        names = list(names) if self.mark else []
        heads = zip(names, in_parallel(place.head, names), strict=True)
        return {name for name, head in heads if head and self.is_own(head)}

    def is_own(self, head: Head) -> bool:
        return head.metadata.get("run") == self.mark["run"]

    def clear(self) -> None:
        """The record goes last, so that the next run can complete this."""
        super().clear()
        if not self.mark:
            return
        try:
            if self._is_published():
                self.partial.delete([REPLACED])
            elif not self.is_staged:
                delete_in_turn(self.target, self.made(self.target, dict(self.target.objects())))
            for place in (self.partial / self.shards.name, self.partial / self.draft.name):
                place.delete(dict(place.objects()))
            self.partial.delete([RECORD])
        finally:
            self.mark = {}

    def _is_published(self) -> bool:
        return bool(self.made(self.target, [manifest.NAME]))

    def _fetch_record(self) -> None:
        head, local = self.partial.head(RECORD), self.folder / RECORD
        record = self.partial.read(RECORD)
        with disk.writing(self.folder):
            if not local.exists() or local.read_bytes() != record:
                self.clear()
            if head and record is not None:
                self.mark = {"run": "unknown"} | head.metadata
                disk.replace(local, record)
                if self.is_staged and not self._is_published():
                    self.swap.recover(self.mark)
                if self._is_published():
                    self.clear()
