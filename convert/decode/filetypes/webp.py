"""A WebP's chunks."""

import struct
from collections.abc import Iterator

_FIRST_CHUNK = 12
_LOSSY, _LOSSLESS, _EXTENDED = b"VP8 ", b"VP8L", b"VP8X"
_KEPT = (_EXTENDED, b"ICCP", b"ALPH", _LOSSY, _LOSSLESS)
_FLAGS_AT, _IS_ANIMATED, _HAS_EXIF_OR_XMP = 20, 0x02, 0x0C


def is_webp(data: bytes) -> bool:
    return data.startswith(b"RIFF") and data.startswith(b"WEBP", 8)


def is_lossy(webp: bytes) -> bool:
    return any(kind == _LOSSY for kind, _ in _chunks(webp))


def is_animated(data: bytes) -> bool:
    return data.startswith(b"WEBPVP8X", 8) and bool(data[_FLAGS_AT] & _IS_ANIMATED)


def canvas(data: bytes) -> tuple[int, int]:
    """Pillow allocates a WebP's pixels before it tells their size. (0, 0) for other files."""
    chunk, head = data[8:16], data[20:30].ljust(10, b"\0")
    if chunk == b"WEBPVP8X":
        width, height = (int.from_bytes(head[at : at + 3], "little") for at in (4, 7))
    elif chunk == b"WEBPVP8L":
        (bits,) = struct.unpack_from("<I", head, 1)
        width, height = bits, bits >> 14
    else:
        width, height = struct.unpack_from("<HH", head, 6) if chunk == b"WEBPVP8 " else (0, 0)
    return width & 0x3FFF, height & 0x3FFF


def profile(webp: bytes) -> bytes:
    """It must follow the first chunk."""
    kind, size = struct.unpack_from("<4sI", webp, 30)
    return webp[38 : 38 + size] if (webp[12:16], kind) == (_EXTENDED, b"ICCP") else b""


def stripped(webp: bytes) -> bytes | None:
    """Only its image, alpha and profile. None if the image is not there whole."""
    kept = bytearray(webp[:_FIRST_CHUNK])
    for kind, chunk in _chunks(webp):
        if kind in _KEPT:
            kept += chunk
            kept += bytes(len(chunk) % 2)
        if kind in (_LOSSY, _LOSSLESS):
            if kept.startswith(_EXTENDED, _FIRST_CHUNK):
                kept[_FLAGS_AT] &= ~_HAS_EXIF_OR_XMP
            struct.pack_into("<I", kept, 4, len(kept) - 8)
            return bytes(kept)
    return None


def _chunks(webp: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """The type and the whole of each, without its padding."""
    view, at = memoryview(webp), _FIRST_CHUNK
    while (end := at + 8 + int.from_bytes(view[at + 4 : at + 8], "little")) <= len(webp):
        yield webp[at : at + 4], view[at:end]
        at = end + end % 2
