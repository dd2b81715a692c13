"""What makes two images copies: a fingerprint proposes a pair, and their thumbnails confirm it."""

from typing import Any, NamedTuple

import cv2
import numpy as np
import xxhash
from numpy.typing import NDArray

from convert.decode.header import Header, read_header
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
    pixels = _pixels(image, 4 * _THUMBNAIL_SIDE, gray=False)
    side = np.clip(min(pixels.shape[:2]) // 2, _LEAST_SIDE, _THUMBNAIL_SIDE)
    return Thumbnail(_squashed(pixels, _THUMBNAIL_SIDE), int(side))


def as_shown(image: Image) -> NDArray[Any]:
    """The record's R, G and B, with a background behind any transparency."""
    if image.file is not None and read_header(bytes(image.file)).transparent:
        return _pixels(image, None, gray=False)[:, :, ::-1]
    return image.rgb()


def are_copies(one: Thumbnail, other: Thumbnail) -> bool:
    """Whether their detail agrees, and no spot differs by much once their brightness is equal."""
    side = min(one.side, other.side)
    first, second = (_squashed(thumb.pixels, side) for thumb in (one, other))
    first_gray, second_gray = from_bgr(first, gray=True), from_bgr(second, gray=True)
    if correlation(first_gray, second_gray) < LEAST_CORRELATION:
        return False
    gain = first_gray.std() / second_gray.std()
    offset = first_gray.mean() - gain * second_gray.mean()
    if _is_gray(first) or _is_gray(second):
        first, second = first_gray, second_gray
    difference = cv2.blur(first - (gain * second + offset), (2, 2))
    return bool(1 / _MOST_GAIN < gain < _MOST_GAIN and np.abs(difference).max() <= _MOST_DIFFERENCE)


def correlation(first: Pixels, second: Pixels) -> float:
    """Of the edges in two gray images. Their shading alone is alike in too many photographs."""
    a, b = (
        np.concatenate([np.diff(gray.astype(np.float32), axis=axis).ravel() for axis in (0, 1)])
        for gray in (first, second)
    )
    return float(a @ b / (np.sqrt((a @ a) * (b @ b)) or 1))


def _pixels(image: Image, least_side: int | None, gray: bool) -> Pixels:
    """Upright, as B, G, R. A JPEG is decoded smaller, as long as it keeps `least_side`."""
    if image.pixels is not None:
        pixels = eight_bit(image.rgb())
        if pixels.shape[2] < 3:
            return pixels[:, :, :1]
        conversion = cv2.COLOR_RGB2GRAY if gray else cv2.COLOR_RGB2BGR
        return with_channel_axis(cv2.cvtColor(pixels[:, :, :3], conversion))
    header = read_header(data := bytes(image.file or b""))
    if header.transparent:
        return _on_background(data, header, gray)
    reduction = next((r for r in (8, 4, 2) if least_side and min(header.size) >= r * least_side), 1)
    return decode(data, header, gray, reduction)


def _on_background(data: bytes, header: Header, gray: bool) -> Pixels:
    """A drawing may lie in its alpha alone. It is seen on white, or on black if it is white."""
    bgra, _ = with_alpha(data, header)
    pixels = from_bgr(blended(bgra, "white"), gray)
    if pixels.min() >= 255 - _BLANK_RANGE:
        pixels = from_bgr(blended(bgra, "black"), gray)
    return pixels


def _squashed(pixels: Pixels, side: int) -> Pixels:
    return with_channel_axis(cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA))


def _is_gray(pixels: Pixels) -> bool:
    return bool((pixels == pixels[:, :, :1]).all())


def _is_blank(image: Image) -> bool:
    """At full size, since fine print and small marks vanish in a thumbnail."""
    channels = cv2.split(_pixels(image, None, gray=False))
    return all(np.ptp(channel) <= _BLANK_RANGE for channel in channels)
