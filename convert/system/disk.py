"""Writing files so that a power cut cannot undo them, and explaining a write that failed."""

import contextlib
import errno
import fcntl
import itertools
import os
import resource
import shutil
import sys
import threading
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path

from convert import text
from convert.errors import ConvertError, explain
from convert.system import resources

_NEARLY_FULL = 16 << 20
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)  # Some mounts have none.
_MOST_PIECES = 1024  # What writev takes on Linux and macOS.


class BusyClock:
    """Runs while any thread is inside it."""

    def __init__(self) -> None:
        self._lock, self._inside, self._since, self._seconds = threading.Lock(), 0, 0.0, 0.0

    def __enter__(self) -> None:
        self.read(+1)

    def __exit__(self, *_: object) -> None:
        self.read(-1)

    def read(self, entering: int = 0) -> float:
        with self._lock:
            now = time.perf_counter()
            self._seconds += now - self._since if self._inside else 0
            self._since, self._inside = now, self._inside + entering
            return self._seconds


busy = BusyClock()
"""The time in which this process has had records on their way to a disk."""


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
    missing = itertools.takewhile(lambda folder: not folder.is_dir(), (path, *path.parents))
    for folder in reversed(list(missing)):
        try:
            folder.mkdir(exist_ok=True)
        except FileExistsError:
            raise OSError(errno.ENOTDIR, f"{text.show(folder)} is not a folder") from None
        sync(folder.parent)


def exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step. False where the file system cannot, as NFS cannot."""
    import ctypes

    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    here, swap = -100, 2  # AT_FDCWD and RENAME_EXCHANGE.
    return bool(renameat2 and renameat2(here, bytes(first), here, bytes(second), swap) == 0)


def replace(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Afterwards `path` holds all of `content`; after a crash, all of the old or of the new."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with open(draft, "wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def write_all(descriptor: int, pieces: Iterable[bytes | memoryview]) -> int:
    """Write the pieces in as few calls as may be, without joining them. Return their bytes."""
    left, total = list(filter(len, pieces)), 0
    while left:
        offered = left[:_MOST_PIECES]
        ends = list(itertools.accumulate(map(len, offered), initial=0))
        written = os.writev(descriptor, offered)
        whole = bisect_right(ends, written) - 1
        left, total = left[whole:], total + written
        if written > ends[whole]:
            left[0] = memoryview(left[0])[written - ends[whole] :]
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
        if error.errno not in _NO_LOCKS:
            os.close(descriptor)
            raise
    return descriptor


def free_bytes(path: Path) -> int:
    """The room on the file system where `path` is, or would be.

    One that gives no size, as ramfs and many FUSE mounts do, counts as unlimited.
    """
    usage = shutil.disk_usage(nearest_existing(path))
    return usage.free if usage.total else sys.maxsize


def lack_of_room(place: Path, what: str, needed: float, reusable: int = 0, doubt: float = 1) -> str:
    """Why `what` will not fit at `place`. Empty if it may, within the estimate's `doubt`."""
    if needed <= (free := free_bytes(place) + reusable) * doubt:
        return ""
    return f"{what} about {text.size(needed)}, but {text.show(place)} has {text.size(free)} free."


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())


def used_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


@contextlib.contextmanager
def writing(path: Path, *also: type[Exception]) -> Iterator[None]:
    """Turn a failed write into an error with its real cause and path."""
    failures: tuple[type[Exception], ...] = (OSError, *also)
    try:
        yield
    except failures as error:
        named = getattr(error, "filename", None)
        where = named if isinstance(named, str) and Path(named).is_relative_to(path) else path
        raise ConvertError(f"cannot write {text.show(where)}: {_cause(path, error)}.") from error


def _cause(path: Path, error: BaseException) -> str:
    said, limit = explain(error), resources.soft_limit(resource.RLIMIT_FSIZE)
    if os.strerror(errno.EFBIG) in said and limit < sys.maxsize:
        return f"it reached the file size limit of {text.size(limit)} (ulimit -f)"
    if os.strerror(errno.ENOSPC) in said:
        with contextlib.suppress(OSError):
            room = os.statvfs(nearest_existing(path))
            if room.f_files and not room.f_favail:
                return "the disk has no inodes left for new files"
            if (free := free_bytes(path)) < _NEARLY_FULL:
                return f"the disk is full ({text.size(free)} free)"
    return said
