"""Each type of field as a column: a cell, its feature as Hugging Face has it, and the way back."""

from collections.abc import Sequence
from typing import Any

from convert import fields
from convert.formats.base import Codec
from convert.formats.card import DTYPES, NESTED, class_type
from convert.formats.image_files import pillow_mode
from convert.formats.record import as_stored, from_objects, to_objects

Feature = dict[str, Any]


def _value(dtype: str) -> Feature:
    return {"_type": "Value", "dtype": dtype}


def _sequence(feature: Feature, length: int = -1) -> Feature:
    return {"_type": "Sequence", "feature": feature, "length": length}


def _image(field: fields.Image) -> Feature:
    return {"_type": "Image", "mode": pillow_mode(field)}


def _class(classes: Sequence[str]) -> Feature:
    return {"_type": "ClassLabel", "names": list(classes)} if classes else _value("int64")


def _cell(field: fields.Scalar) -> Any:
    if isinstance(field, fields.List):  # A Sequence of objects would mean an object of lists.
        item = _cell(field.item)
        return [item] if isinstance(field.item, fields.Struct) else _sequence(item)
    if isinstance(field, fields.Struct):
        return {name: _cell(member) for name, member in field.members}
    if isinstance(field, fields.Integer):
        return _class(field.classes)
    return _value(DTYPES.get(type(field), "binary"))


def _objects(field: fields.Boxes) -> Feature:
    bbox = _sequence(_sequence(_value("float32"), 4))
    more = {name: _sequence(_cell(member)) for name, member in field.members}
    return {"bbox": bbox, "category": _sequence(_class(field.titles)), **more}


def for_card(feature: Any) -> Feature:
    """A card spells a feature in another way than a file does."""
    if isinstance(feature, list):
        return {"list": for_card(feature[0])}
    match feature.get("_type"):
        case "Value":
            return {"dtype": feature["dtype"]}
        case "ClassLabel":
            return {"dtype": class_type(feature["names"])}
        case "Image":
            return {"dtype": {"image": {"mode": feature["mode"]}} if "mode" in feature else "image"}
        case "Sequence":
            length = {"length": feature["length"]} if feature["length"] > 0 else {}
            return {"sequence": for_card(feature["feature"]) | length}
    return {"struct": [{"name": name, **for_card(own)} for name, own in feature.items()]}


_VECTOR = Codec(
    lambda f, value: f.numbers(value), lambda _: _sequence(_value("float64")), as_stored
)
_SCALAR = Codec(as_stored, _cell, as_stored)
CODECS: dict[type[fields.Field], Codec] = {
    **dict.fromkeys((fields.Image, fields.Pair), Codec(as_stored, _image, as_stored)),
    fields.Mask: Codec(as_stored, lambda _: {"_type": "Image"}, as_stored),
    fields.Class: Codec(as_stored, lambda field: _class(field.titles), as_stored),
    fields.Vector: _VECTOR,
    fields.Tags: _VECTOR,
    fields.Boxes: Codec(to_objects, _objects, from_objects),
    **dict.fromkeys((*DTYPES, *NESTED, fields.Bytes), _SCALAR),
}
