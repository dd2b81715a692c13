"""skipped.tsv: the images that a run left out, and why. It can be read back as a list."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterable

import numpy as np

from convert import text
from convert.entries import NO_LABEL, Entries, Faults, Row
from convert.errors import ConvertError
from convert.fields import Label
from convert.labels.builder import EntriesBuilder
from convert.labels.numbers import fields
from convert.labels.rules import Rules
from convert.labels.textfile import as_name, raw

HEADER = b"name\tlabel\tline\treason\n"
# A spreadsheet would run such a name as a formula. With "./" before it, it names the same file.
_FORMULA = re.compile(r"(\./)*[=+\-@\t\r]")


def format_rows(skips: Iterable[tuple[Row, str]], label: Label | None) -> bytes:
    lines = []
    for row, reason in skips:
        name = text.without_secrets(as_name(row.name))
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


def _label_cell(row: Row, label: Label) -> str:
    numbers = label.numbers(row.values[0])
    if row.fault and (row.fault == NO_LABEL or set(numbers) == {-1}):
        return ""
    return " ".join(repr(number).removesuffix(".0") for number in numbers)


def read_skipped(content: bytes, origin: str, rules: Rules) -> Entries:
    """Its labels are numbers already, even where the classes have numerals for names."""
    if b"\0" in content:
        raise ConvertError(f"{origin}: this is binary data, not text.")
    if content.startswith(HEADER):  # Its lines end in LF, so a CR without one is part of a name.
        content = re.sub(rb"\r(?!\n)", b"\0", content)
    reader, rows = csv.reader(io.StringIO(as_name(content), newline=""), "excel-tab"), []
    try:
        for cells in reader:
            if any(cells) and cells[:2] != ["name", "label"]:
                name, label = (*cells, "")[:2]
                name = name.removeprefix("./") if _FORMULA.match(name) else name
                rows.append((raw(name.replace("\0", "\r")), fields(raw(label)), reader.line_num))
    except csv.Error as error:
        raise ConvertError(f"{origin}:{reader.line_num}: {error}.") from None
    if not rows:
        raise ConvertError(f"{origin}: the list names no images, as none was skipped.")
    builder = EntriesBuilder(origin, Rules(None, rules.multi_label))
    no_class = [b"-1"] * max(len(labels) for _, labels, _ in rows)
    for image, labels, line in rows:
        builder.add(image, labels or no_class, line)
    bare = np.array([bool(no_class) and not labels for _, labels, _ in rows])
    entries = dataclasses.replace(builder.entries(), faults=Faults.where(bare, NO_LABEL))
    return entries.with_classes(rules.classes.names) if rules.classes else entries
