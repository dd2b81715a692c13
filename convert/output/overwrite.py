"""What --overwrite may replace. It deletes a dataset's own files, and what the user added stays."""

import contextlib
import filecmp
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Self
from urllib.parse import unquote

from convert import text
from convert.catalog import FORMATS, FormatInfo
from convert.dataset.find import format_of
from convert.errors import ConvertError, log
from convert.formats import manifest
from convert.formats.manifest import Manifest
from convert.output.layout import LOCK, RECORD
from convert.paths import PathLike, is_url
from convert.system import disk

_LOCAL_URL = re.compile(r"^(.*::)?(file|local)://|^(\w+::)+(?!\w+://)")


def obstacle(
    out: Path,
    shown: str,
    listing: Iterable[str],
    overwrite: bool,
    inputs: Iterable[PathLike],
    needs_no_manifest: bool,
) -> str | None:
    """Why what is at OUT must stay, on a disk or in a bucket. `listing` has the paths below it."""
    if not overwrite:
        return f"{shown} already exists."
    if source := (_input_under_url if is_url(out) else input_in_folder)(inputs, out):
        return f"replacing {shown} would delete the input {text.show(source)}."
    try:
        if not (needs_no_manifest or manifest.read(out)):
            return f"{shown} is not a dataset, so --overwrite will not delete it."
    except ConvertError as error:
        return f"{error} So --overwrite cannot tell the dataset's files from yours."
    for inner, _, file in sorted(name.rpartition("/") for name in listing if "/" in name):
        is_run = file == LOCK or (file == RECORD and inner.endswith(".partial"))
        if is_run or (file == manifest.NAME and manifest.is_ours(out / inner)):
            return f"replacing {shown} would delete {text.show(out / inner)}, inside it."
    return None


def advice(overwrite: bool) -> str:
    return "Choose another output." if overwrite else "Add --overwrite to replace it."


def local_paths(inputs: Iterable[PathLike]) -> Iterator[tuple[PathLike, Path]]:
    """Each input that is on a disk, with its real path, however it is spelled."""
    for given in inputs:
        if not is_url(path := _LOCAL_URL.sub("", os.fspath(given))):
            yield given, Path(os.path.realpath(path))


def input_in_folder(inputs: Iterable[PathLike], folder: Path) -> PathLike | None:
    """A bind mount gives one folder a second real path, so folders are compared by identity."""
    seen: set[Path] = set()
    for given, path in local_paths(inputs):
        for place in {path, *path.parents} - seen:
            seen.add(place)
            with contextlib.suppress(OSError):
                if place.samefile(folder):
                    return given
    return None


def _input_under_url(inputs: Iterable[PathLike], url: Path) -> PathLike | None:
    """By any protocol that reaches the bucket, such as s3a://, a cache or HTTP."""
    bucket, *steps = map(re.escape, url.parts[1:])
    inside = re.compile(rf"[/@]{bucket}(\.s3[.-][^/]*)?/+{'/+'.join(steps)}([/?]|$)")
    return next((i for i in inputs if is_url(i) and inside.search(unquote(str(i)))), None)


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
        stores = {"" if s.path == "." else s.path for s in content.shards if not s.file}
        return cls(FORMATS[content.format], set(map(posixpath.normpath, files)), stores)

    def __contains__(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        in_store = folder in self._stores and re.fullmatch(self._store_files, name)
        return path in self._files or bool(in_store)


def retire(old: Path, new: Path) -> None:
    """Delete the old dataset, and move what else its folder holds to the same place in the new.

    What cannot be moved or deleted stays in `old`. After a crash, this may be done again.
    """
    own = OwnFiles(format_of(old), set(), {""})  # Without a sound manifest, at most Caffe's store.
    with contextlib.suppress(ConvertError):
        if content := manifest.read(old):
            own = OwnFiles.listed_in(content)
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
