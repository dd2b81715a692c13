"""OUT on a disk. The dataset is put together in OUT.partial, and appears by one rename."""

import contextlib
import errno
import os
import shlex
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from convert import text
from convert.dataset.find import format_of
from convert.errors import ConvertError, TakenError
from convert.formats import manifest
from convert.formats.base import Format
from convert.formats.manifest import Manifest
from convert.output.checkpoint import STORE, Checkpoint
from convert.output.layout import DRAFT, FINISHED, LOCK, RECORD, REPLACED, is_taken, set_aside
from convert.output.overwrite import OwnFiles, advice, input_in_folder, obstacle, retire
from convert.output.publisher import Publisher, put_file, side_files
from convert.paths import PathLike
from convert.plan import Shard
from convert.system import disk, signals


class LocalFolder(Publisher):
    """Runs that each convert one shard are `shared`."""

    def __init__(self, out: PathLike, shared: bool = False) -> None:
        real = Path(os.path.realpath(out))
        if os.path.ismount(real) or Path.cwd().is_relative_to(real):
            raise ConvertError(
                f"{text.show(out)} is a mount point or holds the current folder, so the output "
                "cannot take its place. Name a new folder inside it."
            )
        folder = real.with_name(real.name + ".partial")
        super().__init__(text.show(out), real, folder, folder)
        self.shares_folder, self._draft = shared, folder / DRAFT

    def make_folder(self) -> None:
        disk.make_folder(self.folder)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        self._recover()
        try:
            yield
        except BaseException as error:
            if self._has_published:
                error.add_note(f"The new {self.shown} is complete, and in place.")
            raise

    def has_taken_draft(self) -> bool:
        """The draft may also be missing because a purge took the empty folder."""
        return not self._draft.exists() and self._has_output()

    def _check(self, begun: bool) -> None:
        if source := input_in_folder(self._inputs, self.folder):
            raise ConvertError(
                f"{text.show(source)} lies in the folder where {self.shown} is made, which "
                "would delete it. Move it, or choose another output."
            )
        if self.keeps_finished_draft() and not (self._overwrite or (self.folder / RECORD).exists()):
            raise ConvertError(
                f"an earlier run finished {self.shown}, but could not publish it. "
                f"{self._how_to_publish(self.shown)} Or add --overwrite to discard it."
            )
        if cause := self._obstacle():
            raise ConvertError(f"{cause} {advice(self._overwrite)}")
        self._check_renames()

    def add(self, kind: Format, shard: Shard, saved: Checkpoint, folder: Path) -> None:
        store, draft = folder / STORE, self._draft
        files = kind.shard_files(shard, store, saved.finished)  # Empty if the store has moved.
        saved.collect(folder, draft / shard.path)
        self._write(files or kind.shard_files(shard, draft / shard.path, saved.finished))

    def carry(self, new_name: Callable[[str], str | None]) -> None:
        own, folders = OwnFiles.listed_in(self.published), set()
        for folder in own.folders:
            for path in (self.dataset / folder).glob("*"):
                if (old := str(path.relative_to(self.dataset))) in own and (name := new_name(old)):
                    folders.add((target := self._draft / name).parent)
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
        disk.replace(self.folder / FINISHED, b"")  # From now on the draft is kept.
        if cause := self._obstacle():
            raise TakenError(f"{cause} {self._how_to_publish(self.shown)}")
        if mean is not None:
            draft, path = self._draft, self.drafted(mean)
            data = (draft / manifest.MEAN).read_bytes()
            if not put_file(path, data, self._overwrite or path.is_relative_to(draft)):
                shown = text.show(path)
                raise TakenError(f"{shown} already exists. {self._how_to_publish(shown)}")
        try:
            with signals.held_back():
                self._rename_draft(swap=self._overwrite and self._has_output())
        except OSError as error:
            cause = f"cannot rename the new dataset to {self.shown}: {error.strerror}."
            raise TakenError(f"{cause} {self._how_to_publish(self.shown)}") from None

    def _check_renames(self) -> None:
        """Some mounts cannot rename a folder, which would otherwise show only at the end."""
        first, second = (f".{uuid.uuid4().hex}.draft" for _ in range(2))
        with disk.writing(self.folder):
            (self.folder / first).mkdir()
            parent = os.open(self.folder, os.O_PATH)
        try:
            os.rename(first, second, src_dir_fd=parent, dst_dir_fd=parent)
            if self._has_output():  # The target is not empty, so at best this fails for that.
                os.rename(self.dataset, self.folder, src_dir_fd=parent)
        except OSError as error:
            # A run that shares the lock may have cleared the folder meanwhile.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):
                raise ConvertError(
                    f"cannot rename a folder at {self.shown}, which publishing needs: "
                    f"{error.strerror}. Choose an output elsewhere."
                ) from None
        finally:
            os.close(parent)
            for name in (first, second):
                shutil.rmtree(self.folder / name, ignore_errors=True)

    def _rename_draft(self, swap: bool) -> None:
        """Make it OUT. Without `swap`, this replaces nothing but an empty folder."""
        try:
            # An exchange leaves the old dataset under the draft's name. The inode tells them apart.
            if swap:
                disk.replace(self.folder / FINISHED, b"%d" % self._draft.stat().st_ino)
            if not (swap and disk.exchange(self._draft, self.dataset)):
                if swap:
                    self.dataset.rename(self.folder / REPLACED)
                self._draft.rename(self.dataset)
            self._has_published = True
        finally:
            self._recover()
        with contextlib.suppress(PermissionError):  # The parent may be writable only.
            disk.sync(self.dataset.parent)

    def _recover(self) -> None:
        """Complete or undo a swap that was interrupted."""
        mark, replaced = self.folder / FINISHED, self.folder / REPLACED
        with contextlib.suppress(FileNotFoundError):
            if self._draft.exists() and replaced.exists() and not self._has_output():
                replaced.rename(self.dataset)
            if (inode := mark.read_bytes()).isdigit():
                if int(inode) != self._draft.stat().st_ino:
                    self._draft.rename(replaced)
                disk.replace(mark, b"")
        if replaced.exists():
            if self._has_output():
                retire(replaced, self.dataset)
            set_aside(replaced, "some of the old dataset's folder could not be moved or deleted")

    def _write(self, files: Mapping[str, bytes | Iterable[bytes]]) -> None:
        for name, content in files.items():
            disk.make_folder((self._draft / name).parent)
            disk.replace(self._draft / name, content)

    def _obstacle(self) -> str | None:
        if not self._has_output():
            return None
        if self._overwrite and (whole := self._dataset_around()):
            return f"{self.shown} is a part of the dataset {text.show(whole)}."
        inner = self._inner_folders() if self._overwrite else []
        if mount := next(filter(Path.is_mount, inner), None):
            return f"replacing {self.shown} would delete {text.show(mount)}, inside it."
        files = (folder / name for folder in inner for name in (manifest.NAME, LOCK))
        listing = (str(file.relative_to(self.dataset)) for file in files if os.path.lexists(file))
        is_store = _is_store(self.dataset)
        return obstacle(self.dataset, self.shown, listing, self._overwrite, self._inputs, is_store)

    def _has_output(self) -> bool:
        return os.path.lexists(self.dataset) and is_taken(self.dataset)

    def _inner_folders(self) -> list[Path]:
        """Of two levels, and not behind a link."""
        folders = chain(self.dataset.glob("*/"), self.dataset.glob("*/*/"))
        return [folder for folder in folders if folder.resolve() == folder]

    def _dataset_around(self) -> Path | None:
        """The dataset of which OUT is a split, a shard, or the store of labels."""
        part = self.dataset
        if part.name == manifest.LABEL_STORE and _is_store(part.parent):
            return part.parent
        if (part / manifest.NAME).exists():
            return None
        located = manifest.locate(part)
        return located[0] if located else None

    def _how_to_publish(self, in_the_way: str) -> str:
        if (self.folder / RECORD).exists():
            step = "run the same command with --resume."
        else:
            command = shlex.join(["mv", "-T", str(self._draft), str(self.dataset)])
            step = f"run: {text.show(command)}"
        return (
            f"The finished dataset is kept in {text.show(self._draft)}. To publish it, "
            f"move {in_the_way} away and {step}"
        )


def _is_store(folder: Path) -> bool:
    return bool((kind := format_of(folder)) and kind.store_files)
