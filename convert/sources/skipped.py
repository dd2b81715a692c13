"""skipped.tsv: the images that a run left out, and why. It can be read back as a list."""

import csv
import io
import re
from collections.abc import Iterable

import numpy as np

from convert.entries import Entries, Row
from convert.errors import ConvertError
from convert.sources.lines import LineError, integer_label

HEADER = b"name\tlabel\tline\treason\n"
# A spreadsheet would run such a name as a formula. With "./" before it, it names the same file.
_FORMULA = re.compile(r"(\./)*[=+\-@\t\r]")


def format_rows(skips: Iterable[tuple[Row, str]], labelled: bool) -> bytes:
    table = io.StringIO()
    writer = csv.writer(table, "excel-tab", lineterminator="\n")
    for row, reason in skips:
        name = row.name.decode("utf-8", "surrogateescape")
        name = "./" + name if _FORMULA.match(name) else name
        writer.writerow([name, row.label if labelled else "", row.line, " ".join(reason.split())])
    return table.getvalue().encode("utf-8", "surrogateescape")


def parse_skipped(blocks: Iterable[tuple[int, bytes]], origin: str) -> Entries:
    content = b"".join(block for _, block in blocks).decode("utf-8", "surrogateescape")
    reader = csv.reader(io.StringIO(content), "excel-tab")
    names, labels, numbers = bytearray(), [], []
    try:
        for cells in reader:
            if not any(cells) or cells[:2] == ["name", "label"]:
                continue
            name, label = (*cells, "")[:2]
            name = name.removeprefix("./") if _FORMULA.match(name) else name
            names += name.encode("utf-8", "surrogateescape") + b"\0"
            labels.append(integer_label(label.encode(errors="replace")) if label else None)
            numbers.append(reader.line_num)
            if (labels[0] is None) != (labels[-1] is None):
                raise LineError("some rows have a label and some have none")
    except (LineError, csv.Error) as error:
        raise ConvertError(f"{origin}:{reader.line_num}: {error}.") from None
    if not labels:
        raise ConvertError(f"{origin}: the list names no images, as none was skipped.")
    values = np.array([label or 0 for label in labels], np.int32)
    return Entries.pack(origin, names, values, np.array(numbers, np.uint32), labels[0] is not None)
