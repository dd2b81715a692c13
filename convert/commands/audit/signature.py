"""What makes two images copies: a fingerprint proposes a pair, and their thumbnails confirm it."""

from typing import Any, NamedTuple

import cv2
import numpy as np
import xxhash
from numpy.typing import NDArray

from convert.decode.header import read_header
from convert.decode.pixels import blended, decode, from_bgr, with_alpha, with_channel_axis
from convert.formats.record import Image
from convert.picture import Pixels
from convert.report.contact_sheet import eight_bit

WORDS = 4
"""A fingerprint has this many, of 64 bits each."""
_FINGERPRINT_SIDE, _FREQUENCIES = 32, 12
_THUMBNAIL_SIDE, _LEAST_SIDE = 96, 16
_BLANK_RANGE = 12
LEAST_CORRELATION = 0.9
_MOST_DIFFERENCE, _MOST_GAIN = 48, 1.5
_LOSSY_KINDS = ("JPEG", "HEIC", "GIF")  # A GIF has lost all but 256 colours.

# Random directions among the low frequencies, of which each gives one bit. The share of bits in
# which two images differ is then the angle between them. Photographs are much alike in their
# lowest frequencies, so higher frequencies get more weight.
_DIRECTIONS = np.random.RandomState(0).standard_normal((_FREQUENCIES**2, 64 * WORDS))
_WEIGHTS = np.hypot(*np.indices((_FREQUENCIES, _FREQUENCIES))).reshape(-1, 1)
_PROJECTION = (_DIRECTIONS * _WEIGHTS).astype(np.float32)


class Thumbnail(NamedTuple):
    """An image squashed to a small square."""

    pixels: Pixels
    side: int
    """The largest size at which to compare it. Near the image's own resolution, copies differ."""
    alpha: Pixels | None = None
    """None if the image is opaque."""


class Quality(NamedTuple):
    """What makes one copy better than another. More is better."""

    pixels: int = 0
    is_lossless: bool = True
    file_bytes: int = 0


def digest(image: Image) -> int:
    """The same for exact copies: those whose stored bytes are the same."""
    if (pixels := image.pixels) is None:
        return xxhash.xxh3_64_intdigest(image.file or b"")
    # In memory order, which avoids a slow copy of planar pixels.
    stored = pixels.transpose(np.argsort(pixels.strides)[::-1])
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(stored).data, len(pixels))


def fingerprint(image: Image) -> bytes | None:
    """Bits that change little with compression, size or brightness. None for a blank image."""
    small = _squashed(_pixels(image, 2 * _FINGERPRINT_SIDE, gray=True), _FINGERPRINT_SIDE)
    if np.ptp(small) <= _BLANK_RANGE and _is_blank(image):
        return None
    low = cv2.dct(small[:, :, 0].astype(np.float32))[:_FREQUENCIES, :_FREQUENCIES]
    return np.packbits(low.ravel() @ _PROJECTION > 0).tobytes()


def thumbnail(image: Image) -> Thumbnail:
    pixels, alpha = _with_alpha(image, 4 * _THUMBNAIL_SIDE, gray=False)
    side = np.clip(min(pixels.shape[:2]) // 2, _LEAST_SIDE, _THUMBNAIL_SIDE)
    alpha = None if alpha is None else _squashed(alpha, _THUMBNAIL_SIDE)
    return Thumbnail(_squashed(pixels, _THUMBNAIL_SIDE), int(side), alpha)


def quality(image: Image) -> Quality:
    if image.pixels is not None:
        return Quality(image.pixels.shape[0] * image.pixels.shape[1])
    header = read_header(data := bytes(image.file or b""))
    is_lossy = header.lossy or header.kind in _LOSSY_KINDS
    return Quality(header.size[0] * header.size[1], not is_lossy, len(data))


def upright(image: Image) -> NDArray[Any]:
    """R, G and B as they are compared: turned by EXIF, and on a background."""
    return _pixels(image, None, gray=False)[:, :, ::-1]


def as_shown(image: Image) -> NDArray[Any]:
    """The record's R, G and B, with a background behind any transparency."""
    if image.file is not None and read_header(bytes(image.file)).transparent:
        return upright(image)
    return image.rgb()


def are_copies(one: Thumbnail, other: Thumbnail) -> bool:
    """Whether their detail agrees, and no spot differs by much once their brightness is equal."""
    side = min(one.side, other.side)
    if one.alpha is not None and other.alpha is not None:
        # A background hides whatever is drawn in its own colour.
        change = _squashed(one.alpha, side).astype(np.float32) - _squashed(other.alpha, side)
        if _worst_spot(change) > _MOST_DIFFERENCE:
            return False
    first, second = (_squashed(thumb.pixels, side) for thumb in (one, other))
    first_gray, second_gray = from_bgr(first, gray=True), from_bgr(second, gray=True)
    if correlation(first_gray, second_gray) < LEAST_CORRELATION:
        return False
    gain = first_gray.std() / second_gray.std()
    offset = first_gray.mean() - gain * second_gray.mean()
    if _is_gray(first) or _is_gray(second):
        first, second = first_gray, second_gray
    difference = _worst_spot(first - (gain * second + offset))
    return bool(1 / _MOST_GAIN < gain < _MOST_GAIN and difference <= _MOST_DIFFERENCE)


def correlation(first: Pixels, second: Pixels) -> float:
    """Of the edges in two gray images. Their shading alone is alike in too many photographs."""
    a, b = (
        np.concatenate([np.diff(gray.astype(np.float32), axis=axis).ravel() for axis in (0, 1)])
        for gray in (first, second)
    )
    return float(a @ b / (np.sqrt((a @ a) * (b @ b)) or 1))


def _worst_spot(difference: NDArray[Any]) -> float:
    return float(np.abs(cv2.blur(difference, (2, 2))).max())


def _pixels(image: Image, least_side: int | None, gray: bool) -> Pixels:
    """Upright, as B, G, R. A JPEG is decoded smaller, as long as it keeps `least_side`."""
    return _with_alpha(image, least_side, gray)[0]


def _with_alpha(image: Image, least_side: int | None, gray: bool) -> tuple[Pixels, Pixels | None]:
    """The same pixels, and the alpha of an image that is not opaque."""
    if image.pixels is not None:
        pixels = eight_bit(image.rgb())
        if pixels.shape[2] < 3:
            return pixels[:, :, :1], None
        conversion = cv2.COLOR_RGB2GRAY if gray else cv2.COLOR_RGB2BGR
        return with_channel_axis(cv2.cvtColor(pixels[:, :, :3], conversion)), None
    header = read_header(data := bytes(image.file or b""))
    if header.transparent:
        bgra, _ = with_alpha(data, header)
        alpha = bgra[:, :, 3:]
        return from_bgr(_on_background(bgra), gray), alpha if alpha.min() < 255 else None
    reduction = next((r for r in (8, 4, 2) if least_side and min(header.size) >= r * least_side), 1)
    return decode(data, header, gray, reduction), None


def _on_background(bgra: Pixels) -> Pixels:
    """A drawing may lie in its alpha alone. It is seen on white, or on black if it is white."""
    pixels = blended(bgra, "white")
    is_white = from_bgr(pixels, gray=True).min() >= 255 - _BLANK_RANGE
    return blended(bgra, "black") if is_white else pixels


def _squashed(pixels: Pixels, side: int) -> Pixels:
    return with_channel_axis(cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA))


def _is_gray(pixels: Pixels) -> bool:
    return bool((pixels == pixels[:, :, :1]).all())


def _is_blank(image: Image) -> bool:
    """At full size, since fine print and small marks vanish in a thumbnail."""
    channels = cv2.split(_pixels(image, None, gray=False))
    return all(np.ptp(channel) <= _BLANK_RANGE for channel in channels)
