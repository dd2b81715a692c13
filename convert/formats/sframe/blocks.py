"""The blocks in which a frame's values lie.

We write the plainest typed layouts, as Turi misreads slices of mixed blocks. We read every layout
that it writes.
"""

import struct
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convert.fields import Rect
from convert.picture import Shape
from convert.text import utf8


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
IMAGE_START = 2 + IMAGE_HEAD.size
_FULL_WIDTH = b"\x1c\x00"  # Begins a group of 64-bit integers.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NO_ZONE, _ZONE_SHIFT = 89, 25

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


def image_head(shape: Shape, kind: int, size: int) -> bytes:
    """The bytes before the image data in a block of one image."""
    channels, height, width = shape
    return _start(Type.IMAGE) + IMAGE_HEAD.pack(height, width, channels, kind, size)


def image_block_size(block: bytes | memoryview) -> int:
    return IMAGE_START + int(IMAGE_HEAD.unpack_from(block, 2)[-1])


def of_boxes(rects: Sequence[Rect]) -> bytes:
    """A block of one row: its boxes, as Turi's object detector wants them."""
    return _start(Type.LIST) + struct.pack("<Q", len(rects)) + b"".join(map(_pack_box, rects))


def of_integers(values: ArrayLike) -> bytes:
    return _start(Type.INT) + _pack_integers(values)


def of_strings(values: Sequence[bytes]) -> bytes:
    return _start(Type.STR) + b"\0" + _pack_integers(list(map(len, values))) + b"".join(values)


def of_arrays(rows: ArrayLike) -> bytes:
    count, length = np.shape(rows)
    return _start(Type.ARRAY) + _pack_integers([length] * count) + _pack_floats(rows)


def of_cells(kind: Type, values: Sequence[Any]) -> bytes:
    """Integers, floats or strings, any of which may be missing."""
    if not (present := [value for value in values if value is not None]):
        return _start(Type.MISSING)
    if kind == Type.STR:
        block = of_strings([utf8(value).encode() for value in present])
    else:
        block = of_integers(present) if kind == Type.INT else _start(kind) + _pack_floats(present)
    if len(present) == len(values):
        return block
    missing = np.packbits([value is None for value in values], bitorder="little").tobytes()
    return bytes((2, kind)) + missing + bytes(-len(missing) % 8) + block[2:]


def _start(kind: Type) -> bytes:
    return bytes((1, kind))


def _pack_integers(values: ArrayLike) -> bytes:
    data, step = np.asarray(values, "<i8").tobytes(), 8 * GROUP
    return b"".join(_FULL_WIDTH + data[at : at + step] for at in range(0, len(data), step))


def _pack_floats(values: ArrayLike) -> bytes:
    bits = np.ascontiguousarray(values, np.float64).view(np.uint64)
    return _pack_integers((bits << 1 | bits >> 63).view(np.int64))


def _pack_box(rect: Rect) -> bytes:
    label, left, top, width, height, _ = rect
    centre = {"x": left + width / 2, "y": top + height / 2}
    coordinates = {**centre, "width": width, "height": height}
    return _pack_tagged({"label": label, "type": "rectangle", "coordinates": coordinates})


def _pack_tagged(value: str | float | dict[str, Any]) -> bytes:
    if isinstance(value, str):
        return _pack_text(value)
    if isinstance(value, dict):
        pairs = [_pack_text(key) + _pack_tagged(item) for key, item in value.items()]
        return struct.pack("<BQ", TAGGED + Type.DICT, len(pairs)) + b"".join(pairs)
    return struct.pack("<Bd", TAGGED + Type.FLOAT, value)


@lru_cache(maxsize=4096)
def _pack_text(text: str) -> bytes:
    data = utf8(text).encode()
    return struct.pack("<BQ", TAGGED + Type.STR, len(data)) + data


def unpack(block: bytes, count: int, flags: int) -> list[Any]:
    """Raises ValueError unless the block holds `count` values."""
    try:
        values = _block(_Cursor(block), count, flags)
    except (IndexError, OverflowError, RecursionError, TypeError) as error:
        raise ValueError(f"a value is malformed ({error})") from None
    if len(values) != count:
        raise ValueError(f"a block has {len(values):,} values instead of {count:,}")
    return values


class _Cursor:
    """Every size is checked against the bytes that are left, before anything is allocated."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if size < 0 or self._at > len(self._data):
            raise ValueError("a block ends in the middle of a value")
        return self._data[start : self._at]

    def number(self, size: int = 8, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def varint(self) -> int:
        first = self.number(1)
        if (size := (~first & (first + 1)).bit_length()) > 7:
            return self.number()
        return (self.number(size - 1) << 8 | first) >> size

    def array(self, kind: str) -> NDArray[Any]:
        return np.frombuffer(self.take(8 * self.number()), kind)


def _block(cursor: _Cursor, count: int, flags: int) -> list[Any]:
    kinds = cursor.number(1)
    if flags & MIXED:
        return list(_body(cursor, Type.LIST))
    if kinds == 0:
        return []
    kind, extended = Type(cursor.number(1)), bool(flags & EXTENDED)
    if kinds == 1:
        return _payload(cursor, kind, count, extended)
    if kinds != 2:
        raise ValueError(f"a block begins with the byte {kinds}")
    bitmap = np.frombuffer(cursor.take(8 * -(-count // 64)), np.uint8)
    missing = np.unpackbits(bitmap, count=count, bitorder="little")
    present = iter(_payload(cursor, kind, count - int(np.count_nonzero(missing)), extended))
    return [None if gap else next(present) for gap in missing.tolist()]


def _payload(cursor: _Cursor, kind: Type, count: int, extended: bool) -> list[Any]:
    if kind == Type.INT:
        return list(_integers(cursor, count).tolist())
    if kind == Type.FLOAT:
        return list(_floats(cursor, count, extended).tolist())
    if kind == Type.STR:
        if not cursor.number(1):
            return [_text(cursor.take(size)) for size in _integers(cursor, count).tolist()]
        words = [_text(cursor.take(cursor.varint())) for _ in range(cursor.varint())]
        return [words[index] for index in _integers(cursor, count).tolist()]
    if kind == Type.ARRAY:
        cursor.take(extended)
        sizes = _integers(cursor, count).tolist()
        return _runs(_floats(cursor, sum(sizes), extended), sizes)
    if kind == Type.NDARRAY:
        cursor.take(1)
        ranks, sizes = (_integers(cursor, count).tolist() for _ in range(2))
        shapes, strides = (_runs(_integers(cursor, sum(ranks)), ranks) for _ in range(2))
        elements = _runs(_floats(cursor, sum(sizes), extended=True), sizes)
        return list(map(_ndarray, shapes, strides, elements))
    return [_body(cursor, kind) for _ in range(count)]


def _integers(cursor: _Cursor, count: int) -> NDArray[np.int64]:
    groups = [_group(cursor, min(GROUP, count - done)) for done in range(0, count, GROUP)]
    return np.concatenate([np.zeros(0, np.uint64), *groups]).view(np.int64)


def _group(cursor: _Cursor, count: int) -> NDArray[np.uint64]:
    """All arithmetic wraps at 64 bits, and Turi relies on that."""
    width_code, mode = divmod(cursor.number(1), 4)
    numbers = np.full(count, cursor.varint(), np.uint64)
    if not width_code:
        return numbers
    if width_code > 7 or mode > 2:
        raise ValueError("a block packs its integers in an unknown way")
    packed = _packed(cursor, count - bool(mode), 1 << (width_code - 1))
    if mode == 0:
        return numbers + packed
    numbers[1:] = packed if mode == 1 else (packed >> 1) ^ -(packed & 1)
    return np.cumsum(numbers, dtype=np.uint64)


def _packed(cursor: _Cursor, count: int, width: int) -> NDArray[np.uint64]:
    data = cursor.take(-(-count * width // 8))
    if width >= 8:
        return np.frombuffer(data, f"<u{width // 8}").astype(np.uint64)
    bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
    bits = bits[len(bits) - count * width :]  # The spare ones come first.
    return (bits.reshape(count, width) @ (1 << np.arange(width))).astype(np.uint64)


def _floats(cursor: _Cursor, count: int, extended: bool) -> NDArray[np.float64]:
    if extended and cursor.number(1):
        return _integers(cursor, count).astype(np.float64)
    rotated = _integers(cursor, count).view(np.uint64)
    return (rotated >> 1 | rotated << 63).view(np.float64)


def _runs(elements: NDArray[Any], sizes: list[int]) -> list[NDArray[Any]]:
    if min(sizes, default=0) < 0:
        raise ValueError("an array has a negative length")
    return np.split(elements, np.cumsum(sizes))[:-1] if sizes else []


def _tagged(cursor: _Cursor) -> Any:
    return _body(cursor, Type(cursor.number(1) - TAGGED))


def _body(cursor: _Cursor, kind: Type) -> Any:
    match kind:
        case Type.STR:
            return _text(cursor.take(cursor.number()))
        case Type.FLOAT:
            return struct.unpack("<d", cursor.take(8))[0]
        case Type.INT:
            return cursor.number(signed=True)
        case Type.DICT:
            return {_key(_tagged(cursor)): _tagged(cursor) for _ in range(cursor.number())}
        case Type.LIST:
            return [_tagged(cursor) for _ in range(cursor.number())]
        case Type.ARRAY:
            return cursor.array("<f8")
        case Type.IMAGE:
            return _image(cursor)
        case Type.DATETIME:
            return _datetime(cursor)
        case Type.NDARRAY:
            cursor.take(1)
            return _ndarray(cursor.array("<i8"), cursor.array("<i8"), cursor.array("<f8"))
    return None


def _key(value: Any) -> Any:
    """Turi allows lists as keys, and Python does not."""
    return tuple(value) if isinstance(value, list | np.ndarray) else value


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def _image(cursor: _Cursor) -> TuriImage:
    height, width, channels, kind, size = IMAGE_HEAD.unpack(cursor.take(IMAGE_HEAD.size))
    if kind == RAW and size != height * width * channels:
        raise ValueError(f"an image has {size:,} bytes for {channels}x{height}x{width} pixels")
    return TuriImage(height, width, channels, kind, cursor.take(size))


def _datetime(cursor: _Cursor) -> datetime:
    seconds, zone = cursor.number(7, signed=True), cursor.number(1, signed=True)
    moment = _EPOCH + timedelta(seconds=seconds, microseconds=cursor.number(4))
    if zone == _NO_ZONE:
        return moment.replace(tzinfo=None)
    quarters = zone - _ZONE_SHIFT if zone > 0 else zone + _ZONE_SHIFT
    return moment.astimezone(timezone(timedelta(minutes=15 * quarters)))


def _ndarray(shape: NDArray[Any], strides: NDArray[Any], elements: NDArray[Any]) -> NDArray[Any]:
    """NumPy checks that the strides stay inside the elements."""
    if not len(shape) or not len(elements):
        return elements
    return np.ndarray(shape.tolist(), np.float64, elements.copy(), 0, (8 * strides).tolist())
