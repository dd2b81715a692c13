"""Caffe's two protobuf messages, Datum and BlobProto, byte for byte as Caffe writes them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert.formats.base import Allocate, join
from convert.formats.protobuf import FIXED_32, SIZED, VARINT, fields, read_varint, varint
from convert.picture import Picture, Pixels, Shape, copy_planes, shape_text

MEAN_START = b"\x08\x01\x10"
"""The first bytes of a BlobProto of one image: num = 1, and the tag of its channels."""


class Datum(NamedTuple):
    """A parsed record."""

    shape: Shape
    """All 0 in an encoded record."""
    data: memoryview
    label: int
    encoded: bool
    floats: NDArray[np.float32] | None


def key(number: int, name: bytes) -> bytes:
    return b"%08d_%s" % (number, name)


def key_name(stored: bytes) -> bytes:
    """The file name in one of Caffe's keys, or all of any other key."""
    return stored[9:] if stored[:8].isdigit() and stored[8:9] == b"_" else stored


@lru_cache(maxsize=64)
def raw_head(shape: Shape) -> bytes:
    """The bytes before the pixels, which are planes of B, G and R."""
    channels, height, width = map(varint, shape)
    length = varint(shape[0] * shape[1] * shape[2])
    return b"\x08%b\x10%b\x18%b\x22%b" % (channels, height, width, length)


@lru_cache(maxsize=1 << 15)
def tail(label: int, encoded: bool) -> bytes:
    return b"\x28%b\x38%c" % (varint(label), encoded)


def serialize(picture: Picture, label: int, allocate: Allocate) -> None:
    if (file := picture.file) is not None:
        join((b"\x22" + varint(len(file)), file, tail(label, True)), allocate)
    elif picture.pixels is not None:
        planes = frame_pixels(picture.shape, label, allocate).transpose(2, 0, 1)
        copy_planes(picture.pixels, planes.data)


def frame_pixels(shape: Shape, label: int, allocate: Allocate) -> Pixels:
    """Write a raw record's two ends, and return the room for the pixels between them."""
    head, ending = raw_head(shape), tail(label, False)
    record = allocate(len(head) + math.prod(shape) + len(ending))
    record[: len(head)], record[-len(ending) :] = head, ending
    return np.ndarray(shape, np.uint8, record, len(head)).transpose(1, 2, 0)


def relabelled(value: memoryview, label: int) -> memoryview:
    record = parse(value)
    # Only our own stores have class names, and their records all end alike.
    rest = bytes(value).removesuffix(tail(record.label, record.encoded))
    return memoryview(rest + tail(label, record.encoded))


def of_floats(values: Sequence[float]) -> bytes:
    """A Datum of len(values) x 1 x 1 floats. Each has its own tag, as the field is not packed."""
    tagged = np.empty(len(values), [("tag", "u1"), ("value", "<f4")])
    tagged["tag"], tagged["value"] = 0x35, values
    return b"\x08%b\x10\x01\x18\x01%b" % (varint(len(values)), tagged.tobytes())


def mean_blob(mean: NDArray[np.float64]) -> bytes:
    """A BlobProto of the mean image, whose axes are channels, height, width."""
    data = mean.astype("<f4").tobytes()
    sizes = tuple(map(varint, (*mean.shape, len(data))))
    return MEAN_START + b"%b\x18%b\x20%b\x2a%b" % sizes + data


def mean_of(blob: bytes, shape: Shape) -> NDArray[np.float32]:
    """The way back from `mean_blob`. Raises ValueError."""
    values = shape[0] * shape[1] * shape[2]
    return np.frombuffer(blob, "<f4", values, len(blob) - 4 * values).reshape(shape)


def parse(record: bytes | memoryview) -> Datum:
    """Raises ValueError for anything that is not a Datum with content."""
    # Fields 1 to 3 are the shape, 4 is data, 5 label, 6 float_data and 7 encoded.
    numbers, data, floats = [0] * 8, memoryview(b""), bytearray()
    try:
        for field, wire, content in fields(memoryview(record)):
            if wire == VARINT and field < 8:
                numbers[field] = (read_varint(content, 0)[0] + 2**31) % 2**32 - 2**31
            elif field == 4 and wire == SIZED:
                data = content
            elif field == 6 and wire in (FIXED_32, SIZED):
                floats += content
    except ValueError:
        raise ValueError("it is not a Datum") from None
    if not (data or floats) or len(floats) % 4:
        raise ValueError("it is not a Datum")
    shape, encoded = (numbers[1], numbers[2], numbers[3]), bool(numbers[7])
    values = len(data) or len(floats) // 4
    if not encoded and (min(shape) < 1 or shape[0] * shape[1] * shape[2] != values):
        raise ValueError(f"it has {values:,} values for a shape of {shape_text(shape)}")
    return Datum(shape, data, numbers[5], encoded, np.frombuffer(floats, "<f4") if floats else None)
