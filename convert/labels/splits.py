"""The splits that a source has of its own: as folders, or as a column."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.entries import NO_LABEL, Entries
from convert.errors import doubt
from convert.labels.files.names import SPLITS, is_like_split
from convert.options import SPLIT_NAME
from convert.plan import listed_splits

_DEEPEST = 4


class InSplit(NamedTuple):
    """Where a folder lies."""

    split: str
    path: bytes
    """Without the split's folder, and without those that are around all the splits."""


def names_splits(title: str, cells: Iterable[bytes]) -> bool:
    """Whether a column with this plain title and these cells gives each row's split."""
    if title not in ("split", "subset"):
        return False
    names = {cell.strip() for cell in cells}
    return any(map(is_like_split, names)) and all(map(_can_name_split, names))


def without_labels(entries: Entries, bare: NDArray[np.bool_]) -> Entries:
    """The `bare` entries have the label -1. They are skipped, unless their whole split is so."""
    if not bare.any():
        return entries
    if bare.all():
        return replace(entries, label=None)
    if entries.folds:
        splits = listed_splits(entries, entries.folds)[1]
        bare = bare & np.isin(splits, splits[~bare])
    return entries.with_faults(bare, NO_LABEL)


def split_folders(
    folders: Collection[bytes], empty: Iterable[bytes], origin: str
) -> dict[bytes, InSplit]:
    """Each folder that lies in a split. Nothing, if ROOT has no folders for splits."""
    parts = {folder: folder.split(b"/")[:-1] for folder in folders}
    for depth in range(_DEEPEST):
        deep = {folder: own for folder, own in parts.items() if len(own) > depth}
        if not (splits := _splits_at(depth, list(deep.values()), len(deep) == len(parts), origin)):
            continue
        around = {tuple(own[:depth]) for own in deep.values() if own[depth] in splits}
        deep |= {folder: folder.split(b"/")[:-1] for folder in empty if folder.count(b"/") > depth}
        start = depth if len(around) == 1 else 0
        return {
            folder: InSplit(
                own[depth].decode().replace("-", "_"),  # Several loaders take no hyphen.
                b"/".join(own[start:depth] + own[depth + 1 :]),
            )
            for folder, own in deep.items()
            if own[depth] in splits
        }
    return {}


def _splits_at(depth: int, paths: list[list[bytes]], are_all: bool, origin: str) -> set[bytes]:
    """Beside two plain splits, any folder that has classes is one too."""
    names = {path[depth] for path in paths}
    plain = {name for name in names if name.lower() in SPLITS}
    alike = {name for name in names if is_like_split(name) and _can_name_split(name)}
    if alike == names and (len(names) > 1 or (plain and are_all)):
        return names
    if len(plain) < 2:
        return set()
    nested = {path[depth] for path in paths if len(path) > depth + 1}
    if not nested & plain:
        doubt(
            f"{origin} has the folders {', '.join(map(text.show, sorted(plain)))}, which look like "
            f"splits, beside {text.show(min(names - alike))}, which does not. If they are splits, "
            "move that away. If they are classes, list them in a file, and give that as --classes."
        )
        return set()
    return alike | set(filter(_can_name_split, nested))


def _can_name_split(name: bytes) -> bool:
    return bool(re.fullmatch(SPLIT_NAME.encode(), name))
