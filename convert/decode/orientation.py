"""EXIF orientation outside JPEG. OpenCV applies it as it decodes, but does not say so."""

from convert.decode.geometry import upright_size
from convert.decode.header import Header, open_with_pillow

_TAG = 0x0112


def with_orientation(data: bytes, header: Header) -> Header:
    if header.kind not in ("TIFF", "WEBP") and not (header.kind == "PNG" and b"eXIf" in data):
        return header
    from PIL import Image

    with open_with_pillow(data) as image:
        try:
            exif = image.getexif()  # For a PNG, this also finds EXIF that follows the pixels.
            if header.kind != "TIFF":  # Pillow adds what XMP says, and OpenCV does not.
                exif = Image.Exif()
                exif.load(image.info.get("exif", b""))
            orientation = exif.get(_TAG)
        except MemoryError:
            raise
        except Exception:  # Broken EXIF does not spoil the pixels, and decoding judges those.
            return header
    if not isinstance(orientation, int) or not 1 <= orientation <= 8:
        return header
    # Pillow gives a TIFF's size as it is once upright.
    size = upright_size(header.size, orientation) if header.kind == "TIFF" else header.size
    return header._replace(size=size, orientation=orientation)
