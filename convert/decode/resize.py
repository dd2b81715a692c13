"""Carrying a placement out on the CPU."""

import cv2
import numpy as np

from convert.decode.geometry import Placement, Size
from convert.decode.pixels import with_channel_axis
from convert.picture import Pixels


def resize(pixels: Pixels, placement: Placement, antialias: bool) -> Pixels:
    source, target, canvas = placement
    pixels = pixels[source.top :, source.left :][: source.height, : source.width]
    size = target.width, target.height
    if size != (source.width, source.height):
        if antialias:
            pixels = _antialiased(pixels, size)
        else:
            pixels = with_channel_axis(cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR))
    if size == canvas:
        return pixels
    padded = np.zeros((canvas[1], canvas[0], pixels.shape[2]), np.uint8)
    padded[target.top :, target.left :][: target.height, : target.width] = pixels
    return padded


def _antialiased(pixels: Pixels, size: Size) -> Pixels:
    """A triangle filter as wide as the reduction: Pillow's bilinear, which is slower."""
    height, width, channels = pixels.shape
    try:
        import cykooz_resizer as fast
    except ImportError:
        from PIL import Image

        image = Image.fromarray(pixels if channels == 3 else pixels[:, :, 0])
        return with_channel_axis(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))
    kind = fast.PixelType.U8x3 if channels == 3 else fast.PixelType.U8
    result = fast.ImageData(*size, kind)
    options = fast.ResizeOptions(fast.ResizeAlg.convolution(fast.FilterType.bilinear))
    fast.Resizer().resize(fast.ImageData(width, height, kind, pixels.tobytes()), result, options)
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(size[1], size[0], channels)
