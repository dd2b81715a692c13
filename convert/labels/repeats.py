"""Stops for a LIST that names one image twice, and so would give it two records that differ."""

import operator

import numpy as np

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError, doubt
from convert.fields import Vector
from convert.names import plain_name, plain_names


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


def refuse_two_spellings(entries: Entries, listed: Entries) -> None:
    """Each of the two records would have only some of the image's boxes. `listed` has the names
    as they were before they were matched to the files."""
    seen: dict[bytes, int] = {}
    for index in range(len(entries)):
        if (first := seen.setdefault(plain_name(entries.name(index)), index)) != index:
            raise ConvertError(
                f"{listed.describe(index)} is the same file as {text.show(listed.name(first))}. "
                "Spell them alike."
            )
