"""The datasets that a path or an s3:// URL names: one, or each in a recipe's output folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from convert import text
from convert.dataset.find import DatasetInfo, find_all
from convert.job import PathLike, expand_home, is_object_storage

if TYPE_CHECKING:
    from convert.dataset.remote import RemoteDataset


class Named(NamedTuple):
    """A dataset, and what the user calls it."""

    shown: str
    split: str | None
    """Its folder's name, if it is one of a recipe's."""
    info: DatasetInfo
    remote: "RemoteDataset | None" = None
    """If it is at a URL. The files of `info` then only stand in for its objects."""


def each(given: PathLike) -> Iterator[Named]:
    """One at a URL can be used only until the next is asked for."""
    if not is_object_storage(given):
        for info in find_all(given):
            split = None if info.path == Path(expand_home(given)) else info.path.name
            yield Named(_shown(given, split), split, info)
        return
    from convert.dataset import remote

    for split, (place, part) in remote.locate_all(os.fspath(given)).items():
        with remote.opened(place, part) as dataset:
            yield Named(_shown(given, split), split, dataset.info, dataset)


def unfinished(given: PathLike) -> list[str]:
    """A line for each split of a recipe's output folder that is still to be completed."""
    if is_object_storage(given):
        from convert.dataset import remote

        folders = remote.partial_folders(os.fspath(given))
    else:
        folders = sorted(folder.name for folder in Path(expand_home(given)).glob("*.partial/"))
    return [
        f"{_shown(given, name.removesuffix('.partial'))}: it is unfinished. Run its conversion "
        "again with --resume."
        for name in folders
    ]


def _shown(given: PathLike, split: str | None) -> str:
    return text.show(os.path.join(given, split) if split else given)
