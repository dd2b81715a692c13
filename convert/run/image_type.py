"""The one type of image file, for a format that holds no other beside it."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from convert.decode import webp
from convert.decode.header import JPEG_START
from convert.entries import Entries, Row
from convert.errors import BadImageError
from convert.metrics import Metrics
from convert.picture import Content
from convert.storage.root import Root

_FILES, _NAMES, _READERS = 100, 1000, 8
_LOSSLESS_NAME = re.compile(rb"(?i)\.(png|bmp|tiff?|gif|p[bgpn]m)$")
_LOSSY_NAME = re.compile(rb"(?i)\.(jpe?g|avif|hei[cf])$")


class _File(NamedTuple):
    is_lossy: bool
    size: int

    @classmethod
    def of(cls, data: Content) -> "_File":
        if not isinstance(data, bytes):
            return cls(False, data.size)
        is_heic_or_avif = data.startswith(b"ftyp", 4)
        is_lossy_webp = webp.is_webp(data) and webp.is_lossy(data)
        return cls(data.startswith(JPEG_START) or is_heic_or_avif or is_lossy_webp, len(data))


def best_type(entries: Entries, root: Root) -> str:
    """PNG if lossless files hold most of the source's bytes, and otherwise JPEG."""
    files = _sample(entries, root)
    lossy_share = fmean([file.is_lossy for file in files] or [True])
    # An archive shows only its first files, and those need not be the list's.
    is_partial = "archive" in root.orders and entries.unit != "record"
    if not files or (is_partial and not len(entries) == len(files) < _FILES):
        names = map(entries.name, entries.spread(_NAMES).tolist())
        lossy_share = fmean(_chance_of_lossy(name, lossy_share) for name in names)
    sizes = [file.size for file in files] or [1]
    lossy = fmean([file.size for file in files if file.is_lossy] or sizes)
    lossless = fmean([file.size for file in files if not file.is_lossy] or sizes)
    is_png = lossless * (1 - lossy_share) > lossy * lossy_share
    return "png" if is_png else "jpg"


def _chance_of_lossy(name: bytes, otherwise: float) -> float:
    return 0 if _LOSSLESS_NAME.search(name) else 1 if _LOSSY_NAME.search(name) else otherwise


def _sample(entries: Entries, root: Root) -> list[_File]:
    if "archive" in root.orders:
        with contextlib.closing(root.sweep_sample(entries, None, Metrics())) as first:
            return [_File.of(data) for data, _ in islice(first, _FILES)]

    def read(row: Row) -> _File | None:
        try:
            return _File.of(root.read(row))
        except BadImageError:
            return None

    with ThreadPoolExecutor(_READERS) as threads:
        return [file for file in threads.map(read, entries.rows(entries.spread(_FILES), 0)) if file]
