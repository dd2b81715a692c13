"""The local folder in which the shards of an s3:// OUT are built, kept in step with OUT.partial.

The objects alone decide what has been done. The folder only saves converting an unfinished shard
again, and is cleared unless it belongs to the same work.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from convert import text
from convert.errors import ConvertError
from convert.formats import manifest
from convert.output import swap
from convert.output.bucket import Bucket, delete_in_turn
from convert.output.workspace import (
    APPENDS,
    DRAFT,
    LOCK,
    RECORD,
    REPLACED,
    SEEN,
    SHARDS,
    Workspace,
    scratch_name,
)
from convert.paths import PathLike
from convert.storage.remote_path import RemotePath
from convert.system import disk


class RemoteWorkspace(Workspace):
    """Holds the lease. A run of `only_shard` has a folder of its own, and holds the lease only
    while it makes something that all such runs need."""

    def __init__(
        self, out: PathLike, scratch: PathLike | None, retry_seconds: float, only_shard: int | None
    ) -> None:
        self.bucket = Bucket(out, retry_seconds, shared=only_shard is not None)
        self._lease, self._partial = self.bucket.lease, self.bucket.partial
        owner = f"{os.getuid()} {self.bucket.target.url}"
        owner += "" if only_shard is None else f" {only_shard}"
        super().__init__(Path(scratch or tempfile.gettempdir(), scratch_name(owner.encode())))
        self.shown, self.dataset = self.bucket.shown, RemotePath(self.bucket.target.url)
        self.common = RemotePath(self._partial.url)

    def __enter__(self) -> Self:
        with disk.writing(self.folder):
            disk.make_folder(self.folder.parent)
            self.folder.mkdir(0o700, exist_ok=True)
        if not self.folder.is_dir() or self.folder.lstat().st_uid not in (0, os.getuid()):
            raise ConvertError(f"{text.show(self.folder)} is another user's. Give --scratch.")
        with contextlib.ExitStack() as undo:
            super().__enter__()
            undo.push(super().__exit__)
            names = {name for name, _ in self._partial.objects() if not name.startswith(SEEN)}
            if names and names.isdisjoint((LOCK, RECORD, REPLACED)):
                raise ConvertError(f"{self._partial.show()} is in the way, and is not ours.")
            # Whoever last held the local lock has ended, since we hold it now.
            self._lease.dead_holder = (self.folder / LOCK).read_text()
            if self._lease.shared:
                self._lease.acquire_unless(self._may_join)
            else:
                self._lease.acquire()
            undo.callback(self._lease.release)
            (self.folder / LOCK).write_text(self._lease.holder)
            self._fetch_record()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        # If the work was not taken up here, or is all uploaded, no trace of it stays.
        if not self.shards.exists() or (self._lease.shared and not error):
            self.bucket.mark = {}
            (self.folder / RECORD).unlink(missing_ok=True)
        self._undo.__exit__(kind, error, traceback)

    @contextlib.contextmanager
    def turn(self, made: Path) -> Iterator[None]:
        if not self._lease.shared:
            yield
            return
        theirs = self.common / made.name
        self._lease.acquire_unless(theirs.is_file)
        if not made.exists() and theirs.is_file():
            with disk.writing(self.folder):
                disk.replace(made, theirs.read_bytes())
        yield
        # Without its record, the work has been published meanwhile.
        if made.exists() and not theirs.is_file() and self._partial.head(RECORD):
            self._partial.write(made.name, made.read_bytes(), self.bucket.mark)
        self._lease.release()

    @property
    def kept_in(self) -> str:
        return f"{self._partial.show()} and {text.show(self.folder)}"

    def scratch(self, chosen: PathLike | None) -> Path:
        """The whole local folder already lies in the chosen one."""
        return super().scratch(None)

    def begin(self, record: dict[str, Any] | None) -> None:
        assert record
        bucket = self.bucket
        self._lease.acquire()
        if swap.is_under_way(bucket) and any(bucket.staged.objects()):  # The only dataset left?
            raise ConvertError(
                f"an earlier run had begun to replace {self.shown}, and its shards are in "
                f"{bucket.staged.show()}. Run that command with --resume, or delete those shards."
            )
        super().begin(None)
        staged = record["overwrite"] and any(bucket.target.objects())
        bucket.mark = {"run": record["id"], "staged": "yes" if staged else "no"}
        bucket.mark |= {"grows": "yes"} if APPENDS in record else {}
        self.amend(record)
        if staged:  # A store that cannot copy must not show that only once all is converted.
            bucket.checkpoints.copy(RECORD, self._partial, 0)

    def amend(self, record: dict[str, Any]) -> None:
        super().amend(record)
        self._partial.write(RECORD, (self.folder / RECORD).read_bytes(), self.bucket.mark)

    def clear(self) -> None:
        """The record goes last, so that the next run can complete this."""
        super().clear()
        if not (bucket := self.bucket).mark:
            return
        try:
            if swap.is_published(bucket):
                self._partial.delete([REPLACED])
            elif not bucket.is_staged:
                present = dict(bucket.target.objects())
                delete_in_turn(bucket.target, bucket.made(bucket.target, present))
            ours = f"{SHARDS}/", f"{DRAFT}/", SEEN
            names = (name for name, _ in self._partial.objects())
            self._partial.delete([n for n in names if n.startswith(ours) or n == self.hashes.name])
            self._partial.delete([RECORD])
        finally:
            bucket.mark = {}

    def _may_join(self) -> bool:
        """Whether the work has begun, and is not being published."""
        record, published = self._partial.head(RECORD), self.bucket.target.head(manifest.NAME)
        if not record or self._partial.head(REPLACED):
            return False
        return not published or published.metadata.get("run") != record.metadata.get("run")

    def _fetch_record(self) -> None:
        head, local = self._partial.head(RECORD), self.folder / RECORD
        record = self._partial.read(RECORD)
        with disk.writing(self.folder):
            if not local.exists() or local.read_bytes() != record:
                self.clear()
            if head and record is not None:
                self.bucket.mark = {"run": "unknown"} | head.metadata
                disk.replace(local, record)
                swap.recover(self.bucket)
                if swap.is_published(self.bucket):
                    self.clear()
