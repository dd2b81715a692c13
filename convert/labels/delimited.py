"""CSV and TSV files as spreadsheets save them: their separator, their header and their rows."""

import contextlib
import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import numpy as np

from convert.column_builders import ScalarsBuilder
from convert.entries import IMAGE_SUFFIX
from convert.errors import ConvertError
from convert.labels.lines import ENDS_AS_IMAGE, INTEGER, NUMBER, is_total
from convert.labels.numbers import DecimalMarks
from convert.labels.tables import SAMPLE_ROWS, Cells, Chunk, Table, Titles, title
from convert.labels.textfile import as_utf8, decoded_lines, raw
from convert.storage.root import Exists

_NumberedRow = tuple[int, Cells]
_MAX_HEADING_ROWS = 12
_COLUMNS_TRIED = 12
_CHUNK_ROWS = 512  # With more lists alive at once, the garbage collector would keep waking.
_NAME_TITLE = re.compile(r"(image|img|photo|picture)?(file)?(name|path|id)?s?")
_IMAGE_THEN_MORE = re.compile(rb"\w" + IMAGE_SUFFIX + rb"[\s,;]", re.IGNORECASE)
_TOTALS = re.compile(rb"\0[TtGgSs](?i:otal|rand total|um):*\0")


@dataclass(frozen=True)
class _Delimited(Table):
    """Lines of text, with a separator between their cells."""

    separator: str
    header_line: int
    ignored: list[_NumberedRow]
    """Titles, and a header that may not be one."""
    blocks: Iterable[tuple[int, bytes]]
    exists: Exists

    @property
    def decimal_comma(self) -> bool:
        return self.separator == ";"

    def point_may_group_thousands(self) -> bool:
        if self.separator == ",":
            return False
        marks = DecimalMarks(self.decimal_comma)
        for line, cells in self.sample:
            marks.note(cells, line)
        return b"," in marks.decimal

    @property
    def top(self) -> str:
        return f"{self.origin}:{self.header_line}" if self.header else self.origin

    def texts(self, values: list[Any]) -> Cells:
        return values

    def collect(self, values: list[Any], builder: ScalarsBuilder) -> None:
        for cell in as_utf8(values):
            builder.add_text(cell)

    def chunks(self, columns: Collection[int] | None) -> Iterator[Chunk]:
        blocks, first = iter(self.blocks), self.sample[0][0]
        for line, block in blocks:
            if line < first:
                line, block = first, block.split(b"\n", first - line)[-1]
            if b'"' in block:  # A quoted cell may go on in the next block.
                yield from self._parsed(chain([(line, block)], blocks), line, columns)
            elif (chunk := self._split(block, line, columns)) and self._is_all_data(chunk):
                yield chunk
            else:
                yield from self._parsed([(line, block)], line, columns)

    def _needed(self, columns: Collection[int] | None) -> list[int]:
        return sorted({0, self.name_column or 0, *(columns or range(self.width))})

    def _split(self, block: bytes, line: int, columns: Collection[int] | None) -> Chunk | None:
        """A block without quotes, if all its rows have the table's width."""
        data, separator, width = np.frombuffer(block, np.uint8), self.separator.encode(), self.width
        ends = np.flatnonzero((data == ord(separator)) | (data == ord("\n")))
        last = np.flatnonzero(data[ends] == ord("\n"))
        if separator == b" " or (np.diff(last, prepend=-1) != width).any():
            return None
        cells = block[:-1].replace(b"\n", separator).split(separator)
        found = {at: cells[at::width] for at in self._needed(columns)}
        edges = data[np.concatenate(([0], ends - 1, ends[:-1] + 1))]
        if (((edges <= ord(" ")) & (edges != ord("\n"))) | (edges > 127)).any():
            for at, own in found.items():
                found[at] = _stripped(
                    b"\0".join(own).decode("utf-8", "surrogateescape").split("\0")
                )
        return Chunk(range(line, line + len(last)), found)

    def _parsed(
        self, blocks: Iterable[tuple[int, bytes]], first: int, columns: Collection[int] | None
    ) -> Iterator[Chunk]:
        reader, line = _reader(decoded_lines(blocks), self.separator), first
        width, needed = self.width, self._needed(columns)
        while True:
            rows: list[list[str]] = []
            try:
                rows.extend(islice(reader, _CHUNK_ROWS))
            except csv.Error:
                raise _unclosed_quote(self.origin, line + sum(map(_lines_in, rows))) from None
            if not rows:
                return
            lines, line = range(line, first + reader.line_num), first + reader.line_num
            chunk = None
            if len(lines) == len(rows) and set(map(len, rows)) == {width}:
                chunk = Chunk(lines, {at: _stripped(map(itemgetter(at), rows)) for at in needed})
            if not (chunk and self._is_all_data(chunk)):
                chunk = self._row_by_row(_numbered(rows, lines[0], self.origin), columns)
            if chunk.lines:
                yield chunk

    def _is_all_data(self, chunk: Chunk) -> bool:
        """Whether no row can be a header, a comment, a total or empty."""
        image = self.name_column or 0
        names, starts = (b"\0".join(chunk.columns[at]).join((b"\0", b"\0")) for at in (image, 0))
        return not (
            not all(chunk.columns[image])
            or (self.header and self.header[image] in chunk.columns[image])
            or (b"#" in starts and b"\0#" in starts)
            or _TOTALS.search(names)
        )

    def _row_by_row(self, rows: Iterable[_NumberedRow], columns: Collection[int] | None) -> Chunk:
        lines, kept, width, image = [], [], self.width, self.name_column or 0
        for line, cells in rows:
            if cells == self.header:
                continue
            if self.header and any(cells[width:]):
                raise ConvertError(
                    f"{self.origin}:{line}: this row has more cells than the header on line "
                    f"{self.header_line}. Put a cell that holds {self.separator!r} in quotes."
                )
            if not _is_comment_or_total(cells + [b""] * width, image, self.exists):
                lines.append(line)
                kept.append(cells)
        wanted = columns or range(max(width, *map(len, kept), 0))
        return Chunk(lines, {at: [b"".join(row[at : at + 1]) for row in kept] for at in wanted})

    def has_only_integers(self) -> bool:
        """Whether names and integers are all that it has, as in a plain list."""
        if self.name_column or self.separator == "|" or len(self.header) > 2:
            return False
        labels = [
            b" ".join(cells[_first_label_column(cells) :]).strip() for _, cells in self.sample
        ]
        return all(INTEGER.fullmatch(label) for label in labels if label) and any(labels)


def _first_label_column(cells: Cells) -> int:
    """A plain list does not quote a name that holds its separator."""
    return next((at + 1 for at, cell in enumerate(cells) if ENDS_AS_IMAGE.search(cell)), 1)


def _is_comment_or_total(cells: Cells, column: int, exists: Exists) -> bool:
    if not cells[0].startswith(b"#"):
        return is_total(cells[column] or cells[0], exists)
    return not (column and ENDS_AS_IMAGE.search(cells[column])) and not exists(cells[column])


def _reader(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _stripped(cells: Iterable[str]) -> Cells:
    return raw("\0".join(map(str.strip, cells))).split(b"\0")


def _lines_in(row: list[str]) -> int:
    return 1 + sum(cell.count("\n") for cell in row)


def _numbered(rows: Iterable[list[str]], line: int, origin: str) -> Iterator[_NumberedRow]:
    """The rows that are not empty, each with the line on which it begins."""
    for row in rows:
        if (lines := _lines_in(row)) > 1 and any(map(_spans_other_rows, row)):
            raise _unclosed_quote(origin, line)
        if any(cells := [raw(cell.strip()) for cell in row]):
            yield line, cells
        line += lines


def _unclosed_quote(origin: str, line: int) -> ConvertError:
    return ConvertError(f"{origin}:{line}: a quote opens here and does not close.")


class TableFinder:
    """Tries each separator on the start of a file, to find a table and its header."""

    def __init__(
        self, start: bytes, blocks: Iterable[tuple[int, bytes]], origin: str, named: bool
    ) -> None:
        """If options have `named` columns, the file is a table, so a space may separate too."""
        decoded = start[: 1 << 20].rpartition(b"\n")[0].decode("utf-8", "surrogateescape")
        self._origin, self._blocks, self._named = origin, blocks, named
        self._rows: dict[str, list[_NumberedRow]] = {}
        for separator in "\t,;| " if named else "\t,;|":
            rows = self._rows[separator] = []
            numbered = _numbered(_reader(io.StringIO(decoded), separator), 1, origin)
            with contextlib.suppress(ConvertError, csv.Error):  # Reading the table will say so.
                rows.extend(row for row in islice(numbered, SAMPLE_ROWS) if not _is_comment(row[1]))

    def by_titles(self, names: Collection[str], exists: Exists) -> _Delimited | None:
        """The header is the first row that has most of these titles."""
        found = [
            (sum(map(bool, map(Titles(cells).columns, names))), len(cells) > 1, -at, separator)
            for separator, rows in self._rows.items()
            for at, (_, cells) in enumerate(rows[:_MAX_HEADING_ROWS])
        ]
        matches, _, above, separator = max(found, key=lambda f: f[:3], default=(0, 0, 0, ""))
        return self._table(separator, -above, 1 - above, True, None, exists) if matches else None

    def by_images(self, exists: Exists) -> _Delimited | None:
        """The data begins with the first row that names an image."""
        tables = filter(
            None,
            (self._around_image(separator, exists) for separator in self._rows if separator != " "),
        )
        best = max(
            tables, key=lambda table: (bool(table.header), _count_images(table)), default=None
        )
        return best or (self._around_image(" ", exists) if " " in self._rows else None)

    def by_shape(self, exists: Exists) -> _Delimited | None:
        """The first separator that gives all rows the same number of cells."""
        for separator, rows in self._rows.items():
            widths = {len(cells) for _, cells in rows}
            if len(rows) > 1 and len(widths) == 1 and min(widths) > 1:
                headed = not any(map(NUMBER.fullmatch, rows[0][1]))
                return self._table(separator, 0 if headed else None, headed, True, None, exists)
        return None

    def _around_image(self, separator: str, exists: Exists) -> _Delimited | None:
        rows = self._rows[separator]
        if not (found := _first_image(rows, exists)):
            return None
        first, column = found
        above = [index for index in range(first) if _is_header(rows[index][1], column)]
        sure = [index for index in above if _is_name_title(rows[index][1][column])]
        if not sure and any(_IMAGE_THEN_MORE.search(b" ".join(row)) for _, row in rows[:first]):
            return None  # Lines of a plain list came first.
        as_wide = first and len(rows[first - 1][1]) == len(rows[first][1])
        if self._named and not above and as_wide and ENDS_AS_IMAGE.search(rows[first][1][column]):
            above = [first - 1]  # Some of its titles are numbers.
        if above := sure or above:
            return self._table(separator, above[-1], above[-1] + 1, bool(sure), column, exists)
        if exists(separator.encode().join(rows[first][1][: column + 1])) and column:
            return None  # The separator is part of a name.
        while first and sum(map(bool, rows[first - 1][1])) > 1:
            first -= 1
        return self._table(separator, None, first, False, column, exists)

    def _table(
        self,
        separator: str,
        header: int | None,
        first: int,
        sure: bool,
        column: int | None,
        exists: Exists,
    ) -> _Delimited:
        """`header` and `first` count rows. Unless `sure`, the header is named in a warning."""
        rows = self._rows[separator]
        line, titles = (0, []) if header is None else rows[header]
        above = rows[: max(0, first - sure)]
        ignored = [row for row in above if not row[1][0].lower().startswith(b"sep=")]
        return _Delimited(
            self._origin,
            titles,
            rows[first:],
            column,
            separator,
            line,
            ignored,
            self._blocks,
            exists,
        )


def _spans_other_rows(cell: str) -> bool:
    """An unclosed quote takes the rows after it into its cell."""
    return bool(_IMAGE_THEN_MORE.search(raw(cell.partition("\n")[2])))


def _count_images(table: Table) -> int:
    column = table.name_column or 0
    cells = (row[column] for _, row in table.sample if len(row) > max(column, 1))
    return sum(bool(ENDS_AS_IMAGE.search(cell)) for cell in cells)


def _is_comment(cells: Cells) -> bool:
    return cells[0].startswith(b"# ") and not _is_name_title(cells[0])


def _is_name_title(cell: bytes) -> bool:
    return bool(title(cell) and _NAME_TITLE.fullmatch(title(cell)))


def _first_image(rows: Sequence[tuple[int, Cells]], exists: Exists) -> tuple[int, int] | None:
    """The first image's row and column. Files are looked up only if no extension tells."""
    for index, (_, cells) in enumerate(rows[:_MAX_HEADING_ROWS]):
        if len(cells) < 2:
            continue
        if columns := [at for at, cell in enumerate(cells) if ENDS_AS_IMAGE.search(cell)]:
            there = (at for at in columns[:8] if len(columns) == 1 or exists(cells[at]))
            column = next(there, columns[0])
            while index and _names_a_file(rows[index - 1][1], column, exists):
                index -= 1
            return index, column
    for index, (_, cells) in enumerate(rows[:_MAX_HEADING_ROWS]):
        for column in range(min(len(cells), _COLUMNS_TRIED)):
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
