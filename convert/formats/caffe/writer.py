"""Stores of Datums under Caffe's keys, in either of its back ends."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convert.entries import Row
from convert.formats import checksum, manifest
from convert.formats.base import Writer
from convert.formats.caffe import datum
from convert.formats.caffe.leveldb import LevelDbWriter
from convert.formats.caffe.lmdb import LmdbWriter
from convert.system import disk

Backend = type[LmdbWriter | LevelDbWriter]


class CaffeWriter(Writer):
    """One store, with the running checksum of its records."""

    def __init__(self, folder: Path, backend: Backend, state: dict[str, Any] | None) -> None:
        self._store = backend(folder, state and state["store"])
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


class PairWriter(Writer):
    """A store of images and one of their labels. They share keys and checkpoints, so they stay
    in step through any skip or resume."""

    def __init__(
        self, folder: Path, backend: Backend, labels: int, state: dict[str, Any] | None
    ) -> None:
        self._typical = datum.of_floats([0] * labels)
        with contextlib.ExitStack() as stack:
            self._images = CaffeWriter(folder, backend, state and state["images"])
            stack.callback(self._images.close)
            self._folder = folder / manifest.LABEL_STORE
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
        disk.sync(self._folder)
        return state

    def finish(self) -> dict[str, Any]:
        described = self._images.finish() | {"labels_checksum": self._labels.finish()["checksum"]}
        disk.sync(self._folder)
        return described

    def close(self) -> None:
        self._closing.close()
