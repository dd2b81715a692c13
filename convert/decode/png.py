"""A PNG's chunks. libpng passes over metadata that is large or damaged, and Pillow refuses it."""

import io
import struct
import zlib
from collections.abc import Iterator

SIGNATURE = b"\x89PNG\r\n\x1a\n"
BITS_AT = 24
_SHAPE_THE_PIXELS = (b"tRNS", b"eXIf", b"acTL", b"fcTL", b"fdAT")
_GAMMA_SIZES = {b"gAMA": 4, b"sRGB": 1, b"cHRM": 32}  # libpng's gray depends on these.
_FRAME_BYTES = 12  # A chunk's length, type and checksum.
_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
_LAST_FILTER = 4
_MOST_CHECKED_BYTES = 64 << 20


def without_metadata(png: bytes) -> bytes:
    kept = [chunk for kind, chunk in _chunks(png) if not _is_metadata(kind, chunk)]
    whole = sum(map(len, kept)) == len(png) - len(SIGNATURE)
    return png if whole else b"".join([SIGNATURE, *kept])


def has_odd_metadata(png: bytes) -> bool:
    """Whether Pillow, which most training code decodes with, would refuse the file for it."""
    if not (metadata := [chunk for kind, chunk in _chunks(png) if _is_metadata(kind, chunk)]):
        return False
    from PIL.PngImagePlugin import PngImageFile

    (_, header), *_ = _chunks(png)
    try:  # It reads as far as the first pixels.
        PngImageFile(io.BytesIO(b"".join([SIGNATURE, header, *metadata, b"\0\0\0\0IDAT"])))
    except (SyntaxError, ValueError, OSError):
        return True
    return False


def is_plainly_sound(png: bytes) -> bool:
    """Checks all that decoding would, without making pixels. If not, only decoding can tell."""
    chunks = [(kind, chunk) for kind, chunk in _chunks(png) if not _is_metadata(kind, chunk)]
    kinds = [kind for kind, _ in chunks if kind not in _GAMMA_SIZES]
    if kinds != [b"IHDR", *[b"IDAT"] * (len(kinds) - 2), b"IEND"]:
        return False
    if not all(_checksum_holds(chunk) for _, chunk in chunks):
        return False
    width, height, bits, colour, methods = struct.unpack_from(">IIBB3s", chunks[0][1], 8)
    if colour not in _CHANNELS or bits not in (8, 16) or any(methods):
        return False
    line = 1 + width * _CHANNELS[colour] * bits // 8
    if (size := line * height) > _MOST_CHECKED_BYTES:
        return False
    stream, inflater = (c[8:-4] for kind, c in chunks if kind == b"IDAT"), zlib.decompressobj()
    try:
        lines = inflater.decompress(b"".join(stream), size + 1)
    except zlib.error:
        return False
    return inflater.eof and len(lines) == size and max(lines[::line]) <= _LAST_FILTER


def _chunks(png: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """The type and the whole of each, to the end chunk. One that is cut short has no type."""
    view, at, kind = memoryview(png), len(SIGNATURE), b""
    while at < len(png) and kind != b"IEND":
        end = at + _FRAME_BYTES + int.from_bytes(view[at : at + 4])
        kind = png[at + 4 : at + 8] if end <= len(png) else b""
        yield kind, view[at:end]
        at = end


def _is_metadata(kind: bytes, chunk: memoryview) -> bool:
    if not (kind[:1].islower() and kind.isalpha()) or kind in _SHAPE_THE_PIXELS:
        return kind == b"eXIf" and not _checksum_holds(chunk)
    return _GAMMA_SIZES.get(kind) != len(chunk) - _FRAME_BYTES or not _checksum_holds(chunk)


def _checksum_holds(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
