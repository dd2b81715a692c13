"""Images with transparent parts, which are shown on --background, or else lose their alpha."""

from functools import cache

import cv2
import numpy as np

from convert.decode import pixels
from convert.decode.header import Header
from convert.picture import Pixels, background_colour

_OPAQUE = 255
_colour = cache(background_colour)


def decode(data: bytes, header: Header, gray: bool, background: str | None) -> tuple[Pixels, bool]:
    """The upright image, and whether any of it was transparent."""
    bgra, as_decoded = pixels.with_alpha(data, header)
    shows_through = bool(bgra[:, :, 3].min() < _OPAQUE)
    if shows_through and background:
        blended = _blended(bgra, _colour(background)[::-1])
        return pixels.from_bgr(blended, gray), True
    if as_decoded and not gray:
        return pixels.from_bgr(bgra, gray), shows_through
    return pixels.decode(data, header, gray), shows_through


def _blended(bgra: Pixels, bgr: tuple[int, ...]) -> Pixels:
    *planes, alpha = cv2.split(bgra)
    share = alpha.astype(np.uint16)
    mixed = [
        (plane * share + level * (_OPAQUE - share) + _OPAQUE // 2) // _OPAQUE
        for plane, level in zip(planes, bgr, strict=True)
    ]
    return np.dstack(mixed).astype(np.uint8)
