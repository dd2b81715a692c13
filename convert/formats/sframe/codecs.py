"""Each type of field as a column of a frame: a block of its values, its type, and the way back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convert import fields
from convert.cell_types import as_json
from convert.fields import Rect, Schema
from convert.formats.base import Codec
from convert.formats.record import as_stored
from convert.formats.sframe import blocks
from convert.formats.sframe.blocks import Type

IMAGE, NAME, LABEL, BOXES = "image", "path", "label", "annotations"


def title(name: str, field: fields.Field) -> str:
    """Turi's toolkits look for the label under a title of their own."""
    if isinstance(field, fields.Label):
        return BOXES if isinstance(field, fields.Boxes) else LABEL
    return name


def columns(schema: Schema) -> dict[str, Type]:
    declared = {title(name, own): CODECS[type(own)].declare(own) for name, own in schema.items()}
    return {IMAGE: Type.IMAGE, NAME: Type.STR} | declared


def _write_classes(field: fields.Class, labels: Sequence[int]) -> bytes:
    if not field.classes:
        return blocks.of_integers(labels)
    return blocks.of_cells(Type.STR, [field.classes[n] if n >= 0 else None for n in labels])


def _read_class(field: fields.Class, value: Any) -> int:
    if not isinstance(value, str):
        return -1 if value is None else int(value)
    if (label := field.number_of.get(value)) is None and value not in field.titles:
        raise ValueError(f"its label {value!r} is none of the classes")
    return field.titles.index(value) if label is None else label


def read_boxes(field: fields.Boxes | None, value: Any) -> list[Rect]:
    """A row has a list of boxes, one bare box, or nothing. Turi gives a box by its centre."""
    rects = []
    try:
        for box in [value] if isinstance(value, dict) and value else value or ():
            x, y, width, height = (
                float(box["coordinates"][key]) for key in ("x", "y", "width", "height")
            )
            rects.append(Rect(str(box["label"]), x - width / 2, y - height / 2, width, height))
    except (KeyError, TypeError, IndexError, ValueError):
        raise ValueError("a box lacks its label or its coordinates") from None
    return rects


def _scalar(kind: Type) -> Codec:
    return Codec(lambda _, cells: blocks.of_cells(kind, cells), lambda _: kind, as_stored)


_AS_JSON = Codec(
    lambda _, cells: blocks.of_cells(Type.STR, [c if c is None else as_json(c) for c in cells]),
    lambda _: Type.STR,
    lambda field, cell: cell if cell is None else field.parse(cell.encode()),
)
_VECTOR = Codec(
    lambda field, values: blocks.of_arrays(list(map(field.numbers, values))),
    lambda _: Type.ARRAY,
    lambda _, value: np.atleast_1d(value).astype(float).tolist(),
)
CODECS: dict[type[fields.Field], Codec] = {
    fields.Image: Codec(as_stored, lambda _: Type.IMAGE, as_stored),
    fields.Class: Codec(_write_classes, lambda f: Type.STR if f.classes else Type.INT, _read_class),
    fields.Vector: _VECTOR,
    fields.Tags: _VECTOR,
    fields.Boxes: Codec(lambda _, rects: blocks.of_boxes(rects), lambda _: Type.LIST, read_boxes),
    fields.Text: _scalar(Type.STR),
    fields.Integer: _scalar(Type.INT),
    fields.Float: _scalar(Type.FLOAT),
    fields.List: _AS_JSON,
    fields.Struct: _AS_JSON,
    fields.Boolean: _scalar(Type.INT)._replace(read=lambda _, n: n if n is None else bool(n)),
}
