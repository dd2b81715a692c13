"""Appending to a file at the disk's own speed: past the page cache, and while the caller goes on.

Direct I/O takes only whole blocks, from memory that is aligned as they are in the file. What lies
so is written from where it is, and the rest is first gathered in a buffer.
"""

import contextlib
import errno
import fcntl
import mmap
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from convert.system import disk, memory

BLOCK = 4096
_BUFFER_BYTES = 2 << 20
_SMALLEST_WRITE = 256 << 10  # Less is cheaper to copy than to wait for.
_FLUSH_BYTES = 64 << 20
_DIRECT = getattr(os, "O_DIRECT", 0)


class Appender:
    """Cuts the file back to `size`, and goes on from there. Raises OSError.

    A failed write is raised by a later call, and then by every `sync`.
    """

    def __init__(self, path: Path, size: int) -> None:
        self.size, self._offset = size, size - size % BLOCK
        self._buffer, self._other = (memoryview(mmap.mmap(-1, _BUFFER_BYTES)) for _ in range(2))
        self._start, self._end = 0, size % BLOCK
        """The part of the buffer that comes after `_ready`, which comes at `_offset`."""
        self._ready: list[memoryview] = []
        self._writing: Future[None] | None = None
        self._flushing: Future[None] | None = None
        self._flushed = size
        with contextlib.ExitStack() as stack:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, self._file)
            os.ftruncate(self._file, size)
            os.preadv(self._file, [self._buffer[: self._end]], self._offset)
            self._flusher = stack.enter_context(ThreadPoolExecutor(1))
            self._writer = stack.enter_context(ThreadPoolExecutor(1))
            self._closing = stack.pop_all()
        self.is_direct = False
        with contextlib.suppress(OSError):  # Not every file system takes it.
            fcntl.fcntl(self._file, fcntl.F_SETFL, _DIRECT)
            self.is_direct = bool(_DIRECT)

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        """Their memory must not change until the next call of any method has returned."""
        earlier, borrows = self._writing, sum(map(len, pieces)) >= _SMALLEST_WRITE
        for piece in pieces:
            view, head = memoryview(piece), -self.size % BLOCK
            end = head + (len(view) - head) // BLOCK * BLOCK
            if not borrows or end <= head or view.readonly or memory.address(view, head) % BLOCK:
                self._copy(view)
                continue
            if self._end > self._start:
                self._copy(view[:head])
                self._take_blocks()
            self._ready.append(view[head:end])
            self.size += end - head
            if end < len(view):
                self._copy(view[end:])
        if self._ready:
            self._submit()
        if earlier:
            earlier.result()

    def sync(self, first_blocks: bytes = b"") -> None:
        """Make all durable. `first_blocks` replace the start of the file."""
        self._submit()
        assert self._writing
        self._writing.result()
        if self._end:  # This block is written again when it has filled.
            self._buffer[self._end : BLOCK] = bytes(BLOCK - self._end)
            self._write(self._offset, [self._buffer[:BLOCK]])
            os.ftruncate(self._file, self.size)
        if first_blocks:
            self._other[: len(first_blocks)] = first_blocks
            self._write(0, [self._other[: len(first_blocks)]])
        with disk.busy:
            os.fsync(self._file)
        if self._flushing:  # The system tells of a lost write only once, perhaps to that thread.
            self._flushing.result()

    def close(self) -> None:
        self._closing.close()

    def _copy(self, piece: memoryview) -> None:
        while piece:
            count = min(len(piece), _BUFFER_BYTES - self._end)
            self._buffer[self._end : self._end + count] = piece[:count]
            self._end, self.size, piece = self._end + count, self.size + count, piece[count:]
            if self._end == _BUFFER_BYTES:
                self._submit()

    def _take_blocks(self) -> None:
        if (end := self._end - self._end % BLOCK) > self._start:
            self._ready.append(self._buffer[self._start : end])
            self._start = end

    def _submit(self) -> None:
        """Queue this write before waiting for the last, so that the disk is never idle."""
        self._take_blocks()
        ready, self._ready = self._ready, []
        is_idle = self._writing is None or self._writing.done()
        writing = self._writer.submit(self._write, self._offset, ready, is_idle)
        if self._writing:
            self._writing.result()
        self._writing, self._offset = writing, self._offset + sum(map(len, ready))
        rest = self._buffer[self._start : self._end]
        self._buffer, self._other = self._other, self._buffer
        self._buffer[: len(rest)] = rest
        self._start, self._end = 0, len(rest)

    def _write(self, offset: int, pieces: list[memoryview], is_idle: bool = False) -> None:
        try:
            with disk.busy:
                os.lseek(self._file, offset, os.SEEK_SET)
                end = offset + disk.write_all(self._file, pieces)
        except OSError as error:
            if error.errno != errno.EINVAL or not self.is_direct:
                raise
            # Its blocks are larger than ours, or a size limit falls inside one.
            fcntl.fcntl(self._file, fcntl.F_SETFL, 0)
            self.is_direct = False
            return self._write(offset, pieces)
        if end - self._flushed >= _FLUSH_BYTES and (is_idle or not self.is_direct):
            self._flush_behind(end)

    def _flush_behind(self, end: int) -> None:
        if self._flushing:
            if not self._flushing.done():
                return
            self._flushing.result()
        self._flushing = self._flusher.submit(self._flush, self._flushed, end)
        self._flushed = end

    def _flush(self, start: int, end: int) -> None:
        """So that a checkpoint has little to wait for, and the output does not evict the source.

        A virtual disk may hold gigabytes of direct writes in its host's cache, so those are flushed
        too, while it has time for that.
        """
        with disk.busy:
            os.fsync(self._file)
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file, start, end - start, os.POSIX_FADV_DONTNEED)
