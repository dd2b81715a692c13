"""skipped.tsv: the images that a run left out, and why. It can be read back as a list."""

import csv
import dataclasses
import re
from collections.abc import Iterable

import numpy as np

from convert import text
from convert.entries import NO_LABEL, Entries, Faults, Row
from convert.errors import ConvertError
from convert.fields import Label
from convert.labels.lines import LineError, fields
from convert.labels.rules import EntriesBuilder, Rules
from convert.labels.textfile import decoded_lines, raw

HEADER = b"name\tlabel\tline\treason\n"
# A spreadsheet would run such a name as a formula. With "./" before it, it names the same file.
_FORMULA = re.compile(r"(\./)*[=+\-@\t\r]")


def format_rows(skips: Iterable[tuple[Row, str]], label: Label | None) -> bytes:
    lines = []
    for row, reason in skips:
        name = text.without_secrets(row.name.decode("utf-8", "surrogateescape"))
        name = "./" + name if _FORMULA.match(name) else name
        cells = (
            name,
            _label_cell(row, label) if label else "",
            str(row.line),
            " ".join(reason.split()),
        )
        lines.append("\t".join(map(_quoted, cells)) + "\n")
    return raw("".join(lines))


def _quoted(cell: str) -> str:
    """Before Python 3.13, the csv module leaves a carriage return bare."""
    return '"' + cell.replace('"', '""') + '"' if re.search('[\t\n\r"\ufeff]', cell) else cell


def as_written(content: bytes) -> list[tuple[int, bytes]]:
    """Blocks of a file that still ends its lines in LF, so that any CR in it is part of a name.

    A NUL stands in for each CR, which the csv module would take for the end of a line.
    """
    return [(1, content.replace(b"\r", b"\0"))]


def _label_cell(row: Row, label: Label) -> str:
    numbers = label.numbers(row.values[0])
    if row.fault and (row.fault == NO_LABEL or set(numbers) == {-1}):
        return ""
    return " ".join(repr(number).removesuffix(".0") for number in numbers)


def parse_skipped(blocks: Iterable[tuple[int, bytes]], origin: str, rules: Rules) -> Entries:
    """Its labels are numbers already, even where the classes have numerals for names."""
    reader = csv.reader(decoded_lines(blocks), "excel-tab")
    builder, rows = EntriesBuilder(origin, Rules(None, rules.multi_label)), []
    try:
        for cells in reader:
            if cells:
                cells[-1] = cells[-1].removesuffix("\0")
            cells = [cell.replace("\0", "\r") for cell in cells]
            if not any(cells) or cells[:2] == ["name", "label"]:
                continue
            name, label = (*cells, "")[:2]
            name = name.removeprefix("./") if _FORMULA.match(name) else name
            rows.append((raw(name), fields(raw(label)), reader.line_num))
    except csv.Error as error:
        raise ConvertError(f"{origin}:{reader.line_num}: {error}.") from None
    if not rows:
        raise ConvertError(f"{origin}: the list names no images, as none was skipped.")
    no_class = [b"-1"] * max(len(labels) for _, labels, _ in rows)
    for image, labels, line in rows:
        builder.add(image, labels or no_class, line)
    bare = np.array([bool(no_class) and not labels for _, labels, _ in rows])
    entries = dataclasses.replace(builder.entries(), faults=Faults.where(bare, NO_LABEL))
    if not (rules.classes and entries.label):
        return entries
    for index in (
        () if rules.multi_label else (entries.main_classes.argmin(), entries.main_classes.argmax())
    ):
        try:
            rules.classes.numbered(int(entries.main_classes[index]))
        except LineError as error:
            raise error.at(origin, int(entries.lines[index])) from None
    return entries.with_classes(rules.classes.names)
