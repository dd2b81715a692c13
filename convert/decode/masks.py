"""Class masks. Their values are numbers, not colours, so nothing may blend or scale them."""

import contextlib
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from convert.decode import pixels
from convert.decode.filetypes import png
from convert.decode.header import Header, read_header
from convert.decode.plan import Plan
from convert.errors import BadImageError
from convert.fields import Image, Mask, Pair, is_mask_title

_LARGEST = 65_535


def image_type(title: str, content: bytes) -> Image:
    """Of a second image that no option names. A plain Image may be a mask or a pair."""
    try:
        header = read_header(content)
    except BadImageError:
        return Mask() if is_mask_title(title) else Pair()
    is_lossy, has_one = header.kind == "JPEG" or header.lossy, header.channels == 1
    if is_mask_title(title) and (has_one or not is_lossy):
        return Mask()
    if is_lossy or not (has_one or header.mode == "P"):
        return Pair()
    return Mask() if header.bits > 8 or header.mode == "1" else Image()


def decode(data: bytes, header: Header) -> NDArray[Any]:
    """Upright, in 8 or 16 bits. A mask in colours has B, G, R, and alpha if that is in use."""
    if header.from_samples and header.kind != "TIFF":
        raise BadImageError(
            f"a mask cannot be read from this kind of {header.kind}. Save it as PNG"
        )
    if header.bits > 8 and header.channels > 1:
        raise BadImageError(f"it has {header.channels} channels of {header.bits} bits")
    values = np.atleast_3d(_samples(data, header))
    if header.kind == "PNG" and header.mode == "L" and (depth := data[png.BITS_AT]) < 8:
        values = values // (255 // (2**depth - 1))  # Pillow has stretched them to 255.
    values = _whole_numbers(_without_spare_channels(values))
    return values if header.kind == "TIFF" else pixels.upright(values, header)


def _samples(data: bytes, header: Header) -> NDArray[Any]:
    """OpenCV is the quicker for a gray PNG. Pillow keeps a palette's indices, and names damage."""
    if header.kind == "PNG" and header.mode in ("L", "I;16") and not header.transparent:
        with contextlib.suppress(cv2.error):
            values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
            if values is not None:
                return values
    with pixels.loaded(data, header) as image:
        return np.asarray(image)


def as_rgb_or_plane(values: NDArray[Any]) -> NDArray[Any]:
    """A new array, of height and width alone unless the mask is in colours."""
    order = [2, 1, 0, 3][: values.shape[2]]
    return (
        values[..., 0].copy() if values.shape[2] == 1 else np.ascontiguousarray(values[..., order])
    )


def placed(data: bytes, plan: Plan) -> NDArray[Any]:
    """Each pixel gets the value that lies under its centre."""
    values = pixels.turned(decode(data, plan.header), plan.turn)
    source, target, canvas = plan.placement
    values = values[source.slices]
    if target[2:] != source[2:]:
        for length, count in (source.height, target.height), (source.width, target.width):
            # NumPy picks rows many times as fast as columns.
            values = np.atleast_3d(cv2.transpose(values.take(_nearest(length, count), axis=0)))
    if target[2:] == canvas:
        return values
    pad = plan.policy.pad_value or 0
    kind = np.promote_types(values.dtype, np.min_scalar_type(pad))
    padded = np.full((canvas[1], canvas[0], values.shape[2]), pad, kind)
    padded[target.slices] = values
    return padded


@lru_cache(maxsize=1024)
def _nearest(length: int, count: int) -> NDArray[np.intp]:
    return (2 * np.arange(count) + 1) * length // (2 * count)


def _without_spare_channels(values: NDArray[Any]) -> NDArray[Any]:
    """Many programs save gray as colour, and add an opaque alpha."""
    if values.shape[2] in (2, 4) and values[..., -1].min() == 255:
        values = values[..., :-1]
    if values.shape[2] == 3 and (values[..., :1] == values[..., 1:]).all():
        values = values[..., :1]
    return values if values.shape[2] == 1 else pixels.to_bgr(np.ascontiguousarray(values))


def _whole_numbers(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype == np.bool_:
        return values.astype(np.uint8).clip(max=1)
    if values.dtype in (np.uint8, np.uint16):
        return values
    if not 0 <= values.min() <= values.max() <= _LARGEST or (values % 1).any():
        raise BadImageError(
            f"it has values from {values.min():g} to {values.max():g}, and a mask holds whole "
            f"numbers from 0 to {_LARGEST:,}"
        )
    return values.astype(np.uint16)
