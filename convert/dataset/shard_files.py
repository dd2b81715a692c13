"""Telling a shard from the other files in a folder, by its name and by its content."""

import os
import re
from pathlib import Path
from pkgutil import resolve_name

from convert import formats
from convert.catalog import FORMATS, FormatInfo
from convert.dataset.unpacked import UNREAD, compression_of
from convert.errors import ConvertError, StorageError
from convert.formats import cells
from convert.formats.manifest import Store
from convert.paths import is_url

KINDS = [kind for kind in FORMATS.values() if kind.recognizer]
_COMPRESSED = re.compile(r"(?i)\.(gz|gzip|zlib|zz|bz2|xz|zstd?|lz4)$")
_COMPRESSED_TAR = re.compile(r"(?i)\.t(gz|bz2?|xz)$")


def decompressed(name: str) -> str:
    return _COMPRESSED.sub("", _COMPRESSED_TAR.sub(".tar", name))


def format_by_name(name: str) -> FormatInfo | None:
    """The format of a file that is named as a shard, compressed or not."""
    plain = decompressed(name).lower()
    return next((kind for kind in KINDS if re.fullmatch(kind.shard_names, plain)), None)


def named_as(kind: FormatInfo, files: list[Path]) -> list[Path]:
    """Of a shard that is there both plain and compressed, only one file counts."""
    found: dict[Path, Path] = {}
    for file in sorted(files, key=lambda file: (file.name != decompressed(file.name), file)):
        if format_by_name(file.name) == kind and file.stem != "metadata":
            found.setdefault(file.with_name(decompressed(file.name)), file)
    return sorted(found.values())


def is_shard(kind: FormatInfo, file: Path) -> bool:
    """One that we cannot unpack goes by its name, so that opening it can say what to do."""
    if format_by_name(file.name) == kind and compression_of(file) in UNREAD:
        return True
    return bool(resolve_name(kind.recognizer)(file))


def holds_images(file: Path, default: FormatInfo | None = None) -> bool:
    """Whether a file is a shard, and not a table of captions, say. A damaged shard counts."""
    kind = format_by_name(file.name) or default
    is_readable = is_url(file) or os.access(file, os.R_OK)
    try:
        if kind and is_readable and file.is_file() and is_shard(kind, file):
            if not compression_of(file):
                formats.get(kind.name).open_reader(Store(file), None)
            return True
    except StorageError:
        raise
    except (ConvertError, ValueError, OSError) as error:
        return not isinstance(error, cells.NoImagesError)
    return False
