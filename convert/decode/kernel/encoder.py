"""JPEG records from the kernel, with the very bytes that `cv2.imencode` gives."""

import struct
from functools import cache

import cv2
import numpy as np

from convert.decode.filetypes import jpeg
from convert.decode.kernel import library
from convert.picture import Pixels

_BASELINE_FRAME = 0xC0
_MCU = 16
_LONGEST_SIDE = 65500  # OpenCV refuses more.
_SPARE_BYTES = 8192


class Encoder:
    """Encodes colour images of any size. The headers and tables come from a file of OpenCV's."""

    def __init__(self, kernel: library.Kernel, tables: library.Memory, model: bytes) -> None:
        self._kernel, self._tables = kernel, tables
        segments = jpeg.segments_of(model)
        frame = next(start for marker, start, _ in segments if marker == _BASELINE_FRAME)
        self._around_size = model[: frame + 1], model[frame + 5 : segments[-1][2]]

    def encode(self, pixels: Pixels) -> bytes | None:
        """None unless the pixels lie in planes, or if the scan is unusually large."""
        height, width, _ = pixels.shape
        if pixels.strides[1] != 1 or max(height, width) > _LONGEST_SIDE:
            return None
        scan = np.empty((height + _MCU) * (width + _MCU) * 2 + _SPARE_BYTES, np.uint8)
        if not (size := self._kernel.encode(self._tables, pixels, scan)):
            return None
        headers = struct.pack(">HH", height, width).join(self._around_size)
        return b"".join([headers, scan.data[:size], jpeg.END])


@cache
def encoder_for(quality: int) -> Encoder | None:
    """None unless the installed OpenCV gives the same test file."""
    noise = library.noise()
    model, wanted = (
        cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
        for pixels in (noise[:1], noise)
    )
    if not (kernel := library.load()) or not (tables := kernel.encoding_tables(model)):
        return None
    encoder, planes = Encoder(kernel, tables, model), noise.transpose(2, 0, 1).copy()
    return encoder if encoder.encode(planes.transpose(1, 2, 0)) == wanted else None
