"""LMDB stores, as Caffe reads them: records alone, in the unnamed database."""

import contextlib
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lmdb

from convert import text
from convert.errors import ConvertError
from convert.formats.caffe.lmdb_tree import Tree
from convert.system import disk, resources

_COMMIT_BYTES = 4 << 20  # LMDB copies a transaction into memory; small ones stay in the CPU cache.
_HEADROOM = 1 << 30
# The first two pages each begin with a root: the map size, and where the tree and free list are.
_ROOT_BYTES, _MAP_SIZE_AT = 152, 32


def checkpointed_items(folder: Path, state: dict[str, Any]) -> Iterator[tuple[bytes, memoryview]]:
    tree = Tree(folder, list(map(bytes.fromhex, state["roots"])))
    if (tree.size, tree.root.page_size) != (state["size"], state["page_size"]):
        raise ValueError("its checkpoint does not describe it")
    if "edge" in state and tree.checksum_of_edge() != state["edge"]:
        raise ValueError("its tree has changed since its checkpoint")
    return tree.items()


class LmdbWriter:
    """Appends without syncing, yet can always return to its last checkpoint.

    A power cut may leave any mix of the pages written since the last sync, which can break the
    whole tree. So a checkpoint holds a copy of the roots, and an open reader keeps LMDB from
    reusing the pages under them. To resume is to put those roots back.
    """

    def __init__(self, folder: Path, state: dict[str, Any] | None, headroom: int = _HEADROOM):
        self._folder, self._headroom = folder, min(headroom, resources.address_space() // 256)
        self._transaction: lmdb.Transaction[bytes] | None = None
        self._uncommitted = 0
        with self._writing(), contextlib.ExitStack() as stack:
            self._file = os.open(folder / "data.mdb", os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, self._file)
            self._size = self._roll_back(state)
            self._map_size = self._size + 2 * self._headroom
            self._env = lmdb.open(
                bytes(folder), self._map_size, sync=False, mode=0o777, lib_version=0
            )
            stack.callback(self._env.close)
            self._page_size = self._env.stat()["psize"]
            self._reader = self._env.begin()
            self._write_behind = disk.WriteBehind(self._file)
            stack.callback(self._write_behind.close)
            self._closing = stack.pop_all()

    def has_room(self, size: int, records: int) -> bool:
        """False if the map must first grow, which it can only do at a checkpoint."""
        # A record may waste most of a page, and a commit copies a few pages of the tree.
        needed = 2 * (self._uncommitted + size) + (records + 64) * self._page_size
        self._headroom = max(self._headroom, needed)
        return self._size + needed <= self._map_size

    def put(self, keys: Sequence[bytes], values: Sequence[bytes | memoryview]) -> None:
        with self._writing():
            self._transaction = self._transaction or self._env.begin(write=True)
            pairs = zip(keys, values, strict=True)
            offered, added = self._transaction.cursor().putmulti(pairs, append=True)
            if added != offered:  # LMDB drops such a record without an error.
                raise ConvertError(f"{text.show(self._folder)}: a key came out of order.")
            self._uncommitted += sum(map(len, values)) + sum(map(len, keys)) + 16 * len(keys)
            if self._uncommitted >= _COMMIT_BYTES:
                self._commit()

    def checkpoint(self) -> dict[str, Any]:
        """Nothing more may be put until the state that this returns is safely stored."""
        with self._writing():
            self._commit()
            self._write_behind.sync()
            self._reader.abort()
            if self._map_size < self._size + self._headroom:
                self._map_size = self._size + 2 * self._headroom
                self._env.set_mapsize(self._map_size)
            self._reader = self._env.begin()
            roots = [os.pread(self._file, _ROOT_BYTES, at).hex() for at in (0, self._page_size)]
            edge = Tree(self._folder).checksum_of_edge()
        return {"size": self._size, "page_size": self._page_size, "roots": roots, "edge": edge}

    def finish(self) -> None:
        """LMDB stores the largest map size that it ever had, and readers reserve that much."""
        with self._writing():
            self._commit()
            for at in (0, self._page_size):
                os.pwrite(self._file, struct.pack("=Q", self._size), at + _MAP_SIZE_AT)
            self._write_behind.sync()

    def close(self) -> None:
        if self._transaction:
            self._transaction.abort()
        self._closing.close()

    def _commit(self) -> None:
        transaction, self._transaction, self._uncommitted = self._transaction, None, 0
        if transaction:
            transaction.commit()
        self._size = (self._env.info()["last_pgno"] + 1) * self._page_size
        if os.fstat(self._file).st_size < self._size:  # The last pages were freed unwritten.
            os.ftruncate(self._file, self._size)
        self._write_behind.wrote_up_to(self._size)

    def _roll_back(self, state: dict[str, Any] | None) -> int:
        (self._folder / "lock.mdb").unlink(missing_ok=True)
        size: int = state["size"] if state else 0
        if os.fstat(self._file).st_size < size:
            raise ConvertError(
                f"{text.show(self._folder / 'data.mdb')} is shorter than its checkpoint says. "
                "Start again with --overwrite."
            )
        os.ftruncate(self._file, size)
        if state:
            pages = (
                bytes.fromhex(root).ljust(state["page_size"], b"\0") for root in state["roots"]
            )
            os.pwrite(self._file, b"".join(pages), 0)
        return size

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return disk.writing(self._folder, lmdb.Error)
