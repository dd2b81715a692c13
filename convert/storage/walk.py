"""The files in a tar or a zip, in the order in which they lie. Nothing is ever unpacked."""

import bz2
import gzip
import lzma
import os
import tarfile
from collections.abc import Callable, Generator
from pathlib import PurePath
from typing import Any

from convert.errors import ConvertError
from convert.storage.members import Member
from convert.storage.stream import RetryingFile
from convert.storage.tar import TarWalk, is_header
from convert.storage.zip import ZIP_STARTS, walk_zip

_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_UNSUPPORTED = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x04\x22\x4d\x18": "compressed with lz4",
    b"7z\xbc\xaf\x27\x1c": "a 7z archive",
    b"Rar!\x1a\x07": "a RAR archive",
}
_TAR_MARK_AT = 257


def is_archive(path: PurePath) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
    is_tar = start.startswith(b"ustar", _TAR_MARK_AT) or path.suffix.lower() == ".tar"
    return is_tar or start.startswith((*ZIP_STARTS, *_COMPRESSIONS, *_UNSUPPORTED))


def walk_archive(
    file: RetryingFile, cursor: int = 0, skim: bool = False, folders: set[bytes] | None = None
) -> Generator[Member]:
    """To `skim` is to seek from header to header, and not to read ahead. The folders that have
    an entry of their own are added to `folders`."""
    folders = set() if folders is None else folders
    if not file.seekable():
        raise ConvertError(f"cannot read {file.shown}: it is empty, or its size is unknown.")
    source = file.buffered(3 * tarfile.BLOCKSIZE) if skim else file.buffered()
    magic = source.read(tarfile.BLOCKSIZE)
    source.seek(0)
    if is_header(magic):
        magic = b""  # A plain tar begins with a name, which may look like another format's mark.
    if kind := next((k for start, k in _UNSUPPORTED.items() if magic.startswith(start)), None):
        raise ConvertError(
            f"{file.shown} is {kind}, which cannot be read. Unpack it, or make it a zip or a tar "
            "(plain, gzip, bzip2 or xz)."
        )
    if magic.startswith(ZIP_STARTS):
        yield from walk_zip(file, source, cursor, folders)
    else:
        opener = next((o for start, o in _COMPRESSIONS.items() if magic.startswith(start)), None)
        tar = opener(source) if opener else source
        yield from TarWalk(file, bool(opener), folders).members(tar, cursor)
