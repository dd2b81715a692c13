"""An SFrame's rows as images and labels. Without a manifest, names and types tell the columns."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from convert.formats.base import Reader
from convert.formats.manifest import Manifest
from convert.formats.record import Image, Labels
from convert.formats.sframe.codecs import CODECS, IMAGE, NAME, columns, read_boxes, title
from convert.formats.sframe.reader import SFrameReader
from convert.formats.sframe.values import TuriImage, Type

_BOX_TYPES = (Type.LIST, Type.DICT)
_LABEL_TYPES = (Type.STR, Type.INT, Type.FLOAT, Type.ARRAY)
_LABEL_NAMES = ("label", "labels", "class", "target", "category")


class SFrameRecords(Reader):
    """A frame's rows, as images and labels."""

    _name: str | None

    def __init__(self, frame: SFrameReader, manifest: Manifest | None) -> None:
        self._frame, self._rows = frame, range(len(frame))
        self._schema = manifest and manifest.schema
        if not manifest:
            self._recognize(dict(frame.columns))
        elif frame.columns != columns(manifest.schema):
            raise ValueError("its columns are not those of its manifest")
        else:
            self.image_column, self._name, self.classes = IMAGE, NAME, manifest.classes

    def _recognize(self, columns: dict[str, Type]) -> None:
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
        self._cells = [name for name in self._frame.columns if name not in own]
        self.classes = self._find_classes()
        self._numbers = {name: number for number, name in enumerate(self.classes or ())}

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
        cell = partial(self._frame.value, row=self._rows[index])
        name = ((self._name and cell(self._name)) or "").encode("utf-8", "surrogateescape")
        if self._schema:
            return Labels.of(
                name, self._schema, lambda t, f: CODECS[type(f)].read(f, cell(title(t, f)))
            )
        labels = Labels(name, cells={title: _plain(cell(title)) for title in self._cells})
        if self._boxes:
            return labels._replace(rects=tuple(read_boxes(None, cell(self._boxes))))
        if not self._label or (value := cell(self._label)) is None:
            return labels
        if isinstance(value, str):
            return labels._replace(label=self._numbers[value], class_name=value)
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
            boxes = (read_boxes(None, self._frame.value(self._boxes, row)) for row in self._rows)
            return sorted({rect.label for rects in boxes for rect in rects})
        if self._label and self._frame.columns[self._label] == Type.STR:
            return sorted({self._frame.value(self._label, row) for row in self._rows} - {None})
        return None


def _plain(value: Any) -> Any:
    if isinstance(value, TuriImage):
        return value.data
    return value.tolist() if isinstance(value, np.ndarray) else value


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
