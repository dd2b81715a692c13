"""The kinds of value that an SFrame holds, and the structures that reader and writer share."""

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np


class Type(IntEnum):
    """Of a column or a value, by Turi's numbers."""

    INT = 0
    FLOAT = 1
    STR = 2
    ARRAY = 3
    LIST = 4
    DICT = 5
    DATETIME = 6
    MISSING = 7
    IMAGE = 8
    NDARRAY = 9


JPEG, PNG, RAW = range(3)
TAGGED = 0x80
GROUP = 128
"""Integers are packed this many at a time."""

IMAGE_HEAD = struct.Struct("<x5Q")
"""Height, width, channels, format, and the number of bytes that follow."""

BLOCK_ENTRY = np.dtype(
    [(field, "<u8") for field in ("at", "stored", "size", "values", "flags", "unused")]
)
"""What a segment's footer says of each block."""
LZ4, TYPED, MIXED, EXTENDED = 1, 2, 4, 8


class TuriImage(NamedTuple):
    """A value of an image column."""

    height: int
    width: int
    channels: int
    format: int
    """JPEG or PNG for a file, or RAW for rows of interleaved gray, RGB or RGBA."""
    data: bytes

    @property
    def encoded(self) -> bool:
        return self.format != RAW
