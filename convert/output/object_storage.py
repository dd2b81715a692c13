"""OUT in object storage. Each shard is uploaded once it is finished, and the manifest commits them.

Objects cannot be renamed, so shards go straight to OUT. Where that holds a dataset, they wait in
OUT.partial, and are copied over it at the end.
"""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from posixpath import normpath

from convert import text
from convert.dataset import remote
from convert.errors import ConvertError, DamageError, log
from convert.formats import manifest
from convert.formats.base import Format
from convert.formats.manifest import Manifest
from convert.output import attempts, checkpoint
from convert.output.checkpoint import STORE, Checkpoint
from convert.output.destination import Destination, TakenError, put_file, side_files
from convert.output.overwrite import OwnFiles, advice, input_under_url, obstacle
from convert.output.remote_workspace import RemoteWorkspace, delete_in_turn, foreign
from convert.output.shard import HASHES, skipped_rows
from convert.output.workspace import LOCK, RECORD
from convert.paths import PathLike
from convert.plan import Shard
from convert.storage.s3 import ConflictError, Listed, in_parallel
from convert.system import disk

_MOST_CONFLICTS = 3


class ObjectStorage(Destination):
    """A shard counts as uploaded once its checkpoint, which names its objects, is there too."""

    out = Path()
    takes_shards_early = True

    def __init__(
        self, work: RemoteWorkspace, overwrite: bool, inputs: Sequence[str], begun: bool
    ) -> None:
        self._work, self._overwrite, self._inputs, self._begun = work, overwrite, inputs, begun
        self._target, self._checkpoints = work.target, work.checkpoints
        self._draft = work.staged if work.is_staged else work.target
        self._uploaded: dict[str, str] = {}
        """The ETag of each object of the new dataset."""
        self._staying = set[str]()
        """The old dataset's objects that belong to the new one as they are."""

    def check(self) -> None:
        if self._target.is_object():
            raise ConvertError(f"{self._work.shown} is an object. Choose another output.")
        if cause := self._obstacle(dict(self._target.objects())):
            raise ConvertError(cause)

    def recover(self) -> None:
        for home in list(self._work.shards.iterdir()):
            if checkpoint.load(attempts.current(home)).uploaded:
                shutil.rmtree(home)
        present = dict(self._draft.objects())
        names = (name.partition("/") for name, _ in self._checkpoints.objects())
        homes = [home for home, _, file in names if home.isdigit() and file == checkpoint.NAME]
        for fault in filter(None, in_parallel(lambda home: self._fetch(home, present), homes)):
            log.warning(f"{fault} That shard is converted again.")

    def add(self, kind: Format, shard: Shard, saved: Checkpoint, folder: Path) -> None:
        if saved.uploaded is None:
            store, home = folder / STORE, folder.parent.name
            extra = kind.shard_files(shard, store, saved.finished)
            etags = {name: self._put(name, data) for name, data in extra.items()}
            for own in saved.own_files(store):
                name = normpath(f"{shard.path}/{own}")
                etags[name] = self._upload(name, store / own)
            saved.uploaded = etags
            checkpoint.save(folder, saved)
            if saved.skipped_bytes:
                self._checkpoints.write(f"{home}/{manifest.SKIPPED}", skipped_rows(folder, saved))
            if (folder / HASHES).exists():
                self._checkpoints.write(f"{home}/{HASHES}", (folder / HASHES).read_bytes())
            stored = (folder / checkpoint.NAME).read_bytes()
            self._checkpoints.write(f"{home}/{checkpoint.NAME}", stored)
            shutil.rmtree(store)
        self._uploaded.update(saved.uploaded)

    def carry(self, new_name: Callable[[str], str | None]) -> None:
        own, present = OwnFiles.listed_in(self._work.published), dict(self._target.objects())
        names = {old: name for old in present if old in own and (name := new_name(old))}
        self._staying = {old for old, name in names.items() if old == name}
        moved = {name: old for old, name in names.items() if old != name}

        def copy(name: str) -> None:
            self._draft.copy(name, self._target, present[moved[name]].size, moved[name])

        in_parallel(copy, moved)
        self._uploaded |= {name: own.etag for name, own in self._draft.objects() if name in moved}

    def commit(
        self, content: Manifest, files: Mapping[str, Iterable[bytes]], mean: PathLike | None = None
    ) -> None:
        whole = {name: b"".join(pieces) for name, pieces in side_files(files, content).items()}
        etags = in_parallel(lambda name: self._put(name, whole[name]), whole)
        self._uploaded.update(zip(whole, etags, strict=True))
        new = dict(self._draft.objects())
        if fault := self._changed(self._uploaded, new):
            raise DamageError(fault)
        old = dict(self._target.objects()) if self._work.is_staged else new
        if cause := self._obstacle(old):
            raise TakenError(f"{cause} The finished shards are kept for --resume.")
        if mean is not None and not put_file(mean, whole[manifest.MEAN], self._overwrite):
            raise TakenError(foreign(text.show(mean)))
        # An earlier try's tables would spoil a LevelDB.
        delete_in_turn(self._draft, new.keys() - self._uploaded.keys() - {manifest.NAME})
        self._work.publish(content.encode(), self._staying)
        try:
            self._work.clear()
        except ConvertError as error:
            log.warning(f"the dataset is complete, but {self._work.shown}.partial is left: {error}")

    def _put(self, name: str, data: bytes) -> str:
        file = self._work.scratch(None) / "uploads" / name
        disk.make_folder(file.parent)
        file.write_bytes(data)
        etag = self._upload(name, file)
        file.unlink()
        return etag

    def _upload(self, name: str, file: Path) -> str:
        """It replaces no object but one of this work. Returns the ETag."""
        for _ in range(_MOST_CONFLICTS):
            found = self._draft.head(name)
            if found and not self._work.is_own(found):
                raise TakenError(foreign(self._draft.show(name)))
            try:
                with disk.busy:
                    self._draft.upload(name, file, self._work.mark, replace=found is not None)
            except ConflictError:
                continue
            if (found := self._draft.head(name)) is None:
                raise DamageError(f"{self._draft.show(name)} is missing just after its upload.")
            return found.etag
        raise ConvertError(f"the store refuses each conditional write of {self._draft.show(name)}.")

    def _fetch(self, name: str, present: Mapping[str, Listed]) -> str | None:
        """Put an uploaded shard's checkpoint in its working folder, or say why it is of no use."""
        home = self._work.shards / name
        shutil.rmtree(home, ignore_errors=True)
        folder = attempts.current(home)
        folder.mkdir(parents=True)
        for file in (manifest.SKIPPED, HASHES, checkpoint.NAME):
            (folder / file).write_bytes(self._checkpoints.read(f"{name}/{file}") or b"")
        try:
            fault = self._changed(checkpoint.load(folder).uploaded or {}, present)
        except DamageError:
            fault = f"{self._checkpoints.show(f'{name}/{checkpoint.NAME}')} is damaged."
        if fault:
            shutil.rmtree(home)
        return fault

    def _changed(self, etags: Mapping[str, str], present: Mapping[str, Listed]) -> str | None:
        for name, etag in etags.items():
            if name not in present:
                return f"{self._draft.show(name)} is missing."
            if present[name].etag.strip('"') != etag.strip('"'):
                return f"{self._draft.show(name)} has changed since it was uploaded."
        return None

    def _obstacle(self, present: Collection[str]) -> str | None:
        """Why these objects in OUT must stay, and what the user can do."""
        others, shown = set(present), self._work.shown
        if not self._work.is_staged:
            others -= self._uploaded.keys()
            others -= self._work.made(self._target, others)
        if not others:
            return None
        if self._begun and not self._work.is_staged:
            return foreign(self._target.show(min(others)))
        source = input_under_url(self._inputs, self._target.url)
        cause = obstacle(shown, self._overwrite, source, self._is_dataset, self._inner(others))
        return cause and f"{cause} {advice(self._overwrite)}"

    def _is_dataset(self) -> bool:
        return self._work.read_manifest() is not None or self._work.is_in_swap()

    def _inner(self, names: Iterable[str]) -> Iterator[str]:
        """The other datasets and runs among these objects."""
        for inner, _, file in sorted(name.rpartition("/") for name in names if "/" in name):
            unfinished = inner.endswith(".partial") and file in (LOCK, RECORD)
            if unfinished or (file == manifest.NAME and remote.is_ours(self._target / inner)):
                yield self._target.show(inner)
