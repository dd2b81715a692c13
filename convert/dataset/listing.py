"""A dataset's names, labels, boxes and columns as entries, as if they had come from a list."""

import contextlib
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.column import ColumnBuilder
from convert.dataset.records import RELEASE_EVERY, RecordError, Records
from convert.entries import MAX_IMAGES, MAX_NAME_BYTES, Boxes, Entries, first_labels
from convert.errors import ConvertError, log
from convert.formats.image_files import unique_names
from convert.formats.record import Labels

_TYPES_SAMPLED = 15
_MAX_CLASSES = 1_000_000
_UNLABELLED = "unlabelled"


def list_entries(records: Records, keep: Sequence[str] = ()) -> Entries:
    """An entry's line is its record's position plus 1.

    A damaged record gets an entry too, and is skipped when its image is read.
    """
    if not 0 < (count := len(records)) <= MAX_IMAGES:
        origin = text.show(records.info.path)
        raise ConvertError(f"{origin} holds {count:,} records, and not 1 to {MAX_IMAGES:,}.")
    builder = _EntriesBuilder(records, keep)
    for index in range(count):
        try:
            found = records.labels(index)
        except RecordError:
            found = Labels(b"")
        builder.add(index, found)
        if index % RELEASE_EVERY == 0:
            records.release()
    records.release()
    return builder.build()


class _EntriesBuilder:
    """Collects the records' labels in arrays. Classes are numbered once all have been seen."""

    def __init__(self, records: Records, keep: Sequence[str]) -> None:
        self._records, self._origin = records, text.show(records.info.path)
        self._image_type = _image_type(records)
        holds_files = records.info.format.shard_is == "file"
        self._suffix = ((holds_files and self._image_type) or "png").encode()
        """For the records that have no name."""
        self._names, self._labels, self._lacks_label = bytearray(), array("i"), bytearray()
        classes = records.classes or ()
        if len(set(classes)) < len(classes):  # Only another program's file can repeat a name.
            classes = unique_names(classes)
        self._number_of = _numbered(classes)
        """The classes, in the order of their numbers."""
        self._name_of: dict[int, str] = {}
        """From records that have both a number and a class name."""
        self._provisional: dict[str, int] = {}
        """Numbers in order of appearance, for records that have only a class name."""
        self._has_numbers = self._has_boxes = False
        self._values: NDArray[np.float64] | None = None
        self._box_ends, self._box_edges, self._box_labels = array("q", [0]), array("d"), array("i")
        self._columns = {title: ColumnBuilder() for title in keep}

    def add(self, index: int, found: Labels) -> None:
        name, label, class_name, values, rects, cells = found
        name = name.replace(b"\0", b"_")[-MAX_NAME_BYTES:] or b"%08d.%b" % (index, self._suffix)
        self._names += name + b"\0"
        if label is not None:
            self._has_numbers = True
            if class_name is not None:
                self._name_of.setdefault(label, class_name)
        elif class_name is not None:
            label = self._provisional.setdefault(class_name, len(self._provisional))
        if self._provisional and self._has_numbers:
            raise self._records.fault(index, "the labels up to here mix numbers and names")
        try:
            self._labels.append(label or 0)
        except OverflowError:
            raise self._records.fault(index, "its label does not fit in 32 bits") from None
        self._lacks_label.append(label is None)
        if values:
            self._add_values(index, values)
        if rects is not None:
            self._has_boxes = True
            for rect in rects:
                self._box_labels.append(
                    self._number_of.setdefault(rect.label, len(self._number_of))
                )
                self._box_edges.extend(rect[1:])
        self._box_ends.append(len(self._box_labels))
        for title, column in self._columns.items():
            column.add(cells.get(title))

    def build(self) -> Entries:
        info, count = self._records.info, len(self._labels)
        labels, boxes = self._final_labels(), None
        labelled = self._has_numbers or bool(self._provisional) or self._values is not None
        if labelled and not info.manifest:
            labels[np.frombuffer(self._lacks_label, np.bool_)] = -1
        if self._has_boxes:
            edges, frames = np.array(self._box_edges).reshape(-1, 4), np.zeros((count, 2), np.int32)
            boxes = Boxes(np.array(self._box_ends), edges, np.array(self._box_labels), frames)
            labels = boxes.rarest_classes()
        elif self._values is not None:
            # A Datum has a label of its own, which the 32-bit floats may have rounded.
            labels = labels if info.stores[0].labels else first_labels(self._values)
        elif self._number_of and (missing := labels < 0).any():
            log.warning(
                f"{self._origin}: {missing.sum():,} records have no label, so they get "
                f"{_UNLABELLED!r}."
            )
            labels[missing] = self._number_of.setdefault(_UNLABELLED, len(self._number_of))
        lines = np.arange(1, count + 1, dtype=np.uint32)
        return replace(
            Entries.pack(self._origin, self._names, labels, lines, labelled or self._has_boxes),
            classes=tuple(self._number_of) or None,
            values=self._values,
            boxes=boxes,
            columns={title: column.build() for title, column in self._columns.items()},
            image_type=self._image_type,
        )

    def _add_values(self, index: int, values: tuple[float, ...]) -> None:
        if self._values is None:
            self._values = np.zeros((len(self._records), len(values)))
        if len(values) != (width := self._values.shape[1]) or not np.isfinite(values).all():
            raise self._records.fault(index, f"it lacks some of its {width} labels")
        self._values[index] = values

    def _final_labels(self) -> NDArray[np.int32]:
        """Also sets the classes, if only the records name them."""
        labels = np.array(self._labels, np.int32)
        if self._provisional:
            self._number_of = _numbered(sorted(self._provisional))
            return np.array([self._number_of[name] for name in self._provisional], np.int32)[labels]
        names, highest = self._name_of, int(labels.max())
        if names and not self._number_of and min(names) >= 0 and highest <= _MAX_CLASSES:
            classes = [names.get(number, str(number)) for number in range(highest + 1)]
            self._number_of = _numbered(unique_names(classes))
        return labels


def _numbered(classes: Sequence[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(classes)}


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
