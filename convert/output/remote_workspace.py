"""OUT.partial in object storage, and the local folder in which its shards are built.

The objects alone decide what has been done. The local folder only saves converting an unfinished
shard again, and is cleared unless it belongs to the same work.

Replacing a dataset takes many requests, and OUT is no dataset in between. So the staged one first
gets its manifest, and stays whole until OUT is. The next run completes an interrupted swap first.
A dataset that grows keeps its shards in place, and its old manifest until the new one replaces it.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from convert import text
from convert.dataset import remote
from convert.errors import ConvertError, DamageError, UsageError, log
from convert.formats import manifest
from convert.formats.manifest import Manifest
from convert.output.destination import TakenError
from convert.output.lease import Lease
from convert.output.overwrite import OwnFiles, spare_name, warn_of_renaming
from convert.output.workspace import APPENDS, LOCK, RECORD, REPLACED, Workspace, scratch_name
from convert.paths import PathLike
from convert.storage.s3 import ConflictError, Head, Prefix, in_parallel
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
        self.staged = self.partial / self.draft.name
        self.checkpoints = self.partial / self.shards.name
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

    def read_manifest(self) -> Manifest | None:
        with tempfile.TemporaryDirectory(prefix="convert-") as folder:
            Path(folder, manifest.NAME).write_bytes(self.target.read(manifest.NAME) or b"{}")
            try:
                return manifest.read(Path(folder))
            except ConvertError as error:
                raise ConvertError(str(error).replace(text.show(folder), self.shown)) from None

    def check_published(self) -> None:
        with remote.opened(self.target) as dataset:
            dataset.check_present()

    def read_published(self, name: str) -> bytes:
        return _read(self.target, name)

    def scratch(self, chosen: PathLike | None) -> Path:
        """The whole local folder already lies in the chosen one."""
        return super().scratch(None)

    def begin(self, record: dict[str, Any] | None) -> None:
        assert record
        if self.is_in_swap() and any(self.staged.objects()):  # They may be the only dataset left.
            raise ConvertError(
                f"an earlier run had begun to replace {self.shown}, and its shards are in "
                f"{self.staged.show()}. Run that command with --resume, or delete those shards."
            )
        super().begin(None)
        staged = record["overwrite"] and any(self.target.objects())
        self.mark = {"run": record["id"], "staged": "yes" if staged else "no"}
        self.mark |= {"grows": "yes"} if APPENDS in record else {}
        self.amend(record)
        if staged:  # A store that cannot copy must not show that only once all is converted.
            self.checkpoints.copy(RECORD, self.partial, 0)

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

    def is_in_swap(self) -> bool:
        """Whether a swap has taken the old dataset's manifest, and not yet written the new."""
        return self.partial.head(REPLACED) is not None and self.target.head(manifest.NAME) is None

    def publish(self, content: bytes, staying: set[str]) -> None:
        """Make the uploaded shards appear as OUT. `content` is their manifest."""
        if self.is_staged:
            self._begin_swap(content, staying)
            self._complete_swap()
        else:
            self._write_manifest(content)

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
            for place in (self.checkpoints, self.staged):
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
                if "grows" in self.mark and self.partial.head(REPLACED):
                    log.info(f"Completing the interrupted swap at {self.shown}.")
                    self._complete_swap()
                elif self.is_staged and self.is_in_swap() and remote.is_ours(self.staged):
                    self._recover_swap()
                if self._is_published():
                    self.clear()

    def _begin_swap(self, content: bytes, staying: set[str]) -> None:
        """REPLACED gets the objects that belong to either dataset. The user's are set aside."""
        self.staged.write(manifest.NAME, content, self.mark)
        present, new = dict(self.target.objects()), dict(self.staged.objects())
        if replaced := self.read_manifest():
            old = set(filter(OwnFiles.listed_in(replaced).__contains__, present))
        else:
            old = self._swapped_names()
        for name in sorted(present.keys() & new.keys() - old):
            spare = spare_name(name, present.__contains__)
            self.target.copy(spare, self.target, present[name].size, name)
            warn_of_renaming(self.target.show(name), spare)
        self.partial.write(REPLACED, json.dumps(sorted({*old, *new} - staying)).encode())

    def _complete_swap(self) -> None:
        content, new = _read(self.staged, manifest.NAME), dict(self.staged.objects())
        del new[manifest.NAME]
        if not (grows := "grows" in self.mark):
            self.target.delete([manifest.NAME])
        in_parallel(lambda name: self.target.copy(name, self.staged, new[name].size), new)
        if grows:
            self.target.write(manifest.NAME, content, self.mark)
        present = {name for name, _ in self.target.objects()}
        delete_in_turn(self.target, present & self._swapped_names() - new.keys() - {manifest.NAME})
        if not grows:
            self._write_manifest(content)

    def _recover_swap(self) -> None:
        with contextlib.suppress(DamageError):  # --resume converts what the staged one has lost.
            with remote.opened(self.staged) as dataset:
                dataset.check_present()
            log.info(f"Completing the interrupted swap at {self.shown}.")
            self._complete_swap()

    def _swapped_names(self) -> set[str]:
        """The names in REPLACED. If that is damaged, no object is deleted."""
        with contextlib.suppress(ValueError, TypeError):
            return set(json.loads(self.partial.read(REPLACED) or b"[]"))
        return set()

    def _write_manifest(self, content: bytes) -> None:
        try:
            self.target.write(manifest.NAME, content, self.mark, IfNoneMatch="*")
        except ConflictError:
            if not self._is_published():  # It may be our own, whose answer was lost.
                raise TakenError(foreign(self.target.show(manifest.NAME))) from None


def _read(place: Prefix, name: str) -> bytes:
    if (content := place.read(name)) is None:
        raise DamageError(f"{place.show(name)} is missing.")
    return content


def delete_in_turn(place: Prefix, names: Iterable[str]) -> None:
    """One at a time, so that a run that is suspended has no others waiting to be sent.

    They would reach the server after its lease had lapsed, and delete another run's objects.
    """
    for name in sorted(names):
        place.delete([name])


def foreign(shown: str) -> str:
    return (
        f"{shown} is in the way, and this conversion did not write it. Move it away, and run the "
        "same command with --resume."
    )
