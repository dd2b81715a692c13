"""The images of a job and their labels, held in arrays: there may be a hundred million."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from convert import text
from convert.columns import Column, Indices, LabelColumn, ScalarColumn, take_bytes
from convert.fields import Boxes, Field, Image, Label, Schema
from convert.paths import stored_location
from convert.settings import ImagePolicy

MAX_IMAGES = 100_000_000  # Keys have eight digits.
MAX_NAME_BYTES = 502  # An LMDB key holds 511 bytes.
IMAGE_SUFFIX = rb"\.(?:jpe?g|jpe|jfif|mpo|png|bmp|tiff?|dng|webp|gif|p[bgpn]m|jp2|avif|hei[cf]|jxl)"
HAS_IMAGE = re.compile(IMAGE_SUFFIX + rb"(?![a-z0-9])", re.IGNORECASE)
NO_LABEL = "it has no label, though other images of its source have one"
NO_VALUE = "it is missing"
"""Of an attached file for which the source has no name, or no content."""
_SCAN_BYTES = 8 << 20
_NAMES_AT_ONCE = 1 << 16
_MAX_RANDOM_ROWS = 200_000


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

    def without(self, reason: str) -> Self | None:
        codes = self.codes * (np.array(self.reasons) != reason)[self.codes]
        return self._replace(codes=codes) if codes.any() else None

    def at(self, indices: Indices) -> list[str]:
        return [self.reasons[code] for code in self.codes[indices].tolist()]


class Row(NamedTuple):
    """One entry on its way to a store."""

    number: int
    """Its place in the output, with which its key begins. A skipped image leaves a gap."""
    name: bytes
    line: int
    values: Sequence[Any] = ()
    """One for each of the entries' columns."""
    span: Sequence[int] = ()
    """Where its root finds it, if not by its name."""
    fault: str = ""
    """If there is one, the image is not read, and is skipped with this reason."""
    key: bytes = b""
    """The key that it has in the WebDataset that it comes from."""


@dataclass(frozen=True)
class Attachment(Column):
    """A field that each entry has as a file of its own, such as a mask. The workers read those."""

    field: Field
    files: "Entries"
    location: str = ""
    """The folder, archive or URL that holds them, if that is not ROOT."""

    def values(self, indices: Indices) -> Sequence[tuple[Any, ...]]:
        """Rows, as plain tuples."""
        return list(map(tuple, self.files.rows(indices, 0)))

    def take(self, indices: Indices) -> Self:
        return replace(self, files=self.files.take(indices))

    def content(self) -> Iterable[Any]:
        return self.files.names, os.fsencode(stored_location(self.location))


@dataclass(frozen=True)
class Entries:
    """A source's images by name, in its own order, and a column for each of their other fields."""

    origin: str
    """The list's name, for messages."""
    names: bytes | bytearray
    """End to end, each followed by a NUL."""
    offsets: NDArray[np.int64]
    """Where each name starts, and where the last one ends."""
    lines: NDArray[np.uint32]
    label: LabelColumn | None = None
    columns: Mapping[str, ScalarColumn] = field(default_factory=dict)
    """The fields beside the image and the label, by title."""
    attached: Mapping[str, Attachment] = field(default_factory=dict)
    """The fields that follow those."""
    made: Mapping[str, Field] = field(default_factory=dict)
    """The fields that the workers fill in. Some may be new, and follow all others."""
    keys: ScalarColumn | None = None
    groups: ScalarColumn | None = None
    """Each entry's group, from --group-column."""
    folds: ScalarColumn | None = None
    """Each entry's split, where the source has splits."""
    declares_splits: bool = False
    """Whether the user or a data.yaml names them, and not only the source's layout."""
    spans: NDArray[np.int64] | None = None
    """A row of numbers for each entry, by which the root finds it."""
    unit: str = "line"
    """What `lines` counts, such as "row". Empty where that would not help to find an entry."""
    guessed: Mapping[str, Any] = field(default_factory=dict)
    """The options, by name, that would say what was guessed about the source."""
    reading: str = ""
    """What else was understood, that no option can say, as sentences for the user."""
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
        label: LabelColumn | None,
        lines: NDArray[np.uint32] | None = None,
        **more: Any,
    ) -> Self:
        """Without `lines`, the entries are counted from 1."""
        offsets = _name_offsets(names)
        lines = np.arange(1, len(offsets), dtype=np.uint32) if lines is None else lines
        return cls(origin, names, offsets, lines, label, **more)

    def with_names(self, names: bytes | bytearray) -> Self:
        return replace(self, names=names, offsets=_name_offsets(names))

    def with_faults(self, mask: NDArray[np.bool_], reason: str) -> Self:
        """An entry that has a fault keeps that."""
        if not (self.faults and mask.any()):
            return replace(self, faults=self.faults or Faults.where(mask, reason))
        codes, reasons = self.faults
        codes = np.where(mask & (codes == 0), np.uint32(len(reasons)), codes)
        return replace(self, faults=Faults(codes, (*reasons, reason)))

    def with_classes(self, names: Sequence[str]) -> Self:
        return replace(self, label=self.label and self.label.named(names))

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def name_bytes(self) -> float:
        """The mean length of a name."""
        return len(self.names) / len(self) - 1

    @property
    def label_field(self) -> Label | None:
        return self.label.field if self.label else None

    @property
    def classes(self) -> tuple[str, ...]:
        return self.label.field.classes if self.label else ()

    @property
    def main_classes(self) -> NDArray[np.int32]:
        return self.label.main_classes if self.label else np.broadcast_to(np.int32(0), len(self))

    def all_columns(self) -> list[Column]:
        """In the schema's order."""
        return [*([self.label] if self.label else []), *self.others.values()]

    @property
    def others(self) -> dict[str, Column]:
        """All the fields beside the image and the label."""
        return {**self.columns, **self.attached}

    def schema(self, policy: ImagePolicy) -> Schema:
        others = {title: own.field for title, own in self.others.items()}
        schema = Schema.of(policy, self.label_field, {**others, **self.made})
        schema.given = Schema.of(policy, self.label_field, others)
        late = set(map(text.utf8, (*self.attached, *self.made)))
        schema.late = tuple(
            name
            for name, own in schema.items()
            if (name in late or policy.for_transform) and not isinstance(own, Image | Boxes)
        )
        return schema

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

    def rows(self, indices: Indices, first_number: int) -> list[Row]:
        starts, ends = self.offsets[indices].tolist(), self.offsets[indices + 1].tolist()
        names = [bytes(self.names[a : b - 1]) for a, b in zip(starts, ends, strict=True)]
        numbers = range(first_number, first_number + len(names))
        values = [column.values(indices) for column in self.all_columns()]
        parts: list[Iterable[Any]] = [
            numbers,
            names,
            self.lines[indices].tolist(),
            zip(*values, strict=True) if values else repeat(()),
            repeat(()) if self.spans is None else self.spans[indices].tolist(),
            self.faults.at(indices) if self.faults else repeat(""),
            map(self.keys.text, indices.tolist()) if self.keys else repeat(b""),
        ]
        return list(map(Row._make, zip(*parts, strict=False)))

    def take(self, indices: Indices) -> "Entries":
        """Only these entries, in this order and in memory of their own."""
        names, offsets = take_bytes(self.names, self.offsets, indices)
        return replace(
            self,
            names=names,
            offsets=offsets,
            lines=self.lines[indices],
            label=self.label and self.label.take(indices),
            columns={title: column.take(indices) for title, column in self.columns.items()},
            attached={title: column.take(indices) for title, column in self.attached.items()},
            keys=self.keys and self.keys.take(indices),
            groups=self.groups and self.groups.take(indices),
            folds=self.folds and self.folds.take(indices),
            spans=None if self.spans is None else self.spans[indices],
            left_out=0,
            faults=self.faults and self.faults._replace(codes=self.faults.codes[indices]),
        )

    def spread(self, limit: int) -> Indices:
        """Indices from all over the list, the first among them, and the same on every call."""
        if len(self) <= limit:
            return np.arange(len(self), dtype=np.uint32)
        # Unlike a fixed stride, golden-ratio steps do not alias with a periodic list.
        steps = (np.arange(limit) * 0.6180339887 % 1 * len(self)).astype(np.uint32)
        return distinct(steps)

    def fingerprint(self) -> dict[str, int | str]:
        """The same for the same names and labels, however the list was saved."""
        faults, cells = self.faults, filter(None, (*self.others.values(), self.groups, self.folds))
        parts = chain(
            [self.names],
            self.label.content() if self.label else [self.main_classes],
            [faults.mask] if faults and faults.codes.any() else (),
            *(column.content() for column in cells),
        )
        digest = xxhash.xxh3_64()
        for part in parts:
            digest.update(part.ravel().data if isinstance(part, np.ndarray) else part)
        return {"images": len(self), "checksum": digest.hexdigest()}


def place(origin: str, unit: str, number: int | str) -> str:
    """A position for a message, such as `list.txt:3` or `labels.parquet: row 3`."""
    if unit == "line":
        return f"{origin}:{number}"
    return f"{origin}: {unit} {number}" if unit else origin


def random_runs(order: Indices, run: int) -> Indices:
    """Runs of neighbours in a random order, so that any prefix is a fair sample."""
    starts = np.random.default_rng().permutation(np.arange(0, len(order), run))
    places = (starts[: _MAX_RANDOM_ROWS // run, None] + np.arange(run)).ravel()
    chosen: Indices = order[places[places < len(order)]]
    return chosen


def _name_offsets(names: bytes | bytearray) -> NDArray[np.int64]:
    offsets = np.zeros(names.count(0) + 1, np.int64)
    packed, found = np.frombuffer(names, np.uint8), 1
    for start in range(0, len(packed), _SCAN_BYTES):
        ends = np.flatnonzero(packed[start : start + _SCAN_BYTES] == 0)
        offsets[found : found + len(ends)] = ends + (start + 1)
        found += len(ends)
    return offsets


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """As `np.unique`, which without counts would import `numpy.ma` at every start."""
    return np.unique(values, return_counts=True)[0]
