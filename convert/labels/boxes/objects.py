"""Hugging Face's `objects`: all of an image's boxes in one cell, as lists side by side."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from convert import text
from convert.columns import BoxColumn, ScalarColumn
from convert.entries import Entries
from convert.errors import doubt, log
from convert.fields import AREA, Field, Integer, List, Scalar, Struct, Text
from convert.labels.boxes.builder import TO_EDGES, BoxError, BoxesBuilder, json_object, number
from convert.labels.classes import Classes, class_name
from convert.labels.rules import Rules
from convert.labels.textfile import parse_literal

TITLE, _BOX = "objects", "bbox"
_LABELS = ("category", "categories", "category_name", "label", "labels", "class", "name")
_LABELS_OR_IDS = (*_LABELS, "category_id", "class_id")


def has_boxes(field: Field) -> bool:
    return _BOX in _members(field)


def find(entries: Entries) -> str | None:
    """The column that has boxes. In a CSV that is text."""
    for title, column in entries.columns.items():
        is_text = title == TITLE and isinstance(column.field, Text)
        if has_boxes(column.field) or (is_text and _BOX.encode() in column.texts):
            return title
    return None


def as_label(entries: Entries, title: str, rules: Rules) -> Entries:
    """The boxes are COCO's left, top, width and height, unless --box-format says otherwise."""
    columns = dict(entries.columns)
    column, box_format = columns.pop(title), rules.box_format.replace("auto", "xywh")
    members = _members(column.field)
    named = next((members[key] for key in _LABELS_OR_IDS if key in members), None)
    stored = named.classes if isinstance(named, Integer) else ()
    stored = tuple(text.unique_names(list(map(class_name, stored))))
    classes = rules.classes or (Classes(stored, entries.origin) if stored else None)
    names = stored or (classes.names if classes else ())
    builder, unread = BoxesBuilder(entries.origin, classes, box_format == "yolo"), set[str]()
    for index, cell in enumerate(column.all_values()):
        image = builder.image(b"%d" % index, index)
        with builder.one_box(image, f"{entries.where(index)}: {text.show(title)}"):
            for box in _boxes(parse_literal(cell, cell) if isinstance(cell, str) else cell):
                if not isinstance(edges := box.pop(_BOX, None), list | tuple) or len(edges) != 4:
                    raise BoxError(f'"{_BOX}" is not four numbers')
                label = next((box.pop(key) for key in _LABELS_OR_IDS if key in box), "object")
                if names and type(label) is int:
                    label = names[label] if 0 <= label < len(names) else None
                unread.update(key for key, own in box.items() if isinstance(own, list | dict))
                numbers = (number(edge, f'a value of "{_BOX}"') for edge in edges)
                plain = {key: own for key, own in box.items() if key not in unread}
                builder.box(image, label, TO_EDGES[box_format](*numbers), members=plain)
    if unread:
        shown, keys = text.show(title), ", ".join(map(text.show, sorted(unread)))
        log.warning(
            f"{entries.origin}: {shown} also has {keys}, which cannot follow a resize, and is left "
            f"out. To store {shown} as it is, add --box-format none."
        )
    built = builder.entries(keep_numbers=True)
    assert isinstance(built.label, BoxColumn)
    if rules.box_format == "auto" and _are_corners(built.label, columns):
        doubt(
            f"{entries.origin}: each {_BOX} in {text.show(title)} seems to be two corners, and "
            "would be read as a corner and a size. Add --box-format xyxy, or else xywh."
        )
    entries = replace(entries, label=built.label, columns=columns)
    for code, reason in enumerate(built.faults.reasons if built.faults else ()):
        if code and built.faults:
            entries = entries.with_faults(built.faults.codes == code, reason)
    return replace(entries, classes_inferred=built.classes_inferred)


def _members(field: Field) -> dict[str, Scalar]:
    """The type of each thing that a box has."""
    field = field.item if isinstance(field, List) else field
    members = field.members if isinstance(field, Struct) else ()
    return {key: own.item if isinstance(own, List) else own for key, own in members}


def _boxes(cell: Any) -> Iterator[dict[str, Any]]:
    """Some sets have a list of objects instead."""
    if isinstance(cell, list):
        yield from (dict(json_object(box, "a box")) for box in cell)
    elif cell is not None:
        lists = {key: own for key, own in json_object(cell, "it").items() if own is not None}
        if not all(isinstance(own, list) for own in lists.values()):
            raise BoxError("its values are not lists")
        if len(set(map(len, lists.values()))) > 1:
            raise BoxError("its lists differ in length")
        yield from (dict(zip(lists, box, strict=True)) for box in zip(*lists.values(), strict=True))


def _are_corners(boxes: BoxColumn, columns: dict[str, ScalarColumn]) -> bool:
    """Only the boxes' areas can tell, or the images' sizes."""
    starts, ends = boxes.coordinates[:, :2], boxes.coordinates[:, 2:]
    if not len(starts) or (ends < starts).any():
        return False
    if area := dict(zip(dict(boxes.field.members), boxes.more, strict=True)).get(AREA):
        areas = np.fromiter(area.all_values(), np.float64)
        fits = (
            np.isclose(sides.prod(axis=1), areas, 0.02).mean() for sides in (ends - starts, ends)
        )
        if next(fits) > 0.5 > next(fits):
            return True
    sides = [own for title in ("width", "height") if (own := columns.get(title))]
    if len(sides) < 2 or any(own.missing.any() or type(own.field) is not Integer for own in sides):
        return False
    sizes = np.array([list(own.all_values()) for own in sides]).T[boxes.owners()] + 1
    return bool((ends <= sizes).all() and (starts + ends > sizes).any(axis=1).mean() > 0.3)
