"""What an image is, judged by its first bytes and its EXIF, without decoding it."""

import re
import struct
from typing import TYPE_CHECKING, NamedTuple

import simplejpeg

from convert.decode import extra_codecs, heif, memory, netpbm, pillow, png, signatures, tiff, webp
from convert.decode.geometry import Size, check_pixels, upright_size
from convert.errors import BadImageError

if TYPE_CHECKING:
    from PIL.Image import Image

ORIENTATION_TAG = 0x0112
_WITH_ALPHA = ("LA", "PA", "RGBA")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_RADIANCE = re.compile(rb"(?s)#\?(?:RADIANCE|RGBE).{0,4096}?\n-Y (\d{1,9}) \+X (\d{1,9})")
_COLOUR_PFM = re.compile(rb"PF\s+(\d{1,9})\s+(\d{1,9})\s")
JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
APP1 = 0xE1  # The segment of EXIF and XMP.
EXIF = b"Exif\0\0"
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
    """From EXIF. Known for JPEG and AVIF; `with_orientation` finds it for the others."""
    transparent: bool = False
    """It has alpha or a transparent colour, though perhaps no pixel uses it."""
    bits: int = 8
    """Of a sample, where that is more than 8."""
    numbers: str = "unsigned"
    """What kind its samples are. The others are signed, floating-point and complex."""
    only_opencv: bool = False
    """Pillow cannot open it."""
    misread: bool = False
    """OpenCV would give wrong pixels, so we make them from its samples."""
    bare: bool = False
    """The kernel has read this JPEG, and found neither metadata nor stray bytes."""
    baseline: bool = False
    """The kernel has read this JPEG, so it has Huffman's coding."""
    lacks_exif: bool = False
    """The kernel has read this JPEG, and found no EXIF."""
    end: int = 0
    """Of a JPEG that the kernel has read whole: where its end marker ends."""
    lossy: bool = False
    """A WebP or an AVIF that has lost detail already."""
    refusal: str | None = None
    """Why it makes no record, though it may decode. An older dataset that holds it still opens."""
    page: tiff.Page | None = None
    """Of a TIFF."""

    @property
    def channels(self) -> int:
        """How many Caffe finds when it decodes the file as it is."""
        if self.mode in ("1", "L", "I", "I;16", "I;16B", "F"):
            return 1
        return 4 if self.mode in _WITH_ALPHA else 3


def read_header(data: bytes) -> Header:
    if not data:
        raise BadImageError("the file is empty")
    if data.startswith(JPEG_START):
        header = _jpeg_header(data) or _pillow_header(data)
    elif data.startswith(tiff.SIGNATURES):
        header = _tiff_header(data)
    elif kind := extra_codecs.kind_of(data):
        size, mode, bits, transfer = extra_codecs.layout(data, kind)
        refusal = signatures.why_hdr(transfer)
        header = Header(
            kind, size, mode, transparent=mode in _WITH_ALPHA, bits=bits, refusal=refusal
        )
    elif (layout := netpbm.layout(data)) and layout.is_misread:
        header = _misread_header(
            layout.kind, layout.size, layout.channels, layout.white.bit_length()
        )
    else:
        try:
            header = _pillow_header(data)
        except BadImageError:
            if not (found := _opencv_header(data)) or min(found.size) < 1:
                raise
            header = found
    check_pixels(header.size)
    return header


def _misread_header(kind: str, size: Size, channels: int, bits: int) -> Header:
    mode, bits = _MODES[channels], max(8, bits)
    return Header(kind, size, mode, transparent=mode in _WITH_ALPHA, bits=bits, misread=True)


def _pillow_header(data: bytes) -> Header:
    with _open(data) as image:
        kind = image.format or ""
        has_key = "transparency" in image.info
        mode = "PA" if image.mode == "P" and has_key else image.mode
        header = Header(kind, image.size, mode, transparent=has_key or mode in _WITH_ALPHA)
        if kind == "AVIF":
            colours, turn = heif.colours(data), _orientation(image)
            refusal = signatures.why_hdr(colours.transfer)
            return header._replace(orientation=turn, bits=colours.bits, lossy=True, refusal=refusal)
    if kind == "WEBP":
        return header._replace(lossy=webp.is_lossy(data))
    if kind == "JPEG2000":
        bits, is_signed = jpeg_2000_samples(data)
        return header._replace(bits=max(8, bits), numbers="signed" if is_signed else "unsigned")
    if kind == "JPEG":
        return header._replace(orientation=jpeg_orientation(data))
    if kind == "PNG":
        refusal = signatures.why_hdr(png.transfer(data))
        return header._replace(bits=16 if data[png.BITS_AT] == 16 else 8, refusal=refusal)
    if mode == "F":
        return header._replace(bits=32, numbers="floating-point")
    if (layout := netpbm.layout(data)) and layout.white > 255:
        return header._replace(bits=16)
    return header


def jpeg_2000_samples(data: bytes) -> tuple[int, bool]:
    """The first channel's bits, and whether it is signed, from the codestream's first segment."""
    at = data.find(b"\xff\x4f\xff\x51")
    is_signed, bits = divmod(data[at + 42] if 0 <= at < len(data) - 42 else 7, 0x80)
    return bits + 1, bool(is_signed)


def _tiff_header(data: bytes) -> Header:
    """Its size is as it is once upright, since every reader turns a TIFF."""
    page, refusal = tiff.main_page(data)
    if page is None or min(page.size) < 1:
        raise BadImageError(refusal or signatures.why_unreadable(data))
    size = upright_size(page.size, page.orientation)
    if page.lacks_pieces:
        refusal = refusal or "the TIFF is damaged: it has too few strips or tiles for its size"
    if page.is_misread and not (refusal := refusal or page.why_no_picture):
        channels = min(page.colours, 3) + bool(page.alpha)
        header = _misread_header("TIFF", size, channels, page.bits)
        return header._replace(numbers=page.numbers, page=page)
    try:
        header = _pillow_header(page.in_front(data))
    except BadImageError:
        if refusal or not page.is_within(data):
            raise BadImageError(refusal or "the TIFF is truncated") from None
        if page.rare_compression:  # OpenCV would give black.
            raise BadImageError(signatures.unsupported(str(page))) from None
        header = Header("TIFF", size, "L" if page.channels == 1 else "RGB", only_opencv=True)
    return header._replace(bits=max(8, page.bits), numbers=page.numbers, refusal=refusal, page=page)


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
    if data.startswith(b"WEBP", 8):
        return Header("WEBP", memory.canvas_of_webp(data), "RGB", only_opencv=True)
    return None


def _open(data: bytes) -> "Image":
    try:
        return pillow.opened(png.without_metadata(data) if data.startswith(png.SIGNATURE) else data)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise all kinds on damaged input.
        memory.check_room(memory.canvas_of_webp(data))
        if not isinstance(error, SyntaxError):
            raise BadImageError(
                f"the image is truncated or damaged in its header: {error}"
            ) from None
    raise BadImageError(why_rare_jpeg(data) or signatures.why_unreadable(data))


def why_rare_jpeg(data: bytes) -> str | None:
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
        if at < start:  # Its length is too small to count itself, so it is only stray bytes.
            continue
        segments.append((marker, start, at))
        if marker == _START_OF_SCAN:
            break
    return segments


def without_stray_bytes(jpeg: bytes, segments: Segments) -> bytes:
    """With only these segments before its first scan."""
    parts = [jpeg[start - 4 : end] for _, start, end in segments]
    return b"".join([JPEG_START, *parts, jpeg[segments[-1][2] :]]) if segments else jpeg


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
    segments = jpeg_segments(data)
    if (
        not segments
        or segments[-1][0] != _START_OF_SCAN
        or _FRAMES.isdisjoint(s[0] for s in segments)
    ):
        return None  # TurboJPEG would take it for a file of tables, and leave the size unset.
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    except (ValueError, KeyError):
        return None
    mode = {"Gray": "L", "CMYK": "CMYK", "YCCK": "CMYK"}.get(space, "RGB")
    size = int(width), int(height)
    return Header("JPEG", size, mode, jpeg_orientation(data, segments)) if min(size) > 0 else None


def jpeg_orientation(jpeg: bytes, segments: Segments | None = None) -> int:
    for marker, start, end in segments or jpeg_segments(jpeg):
        if marker == APP1 and jpeg.startswith(EXIF, start):
            return _exif_orientation(memoryview(jpeg)[start + len(EXIF) : end])
    return 1


def _exif_orientation(exif: bytes | memoryview) -> int:
    """As OpenCV reads it. Pillow's parser would add a tenth to a small photo's decoding."""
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
    return 1


def with_orientation(data: bytes, header: Header) -> Header:
    """With the orientation of a PNG, a TIFF or a WebP too, and the size as it is stored."""
    if header.page:
        return header._replace(size=header.page.size, orientation=header.page.orientation)
    if header.kind == "PNG":
        return header._replace(orientation=_exif_orientation(png.exif(data)))
    if header.kind == "WEBP" and not header.only_opencv and b"EXIF" in data:
        with _open(data) as image:
            return header._replace(orientation=_orientation(image))
    return header


def _orientation(image: "Image") -> int:
    """From EXIF alone. `getexif` adds what XMP says, and OpenCV does not."""
    from PIL.Image import Exif

    try:
        exif = Exif()
        exif.load(image.info.get("exif", b""))
        orientation = exif.get(ORIENTATION_TAG)
    except MemoryError:
        raise
    except Exception:  # Broken EXIF does not spoil the pixels, and decoding judges those.
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
