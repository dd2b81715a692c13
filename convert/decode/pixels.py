"""Decoding on the CPU, to the pixels that `cv2.imread` gives, wherever those are right.

Half an image is never accepted.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from convert.decode import geometry, memory
from convert.decode.filetypes import (
    extra_codecs,
    heif,
    jpeg,
    jpeg_2000,
    netpbm,
    pillow,
    png,
    signatures,
    tiff_samples,
)
from convert.decode.header import Header
from convert.errors import BadImageError
from convert.picture import Pixels

if TYPE_CHECKING:
    from PIL.Image import Image

_FILLER = b"\xaa\x55" * 64
_UNWRITTEN = bytes(64)  # How a download ends that stopped inside space set aside for it.
_HARMLESS = ("extraneous bytes", "JFIF revision", "SOS parameters", "Adobe color", "ICC marker")
_CORRUPT = ("Corrupt JPEG data", "Inconsistent progression")
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # From EXIF's orientation to cv2.flip's code.
_TO_BGRA = {1: [0, 0, 0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}


def decode(data: bytes, header: Header, gray: bool, reduction: int = 1) -> Pixels:
    """The upright image. A JPEG is `reduction` times smaller, which its decoder does cheaply."""
    if header.from_samples:
        return from_bgr(_from_samples(data, header), gray)
    pixels = _turbo(data, header, gray, reduction) if header.kind == "JPEG" else None
    if pixels is None:
        return with_channel_axis(_opencv_or_pillow(data, header, gray))
    return upright(pixels, header)


def is_read_by_opencv(data: bytes, header: Header) -> bool:
    """Whether a file may be kept: it is sound, and needs no stand-in. Damage may also raise."""
    if header.kind == "JPEG":
        decode(data, header, gray=True, reduction=8)  # The cheapest that finds all damage.
        return True
    if header.kind == "PNG" and png.is_plainly_sound(data):
        return True
    if header.kind == "PNG" and png.damage(data):
        return False
    if header.kind == "TIFF" or (header.kind == "PNG" and not png.ends_with_its_pixels(data)):
        try:
            with loaded(data, header):
                pass
        except BadImageError:
            return False
    return _opencv(png.without_metadata(data), header, cv2.IMREAD_GRAYSCALE) is not None


def with_alpha(data: bytes, header: Header) -> tuple[Pixels, bool]:
    """B, G, R and alpha of the upright image, and whether the colours are those of `decode`."""
    if header.from_samples:
        return _from_samples(data, header), True
    if header.kind in ("PNG", "WEBP") and header.orientation == 1:
        found = _opencv(data, header, cv2.IMREAD_UNCHANGED)
        if found is not None and found.shape[2:] == (4,):
            return _high_bytes(found), header.bits == 8
    with loaded(data, header) as image:
        if image.mode.startswith("I;16"):
            levels = np.asarray(image)
            alpha = (levels != image.info["transparency"]).astype(np.uint8) * 255
            bgra = np.dstack([*[_high_bytes(levels)] * 3, alpha])
        else:
            bgra = cv2.cvtColor(np.asarray(image.convert("RGBA")), cv2.COLOR_RGBA2BGRA)
    # Pillow turns a TIFF as it loads it.
    return bgra if header.kind == "TIFF" else upright(bgra, header), False


def unchanged(data: bytes, header: Header) -> NDArray[Any]:
    """The values that the file holds, in OpenCV's order of channels and not turned upright."""
    data = png.without_metadata(data)
    if (found := _opencv(data, header, cv2.IMREAD_UNCHANGED)) is None:
        decode(data, header, gray=False)  # Which has the better reason.
        raise BadImageError(f"the {header.kind} is truncated or damaged")
    return np.atleast_3d(found)


def inks(data: bytes, header: Header) -> Pixels | None:
    """C, M, Y and K of an upright image that `decode` has taken. None if Pillow does not."""
    if header.page and header.from_samples:
        return upright(tiff_samples.levels(data, header.page), header)
    if header.kind == "JPEG":
        data = jpeg.with_only(data, jpeg.segments_of(data)) + jpeg.END
    try:
        with loaded(data, header) as image:
            found = np.asarray(image) if image.mode == "CMYK" else None
    except BadImageError:
        return None
    return found if found is None or header.kind == "TIFF" else upright(found, header)


def to_bgr(samples: Pixels) -> Pixels:
    """From gray or R, G, B. Alpha stays last."""
    planes = cv2.split(samples)
    return with_channel_axis(cv2.merge([planes[at] for at in _TO_BGRA[len(planes)]]))


def from_bgr(pixels: Pixels, gray: bool) -> Pixels:
    """Without alpha, if they have any."""
    if pixels.shape[2] == (1 if gray else 3):
        return pixels
    return with_channel_axis(
        cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY if gray else cv2.COLOR_BGRA2BGR)
    )


def blended(bgra: Pixels, background: str) -> Pixels:
    from PIL.ImageColor import getrgb  # Most runs never need Pillow.

    *planes, alpha = cv2.split(bgra)
    share = alpha.astype(np.uint16)
    mixed = [
        (plane * share + level * (255 - share) + 127) // 255
        for plane, level in zip(planes, getrgb(background)[2::-1], strict=True)
    ]
    return np.dstack(mixed).astype(np.uint8)


def upright(pixels: Pixels, header: Header) -> Pixels:
    return turned(pixels, header.orientation)


def turned(pixels: Pixels, orientation: int) -> Pixels:
    if orientation >= 5:
        pixels = with_channel_axis(cv2.transpose(pixels))
    if orientation in _FLIPS:
        pixels = with_channel_axis(cv2.flip(pixels, _FLIPS[orientation]))
    return pixels


def with_channel_axis(image: "cv2.typing.MatLike") -> Pixels:
    return cast(Pixels, image if image.ndim == 3 else image[:, :, None])


def _turbo(data: bytes, header: Header, gray: bool, reduction: int) -> Pixels | None:
    """None for the rare JPEG that TurboJPEG has no name for, such as an odd chroma layout."""
    if gray and header.mode == "CMYK":
        return None
    width, height = geometry.reduced(header.size, reduction) if reduction > 1 else (0, 0)

    def attempt(file: bytes) -> Pixels | str:
        """The pixels, or the decoder's complaint."""
        space = "GRAY" if gray else "BGR"
        try:
            return simplejpeg.decode_jpeg(
                file, space, min_width=width, min_height=height, strict=True
            )
        except ValueError as error:
            if "memory" in str(error).lower():
                raise MemoryError from error
            return str(error)

    # The lenient mode would also accept half an image, so go by what the strict one objects to.
    if not isinstance(result := attempt(data), str):
        return result
    repaired = jpeg.with_only(data, segments := jpeg.segments_of(data))
    if not (whole := jpeg.is_whole(data, segments)):
        # Some cameras leave only the end marker out. A file that was cut between two scans, or
        # anywhere in arithmetic coding, would look the same.
        if not jpeg.is_single_scan(data, segments) or data.endswith(_UNWRITTEN):
            raise BadImageError("the JPEG is truncated")
        repaired += jpeg.END
    if repaired != data and not isinstance(result := attempt(repaired), str):
        return result
    if any(harmless in result for harmless in _HARMLESS):
        if (pixels := _despite_warnings(repaired, header, gray, reduction)) is not None:
            return pixels
    elif whole and "Premature end" not in result:
        if any(corrupt in result for corrupt in _CORRUPT):
            raise BadImageError(f"the JPEG is damaged: {result}")
        return None
    raise BadImageError("the JPEG is truncated")


def _despite_warnings(data: bytes, header: Header, gray: bool, reduction: int) -> Pixels | None:
    """A harmless warning may hide truncation. If appended data changes the pixels, it did."""
    flags = cv2.IMREAD_IGNORE_ORIENTATION | (cv2.IMREAD_GRAYSCALE if gray else cv2.IMREAD_COLOR)
    scans = data[: data.find(jpeg.END, jpeg.segments_of(data)[-1][2])].rstrip(b"\xff")
    pixels, padded = (_opencv(file, header, flags) for file in (data, scans + _FILLER + jpeg.END))
    if pixels is None or padded is None or not np.array_equal(pixels, padded):
        return None
    if reduction > 1:
        pixels = _opencv(
            data, header, flags | getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{reduction}")
        )
    return None if pixels is None else with_channel_axis(pixels)


def _opencv(data: bytes, header: Header, flags: int) -> "cv2.typing.MatLike | None":
    data = header.page.in_front(data) if header.page else data
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error as error:
        if memory.ran_out(error):
            raise MemoryError from error
        pixels = None
    if pixels is None:
        memory.check_room(header.size)
    return pixels


def _opencv_or_pillow(data: bytes, header: Header, gray: bool) -> "cv2.typing.MatLike":
    """Pillow and OpenCV share the other formats.

    OpenCV's pixels are the ones to match, and Pillow's differ on 16-bit samples, on gray from a
    PNG with gamma, and on alpha. But OpenCV fills in a damaged TIFF or JPEG, reads fewer
    variants and gives no reasons, so Pillow checks those, stands in, and explains.
    """
    flags = cv2.IMREAD_GRAYSCALE if gray else cv2.IMREAD_COLOR
    if header.only_opencv:
        if (pixels := _opencv(data, header, flags)) is None:
            raise BadImageError(
                _why_rare(data, header) or f"the {header.kind} is truncated or damaged"
            )
        return pixels
    # OpenCV leaves a gray AVIF in video range.
    only_pillow = header.kind == "AVIF" and heif.colours(data).is_gray
    checked = _pillow(data, header) if only_pillow or header.kind in ("TIFF", "JPEG") else None
    if header.kind == "TIFF":  # Both libraries turn it.
        header = header._replace(orientation=1)
    else:  # OpenCV does not see AVIF's own kind of rotation, nor before 4.12 that of a WebP.
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    pixels = None if only_pillow else _opencv(data, header, flags)
    if pixels is None and header.kind == "PNG":  # OpenCV has a limit on a chunk's size.
        pixels = _opencv(png.without_metadata(data), header, flags)
    if pixels is None:
        if data.startswith((b"P2", b"P3")) and data[-1:].isdigit():
            raise BadImageError("the PPM is truncated")  # Pillow would take half of a number.
        rgb = _pillow(data, header) if checked is None else checked
        pixels = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY if gray else cv2.COLOR_RGB2BGR)
    return upright(with_channel_axis(pixels), header)


def _why_rare(data: bytes, header: Header) -> str | None:
    """The reason, if a file that did not decode is of a variant that no decoder here takes."""
    if header.kind == "PNG" and data.startswith(b"CgBI", 12):
        return signatures.unsupported("Apple's variant of PNG (CgBI)")
    if (page := header.page) and page.is_rare and page.is_within(data):
        return signatures.unsupported(str(page))
    return jpeg.why_unsupported(data)


def _from_samples(data: bytes, header: Header) -> Pixels:
    """B, G, R, and alpha if it has any."""
    if header.page:
        samples = upright(tiff_samples.samples(data, header.page), header)
    elif layout := netpbm.layout(data):
        samples = netpbm.samples(data, layout)
    else:
        samples = extra_codecs.samples(data, header.kind, header.size)
    return to_bgr(samples)


def _high_bytes(samples: "cv2.typing.MatLike") -> Pixels:
    return cast(Pixels, samples if samples.itemsize == 1 else (samples // 256).astype(np.uint8))


def _pillow(data: bytes, header: Header) -> Pixels:
    with loaded(data, header) as image:
        if image.mode.startswith("I;16"):  # Pillow would clip where OpenCV scales.
            return np.dstack([_high_bytes(np.asarray(image))] * 3)
        rgb = np.asarray(image.convert("RGB"))
        bits = jpeg_2000.sample_type(data)[0] if header.kind == "JPEG2000" else 8
        if bits < 8 and image.mode != "P":
            white = 256 - (256 >> bits)  # Pillow only shifts them.
            return with_channel_axis(cv2.convertScaleAbs(rgb, alpha=255 / white))
        return rgb


@contextmanager
def loaded(data: bytes, header: Header) -> Iterator["Image"]:
    data = header.page.in_front(data) if header.page else data
    try:
        with pillow.loaded(data, header.kind, header.size) as image:
            yield image
    except BadImageError as error:
        raise BadImageError(_why_rare(data, header) or str(error)) from None
