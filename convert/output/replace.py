"""Replacing a dataset deletes its own files alone. Whatever the user has added to it stays."""

import contextlib
import filecmp
import itertools
import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Self

from convert import text
from convert.catalog import FORMATS, FormatInfo
from convert.dataset.find import format_of
from convert.errors import ConvertError, log
from convert.formats import manifest
from convert.formats.manifest import Manifest
from convert.system import disk


class OwnFiles:
    """The paths of a dataset's files, from its top folder."""

    def __init__(self, kind: FormatInfo | None, files: set[str], stores: set[str]) -> None:
        """`stores` are the folders that are a store. What they hold changes with use."""
        self._files, self._store_files = files, kind.store_files if kind else ""
        self._stores = stores | {posixpath.join(store, manifest.LABEL_STORE) for store in stores}
        parents = (PurePosixPath(path).parents for path in (*files, *self._stores))
        self.folders = self._stores | set(map(str, itertools.chain.from_iterable(parents)))

    @classmethod
    def listed_in(cls, content: Manifest) -> Self:
        files = {manifest.NAME, *content.side_files, *(content.index_files or ())}
        files.update(f"{shard.path}/{shard.file}" for shard in content.shards if shard.file)
        stores = {shard.path for shard in content.shards if not shard.file}
        return cls(
            FORMATS[content.format],
            set(map(posixpath.normpath, files)),
            {"" if store == "." else store for store in stores},
        )

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        """Without a sound manifest, the folder is at most one store, as Caffe writes it."""
        with contextlib.suppress(ConvertError):
            if content := manifest.read(folder):
                return cls.listed_in(content)
        return cls(format_of(folder), set(), {""})

    def __contains__(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        in_store = folder in self._stores and re.fullmatch(self._store_files, name)
        return path in self._files or bool(in_store)


def retire(old: Path, new: Path) -> None:
    """Delete the old dataset, and move what else its folder holds to the same place in the new.

    What cannot be moved or deleted stays in `old`. After a crash, this may be done again.
    """
    own = OwnFiles.in_folder(old)
    # These two go last, since they tell which of the other files are the dataset's.
    last = {manifest.MEAN: 1, manifest.NAME: 2}

    def clear(folder: Path, target: Path) -> None:
        for path in sorted(folder.iterdir(), key=lambda path: last.get(path.name, 0)):
            name, place = str(path.relative_to(old)), target / path.name
            with contextlib.suppress(OSError):
                if _is_folder(path) and (name in own.folders or _is_folder(place)):
                    clear(path, place)
                elif not _is_folder(path) and (name in own or _is_old_mean(path, old, place)):
                    path.unlink()
                else:
                    _move(path, place)
        folder.rmdir()

    with contextlib.suppress(OSError):
        clear(old, new)


def spare_name(name: str, is_taken: Callable[[str], bool]) -> str:
    """For a file of the user's whose own name the new dataset needs."""
    names = (f"{name}.old{number if number > 1 else ''}" for number in itertools.count(1))
    return next(itertools.filterfalse(is_taken, names))


def warn_of_renaming(shown: str, spare: str) -> None:
    name = text.show(posixpath.basename(spare))
    log.warning(f"the new dataset has its own {shown}, so the one that was there is now {name}.")


def _move(path: Path, place: Path) -> None:
    disk.make_folder(place.parent)
    if not os.path.lexists(place):
        path.rename(place)
    else:
        path.rename(spare := spare_name(str(place), os.path.lexists))
        warn_of_renaming(text.show(place), spare)
    disk.sync(place.parent)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_old_mean(path: Path, old: Path, place: Path) -> bool:
    """Whether it is the copy that --mean made, and has been written anew."""
    mean = old / manifest.MEAN
    return place.is_file() and mean.is_file() and filecmp.cmp(path, mean, shallow=False)
