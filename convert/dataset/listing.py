"""A dataset's names, labels, boxes and columns as entries, as if they had come from a list."""

import contextlib
from array import array
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.columns import (
    BoxColumn,
    ClassColumn,
    ColumnsBuilder,
    Indices,
    LabelColumn,
    ScalarColumn,
    ScalarsBuilder,
    TagColumn,
    VectorColumn,
    VectorsBuilder,
)
from convert.dataset.classes import UNLABELLED, Numbering, Survey
from convert.dataset.fields import FieldsBuilder
from convert.dataset.records import RecordError, Records
from convert.entries import MAX_IMAGES, MAX_NAME_BYTES, NO_LABEL, Entries, Faults
from convert.errors import ConvertError
from convert.fields import Boxes, Class, Label, Tags, Vector
from convert.formats.manifest import Manifest
from convert.formats.record import Labels

_TYPES_SAMPLED = 15
_NOTHING, _NUMBER, _NAME, _VALUES, _BOXES, _DAMAGE = range(6)
"""What a record has for a label."""


class Listing(NamedTuple):
    """An entry's line is its record's position plus 1. A damaged record has an entry too."""

    entries: Entries
    unread: Mapping[str, str]
    """The fields that it lacks. With each comes the reason, unless it was not wanted."""


def check_count(records: Records) -> None:
    if not 0 < (count := len(records)) <= MAX_IMAGES:
        origin = text.show(records.info.path)
        raise ConvertError(f"{origin} holds {count:,} records, and not 1 to {MAX_IMAGES:,}.")


def _is_exact(content: Manifest) -> bool:
    """Neither an older release nor `merge` says whether several labels are tags."""
    is_vague = bool(content.defaults_of or content.merged_from)
    return not (is_vague and isinstance(content.schema.label, Vector))


def list_names(records: Records) -> Entries | None:
    """Entries without labels. None if a part of them might get other types of field than all."""
    content, has_label_store = records.info.manifest, records.info.stores[0].labels
    if not (_is_exact(content) if content else records.has_known_fields and not has_label_store):
        return None
    names = _Names(records)
    for index in range(len(records)):
        try:
            names.add(index, records.read(index, lambda reader, at: reader.name(at)))
        except RecordError:
            names.add(index, b"")
    return Entries.pack(text.show(records.info.path), names.packed, None, unit="record")


def list_records(
    records: Records,
    wants: Callable[[str], bool] = lambda _: True,
    among: Indices | None = None,
    texts: Container[str] = (),
) -> Listing:
    """Of all records, or of those at the positions `among`. For the others, see `FieldsBuilder`."""
    check_count(records)
    positions = np.arange(len(records), dtype=np.uint32) if among is None else among
    builder, survey = (
        _ListingBuilder(records, FieldsBuilder(records, wants, texts)),
        Survey(records),
    )
    for index in positions.data:
        builder.add(index, survey.read(records, index))
    records.release()
    return builder.build(positions, survey.numbering())


class _ListingBuilder:
    """Collects the records' labels in arrays. Classes are numbered once all have been seen."""

    def __init__(self, records: Records, fields: FieldsBuilder) -> None:
        self._records, self._origin = records, text.show(records.info.path)
        # In ours, only a damaged record lacks its label.
        self._no_label = 0 if records.info.manifest else UNLABELLED
        self._names, self._labels, self._kinds = _Names(records), array("i"), bytearray()
        self._classes: dict[tuple[int | None, str], int] = {}
        """A provisional number for each pair of a label and a class name."""
        self._vectors: VectorsBuilder | None = None
        self._box_ends, self._box_edges, self._box_labels = array("q", [0]), array("d"), array("i")
        self._box_classes: dict[str, int] = {}
        self._box_members, self._fields = ColumnsBuilder(), fields

    def add(self, index: int, found: Labels | None) -> None:
        name, label, class_name, values, rects, fields = found or Labels(b"")
        self._names.add(index, name)
        if label is not None and not -(2**31) <= label < 2**31:
            raise self._records.fault(index, "its label does not fit in 32 bits")
        kind = _DAMAGE if found is None else _NOTHING if label is None else _NUMBER
        if values or self._vectors:
            self._add_values(index, values)
        if values:
            kind = _VALUES
        elif rects is not None:
            kind, known = _BOXES, self._box_classes
            for rect in rects:
                self._box_labels.append(known.setdefault(rect.label, len(known)))
                self._box_edges.extend(rect.edges)
                self._box_members.add(dict(rect.more))
        elif class_name is not None:
            kind, label = _NAME, self._classes.setdefault((label, class_name), len(self._classes))
        self._labels.append(label or 0)
        self._kinds.append(kind)
        self._box_ends.append(len(self._box_labels))
        self._fields.add(index, fields)

    def build(self, positions: Indices, numbering: Numbering) -> Listing:
        kinds, content = np.frombuffer(self._kinds, np.uint8), self._records.info.manifest
        field = content.schema.label if content and _is_exact(content) else self._inferred(kinds)
        label: LabelColumn | None = None
        has_label = (kinds == _NUMBER) | (kinds == _NAME)
        if isinstance(field, Boxes):
            label, has_label = self._box_column(numbering), np.ones(len(kinds), np.bool_)
        elif isinstance(field, Vector):
            label, has_label = self._vector_column(field).named(numbering.names), kinds == _VALUES
        elif field:
            labels = np.array(self._labels, np.int32)
            table = np.array([numbering.number(*pair) for pair in self._classes], np.int32)
            labels[kinds == _NAME] = table[labels[kinds == _NAME]]
            labels[~has_label] = self._no_label
            label = ClassColumn(labels).named(numbering.names)
        gaps = ~has_label & (kinds != _DAMAGE)
        for own in self._records.split_ranges():  # A split with no labels at all is kept, as -1.
            inside = slice(*np.searchsorted(positions, (own.start, own.stop)))
            gaps[inside] &= has_label[inside].any()
        entries = Entries.pack(
            self._origin,
            self._names.packed,
            label,
            positions + 1,
            folds=_folds(self._records, positions),
            unit="record",
            faults=Faults.where(gaps, NO_LABEL),
        )
        return Listing(self._fields.complete(entries), self._fields.unread)

    def _inferred(self, kinds: NDArray[np.uint8]) -> Label | None:
        """The type of label, where no schema gives it."""
        with_class = np.count_nonzero((kinds == _NUMBER) | (kinds == _NAME))
        # Some of ImageNet's records have boxes too, so boxes alone may mean a missing label.
        if np.count_nonzero(kinds == _BOXES) > with_class:
            return Boxes()
        if self._vectors:
            return self._vectors.build().field
        return Class() if with_class else None

    def _started_vectors(self, width: int) -> VectorsBuilder:
        """With a row for each record before the first that has values."""
        vectors = VectorsBuilder(width)
        for _ in self._kinds:
            vectors.add([self._no_label] * width)
        return vectors

    def _add_values(self, index: int, values: tuple[float, ...]) -> None:
        self._vectors = self._vectors or self._started_vectors(len(values))
        width = self._vectors.length
        if values and (len(values) != width or not np.isfinite(values).all()):
            raise self._records.fault(index, f"it lacks some of its {width} labels")
        self._vectors.add(values or [self._no_label] * width)

    def _vector_column(self, field: Vector) -> LabelColumn:
        built = (self._vectors or self._started_vectors(field.length)).build()
        if isinstance(built, TagColumn) and isinstance(field, Tags):
            return built
        rows = built.rows
        if isinstance(field, Tags):
            owners, tags = rows.nonzero()
            return TagColumn.of(owners, tags, len(rows), field.length)
        # A Datum's own label is exact, where the float that repeats it may be rounded.
        firsts = np.array(self._labels, np.int32)
        is_repeated = (firsts.astype(np.float32) == rows[:, 0]).all()
        return VectorColumn(rows, field, firsts if is_repeated else None)

    def _box_column(self, numbering: Numbering) -> BoxColumn:
        if unknown := [name for name in self._box_classes if name not in numbering.number_of]:
            numbering = Numbering.of([*numbering.names, *unknown], keeps_numbers=False)
        table = np.array([numbering.number_of[name] for name in self._box_classes], np.int32)
        edges = np.array(self._box_edges).reshape(-1, 4)
        frames = np.zeros((len(self._labels), 2), np.int32)
        labels = table[np.array(self._box_labels, np.int32)]
        boxes = BoxColumn.of(np.array(self._box_ends), labels, edges, frames).named(numbering.names)
        members, content = self._box_members.build(), self._records.info.manifest
        if content and isinstance(own := content.schema.label, Boxes):  # Even without any box.
            empty = ScalarsBuilder().build()
            members = {t: replace(members.get(t, empty), field=field) for t, field in own.members}
        return boxes.with_members(members)


def _folds(records: Records, positions: Indices) -> ScalarColumn | None:
    """Beside named splits, shards without a name have none, which is an error if they are kept."""
    if not records.splits:
        return None
    ranges = records.split_ranges()
    names = (records.store_at(own.start).split if own else None for own in ranges)
    counts = np.diff(np.searchsorted(positions, [0, *(own.stop for own in ranges)]))
    return ScalarColumn.of_runs(zip(names, counts.tolist(), strict=True))


class _Names:
    """The records' names, end to end. A record that has none is named by its position."""

    def __init__(self, records: Records) -> None:
        self._records, self.packed = records, bytearray()

    def add(self, index: int, name: bytes) -> None:
        name = name.replace(b"\0", b"_")[-MAX_NAME_BYTES:]
        self.packed += (name or b"%08d.%b" % (index, self._extension)) + b"\0"

    @cached_property
    def _extension(self) -> bytes:
        """That of most of the first files."""
        records, is_jpeg = self._records, []
        sampled = 0 if records.info.format.holds_pixels else min(len(records), _TYPES_SAMPLED)
        for index in range(sampled):
            with contextlib.suppress(RecordError):
                is_jpeg.append(bytes(records.image(index).file or b"").startswith(b"\xff\xd8"))
        return b"jpg" if is_jpeg and 2 * sum(is_jpeg) >= len(is_jpeg) else b"png"
