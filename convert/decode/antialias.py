"""A triangle filter as wide as the reduction, with the same bytes on every machine.

It goes down first and then across, with weights of 16 bits, and rounds to bytes after each.
"""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from convert.decode.geometry import Size
from convert.decode.kernel import library
from convert.picture import Pixels

_LARGEST_SHIFT = 21
_ROWS_AT_ONCE = 24


def resized(pixels: Pixels, size: Size) -> Pixels:
    if kernel := library.load():
        return kernel.antialiased(pixels, size)
    for count in size[::-1]:
        turned = cv2.transpose(_down(pixels, count))
        pixels = np.asarray(turned, np.uint8).reshape(-1, count, pixels.shape[2])
    return pixels


def _down(pixels: Pixels, count: int) -> Pixels:
    """Products of matrices, a band at a time. No sum is rounded, so their order does not matter."""
    places, weights, shift = _weights(len(pixels), count)
    kind: type[np.floating] = np.float32 if shift <= 16 else np.float64  # Sums have 8 more bits.
    step = max(1, _ROWS_AT_ONCE * count // max(count, len(pixels)))
    tops = places[np.arange(count) // step * step, :1]
    matrix = np.zeros((count, (places - tops).max() + 1), kind)
    np.put_along_axis(matrix, places - tops, weights / 2**shift, axis=1)
    result = np.empty((count, *pixels.shape[1:]), np.uint8)
    for at in range(0, count, step):
        band = pixels[tops[at, 0] :][: matrix.shape[1]].astype(kind, order="C")
        sums = matrix[at : at + step, : len(band)] @ band.reshape(len(band), -1)
        sums += 0.5
        result.reshape(count, -1)[at : at + step] = sums.clip(0, 255, out=sums)
    return result


def _weights(length: int, count: int) -> tuple[NDArray[np.int64], NDArray[np.float64], int]:
    """For each result its samples and their whole weights, and the bits of fraction in those."""
    radius = max(scale := length / count, 1)
    centres = (np.arange(count)[:, None] + 0.5) * scale - 0.5
    places = np.maximum(centres - radius, 0).astype(np.int64) + range(math.ceil(2 * radius) + 2)
    shares = np.maximum(1 - abs((places - centres) * (1 / radius)), 0) * (places < length)
    shares /= shares.cumsum(axis=1)[:, -1:]  # In the kernel's order, which `sum` does not keep.
    largest = float(shares.max())
    shift = sum(largest * (2 << bits) + 0.5 < 2**15 for bits in range(_LARGEST_SHIFT))
    return places, np.floor(shares * 2**shift + 0.5), shift
