"""What the job says about labels, and what a label's text then means."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Collection, Mapping

import numpy as np

from convert import text
from convert.errors import UsageError
from convert.labels.classes import Classes, class_name
from convert.labels.errors import LineError
from convert.labels.numbers import INTEGER, NUMBER
from convert.options import ColumnName

THOUSANDS = re.compile(rb"[+-]?[1-9][0-9]{0,2}\.000")
NUMBERS = re.compile(rb"[-+0-9.eE \t,;]*[0-9][0-9.]*")
"""One or several."""
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class Rules:
    """What the job says about labels."""

    classes: Classes | None = None
    multi_label: bool = False
    tags: bytes | None = None
    """The separator that --tags gives."""
    columns: Mapping[str, tuple[ColumnName, ...]] = dataclasses.field(default_factory=dict)
    """The columns that each option, such as --keep, names."""
    box_format: str = "auto"
    stored: Classes | None = None
    """The classes by whose numbers a table gives its labels, if it names them itself."""
    draws_splits: bool = False
    """Whether --split divides the images, with no column to group or to split them by."""
    may_skip: bool = False
    """Whether --max-skipped is given."""
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Where the captions, the masks and the pairs come from, by their fields' names."""
    has_label: bool = True
    join_splits: bool = False
    finds_fields: bool = True
    """Whether fields that no option names are wanted, such as those of a metadata.jsonl."""
    finds_captions: bool = True

    def keep_word(self, is_title: Callable[[str], object] = lambda _: False) -> str | None:
        """If --keep is all or none, and that is no column's title."""
        word = next((w for w in ("all", "none") if self.columns.get("--keep") == (w,)), None)
        return None if word and is_title(word) else word

    def titles(self, option: str) -> list[str]:
        return list(map(str, self.columns.get(option, ())))

    def refuse_columns(self, origin: str, kind: str, but: Collection[str] = ()) -> None:
        """For a source that is not a table."""
        others = {
            "--tags": self.tags,
            "--box-format none": self.box_format == "none" and self.has_label,
        }
        for option in [*self.columns, *filter(others.get, others)]:
            if option not in but and not (option == "--keep" and self.keep_word()):
                raise UsageError(f"{option} needs a table as LIST, and {origin} is {kind}.")

    def single(self, label: bytes) -> int:
        classes = self.classes
        if not classes:
            return _integer_label(label)
        if self.stored and NUMBERS.fullmatch(label):
            number = self.stored.numbered(_integer_label(label))
            return -1 if number < 0 else classes.named(self.stored.names[number])
        name = class_name(label)
        if (found := classes.find(name)) is not None:
            return found
        if NUMBERS.fullmatch(label) and (classes.numerals < len(classes.names) or label == b"-1"):
            return classes.numbered(_integer_label(label))
        for gap in "|;, ":
            if gap in name and all(part.strip() in classes for part in name.split(gap)):
                raise several_labels(label, gap)
        return classes.named(name)

    def value(self, label: bytes) -> float:
        if self.classes and (self.stored or self.classes.numerals or not NUMBER.fullmatch(label)):
            return self.single(label)
        if not NUMBER.fullmatch(label):
            raise LineError(
                f"the label '{text.show(label[:60])}' is not a number. For tags, add --tags, and "
                "for class names, --classes. To leave its column out, use --label-column"
            )
        if abs(value := float(label)) > _FLOAT32_MAX:
            raise LineError(f"the label {text.show(label[:60])} does not fit in 32 bits")
        return value


def _integer_label(label: bytes) -> int:
    shown = text.show(label[:60])
    if INTEGER.fullmatch(label):
        if len(label) > 60 or not -(2**31) <= int(label) < 2**31:
            raise LineError(f"the label {shown} does not fit in 32 bits")
        return int(label)
    if NUMBER.fullmatch(label):
        if THOUSANDS.fullmatch(label):
            raise LineError(f"the point in '{shown}' may separate thousands. Write it without one")
        if (value := float(label)).is_integer():
            return _integer_label(b"%d" % value)
        raise LineError(f"the label '{shown}' is not an integer. For fractions, add --multi-label")
    for gap in "|;,\t ":
        if all(NUMBER.fullmatch(part.strip()) for part in label.split(gap.encode()) if part):
            raise several_labels(label, gap)
    raise LineError(f"the label '{shown}' is not an integer. For class names, add --classes FILE")


def several_labels(labels: bytes, gap: str) -> LineError:
    return LineError(
        f"there are several labels ({text.show(labels[:60])}), and a record holds one. Keep them "
        f"as numbers with --multi-label, as tags with --tags {shlex.quote(gap)}, or as a box with "
        "--box-columns. Or choose one column, as in --label-column 2"
    )
