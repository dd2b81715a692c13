"""What a decoder hands to a format: one image as it is to be stored."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Pixels: TypeAlias = NDArray[np.uint8]
"""Height, width, channels: B, G, R, or gray alone."""

Content: TypeAlias = bytes | Pixels
"""An image as a source gives it: a file, or the pixels of a raw record."""
Shape: TypeAlias = tuple[int, int, int]
"""Channels, height, width."""


class Picture(NamedTuple):
    """Decoded pixels, or an image file."""

    shape: Shape
    pixels: Pixels | None
    """Left out of an encoded record, unless the mean needs them."""
    file: bytes | None = None
    """The content of an encoded record."""

    @property
    def size(self) -> int:
        """The bytes that it holds."""
        return len(self.file or b"") + (0 if self.pixels is None else self.pixels.size)


def shape_of(pixels: Pixels) -> Shape:
    height, width, channels = pixels.shape
    return channels, height, width


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.size


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def copy_planes(pixels: Pixels, into: memoryview) -> None:
    """Copy interleaved pixels as planes, one channel after another."""
    import cv2  # Imported late: some commands take less time than this import.

    height, width, channels = pixels.shape
    planes = np.ndarray((channels, height, width), np.uint8, into)
    if channels == 3 and pixels.strides[1:] == (3, 1):
        cv2.split(pixels, list(planes))  # Six times as fast as NumPy's strided copy.
    else:
        planes[...] = pixels.transpose(2, 0, 1)
