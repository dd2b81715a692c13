"""What the container of an AVIF or a HEIC says about its colours, and the libraries do not tell."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_MONOCHROME = 0x10  # In the third byte of an AV1 configuration.
_AV1_BITS = {0x40: 10, 0x60: 12}  # By two other bits of that byte.


class Colours(NamedTuple):
    """Of the primary image. A gain map or a thumbnail may have others."""

    transfer: int | None = None
    """The number of its transfer curve in ITU-T H.273."""
    is_video_range: bool = False
    """Black is 16 and white is 235."""
    is_gray: bool = False
    bits: int = 8
    primaries: int = 0
    """Their number in ITU-T H.273."""
    profile: bytes = b""
    """An ICC profile, which goes before the numbers."""


def colours(data: bytes) -> Colours:
    try:
        meta = dict(boxes(dict(boxes(memoryview(data)))[b"meta"][4:]))
        groups = dict(boxes(meta[b"iprp"]))
        properties = list(boxes(groups[b"ipco"]))
        # Alpha is coded as gray too, and a grid's tiles have the configuration in its place.
        gray = [bool(box[2] & _MONOCHROME) for kind, box in properties if kind == b"av1C"]
        gray += [box[16] & 3 == 0 for kind, box in properties if kind == b"hvcC"]
        found = Colours(is_gray=bool(gray) and all(gray))
        numbers = _property_numbers(groups[b"ipma"], int.from_bytes(meta[b"pitm"][4:]))
        own = [properties[number - 1] for number in numbers]
        for kind, box in own:
            if kind == b"colr" and bytes(box[:4]) == b"nclx":
                primaries, transfer, levels = struct.unpack_from(">HH2xB", box, 4)
                found = found._replace(
                    primaries=primaries, transfer=transfer, is_video_range=levels < 0x80
                )
            elif kind == b"colr" and bytes(box[:4]) in (b"prof", b"rICC"):
                found = found._replace(profile=bytes(box[4:]))
        for kind, box in own + properties:
            if kind == b"av1C":
                return found._replace(bits=_AV1_BITS.get(box[2] & 0x60, 8))
            if kind == b"hvcC":
                return found._replace(bits=8 + (box[17] & 7))
    except (LookupError, struct.error):
        return Colours()  # The decoder judges damage.
    return found


def profile(data: bytes) -> bytes | tuple[int, int]:
    found = colours(data)
    return found.profile or (found.primaries, found.transfer or 0)


def boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The type and the content of each. JPEG 2000 has the same."""
    while len(data) >= 8:
        (size, kind), start = struct.unpack_from(">I4s", data), 8
        if size == 1:
            size, start = int.from_bytes(data[8:16]), 16
        size = size if size >= start else len(data)
        yield kind, data[start:size]
        data = data[size:]


def _property_numbers(associations: memoryview, item: int) -> list[int]:
    """Counted from 1. The top bit of each only says whether it is essential."""
    id_size = 4 if associations[0] else 2
    code, mask = ("H", 0x7FFF) if associations[3] & 1 else ("B", 0x7F)
    at = 8
    while at < len(associations):
        numbers = struct.Struct(f">{associations[at + id_size]}{code}")
        if int.from_bytes(associations[at : at + id_size]) == item:
            found = numbers.unpack_from(associations, at + id_size + 1)
            return [number & mask for number in found if number & mask]
        at += id_size + 1 + numbers.size
    return []
