"""Images with transparent parts, which are shown on a background."""

import cv2
import numpy as np

from convert.decode import pixels
from convert.decode.header import Header
from convert.picture import Pixels

_OPAQUE = 255


def decode(data: bytes, header: Header, gray: bool, background: str) -> tuple[Pixels, bool]:
    """The upright image, and whether any of it was transparent."""
    bgra, _ = pixels.with_alpha(data, header)
    if shows_through(bgra):
        return pixels.from_bgr(blended(bgra, background), gray), True
    return pixels.decode(data, header, gray), False


def shows_through(bgra: Pixels) -> bool:
    return bool(bgra[:, :, 3].min() < _OPAQUE)


def blended(bgra: Pixels, background: str) -> Pixels:
    from PIL.ImageColor import getrgb  # Most runs never need Pillow.

    *planes, alpha = cv2.split(bgra)
    share = alpha.astype(np.uint16)
    mixed = [
        (plane * share + level * (_OPAQUE - share) + _OPAQUE // 2) // _OPAQUE
        for plane, level in zip(planes, getrgb(background)[2::-1], strict=True)
    ]
    return np.dstack(mixed).astype(np.uint8)
