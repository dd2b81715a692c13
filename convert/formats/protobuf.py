"""Protobuf's wire format. A library would copy each record's pixels twice."""

from collections.abc import Iterator

VARINT, FIXED_64, SIZED, FIXED_32 = 0, 1, 2, 5
_FIXED_SIZES = {FIXED_64: 8, FIXED_32: 4}
_MALFORMED = "it is not a protobuf message"


def varint(value: int) -> bytes:
    value %= 2**64  # A negative number takes all ten bytes.
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def nested(field: int, content: bytes) -> bytes:
    return b"%c%b%b" % (field << 3 | SIZED, varint(len(content)), content)


def read_varint(view: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends. Raises ValueError."""
    if at < len(view) and (value := view[at]) < 0x80:
        return value, at + 1
    value = 0
    for step, byte in enumerate(view[at : at + 10]):
        value |= (byte & 0x7F) << 7 * step
        if byte < 0x80:
            return value, at + step + 1
    raise ValueError(_MALFORMED)


def fields(message: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Each field's number, wire type and bytes. Raises ValueError."""
    at, end = 0, len(message)
    while at < end:
        tag, start = read_varint(message, at)
        if (wire := tag & 7) == VARINT:
            at = read_varint(message, start)[1]
        elif wire == SIZED:
            size, start = read_varint(message, start)
            at = start + size
        else:
            at = start + _FIXED_SIZES.get(wire, end)  # An unknown type runs past the end.
        if at > end or not 0 < (number := tag >> 3) < 2**29:
            raise ValueError(_MALFORMED)
        yield number, wire, message[start:at]
