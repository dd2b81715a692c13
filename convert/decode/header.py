"""What an image is, judged by its first bytes and its EXIF, without decoding it."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import simplejpeg

from convert.decode.geometry import Size, check_pixels, upright_size
from convert.errors import BadImageError

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, but some start outside programs, as EPS does.
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP", "GIF", "JPEG2000", "AVIF")
_ORIENTATION_TAG = 0x0112
Segments = list[tuple[int, int, int]]
"""Marker, start and end of the content of a JPEG's segments, through the first scan header."""


class Header(NamedTuple):
    """An image's format, size and layout."""

    kind: str
    """Pillow's name for the format, such as JPEG or PNG."""
    size: Size
    """As stored, before EXIF rotation."""
    mode: str
    """Pillow's name for the pixel layout, such as L, RGB or CMYK."""
    orientation: int = 1
    """From EXIF. Known for JPEG alone; OpenCV turns the other formats as it decodes them."""

    @property
    def channels(self) -> int:
        """How many Caffe finds when it decodes the file as it is."""
        if self.mode in ("1", "L", "I", "I;16", "I;16B", "F"):
            return 1
        return 4 if self.mode in ("LA", "PA", "RGBA") else 3


def read_header(data: bytes) -> Header:
    if not data:
        raise BadImageError("the file is empty")
    header = _jpeg_header(data) if data.startswith(b"\xff\xd8") else None
    if header is None:
        with open_with_pillow(data) as image:
            kind = "JPEG" if image.format == "MPO" else image.format or ""
            mode = "PA" if image.mode == "P" and "transparency" in image.info else image.mode
            header = Header(kind, image.size, mode, jpeg_orientation(data) if kind == "JPEG" else 1)
    check_pixels(header.size)
    return header


@contextmanager
def open_with_pillow(data: bytes) -> Iterator["Image"]:
    from PIL import Image  # A set of JPEGs never needs it.

    # Our own limit is checked on the header. Pillow checks its smaller one again as it decodes.
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with _open(data) as image:
            yield image
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _open(data: bytes) -> "Image":
    from PIL import Image, UnidentifiedImageError

    Image.init()
    try:
        return Image.open(io.BytesIO(data), formats=[f for f in _PILLOW_FORMATS if f in Image.OPEN])
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise all kinds on damaged input.
        from convert.decode import memory

        memory.check_room(memory.canvas_of_webp(data))
        if not isinstance(error, UnidentifiedImageError):
            raise BadImageError(
                f"the image is truncated or damaged in its header: {error}"
            ) from None
    if data.startswith((b"\xff\xd8", b"\x89PNG", b"II*\0", b"MM\0*", b"GIF8", b"RIFF")):
        raise BadImageError("the image is truncated or damaged in its header")
    raise BadImageError(f"it is not an image: it begins with {data[:16]!r}")


def jpeg_segments(data: bytes) -> Segments:
    segments, at = [], 2
    while 0 <= (at := data.find(b"\xff", at)) < len(data) - 3:
        marker = data[at + 1]
        if marker in (0x00, 0x01, 0xFF) or 0xD0 <= marker <= 0xD9:  # Fill, or without a length.
            at += 1
            continue
        start, at = at + 4, at + 2 + (data[at + 2] << 8 | data[at + 3])
        segments.append((marker, start, at))
        if marker == 0xDA:
            break
    return segments


def _jpeg_header(data: bytes) -> Header | None:
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    except (ValueError, KeyError):
        return None
    mode = {"Gray": "L", "CMYK": "CMYK", "YCCK": "CMYK"}.get(space, "RGB")
    size = int(width), int(height)
    return Header("JPEG", size, mode, jpeg_orientation(data)) if min(size) > 0 else None


def jpeg_orientation(jpeg: bytes) -> int:
    """Read by hand, as Pillow's EXIF parser would add a tenth to a small photo's decoding."""
    for marker, start, end in jpeg_segments(jpeg):
        if marker == 0xE1 and jpeg.startswith(b"Exif\0\0", start):
            tiff = memoryview(jpeg)[start + 6 : end]
            order = "<" if bytes(tiff[:2]) == b"II" else ">"
            try:
                (table,) = struct.unpack_from(order + "I", tiff, 4)
                (tags,) = struct.unpack_from(order + "H", tiff, table)
                for at in range(table + 2, table + 2 + 12 * tags, 12):
                    tag, value = struct.unpack_from(order + "H6xH", tiff, at)
                    if tag == _ORIENTATION_TAG:
                        return int(value) if 1 <= value <= 8 else 1
            except struct.error:
                pass  # Broken EXIF does not spoil the pixels.
            break
    return 1


def with_orientation(data: bytes, header: Header) -> Header:
    """Outside JPEG, OpenCV applies the orientation as it decodes, but does not tell of it."""
    if header.kind not in ("TIFF", "WEBP") and not (header.kind == "PNG" and b"eXIf" in data):
        return header
    from PIL import Image

    with open_with_pillow(data) as image:
        try:
            exif = image.getexif()  # For a PNG, this also finds EXIF that follows the pixels.
            if header.kind != "TIFF":  # Pillow adds what XMP says, and OpenCV does not.
                exif = Image.Exif()
                exif.load(image.info.get("exif", b""))
            orientation = exif.get(_ORIENTATION_TAG)
        except MemoryError:
            raise
        except Exception:  # Broken EXIF does not spoil the pixels, and decoding judges those.
            return header
    if not isinstance(orientation, int) or not 1 <= orientation <= 8:
        return header
    # Pillow gives a TIFF's size as it is once upright.
    size = upright_size(header.size, orientation) if header.kind == "TIFF" else header.size
    return header._replace(size=size, orientation=orientation)
