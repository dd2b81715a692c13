"""A still WebP's chunks."""

import struct
from collections.abc import Iterator

_FIRST_CHUNK = 12
_LOSSY, _LOSSLESS, _EXTENDED = b"VP8 ", b"VP8L", b"VP8X"
_KEPT = (_EXTENDED, b"ICCP", b"ALPH", _LOSSY, _LOSSLESS)
_FLAGS_AT, _HAS_EXIF_OR_XMP = 20, 0x0C


def is_webp(data: bytes) -> bool:
    return data.startswith(b"RIFF") and data.startswith(b"WEBP", 8)


def is_lossy(webp: bytes) -> bool:
    return any(kind == _LOSSY for kind, _ in _chunks(webp))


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
