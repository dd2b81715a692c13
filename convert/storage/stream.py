"""One large file, such as a list or an archive, read in spite of passing faults of the storage."""

import contextlib
import io
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from convert import text
from convert.errors import ConvertError, StorageError
from convert.paths import is_url
from convert.storage import url
from convert.storage.retry import is_transient, retry

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

T = TypeVar("T")
_BUFFER_BYTES = 1 << 20
_UNTRANSLATED = contextlib.nullcontext()


class RetryingFile(io.RawIOBase):
    """After a failed read it opens the file again, and goes on from the same byte."""

    def __init__(self, location: str, retry_seconds: float, version: object = None) -> None:
        """`version` is that of an earlier reading, which this one must agree with."""
        self._location, self._retry_seconds = location, retry_seconds
        self.shown, self._is_url = text.show(location), is_url(location)
        self.position = 0
        self._file: BinaryIO | None = None
        self.version = version
        try:
            self.size = retry(self._measure, retry_seconds, is_transient)
        except OSError as error:
            failure = StorageError if is_transient(error) else ConvertError
            raise failure(f"cannot read {self.shown}: {error.strerror}.") from None

    def buffered(self, size: int = _BUFFER_BYTES) -> BinaryIO:
        return io.BufferedReader(self, size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.size > 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        seconds = self._retry_seconds if self.seekable() else 0
        read = partial(self._read_once, buffer)
        count = read_or_stop(read, self._location, self.position, seconds)
        if not count and self.position < self.size and memoryview(buffer).nbytes:
            raise changed(self._location)
        self.position += count
        return count

    def close(self) -> None:
        self._drop()
        super().close()

    def _measure(self) -> int:
        self._file = self._open()
        return self._file.seek(0, os.SEEK_END) if self._file.seekable() else 0

    def _read_once(self, buffer: "WriteableBuffer") -> int:
        try:
            with url.as_os_errors(self._location) if self._is_url else _UNTRANSLATED:
                self._file = self._file or self._open()
                if self.size:
                    self._file.seek(self.position)
                count: int = self._file.readinto(buffer)  # type: ignore[attr-defined]
                if self.size and not self._is_url:
                    self._check(stamp(self._file.fileno()))
                return count
        except OSError:
            self._drop()
            raise

    def _open(self) -> BinaryIO:
        """To go on in a file that has been replaced would join parts of the two."""
        if not self._is_url:
            self._check(stamp(self._location))
            return io.FileIO(self._location)
        file, version = url.open_url(self._location)
        self._check(version)
        return file

    def _check(self, version: object) -> None:
        if self.version not in (None, version):
            raise changed(self._location)
        self.version = version

    def _drop(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()


def stamp(file: int | str) -> tuple[int, int]:
    """Changes when a file on a disk is written or replaced."""
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def changed(location: str) -> ConvertError:
    return ConvertError(
        f"{text.show(location)} has changed during the run: it was written or replaced while it "
        "was read. Run this again."
    )


def read_or_stop(read: Callable[[], T], location: str, offset: int, retry_seconds: float) -> T:
    try:
        return retry(read, retry_seconds)
    except OSError as error:
        raise StorageError(
            f"reading {text.show(location)} at byte {offset:,} failed for {retry_seconds:g} s: "
            f"{error.strerror}. Check the storage."
        ) from None
