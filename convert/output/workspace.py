"""OUT.partial, where a run works. OUT itself appears whole, by one rename, or not at all."""

import contextlib
import hashlib
import logging
import os
import re
import shlex
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from convert import schema, text
from convert.errors import ConvertError
from convert.formats import manifest
from convert.formats.caffe import writer
from convert.job import CHOICES, PathLike
from convert.output import attempts, state
from convert.system import disk, signals

_LOCK, _RECORD, _FINISHED, _REPLACED = "convert.lock", "job.json", "finished", "replaced"
_OUR_NAMES = re.compile(rf"out|work|scratch|{_FINISHED}|{_REPLACED}|\..*\.draft|seen-\w+|.*\.lock")
_RECORD_SHAPE = schema.fields(
    {
        "settings": schema.of_type(dict),
        "list": schema.fields({"images": schema.count, "checksum": schema.checksum}),
        "records_per_shard": schema.or_none(schema.positive),
        "device": lambda device: device in CHOICES["device"][1:],
        "overwrite": schema.or_none(schema.of_type(bool, int)),
        "scratch": schema.or_none(schema.name),
    }
)
log = logging.getLogger("convert")


class TakenError(ConvertError):
    """The work is finished and kept, but something else has its place."""


class Workspace:
    """Holds the output's lock. On leaving, it goes unless it holds a record of unfinished work."""

    def __init__(self, out: PathLike, shared: bool = False) -> None:
        """Runs that each convert one shard hold the lock `shared`."""
        self._shared, self._has_begun, self._published = shared, False, False
        self.shown = text.show(out)
        self.out = Path(os.path.realpath(out))
        if os.path.ismount(self.out) or Path.cwd().is_relative_to(self.out):
            raise ConvertError(
                f"{self.shown} is a mount point or holds the current folder, so the output cannot "
                "take its place. Name a new folder inside it."
            )
        self.folder = self.out.with_name(self.out.name + ".partial")
        self.draft = self.folder / "out"
        """What will become OUT."""
        self.shards = self.folder / "work"

    def __enter__(self) -> Self:
        with disk.writing(self.folder):
            if (
                self.folder.exists()
                and not (self.folder / _LOCK).exists()
                and _is_taken(self.folder)
            ):
                raise ConvertError(f"{text.show(self.folder)} is in the way, and is not ours.")
            disk.make_folder(self.folder)
            lock = disk.try_lock(self.folder / _LOCK, self._shared)
            if lock is None or not os.fstat(lock).st_nlink:
                raise ConvertError(f"another run is writing {self.shown}. Wait for it, or stop it.")
            self._lock = lock
            self._recover()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and self._published:
            error.add_note(f"The new {self.shown} is complete, and in place.")
        try:
            # Under a shared lock, another run may be just about to begin.
            needed = self.is_unfinished() or self._is_finished()
            if not needed and (not self._shared or self.has_output()):
                if self._has_begun or not error:
                    self.clear()
                if os.listdir(self.folder) == [_LOCK]:
                    (self.folder / _LOCK).unlink()
                    self.folder.rmdir()
        except OSError:
            pass  # The next run clears what is left, or has already moved in.
        finally:
            os.close(self._lock)

    @contextlib.contextmanager
    def turn(self, name: str, wait: bool) -> Iterator[bool]:
        """Among runs that share the lock, whether this one alone may now do the thing named."""
        if not self._shared:
            yield True
            return
        while (lock := disk.try_lock(self.folder / f"{name}.lock")) is None and wait:
            time.sleep(0.1)
        try:
            yield lock is not None
        finally:
            if lock is not None:
                os.close(lock)

    def has_output(self) -> bool:
        return os.path.lexists(self.out) and _is_taken(self.out)

    def check_replaceable(self, overwrite: bool, inputs: Iterable[PathLike]) -> None:
        """Before any work. `publish` decides again."""
        for source in (inputs := list(inputs)):
            if Path(os.path.realpath(source)).is_relative_to(self.folder):
                raise ConvertError(
                    f"{text.show(source)} lies in the folder where {self.shown} is made, which "
                    "would delete it. Move it, or choose another output."
                )
        if self._is_finished() and not (overwrite or self.is_unfinished()):
            raise ConvertError(
                f"an earlier run finished {self.shown}, but could not publish it. "
                f"{self._how_to_publish(self.shown)} Or add --overwrite to discard it."
            )
        if obstacle := self._obstacle(overwrite, inputs):
            raise ConvertError(" ".join(obstacle))

    def _obstacle(self, overwrite: bool, inputs: Iterable[PathLike]) -> tuple[str, str] | None:
        """Why what is at OUT must stay, and what the user can do."""
        if not self.has_output():
            return None
        if not overwrite:
            return f"{self.shown} already exists.", "Add --overwrite to replace it."
        elsewhere = "Choose another output."
        for source in inputs:
            if Path(os.path.realpath(source)).is_relative_to(self.out):
                cause = f"replacing {self.shown} would delete the input {text.show(source)}."
                return cause, elsewhere
        if whole := self._dataset_around():
            cause = f"{self.shown} is a part of the dataset {text.show(whole)}"
            return f"{cause}, which replacing it would damage.", elsewhere
        if not (writer.is_store(self.out) or manifest.read(self.out)):
            cause = f"{self.shown} is not a dataset, so --overwrite will not delete it."
            return cause, "Remove it yourself, or choose another output."
        for inner in (*self.out.glob("*/"), *self.out.glob("*/*/")):
            is_other = manifest.is_ours(inner) or (inner / _LOCK).exists() or inner.is_mount()
            if is_other and inner.resolve() == inner:
                cause = f"replacing {self.shown} would delete {text.show(inner)}, inside it."
                return cause, "Move that away, or choose another output."
        return None

    def _dataset_around(self) -> Path | None:
        """The dataset of which OUT is a split, a shard, or the store of labels."""
        part = self.out
        if part.name == writer.LABELS and writer.is_store(part.parent):
            return part.parent
        if (part / manifest.NAME).exists():
            return None
        located = manifest.locate(part)
        return located[0] if located else None

    def is_unfinished(self) -> bool:
        """Without its draft, a run has been published, or a purge has taken that empty folder."""
        return (self.folder / _RECORD).exists() and (self.draft.exists() or not self.has_output())

    def _is_finished(self) -> bool:
        return (self.folder / _FINISHED).exists() and self.draft.exists()

    def record(self) -> dict[str, Any]:
        advice = "Start again with --overwrite in place of --resume."
        return state.load(self.folder / _RECORD, _RECORD_SHAPE, advice)[0]

    def begin(self, record: dict[str, Any] | None) -> None:
        """Start afresh. Only with a record can the work be resumed."""
        self._has_begun = True
        with disk.writing(self.folder):
            self.clear()
            disk.make_folder(self.draft)
            disk.make_folder(self.shards)
            if record is not None:
                state.save(self.folder / _RECORD, record)

    def work(self, shard: int) -> Path:
        return attempts.current(attempts.home(self.shards, shard))

    def scratch(self, chosen: PathLike | None) -> Path:
        """A folder for this output alone, so that runs may share the one that was chosen."""
        if chosen is None:
            return self.folder / "scratch"
        own = hashlib.sha256(os.fsencode(self.out)).hexdigest()[:16]
        return Path(chosen).absolute() / f"convert-{own}"

    def drafted(self, path: PathLike) -> Path:
        """Where to write a file now so that it ends up at `path`, which may lie inside OUT."""
        real = Path(os.path.realpath(path))
        return self.draft / real.relative_to(self.out) if real.is_relative_to(self.out) else real

    def publish(
        self, overwrite: bool, inputs: Iterable[PathLike], beside: tuple[Path, bytes] | None = None
    ) -> None:
        """Make the draft OUT, if what is there now may go, and write a file `beside` it.

        Raises TakenError and keeps the work if either place is taken.
        """
        disk.replace(self.folder / _FINISHED, b"")
        if obstacle := self._obstacle(overwrite, inputs):
            raise TakenError(f"{obstacle[0]} {self._how_to_publish(self.shown)}")
        if beside and not put_file(*beside, overwrite):
            shown = text.show(beside[0])
            raise TakenError(f"{shown} already exists. {self._how_to_publish(shown)}")
        with signals.held_back():
            try:
                if overwrite and self.has_output():
                    self._swap()
                else:
                    self.draft.rename(self.out)  # This replaces nothing but an empty folder.
                self._published = True
            except OSError as error:
                cause = f"cannot rename the new dataset to {self.shown}: {error.strerror}."
                raise TakenError(f"{cause} {self._how_to_publish(self.shown)}") from None
            finally:
                self._recover()
            with contextlib.suppress(PermissionError):  # A drop box cannot be opened.
                disk.sync(self.out.parent)

    def _swap(self) -> None:
        # A swap leaves the old dataset under the draft's name. The inode tells them apart.
        disk.replace(self.folder / _FINISHED, b"%d" % self.draft.stat().st_ino)
        if not disk.exchange(self.draft, self.out):
            self.out.rename(self.folder / _REPLACED)
            self.draft.rename(self.out)

    def _recover(self) -> None:
        """Bring a swap, however it ended, to one side or the other."""
        mark, replaced = self.folder / _FINISHED, self.folder / _REPLACED
        with contextlib.suppress(FileNotFoundError):
            if self.draft.exists() and replaced.exists() and not self.has_output():
                replaced.rename(self.out)
            if (inode := mark.read_bytes()).isdigit():
                if int(inode) != self.draft.stat().st_ino:
                    self.draft.rename(replaced)
                disk.replace(mark, b"")

    def _how_to_publish(self, obstacle: str) -> str:
        command = ": " + text.show(shlex.join(["mv", "-T", str(self.draft), str(self.out)]))
        if (self.folder / _RECORD).exists():
            command = " the same command with --resume."
        return (
            f"The finished dataset is kept in {text.show(self.draft)}. To publish it, "
            f"move {obstacle} away and run{command}"
        )

    def clear(self) -> None:
        """Delete what runs have put in the folder, and nothing else."""
        (self.folder / _RECORD).unlink(missing_ok=True)
        for path in list(self.folder.iterdir()):
            held = self._shared and path.suffix == ".lock" and not self.has_output()
            if path.name == _LOCK or held or not _OUR_NAMES.fullmatch(path.name):
                continue
            if path.is_symlink() or not path.is_dir():
                path.unlink()
                continue
            with contextlib.suppress(RecursionError):
                shutil.rmtree(path, ignore_errors=True)
            if path.exists():
                left = path.rename(path.with_name(f"undeleted-{uuid.uuid4().hex[:8]}"))
                what = "the old dataset" if path.name == _REPLACED else "earlier work"
                log.warning(f"some of {what} could not be deleted, and is in {text.show(left)}.")


def put_file(path: Path, content: bytes, overwrite: bool) -> bool:
    """False if another file is there, and must stay."""
    with disk.writing(path):
        if path.exists() and not overwrite:
            return path.stat().st_size == len(content) and path.read_bytes() == content
        disk.make_folder(path.parent)
        disk.replace(path, content)
    return True


def _is_taken(path: Path) -> bool:
    return not path.is_dir() or any(path.iterdir())
