"""Caffe's two protobuf messages, Datum and BlobProto, byte for byte as Caffe writes them."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert.formats.base import Allocate
from convert.formats.protobuf import read_varint, varint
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


def tail(label: int, encoded: bool) -> bytes:
    return b"\x28%b\x38%c" % (varint(label), encoded)


def serialize(picture: Picture, label: int, allocate: Allocate) -> None:
    if (file := picture.file) is not None:
        _framed(b"\x22" + varint(len(file)), len(file), tail(label, True), allocate)[:] = file
    elif picture.pixels is not None:
        planes = frame_pixels(picture.shape, label, allocate).transpose(2, 0, 1)
        copy_planes(picture.pixels, planes.data)


def frame_pixels(shape: Shape, label: int, allocate: Allocate) -> Pixels:
    room = _framed(raw_head(shape), math.prod(shape), tail(label, False), allocate)
    return np.ndarray(shape, np.uint8, room).transpose(1, 2, 0)


def _framed(head: bytes, size: int, ending: bytes, allocate: Allocate) -> memoryview:
    """Write a record's two ends, and return the room for the `size` bytes between them."""
    end = len(head) + size
    record = allocate(end + len(ending))
    record[: len(head)], record[end:] = head, ending
    return record[len(head) : end]


def relabelled(value: memoryview, label: int) -> memoryview:
    record = parse(value)
    # Only our own stores have class names, and their records all end alike.
    rest = bytes(value).removesuffix(tail(record.label, record.encoded))
    return memoryview(rest + tail(label, record.encoded))


def of_floats(values: Sequence[float]) -> bytes:
    """A Datum of len(values) x 1 x 1 floats. Each has its own tag, as the field is not packed."""
    fields = np.empty(len(values), [("tag", "u1"), ("value", "<f4")])
    fields["tag"], fields["value"] = 0x35, values
    return b"\x08%b\x10\x01\x18\x01%b" % (varint(len(values)), fields.tobytes())


def mean_blob(mean: NDArray[np.float64]) -> bytes:
    """A BlobProto of the mean image, whose axes are channels, height, width."""
    data = mean.astype("<f4").tobytes()
    sizes = tuple(map(varint, (*mean.shape, len(data))))
    return MEAN_START + b"%b\x18%b\x20%b\x2a%b" % sizes + data


def parse(record: bytes | memoryview) -> Datum:
    """Raises ValueError for anything that is not a Datum with content."""
    view = memoryview(record)
    # Fields 1 to 3 are the shape, 4 is data, 5 label, 6 float_data and 7 encoded.
    numbers, data, floats, at = [0] * 8, view[:0], bytearray(), 0
    try:
        while at < len(view):
            tag, at = read_varint(view, at)
            field, wire = tag >> 3, tag & 7
            if not 0 < field < 2**29:
                raise KeyError(field)
            if wire == 0:
                value, at = read_varint(view, at)
                if field < 8:
                    numbers[field] = (value + 2**31) % 2**32 - 2**31
                continue
            length, at = read_varint(view, at) if wire == 2 else ({1: 8, 5: 4}[wire], at)
            if tag == 0x22:
                data = view[at : at + length]
            elif tag in (0x32, 0x35):
                floats += view[at : at + length]
            at += length
    except (IndexError, KeyError):
        raise ValueError("it is not a Datum") from None
    if at != len(view) or not (data or floats) or len(floats) % 4:
        raise ValueError("it is not a Datum")
    shape, encoded = (numbers[1], numbers[2], numbers[3]), bool(numbers[7])
    values = len(data) or len(floats) // 4
    if not encoded and (min(shape) < 1 or shape[0] * shape[1] * shape[2] != values):
        raise ValueError(f"it has {values:,} values for a shape of {shape_text(shape)}")
    return Datum(shape, data, numbers[5], encoded, np.frombuffer(floats, "<f4") if floats else None)
