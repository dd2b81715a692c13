"""ROOT, whatever it is: a folder, a URL, an archive or a dataset."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO, Protocol

from convert import text
from convert.entries import Entries, Row
from convert.errors import ConvertError
from convert.job import Job, PathLike
from convert.sources.files import Files


class Root(Protocol):
    """It is pickled and sent to the workers, which call `read` from several threads."""

    def exists(self, name: bytes) -> bool: ...

    def names(self) -> Iterator[bytes]:
        """The relative path of every file, in no order."""

    def check(self, entries: Entries) -> None:
        """Fail now, and not after a million skipped images, if the entries are not here."""

    def read(self, row: Row) -> bytes:
        """Raises BadImageError for a fault of the file, and ConvertError for one of the storage."""


def open_root(job: Job) -> Root:
    return Files(os.fsdecode(job.root), job.retry_seconds)


def shown(location: PathLike) -> str:
    return text.show(text.without_password(os.fspath(location)))


@contextlib.contextmanager
def open_input(location: PathLike) -> Iterator[BinaryIO]:
    """A list or the like, from a path or a URL."""
    try:
        with open(location, "rb") as file:
            yield file
    except OSError as error:
        raise ConvertError(f"cannot read {shown(location)}: {error.strerror or error}.") from None
