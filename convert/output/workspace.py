"""OUT.partial, where a run works. OUT itself appears whole, by one rename, or not at all."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from convert import text, validate
from convert.catalog import DEVICES
from convert.errors import BusyError, ConvertError, DamageError, log
from convert.formats import manifest
from convert.formats.manifest import Manifest
from convert.output import state
from convert.output.overwrite import retire
from convert.paths import PathLike
from convert.system import disk
from convert.upgrade.run import upgrade_record

LOCK, RECORD, REPLACED = "convert.lock", "job.json", "replaced"
DRAFT, SHARDS = "out", "work"
SEEN = "seen-"
"""Begins the name of a file that only tests whether it can be written or seen."""
APPENDS = "appends"
"""In the record of a run that adds to OUT: a checksum of what it adds, and to what."""
_FINISHED = "finished"
_OUR_NAMES = re.compile(
    rf"{DRAFT}|{SHARDS}|scratch|hashes(\.old)?|{_FINISHED}|\..*\.draft|{SEEN}\w+|.*\.lock"
)
_RECORD_SHAPE = validate.fields(
    {
        "settings": validate.of_type(dict),
        "list": validate.fields({"images": validate.count, "checksum": validate.checksum}),
        "records_per_shard": validate.or_none(validate.positive),
        "device": validate.matching("|".join(DEVICES)),
        "overwrite": validate.or_none(validate.of_type(bool, int)),
        "scratch": validate.or_none(validate.name),
    },
    {
        "convert_version": validate.name,
        "classes": validate.list_of(validate.string),
        "chosen": validate.of_type(dict),
        "kept_splits": validate.string,
    },
)


class Workspace:
    """Holds the output's lock. On exit the folder is deleted, unless it has work worth keeping."""

    def __init__(self, out: PathLike, shared: bool = False) -> None:
        """Runs that each convert one shard hold the lock `shared`."""
        self._shared, self._has_begun, self._has_published = shared, False, False
        self.shown = text.show(out)
        self.out = Path(os.path.realpath(out))
        if os.path.ismount(self.out) or Path.cwd().is_relative_to(self.out):
            raise ConvertError(
                f"{self.shown} is a mount point or holds the current folder, so the output cannot "
                "take its place. Name a new folder inside it."
            )
        self.folder = self.out.with_name(self.out.name + ".partial")
        self.draft = self.folder / DRAFT
        """What will become OUT."""
        self.shards = self.folder / SHARDS
        self.hashes = self.folder / "hashes"
        self.dataset, self.common = self.out, self.folder
        """OUT and OUT.partial as every machine sees them, which may be at a URL."""

    def __enter__(self) -> Self:
        with disk.writing(self.folder):
            has_no_lock = self.folder.exists() and not (self.folder / LOCK).exists()
            if has_no_lock and _is_taken(self.folder):
                raise ConvertError(f"{text.show(self.folder)} is in the way, and is not ours.")
            disk.make_folder(self.folder)
            if (lock := disk.try_lock(self.folder / LOCK, self._shared)) is None:
                raise busy(self.shown)
            try:
                if not os.fstat(lock).st_nlink:  # Its holder has just deleted it, with the folder.
                    raise busy(self.shown)
                self._recover()
            except BaseException:
                os.close(lock)  # Otherwise a retry in this process would find itself in the way.
                raise
            self._lock = lock
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and self._has_published:
            error.add_note(f"The new {self.shown} is complete, and in place.")
        is_done = False
        try:
            # Under a shared lock, another run may be just about to begin.
            needed = self.is_unfinished() or self.is_finished()
            if not needed and (not self._shared or self.has_output()):
                if self._has_begun or not error:
                    self.clear()
                if os.listdir(self.folder) == [LOCK]:
                    (self.folder / LOCK).unlink()
                    is_done = True
        except OSError:
            pass  # The next run clears what is left, or has already moved in.
        finally:
            os.close(self._lock)
        if is_done:  # NFS and FUSE keep the deleted lock in the folder until it is closed.
            _remove_once_empty(self.folder)

    @contextlib.contextmanager
    def turn(self, made: Path) -> Iterator[None]:
        """For making a file of the folder. Runs that share the lock wait, and then find it."""
        with self.alone(made.name, wait=True):
            yield

    @contextlib.contextmanager
    def alone(self, name: str, wait: bool = False) -> Iterator[bool]:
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

    @property
    def kept_in(self) -> str:
        return text.show(self.folder)

    def has_dataset(self) -> bool:
        return manifest.is_ours(self.dataset)

    @cached_property
    def published(self) -> Manifest:
        """Of the dataset that OUT held when this run began."""
        if (content := manifest.read(self.dataset)) is None:
            raise DamageError(f"the manifest of {self.shown} has gone.")
        return content

    def has_output(self) -> bool:
        return os.path.lexists(self.out) and _is_taken(self.out)

    def is_unfinished(self) -> bool:
        """A missing draft means that it was published, or that a purge took the empty folder."""
        return (self.folder / RECORD).exists() and (self.draft.exists() or not self.has_output())

    def is_finished(self) -> bool:
        return (self.folder / _FINISHED).exists() and self.draft.exists()

    def record(self) -> dict[str, Any]:
        advice = "Start again with --overwrite in place of --resume."
        return upgrade_record(state.load(self.folder / RECORD, _RECORD_SHAPE, advice)[0])

    def begin(self, record: dict[str, Any] | None) -> None:
        """Start afresh. Only with a record can the work be resumed."""
        self._has_begun = True
        with disk.writing(self.folder):
            self.clear()
            disk.make_folder(self.draft)
            disk.make_folder(self.shards)
        if record is not None:
            self.amend(record)

    def amend(self, record: dict[str, Any]) -> None:
        with disk.writing(self.folder):
            state.save(self.folder / RECORD, record)

    def scratch(self, chosen: PathLike | None) -> Path:
        """A folder for this output alone, so that runs may share the one that was chosen."""
        if chosen is None:
            return self.folder / "scratch"
        return Path(chosen).absolute() / scratch_name(os.fsencode(self.out))

    def drafted(self, path: PathLike) -> Path:
        """Where to write a file now so that it ends up at `path`, which may lie inside OUT."""
        real = Path(os.path.realpath(path))
        return self.draft / real.relative_to(self.out) if real.is_relative_to(self.out) else real

    def check_renames(self) -> None:
        """Some mounts cannot rename a folder, which would otherwise show only at the end."""
        first, second = (f".{uuid.uuid4().hex}.draft" for _ in range(2))
        with disk.writing(self.folder):
            (self.folder / first).mkdir()
            parent = os.open(self.folder, os.O_PATH)
        try:
            os.rename(first, second, src_dir_fd=parent, dst_dir_fd=parent)
            if self.has_output():  # The target is not empty, so at best this fails for that.
                os.rename(self.out, self.folder, src_dir_fd=parent)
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

    def mark_finished(self) -> None:
        """From now on the draft is kept, whatever happens."""
        disk.replace(self.folder / _FINISHED, b"")

    def rename_draft(self, swap: bool) -> None:
        """Make it OUT. Without `swap`, this replaces nothing but an empty folder."""
        try:
            # An exchange leaves the old dataset under the draft's name. The inode tells them apart.
            if swap:
                disk.replace(self.folder / _FINISHED, b"%d" % self.draft.stat().st_ino)
            if not (swap and disk.exchange(self.draft, self.out)):
                if swap:
                    self.out.rename(self.folder / REPLACED)
                self.draft.rename(self.out)
            self._has_published = True
        finally:
            self._recover()
        with contextlib.suppress(PermissionError):  # The parent may be writable only.
            disk.sync(self.out.parent)

    def _recover(self) -> None:
        """Complete or undo a swap that was interrupted."""
        mark, replaced = self.folder / _FINISHED, self.folder / REPLACED
        with contextlib.suppress(FileNotFoundError):
            if self.draft.exists() and replaced.exists() and not self.has_output():
                replaced.rename(self.out)
            if (inode := mark.read_bytes()).isdigit():
                if int(inode) != self.draft.stat().st_ino:
                    self.draft.rename(replaced)
                disk.replace(mark, b"")
        if replaced.exists():
            if self.has_output():
                retire(replaced, self.out)
            _set_aside(replaced, "some of the old dataset's folder could not be moved or deleted")

    def clear(self) -> None:
        """Delete what runs have put in the folder, and nothing else."""
        (self.folder / RECORD).unlink(missing_ok=True)
        for path in list(self.folder.iterdir()):
            held = self._shared and path.suffix == ".lock" and not self.has_output()
            if path.name == LOCK or held or not _OUR_NAMES.fullmatch(path.name):
                continue
            if path.is_symlink() or not path.is_dir():
                path.unlink()
                continue
            with contextlib.suppress(RecursionError):
                shutil.rmtree(path, ignore_errors=True)
            _set_aside(path, "some of earlier work could not be deleted")


def scratch_name(owner: bytes) -> str:
    """For a folder of ours among other people's."""
    return f"convert-{hashlib.sha256(owner).hexdigest()[:16]}"


def is_scratch_name(name: str) -> bool:
    return bool(re.fullmatch("convert-[0-9a-f]{16}", name))


def busy(shown: str) -> BusyError:
    return BusyError(f"another run is writing {shown}. Wait for it, or stop it.")


def _set_aside(path: Path, what: str) -> None:
    """What is left of a folder gets a name that no run clears."""
    if path.exists():
        left = path.rename(path.with_name(f"undeleted-{uuid.uuid4().hex[:8]}"))
        log.warning(f"{what}, and is in {text.show(left)}.")


def _remove_once_empty(folder: Path) -> None:
    """FUSE drops a file that was deleted while open only a moment after it is closed."""
    for _ in range(20):
        if not any(folder.glob(".fuse_hidden*")):
            break
        time.sleep(0.05)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _is_taken(path: Path) -> bool:
    return not path.is_dir() or any(path.iterdir())
