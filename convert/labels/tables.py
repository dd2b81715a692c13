"""CSV and TSV files of names and labels, as spreadsheets save them."""

import re
from collections.abc import Iterable

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError, log
from convert.labels.decimals import DECIMAL_COMMA, Marks, with_point
from convert.labels.layout import Cells, Table
from convert.labels.lines import ENDS_AS_IMAGE, INTEGER, NUMBER, LineError, fields, is_total
from convert.labels.rules import EntriesBuilder, Rules
from convert.storage.root import Exists

_LABEL_TITLE = re.compile(r".*(label|class|categor|target).*|y[0-9]*")
_OTHER_TITLE = re.compile(
    r"|unnamed[0-9]*|(image|img|file)?(id|width|height|size|url)|index|idx|no|row|line"
    r"|notes?|comments?|reason|date|split|set|fold|source|license"
)
_WHOLE = re.compile(rb"([+-]?[0-9]+)[.,]0{1,2}")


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
    marks = Marks(table.separator)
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
