"""Whether a list is a table, and if so its separator, its header and the column of its names."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from convert.entries import IMAGE_SUFFIX
from convert.errors import ConvertError
from convert.labels.lines import ENDS_AS_IMAGE, NUMBER
from convert.labels.textfile import decoded_lines, raw
from convert.storage.root import Exists

Cells = list[bytes]
_SAMPLE_ROWS, _MOST_ABOVE = 1000, 12
_NAME_TITLE = re.compile(r"(image|img|photo|picture)?(file)?(name|path|id)?s?")
_IMAGE_THEN_MORE = re.compile(rb"\w" + IMAGE_SUFFIX + rb"[\s,;]", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    separator: str
    name_column: int
    header: Cells
    """Empty if the table has none."""
    header_line: int
    ignored: list[tuple[int, Cells]]
    """Titles, and a header that may not be one."""
    sample: list[tuple[int, Cells]]
    """The first rows of data, with their lines."""

    @property
    def titles(self) -> list[str]:
        return [title(cell) for cell in self.header]

    def rows(self, blocks: Iterable[tuple[int, bytes]], origin: str) -> Iterator[tuple[int, Cells]]:
        """Each row of data with its line, at least as long as the header."""
        width = max(len(self.header), self.name_column + 1)
        for line, cells in _rows(decoded_lines(blocks), self.separator, origin):
            if line >= self.sample[0][0] and cells != self.header:
                if self.header and any(cells[width:]):
                    raise ConvertError(
                        f"{origin}:{line}: this row has more cells than the header on line "
                        f"{self.header_line}. Put a cell that holds {self.separator!r} in quotes."
                    )
                yield line, cells + [b""] * (width - len(cells))


def title(cell: bytes) -> str:
    return re.sub(r"[\W_]", "", cell.decode(errors="replace").lower())


def find_table(first_block: bytes, exists: Exists) -> Table | None:
    start = first_block[: 1 << 20].rpartition(b"\n")[0].decode("utf-8", "surrogateescape")
    layouts = []
    for separator in "\t,;|":
        rows = []
        try:
            for row in islice(_rows(io.StringIO(start), separator, ""), _SAMPLE_ROWS):
                rows.append(row)
        except ConvertError:
            pass  # Reading the table will say so, with the file's name.
        if table := _layout(rows, separator, exists):
            layouts.append(table)
    return max(layouts, key=lambda table: (bool(table.header), _images(table)), default=None)


def _rows(lines: Iterable[str], separator: str, origin: str) -> Iterator[tuple[int, Cells]]:
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for decoded in reader:
            cells = [raw(cell.strip()) for cell in decoded]
            if reader.line_num > line and any(map(_swallowed_rows, decoded)):
                raise csv.Error
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise ConvertError(f"{origin}:{line}: a quote opens here and does not close.") from None


def _swallowed_rows(cell: str) -> bool:
    return bool(_IMAGE_THEN_MORE.search(raw(cell.partition("\n")[2])))


def _images(table: Table) -> int:
    column = table.name_column
    cells = (row[column] for _, row in table.sample if len(row) > max(column, 1))
    return sum(bool(ENDS_AS_IMAGE.search(cell)) for cell in cells)


def _layout(rows: Sequence[tuple[int, Cells]], separator: str, exists: Exists) -> Table | None:
    rows = [row for row in rows if not _is_remark(row[1])]
    if not (found := _first_image(rows, exists)):
        return None
    first, column = found
    above = [index for index in range(first) if _is_header(rows[index][1], column)]
    sure = [index for index in above if _is_name_title(rows[index][1][column])]
    above, known = sure or above, bool(sure)
    header_line, header = rows[above[-1]] if above else (0, [])
    if not known and any(_IMAGE_THEN_MORE.search(b" ".join(row)) for _, row in rows[:first]):
        return None  # Lines of a plain list came first.
    if header:
        first = above[-1] + 1
    else:
        if exists(separator.encode().join(rows[first][1][: column + 1])) and column:
            return None  # The separator is part of a name.
        while first and sum(map(bool, rows[first - 1][1])) > 1:
            first -= 1
    ignored = [row for row in rows[: first - known] if not row[1][0].lower().startswith(b"sep=")]
    return Table(separator, column, header, header_line, ignored, rows[first:])


def _is_remark(cells: Cells) -> bool:
    return cells[0].startswith(b"# ") and not _is_name_title(cells[0])


def _is_name_title(cell: bytes) -> bool:
    return bool(title(cell) and _NAME_TITLE.fullmatch(title(cell)))


def _first_image(rows: Sequence[tuple[int, Cells]], exists: Exists) -> tuple[int, int] | None:
    """Its row and column. The files are asked only where no extension tells."""
    for index, (_, cells) in enumerate(rows[:_MOST_ABOVE]):
        if len(cells) < 2:
            continue
        if columns := [at for at, cell in enumerate(cells) if ENDS_AS_IMAGE.search(cell)]:
            there = (at for at in columns[:8] if len(columns) == 1 or exists(cells[at]))
            column = next(there, columns[0])
            while index and _names_a_file(rows[index - 1][1], column, exists):
                index -= 1
            return index, column
    for index, (_, cells) in enumerate(rows[:_MOST_ABOVE]):
        for column in range(min(len(cells), 3)):
            if _names_a_file(cells, column, exists):
                return index, column
    return None


def _names_a_file(cells: Cells, column: int, exists: Exists) -> bool:
    return len(cells) > max(column, 1) and bool(cells[column]) and exists(cells[column])


def _is_header(cells: Cells, column: int) -> bool:
    if len(cells) <= max(column, 1) or not cells[column]:
        return False
    if _is_name_title(cells[column]):
        return True
    return sum(map(bool, cells)) > 1 and not any(map(NUMBER.fullmatch, cells))
