"""Decoding on the CPU, to the pixels that `cv2.imread` gives. Half an image is never accepted."""

from typing import cast

import cv2
import numpy as np
import simplejpeg

from convert.decode.header import Header, jpeg_segments, open_with_pillow
from convert.errors import BadImageError
from convert.picture import Pixels

_END = b"\xff\xd9"
_HARMLESS = ("extraneous bytes", "JFIF revision", "SOS parameters", "Adobe color", "ICC marker")
_CORRUPT = ("Corrupt JPEG data", "Inconsistent progression")
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


def decode(data: bytes, header: Header, gray: bool, reduction: int = 1) -> Pixels:
    """The upright image. A JPEG is `reduction` times smaller, which its decoder does cheaply."""
    pixels = _turbo(data, header, gray, reduction) if header.kind == "JPEG" else None
    if pixels is None:
        return with_channel_axis(_other(data, header, gray))
    if header.orientation >= 5:
        pixels = with_channel_axis(cv2.transpose(pixels))
    if header.orientation in _FLIPS:
        pixels = with_channel_axis(cv2.flip(pixels, _FLIPS[header.orientation]))
    return pixels


def with_channel_axis(image: "cv2.typing.MatLike") -> Pixels:
    return cast(Pixels, image if image.ndim == 3 else image[:, :, None])


def is_whole_jpeg(data: bytes) -> bool:
    """Whether an end marker follows the first scan. Those before it belong to thumbnails."""
    segments = jpeg_segments(data)
    return bool(segments) and data.rfind(_END, segments[-1][2]) >= 0


def _turbo(data: bytes, header: Header, gray: bool, reduction: int) -> Pixels | None:
    """None for the rare JPEG that TurboJPEG has no name for, such as an odd chroma layout."""
    if gray and header.mode == "CMYK":
        return None
    width, height = (-(-side // reduction) if reduction > 1 else 0 for side in header.size)

    def attempt(jpeg: bytes, strict: bool) -> Pixels:
        space = "GRAY" if gray else "BGR"
        return simplejpeg.decode_jpeg(
            jpeg, space, min_width=width, min_height=height, strict=strict
        )

    # The lenient mode would also accept half an image, so go by what the strict one objects to.
    try:
        return attempt(data, strict=True)
    except ValueError as error:
        complaint = str(error)
    try:
        if not is_whole_jpeg(data):
            # Some cameras leave only the end marker out. A progressive file that was cut
            # between two scans would look the same.
            if all(marker not in (0xC2, 0xCA) for marker, _, _ in jpeg_segments(data)):
                return attempt(data + _END, strict=True)
        elif any(harmless in complaint for harmless in _HARMLESS):
            return attempt(data, strict=False)
        elif "Premature end" not in complaint:
            if any(corrupt in complaint for corrupt in _CORRUPT):
                raise BadImageError(f"the JPEG is damaged: {complaint}")
            return None
    except ValueError:
        pass
    raise BadImageError("the JPEG is truncated")


def _other(data: bytes, header: Header, gray: bool) -> "cv2.typing.MatLike":
    """Pillow and OpenCV share the other formats.

    OpenCV's pixels are the ones to match, and Pillow's differ on 16-bit samples, on gray from a
    PNG with gamma, and on alpha. But OpenCV fills in a damaged TIFF or JPEG, reads fewer
    variants and gives no reasons, so Pillow checks those, stands in, and explains.
    """
    checked = _pillow(data, header) if header.kind in ("TIFF", "JPEG") else None
    try:
        flags = cv2.IMREAD_GRAYSCALE if gray else cv2.IMREAD_COLOR
        if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is not None:
            return pixels
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise MemoryError from error
    rgb = _pillow(data, header) if checked is None else checked
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY if gray else cv2.COLOR_RGB2BGR)


def _pillow(data: bytes, header: Header) -> Pixels:
    from PIL import Image, ImageOps

    with open_with_pillow(data) as image:
        try:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # Pillow would clip where OpenCV scales.
                high_bytes = (np.asarray(image) >> 8).astype(np.uint8)
                return np.asarray(Image.fromarray(high_bytes).convert("RGB"))
            return np.asarray(image.convert("RGB"))
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise all kinds on damaged input.
            raise BadImageError(f"the {header.kind} is truncated or damaged: {error}") from None
