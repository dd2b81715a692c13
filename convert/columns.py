"""One field's values for a whole source, in arrays: there may be a hundred million."""

import contextlib
import json
import math
import re
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, repeat
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convert import fields
from convert.cell_types import (
    NoTypeError,
    Unknown,
    as_json,
    common_to_all,
    common_type,
    settled,
    type_of,
)
from convert.fields import Annotation, Boolean, Bytes, Float, Integer, Rect, Scalar, Text

Indices: TypeAlias = NDArray[np.uint32]
Classes: TypeAlias = NDArray[np.int32]
_VALUES_AT_ONCE = 1 << 17
# A number that is spelled in any other way, such as 007, is an id that must stay as it is.
_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,18}")
_FRACTION = re.compile(
    rb"-?(0|[1-9][0-9]{0,14})(\.[0-9]+([eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})"
)
_PLAIN_TYPES = Text, Integer, Float, Boolean
_LARGEST_EXACT = 2**53  # A float holds every integer up to this one.


class Column(ABC):
    """The base of all columns."""

    field: fields.Field

    @abstractmethod
    def values(self, indices: Indices) -> Sequence[Any]:
        """As Python's objects, for rows that go to a worker."""

    @abstractmethod
    def take(self, indices: Indices) -> Self:
        """Only these entries, in this order and in memory of their own."""

    @abstractmethod
    def content(self) -> Iterable[Any]:
        """Buffers for the list's checksum. Unfinished runs store that, so they must not change."""


@dataclass(frozen=True)
class ScalarColumn(Column):
    """Values of one type, each kept as its text."""

    field: Scalar
    texts: bytes | bytearray
    offsets: NDArray[np.int64]
    """Where each text starts, and where the last one ends."""
    missing: NDArray[np.bool_]

    @classmethod
    def of_runs(cls, runs: Iterable[tuple[str | None, int]]) -> Self:
        """Each text, so many times over."""
        runs = list(runs)
        texts, counts = [(text or "").encode() for text, _ in runs], [count for _, count in runs]
        offsets = np.concatenate(([0], np.cumsum(np.repeat(list(map(len, texts)), counts))))
        missing = np.repeat([text is None for text, _ in runs], counts)
        return cls(Text(), b"".join(map(bytes.__mul__, texts, counts)), offsets, missing)

    def __len__(self) -> int:
        return len(self.missing)

    def text(self, index: int) -> bytes:
        return bytes(self.texts[self.offsets.item(index) : self.offsets.item(index + 1)])

    def values(self, indices: Indices) -> list[Any]:
        pairs = zip(indices.tolist(), self.missing[indices].tolist(), strict=True)
        return [None if missing else self.field.parse(self.text(index)) for index, missing in pairs]

    def all_values(self) -> Iterator[Any]:
        for start in range(0, len(self), _VALUES_AT_ONCE):
            stop = min(start + _VALUES_AT_ONCE, len(self))
            yield from self.values(np.arange(start, stop, dtype=np.uint32))

    def take(self, indices: Indices) -> Self:
        texts, offsets = take_bytes(self.texts, self.offsets, indices)
        return replace(self, texts=texts, offsets=offsets, missing=self.missing[indices])

    def content(self) -> Iterable[Any]:
        return self.texts, self.offsets, self.missing


class ScalarsBuilder:
    """Gives a column the narrowest type that holds all of its cells."""

    def __init__(self, declared: Scalar | None = None) -> None:
        """The type that the source has `declared` holds, if the cells fit it."""
        self._declared = declared
        self._nested: Scalar | None = Unknown()
        """That of its lists and objects. None if they have none in common."""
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
        """From a source that has types. A date or the like becomes its text."""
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
            self._add(value, Bytes)
        elif isinstance(value, list | tuple | dict):
            self._add(as_json(value).encode(), Unknown)
            try:
                self._nested = self._nested and common_type(self._nested, type_of(value))
            except NoTypeError:
                self._nested = None
        else:
            self.add(str(value))

    def extend(self, values: Iterable[Any]) -> Self:
        for value in values:
            self.add(value)
        return self

    def build(self) -> ScalarColumn:
        field, missing = self._field(), np.frombuffer(self._missing, np.bool_)
        if not isinstance(field, Float):  # Among other values, NaN is pandas' missing one.
            missing[np.asarray(self._nan_rows)] = True
        return ScalarColumn(field, self._texts, np.frombuffer(self._offsets, np.int64), missing)

    def _field(self) -> Scalar:
        found: Scalar | None = Text()
        if self._kinds <= {Unknown}:
            found = self._nested
        elif len(self._kinds) == 1:
            found = next(iter(self._kinds))()
        elif self._kinds == {Integer, Float} and not self._has_long_integer:
            found = Float()
        elif self._kinds == {Text, Bytes}:
            found = Bytes()
        for declared in filter(None, (self._declared, Unknown()) if found else ()):
            with contextlib.suppress(NoTypeError):
                return settled(common_type(declared, found or Text()))
        return Text()

    def _add(self, text: bytes, kind: type[Scalar] | None) -> None:
        self._texts += text
        self._offsets.append(len(self._texts))
        self._missing.append(kind is None)
        if kind:
            self._kinds.add(kind)


class ColumnsBuilder:
    """Columns by title, from rows that need not all have each."""

    def __init__(self, declared: Mapping[str, Scalar] | None = None) -> None:
        self._declared, self._rows = declared or {}, 0
        self.builders: dict[str, ScalarsBuilder] = {}

    def add(self, cells: Mapping[str, Any]) -> None:
        for title in () if cells.keys() <= self.builders.keys() else cells:
            if title not in self.builders:
                builder = ScalarsBuilder(self._declared.get(title))
                self.builders[title] = builder.extend(repeat(None, self._rows))
        for title, builder in self.builders.items():
            builder.add(cells.get(title))
        self._rows += 1

    def build(self) -> dict[str, ScalarColumn]:
        return {title: builder.build() for title, builder in self.builders.items()}


def joined(parts: Sequence[ScalarColumn]) -> ScalarColumn:
    """One after the other. They are text unless one type holds them all."""
    try:
        kinds = (part.field for part in parts if not part.missing.all())
        field = settled(common_to_all(kinds))
    except NoTypeError:
        field = Text()
    lengths = np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])
    texts, missing = b"".join(p.texts for p in parts), np.concatenate([p.missing for p in parts])
    return ScalarColumn(field, texts, np.cumsum(lengths), missing)


class LabelColumn(Column):
    """The base of the columns of labels."""

    field: fields.Label

    @property
    @abstractmethod
    def main_classes(self) -> Classes:
        """The one class that each entry counts as, where a split or a subset is balanced."""

    @property
    def has_classes(self) -> bool:
        return not isinstance(self.field, fields.Vector) or self.field.starts_with_class

    def class_sizes(self, among: NDArray[np.bool_] | None = None) -> Counter[int]:
        """How many entries have each class."""
        return count_each(self.main_classes if among is None else self.main_classes[among])

    def named(self, classes: Sequence[str]) -> Self:
        return replace(self, field=replace(self.field, classes=tuple(classes)))  # type: ignore[type-var]

    def renumbered(self, table: Classes, classes: Sequence[str]) -> Self:
        """`table` has each class's new number, and ends in the -1 that -1 looks up."""
        raise NotImplementedError

    def numbered_as(self, classes: Sequence[str]) -> Self:
        """The same labels under their numbers among these classes, which include its own."""
        numbers = {name: number for number, name in enumerate(classes)}
        table = np.array([*(numbers[name] for name in self.field.classes), -1], np.int32)
        return self.renumbered(table, classes)

    def padded(self, count: int) -> Self:
        """With more entries, which have no label."""
        raise NotImplementedError

    def _class_names(self) -> bytes:
        return "\0".join(self.field.classes).encode("utf-8", "surrogateescape")


@dataclass(frozen=True)
class ClassColumn(LabelColumn):
    """One class for each entry."""

    labels: Classes
    field: fields.Class = fields.Class()

    @property
    def main_classes(self) -> Classes:
        return self.labels

    def values(self, indices: Indices) -> Sequence[int]:
        return list(self.labels[indices].tolist())

    def take(self, indices: Indices) -> Self:
        return replace(self, labels=self.labels[indices])

    def content(self) -> Iterable[Any]:
        return self.labels, self._class_names()

    def renumbered(self, table: Classes, classes: Sequence[str]) -> Self:
        return replace(self, labels=table[self.labels]).named(classes)

    def padded(self, count: int) -> Self:
        return replace(self, labels=np.pad(self.labels, (0, count), constant_values=-1))


@dataclass(frozen=True)
class VectorColumn(LabelColumn):
    """A row of numbers for each entry."""

    rows: NDArray[np.float64]
    field: fields.Vector
    firsts: Classes | None = None
    """Each row's exact first number, where the source has that beside rounded rows."""

    @classmethod
    def of(cls, rows: NDArray[Any]) -> Self:
        first = rows[:, 0]
        is_whole = (first == np.trunc(first)).all() and np.abs(first).max() < 2**31
        field = fields.Vector(length=rows.shape[1], starts_with_class=bool(is_whole))
        return cls(rows.astype(np.float64, copy=False), field)

    @cached_property
    def main_classes(self) -> Classes:
        first = self.rows[:, 0] if self.firsts is None else self.firsts
        return (first if self.has_classes else np.zeros(len(first))).astype(np.int32)

    def values(self, indices: Indices) -> Sequence[list[float]]:
        rows = self.rows[indices]
        if self.firsts is not None:
            rows[:, 0] = self.firsts[indices]
        return list(rows.tolist())

    def take(self, indices: Indices) -> Self:
        firsts = None if self.firsts is None else self.firsts[indices]
        return replace(self, rows=self.rows[indices], firsts=firsts)

    def content(self) -> Iterable[Any]:
        return self.main_classes, self._class_names(), self.rows

    def padded(self, count: int) -> Self:
        return replace(self, rows=np.pad(self.rows, ((0, count), (0, 0)), constant_values=-1))


@dataclass(frozen=True)
class _Ragged(LabelColumn):
    """Any number of classes for each entry, end to end."""

    offsets: NDArray[np.int64]
    """Where each entry's labels start, and where those of the last one end."""
    labels: Classes

    def owners(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def class_sizes(self, among: NDArray[np.bool_] | None = None) -> Counter[int]:
        pairs = np.unique(self.owners() << 32 | self.labels)  # Each class once for an entry.
        return count_each((pairs if among is None else pairs[among[pairs >> 32]]).astype(np.int32))

    def _take_runs(self, indices: Indices) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The offsets of some entries' runs, and where each of their elements comes from."""
        starts, lengths = self.offsets[indices], self.offsets[indices + 1] - self.offsets[indices]
        packed = np.concatenate(([0], np.cumsum(lengths)))
        return packed, np.repeat(starts - packed[:-1], lengths) + np.arange(packed[-1])


@dataclass(frozen=True)
class TagColumn(_Ragged):
    """The tags of all entries. Those of one entry are sorted."""

    field: fields.Tags

    @classmethod
    def of(cls, owners: NDArray[Any], labels: NDArray[Any], count: int, length: int) -> Self:
        """From pairs of an entry and a tag, in any order, for `count` entries."""
        pairs = np.unique(owners.astype(np.int64) << 32 | labels)
        offsets = np.searchsorted(pairs >> 32, np.arange(count + 1))
        return cls(offsets.astype(np.int64), pairs.astype(np.int32), fields.Tags((), length))

    @cached_property
    def main_classes(self) -> Classes:
        return _rarest(self.offsets, self.labels)

    @property
    def rows(self) -> NDArray[np.float64]:
        """A 0 or 1 for each entry and class. This may take far more memory than the column."""
        flags = np.zeros((len(self.offsets) - 1, self.field.length))
        flags[self.owners(), self.labels] = 1
        return flags

    def values(self, indices: Indices) -> Sequence[list[int]]:
        taken = self.take(indices)
        labels = taken.labels.tolist()
        return [labels[start:stop] for start, stop in pairwise(taken.offsets.tolist())]

    def take(self, indices: Indices) -> Self:
        offsets, own = self._take_runs(indices)
        return replace(self, offsets=offsets, labels=self.labels[own])

    def content(self) -> Iterable[Any]:
        """That of the same rows in a VectorColumn."""
        count, step = len(self.offsets) - 1, _VALUES_AT_ONCE // self.field.length + 1
        yield np.bincount(self.owners()[self.labels == 0], minlength=count).astype(np.int32)
        yield self._class_names()
        for start in range(0, count, step):
            yield self.take(np.arange(start, min(start + step, count), dtype=np.uint32)).rows

    def renumbered(self, table: Classes, classes: Sequence[str]) -> Self:
        count = len(self.offsets) - 1
        return self.of(self.owners(), table[self.labels], count, len(classes)).named(classes)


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
            self._dense = array("d", self._tags().rows.tobytes())
        self._dense.extend(row)

    def build(self) -> TagColumn | VectorColumn:
        if self._dense is None:
            return self._tags()
        return VectorColumn.of(np.frombuffer(self._dense).reshape(-1, self.length))

    def _tags(self) -> TagColumn:
        return TagColumn(np.array(self._ends), np.array(self._ones), fields.Tags((), self.length))


@dataclass(frozen=True)
class BoxColumn(_Ragged):
    """The boxes of all entries."""

    coordinates: NDArray[np.float64]
    """Left, top, width and height of each box."""
    frames: NDArray[np.int32]
    """Each entry's width and height as annotated, or zeros. Both are -1 where its boxes are
    given from 0 to 1."""
    rarest: Classes
    """Each entry's least frequent class in the whole source, or -1 if it has no box."""
    field: fields.Boxes = fields.Boxes()
    more: tuple[ScalarColumn, ...] = ()
    """For each of the field's members, a cell for each box."""

    @classmethod
    def of(
        cls, offsets: NDArray[Any], labels: Classes, edges: NDArray[np.float64], frames: Classes
    ) -> Self:
        return cls(offsets.astype(np.int64), labels, edges, frames, _rarest(offsets, labels))

    @property
    def main_classes(self) -> Classes:
        return self.rarest

    def values(self, indices: Indices) -> Sequence[Annotation]:
        part, names = self.take(indices), self.field.classes
        titles = [title for title, _ in self.field.members]
        cells = zip(*(column.all_values() for column in part.more), strict=True)
        more = (tuple(zip(titles, own, strict=True)) for own in cells) if titles else repeat(())
        boxes = zip(part.labels.tolist(), part.coordinates.tolist(), more, strict=False)
        rects = tuple(Rect._make((names[label], *edges, own)) for label, edges, own in boxes)
        runs = zip(pairwise(part.offsets.tolist()), part.frames.tolist(), strict=True)
        return [Annotation(rects[a:b], (w, h) if w and h else None) for (a, b), (w, h) in runs]

    def take(self, indices: Indices) -> Self:
        offsets, own = self._take_runs(indices)
        return replace(
            self,
            offsets=offsets,
            labels=self.labels[own],
            coordinates=self.coordinates[own],
            frames=self.frames[indices],
            rarest=self.rarest[indices],
            more=tuple(column.take(own.astype(np.uint32)) for column in self.more),
        )

    def with_members(self, columns: Mapping[str, ScalarColumn]) -> Self:
        """Those of the columns that have a plain value for every box."""
        plain = {t: own for t, own in columns.items() if isinstance(own.field, _PLAIN_TYPES)}
        whole = {title: own for title, own in plain.items() if not own.missing.any()}
        if area := whole.pop(fields.AREA, None):  # It is scaled with its box.
            is_number = isinstance(area.field, Integer | Float)
            whole |= {fields.AREA: replace(area, field=Float())} if is_number else {}
        members = tuple((title, column.field) for title, column in whole.items())
        return replace(self, field=replace(self.field, members=members), more=(*whole.values(),))

    def bare(self) -> "BoxColumn":
        """Without members, and so without crowd regions, which would pass for single objects."""
        keep = np.ones(len(self.labels), np.bool_)
        for (title, _), column in zip(self.field.members, self.more, strict=True):
            if title == fields.CROWD:
                keep = ~np.fromiter(column.all_values(), np.bool_)
        offsets = np.concatenate(([0], np.cumsum(keep)))[self.offsets]
        boxes = self.of(offsets, self.labels[keep], self.coordinates[keep], self.frames)
        return boxes.named(self.field.classes)

    def content(self) -> Iterable[Any]:
        names = self._class_names()
        yield from (self.rarest, names, self.offsets, self.coordinates, self.labels, self.frames)
        for column in self.more:
            yield from column.content()

    def renumbered(self, table: Classes, classes: Sequence[str]) -> Self:
        return replace(self, labels=table[self.labels], rarest=table[self.rarest]).named(classes)

    def padded(self, count: int) -> Self:
        return replace(
            self,
            offsets=np.pad(self.offsets, (0, count), "edge"),
            frames=np.pad(self.frames, ((0, count), (0, 0))),
            rarest=np.pad(self.rarest, (0, count), constant_values=-1),
        )


def _rarest(offsets: NDArray[np.int64], labels: Classes) -> Classes:
    rarest = np.full(len(offsets) - 1, -1, np.int32)
    if len(labels):
        by_rank = np.argsort(np.bincount(labels), kind="stable")
        ranks, some = np.argsort(by_rank)[labels], np.diff(offsets) > 0
        rarest[some] = by_rank[np.minimum.reduceat(ranks, offsets[:-1][some])]
    return rarest


def count_each(labels: Classes) -> Counter[int]:
    found, counts = np.unique(labels, return_counts=True)
    return Counter(dict(zip(found.tolist(), counts.tolist(), strict=True)))


def take_bytes(
    content: bytes | bytearray, offsets: NDArray[np.int64], indices: Indices
) -> tuple[bytearray, NDArray[np.int64]]:
    """Some of the runs of bytes that lie end to end, with their new offsets."""
    starts, ends, taken = offsets[indices], offsets[indices + 1], bytearray()
    for start, end in zip(starts.data, ends.data, strict=True):
        taken += content[start:end]
    return taken, np.concatenate(([0], np.cumsum(ends - starts)))
