"""Each type of field as parts of a sample, and as features in the card.

A part whose key is bytes is a file with that ending. The others stand in the sample's JSON.
"""

import re
from collections.abc import Mapping
from typing import Any

from convert import fields, text
from convert.cell_types import as_strict_json
from convert.formats.base import Codec
from convert.formats.card import DTYPES, NESTED, class_type
from convert.formats.image_files import pillow_mode
from convert.formats.record import as_stored, from_objects, to_objects

Parts = dict[bytes | str, Any]
OWN_KEYS = ("file_name", "class_name", "labels", "objects")
_CAPTION_TITLES = ("caption", "text")


def caption_title(scalars: Mapping[str, fields.Field]) -> str | None:
    """The column that is also each sample's .txt, without which open_clip drops the sample."""
    texts = [title for title, field in scalars.items() if isinstance(field, fields.Text)]
    exact = (title for title in _CAPTION_TITLES if title in texts)
    in_any_case = (title for title in texts if title.lower() in _CAPTION_TITLES)
    return next(exact, None) or next(in_any_case, None)


def named(features: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """As the card lists the parts of a struct."""
    return [{"name": text.utf8(name), **feature} for name, feature in features.items()]


def member_name(title: str) -> bytes:
    """What follows the key in the name of a field's file. Loaders put it in lower case."""
    return re.sub(r"[^a-z0-9_.-]", "_", title.lower()).strip(".")[:40].encode()


def ending(field: fields.Field, name: str) -> bytes:
    if not isinstance(field, fields.Image):
        return member_name(name)
    kind = {"png": b"png", "webp": b"webp"}.get(field.policy.file_type, b"jpg")
    return kind if type(field) is fields.Image else b"%b.%b" % (member_name(name), kind)


def _declare_image(field: fields.Image, name: str) -> Parts:
    is_mask = isinstance(field, fields.Mask)
    return {
        ending(field, name): {
            "dtype": "image" if is_mask else {"image": {"mode": pillow_mode(field)}}
        }
    }


def _feature(field: fields.Scalar) -> dict[str, Any]:
    """Of a value in the JSON."""
    if isinstance(field, fields.List):
        return {"list": _feature(field.item)}
    if isinstance(field, fields.Struct):
        return {"struct": named({name: _feature(member) for name, member in field.members})}
    if isinstance(field, fields.Integer):
        return {"dtype": class_type(field.classes)}
    return {"dtype": DTYPES.get(type(field), "string")}


def _write_class(field: fields.Class, name: str, label: int) -> Parts:
    parts: Parts = {b"cls": b"%d" % label}
    if field.classes:
        parts["class_name"] = field.titles[label] if label >= 0 else None
    return parts


def _declare_class(field: fields.Class, name: str) -> Parts:
    parts: Parts = {b"cls": {"dtype": class_type(field.titles)}}
    return parts | {"class_name": {"dtype": "string"}} if field.classes else parts


def _declare_boxes(field: fields.Boxes, name: str) -> Parts:
    bbox, category = {"sequence": {"sequence": "float64"}}, {"sequence": class_type(field.titles)}
    more = {title: {"sequence": _feature(member)["dtype"]} for title, member in field.members}
    return {"objects": {"struct": named({"bbox": bbox, "category": category, **more})}}


_VECTOR = Codec(
    lambda field, _, value: {"labels": field.numbers(value)},
    lambda *_: {"labels": {"sequence": "float64"}},
    lambda field, _, parts: map(float, parts["labels"]),
)
_SCALAR = Codec(
    lambda _, name, cell: {name: as_strict_json(cell)},
    lambda field, name: {name: _feature(field)},
    lambda field, name, parts: field.restore(parts[name]),
)
_IMAGE = Codec(
    lambda field, name, picture: {ending(field, name): picture.file}, _declare_image, as_stored
)
CODECS: dict[type[fields.Field], Codec] = {
    **dict.fromkeys((fields.Image, fields.Pair, fields.Mask), _IMAGE),
    fields.Bytes: Codec(
        lambda _, name, content: {} if content is None else {member_name(name): content},
        lambda _, name: {member_name(name): {"dtype": "binary"}},
        as_stored,
    ),
    fields.Class: Codec(_write_class, _declare_class, lambda field, _, parts: int(parts[b"cls"])),
    fields.Vector: _VECTOR,
    fields.Tags: _VECTOR,
    fields.Boxes: Codec(
        lambda field, _, rects: {"objects": to_objects(field, rects)},
        _declare_boxes,
        lambda field, _, parts: from_objects(field, parts["objects"]),
    ),
    **dict.fromkeys((*DTYPES, *NESTED), _SCALAR),
}
