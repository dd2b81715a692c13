"""An extra column of a list, such as its captions, in arrays: it may have millions of rows."""

import json
import math
import re
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Cell: TypeAlias = str | int | float | bool | None
Kind: TypeAlias = Literal["str", "int", "float", "bool"]

# A number that is spelled in any other way, such as 007, is an id that must stay as it is.
_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,18}")
_FRACTION = re.compile(
    rb"-?(0|[1-9][0-9]{0,14})(\.[0-9]+([eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})"
)
_LARGEST_EXACT = 2**53  # A float holds every integer up to this one.
_PARSERS: dict[Kind, Callable[[bytes], Cell]] = {
    "str": lambda cell: cell.decode("utf-8", "backslashreplace"),
    "int": int,
    "float": float,
    "bool": lambda cell: cell.lower() == b"true",
}


@dataclass(frozen=True)
class Column:
    """Cells of one type, each kept as its text."""

    kind: Kind
    texts: bytes | bytearray
    offsets: NDArray[np.int64]
    """Where each text starts, and where the last one ends."""
    missing: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.missing)

    def text(self, index: int) -> bytes:
        return bytes(self.texts[self.offsets.item(index) : self.offsets.item(index + 1)])

    def cells(self, indices: NDArray[np.uint32]) -> list[Cell]:
        parse = _PARSERS[self.kind]
        pairs = zip(indices.tolist(), self.missing[indices].tolist(), strict=True)
        return [None if missing else parse(self.text(index)) for index, missing in pairs]

    def take(self, indices: NDArray[np.uint32]) -> "Column":
        texts, offsets = take_runs(self.texts, self.offsets, indices)
        return Column(self.kind, texts, offsets, self.missing[indices])


class ColumnBuilder:
    """Gives a column the narrowest type that holds all of its cells."""

    def __init__(self) -> None:
        self._texts, self._offsets, self._missing = bytearray(), array("q", [0]), bytearray()
        self._kinds: set[Kind] = set()
        self._has_long_integer = False
        self._nan_rows = array("I")

    def add_text(self, cell: bytes) -> None:
        """UTF-8 from a table, where only its spelling tells a number. An empty cell is missing."""
        kind: Kind = "str"
        if _INTEGER.fullmatch(cell) and -(2**63) <= (value := int(cell)) < 2**63:
            kind = "int"
            if abs(value) > _LARGEST_EXACT:
                self._has_long_integer = True
        elif _FRACTION.fullmatch(cell):
            kind = "float"
        elif cell.lower() in (b"true", b"false"):
            kind = "bool"
        self._add(cell, kind if cell else None)

    def add(self, value: Any) -> None:
        """From a source that has types. A list or an object becomes its JSON, and a date or
        the like its text."""
        if value is None:
            self._add(b"", None)
        elif isinstance(value, str):
            self._add(value.encode("utf-8", "backslashreplace"), "str")
        elif isinstance(value, float):
            if math.isnan(value):
                self._nan_rows.append(len(self._missing))
            self._add(repr(value).encode(), "float")
        elif isinstance(value, int):
            self.add_text(json.dumps(value).encode())
        elif isinstance(value, bytes):
            self._add(value, "str")
        elif isinstance(value, list | tuple | dict):
            self.add(json.dumps(value, ensure_ascii=False, default=str))
        else:
            self.add(str(value))

    def extend(self, values: Iterable[Any]) -> Self:
        for value in values:
            self.add(value)
        return self

    def build(self) -> Column:
        kind: Kind = "str"
        if len(self._kinds) == 1:
            (kind,) = self._kinds
        elif self._kinds == {"int", "float"} and not self._has_long_integer:
            kind = "float"
        missing = np.frombuffer(self._missing, np.bool_)
        if kind == "str":  # In a column of text, NaN is pandas' missing value.
            missing[np.asarray(self._nan_rows)] = True
        return Column(kind, self._texts, np.frombuffer(self._offsets, np.int64), missing)

    def _add(self, text: bytes, kind: Kind | None) -> None:
        self._texts += text
        self._offsets.append(len(self._texts))
        self._missing.append(kind is None)
        if kind:
            self._kinds.add(kind)


def take_runs(
    content: bytes | bytearray, offsets: NDArray[np.int64], indices: NDArray[np.uint32]
) -> tuple[bytearray, NDArray[np.int64]]:
    """Some of the runs of bytes that lie end to end, with their new offsets."""
    starts, ends, taken = offsets[indices], offsets[indices + 1], bytearray()
    for start, end in zip(starts.data, ends.data, strict=True):
        taken += content[start:end]
    return taken, np.concatenate(([0], np.cumsum(ends - starts)))
