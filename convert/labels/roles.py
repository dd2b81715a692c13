"""The options for a table's columns, on a source that is no table but has columns."""

import re
from dataclasses import replace

import numpy as np

from convert import text
from convert.columns import ClassColumn, LabelColumn, ScalarColumn, ScalarsBuilder
from convert.entries import IMAGE_SUFFIX, NO_LABEL, Entries
from convert.errors import ConvertError, log
from convert.fields import CAPTION, Integer, List, Vector
from convert.labels.boxes import objects
from convert.labels.builder import EntriesBuilder
from convert.labels.classes import Classes, class_name
from convert.labels.errors import LineError
from convert.labels.groups import with_groups
from convert.labels.numbers import split_numbers
from convert.labels.rules import Rules
from convert.labels.splits import names_splits, without_labels

COLUMN_OPTIONS = (
    *("--keep", "--image-column", "--label-column", "--group-column", "--split-column"),
    *("--tags", "--box-format none"),
)
_LABEL_TITLES = ("label", "class", "category", "target")
_EXTENSION = re.compile(IMAGE_SUFFIX.decode() + "$")


def plain_title(title: str) -> str:
    """The same for a WebDataset's .seg.png and seg, and for its .txt and caption."""
    plain = _EXTENSION.sub("", title.casefold().removeprefix(".")).removesuffix("_file_name")
    return CAPTION if plain == "txt" else plain


def find_title(entries: Entries, name: str) -> str | None:
    if name in entries.others:
        return name
    return next((own for own in entries.others if plain_title(own) == plain_title(name)), None)


def named_titles(rules: Rules) -> set[str]:
    """The plain ones, of the columns that an option names or that may have a role without one."""
    named = [name for option in rules.columns for name in rules.titles(option)]
    return set(
        map(plain_title, [*named, *rules.sources.values(), "split", "subset", objects.TITLE])
    )


def with_roles(
    entries: Entries, rules: Rules, finds_label: bool = False, label_title: str = "label"
) -> Entries:
    """The columns that become the label or the splits are no longer columns. The label that it
    has already becomes the column `label_title`, if another is named."""
    folds = next(iter(rules.titles("--split-column")), None)
    if not (folds or rules.join_splits or _has_splits(entries)):
        folds = next((t for t, own in entries.columns.items() if _names_splits(t, own)), None)
    if folds:
        folds, declares = (
            _title(entries, folds, "--split-column"),
            "--split-column" in rules.columns,
        )
        columns = {title: own for title, own in entries.columns.items() if title != folds}
        entries = replace(entries, folds=entries.columns[folds], declares_splits=declares)
        entries = replace(entries, columns=columns)
    titles = rules.titles("--label-column")
    if finds_label and rules.has_label and not (titles or entries.label or objects.find(entries)):
        titles = [title for title in _LABEL_TITLES if title in entries.columns][:1]
    is_own = entries.label and titles in ([label_title], ["label"], ["cls"])
    if titles and not (is_own and titles[0] not in entries.columns):
        entries = _with_label(_label_as_column(entries, label_title), titles, rules)
    return with_groups(entries, entries.columns, rules)


def only_kept(entries: Entries, rules: Rules) -> Entries:
    """Without the fields that --keep leaves out. It has no say over a SOURCE, or over boxes."""
    if "--keep" not in rules.columns or (word := rules.keep_word(entries.others.get)) == "all":
        return entries
    kept = {_title(entries, name, "--keep") for name in ([] if word else rules.titles("--keep"))}
    sources = (find_title(entries, own) for own in rules.sources.values())
    kept.update(filter(None, [*sources, None if entries.label else objects.find(entries)]))
    if not word and (unused := [text.show(title) for title in entries.others if title not in kept]):
        log.warning(f"{entries.origin} also holds {', '.join(unused)}, which --keep leaves out.")
    return replace(
        entries,
        columns={title: own for title, own in entries.columns.items() if title in kept},
        attached={title: own for title, own in entries.attached.items() if title in kept},
    )


def with_classes(label: LabelColumn, classes: Classes, origin: str) -> LabelColumn:
    """Labels that have names take their numbers from `classes`, and plain numbers their names."""
    if isinstance(label.field, Vector):
        return label.named(classes.names)
    names, used = label.field.classes, sorted(label.class_sizes().keys() - {-1})
    try:
        if names:
            wanted = (names[n] if names[n] in classes else class_name(names[n]) for n in used)
            new = list(map(classes.named, wanted))
        else:
            new = list(map(classes.numbered, used))
    except LineError as error:
        raise error.at(origin, " its labels") from None
    table = np.full(len(names or classes.names) + 1, -1, np.int32)
    table[used] = new
    return label.renumbered(table, classes.names)


def _title(entries: Entries, name: str, option: str) -> str:
    found = find_title(entries, name)
    if found is None or (option != "--keep" and found not in entries.columns):
        titles = ", ".join(
            map(text.show, entries.others if option == "--keep" else entries.columns)
        )
        has = f"It has {titles}." if titles else "It has none."
        raise ConvertError(f"{option}: {entries.origin} has no column {text.show(name)}. {has}")
    return found


def _has_splits(entries: Entries) -> bool:
    """Several, since the Hub calls any undivided set train."""
    folds = entries.folds
    return folds is not None and folds.text(0) != folds.text(len(folds) - 1)


def _names_splits(title: str, column: ScalarColumn) -> bool:
    return names_splits(title.lower(), map(column.text, range(len(column))))


def _label_as_column(entries: Entries, title: str) -> Entries:
    columns = dict(entries.columns)
    if isinstance(label := entries.label, ClassColumn):
        numbers = ScalarsBuilder(Integer(label.field.classes)).extend(label.labels.data)
        columns.setdefault(title.rpartition("/")[2], numbers.build())
    faults = entries.faults and entries.faults.without(NO_LABEL)
    return replace(entries, label=None, columns=columns, faults=faults)


def _with_label(entries: Entries, names: list[str], rules: Rules) -> Entries:
    titles = [_title(entries, name, "--label-column") for name in names]
    if objects.find(entries) == titles[0]:
        return objects.as_label(entries, titles[0], rules)
    columns = dict(entries.columns)
    chosen = [columns.pop(title) for title in titles]
    field = chosen[0].field.item if isinstance(chosen[0].field, List) else chosen[0].field
    if isinstance(field, Integer) and field.classes and len(chosen) == 1:
        stored = Classes(map(class_name, field.classes), entries.origin)
        rules = replace(rules, classes=rules.classes or stored, stored=stored)
    builder, bare = EntriesBuilder(entries.origin, rules, entries.unit), chosen[0].missing
    for index in range(len(entries)):
        cells = [b"" if own.missing[index] else own.text(index) for own in chosen]
        if not rules.tags:
            cells = [cell or b"-1" for cell in cells]
        if rules.multi_label and not rules.tags:
            cells = split_numbers(cells, False)
        builder.add(b"", cells, entries.lines.item(index))
    built = builder.entries(allow_names=True)
    entries = replace(entries, label=built.label, classes_inferred=built.classes_inferred)
    entries = replace(entries, columns=columns)
    return entries if rules.tags else without_labels(entries, bare)
