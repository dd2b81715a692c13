"""Gathering a column one value at a time, while its type is still unknown."""

import json
import math
import re
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from convert.columns import ScalarColumn, TagColumn, VectorColumn
from convert.fields import Boolean, Float, Integer, Scalar, Tags, Text

# A number that is spelled in any other way, such as 007, is an id that must stay as it is.
_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,18}")
_FRACTION = re.compile(
    rb"-?(0|[1-9][0-9]{0,14})(\.[0-9]+([eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})"
)
_LARGEST_EXACT = 2**53  # A float holds every integer up to this one.


class ScalarsBuilder:
    """Gives a column the narrowest type that holds all of its cells."""

    def __init__(self) -> None:
        self._texts, self._offsets, self._missing = bytearray(), array("q", [0]), bytearray()
        self._kinds: set[type[Scalar]] = set()
        self._has_long_integer = False
        self._nan_rows = array("I")

    def add_text(self, cell: bytes) -> None:
        """UTF-8 from a table, where only its spelling tells a number. An empty cell is missing."""
        kind: type[Scalar] = Text
        if _INTEGER.fullmatch(cell) and -(2**63) <= (value := int(cell)) < 2**63:
            kind = Integer
            if abs(value) > _LARGEST_EXACT:
                self._has_long_integer = True
        elif _FRACTION.fullmatch(cell):
            kind = Float
        elif cell.lower() in (b"true", b"false"):
            kind = Boolean
        self._add(cell, kind if cell else None)

    def add(self, value: Any) -> None:
        """From a source that has types. A list or an object becomes its JSON, and a date or
        the like its text."""
        if value is None:
            self._add(b"", None)
        elif isinstance(value, str):
            self._add(value.encode("utf-8", "backslashreplace"), Text)
        elif isinstance(value, float):
            if math.isnan(value):
                self._nan_rows.append(len(self._missing))
            self._add(repr(value).encode(), Float)
        elif isinstance(value, int):
            self.add_text(json.dumps(value).encode())
        elif isinstance(value, bytes):
            self._add(value, Text)
        elif isinstance(value, list | tuple | dict):
            self.add(json.dumps(value, ensure_ascii=False, default=str))
        else:
            self.add(str(value))

    def extend(self, values: Iterable[Any]) -> Self:
        for value in values:
            self.add(value)
        return self

    def build(self) -> ScalarColumn:
        kind: type[Scalar] = Text
        if len(self._kinds) == 1:
            (kind,) = self._kinds
        elif self._kinds == {Integer, Float} and not self._has_long_integer:
            kind = Float
        missing = np.frombuffer(self._missing, np.bool_)
        if kind is Text:  # In a column of text, NaN is pandas' missing value.
            missing[np.asarray(self._nan_rows)] = True
        return ScalarColumn(kind(), self._texts, np.frombuffer(self._offsets, np.int64), missing)

    def _add(self, text: bytes, kind: type[Scalar] | None) -> None:
        self._texts += text
        self._offsets.append(len(self._texts))
        self._missing.append(kind is None)
        if kind:
            self._kinds.add(kind)


class VectorsBuilder:
    """Rows of the same length. Several numbers that are all 0 or 1 are tags, and take less room."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._ends, self._ones = array("q", [0]), array("i")
        self._dense = None if length > 1 else array("d")

    def add(self, row: Sequence[float]) -> None:
        if self._dense is None:
            ones = [at for at, value in enumerate(row) if value]
            if len(ones) == row.count(1):
                self._ones.extend(ones)
                return self._ends.append(len(self._ones))
            self._dense = array("d", b"".join(part.tobytes() for part in self._tags().content()))
        self._dense.extend(row)

    def build(self) -> TagColumn | VectorColumn:
        if self._dense is None:
            return self._tags()
        return VectorColumn.of(np.frombuffer(self._dense).reshape(-1, self.length))

    def _tags(self) -> TagColumn:
        return TagColumn(np.array(self._ends), np.array(self._ones), Tags((), self.length))
