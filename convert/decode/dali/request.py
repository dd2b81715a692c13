"""Which images DALI is given, and what it is to do with each. The rest are the CPU's."""

import math
import re
import struct
from typing import NamedTuple

import simplejpeg

from convert.decode import geometry
from convert.decode.base import Work
from convert.decode.geometry import Placement, Size
from convert.decode.header import (
    APP1,
    JPEG_END,
    ORIENTATION_TAG,
    Header,
    Segments,
    is_single_scan,
    is_whole_jpeg,
    jpeg_segments,
)
from convert.decode.kernel import library
from convert.entries import Entries
from convert.policy import ImagePolicy

_MAX_PIXELS = 64_000_000  # Larger images would decide how much GPU memory a run needs.
_SPACES = ("Gray", "YCbCr")  # On a GPU, DALI would take any three channels for YCbCr.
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

    @property
    def upright(self) -> Size:
        return geometry.upright_size(self.header.size, self.header.orientation)


def takes_any(policy: ImagePolicy, entries: Entries) -> bool:
    """False if the settings and the names already show that `make_request` would decline all."""
    return not policy.keeps_files and bool(_NAME_OF_A_JPEG.search(entries.names))


def make_request(image: Work) -> Request | None:
    """None for all but baseline JPEGs that are not cut short, and have to be decoded.

    DALI would decode the other formats, and most of a progressive JPEG, on the CPU too, but by
    other rules than OpenCV's.
    """
    plan, (width, height) = image.plan, image.plan.placement.canvas
    header, pixels = plan.header, max(math.prod(plan.upright), width * height)
    if header.kind != "JPEG" or image.name[-4:].lower() in _OTHER_ENDINGS or pixels > _MAX_PIXELS:
        return None
    if plan.keeps_file or plan.policy.keeps_files or plan.policy.gray != plan.decodes_gray:
        return None
    if not (plain := _plain(image.data, header)):
        return None
    placement = plan.placement_in(geometry.reduced(plan.upright, plan.reduction))
    return Request(plain, header, plan.reduction, placement, pixels)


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


def _plain(jpeg: bytes, header: Header) -> bytes | None:
    """A whole baseline JPEG as DALI is to get it."""
    if header.lacks_exif and jpeg.endswith(JPEG_END):  # The kernel takes none with stray bytes.
        return jpeg
    segments = jpeg_segments(jpeg)
    if not (is_single_scan(jpeg, segments) and is_whole_jpeg(jpeg, segments)):
        return None
    try:
        if simplejpeg.decode_jpeg_header(jpeg, strict=False)[2] not in _SPACES:
            return None
    except (ValueError, KeyError):
        return None
    return jpeg if _is_plain(segments) else _made_plain(jpeg, segments, header.orientation)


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
