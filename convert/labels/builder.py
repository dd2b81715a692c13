"""Entries, gathered one at a time from the texts of their names and labels."""

import operator
import re
from array import array
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.columns import ClassColumn, LabelColumn, TagColumn, VectorsBuilder
from convert.entries import MAX_IMAGES, Entries
from convert.errors import ConvertError, doubt
from convert.fields import Vector
from convert.labels.classes import Classes, class_name, sorted_classes
from convert.labels.errors import LineError, no_images, too_long
from convert.labels.numbers import NUMBER
from convert.labels.rules import NUMBERS, THOUSANDS, Rules, several_labels
from convert.labels.textfile import as_text, parse_literal
from convert.names import plain_name, plain_names

WHOLE_CELLS = b"\0"
"""As the separator of tags: each cell is one tag."""
_WHOLE = re.compile(rb"([+-]?[0-9]+)[.,]0{1,2}")
_QUOTED_OR_BARE = re.compile(r"""\s*(?:("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|([^,]+))""")
_MAX_TAG_VALUES = 2_000_000_000


def _tags(cell: bytes, separator: bytes) -> list[bytes]:
    """A cell may also be a list, as JSON, Python or NumPy writes one."""
    whole = as_text(cell).strip()
    gap = None if separator == b" " else as_text(separator)  # None is any kind of space.
    parts = whole.split(gap)
    if whole.startswith("[") and whole.endswith("]") and separator != WHOLE_CELLS:
        parts = []
        for quoted, bare in _QUOTED_OR_BARE.findall(whole[1:-1]):
            numbers = all(NUMBER.fullmatch(part.encode()) for part in bare.split())
            parts += [_unescaped(quoted)] if quoted else bare.split() if numbers else [bare]
    return [tag.encode(errors="backslashreplace") for part in parts if (tag := part.strip())]


def _unescaped(quoted: str) -> str:
    return str(parse_literal(quoted, quoted[1:-1])) if "\\" in quoted else quoted[1:-1]


class EntriesBuilder:
    """A single label is judged at the end, when it is known whether the source uses names."""

    def __init__(self, origin: str, rules: Rules, unit: str = "line") -> None:
        self._origin, self._rules, self._unit = origin, rules, unit
        self._names, self._lines = bytearray(), array("I")
        self._label_ids: dict[bytes, int] = defaultdict(count().__next__)
        """A number for each distinct text of a label. `_ids` has one for each use."""
        self._ids = array("i")
        self._vectors: VectorsBuilder | None = None
        self._owners = array("I")
        """Under --tags, the entry that has each of `_ids`."""
        self._width = 0

    def add(self, name: bytes, labels: list[bytes], line: int) -> None:
        try:
            if separator := self._rules.tags:
                tags = [tag for label in labels for tag in _tags(label, separator)]
                self._ids.extend(map(self._label_ids.__getitem__, tags))
                self._owners.extend([len(self._lines)] * len(tags))
            else:
                self._check_count(labels)
                if self._rules.multi_label and labels:
                    self._vectors = self._vectors or VectorsBuilder(len(labels))
                    self._vectors.add(list(map(self._rules.value, labels)))
                elif labels:
                    self._ids.append(self._label_ids[labels[0]])
        except LineError as error:
            raise error.at(self._origin, line, self._unit) from None
        self._append([name], [line])

    def extend(self, names: list[bytes], labels: list[bytes] | None, lines: Sequence[int]) -> None:
        """Many entries at once, with a single label each or with none."""
        self.add(names[0], labels[:1] if labels else [], lines[0])
        self._ids.fromlist(list(map(self._label_ids.__getitem__, (labels or [])[1:])))
        self._append(names[1:], lines[1:])

    def _append(self, names: list[bytes], lines: Sequence[int]) -> None:
        self._names += b"\0".join([*names, b""])
        self._lines.fromlist(list(lines))
        if len(self._lines) > MAX_IMAGES:
            raise too_long(self._origin)

    def _check_count(self, labels: list[bytes]) -> None:
        if len(labels) > 1 and not self._rules.multi_label:
            raise several_labels(b",".join(labels), ",")
        if not self._lines:
            self._width = len(labels)
        elif len(labels) != self._width:
            counts = len(labels), self._width
            own, first = (text.count(n, "label") if n else "no label" for n in counts)
            raise LineError(
                f"this image has {own}, but the one on {self._unit} {self._lines[0]} has {first}. "
                "Give them all the same number, with -1 for no class. For tags, add --tags"
            )

    def entries(self, allow_names: bool = False, declared: Collection[str] = ()) -> Entries:
        """With `allow_names`, labels that are words need no --classes. Those that are `declared`
        get a number even if no image has them."""
        if not self._lines:
            raise no_images(self._origin)
        label: LabelColumn | None = None
        classes = self._rules.classes
        if self._rules.tags:
            label, classes = self._tag_column(self._rules.tags, declared)
        elif self._vectors:
            label = self._vectors.build()
        elif self._width:
            labels, classes = self._single_labels(allow_names, declared)
            label = ClassColumn(labels)
        return Entries.pack(
            self._origin,
            self._names,
            label.named(classes.names) if label and classes else label,
            np.frombuffer(self._lines, np.uint32),
            unit=self._unit,
            classes_inferred=bool(classes and not self._rules.classes and not declared),
        )

    def _tag_column(self, separator: bytes, declared: Collection[str]) -> tuple[TagColumn, Classes]:
        tags, classes = list(self._label_ids), self._rules.classes
        if all(map(NUMBER.fullmatch, tags)):
            tags = self._without_zero_fractions(tags)
        if not classes and not tags:
            raise ConvertError(f"{self._origin} has no tags. Check --label-column.")
        if not classes:
            unused = (tag for cell in declared for tag in _tags(cell.encode(), separator))
            classes = sorted_classes(map(class_name, [*tags, *unused]), self._origin)
        if len(self._lines) * len(classes.names) > _MAX_TAG_VALUES:
            raise ConvertError(
                f"{self._origin}: {len(self._lines):,} images times {len(classes.names):,} tags "
                f"are past the limit of {_MAX_TAG_VALUES:,}. Store the column with --keep instead."
            )
        numbers = self._numbered(tags, classes)
        tagged = numbers >= 0  # -1 is no class.
        owners = np.asarray(self._owners)[tagged]
        return TagColumn.of(owners, numbers[tagged], len(self._lines), len(classes.names)), classes

    def _single_labels(
        self, allow_names: bool, declared: Collection[str]
    ) -> tuple[NDArray[np.int32], Classes | None]:
        labels, classes = list(self._label_ids), self._rules.classes
        if not classes and all(b"." in label for label in labels):  # So the point is decimal.
            labels = [label[:-4] if THOUSANDS.fullmatch(label) else label for label in labels]
        if allow_names:
            labels = self._without_zero_fractions(labels)
        if allow_names and not classes:
            uses = np.bincount(self._ids) * [label != b"-1" for label in labels]
            numeric = [bool(NUMBERS.fullmatch(label)) for label in labels]
            # A few words among numbers are typos, and must not renumber all the classes.
            if 2 * uses[numeric].sum() < uses.sum():
                names = {*map(class_name, labels), *declared} - {"-1"}
                classes = sorted_classes(names, self._origin)
        return self._numbered(labels, classes), classes

    def _without_zero_fractions(self, labels: list[bytes]) -> list[bytes]:
        """3.0 is 3, unless a class has that very name."""
        named = () if self._rules.stored else self._rules.classes or ()
        return [
            whole[1]
            if (whole := _WHOLE.fullmatch(label)) and label.decode() not in named
            else label
            for label in labels
        ]

    def _numbered(self, labels: list[bytes], classes: Classes | None) -> NDArray[np.int32]:
        """The number for each of `_ids`."""
        numbers, ids = [], np.asarray(self._ids)
        rules = Rules(classes, stored=self._rules.stored)
        for index, label in enumerate(labels):
            try:
                numbers.append(rules.single(label))
            except LineError as error:
                at = int(np.argmax(ids == index))
                line = self._lines[self._owners[at] if self._owners else at]
                raise error.at(self._origin, line, self._unit) from None
        return np.array(numbers, np.int32).take(ids)


def refuse_two_classes(entries: Entries) -> Entries:
    """An image may stand on several rows, but each would be a record with its own label."""
    if not (label := entries.label) or (isinstance(label.field, Vector) and not entries.classes):
        return entries
    hashes = np.empty(len(entries), np.int64)
    for start, names in entries.name_batches():
        hashes[start : start + len(names)] = list(map(hash, plain_names(names)))
    ordered = np.sort(hashes)
    if not (ordered[1:] == ordered[:-1]).any():
        return entries
    order = np.argsort(hashes, kind="stable")
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1])
    firsts, seconds = order[repeats], order[repeats + 1]
    pairs = (label.values(own.astype(np.uint32)) for own in (firsts, seconds))
    differ = np.fromiter(map(operator.ne, *pairs), np.bool_)
    for second, first in sorted(zip(seconds[differ].data, firsts[differ].data, strict=True)):
        if plain_name(entries.name(first)) == plain_name(entries.name(second)):
            doubt(
                f"{entries.describe(second)} has another label on {entries.unit} "
                f"{entries.lines[first]}. Keep one of the two, or put its labels in one cell and "
                "add --tags with their separator."
            )
    return entries
