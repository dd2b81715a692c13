"""What the programs that read a dataset need of an image file, beyond what our decoder needs.

We overlook a missing end marker, stray bytes and broken metadata, which can end a training run.
And `datasets` turns an image by any orientation that Pillow finds, while the others never do.
"""

import re
import struct
from typing import TYPE_CHECKING

from convert.decode import pillow, png
from convert.decode.header import (
    APP1,
    EXIF,
    JPEG_END,
    JPEG_START,
    ORIENTATION_TAG,
    Header,
    Segments,
    is_whole_jpeg,
    jpeg_segments,
    without_stray_bytes,
)

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_HUFFMAN_TABLES = 0xC4
_APP0, _APP2, _APP13, _APP14, _APP15 = 0xE0, 0xE2, 0xED, 0xEE, 0xEF
# The segments that say what the colours mean: how each begins, and its least size.
_COLOUR_SEGMENTS = {_APP0: (b"JFIF", 14), _APP2: (b"ICC_PROFILE\0", 14), _APP14: (b"Adobe", 12)}
_XMP_TURNS = re.compile(rb'tiff:Orientation(?:="|>)[2-8]')
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_LONG_CHUNK = 8_000_000  # libpng refuses a longer one.
_RESOLUTION_TAG, _SHORT, _RATIONAL = 0x011A, 3, 5


def mended(data: bytes, header: Header, for_pillow: bool) -> bytes:
    """The file itself, or if a loader would trip on it, the same pixels without the cause."""
    if header.kind == "PNG" and for_pillow:
        metadata = png.only_metadata(data)
        is_plain = not metadata or (len(metadata) < _LONG_CHUNK and _is_plain_to_pillow(metadata))
        return data if is_plain else png.without_metadata(data, keep_exif=False)
    if header.kind != "JPEG" or header.bare:
        return data
    segments = jpeg_segments(data)
    if not is_whole_jpeg(data, segments):
        data += JPEG_END
    if _stray_bytes(data, segments):
        segments = jpeg_segments(data := without_stray_bytes(data, segments))
    if not for_pillow or _is_ordinary(data, segments) or _is_plain_to_pillow(data):
        return data
    return without_stray_bytes(data, [each for each in segments if _is_needed(data, *each)])


def suits_pillow(data: bytes, header: Header) -> bool:
    """For a type whose metadata is not mended. Pillow and OpenCV share their WebP decoder."""
    if header.kind == "WEBP":
        return _is_plain_to_pillow(data)
    try:
        _check_with_pillow(data, must_be_upright=True)
    except ValueError:
        return False
    return True


def check(data: bytes, library: str, must_be_upright: bool) -> None:
    """Raises ValueError for a file that we decode, and this library fails on or gets wrong."""
    if data.startswith(JPEG_START):
        _check_jpeg(data, library)
    elif data.startswith(png.SIGNATURE):
        if damage := png.damage(data):
            raise ValueError(f"the PNG is damaged: {damage}")
        if library == "Turi Create" and (exif := png.exif(data)) and exif[:2] not in (b"II", b"MM"):
            raise ValueError("the PNG's EXIF is damaged, and Turi Create stops at that")
    if library == "Pillow":
        _check_with_pillow(data, must_be_upright)


def _check_jpeg(data: bytes, library: str) -> None:
    segments = jpeg_segments(data)
    stray = _stray_bytes(data, segments)
    if JPEG_START in stray:
        raise ValueError("the JPEG has a second start marker")
    if library == "Turi Create":
        if all(marker != _HUFFMAN_TABLES for marker, _, _ in segments):
            raise ValueError("the JPEG has no Huffman tables, which Turi Create needs")
    elif data[2] != 0xFF:
        raise ValueError(
            f"the JPEG has stray bytes after its start marker, and {library} refuses it"
        )
    elif not is_whole_jpeg(data, segments):
        raise ValueError(f"the JPEG has no end marker, which {library} needs")


def _stray_bytes(jpeg: bytes, segments: Segments) -> bytes:
    stray, at = b"", len(JPEG_START)
    for _, start, end in segments:
        if start != at + 4:
            stray += jpeg[at : start - 4]
        at = end
    return stray


def _check_with_pillow(data: bytes, must_be_upright: bool) -> None:
    """As `datasets` opens it."""
    try:
        with pillow.opened(data) as image:
            pillow.load(image)
            is_turned = _is_turned(image)
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises all kinds on damaged input.
        raise ValueError(f"Pillow cannot read the image: {error}") from None
    if is_turned and must_be_upright:
        raise ValueError("the image names an orientation, which only some loaders apply")


def _is_plain_to_pillow(data: bytes) -> bool:
    """Whether Pillow takes the file's metadata, and finds no turn in it."""
    try:
        with pillow.opened(data) as image:
            return not _is_turned(image)
    except MemoryError:
        raise
    except Exception:  # Pillow raises all kinds on damaged input.
        return False


def _is_turned(image: "ImageFile") -> bool:
    from PIL.Image import Image

    # A PNG's own method would decode its pixels first.
    return Image.getexif(image).get(ORIENTATION_TAG) in range(2, 9)


def _is_ordinary(jpeg: bytes, segments: Segments) -> bool:
    """True for nearly all JPEGs. To ask Pillow about each would take as long as checking it."""
    for marker, start, end in segments:
        if marker >= _APP0 and not _is_ordinary_segment(jpeg, marker, start, end):
            return False
    return True


def _is_ordinary_segment(jpeg: bytes, marker: int, start: int, end: int) -> bool:
    if marker in _COLOUR_SEGMENTS:
        return _is_needed(jpeg, marker, start, end)
    if marker == APP1 and jpeg.startswith(EXIF, start):
        return _is_ordinary_exif(memoryview(jpeg)[start + len(EXIF) : end])
    if marker == _APP13:  # Pillow fails on one of Photoshop's resources that ends at its number.
        return not jpeg.startswith(b"8BIM", end - 6)
    return marker != APP1 or not _XMP_TURNS.search(jpeg, start, end)


def _is_ordinary_exif(exif: memoryview) -> bool:
    """Pillow reads the orientation and the resolution, and expects each in its proper type."""
    try:
        order = _BYTE_ORDERS[bytes(exif[:4])]
        (table,) = struct.unpack_from(order + "I", exif, 4)
        (entries,) = struct.unpack_from(order + "H", exif, table)
        rows = exif[table + 2 :][: 12 * entries]
        for tag, kind, count, value in struct.iter_unpack(order + "HHIH2x", rows):
            if tag == ORIENTATION_TAG and (kind, count, value) != (_SHORT, 1, 1):
                return False
            if tag == _RESOLUTION_TAG and (kind, count) != (_RATIONAL, 1):
                return False
    except (KeyError, struct.error):
        return False
    return bool(len(rows) == 12 * entries)


def _is_needed(jpeg: bytes, marker: int, start: int, end: int) -> bool:
    if marker not in _COLOUR_SEGMENTS:
        return not _APP0 <= marker <= _APP15
    name, least_size = _COLOUR_SEGMENTS[marker]
    return jpeg.startswith(name, start) and end - start >= least_size
