"""A folder of small annotation files, read whole: on a disk, in an archive or behind a URL."""

import io
import os
from collections.abc import Set
from concurrent.futures import ThreadPoolExecutor

from convert import text
from convert.entries import Row
from convert.errors import BadImageError, ConvertError
from convert.labels.textfile import TextFile, suffix_of, without_query
from convert.paths import is_url
from convert.storage.archive import Archive
from convert.storage.locations import open_root

MAX_DOCUMENT_BYTES = 200_000_000
_URL_READERS = 32


def read_documents(folder: str, names: Set[bytes], as_saved: bool = False) -> dict[bytes, bytes]:
    """The text of each of these files, by its path in the folder."""

    def shown(name: bytes) -> str:
        return text.child_path(text.show(folder), name)

    def whole(name: bytes, content: bytes) -> bytes:
        return TextFile(io.BytesIO(content), shown(name)).whole(MAX_DOCUMENT_BYTES, as_saved)

    if names and (archive := Archive.find(folder)):
        found = {name: whole(name, data) for name, data in archive.documents(names.__contains__)}
        if absent := names - found.keys():
            raise ConvertError(f"cannot read {shown(min(absent))}: it is not a plain file.")
        return found

    def read(name: bytes) -> bytes:
        try:
            return whole(name, root.read(Row(0, name, 0)))
        except BadImageError as error:
            raise ConvertError(f"cannot read {shown(name)}: {error}.") from None

    root, ordered = open_root(folder), sorted(names)
    if not is_url(folder):
        return {name: read(name) for name in ordered}
    with ThreadPoolExecutor(_URL_READERS) as pool:
        return dict(zip(ordered, pool.map(read, ordered), strict=True))


def may_be_folder(location: str) -> bool:
    path = without_query(location)
    if os.path.isdir(location) or (is_url(location) and path.endswith(("/", "/labels"))):
        return True
    archive = None if suffix_of(location) else Archive.find(location)
    return bool(archive and archive.inside)
