"""Paths that name several shards, such as set/{train,val}-{0000..0099}.tar."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from convert import text
from convert.catalog import MAX_SHARDS
from convert.errors import ConvertError, UsageError
from convert.paths import matching
from convert.storage.remote_path import RemotePath

_RANGE = re.compile(r"([0-9]{1,18})\.\.([0-9]{1,18})")
_BRACES = re.compile(rf"\{{({_RANGE.pattern}|[^{{}}]*,[^{{}}]*)\}}")


def is_pattern(path: Path) -> bool:
    rest = os.fspath(path.relative_to(_literal_start(path)))
    return "*" in rest or bool(_BRACES.search(rest))


def matches(pattern: Path) -> tuple[list[Path], list[Path]]:
    """The paths that exist, and those that do not. Raises ConvertError if none exists."""
    if isinstance(start := _literal_start(pattern), RemotePath):
        start.list_all()
    names = _expanded(os.fspath(pattern.relative_to(start)), text.show(pattern))
    found: list[Path] = []
    absent = []
    for name in names:
        if "*" in name:
            own = sorted(matching(start, glob.escape(name).replace("[*]", "*")), key=str)
        else:
            own = [start / name] if _exists(start / name) else []
        found += own
        absent += [] if own else [start / name]
    if not found:
        example = f", such as {text.show(absent[0])}" if len(absent) > 1 else ""
        raise ConvertError(f"{text.show(pattern)} names only shards that are missing{example}.")
    return list(dict.fromkeys(found)), absent


def _literal_start(path: Path) -> Path:
    """Braces or a * in the name of something that exists are only letters."""
    places = path, *path.parents
    return next((p for p in places if not re.search("[*{]", str(p)) or _exists(p)), path)


def _exists(path: Path) -> bool:
    return path.exists() if isinstance(path, RemotePath) else os.path.lexists(path)


def _expanded(pattern: str, shown: str) -> list[str]:
    """The innermost braces go first, so that they may be nested."""
    names = [pattern]
    while any(map(_BRACES.search, names)):
        longer: dict[str, None] = {}
        for name in (new for old in names for new in _expanded_once(old)):
            longer[name] = None
            if len(longer) > MAX_SHARDS:
                raise UsageError(
                    f"{shown} names more than {MAX_SHARDS:,} shards. Check its numbers, or give "
                    "the shards' folder."
                )
        names = list(longer)
    return names


def _expanded_once(name: str) -> Iterator[str]:
    if not (braces := _BRACES.search(name)):
        yield name
        return
    for choice in _choices(braces[1]):
        yield name[: braces.start()] + choice + name[braces.end() :]


def _choices(inside: str) -> Iterator[str]:
    """As in a shell, a leading zero at either end of a range pads all its numbers."""
    if not (numbers := _RANGE.fullmatch(inside)):
        return iter(inside.split(","))
    ends = numbers.groups()
    is_padded = any(len(end) > 1 and end.startswith("0") for end in ends)
    width, (low, high) = max(map(len, ends)) if is_padded else 1, sorted(map(int, ends))
    return (f"{number:0{width}d}" for number in range(low, high + 1))
