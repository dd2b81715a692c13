"""Stores of Datums under Caffe's keys, in either of its back ends."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convert import text
from convert.entries import Row
from convert.errors import ConvertError
from convert.formats import checksum, datum
from convert.formats.leveldb import LevelDbReader, LevelDbWriter, is_leveldb
from convert.formats.lmdb import LmdbReader, LmdbWriter, is_lmdb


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


def is_store(folder: Path) -> bool:
    return is_lmdb(folder) or is_leveldb(folder)


def open_store(folder: Path) -> LmdbReader | LevelDbReader:
    if is_lmdb(folder):
        return LmdbReader(folder)
    if is_leveldb(folder):
        return LevelDbReader(folder)
    cause = "holds no LMDB or LevelDB" if folder.exists() else "is missing"
    raise ConvertError(f"{text.show(folder)} {cause}.")
