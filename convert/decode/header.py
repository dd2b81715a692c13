"""What an image is, judged by its first bytes and its EXIF, without decoding it."""

import re
import struct
from typing import NamedTuple

import simplejpeg

from convert.decode import memory
from convert.decode.filetypes import (
    exif,
    extra_codecs,
    heif,
    jpeg,
    jpeg_2000,
    netpbm,
    pillow,
    png,
    signatures,
    tiff,
    webp,
)
from convert.decode.geometry import Size, check_pixels
from convert.errors import BadImageError

_WITH_ALPHA = ("LA", "PA", "RGBA")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_RADIANCE = re.compile(rb"(?s)#\?(?:RADIANCE|RGBE).{0,4096}?\n-Y (\d{1,9}) \+X (\d{1,9})")
_COLOUR_PFM = re.compile(rb"PF\s+(\d{1,9})\s+(\d{1,9})\s")


class Header(NamedTuple):
    """An image's format, size and layout."""

    kind: str
    """Pillow's name for the format, such as JPEG or PNG."""
    size: Size
    """As stored, before EXIF rotation."""
    mode: str
    """Pillow's name for the pixel layout, such as L, RGB or CMYK."""
    orientation: int = 1
    """As EXIF numbers it."""
    has_key: bool = False
    """One of its colours stands for transparency."""
    bits: int = 8
    """Of a sample, where that is more than 8."""
    numbers: str = "unsigned"
    """What kind its samples are. The others are signed, floating-point and complex."""
    only_opencv: bool = False
    """Pillow cannot open it."""
    from_samples: bool = False
    """OpenCV would give wrong pixels or none, so we make them from its samples."""
    by_kernel: bool = False
    """The kernel has read this JPEG's header, and takes it."""
    baseline: bool = False
    """The kernel found that it has one scan."""
    bare: bool = False
    """The kernel found neither metadata nor stray bytes there."""
    lossy: bool = False
    """A WebP or an AVIF that has lost detail already."""
    refusal: str | None = None
    """Why it makes no record, though it may decode. An older dataset that holds it still opens."""
    page: tiff.Page | None = None
    """Of a TIFF."""

    @property
    def upright(self) -> Size:
        return self.size[::-1] if self.orientation >= 5 else self.size

    @property
    def transparent(self) -> bool:
        """It has alpha or a transparent colour, though perhaps no pixel uses it."""
        return self.has_key or self.mode in _WITH_ALPHA

    @property
    def channels(self) -> int:
        """How many Caffe finds when it decodes the file as it is."""
        if self.mode in ("1", "L", "I", "I;16", "I;16B", "F"):
            return 1
        return 4 if self.mode in _WITH_ALPHA else 3


def read_header(data: bytes) -> Header:
    if not data:
        raise BadImageError("the file is empty")
    if data.startswith(jpeg.START):
        header = _jpeg_header(data) or _pillow_header(data)
    elif data.startswith(tiff.SIGNATURES):
        header = _tiff_header(data)
    elif kind := extra_codecs.kind_of(data):
        size, mode, bits, transfer = extra_codecs.layout(data, kind)
        refusal = signatures.why_hdr(transfer)
        header = Header(kind, size, mode, bits=bits, from_samples=True, refusal=refusal)
    elif (layout := netpbm.layout(data)) and layout.is_misread:
        mode, bits = _MODES[layout.channels], max(8, layout.white.bit_length())
        header = Header(layout.kind, layout.size, mode, bits=bits, from_samples=True)
    else:
        header = _pillow_header(data)
    check_pixels(header.size)
    return header


def _pillow_header(data: bytes) -> Header:
    try:
        image = pillow.opened(png.without_metadata(data))
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise all kinds on damaged input.
        memory.check_room(webp.canvas(data))
        if (found := _opencv_header(data)) and min(found.size) > 0:
            return found
        if isinstance(error, SyntaxError):
            reason = jpeg.why_unsupported(data) or signatures.why_unreadable(data)
            raise BadImageError(reason) from None
        raise BadImageError(f"the image is truncated or damaged in its header: {error}") from None
    kind, has_key = image.format or "", "transparency" in image.info
    mode = "PA" if image.mode == "P" and has_key else image.mode
    header = Header(kind, image.size, mode, has_key=has_key)
    if kind in ("AVIF", "WEBP") and "exif" in image.info:
        header = header._replace(orientation=_orientation(image.info["exif"]))
    if kind == "AVIF":
        colours = heif.colours(data)
        refusal = signatures.why_hdr(colours.transfer)
        return header._replace(bits=colours.bits, lossy=True, refusal=refusal)
    if kind == "WEBP":
        return header._replace(lossy=webp.is_lossy(data))
    if kind == "JPEG2000":
        bits, is_signed = jpeg_2000.sample_type(data)
        return header._replace(bits=max(8, bits), numbers="signed" if is_signed else "unsigned")
    if kind == "JPEG":
        return header._replace(orientation=jpeg.orientation(data))
    if kind == "PNG":
        return header._replace(
            orientation=exif.orientation(png.exif(data)),
            bits=16 if data[png.BITS_AT] == 16 else 8,
            refusal=signatures.why_hdr(png.transfer(data)),
        )
    if mode == "F":
        return header._replace(bits=32, numbers="floating-point")
    if (layout := netpbm.layout(data)) and layout.white > 255:
        return header._replace(bits=16)
    return header


def _tiff_header(data: bytes) -> Header:
    page, refusal = tiff.main_page(data)
    if page is None or min(page.size) < 1:
        raise BadImageError(refusal or signatures.why_unreadable(data))
    header = Header(
        "TIFF",
        page.size,
        "",
        page.orientation,
        bits=max(8, page.bits),
        numbers=page.numbers,
        page=page,
    )
    if page.lacks_pieces:
        refusal = refusal or "the TIFF is damaged: it has too few strips or tiles for its size"
    if page.is_misread and not (refusal := refusal or page.why_no_picture):
        mode = _MODES[min(page.colours, 3) + bool(page.alpha)]
        return header._replace(mode=mode, from_samples=True)
    try:
        by_pillow = _pillow_header(page.in_front(data))
    except BadImageError:
        if refusal or not page.is_within(data):
            raise BadImageError(refusal or "the TIFF is truncated") from None
        if page.rare_compression:  # OpenCV would give black.
            raise BadImageError(signatures.unsupported(str(page))) from None
        return header._replace(mode="L" if page.channels == 1 else "RGB", only_opencv=True)
    check_pixels(by_pillow.size)  # Of a tag that stands twice, Pillow takes the other.
    return header._replace(mode=by_pillow.mode, refusal=refusal)


def _opencv_header(data: bytes) -> Header | None:
    """Of the files that Caffe converts and Pillow does not open."""
    if data.startswith(b"BM") and data[14:18] in (b"(\0\0\0", b"l\0\0\0", b"|\0\0\0"):
        width, height = struct.unpack_from("<ii", data[:26].ljust(26, b"\0"), 18)
        return Header("BMP", (width, abs(height)), "RGB", only_opencv=True)
    if data.startswith(b"Y\xa6j\x95") and len(data) > 12:
        return Header("Sun raster", struct.unpack_from(">II", data, 4), "RGB", only_opencv=True)
    floats = Header("PFM", (0, 0), "RGB", bits=32, numbers="floating-point", only_opencv=True)
    if radiance := _RADIANCE.match(data):
        return floats._replace(kind="Radiance HDR", size=(int(radiance[2]), int(radiance[1])))
    if pfm := _COLOUR_PFM.match(data):
        return floats._replace(size=(int(pfm[1]), int(pfm[2])))
    # Pillow applies its own limit on pixels to these two as it opens them.
    if data.startswith(b"GIF8") and len(data) > 10:
        return Header("GIF", struct.unpack_from("<HH", data, 6), "RGB", only_opencv=True)
    if webp.is_webp(data):
        return Header("WEBP", webp.canvas(data), "RGB", only_opencv=True)
    return None


def _jpeg_header(data: bytes) -> Header | None:
    if not jpeg.has_image(segments := jpeg.segments_of(data)):
        return None  # TurboJPEG would take it for a file of tables, and leave the size unset.
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    except (ValueError, KeyError):
        return None
    mode = {"Gray": "L", "CMYK": "CMYK", "YCCK": "CMYK"}.get(space, "RGB")
    size = int(width), int(height)
    return Header("JPEG", size, mode, jpeg.orientation(data, segments)) if min(size) > 0 else None


def _orientation(block: bytes) -> int:
    """From EXIF alone. `getexif` adds what XMP says, and OpenCV does not."""
    from PIL.Image import Exif

    try:
        tags = Exif()
        tags.load(block)
        orientation = tags.get(exif.ORIENTATION_TAG)
    except MemoryError:
        raise
    except Exception:  # Broken EXIF does not spoil the pixels, and decoding judges those.
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
