"""Stops for a table whose labels are likely not what its author meant."""

import operator
import shlex
from collections.abc import Collection

import numpy as np

from convert import text
from convert.entries import Entries
from convert.errors import doubt, log
from convert.fields import Vector
from convert.labels.roles import CAPTION_TITLE, is_titled_as_label, keep_advice, option_value
from convert.labels.tables import Table
from convert.names import plain_name, plain_names

_NAMES_SAMPLED, _FEW_CLASSES, _WORDS_IN_A_CAPTION = 20_000, 20, 4


def refuse_unlikely_classes(entries: Entries, table: Table, column: int) -> None:
    """For a column of names that no option chose."""
    classes, name = entries.classes or (), option_value(table, [column])
    names = classes[:_NAMES_SAMPLED]
    if not is_titled_as_label(table, column) and _are_texts(entries, table.titles[column]):
        what, example, advice = "text", names[0], keep_advice(name)
    elif separator := _tag_separator(names):
        what, example = "several tags in a cell", next(one for one in names if separator in one)
        advice = f"To keep them all, add --tags {shlex.quote(separator)}."
    else:
        if _are_made_of_others(names, " "):
            log.warning(
                f"{table.top}: some classes in the column {table.shown([column])} are made of "
                "other classes' names. If a cell holds several tags, add --tags ' '."
            )
        return
    doubt(
        f"{table.top}: the column {table.shown([column])} seems to hold {what}, such as "
        f"'{text.show(example[:60])}'. {advice} To take each cell as a class, add --label-column "
        f"{name}."
    )


def _are_texts(entries: Entries, title: str) -> bool:
    """Captions, paths and the like, which hardly repeat."""
    names, count = (entries.classes or ())[:_NAMES_SAMPLED], len(entries.classes or ())
    words = sum(len(name.split()) for name in names) / len(names)
    is_long = words >= _WORDS_IN_A_CAPTION
    if CAPTION_TITLE.fullmatch(title) and (words > 1 or count == len(entries)):
        return True
    if count == len(entries) > 1:
        return is_long or count > _FEW_CLASSES or all("/" in name for name in names)
    return is_long and count > max(_FEW_CLASSES, len(entries) / 2)


def _tag_separator(names: Collection[str]) -> str | None:
    """The character at which some names fall into parts that look like classes of their own."""
    for separator in "|;,+/":
        parts = [{part.strip() for part in name.split(separator)} - {""} for name in names]
        if not (several := [some for some in parts if len(some) > 1]):
            continue
        uses = sum(map(len, parts)) / len(set().union(*parts))
        reused = separator in ",+" and len(several) > 1 and uses >= 1.3
        if separator in "|;" or reused or _are_made_of_others(names, separator):
            return separator
    return None


def _are_made_of_others(names: Collection[str], separator: str) -> bool:
    whole = set(names)
    several = [{*map(str.strip, name.split(separator))} for name in names if separator in name]
    return sum(parts <= whole for parts in several) > len(several) / 4


def refuse_two_classes(entries: Entries) -> Entries:
    """An image may stand on several rows, but each would be a record with its own label."""
    if not (label := entries.label) or (isinstance(label.field, Vector) and not entries.classes):
        return entries
    hashes = np.empty(len(entries), np.int64)
    for start, names in entries.name_batches():
        hashes[start : start + len(names)] = list(map(hash, plain_names(names)))
    ordered = np.sort(hashes)
    if not (ordered[1:] == ordered[:-1]).any():
        return entries
    order = np.argsort(hashes, kind="stable")
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1])
    firsts, seconds = order[repeats], order[repeats + 1]
    pairs = (label.values(own.astype(np.uint32)) for own in (firsts, seconds))
    differ = np.fromiter(map(operator.ne, *pairs), np.bool_)
    for second, first in sorted(zip(seconds[differ].data, firsts[differ].data, strict=True)):
        if plain_name(entries.name(first)) == plain_name(entries.name(second)):
            doubt(
                f"{entries.describe(second)} has another label on {entries.unit} "
                f"{entries.lines[first]}. Keep one of the two, or put its labels in one cell and "
                "add --tags with their separator."
            )
    return entries
