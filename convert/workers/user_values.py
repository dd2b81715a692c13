"""A sample's values as the user's function has them, which is how `open_dataset` gives them."""

import contextlib
import math
import os
import reprlib
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from convert import cell_types, text
from convert.cell_types import NoTypeError
from convert.fields import Boxes, Class, Field, Label, Mask, Pair, Rect, Scalar, Tags, Vector
from convert.formats.record import Labels, target
from convert.picture import Pixels

_NUMBERS = {bool, int, float, type(None)}


class UnfitError(Exception):
    """The function returned what no record can hold. The message says what, and the way on."""


def described(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array of {value.dtype} with the shape {tuple(value.shape)}"
    return reprlib.repr(value)


def as_rgb(pixels: Pixels, must_copy: bool) -> Pixels:
    """In C order. The kernel's pixels lie so already."""
    if (rgb := pixels[..., ::-1]).flags.c_contiguous and rgb.flags.writeable:
        return rgb.copy() if must_copy else rgb
    if pixels.shape[2] == 1:
        return pixels.copy()
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))  # NumPy is many times slower.


def pixels(key: str, value: Any, gray: bool, in_planes: bool) -> Pixels:
    """The way back, with the channels that the job has."""
    rgb = _array(value.convert("RGB") if getattr(value, "mode", "") in ("P", "1") else value)
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] not in (1, 3) or not rgb.size:
        raise UnfitError(
            f"{described(rgb)} as {key!r}. An image is uint8, and has a height, a width and 1 or 3 "
            "channels."
        )
    if gray:
        return np.array(
            cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None] if rgb.shape[2] > 1 else rgb
        )
    rgb = np.ascontiguousarray(rgb if rgb.shape[2] == 3 else rgb.repeat(3, axis=2))
    if not in_planes:
        return np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    planes = np.empty((3, *rgb.shape[:2]), np.uint8)
    cv2.split(rgb, list(planes[::-1]))
    return planes.transpose(1, 2, 0)


def mask(key: str, value: Any) -> NDArray[Any]:
    values = _array(value)
    is_whole = values.dtype.kind in "biu" and values.ndim == 3 and values.size
    if not (
        is_whole and values.shape[2] in (1, 3, 4) and 0 <= values.min() <= values.max() < 2**16
    ):
        raise UnfitError(
            f"{described(values)} as {key!r}. A mask has whole numbers from 0 to 65,535."
        )
    is_deep = values.dtype == np.uint16 or values.max() > 255
    order = [2, 1, 0, 3][: values.shape[2]] if values.shape[2] > 1 else [0]
    return values[..., order].astype(np.uint16 if is_deep else np.uint8)


def _array(value: Any) -> NDArray[Any]:
    with contextlib.suppress(ValueError, TypeError, RuntimeError):
        array = np.asarray(value)
        return array[..., None] if array.ndim == 2 else array
    return np.array(None)


def label_for_user(field: Label, value: Any) -> Any:
    if isinstance(field, Boxes):
        return target(Labels(b"", rects=value))
    return np.array(field.numbers(value), float) if isinstance(field, Vector) else value


def label(field: Label, value: Any) -> Any:
    """As a row has it."""
    with contextlib.suppress(LookupError, TypeError, ValueError, NoTypeError):
        if (own := _label(field, _plain("label", value))) is not None:
            return own
    if isinstance(field, Boxes):
        wanted = "dicts that have a box's keys, and one of the source's classes"
    elif isinstance(field, Vector):
        wanted = f"{field.length:,} numbers" + ", each 0 or 1" * isinstance(field, Tags)
    else:
        wanted = f"a number from 0 to {len(field.classes) - 1:,}" if field.classes else "an integer"
    raise UnfitError(f"{described(value)} as 'label'. Give {wanted}.")


def _label(field: Label, value: Any) -> Any:
    if isinstance(field, Boxes):
        return [_rect(field, box) for box in value]
    if isinstance(field, Class):
        allowed = range(-1, len(field.classes)) if field.classes else range(-(2**31), 2**31)
        return int(value) if isinstance(value, int) and value in allowed else None
    numbers = [float(number) for number in value]
    if not (isinstance(field, Vector) and len(numbers) == field.length):
        return None
    if isinstance(field, Tags):
        return np.flatnonzero(numbers).tolist() if set(numbers) <= {0, 1} else None
    return numbers if all(map(math.isfinite, numbers)) else None


def _rect(field: Boxes, box: dict[str, Any]) -> Rect:
    left, top, width, height = edges = [float(box[key]) for key in Rect._fields[1:5]]
    if not all(map(math.isfinite, edges)):
        raise ValueError
    more = tuple((name, cell(name, kind, box[name])) for name, kind in field.members)
    return Rect(field.classes[field.number_of[box["label"]]], left, top, width, height, more)


def type_of(key: str, value: Any) -> Field:
    """Pixels in colour are a pair, and a plane of whole numbers is a mask."""
    if hasattr(value, "__array_interface__") and (array := np.asarray(value)).ndim in (2, 3):
        if array.dtype == np.uint8 and array.shape[2:] == (3,):
            return Pair()
        if array.dtype in (np.uint8, np.uint16, np.bool_) and array.ndim == 2:
            return Mask()
    try:
        return cell_types.type_of(_plain(key, value))
    except NoTypeError:
        raise UnfitError(f"{described(value)} as {key!r}. Give its items one type.") from None


def cell(key: str, field: Scalar, value: Any) -> Any:
    with contextlib.suppress(NoTypeError):
        if cell_types.common_type(field, cell_types.type_of(own := _plain(key, value))) == field:
            return own
    raise UnfitError(
        f"{described(value)} as {key!r}, but for the first samples that was "
        f"{field.type_name}. Give a field one type."
    )


def _plain(key: str, value: Any) -> Any:
    """Of Python's own types."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        return text.utf8(os.fsdecode(value))
    if type(value) in _NUMBERS or isinstance(value, bytes):
        return value
    if isinstance(value, Mapping):
        return {str(name): _plain(key, own) for name, own in value.items()}
    if not isinstance(value, list | tuple):
        raise UnfitError(
            f"{described(value)} as {key!r}. A field holds text, numbers, bytes, or lists and "
            "dicts of those."
        )
    return list(value) if set(map(type, value)) <= _NUMBERS else [_plain(key, v) for v in value]
