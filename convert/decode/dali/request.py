"""Which images DALI is given, and what it is to do with each. The rest are the CPU's."""

import re
import struct
from functools import lru_cache
from typing import NamedTuple

import simplejpeg

from convert.decode import geometry, srgb
from convert.decode.base import ImagePolicy
from convert.decode.geometry import Placement, Size
from convert.decode.header import (
    APP1,
    JPEG_END,
    JPEG_START,
    ORIENTATION_TAG,
    Header,
    Segments,
    is_single_scan,
    is_whole_jpeg,
    jpeg_orientation,
    jpeg_segments,
)
from convert.decode.kernel import library
from convert.entries import Entries
from convert.errors import BadImageError

_MAX_PIXELS = 64_000_000  # Larger images would decide how much GPU memory a run needs.
_MODES = {"Gray": "L", "YCbCr": "RGB"}  # On a GPU, DALI would take any three channels for YCbCr.
# The last four bytes of the names of other formats' files.
_OTHER_ENDINGS = frozenset(b".png .bmp .gif .tif tiff webp avif heic .jp2 .jxl .ppm .pgm".split())
_ANY_OTHER = b"|".join(map(re.escape, _OTHER_ENDINGS))
_NAME_OF_A_JPEG = re.compile(rb"\0(?<!(?:%b)\0)" % _ANY_OTHER, re.IGNORECASE)


class Request(NamedTuple):
    """One JPEG for DALI, and where its pixels go."""

    data: bytes
    header: Header
    reduction: int
    placement: Placement
    """Within the upright image, once that is `reduction` times smaller."""
    pixels: int
    """Before or after resizing, whichever is more."""
    conversion: srgb.Conversion | None = None
    """What the CPU is to do with the result."""

    @property
    def upright(self) -> Size:
        return geometry.upright_size(self.header.size, self.header.orientation)


def takes_any(policy: ImagePolicy, entries: Entries) -> bool:
    """False if the settings and the names already show that `make_request` would decline all."""
    return not _keeps_files(policy) and bool(_NAME_OF_A_JPEG.search(entries.names))


def make_request(policy: ImagePolicy, name: bytes, data: bytes) -> Request | None:
    """None for all but baseline JPEGs that are not cut short, and have to be decoded.

    DALI would decode the other formats, and most of a progressive JPEG, on the CPU too, but by
    other rules than OpenCV's.
    """
    if _keeps_files(policy) or name[-4:].lower() in _OTHER_ENDINGS or data[:2] != JPEG_START:
        return None
    if not (found := _plain_already(data) or _parsed(data)):
        return None
    plain, header = found
    plan = _plan(policy, geometry.upright_size(header.size, header.orientation))
    if not plan or policy.keeps_file(name, data, header):
        return None
    conversion = srgb.conversion(data, header) if policy.srgb else None
    if policy.gray and srgb.needs_colour(conversion):
        return None
    return Request(plain, header, *plan, conversion)


def without_damaged(requests: list[Request | None]) -> list[Request | None]:
    """With None for each JPEG whose data is damaged.

    DALI fills in such a JPEG, and raises no error. Its pixels do not always show it either, so
    nothing less than reading all of the data skips the same images as the CPU path.
    """
    files = [request.data for request in requests if request]
    kernel = library.load()
    passed = iter(kernel.run(list(map(library.to_check, files))) if kernel else [])
    return [
        request if request and (next(passed, False) or _decodes(request.data)) else None
        for request in requests
    ]


def _plain_already(jpeg: bytes) -> tuple[bytes, Header] | None:
    """The same as `_parsed` for most files, sooner. The kernel takes none with stray bytes."""
    kernel = library.load()
    header = kernel and jpeg.endswith(JPEG_END) and kernel.read_header(jpeg, may_have_exif=False)
    return (jpeg, header) if header else None


def _parsed(jpeg: bytes) -> tuple[bytes, Header] | None:
    """A whole baseline JPEG as DALI is to get it, and its header."""
    segments = jpeg_segments(jpeg)
    if not (is_single_scan(jpeg, segments) and is_whole_jpeg(jpeg, segments)):
        return None
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(jpeg, strict=False)
        header = Header("JPEG", (int(width), int(height)), _MODES[space])
    except (ValueError, KeyError):
        return None
    if _is_plain(segments):
        return jpeg, header
    orientation = jpeg_orientation(jpeg, segments)
    return _made_plain(jpeg, segments, orientation), header._replace(orientation=orientation)


def _keeps_files(policy: ImagePolicy) -> bool:
    """Then nearly every file is stored as it is, and only checked."""
    return policy.encoded and not policy.size and policy.quality is None


@lru_cache(maxsize=4096)
def _plan(policy: ImagePolicy, upright: Size) -> tuple[int, Placement, int] | None:
    if not 0 < upright[0] * upright[1] <= _MAX_PIXELS:
        return None
    try:
        placement = geometry.place(upright, policy.size, policy.fit)
    except BadImageError:
        return None
    if (reduction := policy.reduction(upright)) > 1:
        placement = geometry.within(placement, upright, geometry.reduced(upright, reduction))
    pixels = max(upright[0] * upright[1], placement.canvas[0] * placement.canvas[1])
    return (reduction, placement, pixels) if pixels <= _MAX_PIXELS else None


def _decodes(jpeg: bytes) -> bool:
    """For what the kernel does not pass: the cheapest decoding that reads all of the data."""
    try:
        simplejpeg.decode_jpeg(jpeg, "GRAY", min_width=1, min_height=1, strict=True)
    except ValueError:
        return False
    return True


def _is_plain(segments: Segments) -> bool:
    """Whether it has neither EXIF nor stray bytes between its segments."""
    at = 2
    for marker, start, end in segments:
        if marker == APP1 or start != at + 4:
            return False
        at = end
    return True


def _made_plain(jpeg: bytes, segments: Segments, orientation: int) -> bytes:
    """Without stray bytes, and with a minimal EXIF, so that DALI finds the same orientation."""
    view = memoryview(jpeg)
    *tables, scan = [view[a - 4 : b] for marker, a, b in segments if marker != APP1]
    exif = b""
    if orientation > 1:
        content = b"Exif\0\0MM\0*" + struct.pack(
            ">IHHHIH6x", 8, 1, ORIENTATION_TAG, 3, 1, orientation
        )
        exif = struct.pack(">BBH", 0xFF, APP1, len(content) + 2) + content
    return b"".join([view[:2], exif, *tables, scan, view[segments[-1][2] :]])
