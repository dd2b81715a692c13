"""A TIFF's first page as its tags describe it. Pillow gives no details of one that it refuses."""

import struct
from typing import NamedTuple

from convert.decode.geometry import Size

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_INTEGERS = {1: "B", 3: "H", 4: "I", 16: "Q"}
_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _CHANNELS, _SAMPLE_FORMAT = 256, 257, 258, 259, 277, 339
_STRIPS, _STRIP_SIZES, _TILES, _TILE_SIZES = 273, 279, 324, 325
_NUMBERS = {2: "signed", 3: "floating-point", 5: "complex", 6: "complex"}
_COMMON_COMPRESSIONS = (1, 2, 3, 4, 5, 7, 8, 32773, 32946)
_RARE_COMPRESSIONS = {
    **dict.fromkeys((33003, 33005, 34712), "JPEG 2000"),
    **dict.fromkeys((50002, 52546), "JPEG XL"),
    34887: "LERC",
    50001: "WebP",
}


class Page(NamedTuple):
    """The layout of a page."""

    size: Size
    channels: int
    bits: int
    numbers: str
    """What kind its samples are, such as unsigned."""
    rare_compression: str | None
    is_whole: bool
    """All its strips or tiles lie inside the file."""

    @property
    def is_rare(self) -> bool:
        return bool(self.rare_compression) or self.channels > 4 or self.numbers != "unsigned"

    def __str__(self) -> str:
        channels = "1 channel" if self.channels == 1 else f"{self.channels} channels"
        compression = f", compressed as {self.rare_compression}" if self.rare_compression else ""
        return f"a TIFF with {channels} of {self.bits}-bit {self.numbers} samples{compression}"


def first_page(tiff: bytes) -> Page | None:
    """None if its tags are damaged."""
    try:
        tags = _tags(tiff)
        starts, sizes = (_TILES, _TILE_SIZES) if _TILES in tags else (_STRIPS, _STRIP_SIZES)
        channels, bits, numbers, compression = (
            tags.get(tag, (1,))[0] for tag in (_CHANNELS, _BITS, _SAMPLE_FORMAT, _COMPRESSION)
        )
        name = _RARE_COMPRESSIONS.get(compression, f"type {compression}")
        return Page(
            (tags[_WIDTH][0], tags[_HEIGHT][0]),
            channels,
            bits,
            _NUMBERS.get(numbers, "unsigned"),
            None if compression in _COMMON_COMPRESSIONS else name,
            max(map(sum, zip(tags[starts], tags[sizes], strict=True))) <= len(tiff),
        )
    except (struct.error, LookupError, ValueError, OverflowError):
        return None


def _tags(tiff: bytes) -> dict[int, tuple[int, ...]]:
    """Those that hold whole numbers. A BigTIFF has the same layout with wider fields."""
    order, is_big = "<" if tiff.startswith(b"II") else ">", b"+" in tiff[2:4]
    offset = struct.Struct(order + ("Q" if is_big else "I"))
    length = struct.Struct(order + ("Q" if is_big else "H"))
    entry = struct.Struct(order + ("HHQ8s" if is_big else "HHI4s"))
    (table,) = offset.unpack_from(tiff, offset.size)
    (entries,) = length.unpack_from(tiff, table)
    tags = {}
    for index in range(entries):
        tag, kind, count, field = entry.unpack_from(tiff, table + length.size + index * entry.size)
        if kind in _INTEGERS and tag <= _SAMPLE_FORMAT and tag not in tags:
            values = struct.Struct(f"{order}{count}{_INTEGERS[kind]}")
            inline = values.size <= len(field)
            place = (field, 0) if inline else (tiff, offset.unpack(field)[0])
            tags[tag] = values.unpack_from(*place)
    return tags
