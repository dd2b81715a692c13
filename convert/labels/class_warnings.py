"""Warnings about class names that do not look like classes."""

import shlex
from collections.abc import Collection

from convert import text
from convert.entries import Entries
from convert.errors import log
from convert.labels.roles import keep_advice

_NAMES_SAMPLED, _FEW_CLASSES, _WORDS_IN_A_CAPTION = 20_000, 20, 3


def warn_of_unlikely_classes(entries: Entries, column: str, trusted: bool) -> None:
    """The column is `trusted` if an option or its title says that it holds the label."""
    names, count = (entries.classes or ())[:_NAMES_SAMPLED], len(entries.classes or ())
    start = f"{entries.origin}: the column {column} gives {count:,} classes"
    words = sum(len(name.split()) for name in names) / len(names)
    mostly_unique = count > len(entries) / 2 and (
        count > _FEW_CLASSES or words >= _WORDS_IN_A_CAPTION
    )
    if not trusted and count == len(entries) > 1:
        mostly_unique |= words > 1.5 or all("/" in name for name in names)
    tags, advice = _tag_separator(names), []
    if tags:
        advice.append(f"If a cell holds several tags, add --tags {shlex.quote(tags)}.")
    if mostly_unique:
        advice.append("If it holds no classes, name another with --label-column.")
        advice.append(keep_advice(column))
    if advice:
        example = next(name for name in names if not tags or tags in name)
        log.warning(
            f"{start} for {text.count(len(entries), 'image')}, such as "
            f"'{text.show(example[:60])}'. {' '.join(advice)}"
        )


def _tag_separator(names: Collection[str]) -> str | None:
    """The character at which some names fall into parts that look like classes of their own."""
    whole = set(names)
    for separator in "|;,+/ ":
        parts = [{part.strip() for part in name.split(separator)} - {""} for name in names]
        if not (several := [some for some in parts if len(some) > 1]):
            continue
        uses = sum(map(len, parts)) / len(set().union(*parts))
        reused = len(several) > 1 and uses >= (2 if separator in "/ " else 1.3)
        made_of_others = sum(some <= whole for some in several) > len(several) / 4
        if separator in "|;" or reused or made_of_others:
            return separator
    return None
