"""What an image is, judged by its first bytes and its EXIF, without decoding it."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import simplejpeg

from convert.decode import extra_codecs, memory, png, signatures, tiff
from convert.decode.geometry import Size, check_pixels, upright_size
from convert.errors import BadImageError

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, but some start outside programs, as EPS does.
_PILLOW_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP", "GIF", "JPEG2000", "AVIF")
ORIENTATION_TAG = 0x0112
_WITH_ALPHA = ("LA", "PA", "RGBA")
_PPM_MAXIMUM = re.compile(rb"P[2356](?:(?:\s|#.*\n)+(\d{1,9})(?!\d)){3}")
_PAM = re.compile(rb"(?m)^(WIDTH|HEIGHT|DEPTH|MAXVAL)\s+(\d{1,9})")
_RADIANCE = re.compile(rb"(?s)#\?(?:RADIANCE|RGBE).{0,4096}?\n-Y (\d{1,9}) \+X (\d{1,9})")
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
APP1 = 0xE1  # The segment of EXIF and XMP.
_START_OF_SCAN, _JPEG_LS = 0xDA, 0xF7
_FRAMES = {*range(0xC0, 0xD0), _JPEG_LS} - {0xC4, 0xC8, 0xCC}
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
    """From EXIF. Known for JPEG and AVIF; OpenCV turns the others as it decodes them."""
    transparent: bool = False
    """It has alpha or a transparent colour, though perhaps no pixel uses it."""
    bits: int = 8
    """Of a sample, where that is more than 8 and OpenCV does not scale by it."""
    numbers: str = "unsigned"
    """What kind its samples are. The others are signed, floating-point and complex."""
    only_opencv: bool = False
    """Pillow cannot open it."""

    @property
    def channels(self) -> int:
        """How many Caffe finds when it decodes the file as it is."""
        if self.mode in ("1", "L", "I", "I;16", "I;16B", "F"):
            return 1
        return 4 if self.mode in _WITH_ALPHA else 3


def read_header(data: bytes) -> Header:
    if not data:
        raise BadImageError("the file is empty")
    header = _jpeg_header(data) if data.startswith(JPEG_START) else None
    if kind := extra_codecs.kind_of(data):
        size, mode = extra_codecs.layout(data, kind)
        header = Header(kind, size, mode, transparent=mode in _WITH_ALPHA)
    elif header is None:
        try:
            header = _pillow_header(data)
        except BadImageError:
            header = _opencv_header(data)
            if header is None or min(header.size) < 1:
                raise
    check_pixels(header.size)
    return header


def _pillow_header(data: bytes) -> Header:
    with open_with_pillow(data) as image:
        kind = "JPEG" if image.format == "MPO" else image.format or ""
        has_key = "transparency" in image.info
        mode = "PA" if image.mode == "P" and has_key else image.mode
        header = Header(kind, image.size, mode, transparent=has_key or mode in _WITH_ALPHA)
        if kind == "AVIF":
            return header._replace(orientation=_orientation(image) or 1)
    if kind == "JPEG":
        return header._replace(orientation=jpeg_orientation(data))
    if kind == "PNG":
        return header._replace(bits=16 if data[png.BITS_AT] == 16 else 8)
    if kind == "TIFF" and (page := tiff.first_page(data)):
        return header._replace(bits=max(8, page.bits), numbers=page.numbers)
    if mode == "F":
        return header._replace(bits=32, numbers="floating-point")
    if (ppm := _PPM_MAXIMUM.match(data)) and int(ppm[1]) > 255:
        return header._replace(bits=16)
    return header


def _opencv_header(data: bytes) -> Header | None:
    """Of the files that Caffe converts and Pillow does not open."""
    if data.startswith(tiff.SIGNATURES) and (page := tiff.first_page(data)):
        if not page.is_whole:
            raise BadImageError("the TIFF is truncated")
        if page.rare_compression:  # OpenCV would give black.
            raise BadImageError(signatures.unsupported(str(page)))
        mode, bits = "L" if page.channels == 1 else "RGB", max(8, page.bits)
        return Header("TIFF", page.size, mode, bits=bits, numbers=page.numbers, only_opencv=True)
    if data.startswith(b"BM") and data[14:18] in (b"(\0\0\0", b"l\0\0\0", b"|\0\0\0"):
        width, height = struct.unpack_from("<ii", data[:26].ljust(26, b"\0"), 18)
        return Header("BMP", (width, abs(height)), "RGB", only_opencv=True)
    if data.startswith(b"Y\xa6j\x95") and len(data) > 12:
        return Header("Sun raster", struct.unpack_from(">II", data, 4), "RGB", only_opencv=True)
    if radiance := _RADIANCE.match(data):
        size = int(radiance[2]), int(radiance[1])
        return Header("Radiance HDR", size, "RGB", numbers="floating-point", only_opencv=True)
    fields = {name: int(value) for name, value in _PAM.findall(data[:4096].partition(b"ENDHDR")[0])}
    if data.startswith(b"P7") and len(fields) == 4 and 1 <= fields[b"DEPTH"] <= 4:
        size = fields[b"WIDTH"], fields[b"HEIGHT"]
        mode = ("L", "LA", "RGB", "RGBA")[fields[b"DEPTH"] - 1]
        bits = 16 if fields[b"MAXVAL"] > 255 else 8
        has_alpha = mode in _WITH_ALPHA
        return Header("PAM", size, mode, transparent=has_alpha, bits=bits, only_opencv=True)
    return None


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
    if data.startswith(png.SIGNATURE):
        data = png.without_metadata(data)
    try:
        return Image.open(io.BytesIO(data), formats=[f for f in _PILLOW_FORMATS if f in Image.OPEN])
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise all kinds on damaged input.
        memory.check_room(memory.canvas_of_webp(data))
        if not isinstance(error, UnidentifiedImageError):
            raise BadImageError(
                f"the image is truncated or damaged in its header: {error}"
            ) from None
    raise BadImageError(_why_rare_jpeg(data) or signatures.why_unreadable(data))


def _why_rare_jpeg(data: bytes) -> str | None:
    for marker, start, _ in jpeg_segments(data) if data.startswith(JPEG_START) else ():
        if marker == _JPEG_LS:
            return signatures.unsupported("a JPEG-LS image")
        if marker in _FRAMES and data[start : start + 1] in (b"\x0c", b"\x10"):
            return signatures.unsupported(f"a JPEG with {data[start]}-bit samples")
    return None


def jpeg_segments(data: bytes) -> Segments:
    segments, at = [], 2
    while 0 <= (at := data.find(b"\xff", at)) < len(data) - 3:
        marker = data[at + 1]
        if marker in (0x00, 0x01, 0xFF) or 0xD0 <= marker <= 0xD9:  # Fill, or without a length.
            at += 1
            continue
        start, at = at + 4, at + 2 + (data[at + 2] << 8 | data[at + 3])
        segments.append((marker, start, at))
        if marker == _START_OF_SCAN:
            break
    return segments


def is_whole_jpeg(data: bytes, segments: Segments) -> bool:
    """Whether an end marker follows the first scan. Those before it belong to thumbnails."""
    return bool(segments) and data.rfind(JPEG_END, segments[-1][2]) >= 0


def is_single_scan(jpeg: bytes, segments: Segments) -> bool:
    """Whether the first scan holds all of the image, in 8 bits and Huffman codes."""
    frames = [jpeg[start : start + 6] for marker, start, _ in segments if marker in (0xC0, 0xC1)]
    if len(frames) != 1 or segments[-1][0] != _START_OF_SCAN:
        return False
    scan = segments[-1][1]
    return frames[0][:1] == b"\x08" and frames[0][5:] == jpeg[scan : scan + 1]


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
        if marker == APP1 and jpeg.startswith(b"Exif\0\0", start):
            exif = memoryview(jpeg)[start + 6 : end]
            order = "<" if bytes(exif[:2]) == b"II" else ">"
            try:
                (table,) = struct.unpack_from(order + "I", exif, 4)
                (tags,) = struct.unpack_from(order + "H", exif, table)
                for at in range(table + 2, table + 2 + 12 * tags, 12):
                    tag, value = struct.unpack_from(order + "H6xH", exif, at)
                    if tag == ORIENTATION_TAG:
                        return int(value) if 1 <= value <= 8 else 1
            except struct.error:
                pass  # Broken EXIF does not spoil the pixels.
            break
    return 1


def with_orientation(data: bytes, header: Header) -> Header:
    """Outside JPEG, OpenCV applies the orientation as it decodes, but does not tell of it."""
    may_turn = header.kind in ("TIFF", "WEBP") or (header.kind == "PNG" and b"eXIf" in data)
    if not may_turn or header.only_opencv or header.orientation > 1:
        return header
    with open_with_pillow(data) as image:
        if not (orientation := _orientation(image)):
            return header
    # Pillow gives a TIFF's size as it is once upright.
    size = upright_size(header.size, orientation) if header.kind == "TIFF" else header.size
    return header._replace(size=size, orientation=orientation)


def _orientation(image: "Image") -> int | None:
    from PIL.Image import Exif

    try:
        exif = image.getexif()  # For a PNG, this also finds EXIF that follows the pixels.
        if image.format != "TIFF":  # Pillow adds what XMP says, and OpenCV does not.
            exif = Exif()
            exif.load(image.info.get("exif", b""))
        orientation = exif.get(ORIENTATION_TAG)
    except MemoryError:
        raise
    except Exception:  # Broken EXIF does not spoil the pixels, and decoding judges those.
        return None
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else None
