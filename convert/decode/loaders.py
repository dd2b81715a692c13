"""What the programs that read a dataset need of an image file, beyond what our decoder needs.

We overlook a missing end marker, stray bytes and broken metadata, which can end a training run.
And `datasets` turns an image by any orientation that Pillow finds, while the others never do.
"""

import re

from convert.decode.filetypes import exif, jpeg, pillow, png
from convert.decode.header import Header

# The segments that say what the colours mean: how each begins, and its least size.
_COLOUR_SEGMENTS = {
    jpeg.APP0: (b"JFIF", 14),
    jpeg.APP2: (jpeg.PROFILE, 14),
    jpeg.APP14: (b"Adobe", 12),
}
_XMP_TURNS = re.compile(rb'tiff:Orientation(?:="|>)[2-8]')
_LONG_CHUNK = 8_000_000  # libpng refuses a longer one.
_TURNED = "the image names an orientation, which only some loaders apply"


def mended(data: bytes, header: Header, for_pillow: bool) -> bytes:
    """The file itself, or if a loader would trip on it, the same pixels without the cause."""
    if header.kind == "PNG" and for_pillow:
        metadata = png.only_metadata(data)
        trips = metadata and (len(metadata) >= _LONG_CHUNK or _pillows_objection(metadata))
        return png.without_metadata(data, keep_exif=False) if trips else data
    if header.kind != "JPEG" or header.bare:
        return data
    segments = jpeg.segments_of(data)
    if not jpeg.is_whole(data, segments):
        data += jpeg.END
    if jpeg.stray_bytes(data, segments):
        segments = jpeg.segments_of(data := jpeg.with_only(data, segments))
    metadata_segments = (each for each in segments if each[0] >= jpeg.APP0)
    if not for_pillow or all(_is_ordinary(data, *each) for each in metadata_segments):
        return data
    if not _pillows_objection(data):
        return data
    return jpeg.with_only(data, [each for each in segments if _is_needed(data, *each)])


def suits_pillow(data: bytes, header: Header) -> bool:
    """For a type whose metadata is not mended. Pillow and OpenCV share their WebP decoder."""
    return not _pillows_objection(data, decodes=header.kind != "WEBP")


def check(data: bytes, library: str, must_be_upright: bool) -> None:
    """Raises ValueError for a file that we decode, and this library fails on or gets wrong."""
    if data.startswith(jpeg.START):
        _check_jpeg(data, library)
    elif data.startswith(png.SIGNATURE):
        if damage := png.damage(data):
            raise ValueError(f"the PNG is damaged: {damage}")
        if library == "Turi Create" and png.exif(data)[:2] not in (b"", b"II", b"MM"):
            raise ValueError("the PNG's EXIF is damaged, and Turi Create stops at that")
    objection = library == "Pillow" and _pillows_objection(data, decodes=True)
    if objection and (must_be_upright or objection != _TURNED):
        raise ValueError(objection)


def _check_jpeg(data: bytes, library: str) -> None:
    segments = jpeg.segments_of(data)
    if jpeg.START in jpeg.stray_bytes(data, segments):
        raise ValueError("the JPEG has a second start marker")
    if library == "Turi Create":
        if all(marker != jpeg.HUFFMAN_TABLES for marker, _, _ in segments):
            raise ValueError("the JPEG has no Huffman tables, which Turi Create needs")
    elif data[2] != 0xFF:
        raise ValueError(f"the JPEG has stray bytes after its start, which {library} refuses")
    elif not jpeg.is_whole(data, segments):
        raise ValueError(f"the JPEG has no end marker, which {library} needs")


def _pillows_objection(data: bytes, decodes: bool = False) -> str | None:
    """What goes wrong as `datasets` opens it. Unless it `decodes`, only the metadata is read."""
    from PIL.Image import Image

    try:
        with pillow.opened(data) as image:
            if decodes:
                pillow.load(image)
            tags = Image.getexif(image)  # A PNG's own method would decode its pixels first.
            return _TURNED if tags.get(exif.ORIENTATION_TAG) in range(2, 9) else None
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises all kinds on damaged input.
        return f"Pillow cannot read the image: {error}"


def _is_ordinary(data: bytes, marker: int, start: int, end: int) -> bool:
    """True of nearly all segments. Asking Pillow about a JPEG takes as long as checking it."""
    if marker in _COLOUR_SEGMENTS:
        return _is_needed(data, marker, start, end)
    if marker == jpeg.APP1 and data.startswith(jpeg.EXIF, start):
        return exif.is_ordinary(data[start + len(jpeg.EXIF) : end])
    if marker == jpeg.APP13:  # Pillow fails on a Photoshop resource that ends at its number.
        return not data.startswith(b"8BIM", end - 6)
    return marker != jpeg.APP1 or not _XMP_TURNS.search(data, start, end)


def _is_needed(data: bytes, marker: int, start: int, end: int) -> bool:
    if marker not in _COLOUR_SEGMENTS:
        return not jpeg.APP0 <= marker <= jpeg.APP15
    name, least_size = _COLOUR_SEGMENTS[marker]
    return data.startswith(name, start) and end - start >= least_size
