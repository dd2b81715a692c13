"""From a path or a URL, as the user gave it, to something that can be read."""

import contextlib
import io
import os
from collections.abc import Iterator
from typing import BinaryIO

from convert import text
from convert.errors import ConvertError
from convert.paths import PathLike, is_object_storage, is_url
from convert.storage.archive import Archive
from convert.storage.folder import Folder
from convert.storage.retry import patience
from convert.storage.root import FileRoot
from convert.storage.stream import RetryingFile
from convert.storage.url_folder import S3Folder, UrlFolder


def open_root(location: PathLike) -> FileRoot:
    root = os.fsdecode(location)
    if archive := Archive.find(root):
        return archive
    if is_object_storage(root):
        return S3Folder(root)
    return (UrlFolder if is_url(root) else Folder)(root)


@contextlib.contextmanager
def open_input(location: PathLike) -> Iterator[BinaryIO]:
    """A list or the like: from a path, a URL, or inside an archive, as in lists.tar/val.txt."""
    location = os.fsdecode(location)
    try:
        archive = None if os.path.exists(location) else Archive.find(location)
        if archive and archive.inside:
            yield io.BytesIO(archive.content())
        else:
            with RetryingFile(location, patience.get()).buffered() as file:
                yield file
    except OSError as error:
        raise ConvertError(
            f"cannot read {text.show(location)}: {error.strerror or error}."
        ) from None
