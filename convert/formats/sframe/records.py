"""The records of an SFrame. In one that Turi Create saved, names and types tell the columns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from convert.entries import Rect
from convert.formats.base import Reader
from convert.formats.record import Image, Labels
from convert.formats.sframe.reader import SFrameReader
from convert.formats.sframe.values import Type

_LABEL_TYPES = (Type.STR, Type.INT, Type.FLOAT, Type.ARRAY)
_LABEL_NAMES = ("label", "labels", "class", "target", "category")


class SFrameRecords(Reader):
    """Some rows of a frame, as images and labels."""

    def __init__(self, frame: SFrameReader, rows: range, classes: Sequence[str] | None) -> None:
        if rows.stop > len(frame):
            raise ValueError(f"its frame has only {len(frame):,} rows")
        self._frame, self._rows = frame, rows
        columns = dict(frame.columns)
        images = [name for name, kind in columns.items() if kind == Type.IMAGE]
        if not images:
            raise ValueError(f"none of its columns holds images: {', '.join(map(repr, columns))}")
        self._image = "image" if "image" in images else images[0]
        self._name = _take(columns, ("path", "filename", "file"), (Type.STR,), or_only=False)
        self._label = _take(columns, _LABEL_NAMES, _LABEL_TYPES, or_only=False)
        self._boxes = _take(columns, ("annotations", "annotation"), (Type.LIST, Type.DICT), False)
        if not self._boxes and (only := _take(columns, (), (Type.LIST, Type.DICT), True)):
            first = next(filter(None, (frame.value(only, row) for row in rows)), None)
            box = first[0] if isinstance(first, list) else first
            self._boxes = only if isinstance(box, dict) and "coordinates" in box else None
        self._label = self._label or _take(columns, (), (Type.STR, Type.INT), or_only=True)
        self.classes = classes or self._find_classes()
        self._numbers: Mapping[str, int] | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def labels(self, index: int) -> Labels:
        row = self._rows[index]
        name = (self._name and self._frame.value(self._name, row)) or ""
        labels = Labels(name.encode("utf-8", "surrogateescape"))
        if self._boxes:
            return labels._replace(rects=_rects(self._frame.value(self._boxes, row)))
        if not self._label:
            return labels
        value = self._frame.value(self._label, row)
        if isinstance(value, str):
            self._numbers = self._numbers or {name: n for n, name in enumerate(self.classes or ())}
            if value not in self._numbers:
                raise ValueError(f"its label {value!r} is none of the classes")
            return labels._replace(label=self._numbers[value], class_name=value)
        if self._frame.columns[self._label] in (Type.FLOAT, Type.ARRAY):
            values = np.nan if value is None else value
            return labels._replace(values=tuple(np.atleast_1d(values).astype(float).tolist()))
        return labels._replace(label=-1 if value is None else value)

    def image(self, index: int) -> Image:
        image = self._frame.value(self._image, self._rows[index])
        if image is None:
            raise ValueError("its image is missing")
        if image.encoded:
            return Image(image.data)
        shape = image.height, image.width, image.channels
        if image.channels not in (1, 3, 4) or not 0 < len(image.data) == math.prod(shape):
            raise ValueError(f"it has {len(image.data):,} values for a shape of {shape}")
        return Image(None, np.frombuffer(image.data, np.uint8).reshape(shape)[:, :, :3])

    def _find_classes(self) -> list[str] | None:
        if self._boxes:
            boxes = (_rects(self._frame.value(self._boxes, row)) for row in self._rows)
            return sorted({rect.label for rects in boxes for rect in rects})
        if self._label and self._frame.columns[self._label] == Type.STR:
            return sorted({self._frame.value(self._label, row) for row in self._rows} - {None})
        return None


def _take(
    columns: dict[str, Type], names: Sequence[str], kinds: Sequence[Type], or_only: bool
) -> str | None:
    """Remove and return the column with one of these names, or else the only one of its kind."""
    fitting = [name for name, kind in columns.items() if kind in kinds]
    found = [column for name in names for column in fitting if column.lower() == name]
    if not found and not (or_only and len(fitting) == 1):
        return None
    del columns[chosen := (found or fitting)[0]]
    return chosen


def _rects(value: Any) -> tuple[Rect, ...]:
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
    return tuple(rects)
