"""The images of a job and their labels, held in arrays: there may be a hundred million."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from convert import text
from convert.column import Cell, Column, take_runs

MAX_IMAGES = 100_000_000  # Keys have eight digits.
MAX_NAME_BYTES = 502  # An LMDB key holds 511 bytes.
IMAGE_SUFFIX = rb"\.(?:jpe?g|jpe|jfif|mpo|png|bmp|tiff?|dng|webp|gif|p[bgpn]m|jp2|avif|hei[cf]|jxl)"
HAS_IMAGE = re.compile(IMAGE_SUFFIX + rb"(?![a-z0-9])", re.IGNORECASE)
NO_LABEL = "it has no label, though other images of its source have one"
_SCAN_BYTES = 8 << 20
_NAMES_AT_ONCE = 1 << 16
_MAX_RANDOM_ROWS = 200_000


class Rect(NamedTuple):
    """An annotated box, in pixels from the image's top left corner."""

    label: str
    left: float
    top: float
    width: float
    height: float


class Annotation(NamedTuple):
    """One image's boxes."""

    rects: tuple[Rect, ...]
    frame: tuple[int, int] | None
    """The width and height that the annotation file gives for the image, if it gives them."""


@dataclass(frozen=True)
class Boxes:
    """The boxes of all entries, end to end."""

    offsets: NDArray[np.int64]
    """Where each entry's boxes start, and where the last one's end."""
    coordinates: NDArray[np.float64]
    """Left, top, width and height of each box."""
    labels: NDArray[np.int32]
    """Indices into the entries' classes."""
    frames: NDArray[np.int32]
    """Each entry's width and height as annotated, or zeros. Both are -1 where its boxes are
    given from 0 to 1."""

    def rarest_classes(self) -> NDArray[np.int32]:
        """The least frequent class among each entry's boxes, or -1 if it has no box."""
        return _rarest_classes(self.offsets, self.labels)


class Tags(NamedTuple):
    """The classes of all entries end to end, where an entry may have any number of them."""

    offsets: NDArray[np.int64]
    labels: NDArray[np.int32]


class Faults(NamedTuple):
    """Why some entries are skipped, where the source shows that before any image is read."""

    codes: NDArray[np.uint32]
    """For each entry, an index into `reasons`."""
    reasons: tuple[str, ...]
    """The first is empty, and stands for no fault."""

    @classmethod
    def of(cls, count: int, reasons: Mapping[int, str]) -> Self | None:
        """From the reasons of some among `count` entries, by their indices."""
        if not reasons:
            return None
        known, codes = {"": 0}, np.zeros(count, np.uint32)
        codes[list(reasons)] = [known.setdefault(why, len(known)) for why in reasons.values()]
        return cls(codes, tuple(known))

    @classmethod
    def where(cls, mask: NDArray[np.bool_], reason: str) -> Self | None:
        return cls(mask.astype(np.uint32), ("", reason)) if mask.any() else None

    @property
    def mask(self) -> NDArray[np.bool_]:
        return self.codes.astype(np.bool_)

    def at(self, indices: NDArray[np.uint32]) -> list[str]:
        return [self.reasons[code] for code in self.codes[indices].tolist()]


class Row(NamedTuple):
    """One image on its way to a store."""

    number: int
    """Its place in the output, with which its key begins. A skipped image leaves a gap."""
    name: bytes
    label: int
    line: int
    values: tuple[float, ...] = ()
    """All its labels, under --multi-label."""
    annotation: Annotation | None = None
    cells: tuple[Cell, ...] = ()
    """One for each of the entries' `columns`."""
    span: Sequence[int] = ()
    """Where its root finds it, if not by its name."""
    fault: str = ""
    """If there is one, the image is not read, and is skipped with this reason."""


@dataclass(frozen=True)
class Entries:
    """A source's names and labels, in its own order."""

    origin: str
    """The list's name, for messages."""
    names: bytes | bytearray
    """End to end, each followed by a NUL."""
    offsets: NDArray[np.int64]
    """Where each name starts, and where the last one ends."""
    labels: NDArray[np.int32]
    lines: NDArray[np.uint32]
    labelled: bool = True
    classes: tuple[str, ...] | None = None
    """The name of each label's class, where the source has names. The label -1 has none."""
    values: NDArray[np.float64] | None = None
    """Under --multi-label, a row of labels for each entry. `labels` then holds the first of each
    if those are all integers, and otherwise zeros."""
    boxes: Boxes | None = None
    """For annotations. `labels` then holds each entry's rarest class, or -1, to split by."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    """The columns that --keep names, by title."""
    groups: Column | None = None
    """Each entry's group, from --group-column."""
    folds: Column | None = None
    """Each entry's split, from --split-column or a YOLO set."""
    spans: NDArray[np.int64] | None = None
    """A row of numbers for each entry, by which the root finds it."""
    unit: str = "line"
    """What `lines` counts, such as "row". Empty where that would not help to find an entry."""
    reading: str = ""
    """How the source was understood, as a sentence for the user."""
    faults: Faults | None = None
    left_out: int = 0
    """How many of the last entries are images that the layout gives no label. Each has a fault."""
    classes_inferred: bool = False
    """Whether the classes have their numbers only from the sorted order of the names in use."""

    @classmethod
    def pack(
        cls,
        origin: str,
        names: bytes | bytearray,
        labels: NDArray[np.int32],
        lines: NDArray[np.uint32],
        labelled: bool = True,
    ) -> Self:
        return cls(origin, names, _name_offsets(names, len(labels)), labels, lines, labelled)

    def with_names(self, names: bytes | bytearray) -> Self:
        return replace(self, names=names, offsets=_name_offsets(names, len(self)))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def name_bytes(self) -> float:
        """The mean length of a name."""
        return len(self.names) / len(self) - 1

    @property
    def label_values(self) -> int:
        """How many labels each entry has under --multi-label, and otherwise 0."""
        return 0 if self.values is None else int(self.values.shape[1])

    @cached_property
    def tags(self) -> Tags | None:
        """Several labels that are all 0 or 1 are tags, each of which is a class."""
        values = self.values
        if values is None or self.label_values < 2 or not np.isin(values[:100], (0, 1)).all():
            return None
        owners, labels = np.nonzero(values)
        if (values[owners, labels] != 1).any():
            return None
        offsets = np.searchsorted(owners, np.arange(len(self) + 1))
        return Tags(offsets.astype(np.int64), labels.astype(np.int32))

    def main_classes(self) -> NDArray[np.int32]:
        """The one class that each entry counts as in a split: its rarest, if it has several."""
        return _rarest_classes(*self.tags) if self.tags else self.labels

    def name(self, index: int) -> bytes:
        return bytes(self.names[self.offsets.item(index) : self.offsets.item(index + 1) - 1])

    def name_batches(self) -> Iterator[tuple[int, list[bytes]]]:
        """All names, many times faster than `name` gives them. Each batch has its first index."""
        for start in range(0, len(self), _NAMES_AT_ONCE):
            stop = min(start + _NAMES_AT_ONCE, len(self))
            names = bytes(self.names[self.offsets[start] : self.offsets[stop] - 1]).split(b"\0")
            if len(names) != stop - start:  # A store's keys may hold a NUL.
                names = [self.name(index) for index in range(start, stop)]
            yield start, names

    def where(self, index: int) -> str:
        """Where an entry came from, for a message."""
        return place(self.origin, self.unit, self.lines.item(index))

    def describe(self, index: int) -> str:
        return f"{self.where(index)}: {text.show(self.name(index))}"

    def rows(self, indices: NDArray[np.uint32], first_number: int) -> list[Row]:
        starts, ends = self.offsets[indices].tolist(), self.offsets[indices + 1].tolist()
        names = [bytes(self.names[a : b - 1]) for a, b in zip(starts, ends, strict=True)]
        numbers = range(first_number, first_number + len(names))
        labels, lines = self.labels[indices].tolist(), self.lines[indices].tolist()
        columns: list[Iterable[Any]] = [numbers, names, labels, lines]
        cells = [column.cells(indices) for column in self.columns.values()]
        columns += [
            repeat(()) if self.values is None else map(tuple, self.values[indices].tolist()),
            map(self._annotation, indices.tolist()) if self.boxes else repeat(None),
            zip(*cells, strict=True) if cells else repeat(()),
            repeat(()) if self.spans is None else self.spans[indices].tolist(),
            self.faults.at(indices) if self.faults else repeat(""),
        ]
        return list(map(Row._make, zip(*columns, strict=False)))

    def _annotation(self, index: int) -> Annotation | None:
        if not (boxes := self.boxes):
            return None
        own, classes = slice(*boxes.offsets[index : index + 2]), self.classes or ()
        pairs = zip(boxes.labels[own].tolist(), boxes.coordinates[own].tolist(), strict=True)
        width, height = boxes.frames[index].tolist()
        rects = tuple(Rect(classes[label], *edges) for label, edges in pairs)
        return Annotation(rects, (width, height) if width and height else None)

    def take(self, indices: NDArray[np.uint32]) -> "Entries":
        """Only these entries, in this order and in memory of their own."""
        names, offsets = take_runs(self.names, self.offsets, indices)
        boxes = self.boxes
        if boxes:
            starts, own = _take_ragged(boxes.offsets, indices)
            boxes = Boxes(starts, boxes.coordinates[own], boxes.labels[own], boxes.frames[indices])
        return replace(
            self,
            names=names,
            offsets=offsets,
            labels=self.labels[indices],
            lines=self.lines[indices],
            values=None if self.values is None else self.values[indices],
            boxes=boxes,
            columns={title: column.take(indices) for title, column in self.columns.items()},
            groups=self.groups and self.groups.take(indices),
            folds=self.folds and self.folds.take(indices),
            spans=None if self.spans is None else self.spans[indices],
            left_out=0,
            faults=self.faults and self.faults._replace(codes=self.faults.codes[indices]),
        )

    def spread(self, limit: int) -> NDArray[np.uint32]:
        """Indices from all over the list, the first among them, and the same on every call."""
        if len(self) <= limit:
            return np.arange(len(self), dtype=np.uint32)
        # Unlike a fixed stride, golden-ratio steps do not alias with a periodic list.
        return np.unique((np.arange(limit) * 0.6180339887 % 1 * len(self)).astype(np.uint32))

    def fingerprint(self) -> dict[str, int | str]:
        """The same for the same names and labels, however the list was saved."""
        digest = xxhash.xxh3_64(self.names)
        digest.update(self.labels.astype("<i4", copy=False).data)
        digest.update("\0".join(self.classes or ()).encode("utf-8", "surrogateescape"))
        arrays: list[NDArray[Any]] = [] if self.values is None else [self.values]
        if boxes := self.boxes:  # job.json stores the checksum, so this order must stay.
            arrays += [boxes.offsets, boxes.coordinates, boxes.labels, boxes.frames]
        if self.faults and self.faults.codes.any():
            arrays.append(self.faults.mask)
        for array in arrays:
            digest.update(np.ascontiguousarray(array).reshape(-1).data)
        for column in filter(None, (*self.columns.values(), self.groups, self.folds)):
            for part in (column.texts, column.offsets.data, column.missing.data):
                digest.update(part)
        return {"images": len(self), "checksum": digest.hexdigest()}


def place(origin: str, unit: str, number: int | str) -> str:
    """A position for a message, such as `list.txt:3` or `labels.parquet: row 3`."""
    if unit == "line":
        return f"{origin}:{number}"
    return f"{origin}: {unit} {number}" if unit else origin


def random_runs(order: NDArray[np.uint32], run: int) -> NDArray[np.uint32]:
    """Runs of neighbours in a random order, so that any prefix is a fair sample."""
    starts = np.random.default_rng().permutation(np.arange(0, len(order), run))
    places = (starts[: _MAX_RANDOM_ROWS // run, None] + np.arange(run)).ravel()
    chosen: NDArray[np.uint32] = order[places[places < len(order)]]
    return chosen


def first_labels(values: NDArray[np.float64]) -> NDArray[np.int32]:
    """For formats that hold one label: each row's first if those are all integers, else zeros."""
    first = values[:, 0]
    whole = (first == np.trunc(first)).all() and np.abs(first).max() < 2**31
    return first.astype(np.int32) if whole else np.zeros(len(first), np.int32)


def _rarest_classes(offsets: NDArray[np.int64], labels: NDArray[np.int32]) -> NDArray[np.int32]:
    rarest = np.full(len(offsets) - 1, -1, np.int32)
    if len(labels):
        by_rank = np.argsort(np.bincount(labels), kind="stable")
        ranks, some = np.argsort(by_rank)[labels], np.diff(offsets) > 0
        rarest[some] = by_rank[np.minimum.reduceat(ranks, offsets[:-1][some])]
    return rarest


def _take_ragged(
    offsets: NDArray[np.int64], indices: NDArray[np.uint32]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The offsets of some runs once they stand end to end, and where each element comes from."""
    lengths = offsets[indices + 1] - offsets[indices]
    packed = np.concatenate(([0], np.cumsum(lengths)))
    return packed, np.repeat(offsets[indices] - packed[:-1], lengths) + np.arange(packed[-1])


def _name_offsets(names: bytes | bytearray, count: int) -> NDArray[np.int64]:
    offsets = np.zeros(count + 1, np.int64)
    packed, found = np.frombuffer(names, np.uint8), 1
    for start in range(0, len(packed), _SCAN_BYTES):
        ends = np.flatnonzero(packed[start : start + _SCAN_BYTES] == 0)
        offsets[found : found + len(ends)] = ends + (start + 1)
        found += len(ends)
    return offsets
