"""A dataset's names, labels, boxes and columns as entries, as if they had come from a list."""

import contextlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.column import ColumnBuilder
from convert.dataset.classes import UNLABELLED, Numbering
from convert.dataset.records import RecordError, Records
from convert.entries import (
    MAX_IMAGES,
    MAX_NAME_BYTES,
    NO_LABEL,
    Boxes,
    Entries,
    Faults,
    first_labels,
)
from convert.errors import ConvertError
from convert.formats import cells
from convert.formats.record import Labels

_TYPES_SAMPLED = 15
_NOTHING, _NUMBER, _NAME, _VALUES, _BOXES, _DAMAGE = range(6)
"""What a record has for a label."""


class Listing(NamedTuple):
    """An entry's line is its record's position plus 1. A damaged record has an entry too."""

    entries: Entries
    examples: Mapping[str, Any]
    """A value of each field that is not the image, its name or its label."""


def check_count(records: Records) -> None:
    if not 0 < (count := len(records)) <= MAX_IMAGES:
        origin = text.show(records.info.path)
        raise ConvertError(f"{origin} holds {count:,} records, and not 1 to {MAX_IMAGES:,}.")


def list_records(records: Records, keep: Sequence[str] = ()) -> Listing:
    check_count(records)
    builder = _ListingBuilder(records, keep)
    for index, found in enumerate(records.scan()):
        builder.add(index, found)
    return builder.build()


def list_entries(records: Records, keep: Sequence[str] = ()) -> Entries:
    """For a caller that cannot skip a record."""
    entries = list_records(records, keep).entries
    if entries.faults:
        advice = "Convert the dataset first, which skips such records"
        raise records.fault(int(entries.faults.mask.argmax()), f"{NO_LABEL}. {advice}")
    return entries


class _ListingBuilder:
    """Collects the records' labels in arrays. Classes are numbered once all have been seen."""

    def __init__(self, records: Records, keep: Sequence[str]) -> None:
        self._records, self._origin = records, text.show(records.info.path)
        holds_files = records.info.format.shard_is == "file"
        self._suffix = ((holds_files and _image_type(records)) or "png").encode()
        """For the records that have no name."""
        self._names, self._labels, self._kinds = bytearray(), array("i"), bytearray()
        self._classes: dict[tuple[int | None, str], int] = {}
        """A provisional number for each pair of a label and a class name."""
        self._values: NDArray[np.float64] | None = None
        self._box_ends, self._box_edges, self._box_labels = array("q", [0]), array("d"), array("i")
        self._box_classes: dict[str, int] = {}
        self._columns = {title: ColumnBuilder() for title in keep}
        self._examples: dict[str, Any] = {}

    def add(self, index: int, found: Labels | None) -> None:
        name, label, class_name, values, rects, fields = found or Labels(b"")
        name = name.replace(b"\0", b"_")[-MAX_NAME_BYTES:] or b"%08d.%b" % (index, self._suffix)
        self._names += name + b"\0"
        if label is not None and not -(2**31) <= label < 2**31:
            raise self._records.fault(index, "its label does not fit in 32 bits")
        kind = _DAMAGE if found is None else _NOTHING if label is None else _NUMBER
        if values:
            kind = _VALUES
            self._add_values(index, values)
        elif rects is not None:
            kind, known = _BOXES, self._box_classes
            for rect in rects:
                self._box_labels.append(known.setdefault(rect.label, len(known)))
                self._box_edges.extend(rect[1:])
        elif class_name is not None:
            kind, label = _NAME, self._classes.setdefault((label, class_name), len(self._classes))
        self._labels.append(label or 0)
        self._kinds.append(kind)
        self._box_ends.append(len(self._box_labels))
        if fields or self._columns:
            self._add_fields(index, fields)

    def build(self) -> Listing:
        count, kinds = len(self._labels), np.frombuffer(self._kinds, np.uint8)
        numbering, labels, boxes = self._records.numbering, np.array(self._labels, np.int32), None
        has_label, unlabelled = (kinds == _NUMBER) | (kinds == _NAME), np.zeros(count, np.bool_)
        # Some of ImageNet's records have boxes too, so boxes alone may mean a missing label.
        if np.count_nonzero(kinds == _BOXES) > np.count_nonzero(has_label):
            boxes, numbering = self._boxes(numbering)
            labels = boxes.rarest_classes()
        elif self._values is not None:
            unlabelled = self._mark_unlabelled(self._values, kinds == _VALUES)
            # A Datum has a label of its own, which the 32-bit floats may have rounded.
            labels = labels if self._records.info.stores[0].labels else first_labels(self._values)
        elif has_label.any():
            table = np.array([numbering.number(*pair) for pair in self._classes], np.int32)
            labels[kinds == _NAME] = table[labels[kinds == _NAME]]
            unlabelled = self._mark_unlabelled(labels, has_label)
        labelled = bool(boxes or self._values is not None or has_label.any())
        unlabelled &= kinds != _DAMAGE
        lines = np.arange(1, count + 1, dtype=np.uint32)
        entries = replace(
            Entries.pack(self._origin, self._names, labels, lines, labelled),
            classes=(numbering.names or None) if labelled else None,
            values=self._values,
            boxes=boxes,
            columns={title: column.build() for title, column in self._columns.items()},
            faults=Faults.where(unlabelled, NO_LABEL),
        )
        return Listing(entries, self._examples)

    def _add_values(self, index: int, values: tuple[float, ...]) -> None:
        if self._values is None:
            self._values = np.zeros((len(self._records), len(values)))
        if len(values) != (width := self._values.shape[1]) or not np.isfinite(values).all():
            raise self._records.fault(index, f"it lacks some of its {width} labels")
        self._values[index] = values

    def _add_fields(self, index: int, fields: Mapping[str, Any]) -> None:
        for title, value in fields.items():
            if not self._examples.get(title):
                self._examples[title] = value
        for title, column in self._columns.items():
            if not isinstance(value := fields.get(title), str) and cells.is_binary(value):
                what = (
                    "an image"
                    if cells.is_image(value)
                    else "binary data, or text that is not UTF-8"
                )
                raise self._records.fault(
                    index, f"its {text.show(title)} is {what}, which --keep cannot store"
                )
            column.add(value)

    def _mark_unlabelled(
        self, labels: NDArray[Any], has_label: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Returns the records to skip. A split without any labels is kept, with -1 for each."""
        gaps = ~has_label
        if not self._records.info.manifest:  # In ours, such a record is damaged.
            labels[gaps] = UNLABELLED
        for own in self._records.parts():
            if not has_label[own.start : own.stop].any():
                gaps[own.start : own.stop] = False
        return gaps

    def _boxes(self, numbering: Numbering) -> tuple[Boxes, Numbering]:
        if unknown := [name for name in self._box_classes if name not in numbering.number_of]:
            numbering = Numbering.of([*numbering.names, *unknown], keeps_numbers=False)
        table = np.array([numbering.number_of[name] for name in self._box_classes], np.int32)
        edges = np.array(self._box_edges).reshape(-1, 4)
        frames = np.zeros((len(self._labels), 2), np.int32)
        labels = table[np.array(self._box_labels, np.int32)]
        return Boxes(np.array(self._box_ends), edges, labels, frames), numbering


def _image_type(records: Records) -> str:
    """The type of most of the first files, or "" for raw pixels."""
    is_jpeg = []
    for index in range(min(len(records), _TYPES_SAMPLED)):
        with contextlib.suppress(RecordError):
            if (file := records.image(index).file) is not None:
                is_jpeg.append(file[:2] == b"\xff\xd8")
    if not is_jpeg:
        return ""
    return "jpg" if 2 * sum(is_jpeg) >= len(is_jpeg) else "png"
