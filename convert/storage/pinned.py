"""A dataset's file, on a disk or at a URL, read by ranges. It must stay the one that it was."""

import contextlib
import io
import mmap
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from convert import text
from convert.errors import ConvertError, StorageError
from convert.storage.remote_path import RemotePath
from convert.system import memory
from convert.system.threads import in_parallel

_LEAST_BYTES, _MOST_AHEAD = 8 << 10, 8 << 20
_NEAR = 1 << 20  # To download this much costs less than another request.
_BLOCKS_KEPT, _READS_FOR_ONE_RECORD = 4, 3
_recent = threading.local()


class View(Protocol):
    """Gives a file's bytes by slices."""

    def __getitem__(self, span: slice, /) -> memoryview: ...


class PinnedFile:
    """It is opened by its path again and again, so it may be pickled and forked."""

    def __init__(self, path: Path) -> None:
        self.path, status = path, path.stat()
        self.size, self.version = status.st_size, str(status.st_mtime_ns)

    def check(self, descriptor: int | None = None) -> None:
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(self.path if descriptor is None else descriptor)
            if (status.st_size, str(status.st_mtime_ns)) == (self.size, self.version):
                return
        raise replaced(self.path.parent)

    def read(self, start: int, size: int) -> bytes:
        with self.open(0) as file:
            return os.pread(file.fileno(), size, start)

    def read_each(self, starts: Iterable[int], size: int) -> Iterator[bytes]:
        with self.open(0) as file:
            yield from (os.pread(file.fileno(), size, start) for start in starts)

    def view(self, size: int, in_order: bool | None = None) -> View:
        """Of its first bytes. `in_order` says how they will be read, if that is known."""
        with self.open(0) as file:
            # Some mounts refuse a shared map. Read only, a private one is the same.
            mapped = mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        if in_order:
            memory.read_in_huge_pages(mapped)
        elif in_order is not None:
            mapped.madvise(mmap.MADV_RANDOM)
        return memoryview(mapped)

    @contextlib.contextmanager
    def open(self, buffering: int = -1) -> Iterator[Any]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise replaced(self.path.parent) from None
        with open(descriptor, "rb", buffering) as file:
            self.check(descriptor)
            yield file


class _Block(NamedTuple):
    """What one request gave."""

    file: tuple[Path, str]
    start: int
    content: bytes
    streak: int
    """How many requests before it went on, each from the last."""


class _PinnedObject(PinnedFile):
    """An open file reads ahead while it goes forward, and so does the main thread. Other threads
    are there to hide the latency, and would only fetch what their neighbours do."""

    def __init__(self, path: RemotePath) -> None:
        self.path, self._files = path, path.parent.files()
        self.size, self.version = path.listed()

    def check(self, descriptor: int | None = None) -> None:
        if self._files.stat(self.path.name) != (self.size, self.version):
            raise replaced(self.path.parent)

    def read(self, start: int, size: int, is_open: bool = False) -> bytes:
        if (stop := min(start + size, self.size)) <= start:
            return b""
        blocks: deque[_Block] = vars(_recent).setdefault("blocks", deque(maxlen=_BLOCKS_KEPT))
        own, streak, head = (self.path, self.version), 0, b""
        for block in (block for block in blocks if block.file == own):
            if 0 <= (at := start - block.start) <= len(block.content) + _NEAR:
                head = max(head, block.content[at : at + stop - start], key=len)
                if len(head) == stop - start:
                    return head
                streak = max(streak, block.streak + 1)
        if size > _MOST_AHEAD:  # Such as a row group, which its reader keeps.
            return head + self._fetch(start + len(head), stop)
        looks_ahead = is_open or threading.current_thread() is threading.main_thread()
        doublings = min(streak, 16) if looks_ahead and streak > _READS_FOR_ONE_RECORD else 0
        end = min(stop + min(_LEAST_BYTES << doublings, _MOST_AHEAD), self.size)
        content = head + self._fetch(start + len(head), end)
        blocks.append(_Block(own, start, content, streak))
        return content[: stop - start]

    def read_each(self, starts: Iterable[int], size: int) -> Iterator[bytes]:
        return iter(in_parallel(lambda start: self._fetch(start, start + size), starts))

    def view(self, size: int, in_order: bool | None = None) -> View:
        return self

    def __getitem__(self, span: slice) -> memoryview:
        return memoryview(self.read(span.start, span.stop - span.start))

    @contextlib.contextmanager
    def open(self, buffering: int = -1) -> Iterator[Any]:
        yield _Cursor(self)

    def _fetch(self, start: int, stop: int) -> bytes:
        try:
            content = self._files.read(self.path.name, range(start, stop), self.version)
        except StorageError:
            self.check()
            raise
        if content is None:
            raise replaced(self.path.parent)
        return content


class _Cursor(io.RawIOBase):
    """An object as an open file."""

    def __init__(self, pinned: _PinnedObject) -> None:
        self._pinned, self._position = pinned, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._pinned.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        size = self._pinned.size if size < 0 else size
        content = self._pinned.read(self._position, size, is_open=True)
        self._position += len(content)
        return content


def pin(path: Path) -> PinnedFile:
    return _PinnedObject(path) if isinstance(path, RemotePath) else PinnedFile(path)


def first_bytes(path: Path, size: int) -> bytes:
    return pin(path).read(0, size)


def replaced(dataset: Path) -> ConvertError:
    return ConvertError(
        f"{text.show(dataset)} was replaced, changed or removed after it was opened. Open it again."
    )
