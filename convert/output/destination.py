"""Where a finished dataset goes."""

import os
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from posixpath import normpath
from typing import Protocol

from convert import text
from convert.dataset.find import format_of
from convert.errors import ConvertError, TakenError
from convert.formats import manifest
from convert.formats.base import Format
from convert.formats.manifest import Manifest
from convert.output.checkpoint import STORE, Checkpoint
from convert.output.overwrite import OwnFiles, advice, input_in_folder, obstacle
from convert.output.workspace import LOCK, Workspace
from convert.paths import PathLike
from convert.plan import Shard
from convert.system import disk, signals


class Destination(Protocol):
    """Takes each finished shard, and then commits the whole."""

    out: Path
    """Where the paths in side files start. They are relative in a bucket."""

    def check(self) -> None:
        """Before any work, refuse if the dataset could not be put here. `commit` decides again."""

    def add(self, kind: Format, shard: Shard, saved: Checkpoint, folder: Path) -> None:
        """Take the complete store in a shard's working folder. This may be done twice."""

    def carry(self, new_name: Callable[[str], str | None]) -> None:
        """Give the new dataset those of the old one's files that get a name. This may be done
        twice."""

    def commit(
        self, content: Manifest, files: Mapping[str, Iterable[bytes]], mean: PathLike | None = None
    ) -> None:
        """Write the side files and the manifest, and a copy of the mean. The dataset appears."""


class LocalFolder(Destination):
    """OUT on a disk. The dataset is put together in the workspace, and appears by one rename."""

    def __init__(self, work: Workspace, overwrite: bool, inputs: Sequence[PathLike] = ()) -> None:
        self._work, self._overwrite, self._inputs = work, overwrite, inputs
        self.out, self.shown = work.out, work.shown

    def check(self) -> None:
        if source := input_in_folder(self._inputs, self._work.folder):
            raise ConvertError(
                f"{text.show(source)} lies in the folder where {self.shown} is made, which "
                "would delete it. Move it, or choose another output."
            )
        if self._work.is_finished() and not (self._overwrite or self._work.is_unfinished()):
            raise ConvertError(
                f"an earlier run finished {self.shown}, but could not publish it. "
                f"{self._how_to_publish(self.shown)} Or add --overwrite to discard it."
            )
        if cause := self._obstacle():
            raise ConvertError(f"{cause} {advice(self._overwrite)}")
        self._work.check_renames()

    def add(self, kind: Format, shard: Shard, saved: Checkpoint, folder: Path) -> None:
        store, draft = folder / STORE, self._work.draft
        files = kind.shard_files(shard, store, saved.finished)  # Empty if the store has moved.
        saved.collect(folder, draft / shard.path)
        self._write(files or kind.shard_files(shard, draft / shard.path, saved.finished))

    def carry(self, new_name: Callable[[str], str | None]) -> None:
        own, folders = OwnFiles.listed_in(self._work.published), set()
        for folder in own.folders:
            for path in (self.out / folder).glob("*"):
                if (old := str(path.relative_to(self.out))) in own and (name := new_name(old)):
                    folders.add((target := self._work.draft / name).parent)
                    disk.make_folder(target.parent)
                    target.unlink(missing_ok=True)
                    try:
                        target.hardlink_to(path)
                    except OSError:  # Some file systems have no links.
                        shutil.copy2(path, target)
                        disk.sync(target)
        for path in folders:
            disk.sync(path)

    def commit(
        self, content: Manifest, files: Mapping[str, Iterable[bytes]], mean: PathLike | None = None
    ) -> None:
        self._write(side_files(files, content))
        self._write({manifest.NAME: content.encode()})
        self.publish(mean)

    def publish(self, mean: PathLike | None = None) -> None:
        """Make the draft OUT, and copy its mean. Raises TakenError if either place is taken."""
        self._work.mark_finished()
        if cause := self._obstacle():
            raise TakenError(f"{cause} {self._how_to_publish(self.shown)}")
        if mean is not None:
            draft, path = self._work.draft, self._work.drafted(mean)
            data = (draft / manifest.MEAN).read_bytes()
            if not put_file(path, data, self._overwrite or path.is_relative_to(draft)):
                shown = text.show(path)
                raise TakenError(f"{shown} already exists. {self._how_to_publish(shown)}")
        try:
            with signals.held_back():
                self._work.rename_draft(swap=self._overwrite and self._work.has_output())
        except OSError as error:
            cause = f"cannot rename the new dataset to {self.shown}: {error.strerror}."
            raise TakenError(f"{cause} {self._how_to_publish(self.shown)}") from None

    def _write(self, files: Mapping[str, bytes | Iterable[bytes]]) -> None:
        for name, content in files.items():
            disk.make_folder((self._work.draft / name).parent)
            disk.replace(self._work.draft / name, content)

    def _obstacle(self) -> str | None:
        if not self._work.has_output():
            return None
        if self._overwrite and (whole := self._dataset_around()):
            return f"{self.shown} is a part of the dataset {text.show(whole)}."
        source = input_in_folder(self._inputs, self.out)
        return obstacle(self.shown, self._overwrite, source, self._is_dataset, self._others())

    def _is_dataset(self) -> bool:
        return _is_store(self.out) or manifest.read(self.out) is not None

    def _others(self) -> Iterator[str]:
        """The datasets, runs and mounts inside OUT."""
        for inner in (*self.out.glob("*/"), *self.out.glob("*/*/")):
            is_other = manifest.is_ours(inner) or (inner / LOCK).exists() or inner.is_mount()
            if is_other and inner.resolve() == inner:
                yield text.show(inner)

    def _dataset_around(self) -> Path | None:
        """The dataset of which OUT is a split, a shard, or the store of labels."""
        part = self.out
        if part.name == manifest.LABEL_STORE and _is_store(part.parent):
            return part.parent
        if (part / manifest.NAME).exists():
            return None
        located = manifest.locate(part)
        return located[0] if located else None

    def _how_to_publish(self, in_the_way: str) -> str:
        if self._work.is_unfinished():
            step = "run the same command with --resume."
        else:
            command = shlex.join(["mv", "-T", str(self._work.draft), str(self.out)])
            step = f"run: {text.show(command)}"
        return (
            f"The finished dataset is kept in {text.show(self._work.draft)}. To publish it, "
            f"move {in_the_way} away and {step}"
        )


def side_files(
    files: Mapping[str, Iterable[bytes]], content: Manifest
) -> dict[str, Iterable[bytes]]:
    """These files and labels.txt, by their plain paths. The manifest gets their names."""
    labels = {manifest.LABELS: [manifest.labels_file(content.classes)]} if content.classes else {}
    files = {normpath(name): pieces for name, pieces in {**files, **labels}.items()}
    content.side_files = sorted(files)
    return files


def put_file(given: PathLike, content: bytes, overwrite: bool) -> bool:
    """False if another file is there, and must stay."""
    with disk.writing(path := Path(os.path.realpath(given))):
        if path.exists() and not overwrite:
            return path.stat().st_size == len(content) and path.read_bytes() == content
        disk.make_folder(path.parent)
        disk.replace(path, content)
    return True


def _is_store(folder: Path) -> bool:
    return bool((kind := format_of(folder)) and kind.store_files)
