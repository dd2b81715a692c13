"""From a table's rows to entries with labels, and with the extra columns that a job wants."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from convert import text
from convert.columns import ScalarColumn, ScalarsBuilder
from convert.entries import Entries, place
from convert.errors import ConvertError, doubt
from convert.fields import Float, Text
from convert.labels.builder import EntriesBuilder
from convert.labels.classes import Classes
from convert.labels.errors import LineError
from convert.labels.groups import refuse_ungrouped, titled_as_groups
from convert.labels.numbers import MISSING, DecimalMarks, may_all_be_thousands, split_numbers
from convert.labels.rules import Rules
from convert.labels.splits import without_labels
from convert.labels.tables.table import Cells, Chunk, Roles, Table
from convert.names import plain_cell

_PerRow = Sequence[int]


class Rows:
    """A table's chunks as text. It gathers the columns to keep, to group and to split by."""

    def __init__(self, table: Table, roles: Roles, rules: Rules) -> None:
        self._table, self._roles = table, roles
        self._missing = {cell for cell in MISSING if cell.decode() not in (rules.classes or ())}
        """NaN is an empty cell, unless it is listed as a class."""
        spare = {*roles.unused(table), *roles.keep} if rules.draws_splits else set()
        self._likely_groups = [at for at in titled_as_groups(table.titles) if at in spare]
        gathered = *roles.keep, *roles.group, *roles.split, *self._likely_groups
        self._builders = {
            at: ScalarsBuilder(table.declared(at)) for at in (*gathered, *roles.sources.values())
        }
        self._declares_splits = "--split-column" in rules.columns
        self._may_have_thousands = bool(roles.keep) and table.point_may_group_thousands()

    def __iter__(self) -> Iterator[Chunk]:
        table, roles = self._table, self._roles
        wanted = None if roles.labels is None else roles.used | {*self._likely_groups}
        for lines, columns in table.chunks(wanted, roles.image):
            for at, builder in self._builders.items():
                table.collect(columns[at], builder)
            texts = {at: table.texts(values) for at, values in columns.items()}
            names = texts[roles.image]
            if not all(names) or b"\n" in (joined := b"".join(names)) or b"\0" in joined:
                bad = (not name or b"\n" in name or b"\0" in name for name in names)
                line = next(line for line, is_bad in zip(lines, bad, strict=True) if is_bad)
                where = place(table.origin, table.unit, line)
                raise ConvertError(f"{where}: column {roles.image + 1} holds no image's name.")
            for at, cells in texts.items():
                if at != roles.image and not self._missing.isdisjoint(cells):
                    texts[at] = [b"" if cell in self._missing else cell for cell in cells]
            yield Chunk(lines, texts)

    def complete(self, entries: Entries, owners: _PerRow = (), lines: _PerRow = ()) -> Entries:
        """Where an entry may have several rows, each row's entry and line are given."""
        table, roles = self._table, self._roles
        built = {at: builder.build() for at, builder in self._builders.items()}
        for at in self._likely_groups:
            names = table.typed([at]), table.typed([roles.image])
            refuse_ungrouped(entries, built[at], owners or range(len(entries)), *names)
        # An image's rows stay together anyway, so to group by its column is to have no groups.
        group = [at for at in roles.group if at != roles.image]
        if owners:
            wanted = *roles.keep, *group, *roles.split, *roles.sources.values()
            built = {at: self._of_images(entries, built[at], at, owners, lines) for at in wanted}
        return dataclasses.replace(
            entries,
            columns={table.name(at): self._kept(built[at]) for at in roles.keep}
            | {name: built[at] for name, at in roles.sources.items()},
            declares_splits=self._declares_splits,
            groups=built[group[0]] if group else None,
            folds=built[roles.split[0]] if roles.split else None,
        )

    def _kept(self, column: ScalarColumn) -> ScalarColumn:
        """Beside decimal commas, 1.200 is no fraction, and stays as it was typed."""
        cells = map(column.text, range(len(column)))
        if column.field == Float() and self._may_have_thousands and may_all_be_thousands(cells):
            return dataclasses.replace(column, field=Text())
        return column

    def _of_images(
        self, entries: Entries, column: ScalarColumn, at: int, owners: _PerRow, lines: _PerRow
    ) -> ScalarColumn:
        own = column.take(np.unique(owners, return_index=True)[1].astype(np.uint32))
        table = self._table
        for row, entry in enumerate(() if at == self._roles.image else owners):
            if plain_cell(column.text(row)) != plain_cell(own.text(entry)):
                doubt(
                    f"{place(table.origin, table.unit, lines[row])}: "
                    f"{text.show(entries.name(entry))} has another {table.shown([at])} on "
                    f"{table.unit} {entries.lines[entry]}. Make them agree, or drop that column."
                )
        return own


def read_labels(table: Table, roles: Roles, rules: Rules) -> Entries:
    builder, rows = EntriesBuilder(table.origin, rules, table.unit), Rows(table, roles, rules)
    marks, bare = DecimalMarks(table.decimal_comma), bytearray()
    for lines, columns in rows:
        if roles.split and len(roles.labels or ()) == 1 and not rules.multi_label:
            own = columns[at := roles.label_columns(table)[0]]  # A test set may have no labels.
            bare.extend(not cell for cell in own)
            columns[at] = [cell or b"-1" for cell in own]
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
                    labels = split_numbers(labels, table.decimal_comma)
            except LineError as error:
                raise error.at(table.origin, line, table.unit) from None
            builder.add(name, labels, line)
    marks.check(table.origin, table.unit)
    entries = rows.complete(builder.entries(allow_names=True, declared=categories(table, roles)))
    return without_labels(entries, np.frombuffer(bare, np.bool_))


def with_stored_classes(table: Table, roles: Roles, rules: Rules) -> Rules:
    """The file itself may have names for the numbers in its one column of labels."""
    labels = roles.labels or []
    if len(labels) != 1 or not (names := table.class_names(labels[0])):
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
