"""A dataset in object storage, seen through a temporary folder.

The folder has the manifest, and an empty file of the right size for each object. That is all that
`inspect` needs, and `verify` fetches a few shards at a time in their place.
"""

import contextlib
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path, PurePosixPath

from convert import text
from convert.dataset.find import UNFINISHED, DatasetInfo, find, format_of
from convert.errors import ConvertError, DamageError
from convert.formats import manifest
from convert.formats.manifest import Store
from convert.storage.s3 import Prefix, in_parallel
from convert.system import disk

_RETRY_SECONDS = 30
_FETCH_BYTES = 256 << 20


class RemoteDataset:
    """The whole of a dataset, or the `part` of it that has this path."""

    def __init__(self, place: Prefix, folder: Path, part: str) -> None:
        self._place, self._folder = place, folder
        place.download(manifest.NAME, folder / manifest.NAME)
        self.info = find(folder / part)
        assert self.info.manifest
        self.manifest = self.info.manifest
        self._objects = defaultdict[Path | None, list[str]](list)
        """The objects' names by their store's path. Side files are under None."""
        stores = {Store.of(folder / shard.path, shard).path for shard in self.manifest.shards}
        for name, listed in place.objects():
            if name != manifest.NAME and _make_placeholder(folder, name, listed.size):
                path = folder / name
                store = next((p for p in (path, *path.parents) if p in stores), None)
                self._objects[store].append(name)

    def with_urls(self, message: str) -> str:
        """Replace the temporary folder's path by the dataset's URL."""
        return message.replace(text.show(self._folder), self._place.show())

    def check_present(self) -> None:
        """Raises DamageError if a shard or an index is gone, or has the wrong size."""
        for store, shard in zip(self.info.stores, self.manifest.shards, strict=True):
            size = self.info.of_store(store).size()
            is_there = store.path.is_file() if shard.file else format_of(store.path)
            too_small = self.info.format.mapped and size < (shard.record_bytes or 0)
            if not is_there or too_small or shard.file_bytes not in (None, size):
                raise DamageError(self.with_urls(f"{text.show(store.path)} is missing or damaged."))
        for name in self.manifest.index_files or ():
            if not (self._folder / name).exists():
                raise DamageError(f"{self._place.show(name)} is missing.")

    def fetch_side_files(self, every: bool) -> None:
        """Without `every`, only those that have a checksum are fetched."""
        checked = self.manifest.index_files or ()
        self._fetch(name for name in self._objects[None] if every or name in checked)

    def parts(self, readable: bool) -> Iterator[DatasetInfo]:
        """Download a few stores at a time. Each part is deleted when the next is asked for."""
        whole_splits = readable and self.info.format.shards_share_index
        part_of, end = {}, 0
        for store in self.info.stores:
            end += self.info.of_store(store).size()
            part_of[store.path] = store.split if whole_splits else end // _FETCH_BYTES
        for _, part in groupby(self.info.stores, lambda store: part_of[store.path]):
            stores = list(part)
            paths = [store.path for store in stores]
            if whole_splits:  # A segment is read through the index of them all.
                paths = [path for path in self._objects if path and path.parent == paths[0].parent]
            self._fetch(names := [name for path in paths for name in self._objects[path]])
            yield replace(self.info, stores=stores)
            for name in names:
                (self._folder / name).unlink()

    def _fetch(self, names: Iterable[str]) -> None:
        names = list(names)
        size = sum((self._folder / name).stat().st_size for name in names)
        if lack := disk.lack_of_room(self._folder.parent, "the shards to read need", size):
            raise ConvertError(f"{lack} Set TMPDIR to a folder with more room.")
        with disk.writing(self._folder):
            in_parallel(lambda name: self._place.download(name, self._folder / name), names)


@contextlib.contextmanager
def opened(place: Prefix, part: str = "") -> Iterator[RemoteDataset]:
    with tempfile.TemporaryDirectory(prefix="convert-") as made:
        folder = Path(os.path.realpath(made))
        try:
            yield RemoteDataset(place, folder, part)
        except ConvertError as error:
            error.args = (str(error).replace(text.show(folder), place.show()),)
            raise


def locate_all(url: str) -> dict[str | None, tuple[Prefix, str]]:
    """Each dataset's prefix and the part of it that the URL names, by its split in a recipe."""
    bucket, *steps = url.removeprefix("s3://").rstrip("/").split("/")
    place = Prefix(url, _RETRY_SECONDS)
    names = place.folders()  # Unlike a HEAD, a listing says why it is refused.
    if place.head(manifest.NAME):
        return {None: (place, "")}
    if inner := [name for name in names if is_ours(place / name)]:
        return {name: (place / name, "") for name in inner}
    if steps and any(Prefix(f"{place.url}.partial", _RETRY_SECONDS).objects()):
        raise ConvertError(f"{place.show()} {UNFINISHED}")
    for depth in range(1, min(2, len(steps)) + 1):
        above = Prefix("/".join([f"s3://{bucket}", *steps[:-depth]]), _RETRY_SECONDS)
        if is_ours(above):
            return {None: (above, "/".join(steps[-depth:]))}
    if not any(place.objects()):
        raise ConvertError(f"{place.show()} is missing.")
    raise ConvertError(
        f"{place.show()} has no {manifest.NAME}, which a dataset at a URL needs. If another "
        "program wrote it, copy it to a disk."
    )


def partial_folders(url: str) -> list[str]:
    place = Prefix(url, _RETRY_SECONDS)
    names = (name for name in place.folders() if name.endswith(".partial"))
    return [name for name in names if any((place / name).objects())]  # Emptied ones may stay.


def is_ours(place: Prefix) -> bool:
    """Whether it has a manifest of ours, of any version."""
    with tempfile.TemporaryDirectory(prefix="convert-") as folder:
        Path(folder, manifest.NAME).write_bytes(place.read(manifest.NAME) or b"")
        return manifest.is_ours(Path(folder))


def _make_placeholder(folder: Path, name: str, size: int) -> bool:
    """False for a name that no file in the folder can have. No store has such a name."""
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        return False
    try:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch(exist_ok=False)
    except (FileExistsError, NotADirectoryError):
        return False
    os.truncate(folder / name, size)
    return True
