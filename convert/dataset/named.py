"""The datasets that a path or a URL names: one, or each in a recipe's output folder."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from convert import text
from convert.dataset.find import UNFINISHED, DatasetInfo, find_all
from convert.errors import AccessError
from convert.paths import PathLike
from convert.storage.remote_path import as_path


class NamedDataset(NamedTuple):
    """A dataset, and what the user calls it."""

    shown: str
    split: str | None
    """Its folder's name, if it is one of a recipe's."""
    info: DatasetInfo


def datasets(given: PathLike) -> Iterator[NamedDataset]:
    for info in find_all(given):
        split = None if info.path == as_path("the dataset", given) else info.path.name
        yield NamedDataset(_shown(given, split), split, info)


def unfinished_splits(given: PathLike) -> list[str]:
    """A line for each split of a recipe's output folder that is still to be completed."""
    names = []
    with contextlib.suppress(AccessError):  # Reading may be all that is allowed.
        folders = as_path("the dataset", given).glob("*.partial/")
        names = sorted(folder.stem for folder in folders if folder.is_dir())
    return [f"{_shown(given, name)}: it {UNFINISHED}" for name in names]


def _shown(given: PathLike, split: str | None) -> str:
    return text.show(os.path.join(given, split) if split else given)
