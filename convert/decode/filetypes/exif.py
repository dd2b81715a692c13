"""The orientation in EXIF data. Pillow's parser would add a tenth to a small photo's decoding."""

import struct
from collections.abc import Iterator

ORIENTATION_TAG = 0x0112
_RESOLUTION_TAG, _SHORT, _RATIONAL = 0x011A, 3, 5


def orientation(exif: bytes | memoryview) -> int:
    """As OpenCV reads it."""
    try:
        turn = next((value for tag, _, _, value in _entries(exif) if tag == ORIENTATION_TAG), 1)
    except struct.error:
        return 1  # Broken EXIF does not spoil the pixels.
    return turn if 1 <= turn <= 8 else 1


def is_ordinary(exif: bytes) -> bool:
    """Pillow reads the orientation and the resolution, and expects each in its proper type."""
    try:
        for tag, kind, count, value in _entries(exif[:-2]):  # So the last entry must be whole.
            if tag == ORIENTATION_TAG and (kind, count, value) != (_SHORT, 1, 1):
                return False
            if tag == _RESOLUTION_TAG and (kind, count) != (_RATIONAL, 1):
                return False
    except struct.error:
        return False
    return exif.startswith((b"II*\0", b"MM\0*"))


def with_only(orientation: int) -> bytes:
    return b"MM\0*" + struct.pack(">IHHHIH6x", 8, 1, ORIENTATION_TAG, _SHORT, 1, orientation)


def _entries(exif: bytes | memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Of its first table: the tag, type, count, and first two bytes of the value."""
    order = "<" if bytes(exif[:2]) == b"II" else ">"
    (table,) = struct.unpack_from(order + "I", exif, 4)
    (count,) = struct.unpack_from(order + "H", exif, table)
    for at in range(table + 2, table + 2 + 12 * count, 12):
        yield struct.unpack_from(order + "HHIH", exif, at)
