"""Writing an LMDB: its B+tree is built from the bottom up, out of keys that arrive sorted.

Each page is laid out once, when it is full, and goes to the end of the file. Only the last page of
each level, the tree's open edge, is held back.
"""

import contextlib
import errno
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Any, Self

import lmdb

from convert.formats.caffe.lmdb_tree import (
    BIG_DATA,
    BRANCH,
    INTEGER_KEYS,
    LEAF,
    MAGIC,
    MAX_KEY_SIZE,
    META,
    NO_PAGE,
    NODE,
    OVERFLOW,
    OVERFLOW_HEADER,
    PAGE_HEADER,
    U64,
    Tree,
)
from convert.system import disk
from convert.system.appender import Appender

PAGE = 4096
_LEAVES_CHECKED = 64
_META = struct.Struct("=Q2xH4xII8xQ")  # Page number, kind, magic, version, map size.
_TREE = struct.Struct("=IHHQQQQQ")  # The page size, flags, depth, the `Counts`, and the root.


def _max_node_size(page_size: int) -> int:
    """A leaf must have room for two."""
    return (page_size - PAGE_HEADER.size) // 2 - 2


def margins(size: int) -> tuple[int, int]:
    """The bytes before and after a value that make it whole pages, unless it surely fits a leaf."""
    if NODE.size + MAX_KEY_SIZE + size <= _max_node_size(PAGE):
        return 0, 0
    return OVERFLOW_HEADER.size, -(OVERFLOW_HEADER.size + size) % PAGE


def child_node(first_key: bytes, page: int) -> bytes:
    return NODE.pack(page % 2**32, page >> 32, len(first_key)) + first_key


@dataclass
class Counts:
    """The numbers of a tree's pages by kind, and of its records. Checkpoints store these names."""

    branches: int = 0
    leaves: int = 0
    overflow: int = 0
    entries: int = 0


@dataclass
class TreeBuilder:
    """Lays out pages in memory. The caller writes those that `take` returns."""

    page_size: int = PAGE
    pages: int = 2
    """The number of pages so far, which is also the next page's number."""
    counts: Counts = field(default_factory=Counts)
    edge: list[list[bytes]] = field(default_factory=lambda: [[]])
    """The nodes of the open page of each level, from the leaf up."""
    unused: list[int] = field(default_factory=list)
    """Pages that are in no tree, for LMDB's list of free pages."""

    def __post_init__(self) -> None:
        self._filled = [
            PAGE_HEADER.size + sum(len(node) + 2 for node in nodes) for nodes in self.edge
        ]
        self._done: list[bytes | memoryview] = []

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> Self:
        pages, counts = state["size"] // state["page_size"], Counts(**state["counts"])
        builder = cls(state["page_size"], pages, counts, unused=list(state["unused"]))
        for level, nodes in enumerate(state["edge"]):
            for node in nodes:
                builder.add_node(level, bytes.fromhex(node))
        return builder

    def to_json(self) -> dict[str, Any]:
        return {
            "size": self.pages * self.page_size,
            "page_size": self.page_size,
            "counts": asdict(self.counts),
            "edge": [[node.hex() for node in nodes] for nodes in self.edge],
            "unused": self.unused,
        }

    def put(
        self, keys: Sequence[bytes], values: Sequence[memoryview], padded: Sequence[memoryview] = ()
    ) -> None:
        """The `padded` values, with their `margins`, become pages where they lie.

        Raises ValueError for a key that LMDB would not take here.
        """
        last = _key(self.edge[0][-1]) if self.edge[0] else b""
        max_size = _max_node_size(self.page_size)
        for key, value, run in zip_longest(keys, values, padded if self.page_size == PAGE else ()):
            if key <= last or len(key) > MAX_KEY_SIZE:
                raise ValueError("a key is empty, too long or out of order")
            if NODE.size + len(key) + len(value) <= max_size:
                node = NODE.pack(len(value), 0, len(key)) + key + value
            else:
                node = NODE.pack(len(value), BIG_DATA, len(key)) + key + self._put_large(value, run)
            self.add_node(0, node)
            last = key
        self.counts.entries += len(keys)

    def add_node(self, level: int, node: bytes) -> None:
        node += bytes(len(node) % 2)
        if level == len(self.edge):
            self.edge.append([])
            self._filled.append(PAGE_HEADER.size)
        if self._filled[level] + len(node) + 2 > self.page_size:
            # A branch needs two children, and this node may be the last to come.
            carried = [self.edge[level].pop()] if level else []
            self._close(level)
            self.edge[level] = carried
            self._filled[level] = PAGE_HEADER.size + sum(len(node) + 2 for node in carried)
        self.edge[level].append(node)
        self._filled[level] += len(node) + 2

    def take(self) -> list[bytes | memoryview]:
        done, self._done = self._done, []
        return done

    def finish(self) -> list[bytes]:
        """Close the edge, and return the two meta pages."""
        records = self._close_all(0, 0)
        free = TreeBuilder(self.page_size, self.pages)
        if self.unused:  # As if the first transaction had freed them.
            numbers = array("Q", [len(self.unused), *sorted(self.unused, reverse=True)])
            free.put([U64.pack(1)], [memoryview(numbers.tobytes())])
        trees = free._close_all(self.page_size, INTEGER_KEYS) + records
        self._done += free.take()
        self.pages = free.pages
        # Readers reserve the map size, so it is no more than the file's.
        map_size, last_page = self.pages * self.page_size, U64.pack(self.pages - 1)
        metas = (
            _META.pack(number, META, MAGIC, 1, map_size) + trees + last_page + U64.pack(number)
            for number in (0, 1)
        )
        return [meta.ljust(self.page_size, b"\0") for meta in metas]

    def _put_large(self, value: memoryview, run: memoryview | None) -> bytes:
        first, pages = self.pages, -(-(OVERFLOW_HEADER.size + len(value)) // self.page_size)
        if run is None:
            padding = bytes(-(OVERFLOW_HEADER.size + len(value)) % self.page_size)
            self._done += OVERFLOW_HEADER.pack(first, OVERFLOW, pages), value, padding
        else:
            OVERFLOW_HEADER.pack_into(run, 0, first, OVERFLOW, pages)
            self._done.append(run)
        self.pages += pages
        self.counts.overflow += pages
        return U64.pack(first)

    def _close(self, level: int) -> None:
        self.add_node(level + 1, child_node(_key(self.edge[level][0]), self._lay_out(level)))

    def _close_all(self, page_size: int, flags: int) -> bytes:
        """Return the tree's description for the meta pages."""
        depth, root = 0, NO_PAGE
        if self.edge[0]:
            while (depth := depth + 1) < len(self.edge):
                self._close(depth - 1)
            root = self._lay_out(depth - 1)
        return _TREE.pack(page_size, flags, depth, *asdict(self.counts).values(), root)

    def _lay_out(self, level: int) -> int:
        """Make a page of the level's open nodes, and return its number."""
        nodes = self.edge[level]
        if level:  # The first child's key is its parent's.
            nodes = [nodes[0][: NODE.size - 2] + bytes(2), *nodes[1:]]
        starts = array("H", (self.page_size - end for end in accumulate(map(len, nodes))))
        lower, upper = PAGE_HEADER.size + 2 * len(nodes), starts[-1]
        head = PAGE_HEADER.pack(self.pages, BRANCH if level else LEAF, lower, upper)
        self._done.append(b"".join((head, starts, bytes(upper - lower), *reversed(nodes))))
        self.counts.branches += level > 0
        self.counts.leaves += level == 0
        self.pages += 1
        return self.pages - 1


def _key(node: bytes) -> bytes:
    return node[NODE.size : NODE.size + NODE.unpack_from(node)[2]]


class LmdbWriter:
    """The file only grows, and gets its meta pages last. So a checkpoint is its length and the
    tree's open edge, and nothing that a power cut does beyond that length matters."""

    def __init__(self, folder: Path, state: dict[str, Any] | None) -> None:
        self._folder, path = folder, folder / "data.mdb"
        with self._writing():
            if state and path.stat().st_size < state["size"]:
                raise ValueError("it no longer holds what its checkpoint says")
            self._builder = TreeBuilder.from_json(state) if state else TreeBuilder()
            self._file = Appender(path, state["size"] if state else 2 * self._builder.page_size)
            self._file.write(self._builder.take())

    @staticmethod
    def saved_items(folder: Path, state: dict[str, Any]) -> Iterator[tuple[bytes, memoryview]]:
        builder = TreeBuilder.from_json(state)
        return Tree(folder, builder.finish(), b"".join(builder.take())).items()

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
