"""Stores of Datums under Caffe's keys, in either of its back ends."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convert.entries import Row
from convert.formats import checksum
from convert.formats.caffe import datum, leveldb, lmdb
from convert.formats.caffe.leveldb import LevelDbWriter, is_leveldb
from convert.formats.caffe.lmdb import LmdbWriter
from convert.formats.caffe.lmdb_tree import is_lmdb
from convert.system import disk

LABELS = "labels"
"""The folder, inside a store's own, of the store with several labels for each of its images."""


class CaffeWriter:
    def __init__(self, folder: Path, backend: str, state: dict[str, Any] | None) -> None:
        writer = LmdbWriter if backend == "lmdb" else LevelDbWriter
        self._store = writer(folder, state and state["store"])
        self._checksum: int = state["checksum"] if state else 0

    def has_room(self, values: Sequence[bytes | memoryview]) -> bool:
        return self._store.has_room(sum(map(len, values)), len(values))

    def append(self, rows: Sequence[Row], values: Sequence[bytes | memoryview]) -> None:
        self.put([datum.key(row.number, row.name) for row in rows], values)

    def put(self, keys: Sequence[bytes], values: Sequence[bytes | memoryview]) -> None:
        self._store.put(keys, values)
        self._checksum += checksum.of_records(keys, values)

    def checkpoint(self) -> dict[str, Any]:
        return {"store": self._store.checkpoint(), "checksum": self._checksum}

    def finish(self) -> dict[str, Any]:
        self._store.finish()
        return {"checksum": checksum.to_text(self._checksum)}

    def close(self) -> None:
        self._store.close()


class PairWriter:
    """A store of images and one of their labels. They share keys and checkpoints, so they stay
    in step through any skip or resume."""

    def __init__(
        self, folder: Path, backend: str, labels: int, state: dict[str, Any] | None
    ) -> None:
        self._typical = datum.of_floats([0] * labels)
        with contextlib.ExitStack() as stack:
            self._images = CaffeWriter(folder, backend, state and state["images"])
            stack.callback(self._images.close)
            self._folder = folder / LABELS
            with disk.writing(folder):
                disk.make_folder(self._folder)
            self._labels = CaffeWriter(self._folder, backend, state and state["labels"])
            stack.callback(self._labels.close)
            self._closing = stack.pop_all()

    def has_room(self, values: Sequence[bytes | memoryview]) -> bool:
        # Both are asked, as asking is how a store learns how much it must grow.
        labels_fit = self._labels.has_room([self._typical] * len(values))
        return self._images.has_room(values) and labels_fit

    def append(self, rows: Sequence[Row], values: Sequence[bytes | memoryview]) -> None:
        self._images.append(rows, values)
        self._labels.append(rows, [datum.of_floats(row.values) for row in rows])

    def checkpoint(self) -> dict[str, Any]:
        state = {"images": self._images.checkpoint(), "labels": self._labels.checkpoint()}
        self._sync_folder()
        return state

    def finish(self) -> dict[str, Any]:
        described = self._images.finish() | {"labels_checksum": self._labels.finish()["checksum"]}
        self._sync_folder()
        return described

    def close(self) -> None:
        self._closing.close()

    def _sync_folder(self) -> None:
        with disk.writing(self._folder):
            disk.sync(self._folder)


def check_unfinished(folder: Path, backend: str, state: dict[str, Any]) -> None:
    """Raises ValueError unless the store holds all the records that the checkpoint covers."""
    if "images" in state:
        check_unfinished(folder, backend, state["images"])
        return check_unfinished(folder / LABELS, backend, state["labels"])
    items = (lmdb if backend == "lmdb" else leveldb).checkpointed_items(folder, state["store"])
    if sum(checksum.of_records([key], [value]) for key, value in items) != state["checksum"]:
        raise ValueError("its records have changed since its checkpoint")


def is_store(folder: Path) -> bool:
    return is_lmdb(folder) or is_leveldb(folder)
