"""A record's image as the bytes of a file, with nothing lost."""

import cv2
import numpy as np

from convert.formats.base import Reader


def as_file(reader: Reader, index: int, compressed: bool) -> bytes:
    """An encoded record's own file. Raw pixels become a PNG, or the far quicker PPM or PGM."""
    image = reader.image(index)
    if image.pixels is None:
        return bytes(image.file or b"")
    height, width, channels = image.pixels.shape
    if image.pixels.dtype != np.uint8:
        raise ValueError("it holds floats, which no image file can")
    if channels not in (1, 3):
        raise ValueError(f"it has {channels} channels, and an image has 1 or 3")
    if not compressed:
        head = b"P%d\n%d %d\n255\n" % (5 if channels == 1 else 6, width, height)
        return head + image.rgb().data
    bgr = image._replace(pixels=image.pixels[:, :, ::-1]).rgb()
    encoded, file = cv2.imencode(".png", bgr)
    if not encoded:
        raise ValueError(f"its {width}x{height} pixels cannot be encoded as PNG")
    return file.tobytes()
