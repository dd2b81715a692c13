"""Which images DALI is given, and what it is to do with each. The rest are the CPU's."""

import math
import re
import struct
from typing import NamedTuple

import simplejpeg

from convert.decode import geometry
from convert.decode.base import Work
from convert.decode.filetypes import exif, jpeg
from convert.decode.geometry import Placement
from convert.decode.header import Header
from convert.decode.kernel import library
from convert.entries import Entries
from convert.settings import ImagePolicy

_MAX_PIXELS = 64_000_000  # Larger images would decide how much GPU memory a run needs.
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


def takes_any(policy: ImagePolicy, entries: Entries) -> bool:
    """False if the settings and the names already show that `make_request` would decline all."""
    return not policy.keeps_files and bool(_NAME_OF_A_JPEG.search(entries.names))


def make_request(image: Work) -> Request | None:
    """None for all but baseline JPEGs that are not cut short, and have to be decoded.

    DALI would decode the other formats, and most of a progressive JPEG, on the CPU too, but by
    other rules than OpenCV's.
    """
    plan, (width, height) = image.plan, image.plan.placement.canvas
    header, pixels = plan.header, max(math.prod(plan.header.size), width * height)
    if header.kind != "JPEG" or image.name[-4:].lower() in _OTHER_ENDINGS or pixels > _MAX_PIXELS:
        return None
    if plan.keeps_file or plan.policy.keeps_files or plan.policy.gray != plan.decodes_gray:
        return None
    if not (plain := _plain(image.data, header)):
        return None
    placement = plan.placement_in(geometry.reduced(header.upright, plan.reduction))
    return Request(plain, header, plan.reduction, placement, pixels)


def without_damaged(requests: list[Request | None]) -> list[Request | None]:
    """With None for each JPEG whose data is damaged.

    DALI fills in such a JPEG, and raises no error. Its pixels do not always show it either, so
    nothing less than reading all of the data skips the same images as the CPU path.
    """
    return [request if request and _is_sound(request.data) else None for request in requests]


def _plain(data: bytes, header: Header) -> bytes | None:
    """None unless it is a whole baseline JPEG.

    It loses any stray bytes, and all EXIF but its orientation, so that DALI finds the same one.
    """
    if header.baseline and header.bare and data.endswith(jpeg.END):
        return data
    if not jpeg.is_whole(data, segments := jpeg.segments_of(data)):
        return None
    if not header.baseline and not (
        jpeg.is_single_scan(data, segments) and _has_dalis_colours(data)
    ):
        return None
    others = [segment for segment in segments if segment[0] != jpeg.APP1]
    if others != segments or jpeg.stray_bytes(data, segments):
        data = jpeg.with_only(data, others)
    if header.orientation == 1:
        return data
    content = jpeg.EXIF + exif.with_only(header.orientation)
    segment = struct.pack(">BBH", 0xFF, jpeg.APP1, len(content) + 2) + content
    return b"".join([jpeg.START, segment, memoryview(data)[len(jpeg.START) :]])


def _has_dalis_colours(data: bytes) -> bool:
    """On a GPU, DALI would take any three channels for YCbCr."""
    try:
        return simplejpeg.decode_jpeg_header(data, strict=False)[2] in ("Gray", "YCbCr")
    except (ValueError, KeyError):
        return False


def _is_sound(data: bytes) -> bool:
    """What the kernel does not pass gets the cheapest decoding that reads all of the data."""
    if (kernel := library.load()) and kernel.run([(data, None)])[0]:
        return True
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_width=1, min_height=1, strict=True)
    except ValueError:
        return False
    return True
