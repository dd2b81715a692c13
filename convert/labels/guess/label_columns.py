"""Which columns of a table hold the labels, as their titles and first cells show."""

import re

from convert.errors import ConvertError, doubt, log
from convert.labels.rules import Rules
from convert.labels.tables.roles import Roles
from convert.labels.tables.table import Table
from convert.labels.textfile import suffix_of

LABEL_TITLE = re.compile(r".*(label|class|categor|target).*|y[0-9]*")
PLAIN_LABEL_TITLE = re.compile(r"(label|class|category|target)(e?s|name|id|idx|index)?|y")
CAPTION_TITLE = re.compile(r".*(caption|prompt|sentence|transcript).*|(alt)?text|description")
_COUNTER_TITLE = re.compile(r"|unnamed[0-9]*|(image|img|file)?id|index|idx")
_OTHER_TITLE = re.compile(
    _COUNTER_TITLE.pattern + r"|(image|img|file)?(width|height|size|url)|no|row|line"
    r"|notes?|comments?|reason|date|split|set|fold|source|license"
)
_ROW_NUMBER = re.compile(rb"[0-9]{1,18}")
_MANY_ROWS = 50


def label_columns(table: Table, roles: Roles, rules: Rules) -> list[int] | None:
    """None stands for all the cells beside the image, where rows may differ in length."""
    unused = roles.unused(table)
    if not table.header:
        _refuse_row_numbers(table, unused)
        if not rules.tags and not (rules.multi_label and rules.classes):
            _refuse_words_among_several(table, unused)
        return unused if len(roles.used) > 1 else None
    if rules.multi_label and not rules.tags:
        return _several_labels(table, roles)
    tags = [at for at in unused if table.titles[at] in ("tag", "tags")]
    columns = tags if rules.tags and len(tags) == 1 else _one_label(table, roles)
    if not columns and (spare := label_candidates(table, roles)[1] if roles.keep else unused):
        log.warning(
            f"{table.top}: no column is read as the label. If one of these is, name it with "
            f"--label-column: {table.shown(spare)}."
        )
    return columns


def label_candidates(table: Table, roles: Roles) -> tuple[list[int], list[int]]:
    """The columns whose titles suggest a label, and all whose titles suggest nothing else."""
    free, titles = roles.unused(table), table.titles
    also = [at for at in roles.keep if PLAIN_LABEL_TITLE.fullmatch(titles[at])]
    titled = [at for at in sorted({*free, *also}) if LABEL_TITLE.fullmatch(titles[at])]
    return titled, sorted({*also, *(at for at in free if not _OTHER_TITLE.fullmatch(titles[at]))})


def _one_label(table: Table, roles: Roles) -> list[int]:
    (titled, useful), titles = label_candidates(table, roles), table.titles
    columns, free = titled or useful, roles.unused(table)
    has_captions = any(CAPTION_TITLE.fullmatch(titles[at]) for at in roles.keep)
    if has_captions and not titled:  # Such a table need have no label.
        cells = table.cells(useful[0]) if len(useful) == 1 else []
        columns = useful if 1 < len(set(cells)) < len(cells) else []
    if len(columns) > 1:
        exact = [at for at in columns if titles[at] == "label"]
        if len(exact) != 1:
            raise _which_label(table, columns)
        return exact
    if columns and len(useful) > 1 and not PLAIN_LABEL_TITLE.fullmatch(titles[columns[0]]):
        doubt(_which_label(table, useful))
    if not columns and table.width == 2 and len(free) == 1 and not titles[free[0]]:
        return free
    return columns


def _which_label(table: Table, columns: list[int]) -> ConvertError:
    numbers = all(map(table.is_numeric, columns))
    return ConvertError(
        f"{table.top}: several columns may hold the label ({table.shown(columns)}). Choose "
        f"one with --label-column{', or add --multi-label to keep all' if numbers else ''}."
    )


def _several_labels(table: Table, roles: Roles) -> list[int]:
    (titled, useful), titles = label_candidates(table, roles), table.titles
    free = [at for at in roles.unused(table) if not _COUNTER_TITLE.fullmatch(titles[at])]
    kept = [at for at in useful if at in titled or table.is_numeric(at)] or useful
    if words := sorted({*useful} - {*kept}):
        log.warning(
            f"{table.top}: columns that hold no plain numbers are not read: {table.shown(words)}."
        )
    if numbers := sorted(filter(table.is_numeric, {*free} - {*kept})):
        doubt(
            f"{table.top}: the columns {table.shown(numbers)} hold numbers, but their titles are "
            "not those of labels. Name all the labels with --label-column."
        )
    return kept


def _refuse_row_numbers(table: Table, columns: list[int]) -> None:
    """MXNet's .lst files have no header, and begin each row with its number. So may pandas'."""
    cells = table.cells(0)
    if columns[:1] != [0] or len(columns) < 2 or not all(map(_ROW_NUMBER.fullmatch, cells)):
        return
    numbers = set(map(int, cells))
    counts_up = len(numbers) > 2 and max(numbers) <= len(numbers)
    if len(numbers) == len(table.sample) and (
        counts_up or len(numbers) >= _MANY_ROWS or suffix_of(table.origin) == ".lst"
    ):
        doubt(
            f"{table.origin}:{table.sample[0][0]}: the first column looks like a row number, not "
            f"a label. To read the others, add --label-column {table.typed(columns[1:])}."
        )


def _refuse_words_among_several(table: Table, columns: list[int]) -> None:
    line, first = table.sample[0]
    words = [at for at in columns if not table.is_numeric(at)]
    if words and sum(any(first[at : at + 1]) for at in columns) > 1:
        raise ConvertError(
            f"{table.origin}:{line}: several columns may hold the label "
            f"({table.shown(columns)}). Choose one, as in --label-column {words[0] + 1}."
        )
