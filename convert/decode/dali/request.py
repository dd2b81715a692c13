"""Which images DALI is given, and what it is to do with each. The rest are the CPU decoder's."""

import struct
from typing import NamedTuple

import simplejpeg

from convert.decode import geometry
from convert.decode.base import ImagePolicy
from convert.decode.geometry import Placement, Size
from convert.decode.header import Header, Segments, jpeg_segments, read_header
from convert.decode.pixels import is_single_scan, is_whole_jpeg
from convert.errors import BadImageError

_MAX_PIXELS = 64_000_000  # Larger images would decide how much GPU memory a run needs.
_METADATA = 0xE1


class Request(NamedTuple):
    """One JPEG for DALI, and where its pixels go."""

    data: bytes
    header: Header
    reduction: int
    placement: Placement
    """Within the upright image, once that is `reduction` times smaller."""

    @property
    def upright(self) -> Size:
        return geometry.upright_size(self.header.size, self.header.orientation)

    @property
    def pixels(self) -> int:
        (width, height), canvas = self.header.size, self.placement.canvas
        return max(width * height, canvas[0] * canvas[1])


def make_request(policy: ImagePolicy, data: bytes) -> Request | None:
    """None for all but baseline JPEGs that are not cut short.

    DALI would decode the other formats, and most of a progressive JPEG, on the CPU too, but by
    other rules than OpenCV's.
    """
    segments = jpeg_segments(data) if data.startswith(b"\xff\xd8") else []
    if not (is_single_scan(data, segments) and is_whole_jpeg(data, segments)):
        return None
    try:
        header = read_header(data)
        upright, size = geometry.upright_size(header.size, header.orientation), policy.size
        placement = geometry.place(upright, size, policy.fit)
    except BadImageError:
        return None
    reduction = policy.reduction(upright)
    if reduction > 1:
        placement = geometry.within(placement, upright, reduced(upright, reduction))
    request = Request(_plain(data, segments, header.orientation), header, reduction, placement)
    return request if header.mode in ("L", "RGB") and request.pixels <= _MAX_PIXELS else None


def is_sound(request: Request) -> bool:
    """The cheapest decoding that reads all of the data.

    DALI fills in a JPEG whose data breaks off before its end marker, and raises no error. Its
    pixels do not always show it either, so nothing less skips the same images as the CPU path.
    """
    try:
        simplejpeg.decode_jpeg(request.data, "GRAY", min_width=1, min_height=1, strict=True)
    except ValueError:
        return False
    return True


def reduced(size: Size, reduction: int) -> Size:
    return -(-size[0] // reduction), -(-size[1] // reduction)


def _plain(jpeg: bytes, segments: Segments, orientation: int) -> bytes:
    """Without stray bytes, and with an EXIF that DALI cannot read otherwise than we did."""
    view = memoryview(jpeg)
    *tables, scan = [view[a - 4 : b] for marker, a, b in segments if marker != _METADATA]
    exif = b""
    if orientation > 1:
        content = b"Exif\0\0MM\0*" + struct.pack(">IHHHIH6x", 8, 1, 0x0112, 3, 1, orientation)
        exif = struct.pack(">BBH", 0xFF, _METADATA, len(content) + 2) + content
    return b"".join([view[:2], exif, *tables, scan, view[segments[-1][2] :]])
