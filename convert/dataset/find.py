"""Which stores a path stands for, and their format. It opens none of them, and needs no NumPy."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convert import errors, text
from convert.errors import ConvertError
from convert.formats import manifest
from convert.formats.caffe.leveldb import is_leveldb
from convert.formats.caffe.lmdb_tree import is_lmdb
from convert.formats.manifest import Manifest
from convert.job import PathLike, local_path

CAFFE = ("lmdb", "leveldb")
_LABEL_STORE = "labels"
_SHARD = re.compile(r"shard-([0-9]{5})")


@dataclass(frozen=True)
class Store:
    path: Path
    """A folder, or the one file of an SFrame's segment or of NNTrainer's samples."""
    labels: Path | None = None
    """The second Caffe store, if there are several labels for an image."""
    shard: dict[str, Any] | None = None
    """What the manifest says of it."""
    first_row: int = 0
    """Where a segment begins in its frame."""

    @property
    def written(self) -> int | None:
        return self.shard["written"] if self.shard else None

    @property
    def split(self) -> str | None:
        return self.shard.get("split") if self.shard else None


@dataclass(frozen=True)
class DatasetInfo:
    path: Path
    """As the user gave it."""
    folder: Path
    format: str
    stores: list[Store]
    manifest: Manifest | None = None

    @property
    def classes(self) -> Sequence[str] | None:
        return self.manifest.get("classes") if self.manifest else None

    @property
    def is_whole(self) -> bool:
        return not self.manifest or len(self.stores) == len(self.manifest["shards"])

    def files(self) -> list[Path]:
        """Those that hold the records."""
        places = [place for store in self.stores for place in (store.path, store.labels) if place]
        files = (file for place in places for file in [*place.glob("*")] or [place])
        return [file for file in files if file.is_file() and not _is_side_file(file)]

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files())


def format_of(folder: Path) -> str | None:
    if is_lmdb(folder):
        return "lmdb"
    if (folder / "dir_archive.ini").is_file():
        return "sframe"
    return "leveldb" if is_leveldb(folder) else None


def find(given: PathLike) -> DatasetInfo:
    path = Path(local_path("the dataset", given))
    place = Path(os.path.realpath(path))
    if place.name in ("data.mdb", manifest.NAME):
        place = place.parent
    if located := manifest.locate(place):
        return _ours(path, *located)
    folders = [place] if format_of(place) else _shard_folders(place)
    if kind := next(filter(None, map(format_of, folders)), None):
        labelled = kind in CAFFE and any(format_of(f / _LABEL_STORE) == kind for f in folders)
        stores = [Store(f, f / _LABEL_STORE if labelled else None) for f in folders]
        return DatasetInfo(path, place, kind, stores)
    raise ConvertError(f"{text.show(path)} {_what_else(place)}")


def explain(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        file = Path(error.filename)
        return f"{text.show(file.name)} is missing" if file.parent.exists() else "it is missing"
    return errors.explain(error)


def unreadable(store: Path, error: Exception) -> ConvertError:
    return ConvertError(f"cannot read {text.show(store)}: {explain(error)}.")


def _ours(path: Path, folder: Path, content: Manifest, chosen: list[dict[str, Any]]) -> DatasetInfo:
    stores, rows, wanted = [], Counter[str](), set(map(id, chosen))
    for shard in content["shards"]:
        if id(shard) in wanted:
            place = manifest.shard_path(folder, shard)
            labels = place / _LABEL_STORE if "labels_checksum" in shard else None
            stores.append(Store(place, labels, shard, rows[shard["path"]]))
        rows[shard["path"]] += shard["written"]
    return DatasetInfo(path, folder, content["format"], stores, content)


def _shard_folders(folder: Path) -> list[Path]:
    """Of shards that have lost their manifest. A gap among them is a missing shard."""
    names = os.listdir(folder) if folder.is_dir() else []
    numbers = [int(match[1]) for match in map(_SHARD.fullmatch, names) if match]
    return [folder / f"shard-{number:05d}" for number in range(max(numbers, default=-1) + 1)]


def _is_side_file(file: Path) -> bool:
    return file.suffix in (".json", ".tsv", ".txt", ".binaryproto", ".prototxt", ".png")


def _what_else(path: Path) -> str:
    if path.name.endswith(".partial") or Path(f"{path}.partial").is_dir():
        return "is unfinished. Run its conversion again with --resume."
    if not path.exists():
        return "is missing."
    if path.suffix == ".dat" or any(path.glob("*.dat")):
        return f"has no {manifest.NAME}, and NNTrainer's files do not say what shape they hold."
    if not path.is_dir():
        return "is not a dataset, but a file. Name a dataset's folder."
    if inner := next((f for f in sorted(path.glob("*"))[:100] if format_of(f)), None):
        return f"is not a dataset, but {text.show(inner.name)} inside it is."
    return f"is not a dataset: it holds no {manifest.NAME}, LMDB, LevelDB or SFrame."
