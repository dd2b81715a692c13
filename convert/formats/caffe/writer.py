"""Stores of Datums under Caffe's keys, in either of its back ends."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from convert.entries import Row
from convert.fields import Vector
from convert.formats import checksum, manifest
from convert.formats.base import Packed, Packer, State, TwoPartWriter, Writer
from convert.formats.caffe import datum
from convert.formats.caffe.leveldb import LevelDbWriter
from convert.formats.caffe.lmdb_builder import LmdbWriter, margins
from convert.system import disk

Backend = type[LmdbWriter | LevelDbWriter]
_UNPACKED = Packed()


class DatumPacker(Packer):
    """Hashes each record under its key."""

    def checksum(
        self, rows: Sequence[Row], values: Sequence[memoryview], offset: int | None
    ) -> int:
        return checksum.of_records(_keys(rows), values)


class PagePacker(DatumPacker):
    """Also pads a large record to the overflow pages that LMDB stores it in."""

    def margins(self, size: int) -> tuple[int, int]:
        return margins(size)


class CaffeWriter(Writer):
    """One store, with the running checksum of its records."""

    def __init__(self, backend: Backend, folder: Path, state: State | None) -> None:
        disk.make_folder(folder)
        self._store = backend(folder, state and state["store"])
        self._checksum: int = state["checksum"] if state else 0

    def append(self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed) -> None:
        self.put(_keys(rows), values, packed)

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], packed: Packed = _UNPACKED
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


class PairWriter(TwoPartWriter[CaffeWriter]):
    """A store of images, and one of their labels under the same keys."""

    def __init__(self, backend: Backend, folder: Path, state: State | None, field: Vector) -> None:
        self._field, self._folder = field, folder / manifest.LABEL_STORE
        stores = {"images": folder, "labels": self._folder}
        super().__init__(partial(CaffeWriter, backend), stores, state)
        self._images, self._labels = self._parts.values()

    def append(self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed) -> None:
        self._images.append(rows, values, packed)
        labels = (self._field.numbers(row.values[0]) for row in rows)
        self._labels.put(_keys(rows), [memoryview(datum.of_floats(each)) for each in labels])

    def checkpoint(self) -> State:
        state = super().checkpoint()
        disk.sync(self._folder)
        return state

    def finish(self) -> State:
        described = self._images.finish() | {"labels_checksum": self._labels.finish()["checksum"]}
        disk.sync(self._folder)
        return described


def _keys(rows: Sequence[Row]) -> list[bytes]:
    return [datum.key(row.number, row.name) for row in rows]
