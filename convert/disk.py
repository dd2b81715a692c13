"""Writing files so that a power cut cannot undo them, and explaining a write that failed."""

import contextlib
import errno
import fcntl
import itertools
import os
import resource
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from convert import machine, text
from convert.errors import ConvertError

_NEARLY_FULL = 16 << 20
_MOST_PIECES = 1024  # What writev takes on Linux and macOS.


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the device."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync folders.
            raise
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        try:
            path.mkdir(exist_ok=True)
        except FileExistsError:
            raise NotADirectoryError(errno.ENOTDIR, f"{text.show(path)} is not a folder") from None
        sync(path.parent)


def replace(path: Path, content: bytes) -> None:
    """Afterwards `path` holds all of `content`; after a crash, all of the old or of the new."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_bytes(content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def write_all(descriptor: int, pieces: Iterable[bytes | memoryview]) -> int:
    """Write the pieces in as few calls as may be, without joining them. Return their bytes."""
    left, total = deque(memoryview(piece) for piece in pieces if len(piece)), 0
    while left:
        written = os.writev(descriptor, list(itertools.islice(left, _MOST_PIECES)))
        total += written
        while written:
            piece = left.popleft()
            if written < len(piece):
                left.appendleft(piece[written:])
            written -= min(written, len(piece))
    return total


def try_lock(path: Path, shared: bool = False) -> int | None:
    """An open descriptor that holds the lock on `path`, or None if another process holds it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError as error:
        if error.errno not in (
            errno.ENOSYS,
            errno.ENOLCK,
            errno.ENOTSUP,
        ):  # No locks on this mount.
            os.close(descriptor)
            raise
    return descriptor


def free_bytes(path: Path) -> int:
    """The room on the file system where `path` is, or would be."""
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def used_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


class WriteBehind:
    """Syncs a growing file in the background, then drops what is synced from the page cache.

    A checkpoint then has little left to wait for, and terabytes of output do not push everything
    else out of memory. Close it before the descriptor.
    """

    _STEP = 32 << 20

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._flushed = descriptor, 0
        self._thread = ThreadPoolExecutor(1)
        self._flush: Future[None] | None = None

    def wrote_up_to(self, size: int) -> None:
        if size - self._flushed >= self._STEP and (self._flush is None or self._flush.done()):
            self._wait()
            self._flush = self._thread.submit(self._flush_range, self._flushed, size)
            self._flushed = size

    def sync(self) -> None:
        os.fsync(self._descriptor)
        self._wait()  # The system tells of a lost write only once, perhaps to that thread.

    def close(self) -> None:
        self._thread.shutdown()

    def _wait(self) -> None:
        if self._flush:
            self._flush.result()

    def _flush_range(self, start: int, end: int) -> None:
        os.fsync(self._descriptor)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, start, end - start, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def writing(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Turn a failed write into an error with its real cause: LMDB calls a full disk "I/O error"."""
    failures: tuple[type[Exception], ...] = (OSError, *also)
    try:
        yield
    except failures as error:
        raise ConvertError(f"cannot write {text.show(path)}: {_cause(path, error)}.") from error


def _cause(path: Path, error: BaseException) -> str:
    limit = machine.soft_limit(resource.RLIMIT_FSIZE)
    with contextlib.suppress(OSError):
        if any(file.stat().st_size >= limit for file in (path, *path.glob("*")) if file.is_file()):
            return f"it reached the file size limit of {text.size(limit)} (ulimit -f)"
        if (free := free_bytes(path)) < _NEARLY_FULL:
            return f"the disk is full ({text.size(free)} free)"
    return getattr(error, "strerror", None) or str(error)
