"""Pixels as planes, one channel after another."""

import cv2
import numpy as np

from convert.picture import Pixels


def copy_planes(pixels: Pixels, into: memoryview) -> None:
    height, width, channels = pixels.shape
    planes = np.ndarray((channels, height, width), np.uint8, into)
    if channels == 3 and pixels.strides[1:] == (3, 1):
        cv2.split(pixels, list(planes))  # Six times as fast as NumPy's strided copy.
    else:
        planes[...] = pixels.transpose(2, 0, 1)
