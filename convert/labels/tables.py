"""CSV and TSV files as spreadsheets save them: their separator, header, columns and numbers."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from convert import text
from convert.entries import IMAGE_SUFFIX, Entries
from convert.errors import ConvertError, log
from convert.labels.lines import ENDS_AS_IMAGE, INTEGER, NUMBER, LineError, fields, is_total
from convert.labels.rules import EntriesBuilder, Rules
from convert.labels.textfile import decoded_lines, raw
from convert.storage.root import Exists

Cells = list[bytes]
_SAMPLE_ROWS, _MOST_ABOVE = 1000, 12
_NAME_TITLE = re.compile(r"(image|img|photo|picture)?(file)?(name|path|id)?s?")
_IMAGE_THEN_MORE = re.compile(rb"\w" + IMAGE_SUFFIX + rb"[\s,;]", re.IGNORECASE)
DECIMAL_COMMA = re.compile(rb"[+-]?[0-9]+,[0-9]+(?:[eE][+-]?[0-9]+)?")
_MARKED = re.compile(rb"[+-]?(?:(?P<either>[1-9][0-9]{0,2}[.,][0-9]{3})|[0-9]*[.,][0-9]+)")
_LABEL_TITLE = re.compile(r".*(label|class|categor|target).*|y[0-9]*")
_OTHER_TITLE = re.compile(
    r"|unnamed[0-9]*|(image|img|file)?(id|width|height|size|url)|index|idx|no|row|line"
    r"|notes?|comments?|reason|date|split|set|fold|source|license"
)
_WHOLE = re.compile(rb"([+-]?[0-9]+)[.,]0{1,2}")


@dataclass(frozen=True)
class Table:
    """What the first rows show."""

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


def with_point(cell: bytes) -> bytes:
    return cell.replace(b",", b".") if DECIMAL_COMMA.fullmatch(cell) else cell


class DecimalMarks:
    """1,200 may be twelve hundred. A table's other numbers tell what its decimal mark is."""

    def __init__(self, separator: str) -> None:
        self._usual = {b"," if separator == ";" else b"."}
        self._decimal: set[bytes] = set()
        self._doubts: dict[bytes, tuple[int, bytes]] = {}

    def note(self, cells: list[bytes], line: int) -> None:
        for cell in cells:
            if match := _MARKED.fullmatch(cell):
                mark = b"," if b"," in cell else b"."
                if match["either"]:
                    self._doubts.setdefault(mark, (line, cell))
                else:
                    self._decimal.add(mark)

    def check(self, origin: str) -> None:
        for mark, (line, cell) in self._doubts.items():
            if mark not in (self._decimal or self._usual):
                raise LineError(
                    f"{cell.decode()} may be a fraction or have a thousands separator. Save the "
                    "table without those, with decimal points, and with commas between its cells"
                ).at(origin, line)


def is_plain_list(table: Table, rules: Rules) -> bool:
    """Whether it has only names and integers, which the list's reader takes far faster."""
    if table.name_column or table.separator == "|" or rules.multi_label:
        return False
    if table.header and (len(table.header) > 2 or not _label_columns(table, rules, "")):
        return False
    labels = [b" ".join(cells[_past_name(cells) :]).strip() for _, cells in table.sample]
    return all(INTEGER.fullmatch(label) for label in labels if label) and any(labels)


def _past_name(cells: Cells) -> int:
    """A plain list does not quote a name that holds its separator."""
    return next((at + 1 for at, cell in enumerate(cells) if ENDS_AS_IMAGE.search(cell)), 1)


def parse_table(
    blocks: Iterable[tuple[int, bytes]], table: Table, origin: str, exists: Exists, rules: Rules
) -> Entries:
    builder, column = EntriesBuilder(origin, rules), table.name_column
    columns = _label_columns(table, rules, origin) if table.header else None
    marks = DecimalMarks(table.separator)
    for line, cells in table.rows(blocks, origin):
        name = cells[column]
        if is_aside(cells, column, exists):
            continue
        if not name or b"\n" in name:
            raise ConvertError(f"{origin}:{line}: column {column + 1} holds no image's name.")
        if columns is None:
            labels = [cell for at, cell in enumerate(cells) if cell and at != column]
        else:
            labels = [cells[at] for at in columns if cells[at]]
        if rules.multi_label:
            marks.note(labels, line)
        try:
            builder.add(name, _spelled_plainly(labels, table.separator, rules), line)
        except LineError as error:
            raise error.at(origin, line) from None
    marks.check(origin)
    return builder.entries(may_name=True)


def is_aside(cells: Cells, column: int, exists: Exists) -> bool:
    """A comment, or the row of sums."""
    if not cells[0].startswith(b"#"):
        return is_total(cells[column] or cells[0], exists)
    return not (ENDS_AS_IMAGE.search(cells[column]) if column else exists(cells[0]))


def _spelled_plainly(labels: Cells, separator: str, rules: Rules) -> Cells:
    if not rules.multi_label:
        if rules.classes and rules.classes.numerals:
            return labels
        return [whole[1] if (whole := _WHOLE.fullmatch(label)) else label for label in labels]
    if len(labels) != 1 or separator == ";":
        labels = [with_point(label) for label in labels]
    elif DECIMAL_COMMA.fullmatch(labels[0]):
        raise LineError(
            f"{labels[0][:60].decode()} may be one label or two. Write a point or a space in it"
        )
    if len(labels) == 1 and all(map(NUMBER.fullmatch, parts := fields(labels[0]))):
        return parts
    return labels


def _label_columns(table: Table, rules: Rules, origin: str) -> list[int]:
    others = {at: title for at, title in enumerate(table.titles) if at != table.name_column}
    columns = [at for at, title in others.items() if _LABEL_TITLE.fullmatch(title)]
    useful = [at for at, title in others.items() if not _OTHER_TITLE.fullmatch(title)]
    if rules.multi_label:
        kept = [at for at in useful if at in columns or _is_numeric(table, at)] or useful
        if passed := [at for at in useful if at not in kept]:
            log.warning(
                f"{origin}:{table.header_line}: columns that hold no plain numbers are not read: "
                f"{_shown(table, passed)}."
            )
        return kept
    if len(columns := columns or useful) > 1:
        exact = [at for at in columns if others[at] == "label"]
        shown = _shown(table, columns)
        if len(exact) != 1:
            raise ConvertError(
                f"{origin}:{table.header_line}: several columns may hold the label ({shown}). "
                "Name one of them 'label', or add --multi-label to keep them all."
            )
        log.warning(f"{origin}:{table.header_line}: of the columns {shown}, only label is read.")
        return exact
    if not columns and len(others) == 1 and not any(others.values()):
        return list(others)
    return columns


def _shown(table: Table, columns: list[int]) -> str:
    return ", ".join(text.show(table.header[at][:40]) for at in columns[:8])


def _is_numeric(table: Table, column: int) -> bool:
    cells = (row[column] for _, row in table.sample if len(row) > column)
    return any(NUMBER.fullmatch(with_point(cell)) for cell in cells)
