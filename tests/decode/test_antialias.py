"""Antialiasing gives the same bytes with and without the kernel, and they are those of 0.1.0."""

import random

import jpegs
import numpy as np
import pytest
from samples import needs_kernel
from support import needs_module

from convert.decode import antialias
from convert.decode.kernel import library


def cases(seed):
    """Enlarged, unchanged and strongly reduced sides, in the layouts that sources give."""
    chance = random.Random(seed)
    for _ in range(150):
        sides = [chance.randint(1, chance.choice([5, 60, 400])) for _ in range(4)]
        pixels = jpegs.picture(chance, *sides[:2])
        planar = pixels.transpose(2, 0, 1).copy().transpose(1, 2, 0)
        views = [pixels, pixels, pixels[..., :1], pixels[::-1, :, ::-1], planar]
        size = [
            chance.choice([other, other, other, side, -(-side // 2), -(-side * 2 // 9)])
            for side, other in zip(sides[:2], sides[2:], strict=True)
        ]
        yield chance.choice(views), tuple(size)
    yield np.full((2, 40_000, 3), 255, np.uint8), (3, 1)  # The weights add up to more than one.


@pytest.mark.parametrize("seed", range(2))
def test_numpy_gives_the_kernels_bytes(seed, monkeypatch):
    kernel = needs_kernel()
    monkeypatch.setattr(library, "load", lambda: None)
    for pixels, size in cases(seed):
        ours = antialias.resized(pixels, size)
        assert np.array_equal(ours, kernel.antialiased(pixels, size)), (pixels.shape, size)


@pytest.mark.parametrize("seed", range(2, 4))
def test_the_bytes_are_those_of_the_first_releases_library(seed):
    needs_module("cykooz_resizer", "pip install cykooz.resizer")
    import cykooz_resizer as theirs

    options = theirs.ResizeOptions(theirs.ResizeAlg.convolution(theirs.FilterType.bilinear))
    for pixels, size in cases(seed):
        height, width, channels = pixels.shape
        kind = theirs.PixelType.U8x3 if channels == 3 else theirs.PixelType.U8
        source = theirs.ImageData(width, height, kind, pixels.tobytes())
        theirs.Resizer().resize(source, result := theirs.ImageData(*size, kind), options)
        ours = antialias.resized(pixels, size).tobytes()
        assert (ours == bytes(result.get_buffer())) is True, (pixels.shape, size)
