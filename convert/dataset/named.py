"""The datasets that a path or an s3:// URL names: one, or each in a recipe's output folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from convert import text
from convert.dataset.find import UNFINISHED, DatasetInfo, find_all
from convert.paths import PathLike, expand_home, is_object_storage

if TYPE_CHECKING:
    from convert.dataset.remote import RemoteDataset


class NamedDataset(NamedTuple):
    """A dataset, and what the user calls it."""

    shown: str
    split: str | None
    """Its folder's name, if it is one of a recipe's."""
    info: DatasetInfo
    remote: "RemoteDataset | None" = None
    """Set for a dataset at a URL. The files of `info` are then placeholders for its objects."""


def datasets(given: PathLike) -> Iterator[NamedDataset]:
    """A dataset at a URL is valid only until the next one is yielded."""
    if not is_object_storage(given):
        for info in find_all(given):
            split = None if info.path == Path(expand_home(given)) else info.path.name
            yield NamedDataset(_shown(given, split), split, info)
        return
    from convert.dataset import remote

    for split, (place, part) in remote.locate_all(os.fspath(given)).items():
        with remote.opened(place, part) as dataset:
            yield NamedDataset(_shown(given, split), split, dataset.info, dataset)


def unfinished_splits(given: PathLike) -> list[str]:
    """A line for each split of a recipe's output folder that is still to be completed."""
    if is_object_storage(given):
        from convert.dataset import remote

        folders = remote.partial_folders(os.fspath(given))
    else:
        folders = sorted(folder.name for folder in Path(expand_home(given)).glob("*.partial/"))
    return [f"{_shown(given, name.removesuffix('.partial'))}: it {UNFINISHED}" for name in folders]


def _shown(given: PathLike, split: str | None) -> str:
    return text.show(os.path.join(given, split) if split else given)
