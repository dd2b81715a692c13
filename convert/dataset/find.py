"""Which stores a path stands for, and their format. It opens none of them, and needs no NumPy."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from convert import errors, text
from convert.catalog import FORMATS, FormatInfo
from convert.dataset import gaps, patterns
from convert.dataset.foreign import find_shards, named_shards, refuse_shards
from convert.dataset.unpacked import compression_of
from convert.errors import AccessError, ConvertError, StorageError, log
from convert.formats import manifest
from convert.formats.manifest import Manifest, Store
from convert.paths import PathLike, common_folder, is_url, real_path
from convert.storage.remote_path import RemotePath, as_path, is_plain_url

UNFINISHED = "is unfinished. Run its conversion again with --resume."
_MOST_LISTED = 10_000
_SIDE_FILES = (".json", ".tsv", ".txt", ".binaryproto", ".prototxt", ".png", manifest.INDEX)
_SHARD = re.compile(r"shard-([0-9]{5})")


@dataclass(frozen=True)
class DatasetInfo:
    """The stores that a path stands for."""

    path: Path
    """As the user gave it."""
    folder: Path
    format: FormatInfo
    stores: list[Store]
    manifest: Manifest | None = None
    warnings: list[str] = field(default_factory=list, compare=False)
    """Those that `warn` has yet to give. The parts of a dataset share this list."""

    def warn(self) -> None:
        """Say what is missing or ignored. A run finds its source often, but reads it once."""
        while self.warnings:
            log.warning(self.warnings.pop(0))

    @cached_property
    def in_order(self) -> bool:
        """Whether its records are cheap to read only in sequence."""
        if self.format.in_order or self.manifest:
            return self.format.in_order
        return any(compression_of(store.path) for store in self.stores)

    @property
    def classes(self) -> Sequence[str] | None:
        return self.manifest.classes if self.manifest else None

    @property
    def is_labelled(self) -> bool:
        """False only if the manifest says so."""
        return not self.manifest or self.manifest.schema.label is not None

    @property
    def is_whole(self) -> bool:
        return not self.manifest or len(self.stores) == len(self.manifest.shards)

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(store.split for store in self.stores if store.split))

    def of_store(self, store: Store) -> "DatasetInfo":
        return replace(self, stores=[store])

    def files(self) -> list[Path]:
        """The files that hold the records."""
        places = [place for store in self.stores for place in (store.path, store.labels) if place]
        if not self.format.markers or any(s.shard and s.shard.file for s in self.stores):
            return [place for place in places if place.is_file()]
        patterns = "*", *self.format.markers  # A web server need not list its folders.
        files = dict.fromkeys(f for place in places for own in patterns for f in place.glob(own))
        return [file for file in files if file.is_file() and not file.name.endswith(_SIDE_FILES)]

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files())


def format_of(folder: Path) -> FormatInfo | None:
    """The format of a store, going by its file names alone."""
    for kind in FORMATS.values():
        if kind.markers and all(any(f.is_file() for f in folder.glob(m)) for m in kind.markers):
            return kind
    return None


def is_dataset(path: PathLike) -> bool:
    if not is_plain_url(path):
        return not is_url(path) and _is_dataset(Path(os.fsdecode(path)))
    (url := RemotePath(os.fspath(path))).forget()
    with contextlib.suppress(AccessError):  # Reading the images may be all that is allowed.
        return _is_dataset(url)
    return False


def _is_dataset(place: Path) -> bool:
    if patterns.is_pattern(place):
        return True
    try:
        if format_of(place) or manifest.locate(place) or any(map(format_of, _shard_folders(place))):
            return True
    except StorageError:
        raise
    except (ConvertError, OSError):  # A broken manifest may be another program's.
        return manifest.is_ours(place if place.is_dir() else place.parent)
    with contextlib.suppress(OSError):
        return bool(find_shards(place))
    return False


def find(given: PathLike) -> DatasetInfo:
    path = as_path("the dataset", given)
    if isinstance(path, RemotePath):
        path.forget()
    if patterns.is_pattern(path):
        return _find_pattern(path)
    if (place := real_path(path)).name in ("data.mdb", manifest.NAME):
        place = place.parent
    if located := manifest.locate(place):
        folder, content, stores = located
        if isinstance(folder, RemotePath):
            folder.list_all()
        return DatasetInfo(path, folder, FORMATS[content.format], stores, content)
    if is_url(place) and any(map(_is_unfinished, (place, *place.parents[:2]))):
        raise ConvertError(f"{text.show(path)} {UNFINISHED}")  # Its shards come one by one.
    folders = [place] if format_of(place) else _shard_folders(place)
    if kind := next(filter(None, map(format_of, folders)), None):
        others = [] if folders == [place] else sorted(set(place.glob("[!.]*/")) - set(folders))
        if other := next(filter(format_of, others), None):
            raise ConvertError(
                f"{text.show(other)} would not be read with the shards of {text.show(path)}. Move "
                f"it away, or name it shard-{len(folders):05d}."
            )
        labelled = any(format_of(f / manifest.LABEL_STORE) == kind for f in folders)
        stores = [Store(f, f / manifest.LABEL_STORE if labelled else None) for f in folders]
        return DatasetInfo(path, place, kind, stores)
    if foreign := find_shards(place):
        folder = place if place.is_dir() else place.parent
        return DatasetInfo(path, folder, foreign.kind, foreign.stores, None, foreign.warnings)
    raise ConvertError(f"{text.show(path)} {_why_not_a_dataset(place)}")


def _find_pattern(pattern: Path) -> DatasetInfo:
    found, absent = patterns.matches(pattern)
    # A shard keeps its own name, which tells its split, even if it is a link.
    places = list(dict.fromkeys(real_path(p.parent) / p.name for p in found))
    names = [text.show(place.name if place.parent == pattern.parent else place) for place in absent]
    warnings = [gaps.warning(text.show(pattern), names)] if absent else []
    if not any(map(manifest.locate, (places[0], places[-1]))):
        kind, stores, _ = named_shards(pattern, places)
        return DatasetInfo(pattern, common_folder(places), kind, stores, None, warnings)
    first, *others = parts = list(find_each(places))
    if other := next((o for o in others if not o.manifest or o.folder != first.folder), None):
        raise ConvertError(
            f"{text.show(pattern)} names parts of two datasets, {text.show(first.path)} and "
            f"{text.show(other.path)}. Give one at a time."
        )
    chosen = {store.path for part in parts for store in part.stores}
    whole = find(first.folder)
    stores = [store for store in whole.stores if store.path in chosen]
    return replace(whole, path=pattern, stores=stores, warnings=warnings)


def find_each(paths: Iterable[PathLike]) -> Iterator[DatasetInfo]:
    """As `find`, but a manifest is read once, however many of its shards are named."""
    indexed: set[Path] = set()
    shards: dict[Path, DatasetInfo] = {}
    for given in paths:
        if known := shards.get(real_path(path := as_path("the dataset", given))):
            yield replace(known, path=path)
            continue
        yield (info := find(given))
        if not info.is_whole and info.folder not in indexed:
            indexed.add(info.folder)
            whole = find(info.folder)
            shards |= {store.path: whole.of_store(store) for store in whole.stores}


def find_all(given: PathLike) -> list[DatasetInfo]:
    """The dataset, or else those in a recipe's output folder, which has one for each split."""
    found = _find_all(given)
    found[0].warn()
    return found


def _find_all(given: PathLike) -> list[DatasetInfo]:
    try:
        return [find(given)]
    except StorageError:
        raise
    except ConvertError:
        folders = sorted(as_path("the dataset", given).glob("*/"))
        if not (inner := [folder for folder in folders if manifest.is_ours(folder)]):
            raise
        return list(map(find, inner))


def find_split(given: PathLike, name: str) -> DatasetInfo:
    found, path = _find_all(given), as_path("the dataset", given) / name
    if own := next((info for info in found if info.path == path), None):
        return own
    if name in (info := found[0]).splits:
        return replace(info, stores=[store for store in info.stores if store.split == name])
    if name == "all":
        return find(given)
    choice = f"Choose {text.either(info.splits)}." if info.splits else "It has no splits."
    raise ConvertError(f"{text.show(info.path)} has no split {name!r}. {choice}")


def describe_fault(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        file = error.filename if isinstance(error.filename, Path) else Path(error.filename)
        return f"{text.show(file.name)} is missing" if file.parent.exists() else "it is missing"
    return errors.explain(error)


def unreadable(store: Path, error: Exception) -> ConvertError:
    return ConvertError(f"cannot read {text.show(store)}: {describe_fault(error)}.")


def _shard_folders(folder: Path) -> list[Path]:
    """For shards without their manifest. Gaps are listed too, so that opening reports them."""
    # To list a bucket of loose images would take long.
    may_hold = (folder / "shard-00000").is_dir() if is_url(folder) else folder.is_dir()
    names = [path.name for path in folder.iterdir()] if may_hold else []
    numbers = [int(match[1]) for match in map(_SHARD.fullmatch, names) if match]
    return [folder / f"shard-{number:05d}" for number in range(max(numbers, default=-1) + 1)]


def _is_unfinished(out: Path) -> bool:
    with contextlib.suppress(AccessError):  # A policy may allow nothing beside it.
        return (out.parent / f"{out.name}.partial").is_dir()
    return False


def _why_not_a_dataset(path: Path) -> str:
    if path.name.endswith(".partial") or _is_unfinished(path):
        return UNFINISHED
    if not path.exists():
        return "is missing."
    for kind in (kind for kind in FORMATS.values() if kind.manifest_keys):
        if path.suffix == kind.suffix or any(path.glob(f"*{kind.suffix}")):
            return f"has no {manifest.NAME}. {kind.title}'s files do not say what shape they hold."
    if not path.is_dir():
        return "is not a dataset, but a file. Name a dataset's folder."
    children = sorted(path.glob("*"))[:100]
    if inner := next((f for f in children if format_of(f) or manifest.is_ours(f)), None):
        return f"is not a dataset, but {text.show(inner.name)} inside it is."
    files = (os.fsencode(file.relative_to(path)) for file in path.glob("**/*"))
    for _ in islice(refuse_shards(files, path), _MOST_LISTED):  # It raises a better reason.
        pass
    titles = (kind.title for kind in FORMATS.values() if kind.markers or kind.recognizer)
    return f"is not a dataset: it holds no {text.either([manifest.NAME, *titles])}."
