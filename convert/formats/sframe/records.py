"""An SFrame's rows as images and labels. Columns are recognized by their names and types."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from convert.entries import Rect
from convert.formats.base import Reader
from convert.formats.image_files import utf8
from convert.formats.manifest import Manifest
from convert.formats.record import Image, Labels
from convert.formats.sframe.reader import SFrameReader
from convert.formats.sframe.values import TuriImage, Type

_BOX_TYPES = (Type.LIST, Type.DICT)
_LABEL_TYPES = (Type.STR, Type.INT, Type.FLOAT, Type.ARRAY)
_LABEL_NAMES = ("label", "labels", "class", "target", "category")


class SFrameRecords(Reader):
    """A frame's rows, as images and labels."""

    def __init__(self, frame: SFrameReader, manifest: Manifest | None) -> None:
        self._frame, self._rows, self._is_ours = frame, range(len(frame)), manifest is not None
        kept = (manifest and manifest.columns) or {}
        columns = {name: kind for name, kind in frame.columns.items() if name not in kept}
        images = [name for name, kind in columns.items() if kind == Type.IMAGE]
        if not images:
            raise ValueError(f"none of its columns holds images: {', '.join(map(repr, columns))}")
        self.image_column = "image" if "image" in images else images[0]
        self._name = _pop_named(columns, ("path", "filename", "file"), (Type.STR,))
        self._label = _pop_named(columns, _LABEL_NAMES, _LABEL_TYPES)
        self._boxes = _pop_named(columns, ("annotations", "annotation"), _BOX_TYPES)
        if not self._boxes and (only := _pop_only(columns, _BOX_TYPES)):
            self._boxes = only if self._holds_boxes(only) else None
        self._label = self._label or _pop_only(columns, (Type.STR, Type.INT))
        own = self.image_column, self._name, self._label, self._boxes
        self._cells = {name: kept.get(name) for name in frame.columns if name not in own}
        self.classes = (manifest and manifest.classes) or self._find_classes()
        self._numbers = _numbered(self.classes or ())

    def part(self, start: int, count: int) -> Self:
        """One segment's rows. It shares all that is known of the columns and the classes."""
        if start + count > len(self):
            raise ValueError(f"its frame has only {len(self):,} rows")
        part = copy.copy(self)
        part._rows = self._rows[start : start + count]
        return part

    def __len__(self) -> int:
        return len(self._rows)

    def labels(self, index: int) -> Labels:
        row = self._rows[index]
        name = (self._name and self._frame.value(self._name, row)) or ""
        cells = {t: _cell(self._frame.value(t, row), kind) for t, kind in self._cells.items()}
        labels = Labels(name.encode("utf-8", "surrogateescape"), cells=cells)
        if self._boxes:
            return labels._replace(rects=_rects(self._frame.value(self._boxes, row)))
        if not self._label:
            return labels
        value = self._frame.value(self._label, row)
        if isinstance(value, str):
            if value not in self._numbers:
                raise ValueError(f"its label {value!r} is none of the classes")
            return labels._replace(label=self._numbers[value], class_name=value)
        if value is None:  # That is how we store the label -1 in a column of class names.
            return labels._replace(label=-1) if self._is_ours else labels
        if self._frame.columns[self._label] in (Type.FLOAT, Type.ARRAY):
            return labels._replace(values=tuple(np.atleast_1d(value).astype(float).tolist()))
        return labels._replace(label=value)

    def image(self, index: int) -> Image:
        image = self._frame.value(self.image_column, self._rows[index])
        if image is None:
            raise ValueError("its image is missing")
        if image.encoded:
            return Image(image.data)
        shape = image.height, image.width, image.channels
        if image.channels not in (1, 3, 4) or not 0 < len(image.data) == math.prod(shape):
            raise ValueError(f"it has {len(image.data):,} values for a shape of {shape}")
        return Image(None, np.frombuffer(image.data, np.uint8).reshape(shape)[:, :, :3])

    def _holds_boxes(self, column: str) -> bool:
        first = next(filter(None, (self._frame.value(column, row) for row in self._rows)), None)
        box = first[0] if isinstance(first, list) else first
        return isinstance(box, dict) and "coordinates" in box

    def _find_classes(self) -> list[str] | None:
        if self._boxes:
            boxes = (_rects(self._frame.value(self._boxes, row)) for row in self._rows)
            return sorted({rect.label for rects in boxes for rect in rects})
        if self._label and self._frame.columns[self._label] == Type.STR:
            return sorted({self._frame.value(self._label, row) for row in self._rows} - {None})
        return None


def _cell(value: Any, kind: str | None) -> Any:
    if kind == "bool" and value is not None:  # Turi has only integers for those.
        return bool(value)
    if isinstance(value, TuriImage):
        return value.data
    return value.tolist() if isinstance(value, np.ndarray) else value


def _numbered(classes: Sequence[str]) -> dict[str, int]:
    """By each name as it is, and as we store it if it is not UTF-8."""
    return {form(name): n for form in (utf8, str) for n, name in enumerate(classes)}


def _pop_named(columns: dict[str, Type], names: Sequence[str], kinds: Sequence[Type]) -> str | None:
    """Remove and return the column of one of these types that has the earliest of these names."""
    for name in names:
        for column, kind in columns.items():
            if column.lower() == name and kind in kinds:
                del columns[column]
                return column
    return None


def _pop_only(columns: dict[str, Type], kinds: Sequence[Type]) -> str | None:
    """Remove and return the column of one of these types, if there is exactly one."""
    fitting = [column for column, kind in columns.items() if kind in kinds]
    if len(fitting) != 1:
        return None
    del columns[fitting[0]]
    return fitting[0]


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
