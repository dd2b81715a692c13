"""OUT in object storage: the lease, the run's record, what may be replaced, and the commit.

The objects alone decide what has been done. The local folder only saves converting an unfinished
shard again, and is cleared unless it belongs to the same work.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from convert import text
from convert.errors import ConvertError, DamageError, TakenError, log
from convert.formats import manifest
from convert.formats.base import Format
from convert.formats.manifest import Manifest
from convert.output import layout, state, swap
from convert.output.bucket import Bucket, delete_in_turn, foreign
from convert.output.checkpoint import Checkpoint
from convert.output.layout import APPENDS, DRAFT, HELD_OUT, LOCK, RECORD, REPLACED, SEEN, SHARDS
from convert.output.overwrite import OwnFiles, advice, obstacle
from convert.output.publisher import Publisher, put_file, side_files
from convert.paths import PathLike
from convert.plan import Shard
from convert.storage.remote_path import RemotePath
from convert.system import disk
from convert.system.threads import in_parallel


class ObjectStorage(Publisher):
    """A run of `only_shard` has a folder of its own, and holds the lease only while it makes
    something that all such runs need."""

    bucket: Bucket

    def __init__(
        self, out: PathLike, scratch: PathLike | None, retry_seconds: float, only_shard: int | None
    ) -> None:
        self.bucket = bucket = Bucket(out, retry_seconds, shared=only_shard is not None)
        self._lease, self._target, self._partial = bucket.lease, bucket.target, bucket.partial
        owner = f"{os.getuid()} {bucket.target.url}"
        owner += "" if only_shard is None else f" {only_shard}"
        parent = os.path.realpath(scratch or tempfile.gettempdir())
        folder = Path(parent, f"{layout.scratch_name(owner.encode())}.partial")
        dataset, common = RemotePath(bucket.target.url), RemotePath(bucket.partial.url)
        super().__init__(bucket.shown, dataset, common, folder)
        self._uploaded: dict[str, str] = {}
        """The ETag of each object of the new dataset."""
        self._staying = set[str]()
        """The old dataset's objects that belong to the new one as they are."""

    def make_folder(self) -> None:
        disk.make_folder(self.folder.parent)
        self.folder.mkdir(0o700, exist_ok=True)
        if not self.folder.is_dir() or self.folder.lstat().st_uid not in (0, os.getuid()):
            raise ConvertError(f"{text.show(self.folder)} is another user's. Give --scratch.")

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        names = {name for name, _ in self._partial.objects() if not name.startswith(SEEN)}
        if names and names.isdisjoint((LOCK, RECORD, REPLACED)):
            raise ConvertError(f"{self._partial.show()} is in the way, and is not ours.")
        # Whoever last held the local lock has ended, since we hold it now.
        self._lease.dead_holder = (self.folder / LOCK).read_text()
        if self._lease.shared:
            self._lease.acquire_unless(self._may_join)
        else:
            self._lease.acquire()
        is_uploaded = False
        try:
            (self.folder / LOCK).write_text(self._lease.holder)
            self._fetch_record()
            yield
            is_uploaded = self._lease.shared
        finally:
            # If the work was not taken up here, or is all uploaded, no trace of it stays.
            if is_uploaded or not (self.folder / SHARDS).exists():
                (self.folder / RECORD).unlink(missing_ok=True)
            self._lease.release()

    def begin(self, record: dict[str, Any]) -> None:
        bucket = self.bucket
        self._lease.acquire()
        if swap.is_under_way(bucket) and any(bucket.staged.objects()):  # The only dataset left?
            raise ConvertError(
                f"an earlier run had begun to replace {self.shown}, and its shards are in "
                f"{bucket.staged.show()}. Run that command with --resume, or delete those shards."
            )
        self.clear()
        staged = record["overwrite"] and any(self._target.objects())
        bucket.mark = {"run": record["id"], "staged": "yes" if staged else "no"}
        bucket.mark |= {"grows": "yes"} if APPENDS in record else {}
        self.amend(record)
        if staged:  # A store that cannot copy must not show that only once all is converted.
            bucket.checkpoints.copy(RECORD, self._partial, 0)

    def amend(self, record: dict[str, Any]) -> None:
        self._partial.write(RECORD, state.head(record, b""), self.bucket.mark)

    def clear(self) -> None:
        """The record goes last, so that the next run can complete this."""
        if not (bucket := self.bucket).mark:
            return
        try:
            if swap.is_published(bucket):
                self._partial.delete([REPLACED])
            elif not bucket.is_staged:
                present = dict(self._target.objects())
                delete_in_turn(self._target, bucket.made(self._target, present))
            ours = f"{SHARDS}/", f"{DRAFT}/", SEEN
            names = (name for name, _ in self._partial.objects())
            self._partial.delete([n for n in names if n.startswith(ours) or n == HELD_OUT])
            self._partial.delete([RECORD])
        finally:
            bucket.mark = {}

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

    def _check(self, begun: bool) -> None:
        if self._target.is_object():
            raise ConvertError(f"{self.shown} is an object. Choose another output.")
        if begun and self.bucket.lease.shared:
            return  # Or each of a thousand runs would ask about every object of the others.
        if cause := self._obstacle(dict(self._target.objects()), begun):
            raise ConvertError(cause)

    def add(self, kind: Format, shard: Shard, saved: Checkpoint, folder: Path) -> None:
        self.bucket.upload(kind, shard, saved, folder)
        self._uploaded |= saved.uploaded or {}

    def carry(self, new_name: Callable[[str], str | None]) -> None:
        own, present = OwnFiles.listed_in(self.published), dict(self._target.objects())
        names = {old: name for old in present if old in own and (name := new_name(old))}
        self._staying = {old for old, name in names.items() if old == name}
        moved = {name: old for old, name in names.items() if old != name}

        def copy(name: str) -> None:
            self.bucket.draft.copy(name, self._target, present[moved[name]].size, moved[name])

        in_parallel(copy, moved)
        copies = self.bucket.draft.objects()
        self._uploaded |= {name: own.version for name, own in copies if name in moved}

    def commit(
        self, content: Manifest, files: Mapping[str, Iterable[bytes]], mean: PathLike | None = None
    ) -> None:
        bucket, files = self.bucket, side_files(files, content)
        etags = in_parallel(lambda name: bucket.put(name, files[name], self.folder), files)
        self._uploaded.update(zip(files, etags, strict=True))
        new = dict(self.bucket.draft.objects())
        if fault := bucket.changed(self._uploaded, new):
            raise DamageError(fault)
        old = dict(self._target.objects()) if bucket.is_staged else new
        if cause := self._obstacle(old, begun=True):
            raise TakenError(f"{cause} The finished shards are kept for --resume.")
        if mean is not None and not put_file(mean, b"".join(files[manifest.MEAN]), self._overwrite):
            raise TakenError(foreign(text.show(mean)))
        # An earlier try's tables would spoil a LevelDB.
        delete_in_turn(self.bucket.draft, new.keys() - self._uploaded.keys() - {manifest.NAME})
        swap.publish(bucket, content.encode(), self._staying)
        self._has_published = True
        try:
            self.clear()
        except ConvertError as error:
            log.warning(f"the dataset is complete, but {self.shown}.partial is left: {error}")

    def _obstacle(self, present: Collection[str], begun: bool) -> str | None:
        """Why these objects in OUT must stay, and what the user can do."""
        others = set(present)
        if not self.bucket.is_staged:
            others -= self._uploaded.keys()
            others -= self.bucket.made(self._target, others)
        if not others:
            return None
        if begun and not self.bucket.is_staged:
            return foreign(self._target.show(min(others)))
        is_swapping = self._overwrite and swap.is_under_way(self.bucket)
        cause = obstacle(
            self.dataset, self.shown, others, self._overwrite, self._inputs, is_swapping
        )
        return cause and f"{cause} {advice(self._overwrite)}"

    def _may_join(self) -> bool:
        """Whether the work has begun, and is not being published."""
        record, published = self._partial.head(RECORD), self._target.head(manifest.NAME)
        if not record or self._partial.head(REPLACED):
            return False
        return not published or published.metadata.get("run") != record.metadata.get("run")

    def _fetch_record(self) -> None:
        if head := self._partial.head(RECORD):
            self.bucket.mark = {"run": "unknown"} | head.metadata
            swap.recover(self.bucket)
            if swap.is_published(self.bucket):
                self.clear()
        record, local = self._partial.read(RECORD) if head else None, self.folder / RECORD
        if not local.exists() or local.read_bytes() != record:
            layout.clear(self.folder)
        if record is not None:
            disk.replace(local, record)
