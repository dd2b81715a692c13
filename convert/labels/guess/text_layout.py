"""How lines of text are laid out: whether they are a table, and where their data begins."""

import io
import re
from collections.abc import Collection
from typing import NamedTuple

from convert import text
from convert.entries import HAS_IMAGE
from convert.errors import log
from convert.labels.errors import no_images
from convert.labels.files.names import ENDS_AS_IMAGE
from convert.labels.lists.caffe import SEPARATORS, CaffeList, is_comment, split_label
from convert.labels.numbers import INTEGER, NUMBER, fields
from convert.labels.tables.delimited import IMAGE_THEN_MORE, Delimited, NumberedRow, first_rows
from convert.labels.tables.table import Cells, Titles, is_number, title
from convert.labels.textfile import Blocks, from_line
from convert.storage.root import Exists

_MAX_HEADING_ROWS, _MAX_LIST_HEADINGS, _COLUMNS_TRIED = 12, 5, 12
_NAME_TITLE = re.compile(r"(image|img|photo|picture)?(file)?(name|path|id)?s?")


class Layout(NamedTuple):
    """A table among the first lines of a file."""

    separator: str
    rows: list[NumberedRow]
    first: int
    """How many of the rows stand above the data."""
    has_header: bool = True
    image: int | None = None
    """The column in which an image was seen."""
    is_sure: bool = True
    """If not, the header is named in a warning, since it may be a row of data."""

    def table(self, origin: str, blocks: Blocks, exists: Exists) -> Delimited:
        above, sample = self.rows[: self.first], self.rows[self.first :]
        header_line, header = above[-1] if self.has_header else (0, [])
        for line, cells in above[:-1] if self.has_header and self.is_sure else above:
            if not cells[0].lower().startswith(b"sep="):
                _warn_of_heading(origin, line, self.separator.encode().join(filter(None, cells)))
        return Delimited(
            origin, "line", header, sample, self.separator, header_line, blocks, exists
        )

    def has_only_integers(self) -> bool:
        """Whether names and integers are all that it has, as in a Caffe list."""
        header = self.rows[self.first - 1][1] if self.has_header else []
        if self.image or self.separator == "|" or len(header) > 2:
            return False
        labels = [_after_name(cells) for _, cells in self.rows[self.first :]]
        return all(INTEGER.fullmatch(label) for label in labels if label) and any(labels)


def _after_name(cells: Cells) -> bytes:
    """A Caffe list does not quote a name that holds its separator."""
    start = next((at + 1 for at, cell in enumerate(cells) if ENDS_AS_IMAGE.search(cell)), 1)
    return b" ".join(cells[start:]).strip()


def has_ids(start: bytes, exists: Exists) -> bool:
    """Whether the first lines name no file, by an extension or as they stand."""
    start = re.sub(rb"://\S+", b"", start[:4096])
    names = (cells[0].strip(b'"') for cells in map(fields, start.split(b"\n")[:8]) if cells)
    return not HAS_IMAGE.search(start) and not any(map(exists, names))


def find_table(
    start: bytes, named: Collection[str], has_ids: bool, exists: Exists
) -> Layout | None:
    """If options have `named` columns, the file is a table, so a space may separate too."""
    sample = start[: 1 << 20].rpartition(b"\n")[0]
    tried = {
        separator: [row for row in first_rows(sample, separator) if not _is_comment_row(row[1])]
        for separator in ("\t,;| " if named else "\t,;|")
    }
    if found := _by_titles(tried, named) or _by_images(tried, bool(named), exists):
        return found
    shaped = _by_shape(tried)
    return shaped if named or (has_ids and shaped and shaped.has_header) else None


def _by_titles(tried: dict[str, list[NumberedRow]], named: Collection[str]) -> Layout | None:
    """The header is the first row that has most of these titles."""
    names = [name for name in named if not is_number(name)]
    found = [
        (sum(map(bool, map(Titles(cells).columns, names))), len(cells) > 1, -at, separator)
        for separator, rows in tried.items()
        for at, (_, cells) in enumerate(rows[:_MAX_HEADING_ROWS])
    ]
    matches, _, above, separator = max(found, key=lambda f: f[:3], default=(0, 0, 0, ""))
    return Layout(separator, tried[separator], 1 - above) if matches else None


def _by_images(tried: dict[str, list[NumberedRow]], named: bool, exists: Exists) -> Layout | None:
    """The data begins with the first row that names an image."""
    found = (_around_image(gap, rows, named, exists) for gap, rows in tried.items() if gap != " ")
    best = max(filter(None, found), key=lambda f: (f.has_header, _count_images(f)), default=None)
    return best or _around_image(" ", tried.get(" ", []), named, exists)


def _by_shape(tried: dict[str, list[NumberedRow]]) -> Layout | None:
    """The first separator that gives all rows the same number of cells."""
    for separator, rows in tried.items():
        widths = {len(cells) for _, cells in rows}
        if len(rows) > 1 and len(widths) == 1 and min(widths) > 1:
            has_header = not any(map(NUMBER.fullmatch, rows[0][1]))
            return Layout(separator, rows, int(has_header), has_header)
    return None


def _around_image(
    separator: str, rows: list[NumberedRow], named: bool, exists: Exists
) -> Layout | None:
    if not (found := _first_image(rows[:_MAX_HEADING_ROWS], exists)):
        return None
    first, column = found
    above = [index for index in range(first) if _is_header(rows[index][1], column)]
    sure = [index for index in above if _is_name_title(rows[index][1][column])]
    if not sure and any(IMAGE_THEN_MORE.search(b" ".join(row)) for _, row in rows[:first]):
        return None  # Lines of a Caffe list came first.
    as_wide = first and len(rows[first - 1][1]) == len(rows[first][1])
    if named and not above and as_wide and ENDS_AS_IMAGE.search(rows[first][1][column]):
        above = [first - 1]  # Some of its titles are numbers.
    if above := sure or above:
        return Layout(separator, rows, above[-1] + 1, image=column, is_sure=bool(sure))
    if exists(separator.encode().join(rows[first][1][: column + 1])) and column:
        return None  # The separator is part of a name.
    while first and sum(map(bool, rows[first - 1][1])) > 1:
        first -= 1
    return Layout(separator, rows, first, has_header=False, image=column)


def _first_image(rows: list[NumberedRow], exists: Exists) -> tuple[int, int] | None:
    """The first image's row and column. Files are looked up only if no extension tells."""

    def names_a_file(cells: Cells, column: int) -> bool:
        return len(cells) > max(column, 1) and bool(cells[column]) and exists(cells[column])

    for index, (_, cells) in enumerate(rows):
        columns = [at for at, cell in enumerate(cells) if ENDS_AS_IMAGE.search(cell)]
        if columns and len(cells) > 1:
            there = (at for at in columns[:8] if len(columns) == 1 or exists(cells[at]))
            column = next(there, columns[0])
            while index and names_a_file(rows[index - 1][1], column):
                index -= 1
            return index, column
    for index, (_, cells) in enumerate(rows):
        for column in range(_COLUMNS_TRIED):
            if names_a_file(cells, column):
                return index, column
    return None


def _count_images(layout: Layout) -> int:
    column = layout.image or 0
    cells = (row[column] for _, row in layout.rows[layout.first :] if len(row) > max(column, 1))
    return sum(bool(ENDS_AS_IMAGE.search(cell)) for cell in cells)


def _is_comment_row(cells: Cells) -> bool:
    return cells[0].startswith(b"# ") and not _is_name_title(cells[0])


def _is_name_title(cell: bytes) -> bool:
    return bool(title(cell) and _NAME_TITLE.fullmatch(title(cell)))


def _is_header(cells: Cells, column: int) -> bool:
    if len(cells) <= max(column, 1) or not cells[column]:
        return False
    if _is_name_title(cells[column]):
        return True
    return sum(map(bool, cells)) > 1 and not any(map(NUMBER.fullmatch, cells))


def find_list(origin: str, start: bytes, blocks: Blocks, exists: Exists, top: int = 1) -> CaffeList:
    """Its first image, on the line `top` or below, settles whether it has labels."""
    has_extensions, headings = bool(HAS_IMAGE.search(start, 0, 4096)), 0
    for number, line in enumerate(io.BytesIO(start), 1):
        line = line.strip(b" \t\n")
        if number < top or not line.strip(SEPARATORS) or is_comment(line, exists):
            continue
        if headings < _MAX_LIST_HEADINGS and _is_heading(line, exists, has_extensions):
            _warn_of_heading(origin, number, line)
            headings += 1
            continue
        name, label = split_label(line.rstrip(SEPARATORS), exists)
        labelled = bool(label) and (not exists(line) or exists(name))
        rest = from_line(blocks, number)
        return CaffeList(origin, rest, exists, number, labelled, label.endswith(b".000"))
    raise no_images(origin)


def _is_heading(line: bytes, exists: Exists, has_extensions: bool) -> bool:
    """Whether a line above the first image is a title or the columns' names. A title may end in
    a number, which gives it away only in a list whose names have extensions."""
    if HAS_IMAGE.search(line):
        return False
    name, label = split_label(line, exists)
    if NUMBER.fullmatch(label) and not (has_extensions and b" " in name and b"/" not in name):
        return False
    return not (exists(name) or exists(line))


def _warn_of_heading(origin: str, number: int, heading: bytes) -> None:
    log.warning(f"{origin}:{number}: read as a header, not an image: {text.show(heading[:80])}")
