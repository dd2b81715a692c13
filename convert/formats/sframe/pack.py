"""From values to blocks, in the plainest typed layouts. Turi misreads slices of mixed blocks."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from convert.fields import Rect
from convert.formats.sframe.values import GROUP, IMAGE_HEAD, TAGGED, Type
from convert.picture import Shape
from convert.text import utf8

IMAGE_START = 2 + IMAGE_HEAD.size
_FULL_WIDTH = b"\x1c\x00"  # Begins a group of 64-bit integers.


def image_head(shape: Shape, kind: int, size: int) -> bytes:
    """The bytes before the image data in a block of one image."""
    channels, height, width = shape
    return _start(Type.IMAGE) + IMAGE_HEAD.pack(height, width, channels, kind, size)


def image_block_size(block: bytes | memoryview) -> int:
    return IMAGE_START + int(IMAGE_HEAD.unpack_from(block, 2)[-1])


def annotations(rects: Sequence[Rect]) -> bytes:
    """A block of one row: its boxes, as Turi's object detector wants them."""
    return _start(Type.LIST) + struct.pack("<Q", len(rects)) + b"".join(map(_rectangle, rects))


def integers(values: ArrayLike) -> bytes:
    return _start(Type.INT) + _groups(values)


def strings(values: Sequence[bytes]) -> bytes:
    return _start(Type.STR) + b"\0" + _groups(list(map(len, values))) + b"".join(values)


def arrays(rows: ArrayLike) -> bytes:
    count, length = np.shape(rows)
    return _start(Type.ARRAY) + _groups([length] * count) + _floats(rows)


def cells(kind: Type, values: Sequence[Any]) -> bytes:
    """Integers, floats or strings, any of which may be missing."""
    if not (present := [value for value in values if value is not None]):
        return _start(Type.MISSING)
    if kind == Type.STR:
        block = strings([utf8(value).encode() for value in present])
    else:
        block = integers(present) if kind == Type.INT else _start(kind) + _floats(present)
    if len(present) == len(values):
        return block
    missing = np.packbits([value is None for value in values], bitorder="little").tobytes()
    return bytes((2, kind)) + missing + bytes(-len(missing) % 8) + block[2:]


def _start(kind: Type) -> bytes:
    return bytes((1, kind))


def _groups(values: ArrayLike) -> bytes:
    data, step = np.asarray(values, "<i8").tobytes(), 8 * GROUP
    return b"".join(_FULL_WIDTH + data[at : at + step] for at in range(0, len(data), step))


def _floats(values: ArrayLike) -> bytes:
    bits = np.ascontiguousarray(values, np.float64).view(np.uint64)
    return _groups((bits << 1 | bits >> 63).view(np.int64))


def _rectangle(rect: Rect) -> bytes:
    label, left, top, width, height = rect
    centre = {"x": left + width / 2, "y": top + height / 2}
    coordinates = {**centre, "width": width, "height": height}
    return _tagged({"label": label, "type": "rectangle", "coordinates": coordinates})


def _tagged(value: str | float | dict[str, Any]) -> bytes:
    if isinstance(value, str):
        return _tagged_text(value)
    if isinstance(value, dict):
        pairs = [_tagged_text(key) + _tagged(item) for key, item in value.items()]
        return struct.pack("<BQ", TAGGED + Type.DICT, len(pairs)) + b"".join(pairs)
    return struct.pack("<Bd", TAGGED + Type.FLOAT, value)


@lru_cache(maxsize=4096)
def _tagged_text(text: str) -> bytes:
    data = utf8(text).encode()
    return struct.pack("<BQ", TAGGED + Type.STR, len(data)) + data
