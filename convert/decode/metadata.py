"""An image file without its private data, and with the same coded pixels.

For each type, this lists what stays: the first image, and what says how its samples look.
"""

import re
import struct
from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from convert.decode import png, tiff_rewrite, webp
from convert.decode.header import JPEG_END, JPEG_START, Header, jpeg_segments

_START_OF_SCAN, _JFIF, _PROFILE, _ADOBE = 0xDA, 0xE0, 0xE2, 0xEE
_CODING = frozenset((*range(0xC0, 0xD0), *range(0xDA, 0xE0)))  # Frames, tables and scans.
_FIRST_RESTART, _START_OF_IMAGE, _END_OF_IMAGE = 0xD0, 0xD8, 0xD9
_BMP_HEADERS = (40, 52, 56, 108, 124)
_BMP_PLAIN, _BMP_MASKS = 0, 3
_BMP_PROFILES = (b"DEBM", b"KNIL")  # It holds one, or the path of one.
_NUMBER = rb"(?:\s|#[^\r\n]*[\r\n])+(\d{1,9})"
_BINARY_PPM = re.compile(rb"(?:P4%b|P[56]%b)\s" % (_NUMBER * 2, _NUMBER * 3))
_PLAIN_TEXT_PPM = re.compile(rb"P[123][\s\d]*")
_GIF_IMAGE, _GIF_EXTENSION, _GIF_CONTROL, _GIF_END = b",", b"!", b"!\xf9\x04", b";"


def can_strip(data: bytes, header: Header) -> bool:
    return header.kind in ("JPEG", "PNG") or _stripped_other(data, header) is not None


def stripped(data: bytes, header: Header) -> bytes:
    """For a sound file that `can_strip` has passed."""
    if header.kind == "JPEG":
        return _jpeg(data, header)
    file = png.stripped(data) if header.kind == "PNG" else _stripped_other(data, header)
    assert file is not None
    return file


def _stripped_other(data: bytes, header: Header) -> bytes | None:
    if header.page:
        return tiff_rewrite.stripped(data, header.page)
    strip = _OTHERS.get(header.kind)
    return strip(data) if strip else None


def _jpeg(jpeg: bytes, header: Header) -> bytes:
    """It also gains a missing end marker, and loses any stray bytes."""
    if header.bare and header.end:
        return jpeg[: header.end]
    view, segments = memoryview(jpeg), jpeg_segments(jpeg)
    parts: list[bytes | memoryview] = [JPEG_START]
    for marker, start, end in segments[:-1]:
        if marker in _CODING:
            parts.append(view[start - 4 : end])
        elif marker == _JFIF and end - start >= 14 and jpeg.startswith(b"JFIF\0", start):
            parts += b"\xff\xe0\0\x10", view[start : start + 12], b"\0\0"  # With no thumbnail.
        elif marker == _ADOBE and end - start >= 12 and jpeg.startswith(b"Adobe", start):
            parts += b"\xff\xee\0\x0e", view[start : start + 12]
        elif marker == _PROFILE and end - start >= 14 and jpeg.startswith(b"ICC_PROFILE\0", start):
            parts.append(view[start - 4 : end])
    first_scan = segments[-1][1] - 4
    parts += [view[first_scan : header.end]] if header.end else _scans(view[first_scan:])
    return b"".join(parts)


def _scans(rest: memoryview) -> list[bytes | memoryview]:
    """A JPEG's scans and the tables between them, through the first end marker."""
    values = np.frombuffer(rest, np.uint8)
    places = np.flatnonzero(values[:-1] == 0xFF)  # A regular expression takes four times as long.
    codes = values[places + 1]
    is_marker = (codes >= 0xC0) & (codes != 0xFF) & (codes & 0xF8 != _FIRST_RESTART)
    markers: list[int] = [*places[is_marker].tolist(), len(rest)]
    parts: list[bytes | memoryview] = []
    at = 0
    while at + 4 <= len(rest) and (marker := rest[at + 1]) not in (_START_OF_IMAGE, _END_OF_IMAGE):
        end = min(at + 2 + int.from_bytes(rest[at + 2 : at + 4]), len(rest))
        following = markers[bisect_left(markers, end)]
        if marker in _CODING:
            parts.append(rest[at : following if marker == _START_OF_SCAN else end])
        at = following
    return [*parts, JPEG_END]


def _bmp(bmp: bytes) -> bytes | None:
    """None if it is compressed, or has a profile."""
    if len(bmp) < 54:
        return None
    start, size, width, height, bits, coding, colours = struct.unpack_from("<10xIIii2xHI12xI", bmp)
    if size not in _BMP_HEADERS or coding not in (_BMP_PLAIN, _BMP_MASKS):
        return None
    masks = 12 if coding == _BMP_MASKS and size == 40 else 0
    tables = 14 + size + masks + 4 * (colours or (1 << bits if bits <= 8 else 0))
    end = start + (width * bits + 31) // 32 * 4 * abs(height)
    if not tables <= start < end <= len(bmp) or (size > 56 and bmp[70:74] in _BMP_PROFILES):
        return None
    head = struct.pack("<2sI4xI", b"BM", tables + end - start, tables)
    return b"".join([head, bmp[14:tables], memoryview(bmp)[start:end]])


def _ppm(ppm: bytes) -> bytes | None:
    """None for text with more than numbers in it."""
    if not (found := _BINARY_PPM.match(ppm)):
        return ppm if _PLAIN_TEXT_PPM.fullmatch(ppm) else None
    width, height, *white = (int(number) for number in found.groups() if number)
    row = (width + 7) // 8
    if white:
        row = width * (3 if ppm.startswith(b"P6") else 1) * (2 if white[0] > 255 else 1)
    if (end := found.end() + row * height) > len(ppm):
        return None
    numbers = b"%d %d\n" % (width, height) + b"".join(b"%d\n" % level for level in white)
    head = ppm[:2] + b"\n" + numbers if b"#" in found[0] else found[0]
    return head + memoryview(ppm)[found.end() : end]


def _gif(gif: bytes) -> bytes | None:
    """Its first frame. None unless that is there whole, and fills the canvas."""
    try:
        at = 13 + _gif_palette(gif[10])
        head, control = gif[:at], b""
        while gif.startswith(_GIF_EXTENSION, at):
            if gif.startswith(_GIF_CONTROL, at):  # It names the transparent colour.
                control = gif[at : at + 7] + b"\0"
            at = _after_gif_blocks(gif, at + 2)
        if not gif.startswith(_GIF_IMAGE + bytes(4) + gif[6:10], at):
            return None
        end = _after_gif_blocks(gif, at + 11 + _gif_palette(gif[at + 9]))
    except IndexError:
        return None
    return head + control + gif[at:end] + _GIF_END


def _gif_palette(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0


def _after_gif_blocks(gif: bytes, at: int) -> int:
    while size := gif[at]:
        at += 1 + size
    return at + 1


_OTHERS: dict[str, Callable[[bytes], bytes | None]] = {
    "WEBP": webp.stripped,
    "BMP": _bmp,
    "PPM": _ppm,
    "GIF": _gif,
}
