"""Protobuf's wire format. A library would copy each record's pixels twice."""

from collections.abc import Iterator

_FIXED_SIZES = {1: 8, 5: 4}


def varint(value: int) -> bytes:
    value %= 2**64  # A negative number takes all ten bytes.
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def nested(field: int, content: bytes) -> bytes:
    return b"%c%b%b" % (field << 3 | 2, varint(len(content)), content)


def read_varint(view: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends. Raises IndexError."""
    value = view[at]
    if value < 0x80:
        return value, at + 1
    value &= 0x7F
    for step in range(1, 10):
        byte = view[at + step]
        value |= (byte & 0x7F) << 7 * step
        if byte < 0x80:
            return value, at + step + 1
    raise IndexError


def fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each field's number and bytes. Raises ValueError."""
    at = 0
    try:
        while at < len(message):
            tag, start = read_varint(message, at)
            if tag & 7 == 0:
                at = read_varint(message, start)[1]
            elif tag & 7 == 2:
                size, start = read_varint(message, start)
                at = start + size
            else:
                at = start + _FIXED_SIZES[tag & 7]
            if at > len(message):
                raise IndexError
            yield tag >> 3, message[start:at]
    except LookupError:
        raise ValueError("it is not a protobuf message") from None
