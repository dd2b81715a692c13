"""A batch's share of the mean image."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from convert.picture import Pixels, Shape, copy_planes, shape_of


class PixelSums:
    """In integers, so that any batching gives the same mean."""

    def __init__(self) -> None:
        self._sums: NDArray[np.uint16] | None = None
        self.squares: list[int] = []

    def add(self, pixels: Pixels) -> None:
        shape = shape_of(pixels)
        if self._sums is None:
            self._sums, self.squares = np.zeros(shape, np.uint16), [0] * shape[0]
        if shape != self._sums.shape:
            return  # The parent sees the shapes too, and stops the run.
        planes = np.empty(shape, np.uint8)
        copy_planes(pixels, planes.reshape(-1).data)
        self._sums += planes
        for channel, plane in enumerate(planes):
            self.squares[channel] += round(cv2.norm(plane, cv2.NORM_L2SQR))

    def store(self, allocate: Callable[[int], memoryview]) -> Shape | None:
        if self._sums is None:
            return None
        allocate(self._sums.nbytes)[:] = self._sums.data.cast("B")
        channels, height, width = self._sums.shape
        return channels, height, width
