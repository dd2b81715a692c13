"""Each type of field as a column: a cell, its feature as Hugging Face has it, and the way back."""

from typing import Any

from convert import fields
from convert.formats.base import Codec
from convert.formats.card import DTYPES
from convert.formats.image_files import pillow_mode
from convert.formats.record import as_stored, from_objects, to_objects

Feature = dict[str, Any]


def _value(dtype: str) -> Feature:
    return {"_type": "Value", "dtype": dtype}


def _sequence(feature: Feature, length: int = -1) -> Feature:
    return {"_type": "Sequence", "feature": feature, "length": length}


def _image(field: fields.Image) -> Feature:
    return {"_type": "Image", "mode": pillow_mode(field)}


def _class(field: fields.Label) -> Feature:
    return {"_type": "ClassLabel", "names": field.titles} if field.classes else _value("int64")


def _objects(field: fields.Boxes) -> Feature:
    bbox = _sequence(_sequence(_value("float32"), 4))
    return {"bbox": bbox, "category": _sequence(_class(field))}


_VECTOR = Codec(
    lambda f, value: f.numbers(value), lambda _: _sequence(_value("float64")), as_stored
)
_SCALAR = Codec(as_stored, lambda field: _value(DTYPES[type(field)]), as_stored)
CODECS: dict[type[fields.Field], Codec] = {
    fields.Image: Codec(as_stored, _image, as_stored),
    fields.Class: Codec(as_stored, _class, as_stored),
    fields.Vector: _VECTOR,
    fields.Tags: _VECTOR,
    fields.Boxes: Codec(to_objects, _objects, from_objects),
    **dict.fromkeys(DTYPES, _SCALAR),
}
