"""Columns that tie images together, such as a patient's id, and that --split must not ignore."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from convert import text
from convert.columns import ScalarColumn
from convert.entries import Entries
from convert.errors import ConvertError, doubt
from convert.labels.numbers import MISSING
from convert.labels.rules import Rules
from convert.labels.tables.table import title
from convert.labels.textfile import raw
from convert.names import plain_cell

_GROUPS = ("patient", "subject", "study", "video")
_GROUP_TITLE = re.compile(
    rf"(?:id|source|src|anon|anonymi[sz]ed|original|orig)?({'|'.join(_GROUPS)})s?"
    r"(?:u?u?ids?|identifier|instanceuid|no|nr|num|number|name|code|key|idx|index|hash|ref"
    r"|file|filename|path|url)?"
)
_IMAGE_TITLES = ("file_name", "image")


def titled_as_groups(titles: Sequence[str]) -> list[int]:
    """Those that name a patient, subject, study or video, in that order."""
    matches = (_GROUP_TITLE.fullmatch(title(raw(one))) for one in titles)
    return [at for _, at in sorted((_GROUPS.index(m[1]), at) for at, m in enumerate(matches) if m)]


def refuse_ungrouped(
    entries: Entries, column: ScalarColumn, owners: Sequence[int], name: str, image_column: str
) -> None:
    """`owners` has the entry of each cell. The columns' names are quoted for a shell."""
    first: dict[bytes, int] = {}
    shared = None
    for row in np.flatnonzero(~column.missing).data:
        cell, entry = plain_cell(column.text(row)), owners[row]
        if not cell or cell in MISSING:
            continue
        other = first.setdefault(cell, entry)
        if not shared and other != entry and entries.name(other) != entries.name(entry):
            shared = cell
        if shared and len(first) > 1:
            doubt(
                f"{entries.origin}: several images share a value of the column {name}, such as "
                f"{text.show(shared[:60])}, and --split would put them in different splits. To "
                f"keep them together, add --group-column {name}. To split image by image, add "
                f"--group-column {image_column}."
            )


def with_groups(entries: Entries, columns: Mapping[str, ScalarColumn], rules: Rules) -> Entries:
    """For a source that is no table, but has `columns` with a cell for each entry."""
    names = list(columns)
    for at in titled_as_groups(names) if rules.draws_splits else ():
        name = shlex.quote(text.show(names[at]))
        refuse_ungrouped(entries, columns[names[at]], range(len(entries)), name, _IMAGE_TITLES[0])
    chosen = str(next(iter(rules.columns.get("--group-column", _IMAGE_TITLES))))
    if chosen in _IMAGE_TITLES:
        return entries
    if chosen not in columns:
        raise ConvertError(
            f"--group-column: {entries.origin} has no column {text.show(chosen)}. Check its title, "
            "and name it with --keep too."
        )
    return replace(entries, groups=columns[chosen])
