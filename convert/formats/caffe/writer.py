"""Stores of Datums under Caffe's keys, in either of its back ends."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from convert.entries import Row
from convert.fields import Vector
from convert.formats import checksum, manifest
from convert.formats.base import UNPACKED, Packed, Packer, State, Writer
from convert.formats.caffe import datum, lmdb_builder
from convert.formats.caffe.leveldb import LevelDbWriter
from convert.formats.caffe.lmdb import LmdbWriter
from convert.system import disk

Backend = type[LmdbWriter | LevelDbWriter]


class DatumPacker(Packer):
    """Hashes each record under its key."""

    def checksum(
        self, rows: Sequence[Row], values: Sequence[memoryview], offset: int | None
    ) -> int:
        return checksum.of_records(_keys(rows), values)


class PagePacker(DatumPacker):
    """Also pads a large record to the overflow pages that LMDB stores it in."""

    def margins(self, size: int) -> tuple[int, int]:
        return lmdb_builder.margins(size)


class CaffeWriter(Writer):
    """One store, with the running checksum of its records."""

    def __init__(self, folder: Path, backend: Backend, state: State | None) -> None:
        self._store = backend(folder, state and state["store"])
        self._checksum: int = state["checksum"] if state else 0

    def append(
        self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed = UNPACKED
    ) -> None:
        self.put(_keys(rows), values, packed)

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], packed: Packed = UNPACKED
    ) -> None:
        self._store.put(keys, values, packed.padded)
        self._checksum += packed.checksum or checksum.of_records(keys, values)

    def checkpoint(self) -> State:
        return {"store": self._store.checkpoint(), "checksum": self._checksum}

    def finish(self) -> State:
        self._store.finish()
        return {"checksum": checksum.to_text(self._checksum)}

    def close(self) -> None:
        self._store.close()


class PairWriter(Writer):
    """A store of images and one of their labels. They share keys and checkpoints, so they stay
    in step through any skip or resume."""

    def __init__(self, folder: Path, backend: Backend, state: State | None, field: Vector) -> None:
        self._field = field
        with contextlib.ExitStack() as stack:
            self._images = CaffeWriter(folder, backend, state and state["images"])
            stack.callback(self._images.close)
            self._folder = folder / manifest.LABEL_STORE
            disk.make_folder(self._folder)
            self._labels = CaffeWriter(self._folder, backend, state and state["labels"])
            stack.callback(self._labels.close)
            self._closing = stack.pop_all()

    def append(
        self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed = UNPACKED
    ) -> None:
        self._images.append(rows, values, packed)
        labels = (self._field.numbers(row.values[0]) for row in rows)
        self._labels.append(rows, [memoryview(datum.of_floats(each)) for each in labels])

    def checkpoint(self) -> State:
        state = {"images": self._images.checkpoint(), "labels": self._labels.checkpoint()}
        disk.sync(self._folder)
        return state

    def finish(self) -> State:
        described = self._images.finish() | {"labels_checksum": self._labels.finish()["checksum"]}
        disk.sync(self._folder)
        return described

    def close(self) -> None:
        self._closing.close()


def _keys(rows: Sequence[Row]) -> list[bytes]:
    return [datum.key(row.number, row.name) for row in rows]
