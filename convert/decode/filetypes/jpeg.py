"""A JPEG's segments."""

from bisect import bisect_left

import numpy as np

from convert.decode.filetypes import exif, signatures

START, END = b"\xff\xd8", b"\xff\xd9"
APP0, APP1, APP2, APP13, APP14, APP15 = 0xE0, 0xE1, 0xE2, 0xED, 0xEE, 0xEF
EXIF, PROFILE = b"Exif\0\0", b"ICC_PROFILE\0"
"""How those segments begin."""
HUFFMAN_TABLES, QUANTIZATION_TABLES = 0xC4, 0xDB
_FIRST_RESTART, _START_OF_IMAGE, _END_OF_IMAGE, _START_OF_SCAN = 0xD0, 0xD8, 0xD9, 0xDA
_JPEG_LS = 0xF7
_FRAMES = {*range(0xC0, 0xD0), _JPEG_LS} - {0xC4, 0xC8, 0xCC}
_CODING = frozenset((*range(0xC0, 0xD0), *range(0xDA, 0xE0)))  # Frames, tables and scans.

Segments = list[tuple[int, int, int]]
"""The marker of each, and where its content starts and ends, through the first scan header."""


def segments_of(data: bytes) -> Segments:
    segments, at = [], 2
    while 0 <= (at := data.find(b"\xff", at)) < len(data) - 3:
        marker = data[at + 1]
        if marker in (0x00, 0x01, 0xFF) or 0xD0 <= marker <= 0xD9:  # Fill, or without a length.
            at += 1
            continue
        start, at = at + 4, at + 2 + (data[at + 2] << 8 | data[at + 3])
        if at < start:  # Its length is too small to count itself, so it is only stray bytes.
            continue
        segments.append((marker, start, at))
        if marker == _START_OF_SCAN:
            break
    return segments


def with_only(jpeg: bytes, segments: Segments) -> bytes:
    """The file with these segments before its first scan, and no stray bytes."""
    view = memoryview(jpeg)
    parts = [view[start - 4 : end] for _, start, end in segments]
    return b"".join([START, *parts, view[segments[-1][2] :]]) if segments else jpeg


def is_whole(data: bytes, segments: Segments) -> bool:
    """Whether an end marker follows the first scan. Those before it belong to thumbnails."""
    return bool(segments) and data.rfind(END, segments[-1][2]) >= 0


def is_single_scan(jpeg: bytes, segments: Segments) -> bool:
    """Whether the first scan holds all of the image, in 8 bits and Huffman codes."""
    frames = [jpeg[start : start + 6] for marker, start, _ in segments if marker in (0xC0, 0xC1)]
    if len(frames) != 1 or segments[-1][0] != _START_OF_SCAN:
        return False
    scan = segments[-1][1]
    return frames[0][:1] == b"\x08" and frames[0][5:] == jpeg[scan : scan + 1]


def has_image(segments: Segments) -> bool:
    """Whether there is a frame, and then a scan."""
    markers = [marker for marker, _, _ in segments]
    return markers[-1:] == [_START_OF_SCAN] and not _FRAMES.isdisjoint(markers)


def stray_bytes(jpeg: bytes, segments: Segments) -> bytes:
    stray, at = b"", len(START)
    for _, start, end in segments:
        if start != at + 4:
            stray += jpeg[at : start - 4]
        at = end
    return stray


def why_unsupported(data: bytes) -> str | None:
    for marker, start, _ in segments_of(data) if data.startswith(START) else ():
        if marker == _JPEG_LS:
            return signatures.unsupported("a JPEG-LS image")
        if marker in _FRAMES and data[start : start + 1] in (b"\x0c", b"\x10"):
            return signatures.unsupported(f"a JPEG with {data[start]}-bit samples")
    return None


def orientation(jpeg: bytes, segments: Segments | None = None) -> int:
    for marker, start, end in segments or segments_of(jpeg):
        if marker == APP1 and jpeg.startswith(EXIF, start):
            return exif.orientation(memoryview(jpeg)[start + len(EXIF) : end])
    return 1


def profile(jpeg: bytes) -> bytes:
    """Its parts are numbered, and may come in any order."""
    parts = [
        jpeg[start + len(PROFILE) : end]
        for marker, start, end in segments_of(jpeg)
        if marker == APP2 and jpeg.startswith(PROFILE, start)
    ]
    return b"".join([part[2:] for part in sorted(parts)])


def stripped(jpeg: bytes, size: int) -> bytes:
    """It also gains a missing end marker, and loses any stray bytes.

    `size` is through the end marker, if the kernel has found that, and otherwise 0.
    """
    view, segments = memoryview(jpeg), segments_of(jpeg)
    parts: list[bytes | memoryview] = [START]
    for marker, start, end in segments[:-1]:
        if marker in _CODING:
            parts.append(view[start - 4 : end])
        elif marker == APP0 and end - start >= 14 and jpeg.startswith(b"JFIF\0", start):
            parts += b"\xff\xe0\0\x10", view[start : start + 12], b"\0\0"  # With no thumbnail.
        elif marker == APP14 and end - start >= 12 and jpeg.startswith(b"Adobe", start):
            parts += b"\xff\xee\0\x0e", view[start : start + 12]
        elif marker == APP2 and end - start >= 14 and jpeg.startswith(PROFILE, start):
            parts.append(view[start - 4 : end])
    first_scan = segments[-1][1] - 4
    parts += [view[first_scan:size]] if size else _scans(view[first_scan:])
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
    return [*parts, END]
