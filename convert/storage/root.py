"""ROOT, whatever it is: a folder, a URL, an archive or a dataset."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import BinaryIO, Protocol

from convert import text
from convert.entries import Entries, Row
from convert.errors import ConvertError
from convert.job import Job, PathLike, is_url
from convert.storage.archive import Archive
from convert.storage.folder import Folder
from convert.storage.stream import RetryingFile
from convert.storage.url import UrlFolder

_RETRY_SECONDS = 10


class Root(Protocol):
    """It is pickled and sent to the workers, which call `read` from several threads."""

    def check(self, entries: Entries) -> None:
        """Fail now, and not after a million skipped images, if the entries are not here."""

    def read(self, row: Row) -> bytes:
        """Raises BadImageError for a fault of the file, and ConvertError for one of the storage."""


def open_root(job: Job) -> Archive | Folder:
    root = os.fsdecode(job.root)
    if archive := Archive.find(root, job.retry_seconds):
        return archive
    return (UrlFolder if is_url(root) else Folder)(root, job.retry_seconds)


@contextlib.contextmanager
def open_input(location: PathLike) -> Iterator[BinaryIO]:
    """A list or the like: from a path, a URL, or inside an archive, as in lists.tar/val.txt."""
    location = os.fsdecode(location)
    try:
        archive = None if os.path.exists(location) else Archive.find(location, _RETRY_SECONDS)
        if archive and archive.inside:
            yield io.BytesIO(archive.content())
        else:
            with RetryingFile(location, _RETRY_SECONDS).buffered() as file:
                yield file
    except OSError as error:
        raise ConvertError(
            f"cannot read {text.show(location)}: {error.strerror or error}."
        ) from None
