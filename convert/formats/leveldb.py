"""LevelDB stores, Caffe's other back end."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from convert import disk, text
from convert.errors import ConvertError, require

_OPEN_FILES = 64


def library() -> ModuleType:
    return require("plyvel", "LevelDB", "plyvel")


class LevelDbWriter:
    """Syncs every write, as one sync at a checkpoint would miss the log files before the last."""

    def __init__(self, folder: Path, state: dict[str, Any] | None) -> None:
        self._folder, self._plyvel = folder, library()
        self._last_key = bytes.fromhex(state["last_key"]) if state else b""
        with self._writing():
            if not state:
                shutil.rmtree(folder)
            self._db = self._plyvel.DB(
                os.fspath(folder),
                create_if_missing=not state,
                compression=None,  # Pixels hardly compress, and not every Caffe has Snappy.
                write_buffer_size=32 << 20,
                max_file_size=64 << 20,
                max_open_files=_OPEN_FILES,
            )
            with self._db.write_batch(sync=True) as batch:
                for key in self._db.iterator(start=self._last_key + b"\0", include_value=False):
                    batch.delete(key)

    def has_room(self, size: int, records: int) -> bool:
        return True

    def put(self, keys: Sequence[bytes], values: Sequence[bytes | memoryview]) -> None:
        with self._writing(), self._db.write_batch(sync=True) as batch:
            for key, value in zip(keys, values, strict=True):
                batch.put(key, bytes(value))
                self._last_key = key

    def checkpoint(self) -> dict[str, Any]:
        with self._writing():
            disk.sync(self._folder)
        return {"last_key": self._last_key.hex()}

    def finish(self) -> None:
        self.checkpoint()

    def close(self) -> None:
        self._db.close()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return disk.writing(self._folder, self._plyvel.Error)


def is_leveldb(folder: Path) -> bool:
    return (folder / "CURRENT").is_file() and any(folder.glob("MANIFEST-*"))


class LevelDbReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._plyvel = folder, library()
        with self._reading():
            self._db = self._plyvel.DB(os.fspath(folder), max_open_files=_OPEN_FILES)

    def __len__(self) -> int:
        with self._reading():
            return sum(1 for _ in self._db.iterator(include_value=False, fill_cache=False))

    def items(self) -> Iterator[tuple[bytes, memoryview]]:
        with self._reading():
            for key, value in self._db.iterator(verify_checksums=True, fill_cache=False):
                yield key, memoryview(value)

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except self._plyvel.Error as error:
            raise ConvertError(f"cannot read {text.show(self._folder)}: {error}.") from None
