"""From a table's rows to entries with labels, and with the extra columns that a job wants."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from convert.column import Column, ColumnBuilder
from convert.entries import Entries, place
from convert.errors import ConvertError, log
from convert.labels.class_warnings import warn_of_unlikely_classes
from convert.labels.classes import Classes
from convert.labels.lines import NUMBER, LineError, fields
from convert.labels.numbers import DECIMAL_COMMA, DecimalMarks, may_all_be_thousands, with_point
from convert.labels.roles import Roles, is_titled_as_label, option_value
from convert.labels.rules import EntriesBuilder, Rules
from convert.labels.tables import Cells, Chunk, Table
from convert.names import plain_cell


class Rows:
    """A table's chunks as text. It gathers the columns to keep, to group and to split by."""

    def __init__(self, table: Table, roles: Roles) -> None:
        self._table, self._roles = table, roles
        self._builders = {at: ColumnBuilder() for at in (*roles.keep, *roles.group, *roles.split)}
        self._may_have_thousands = bool(roles.keep) and table.point_may_group_thousands()

    def __iter__(self) -> Iterator[Chunk]:
        table, roles = self._table, self._roles
        for lines, columns in table.chunks(None if roles.labels is None else roles.used):
            for at, builder in self._builders.items():
                table.collect(columns[at], builder)
            texts = {at: table.texts(values) for at, values in columns.items()}
            names = texts[roles.image]
            if not all(names) or b"\n" in (joined := b"".join(names)) or b"\0" in joined:
                bad = (not name or b"\n" in name or b"\0" in name for name in names)
                line = next(line for line, is_bad in zip(lines, bad, strict=True) if is_bad)
                raise ConvertError(
                    f"{place(table.origin, table.unit, line)}: column {roles.image + 1} holds no "
                    "image's name."
                )
            yield Chunk(lines, texts)

    def complete(self, entries: Entries, owners: NDArray[np.uint32] | None = None) -> Entries:
        """`owners` has each row's entry, where an entry may have several rows."""
        table, roles = self._table, self._roles
        built: dict[int, Column] = {at: builder.build() for at, builder in self._builders.items()}
        if owners is not None:
            built = {at: self._of_images(column, at, owners) for at, column in built.items()}
        return dataclasses.replace(
            entries,
            unit=table.unit,
            reading=roles.describe(table),
            columns={table.name(at): self._kept(built[at]) for at in roles.keep},
            groups=built[roles.group[0]] if roles.group else None,
            folds=built[roles.split[0]] if roles.split else None,
        )

    def _kept(self, column: Column) -> Column:
        """Beside decimal commas, 1.200 is no fraction, and stays as it was typed."""
        cells = map(column.text, range(len(column)))
        if column.kind == "float" and self._may_have_thousands and may_all_be_thousands(cells):
            return dataclasses.replace(column, kind="str")
        return column

    def _of_images(self, column: Column, at: int, owners: NDArray[np.uint32]) -> Column:
        own = column.take(np.unique(owners, return_index=True)[1].astype(np.uint32))
        pairs = ((column.text(row), own.text(owner)) for row, owner in enumerate(owners.data))
        if any(plain_cell(cell) != plain_cell(first) for cell, first in pairs):
            log.warning(
                f"{self._table.origin}: the rows of one image differ in the column "
                f"{self._table.shown([at])}. Each image gets the cell of its first row."
            )
        return own


def read_labels(table: Table, roles: Roles, rules: Rules) -> Entries:
    rules = with_stored_classes(table, roles, rules)
    builder, rows = EntriesBuilder(table.origin, rules, table.unit), Rows(table, roles)
    marks = DecimalMarks(table.decimal_comma)
    for lines, columns in rows:
        names = columns.pop(roles.image) if roles.labels is None else columns[roles.image]
        wanted = [columns[at] for at in (columns if roles.labels is None else roles.labels)]
        if roles.labels and len(wanted) > 1 and not rules.tags:
            _refuse_gaps(table, dict(zip(roles.labels, wanted, strict=True)), lines)
        wanted = [cells for cells in wanted if any(cells)]
        if not rules.multi_label and len(wanted) <= 1 and all(map(all, wanted)):
            builder.extend(names, wanted[0] if wanted else None, lines)
            continue
        for line, name, *cells in zip(lines, names, *wanted, strict=True):
            labels = [cell for cell in cells if cell]
            try:
                if rules.multi_label and not rules.tags:
                    marks.note(labels, line)
                    labels = _numbers(labels, table.decimal_comma)
            except LineError as error:
                raise error.at(table.origin, line, table.unit) from None
            builder.add(name, labels, line)
    marks.check(table.origin, table.unit)
    entries = builder.entries(allow_names=True, declared=categories(table, roles))
    if entries.classes and not rules.classes and not rules.tags:
        column = (roles.labels or roles.unused(table))[0]
        trusted = "--label-column" in rules.columns or is_titled_as_label(table, column)
        warn_of_unlikely_classes(entries, option_value(table, [column]), trusted)
    return rows.complete(entries)


def with_stored_classes(table: Table, roles: Roles, rules: Rules) -> Rules:
    """The file itself may have names for the numbers in its one column of labels."""
    if not roles.labels or len(roles.labels) > 1:
        return rules
    if not (names := table.class_names(roles.labels[0])):
        return rules
    stored = Classes(names, table.origin)
    return dataclasses.replace(rules, classes=rules.classes or stored, stored=stored)


def categories(table: Table, roles: Roles) -> list[str]:
    return [name for at in roles.labels or () for name in table.categories(at)]


def _refuse_gaps(table: Table, labels: dict[int, Cells], lines: Sequence[int]) -> None:
    """The labels after an empty cell would move into its place."""
    for column, cells in labels.items():
        if not all(cells) and (any(cells) or table.cells(column)):
            raise LineError(
                f"the column {table.shown([column])} is empty, and every image needs all its "
                "labels. Fill it in, or name the other columns with --label-column"
            ).at(table.origin, lines[cells.index(b"")], table.unit)


def _numbers(labels: Cells, decimal_comma: bool) -> Cells:
    """One cell may hold them all."""
    if len(labels) == 1 and labels[0].startswith(b"[") and labels[0].endswith(b"]"):
        return [part.strip(b"\"'") for part in fields(labels[0][1:-1])]
    if len(labels) != 1 or decimal_comma:
        labels = [with_point(label) for label in labels]
    elif DECIMAL_COMMA.fullmatch(labels[0]):
        raise LineError(
            f"{labels[0][:60].decode()} may be one label or two. Write a point or a space in it"
        )
    if len(labels) == 1 and all(map(NUMBER.fullmatch, parts := fields(labels[0]))):
        return parts
    return labels
