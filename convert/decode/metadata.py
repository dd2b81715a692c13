"""What a file holds beside its pixels: finding its colour profile, and dropping the rest."""

import struct
import zlib
from collections.abc import Callable

from convert.decode.filetypes import (
    bmp,
    extra_codecs,
    gif,
    heif,
    jpeg,
    jpeg_2000,
    netpbm,
    png,
    tiff_rewrite,
    webp,
)
from convert.decode.header import Header

Profile = bytes | tuple[int, int]
"""An ICC profile, or the numbers of the primaries and of the transfer curve in ITU-T H.273."""

_PROFILES: dict[str, Callable[[bytes], Profile]] = {
    "JPEG": jpeg.profile,
    "PNG": png.profile,
    "WEBP": webp.profile,
    "AVIF": heif.profile,
    "HEIC": heif.profile,
    "JPEG XL": extra_codecs.jpeg_xl_profile,
    "JPEG2000": jpeg_2000.profile,
    "BMP": bmp.profile,
    "GIF": gif.profile,
}
_STRIPPERS: dict[str, Callable[[bytes], bytes | None]] = {
    "PNG": png.stripped,
    "WEBP": webp.stripped,
    "BMP": bmp.stripped,
    "PPM": netpbm.stripped,
    "GIF": gif.stripped,
}


def profile(data: bytes, header: Header) -> Profile:
    """Empty if it has none, or if what holds it is damaged."""
    if header.page:
        return header.page.profile(data)
    if header.bare or header.kind not in _PROFILES:
        return b""
    try:
        return _PROFILES[header.kind](data)
    except (LookupError, struct.error, zlib.error):
        return b""


def can_strip(data: bytes, header: Header) -> bool:
    return header.kind in ("JPEG", "PNG") or stripped(data, header) is not None


def stripped(data: bytes, header: Header) -> bytes | None:
    """The file with only its first image, as it is coded, and what says how the samples look.

    So no private data is left. None where that cannot be done.
    """
    if header.bare and header.end:
        return data[: header.end]
    if header.kind == "JPEG":
        return jpeg.stripped(data, header.end)
    if header.page:
        return tiff_rewrite.stripped(data, header.page)
    return _STRIPPERS[header.kind](data) if header.kind in _STRIPPERS else None
