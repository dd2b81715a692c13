"""The one type of image file, for a format that holds no other beside it."""

import re
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import NamedTuple

from convert.decode.filetypes import jpeg, webp
from convert.entries import Entries, Row
from convert.errors import BadImageError
from convert.picture import Content
from convert.storage.root import Root

_FILES, _NAMES, _READERS = 100, 1000, 8
_LOSSLESS_NAME = re.compile(rb"(?i)\.(png|bmp|tiff?|gif|p[bgpn]m)$")
_LOSSY_NAME = re.compile(rb"(?i)\.(jpe?g|avif|hei[cf])$")


class _File(NamedTuple):
    is_lossy: bool
    size: int
    is_webp: bool = False

    @classmethod
    def of(cls, data: Content) -> "_File":
        if not isinstance(data, bytes):
            return cls(False, data.size)
        is_heic_or_avif = data.startswith(b"ftyp", 4)
        is_lossy_webp = (is_webp := webp.is_webp(data)) and webp.is_lossy(data)
        is_lossy = data.startswith(jpeg.START) or is_heic_or_avif or is_lossy_webp
        return cls(is_lossy, len(data), is_webp)


def best_type(entries: Entries, root: Root) -> str:
    """PNG if lossless files hold most of the source's bytes, and otherwise JPEG. But a dataset of
    WebP stays one."""
    first = root.first_files(entries, _FILES)
    files = list(map(_File.of, first)) if first else _spread_files(entries, root)
    if entries.unit == "record" and files and all(own.is_webp and own.is_lossy for own in files):
        return "webp"
    lossy_share = fmean([file.is_lossy for file in files] or [True])
    # An archive shows only its first files, and those need not be the list's.
    is_partial = first and entries.unit != "record"
    if not files or (is_partial and not len(entries) == len(files) < _FILES):
        lossy_share = lossy_share_by_name(entries, otherwise=lossy_share)
    sizes = [file.size for file in files] or [1]
    lossy = fmean([file.size for file in files if file.is_lossy] or sizes)
    lossless = fmean([file.size for file in files if not file.is_lossy] or sizes)
    is_png = lossless * (1 - lossy_share) > lossy * lossy_share
    return "png" if is_png else "jpg"


def lossy_share_by_name(entries: Entries, otherwise: float) -> float:
    """A name that does not tell counts as `otherwise`."""
    return fmean(
        0 if _LOSSLESS_NAME.search(name) else 1 if _LOSSY_NAME.search(name) else otherwise
        for name in map(entries.name, entries.spread(_NAMES).tolist())
    )


def _spread_files(entries: Entries, root: Root) -> list[_File]:
    def read(row: Row) -> _File | None:
        try:
            return _File.of(root.read(row))
        except BadImageError:
            return None

    with ThreadPoolExecutor(_READERS) as threads:
        return [file for file in threads.map(read, entries.rows(entries.spread(_FILES), 0)) if file]
