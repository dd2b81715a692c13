"""Where each type of file holds its colour profile."""

import struct
import zlib
from collections.abc import Callable

from convert.decode import extra_codecs, heif, png, tiff
from convert.decode.header import Header, jpeg_segments

Profile = bytes | tuple[int, int]
"""An ICC profile, or the numbers of the primaries and of the transfer curve in ITU-T H.273."""

_APP2, _JPEG_NAME = 0xE2, b"ICC_PROFILE\0"
_GIF_EXTENSION = b"\x21\xff\x0bICCRGBG1012"
_LARGEST = 16 << 20  # As much as a JPEG can hold.


def find(data: bytes, header: Header) -> Profile | None:
    """None if it has none, or if what holds it is damaged."""
    if header.bare or header.kind not in _FINDERS:
        return None
    try:
        return _FINDERS[header.kind](data) or None
    except (LookupError, struct.error, zlib.error):
        return None


def _of_jpeg(data: bytes) -> bytes:
    """Its parts are numbered, and may come in any order."""
    parts = [
        data[start + len(_JPEG_NAME) : end]
        for marker, start, end in jpeg_segments(data)
        if marker == _APP2 and data.startswith(_JPEG_NAME, start)
    ]
    return b"".join([part[2:] for part in sorted(parts)])


def _of_png(data: bytes) -> Profile:
    chunks = {kind: chunk[8:-4] for kind, chunk in png.chunks(data)}
    if b"cICP" in chunks:
        return chunks[b"cICP"][0], chunks[b"cICP"][1]
    _, _, packed = bytes(chunks.get(b"iCCP", b"")).partition(b"\0")
    return zlib.decompressobj().decompress(packed[1:], _LARGEST)


def _of_tiff(data: bytes) -> bytes:
    page, _ = tiff.main_page(data)
    start, size = page.tags.get(tiff.Tag.PROFILE, (0, 0)) if page else (0, 0)
    return data[start : start + min(size, _LARGEST)]


def _of_webp(data: bytes) -> bytes:
    """It must follow the first chunk."""
    kind, size = struct.unpack_from("<4sI", data, 30)
    return data[38 : 38 + size] if (data[12:16], kind) == (b"VP8X", b"ICCP") else b""


def _of_heif(data: bytes) -> Profile:
    colours = heif.colours(data)
    return colours.profile or (colours.primaries, colours.transfer or 0)


def _of_jpeg_2000(data: bytes) -> bytes:
    boxes = heif.boxes(dict(heif.boxes(memoryview(data)))[b"jp2h"])
    return next((bytes(box[3:]) for kind, box in boxes if kind == b"colr" and box[0] > 1), b"")


def _of_bmp(data: bytes) -> bytes:
    """Only the fifth version of its header has a place for one."""
    version, space, start, size = struct.unpack_from("<I52x4s52xII", data, 14)
    return data[14 + start : 14 + start + size] if (version, space) == (124, b"DEBM") else b""


def _of_gif(data: bytes) -> bytes:
    _, _, blocks = data.partition(_GIF_EXTENSION)
    parts, at = [], 0
    while size := blocks[at]:
        parts.append(blocks[at + 1 : at + 1 + size])
        at += 1 + size
    return b"".join(parts)


_FINDERS: dict[str, Callable[[bytes], Profile]] = {
    "JPEG": _of_jpeg,
    "PNG": _of_png,
    "TIFF": _of_tiff,
    "WEBP": _of_webp,
    "AVIF": _of_heif,
    "HEIC": _of_heif,
    "JPEG XL": extra_codecs.jpeg_xl_profile,
    "JPEG2000": _of_jpeg_2000,
    "BMP": _of_bmp,
    "GIF": _of_gif,
}
