"""A BMP's header."""

import struct

_HEADER_SIZES = (40, 52, 56, 108, 124)
_PLAIN, _MASKS = 0, 3
_EMBEDDED_PROFILE, _LINKED_PROFILE = _PROFILES = b"DEBM", b"KNIL"


def profile(bmp: bytes) -> bytes:
    """Only the fifth version of its header has a place for one."""
    version, space, start, size = struct.unpack_from("<I52x4s52xII", bmp, 14)
    return bmp[14 + start :][:size] if (version, space) == (124, _EMBEDDED_PROFILE) else b""


def stripped(bmp: bytes) -> bytes | None:
    """None if it is compressed, or has a profile."""
    if len(bmp) < 54:
        return None
    start, size, width, height, bits, coding, colours = struct.unpack_from("<10xIIii2xHI12xI", bmp)
    if size not in _HEADER_SIZES or coding not in (_PLAIN, _MASKS):
        return None
    masks = 12 if coding == _MASKS and size == 40 else 0
    tables = 14 + size + masks + 4 * (colours or (1 << bits if bits <= 8 else 0))
    end = start + (width * bits + 31) // 32 * 4 * abs(height)
    if not tables <= start < end <= len(bmp) or (size > 56 and bmp[70:74] in _PROFILES):
        return None
    head = struct.pack("<2sI4xI", b"BM", tables + end - start, tables)
    return b"".join([head, bmp[14:tables], memoryview(bmp)[start:end]])
