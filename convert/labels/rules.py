"""What a label's text means, and entries gathered from such texts one at a time."""

import ast
import contextlib
import dataclasses
import json
import math
import re
import shlex
from array import array
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import count

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.column_builders import VectorsBuilder
from convert.columns import ClassColumn, LabelColumn, TagColumn
from convert.entries import MAX_IMAGES, Entries
from convert.errors import ConvertError, UsageError
from convert.labels.classes import Classes, class_name, sorted_classes
from convert.labels.lines import INTEGER, NUMBER, LineError, fields
from convert.labels.textfile import as_text
from convert.options import ColumnName

WHOLE_CELLS = b"\0"
"""As the separator of tags: each cell is one tag."""
MISSING = frozenset((b"NaN", b"nan", b"NAN", b"<NA>", b"#N/A"))
"""What pandas, NumPy and spreadsheets write for an empty cell."""
_THOUSANDS = re.compile(rb"[+-]?[1-9][0-9]{0,2}\.000")
_WHOLE = re.compile(rb"([+-]?[0-9]+)[.,]0{1,2}")
_QUOTED_OR_BARE = re.compile(r"""\s*(?:("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|([^,]+))""")
_MAX_TAG_VALUES = 2_000_000_000
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NUMBERS = re.compile(rb"[-+0-9.eE \t,;]*[0-9][0-9.]*")


@dataclasses.dataclass(frozen=True)
class Rules:
    """What the job says about labels."""

    classes: Classes | None = None
    multi_label: bool = False
    tags: bytes | None = None
    """The separator that --tags gives."""
    columns: Mapping[str, tuple[ColumnName, ...]] = dataclasses.field(default_factory=dict)
    """The columns that each option, such as --keep, names."""
    box_format: str = "xyxy"
    stored: Classes | None = None
    """The classes by whose numbers a table gives its labels, if it names them itself."""
    box_format_given: bool = False
    draws_splits: bool = False
    """Whether --split divides the images, with no column to group or to split them by."""
    may_skip: bool = False
    """Whether --max-skipped is given."""
    retry_seconds: float = 30
    holds_boxes: bool = True

    def refuse_columns(self, origin: str, kind: str, but: Collection[str] = ()) -> None:
        """For a source that is not a table."""
        for option in (*self.columns, *(["--tags"] if self.tags else [])):
            if option not in but:
                raise UsageError(
                    f"{option} needs a table as LIST, and {origin} is {kind}. Drop {option}, or "
                    "give a CSV, JSON Lines or Parquet file."
                )

    def single(self, label: bytes) -> int:
        classes = self.classes
        if not classes:
            return _integer_label(label)
        if self.stored and _NUMBERS.fullmatch(label):
            number = self.stored.numbered(_integer_label(label))
            return -1 if number < 0 else classes.named(self.stored.names[number])
        name = class_name(label)
        if (found := classes.find(name)) is not None:
            return found
        if _NUMBERS.fullmatch(label) and (classes.numerals < len(classes.names) or label == b"-1"):
            return classes.numbered(_integer_label(label))
        for separator in "|;, ":
            if separator in name and all(part.strip() in classes for part in name.split(separator)):
                raise LineError(
                    f"the label '{text.show(name[:200])}' is several classes. To keep them all, "
                    f"add --tags {shlex.quote(separator)}"
                )
        return classes.named(name)

    def value(self, label: bytes) -> float:
        if self.classes and (self.stored or self.classes.numerals or not NUMBER.fullmatch(label)):
            return self.single(label)
        if not NUMBER.fullmatch(label):
            raise LineError(
                f"the label '{text.show(label[:60])}' is not a number. For tags, add --tags with "
                "their separator. For names of classes, list them in a file given as --classes. "
                "To leave this column out, name the others with --label-column"
            )
        if math.fabs(value := float(label)) > _FLOAT32_MAX:
            raise LineError(f"the label {text.show(label[:60])} does not fit in 32 bits")
        return value


def _integer_label(label: bytes) -> int:
    shown = text.show(label[:60])
    if INTEGER.fullmatch(label):
        if len(label) > 60 or not -(2**31) <= int(label) < 2**31:
            raise LineError(f"the label {shown} does not fit in 32 bits")
        return int(label)
    if NUMBER.fullmatch(label):
        if _THOUSANDS.fullmatch(label):
            raise LineError(f"the point in '{shown}' may separate thousands. Write it without one")
        if (value := float(label)).is_integer():
            return _integer_label(b"%d" % value)
        raise LineError(f"the label '{shown}' is not an integer. For fractions, add --multi-label")
    if all(map(NUMBER.fullmatch, fields(label))):
        raise _several_labels(label, next((gap for gap in (b",", b";") if gap in label), b" "))
    if all(map(INTEGER.fullmatch, label.split(b"|"))):
        raise LineError(f"the label '{shown}' is several tags. To keep them all, add --tags '|'")
    raise LineError(
        f"the label '{shown}' is not an integer. If it is a class's name, list the classes in a "
        "file, and give that as --classes"
    )


def _several_labels(labels: bytes, separator: bytes = b"") -> LineError:
    advice = "To take one, add --label-column with its column's number"
    if len(fields(labels)) in (4, 5) and not separator:
        advice += ". For a box, name its four columns with --box-columns"
    if separator:
        advice = f"If they are tags, add --tags {shlex.quote(separator.decode())} instead"
    return LineError(
        f"there are several labels ({text.show(labels[:60])}), and a record holds one. "
        f"To keep them all, add --multi-label. {advice}"
    )


def no_images(origin: str) -> ConvertError:
    return ConvertError(f"{origin}: the list names no images.")


def too_long(origin: str, unit: str = "line") -> ConvertError:
    return ConvertError(
        f"{origin}: the list is past the limit of {MAX_IMAGES:,} {unit}s. Split it."
    )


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
    for parse in (json.loads, ast.literal_eval) if "\\" in quoted else ():
        with contextlib.suppress(ValueError, SyntaxError):
            return str(parse(quoted))
    return quoted[1:-1]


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
        if separator := self._rules.tags:
            tags = [tag for label in labels for tag in _tags(label, separator)]
            self._ids.extend(map(self._label_ids.__getitem__, tags))
            self._owners.extend([len(self._lines)] * len(tags))
        else:
            try:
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
            raise _several_labels(b" ".join(labels))
        if not self._lines:
            self._width = len(labels)
        elif len(labels) != self._width:
            if len(labels) + self._width == 1:
                here, there = ("a", "none") if labels else ("no", "one")
                raise LineError(
                    f"it has {here} label, but {self._unit} {self._lines[0]} has {there}. Give "
                    "each image a label, or -1 for no class"
                )
            advice = ", unless they are tags: then add --tags with their separator"
            raise LineError(
                f"it has {text.count(len(labels), 'label')}, but {self._unit} {self._lines[0]} has "
                f"{self._width}. Every image needs the same number"
                + (advice if self._rules.multi_label else "")
            )

    def entries(self, allow_names: bool = False, declared: Collection[str] = ()) -> Entries:
        """With `allow_names`, labels that are words need no --classes. Those that are `declared`
        get a number even if no image has them."""
        if not self._lines:
            raise no_images(self._origin)
        label: LabelColumn | None = None
        classes = self._rules.classes
        if self._rules.tags:
            label, classes = self._tag_column(declared)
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

    def _tag_column(self, declared: Collection[str]) -> tuple[TagColumn, Classes]:
        tags, classes = list(self._label_ids), self._rules.classes
        if all(map(NUMBER.fullmatch, tags)):
            tags = self._without_zero_fractions(tags)
        if not classes:
            if not tags:
                raise ConvertError(
                    f"{self._origin} has no tags. Name their column with --label-column."
                )
            every = [
                tag for cell in declared for tag in _tags(cell.encode(), self._rules.tags or b"")
            ]
            classes = sorted_classes(map(class_name, tags + every), self._origin)
        if len(self._lines) * len(classes.names) > _MAX_TAG_VALUES:
            raise ConvertError(
                f"{self._origin}: {len(self._lines):,} images with a value for each of "
                f"{len(classes.names):,} tags are past the limit of {_MAX_TAG_VALUES:,} values. "
                "Split the list, or store the column as it is, with --keep."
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
            labels = [label[:-4] if _THOUSANDS.fullmatch(label) else label for label in labels]
        if allow_names:
            labels = self._without_zero_fractions(labels)
        if allow_names and not classes:
            uses = np.bincount(self._ids) * [label != b"-1" for label in labels]
            numeric = [bool(_NUMBERS.fullmatch(label)) for label in labels]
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
