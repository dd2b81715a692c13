"""A PNG's chunks. libpng passes over metadata that is large or damaged, and Pillow refuses it."""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIGNATURE = b"\x89PNG\r\n\x1a\n"
BITS_AT = 24
_SHAPE_THE_PIXELS = (b"tRNS", b"eXIf", b"acTL", b"fcTL", b"fdAT")
_CRITICAL = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_GAMMA_SIZES = {b"gAMA": 4, b"sRGB": 1, b"cHRM": 32}  # libpng's gray depends on these.
_COLOURS = (b"tRNS", b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"mDCV", b"cLLI", b"sBIT")
_KEPT = frozenset((b"IHDR", b"PLTE", b"IDAT", *_COLOURS, b"bKGD", b"pHYs"))
_END = b"\0\0\0\0IEND\xae\x42\x60\x82"
_FRAME_BYTES = 12  # A chunk's length, type and checksum.
_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}
_UP_FILTER, _LAST_FILTER = 2, 4
_MOST_CHECKED_BYTES = 64 << 20
_LARGEST_PROFILE = 16 << 20  # As much as a JPEG can hold.


def of_regions(values: NDArray[Any]) -> bytes:
    """Gray, in 8 or 16 bits. A row is stored as its difference from the one above, which for a
    mask is long runs of 0."""
    (height, width), bits = values.shape, 8 * values.itemsize
    samples = np.ascontiguousarray(values, values.dtype.newbyteorder(">")).view(np.uint8)
    rows = np.empty((height, 1 + samples.shape[1]), np.uint8)
    rows[:, 0], rows[0, 1:] = _UP_FILTER, samples[0]
    np.subtract(samples[1:], samples[:-1], out=rows[1:, 1:])
    packer = zlib.compressobj(1, strategy=zlib.Z_RLE)
    header = b"IHDR" + struct.pack(">IIB4x", width, height, bits)
    parts = header, b"IDAT" + packer.compress(rows.data) + packer.flush()
    framed = ((len(own) - 4).to_bytes(4) + own + zlib.crc32(own).to_bytes(4) for own in parts)
    return b"".join([SIGNATURE, *framed, _END])


def stripped(png: bytes) -> bytes:
    """Only its first image, and what says how that looks."""
    kept = [chunk for kind, chunk in chunks(png) if kind in _KEPT]
    whole = len(SIGNATURE) + sum(map(len, kept)) + len(_END) == len(png)
    return png if whole else b"".join([SIGNATURE, *kept, _END])


def without_metadata(png: bytes, keep_exif: bool = True) -> bytes:
    """A file of another type stays as it is."""
    if not png.startswith(SIGNATURE):
        return png
    kept = [
        chunk
        for kind, chunk in chunks(png)
        if not _is_metadata(kind, chunk) and (keep_exif or kind != b"eXIf")
    ]
    whole = sum(map(len, kept)) == len(png) - len(SIGNATURE)
    return png if whole else b"".join([SIGNATURE, *kept])


def only_metadata(png: bytes) -> bytes | None:
    """A file that ends where its pixels begin, with all of this one's metadata before that."""
    (_, header), *others = chunks(png)
    metadata = [chunk for kind, chunk in others if kind == b"eXIf" or _is_metadata(kind, chunk)]
    return b"".join([SIGNATURE, header, *metadata, b"\0\0\0\0IDAT"]) if metadata else None


def exif(png: bytes) -> bytes:
    found = (chunk for kind, chunk in chunks(png) if kind == b"eXIf" and _checksum_holds(chunk))
    return bytes(next(found, b"")[8:-4])


def transfer(png: bytes) -> int | None:
    """The number of its transfer curve in ITU-T H.273, if it gives one."""
    for kind, chunk in chunks(png):
        if kind in (b"cICP", b"IDAT"):
            return chunk[9] if kind == b"cICP" else None
    return None


def profile(png: bytes) -> bytes | tuple[int, int]:
    found = {kind: chunk[8:-4] for kind, chunk in chunks(png)}
    if b"cICP" in found:
        return found[b"cICP"][0], found[b"cICP"][1]
    _, _, packed = bytes(found.get(b"iCCP", b"")).partition(b"\0")
    return zlib.decompressobj().decompress(packed[1:], _LARGEST_PROFILE)


def damage(png: bytes) -> str | None:
    """What libpng stops at, apart from the pixels. It only warns of an ancillary chunk."""
    kind = b""
    for kind, chunk in chunks(png):
        if kind[:1].isupper() and not _checksum_holds(chunk):
            return f"the checksum of its {kind.decode('latin-1')} chunk is wrong"
        if kind[:1].isupper() and kind not in _CRITICAL:
            return f"it has an unknown critical chunk, {kind.decode('latin-1')}"
    return None if kind == b"IEND" else "it has no end chunk"


def ends_with_its_pixels(png: bytes) -> bool:
    """If so, Pillow has seen all that it could refuse once it has opened the file."""
    kinds = [kind for kind, chunk in chunks(png) if not _is_metadata(kind, chunk)]
    return b"acTL" not in kinds and kinds[-2:] == [b"IDAT", b"IEND"]


def is_plainly_sound(png: bytes) -> bool:
    """Checks all that decoding would, without making pixels. If not, only decoding can tell."""
    needed = [(kind, chunk) for kind, chunk in chunks(png) if not _is_metadata(kind, chunk)]
    kinds = [kind for kind, _ in needed if kind not in _GAMMA_SIZES]
    if kinds != [b"IHDR", *[b"IDAT"] * (len(kinds) - 2), b"IEND"]:
        return False
    if not all(_checksum_holds(chunk) for _, chunk in needed):
        return False
    width, height, bits, colour, methods = struct.unpack_from(">IIBB3s", needed[0][1], 8)
    if colour not in _CHANNELS or bits not in (8, 16) or any(methods):
        return False
    line = 1 + width * _CHANNELS[colour] * bits // 8
    if (size := line * height) > _MOST_CHECKED_BYTES:
        return False
    stream, inflater = (c[8:-4] for kind, c in needed if kind == b"IDAT"), zlib.decompressobj()
    try:
        lines = inflater.decompress(b"".join(stream), size + 1)
    except zlib.error:
        return False
    return inflater.eof and len(lines) == size and max(lines[::line]) <= _LAST_FILTER


def chunks(png: bytes) -> Iterator[tuple[bytes, memoryview]]:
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
