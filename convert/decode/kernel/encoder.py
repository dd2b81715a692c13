"""JPEG records from the kernel, with the very bytes that `cv2.imencode` gives."""

from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from convert.decode.filetypes import jpeg
from convert.decode.geometry import Size
from convert.decode.kernel.library import Kernel, load
from convert.picture import Pixels

_MCU = 16
_LARGEST_SIDE = 4096
_SPARE_BYTES = 4096
_SMALL_VALUE = 64
_TABLES = np.dtype(
    [
        ("steps", np.uint8, 64),
        ("dc_codes", np.uint32, 256),
        ("ac_codes", np.uint32, 256),
        ("small_values", np.uint32, (16, 2 * _SMALL_VALUE)),
    ]
)
"""CodingTables in kernel.h."""


class Encoder:
    """Encodes colour images of one size. The headers and tables come from a file of OpenCV's."""

    def __init__(self, kernel: Kernel, size: Size, model: bytes) -> None:
        self._kernel, self._tables = kernel, np.zeros(2, _TABLES)
        segments = jpeg.segments_of(model)
        self._headers = model[: segments[-1][2]]
        self._most_bytes = size[0] * size[1] * 2 + _SPARE_BYTES
        for marker, start, end in segments:
            if marker == jpeg.QUANTIZATION_TABLES:
                self._tables["steps"][model[start] % 2] = list(model[start + 1 : end])[:64]
            elif marker == jpeg.HUFFMAN_TABLES:
                is_ac, which = divmod(model[start], 16)
                self._tables["ac_codes" if is_ac else "dc_codes"][which] = _codes(
                    model[start + 1 : end]
                )
        self._tables["small_values"] = [_small_values(own) for own in self._tables["ac_codes"]]

    def encode(self, pixels: Pixels) -> bytes | None:
        """None if the scan is unusually large. Pixels that lie in planes are not copied."""
        planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
        scan = np.empty(self._most_bytes, np.uint8)  # For each call, as threads share an encoder.
        size = self._kernel.encode(planes, self._tables, scan)
        return b"".join([self._headers, scan.data[:size], jpeg.END]) if size else None


@cache
def encoder_for(size: Size, quality: int) -> Encoder | None:
    """None unless the size is whole MCUs, and the installed OpenCV gives the same test file."""
    if not (kernel := load()) or any(side % _MCU or side > _LARGEST_SIDE for side in size):
        return None
    patch = (np.arange(37 * 45 * 3) ** 2 % 251).astype(np.uint8).reshape(37, 45, 3)
    pixels = np.ascontiguousarray(cv2.resize(patch, size), np.uint8)
    model = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
    encoder = Encoder(kernel, size, model)
    return encoder if encoder.encode(pixels) == model else None


def _codes(table: bytes) -> list[int]:
    """Each symbol's code, above the 8 bits of its length, from a Huffman segment."""
    words, symbols, code = [0] * 256, iter(table[16:]), 0
    for length, count in enumerate(table[:16], 1):
        for own in range(code, code + count):
            words[next(symbols)] = own << 8 | length
        code = 2 * (code + count)
    return words


def _small_values(codes: NDArray[np.uint32]) -> NDArray[np.int64]:
    """The code and then the value's own bits, for each run of zeros and each small value."""
    values = np.arange(-_SMALL_VALUE, _SMALL_VALUE)
    sizes = np.frexp(values)[1].astype(np.int64)
    words = codes.reshape(16, 16)[:, sizes].astype(np.int64)
    bits = (values - (values < 0)) % (1 << sizes)
    return np.asarray((words >> 8 << sizes | bits) << 8 | (words % 256 + sizes))
