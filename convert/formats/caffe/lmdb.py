"""Writing an LMDB as Caffe reads it: records alone, in the unnamed database."""

import contextlib
import os
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from convert import text
from convert.errors import ConvertError
from convert.formats.caffe.lmdb_builder import TreeBuilder
from convert.formats.caffe.lmdb_pages import BIG_DATA, NODE, OVERFLOW_HEADER, PAGE_HEADER, U64
from convert.formats.caffe.lmdb_tree import Tree
from convert.system import disk
from convert.system.appender import Appender

_LEAVES_CHECKED = 64


def checkpointed_items(folder: Path, state: dict[str, Any]) -> Iterator[tuple[bytes, memoryview]]:
    if _is_version_1(state):
        return _version_1_tree(folder, state).items()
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
            if not state:
                self._builder = TreeBuilder()
            elif _is_version_1(state):
                self._builder = _resume_version_1(folder, state)
            else:
                self._builder = TreeBuilder.from_json(state)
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
            _check_with_the_library(self._folder, self._builder.counts.entries)

    def close(self) -> None:
        self._file.close()

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return disk.writing(self._folder, lmdb.Error, ValueError)


def _check_with_the_library(folder: Path, records: int) -> None:
    """The library must count the records, find keys all over the tree, and step between leaves.

    Walking all of them would cost a seek for each record, as it reads the head of every value.
    """
    (folder / "lock.mdb").unlink(missing_ok=True)
    leaves = Tree(folder).leaves()[1:]
    keys = [leaf.low for leaf in leaves[:: -1 - len(leaves) // _LEAVES_CHECKED]]
    store = lmdb.open(bytes(folder), 0, readonly=True, readahead=False, mode=0o777, lib_version=0)
    with store, store.begin() as transaction:
        cursor = transaction.cursor()
        has_ends = cursor.first() and cursor.last()
        found = all(cursor.set_key(key) and cursor.prev() and cursor.key() < key for key in keys)
        if (store.stat()["entries"], has_ends, found) != (records, records > 0, True):
            raise ValueError("the LMDB library does not find the records that were written")


def _is_version_1(state: dict[str, Any]) -> bool:
    """A version 1 checkpoint holds the meta pages of a store that the LMDB library wrote."""
    return "roots" in state


def _version_1_tree(folder: Path, state: dict[str, Any]) -> Tree:
    tree = Tree(folder, list(map(bytes.fromhex, state["roots"])))
    if (tree.size, tree.meta.page_size) != (state["size"], state["page_size"]):
        raise ValueError("its checkpoint does not describe it")
    return tree


def _resume_version_1(folder: Path, state: dict[str, Any]) -> TreeBuilder:
    """The store's leaves and values stay where they are, under new branches."""
    tree = _version_1_tree(folder, state)
    size, leaves = tree.meta.page_size, tree.leaves()
    builder = TreeBuilder(size, tree.size // size)
    builder.counts.entries = len(tree)
    starts, ends = array("q", [builder.pages]), array("q", [2])  # The ranges of pages in use.
    with open(folder / "data.mdb", "rb", buffering=0) as file:
        for leaf in leaves:
            nodes = list(_nodes(os.pread(file.fileno(), size, leaf.page * size)))
            for node in nodes:
                value_size, flags, _ = NODE.unpack_from(node)
                if flags == BIG_DATA:
                    pages = -(-(OVERFLOW_HEADER.size + value_size) // size)
                    starts.append(U64.unpack(node[-U64.size :])[0])
                    ends.append(starts[-1] + pages)
                    builder.counts.overflow += pages
                if leaf is leaves[-1]:
                    builder.add_node(0, node)
            if leaf is not leaves[-1]:
                starts.append(leaf.page)
                ends.append(leaf.page + 1)
                builder.add_child(1, leaf.low, leaf.page)
                builder.counts.leaves += 1
    gaps = np.column_stack([np.sort(ends), np.sort(starts)])
    builder.unused = [page for gap in gaps[gaps[:, 0] < gaps[:, 1]] for page in range(*gap)]
    return builder


def _nodes(leaf: bytes) -> Iterator[bytes]:
    for start in array("H", leaf[PAGE_HEADER.size : PAGE_HEADER.unpack_from(leaf)[2]]):
        value_size, flags, key_size = NODE.unpack_from(leaf, start)
        yield leaf[start:][: NODE.size + key_size + (U64.size if flags == BIG_DATA else value_size)]
