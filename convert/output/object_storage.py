"""OUT in object storage as a destination: what may be replaced there, and the commit."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from convert import text
from convert.errors import ConvertError, DamageError, TakenError, log
from convert.formats import manifest
from convert.formats.base import Format
from convert.formats.manifest import Manifest
from convert.output import swap
from convert.output.bucket import delete_in_turn, foreign
from convert.output.checkpoint import Checkpoint
from convert.output.destination import Destination, put_file, side_files
from convert.output.overwrite import OwnFiles, advice, input_under_url, obstacle
from convert.output.remote_workspace import RemoteWorkspace
from convert.output.workspace import LOCK, RECORD
from convert.paths import PathLike
from convert.plan import Shard
from convert.storage.s3 import in_parallel


class ObjectStorage(Destination):
    """Most shards have been uploaded by the time that they are added."""

    out = Path()

    def __init__(
        self, work: RemoteWorkspace, overwrite: bool, inputs: Sequence[str], begun: bool
    ) -> None:
        self._work, self._overwrite, self._inputs, self._begun = work, overwrite, inputs, begun
        self._bucket, self._target, self._draft = work.bucket, work.bucket.target, work.bucket.draft
        self._uploaded: dict[str, str] = {}
        """The ETag of each object of the new dataset."""
        self._staying = set[str]()
        """The old dataset's objects that belong to the new one as they are."""

    def check(self) -> None:
        if self._target.is_object():
            raise ConvertError(f"{self._work.shown} is an object. Choose another output.")
        if self._begun and self._bucket.lease.shared:
            return  # Or each of a thousand runs would ask about every object of the others.
        if cause := self._obstacle(dict(self._target.objects())):
            raise ConvertError(cause)

    def add(self, kind: Format, shard: Shard, saved: Checkpoint, folder: Path) -> None:
        self._bucket.upload(kind, shard, saved, folder)
        self._uploaded |= saved.uploaded or {}

    def carry(self, new_name: Callable[[str], str | None]) -> None:
        own, present = OwnFiles.listed_in(self._work.published), dict(self._target.objects())
        names = {old: name for old in present if old in own and (name := new_name(old))}
        self._staying = {old for old, name in names.items() if old == name}
        moved = {name: old for old, name in names.items() if old != name}

        def copy(name: str) -> None:
            self._draft.copy(name, self._target, present[moved[name]].size, moved[name])

        in_parallel(copy, moved)
        copies = self._draft.objects()
        self._uploaded |= {name: own.version for name, own in copies if name in moved}

    def commit(
        self, content: Manifest, files: Mapping[str, Iterable[bytes]], mean: PathLike | None = None
    ) -> None:
        bucket, files = self._bucket, side_files(files, content)
        etags = in_parallel(lambda name: bucket.put(name, files[name], self._work.folder), files)
        self._uploaded.update(zip(files, etags, strict=True))
        new = dict(self._draft.objects())
        if fault := bucket.changed(self._uploaded, new):
            raise DamageError(fault)
        old = dict(self._target.objects()) if bucket.is_staged else new
        if cause := self._obstacle(old):
            raise TakenError(f"{cause} The finished shards are kept for --resume.")
        if mean is not None and not put_file(mean, b"".join(files[manifest.MEAN]), self._overwrite):
            raise TakenError(foreign(text.show(mean)))
        # An earlier try's tables would spoil a LevelDB.
        delete_in_turn(self._draft, new.keys() - self._uploaded.keys() - {manifest.NAME})
        swap.publish(bucket, content.encode(), self._staying)
        try:
            self._work.clear()
        except ConvertError as error:
            log.warning(f"the dataset is complete, but {self._work.shown}.partial is left: {error}")

    def _obstacle(self, present: Collection[str]) -> str | None:
        """Why these objects in OUT must stay, and what the user can do."""
        others, shown = set(present), self._work.shown
        if not self._bucket.is_staged:
            others -= self._uploaded.keys()
            others -= self._bucket.made(self._target, others)
        if not others:
            return None
        if self._begun and not self._bucket.is_staged:
            return foreign(self._target.show(min(others)))
        source = input_under_url(self._inputs, self._target.url)
        cause = obstacle(shown, self._overwrite, source, self._is_dataset, self._inner(others))
        return cause and f"{cause} {advice(self._overwrite)}"

    def _is_dataset(self) -> bool:
        return bool(manifest.read(self._work.dataset)) or swap.is_under_way(self._bucket)

    def _inner(self, names: Iterable[str]) -> Iterator[str]:
        """The other datasets and runs among these objects."""
        for inner, _, file in sorted(name.rpartition("/") for name in names if "/" in name):
            unfinished = inner.endswith(".partial") and file in (LOCK, RECORD)
            folder = self._work.dataset / inner
            if unfinished or (file == manifest.NAME and manifest.is_ours(folder)):
                yield self._target.show(inner)
