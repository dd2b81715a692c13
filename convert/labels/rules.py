"""What a label's text means, and entries gathered from such texts one at a time."""

import dataclasses
import math
import re
from array import array

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.entries import MAX_IMAGES, Entries, first_labels
from convert.errors import ConvertError
from convert.labels.classes import Classes, class_name, sorted_classes
from convert.labels.lines import INTEGER, NUMBER, LineError, fields

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NUMBERS = re.compile(rb"[-+0-9.eE \t,;]*[0-9][0-9.]*")


@dataclasses.dataclass(frozen=True)
class Rules:
    """What the job says about labels."""

    classes: Classes | None = None
    multi_label: bool = False

    def single(self, label: bytes) -> int:
        classes = self.classes
        if not classes:
            return _integer_label(label)
        name = class_name(label)
        if (found := classes.find(name)) is not None:
            return found
        if _NUMBERS.fullmatch(label) and classes.numerals < len(classes.names):
            return classes.numbered(_integer_label(label))
        return classes.named(name)

    def value(self, label: bytes) -> float:
        if self.classes and (self.classes.numerals or not NUMBER.fullmatch(label)):
            return self.single(label)
        if not NUMBER.fullmatch(label):
            raise _not_a_number(label, "a number")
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
        raise LineError(f"the label '{shown}' is not an integer. For fractions, add --multi-label")
    if all(map(NUMBER.fullmatch, fields(label))):
        raise _several_labels(label)
    raise _not_a_number(label, "an integer")


def _several_labels(labels: bytes) -> LineError:
    return LineError(
        f"there are several labels ({text.show(labels[:60])}), and a record holds one. "
        "To keep them all, add --multi-label"
    )


def _not_a_number(label: bytes, wanted: str) -> LineError:
    return LineError(
        f"the label '{text.show(label[:60])}' is not {wanted}. If it is a class's name, list the "
        "classes in a file, and give that as --classes"
    )


def no_images(origin: str) -> ConvertError:
    return ConvertError(f"{origin}: the list names no images.")


def too_long(origin: str) -> ConvertError:
    return ConvertError(f"{origin}: the list is past the limit of {MAX_IMAGES:,} lines. Split it.")


class EntriesBuilder:
    """A single label is judged at the end, when it is known whether the source uses names."""

    def __init__(self, origin: str, rules: Rules) -> None:
        self._origin, self._rules = origin, rules
        self._names, self._lines = bytearray(), array("I")
        self._spellings: dict[bytes, int] = {}
        self._spelled, self._values = array("i"), array("d")
        self._width = 0

    def add(self, name: bytes, labels: list[bytes], line: int) -> None:
        try:
            self._check_count(labels)
            if self._rules.multi_label:
                self._values.extend(map(self._rules.value, labels))
            elif labels:
                self._spelled.append(self._spellings.setdefault(labels[0], len(self._spellings)))
        except LineError as error:
            raise error.at(self._origin, line) from None
        self._names += name + b"\0"
        self._lines.append(line)
        if len(self._lines) > MAX_IMAGES:
            raise too_long(self._origin)

    def _check_count(self, labels: list[bytes]) -> None:
        if len(labels) > 1 and not self._rules.multi_label:
            raise _several_labels(b" ".join(labels))
        if not self._lines:
            self._width = len(labels)
        elif len(labels) != self._width:
            raise LineError(
                f"it has {text.count(len(labels), 'label')}, but line {self._lines[0]} has "
                f"{self._width}. Every image needs the same number"
            )

    def entries(self, may_name: bool = False) -> Entries:
        """With `may_name`, labels that are words need no --classes."""
        if not self._lines:
            raise no_images(self._origin)
        lines = np.array(self._lines, np.uint32)
        labels, values, classes = np.zeros(len(lines), np.int32), None, self._rules.classes
        if self._values:
            values = np.array(self._values).reshape(len(lines), self._width)
            labels = first_labels(values)
        elif self._width:
            labels, classes = self._single_labels(may_name)
        return dataclasses.replace(
            Entries.pack(self._origin, self._names, labels, lines, self._width > 0),
            classes=classes.names if classes and self._width else None,
            values=values,
        )

    def _single_labels(self, may_name: bool) -> tuple[NDArray[np.int32], Classes | None]:
        spelled, classes = np.array(self._spelled, np.int32), self._rules.classes
        if may_name and not classes:
            numeric = np.array([bool(_NUMBERS.fullmatch(label)) for label in self._spellings])
            # A few words among numbers are slips, and must not renumber all the classes.
            if numeric[spelled].mean() < 0.5:
                classes = sorted_classes(map(class_name, self._spellings), self._origin)
        numbers, rules = [], Rules(classes)
        for index, label in enumerate(self._spellings):
            try:
                numbers.append(rules.single(label))
            except LineError as error:
                line = self._lines[int(np.argmax(spelled == index))]
                raise error.at(self._origin, line) from None
        return np.array(numbers, np.int32)[spelled], classes
