"""Writing an LMDB as Caffe reads it: records alone, in the unnamed database."""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lmdb

from convert import text
from convert.errors import ConvertError
from convert.formats.caffe.lmdb_builder import TreeBuilder
from convert.formats.caffe.lmdb_tree import Tree
from convert.system import disk
from convert.system.appender import Appender

_LEAVES_CHECKED = 64


def checkpointed_items(folder: Path, state: dict[str, Any]) -> Iterator[tuple[bytes, memoryview]]:
    builder = TreeBuilder.from_json(state)
    return Tree(folder, builder.finish(), b"".join(builder.take())).items()


class LmdbWriter:
    """The file only grows, and gets its meta pages last. So a checkpoint is its length and the
    tree's open edge, and nothing that a power cut does beyond that length matters."""

    def __init__(self, folder: Path, state: dict[str, Any] | None) -> None:
        self._folder, path = folder, folder / "data.mdb"
        with self._writing():
            if state and path.stat().st_size < state["size"]:
                raise ConvertError(
                    f"{text.show(path)} is shorter than its checkpoint says. "
                    "Start again with --overwrite."
                )
            self._builder = TreeBuilder.from_json(state) if state else TreeBuilder()
            self._file = Appender(path, state["size"] if state else 2 * self._builder.page_size)
            self._file.write(self._builder.take())

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], padded: Sequence[memoryview] = ()
    ) -> None:
        with self._writing():
            self._builder.put(keys, values, padded)
            self._file.write(self._builder.take())

    def checkpoint(self) -> dict[str, Any]:
        with self._writing():
            self._file.sync()
        return self._builder.to_json()

    def finish(self) -> None:
        with self._writing():
            meta_pages = self._builder.finish()
            self._file.write(self._builder.take())
            self._file.sync(b"".join(meta_pages))
            (self._folder / "lock.mdb").touch()  # As the library leaves a store.
            _check_with_the_library(self._folder, self._builder.counts.entries)

    def close(self) -> None:
        self._file.close()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return disk.writing(self._folder, lmdb.Error, ValueError)


def _check_with_the_library(folder: Path, records: int) -> None:
    """The library must count the records, find keys all over the tree, and step between leaves.

    Walking all of them would cost a seek for each record, as it reads the head of every value.
    """
    leaves = Tree(folder).leaves()[1:]
    keys = [leaf.low for leaf in leaves[:: -1 - len(leaves) // _LEAVES_CHECKED]]
    try:
        store = lmdb.open(
            bytes(folder), 0, readonly=True, lock=False, readahead=False, lib_version=0
        )
    except lmdb.Error as error:
        if os.strerror(errno.ENODEV) in str(error):  # It needs a shared map, as FUSE may not have.
            return
        raise
    with store, store.begin() as transaction:
        cursor = transaction.cursor()
        has_ends = cursor.first() and cursor.last()
        found = all(cursor.set_key(key) and cursor.prev() and cursor.key() < key for key in keys)
        if (store.stat()["entries"], has_ends, found) != (records, records > 0, True):
            raise ValueError("the LMDB library does not find the records that were written")
