"""The shards that are missing, going by the numbers in the names of the others."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

from convert import text
from convert.errors import DamageError

_ONE_OF = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)(.*)")
_NUMBERED = re.compile(r"(.*?)([0-9]+)((?:\.[A-Za-z]\w*)+)")
_MOST_SHOWN = 8


def check_totals(files: Iterable[Path]) -> None:
    """Raises DamageError if names such as train-00000-of-00004 promise more shards."""
    groups = defaultdict[tuple[Path, str, str], list[re.Match[str]]](list)
    for file in files:
        if match := _ONE_OF.fullmatch(file.name):
            groups[file.parent, match[1], match[3]].append(match)
    for (folder, start, total), matches in groups.items():
        numbers = sorted({match[2] for match in matches}, key=int)
        if len(numbers) < int(total):
            ends = {re.sub(r"^-[0-9a-f]+", "-*", match[4]) for match in matches}  # The Hub's hash.
            end = min(ends) if len(ends) == 1 else f"{{{','.join(sorted(ends))}}}"
            pattern = folder / f"{start}-{{{numbers[0]}..{numbers[-1]}}}-of-{total}{end}"
            raise DamageError(
                f"{text.show(folder)} has {len(numbers):,} of the {int(total):,} shards of "
                f"{text.show(start)}. To read only those, give {shlex.quote(text.show(pattern))}."
            )


def missing(top: Path, files: Iterable[Path]) -> list[str]:
    """Each gap in plain numbers such as 00000.tar, as a name or a range of names below `top`."""
    groups = defaultdict[Path, dict[int, re.Match[str]]](dict)
    for file in files:
        if not _ONE_OF.fullmatch(file.name) and (match := _NUMBERED.fullmatch(file.name)):
            groups[file.relative_to(top).with_name(f"{match[1]}#")][int(match[2])] = match
    gaps = []
    for series, numbered in groups.items():
        for before, after in pairwise(sorted(numbered)):
            if after > before + 1:
                start, digits, end = numbered[before].groups()
                edges = dict.fromkeys((before + 1, after - 1))
                names = (series.with_name(f"{start}{n:0{len(digits)}d}{end}") for n in edges)
                gaps.append(" to ".join(map(text.show, names)))
    return gaps


def warning(shown: str, absent: Sequence[str]) -> str:
    more = f" and {len(absent) - _MOST_SHOWN:,} more" if len(absent) > _MOST_SHOWN else ""
    return f"{shown} lacks {', '.join(absent[:_MOST_SHOWN])}{more}. The other shards are read."
