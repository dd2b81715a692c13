"""A record's frame, and the tf.train.Example inside it."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

import google_crc32c
import numpy as np

from convert.formats.protobuf import fields, nested, read_varint, varint

HEAD = struct.Struct("<QI")  # The content's size, and the CRC of that.
TAIL = struct.Struct("<I")  # The content's CRC.
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3


def framed(content: bytes) -> tuple[bytes, bytes, bytes]:
    size_crc = _crc(len(content).to_bytes(8, "little"))
    return HEAD.pack(len(content), size_crc), content, TAIL.pack(_crc(content))


def framed_size(head: bytes) -> int | None:
    """The size of the record that starts with these bytes, or None if they are no valid header."""
    if len(head) < HEAD.size:
        return None
    size, crc = HEAD.unpack_from(head)
    return HEAD.size + size + TAIL.size if crc == _crc(head[:8]) else None


def unframed(record: bytes) -> bytes:
    content = record[HEAD.size : -TAIL.size]
    if framed_size(record) != len(record) or record[-TAIL.size :] != TAIL.pack(_crc(content)):
        raise ValueError("its CRC is wrong")
    return content


def strings(*values: bytes) -> bytes:
    return nested(_BYTES, b"".join(nested(1, value) for value in values))


def floats(*values: float) -> bytes:
    with np.errstate(over="ignore"):
        return nested(_FLOATS, nested(1, np.array(values, "<f4").tobytes()) if values else b"")


def integers(*values: int) -> bytes:
    return nested(_INTEGERS, nested(1, b"".join(map(varint, values))) if values else b"")


def build(features: Mapping[str, bytes]) -> bytes:
    pairs = (nested(1, name.encode()) + nested(2, feature) for name, feature in features.items())
    return nested(1, b"".join(nested(1, pair) for pair in pairs))


def parse(content: bytes | memoryview) -> dict[str, list[Any]]:
    """Each feature's values, with strings as views. Raises ValueError."""
    found = {}
    for _, _, features in fields(memoryview(content)):
        for _, _, pair in fields(features):
            parts = {number: part for number, _, part in fields(pair)}
            lists = fields(parts.get(2, pair[:0]))
            values = [v for kind, _, listed in lists for v in _values(kind, listed)]
            found[bytes(parts.get(1, b"")).decode()] = values
    return found


def _values(kind: int, listed: memoryview) -> Iterator[Any]:
    """Numbers may be packed, or each be in a field of its own."""
    for _, _, piece in fields(listed):
        if kind == _BYTES:
            yield piece
        elif kind == _FLOATS:
            yield from np.frombuffer(piece, "<f4").tolist()
        else:
            at = 0
            while at < len(piece):
                value, at = read_varint(piece, at)
                yield (value + 2**63) % 2**64 - 2**63


def _crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
