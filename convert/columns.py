"""One field's values for a whole source, in arrays: there may be a hundred million."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convert import fields
from convert.fields import Annotation, Rect

Indices: TypeAlias = NDArray[np.uint32]
Classes: TypeAlias = NDArray[np.int32]
_VALUES_AT_ONCE = 1 << 17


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
    def content(self) -> Iterator[Any]:
        """Buffers for the list's checksum. Unfinished runs store that, so they must not change."""


@dataclass(frozen=True)
class ScalarColumn(Column):
    """Values of one type, each kept as its text."""

    field: fields.Scalar
    texts: bytes | bytearray
    offsets: NDArray[np.int64]
    """Where each text starts, and where the last one ends."""
    missing: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.missing)

    def text(self, index: int) -> bytes:
        return bytes(self.texts[self.offsets.item(index) : self.offsets.item(index + 1)])

    def values(self, indices: Indices) -> list[Any]:
        pairs = zip(indices.tolist(), self.missing[indices].tolist(), strict=True)
        return [None if missing else self.field.parse(self.text(index)) for index, missing in pairs]

    def take(self, indices: Indices) -> Self:
        texts, offsets = take_bytes(self.texts, self.offsets, indices)
        return replace(self, texts=texts, offsets=offsets, missing=self.missing[indices])

    def content(self) -> Iterator[Any]:
        return iter((self.texts, self.offsets, self.missing))


class LabelColumn(Column):
    """The base of the columns of labels."""

    field: fields.Label

    @property
    @abstractmethod
    def main_classes(self) -> Classes:
        """The one class that each entry counts as, where a split or a subset is balanced."""

    @property
    def leading(self) -> Classes:
        """The number that the list's checksum has for each entry, before `content`."""
        return self.main_classes

    @property
    def has_classes(self) -> bool:
        return True

    def class_sizes(self, among: NDArray[np.bool_] | None = None) -> dict[int, int]:
        """How many entries have each class."""
        return _counts(self.main_classes if among is None else self.main_classes[among])

    def named(self, classes: Sequence[str]) -> Self:
        return replace(self, field=replace(self.field, classes=tuple(classes)))  # type: ignore[type-var]

    def renumbered(self, table: Classes, classes: Sequence[str]) -> Self:
        """`table` has each class's new number, and ends in the -1 that -1 looks up."""
        return self.named(classes)

    def padded(self, count: int) -> Self:
        """With more entries, which have no label."""
        raise NotImplementedError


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

    def content(self) -> Iterator[Any]:
        return iter(())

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
        return cls(
            rows.astype(np.float64, copy=False), fields.Vector((), rows.shape[1], bool(is_whole))
        )

    @cached_property
    def main_classes(self) -> Classes:
        first = self.rows[:, 0] if self.firsts is None else self.firsts
        return (first if self.has_classes else np.zeros(len(first))).astype(np.int32)

    @property
    def has_classes(self) -> bool:
        return self.field.starts_with_class

    def values(self, indices: Indices) -> Sequence[list[float]]:
        rows = self.rows[indices]
        if self.firsts is not None:
            rows[:, 0] = self.firsts[indices]
        return list(rows.tolist())

    def take(self, indices: Indices) -> Self:
        firsts = None if self.firsts is None else self.firsts[indices]
        return replace(self, rows=self.rows[indices], firsts=firsts)

    def content(self) -> Iterator[Any]:
        yield self.rows

    def padded(self, count: int) -> Self:
        return replace(self, rows=np.pad(self.rows, ((0, count), (0, 0)), constant_values=-1))


@dataclass(frozen=True)
class _Ragged(LabelColumn):
    """Any number of classes for each entry, end to end."""

    offsets: NDArray[np.int64]
    """Where each entry's start, and where the last one's end."""
    labels: Classes

    def owners(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def class_sizes(self, among: NDArray[np.bool_] | None = None) -> dict[int, int]:
        pairs = np.unique(self.owners() << 32 | self.labels)  # Each class once for an entry.
        return _counts((pairs if among is None else pairs[among[pairs >> 32]]).astype(np.int32))

    def _take_runs(self, indices: Indices) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The offsets of some entries' runs, and where each of their elements comes from."""
        lengths = self.offsets[indices + 1] - self.offsets[indices]
        packed = np.concatenate(([0], np.cumsum(lengths)))
        return packed, np.repeat(self.offsets[indices] - packed[:-1], lengths) + np.arange(
            packed[-1]
        )


@dataclass(frozen=True)
class TagColumn(_Ragged):
    """The tags of all entries. Those of each are in order."""

    field: fields.Tags

    @classmethod
    def of(cls, owners: NDArray[Any], labels: NDArray[Any], count: int, length: int) -> Self:
        """From pairs of an entry and a tag, in any order, for `count` entries."""
        pairs = np.unique(owners.astype(np.int64) << 32 | labels)
        offsets = np.searchsorted(pairs >> 32, np.arange(count + 1))
        return cls(offsets.astype(np.int64), pairs.astype(np.int32), fields.Tags((), length))

    @cached_property
    def main_classes(self) -> Classes:
        return rarest_classes(self.offsets, self.labels)

    @property
    def leading(self) -> Classes:
        has_first = np.zeros(len(self.offsets) - 1, np.int32)
        has_first[self.owners()[self.labels == 0]] = 1
        return has_first

    def values(self, indices: Indices) -> Sequence[list[int]]:
        taken = self.take(indices)
        labels = taken.labels.tolist()
        return [labels[start:stop] for start, stop in pairwise(taken.offsets.tolist())]

    def take(self, indices: Indices) -> Self:
        offsets, own = self._take_runs(indices)
        return replace(self, offsets=offsets, labels=self.labels[own])

    def content(self) -> Iterator[Any]:
        count, step = len(self.offsets) - 1, _VALUES_AT_ONCE // self.field.length + 1
        for start in range(0, count, step):
            part = self.take(np.arange(start, min(start + step, count), dtype=np.uint32))
            flags = np.zeros((len(part.offsets) - 1, self.field.length))
            flags[part.owners(), part.labels] = 1
            yield flags

    def renumbered(self, table: Classes, classes: Sequence[str]) -> Self:
        count = len(self.offsets) - 1
        return self.of(self.owners(), table[self.labels], count, len(classes)).named(classes)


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

    @classmethod
    def of(
        cls, offsets: NDArray[Any], labels: Classes, edges: NDArray[np.float64], frames: Classes
    ) -> Self:
        return cls(offsets.astype(np.int64), labels, edges, frames, rarest_classes(offsets, labels))

    @property
    def main_classes(self) -> Classes:
        return self.rarest

    def values(self, indices: Indices) -> Sequence[Annotation]:
        part, names = self.take(indices), self.field.classes
        boxes = zip(part.labels.tolist(), part.coordinates.tolist(), strict=True)
        rects = tuple(Rect(names[label], *edges) for label, edges in boxes)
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
        )

    def content(self) -> Iterator[Any]:
        return iter((self.offsets, self.coordinates, self.labels, self.frames))

    def renumbered(self, table: Classes, classes: Sequence[str]) -> Self:
        return replace(self, labels=table[self.labels], rarest=table[self.rarest]).named(classes)

    def padded(self, count: int) -> Self:
        return replace(
            self,
            offsets=np.pad(self.offsets, (0, count), "edge"),
            frames=np.pad(self.frames, ((0, count), (0, 0))),
            rarest=np.pad(self.rarest, (0, count), constant_values=-1),
        )


def rarest_classes(offsets: NDArray[np.int64], labels: Classes) -> Classes:
    rarest = np.full(len(offsets) - 1, -1, np.int32)
    if len(labels):
        by_rank = np.argsort(np.bincount(labels), kind="stable")
        ranks, some = np.argsort(by_rank)[labels], np.diff(offsets) > 0
        rarest[some] = by_rank[np.minimum.reduceat(ranks, offsets[:-1][some])]
    return rarest


def _counts(labels: Classes) -> dict[int, int]:
    found, counts = np.unique(labels, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


def take_bytes(
    content: bytes | bytearray, offsets: NDArray[np.int64], indices: Indices
) -> tuple[bytearray, NDArray[np.int64]]:
    """Some of the runs of bytes that lie end to end, with their new offsets."""
    starts, ends, taken = offsets[indices], offsets[indices + 1], bytearray()
    for start, end in zip(starts.data, ends.data, strict=True):
        taken += content[start:end]
    return taken, np.concatenate(([0], np.cumsum(ends - starts)))
