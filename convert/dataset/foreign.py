"""Shard files without a manifest of ours, as other programs write them."""

import os
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name

from convert import text
from convert.catalog import FORMATS, FormatInfo
from convert.errors import DamageError
from convert.formats.manifest import Store

_SPLIT = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test)(?![a-z])|^([a-z]\w*)-\d+-of-")
_ONE_OF = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)")
_NUMBERED = re.compile(r"(\D*)([0-9]+)(\.\w+)")
_ALONE = "To read one shard alone, name its file."
_IMAGE = re.compile(r"(?i).*\.(jpe?g|png|webp|bmp|tiff?)")
_OWN_FOLDERS = ("data", "index")
_MAX_PROBED = 3


def find_shards(place: Path) -> tuple[FormatInfo, list[Store]] | None:
    """The shards that `place` is or holds. FOLDER/val stands for the shards of that split."""
    if not place.exists():
        kind, stores = (place.parent.is_dir() and find_shards(place.parent)) or (None, [])
        chosen = [store for store in stores if store.split == place.name]
        return (kind, chosen) if kind and chosen else None
    files = [place] if place.is_file() else _files_in(place)
    for kind in (kind for kind in FORMATS.values() if kind.recognizer):
        own = [f for f in files if f == place or re.fullmatch(kind.shard_names, f.name)]
        if any(map(resolve_name(kind.recognizer), own[:_MAX_PROBED])):
            if place.is_dir():
                _check_complete(own)
            stores = [Store(file, named_split=_split_of(file)) for file in own]
            return kind, sorted(stores, key=lambda store: store.split or "")
    return None


def _files_in(folder: Path) -> list[Path]:
    """Empty if the folder also has images, or subfolders that may hold some."""
    files = []
    with os.scandir(folder) as listing:
        for entry in (entry for entry in listing if not entry.name.startswith(".")):
            if _IMAGE.fullmatch(entry.name) or (entry.is_dir() and entry.name not in _OWN_FOLDERS):
                return []
            if entry.is_file():
                files.append(Path(entry))
            elif entry.is_dir():
                files += _files_in(Path(entry))
    return sorted(files)


def _split_of(file: Path) -> str | None:
    match = _SPLIT.search(file.name)
    return match[1] or match[2] if match else None


def _check_complete(files: list[Path]) -> None:
    """Raises DamageError if the numbers in the shards' names show that one is missing."""
    numbered = filter(None, (_NUMBERED.fullmatch(file.name) for file in files))
    for first, second in pairwise(sorted(numbered, key=lambda match: (match[1], int(match[2])))):
        if first[1] == second[1] and int(second[2]) > int(first[2]) + 1:
            name = f"{first[1]}{int(first[2]) + 1:0{len(first[2])}d}{first[3]}"
            raise DamageError(f"{text.show(files[0].parent)} lacks {text.show(name)}. {_ALONE}")
    matches = filter(None, (_ONE_OF.match(file.name) for file in files))
    for (start, total), found in Counter((m[1], int(m[3])) for m in matches).items():
        if found < total:
            raise DamageError(
                f"{text.show(files[0].parent)} has {found:,} of the {total:,} shards of "
                f"{text.show(start)}. {_ALONE}"
            )
