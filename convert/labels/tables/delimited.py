"""The rows of a CSV or TSV file, as spreadsheets save them."""

import contextlib
import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import numpy as np

from convert.columns import ScalarsBuilder
from convert.entries import IMAGE_SUFFIX
from convert.errors import ConvertError
from convert.labels.files.names import ENDS_AS_IMAGE
from convert.labels.lists.caffe import is_total
from convert.labels.numbers import DecimalMarks
from convert.labels.tables.table import SAMPLE_ROWS, Cells, Chunk, Table
from convert.labels.textfile import Blocks, as_name, as_text, from_line, raw
from convert.storage.root import Exists

NumberedRow = tuple[int, Cells]
_Columns = Collection[int] | None
_CHUNK_ROWS = 512  # With more lists alive at once, the garbage collector would keep waking.
IMAGE_THEN_MORE = re.compile(rb"\w" + IMAGE_SUFFIX + rb"[\s,;]", re.IGNORECASE)
_TOTALS = re.compile(rb"\0[TtGgSs](?i:otal|rand total|um):*\0")


@dataclass(frozen=True)
class Delimited(Table):
    """Lines of text, with a separator between their cells."""

    separator: str
    header_line: int
    blocks: Blocks
    exists: Exists
    """Asked only about a row that looks like a comment or a total, as an image may be named so."""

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

    def collect(self, values: list[Any], builder: ScalarsBuilder) -> None:
        for cell in values:
            builder.add_text(cell if cell.isascii() else as_text(cell).encode())

    def chunks(self, columns: _Columns, image: int) -> Iterator[Chunk]:
        blocks = from_line(self.blocks, self.sample[0][0])
        needed = columns and sorted({0, image, *columns})
        for line, block in blocks:
            if b'"' in block:  # A quoted cell may go on in the next block.
                yield from self._parsed(chain([(line, block)], blocks), line, needed, image)
            elif (chunk := self._split(block, line, needed)) and self._is_all_data(chunk, image):
                yield chunk
            else:
                yield from self._parsed([(line, block)], line, needed, image)

    def _split(self, block: bytes, line: int, columns: _Columns) -> Chunk | None:
        """A block without quotes, if all its rows have the table's width."""
        data, separator, width = np.frombuffer(block, np.uint8), self.separator.encode(), self.width
        ends = np.flatnonzero((data == ord(separator)) | (data == ord("\n")))
        last = np.flatnonzero(data[ends] == ord("\n"))
        if separator == b" " or (np.diff(last, prepend=-1) != width).any():
            return None
        cells = block[:-1].replace(b"\n", separator).split(separator)
        found = {at: cells[at::width] for at in columns or range(width)}
        edges = data[np.concatenate(([0], ends - 1, ends[:-1] + 1))]
        if (((edges <= ord(" ")) & (edges != ord("\n"))) | (edges > 127)).any():
            for at, own in found.items():
                found[at] = _stripped(as_name(b"\0".join(own)).split("\0"))
        return Chunk(range(line, line + len(last)), found)

    def _parsed(
        self, blocks: Iterable[tuple[int, bytes]], first: int, columns: _Columns, image: int
    ) -> Iterator[Chunk]:
        reader, line = _reader((block for _, block in blocks), self.separator), first
        width, needed = self.width, columns or range(self.width)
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
            if not (chunk and self._is_all_data(chunk, image)):
                chunk = self._row_by_row(_numbered(rows, lines[0], self.origin), columns, image)
            if chunk.lines:
                yield chunk

    def _is_all_data(self, chunk: Chunk, image: int) -> bool:
        """Whether no row can be a header, a comment, a total or empty."""
        names, starts = (b"\0".join(chunk.columns[at]).join((b"\0", b"\0")) for at in (image, 0))
        return not (
            not all(chunk.columns[image])
            or (self.header and self.header[image] in chunk.columns[image])
            or (b"#" in starts and b"\0#" in starts)
            or _TOTALS.search(names)
        )

    def _row_by_row(self, rows: Iterable[NumberedRow], columns: _Columns, image: int) -> Chunk:
        lines, kept, width = [], [], self.width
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


def _is_comment_or_total(cells: Cells, column: int, exists: Exists) -> bool:
    if not cells[0].startswith(b"#"):
        return is_total(cells[column] or cells[0], exists)
    return not (column and ENDS_AS_IMAGE.search(cells[column])) and not exists(cells[column])


def first_rows(start: bytes, separator: str) -> list[NumberedRow]:
    """As far as they can be parsed. Reading the whole table will say what is wrong."""
    rows: list[NumberedRow] = []
    with contextlib.suppress(ConvertError, csv.Error):
        rows.extend(islice(_numbered(_reader([start], separator), 1, ""), SAMPLE_ROWS))
    return rows


def _reader(blocks: Iterable[bytes], separator: str) -> Any:
    lines = chain.from_iterable(io.StringIO(as_name(block), newline="\n") for block in blocks)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _stripped(cells: Iterable[str]) -> Cells:
    return raw("\0".join(map(str.strip, cells))).split(b"\0")


def _lines_in(row: list[str]) -> int:
    return 1 + sum(cell.count("\n") for cell in row)


def _numbered(rows: Iterable[list[str]], line: int, origin: str) -> Iterator[NumberedRow]:
    """The rows that are not empty, each with the line on which it begins."""
    for row in rows:
        for cell in row if (lines := _lines_in(row)) > 1 else ():
            if IMAGE_THEN_MORE.search(raw(cell.partition("\n")[2])):  # It took in the next rows.
                raise _unclosed_quote(origin, line)
        if any(cells := [raw(cell.strip()) for cell in row]):
            yield line, cells
        line += lines


def _unclosed_quote(origin: str, line: int) -> ConvertError:
    return ConvertError(f"{origin}:{line}: a quote opens here and does not close.")
