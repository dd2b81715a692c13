"""Each type of field as parts of a sample, and as features in the card.

A part whose key is bytes is a file with that ending. The others stand in the sample's JSON.
"""

import math
from collections.abc import Mapping
from typing import Any

from convert import fields, text
from convert.formats.base import Codec
from convert.formats.card import DTYPES
from convert.formats.image_files import pillow_mode
from convert.formats.record import from_objects, to_objects

Parts = dict[bytes | str, Any]
OWN_KEYS = ("file_name", "class_name", "labels", "objects")
_CAPTION_TITLES = ("caption", "text")
_MOST_CLASSES_IN_CARD = 30_000  # ImageNet-21k fits. The Hub refuses a card with 50,000.


def caption_title(scalars: Mapping[str, fields.Field]) -> str | None:
    """The column that is also each sample's .txt, without which open_clip drops the sample."""
    texts = [title for title, field in scalars.items() if isinstance(field, fields.Text)]
    exact = (title for title in _CAPTION_TITLES if title in texts)
    in_any_case = (title for title in texts if title.lower() in _CAPTION_TITLES)
    return next(exact, None) or next(in_any_case, None)


def named(features: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """As the card lists the parts of a struct."""
    return [{"name": text.utf8(name), **feature} for name, feature in features.items()]


def _ending(field: fields.Image) -> bytes:
    return b"png" if field.policy.file_type == "png" else b"jpg"


def _declare_image(field: fields.Image, name: str) -> Parts:
    return {_ending(field): {"dtype": {"image": {"mode": pillow_mode(field)}}}}


def _class_type(field: fields.Label) -> Any:
    if not 0 < len(field.classes) <= _MOST_CLASSES_IN_CARD:
        return "int64"
    return {"class_label": {"names": {str(n): title for n, title in enumerate(field.titles)}}}


def _write_class(field: fields.Class, name: str, label: int) -> Parts:
    parts: Parts = {b"cls": b"%d" % label}
    if field.classes:
        parts["class_name"] = field.titles[label] if label >= 0 else None
    return parts


def _declare_class(field: fields.Class, name: str) -> Parts:
    parts: Parts = {b"cls": {"dtype": _class_type(field)}}
    return parts | {"class_name": {"dtype": "string"}} if field.classes else parts


def _declare_boxes(field: fields.Boxes, name: str) -> Parts:
    bbox, category = {"sequence": {"sequence": "float64"}}, {"sequence": _class_type(field)}
    return {"objects": {"struct": named({"bbox": bbox, "category": category})}}


def _write_scalar(field: fields.Scalar, name: str, cell: Any) -> Parts:
    """JSON has no NaN and no infinity."""
    return {name: None if isinstance(cell, float) and not math.isfinite(cell) else cell}


_VECTOR = Codec(
    lambda field, _, value: {"labels": field.numbers(value)},
    lambda *_: {"labels": {"sequence": "float64"}},
    lambda field, _, parts: map(float, parts["labels"]),
)
_SCALAR = Codec(
    _write_scalar,
    lambda field, name: {name: {"dtype": DTYPES[type(field)]}},
    lambda field, name, parts: parts[name],
)
CODECS: dict[type[fields.Field], Codec] = {
    fields.Image: Codec(
        lambda field, _, picture: {_ending(field): picture.file},
        _declare_image,
        lambda field, _, parts: parts[_ending(field)],
    ),
    fields.Class: Codec(_write_class, _declare_class, lambda field, _, parts: int(parts[b"cls"])),
    fields.Vector: _VECTOR,
    fields.Tags: _VECTOR,
    fields.Boxes: Codec(
        lambda field, _, rects: {"objects": to_objects(field, rects)},
        _declare_boxes,
        lambda field, _, parts: from_objects(field, parts["objects"]),
    ),
    **dict.fromkeys(DTYPES, _SCALAR),
}
