"""Dropping what a file holds beside its pixels."""

from collections.abc import Callable

from convert.decode.filetypes import bmp, gif, jpeg, netpbm, png, tiff, webp
from convert.decode.header import Header

_STRIPPERS: dict[str, Callable[[bytes], bytes | None]] = {
    "PNG": png.stripped,
    "WEBP": webp.stripped,
    "BMP": bmp.stripped,
    "PPM": netpbm.stripped,
    "GIF": gif.stripped,
}


def can_strip(data: bytes, header: Header) -> bool:
    return header.kind in ("JPEG", "PNG") or stripped(data, header) is not None


def stripped(data: bytes, header: Header, end: int = 0) -> bytes | None:
    """The file with only its first image, as it is coded, and what says how the samples look.

    So no private data is left. None where that cannot be done. `end` is as in `Work`.
    """
    if header.bare and end:
        return data[:end]
    if header.kind == "JPEG":
        return jpeg.stripped(data, end)
    if header.page:
        return tiff.stripped(data, header.page)
    return _STRIPPERS[header.kind](data) if header.kind in _STRIPPERS else None
