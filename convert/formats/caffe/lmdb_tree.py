"""The pages of a 64-bit LMDB 0.9, and reading its B+tree from them.

The first two are meta pages, which point to the tree's root. A branch or a leaf has a header, then
its nodes' offsets, and the nodes at its end. A value too large for a leaf lies in overflow pages.

The C library finds records only by key, opens a store only once in a process, and trusts its
pages, so a damaged one crashes it. This finds them by position, and checks each page that it uses.
Faults are raised as ValueError.
"""

import contextlib
import struct
import sys
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from convert.formats.checksum import CheckTask, Expected, Sum, sum_records
from convert.storage.pinned import View, pin
from convert.system import resources

PAGE_HEADER = struct.Struct("=Q2xHHH")  # Page number, kind, start and end of the free space.
OVERFLOW_HEADER = struct.Struct("=Q2xHI")  # Page number, kind, number of pages.
NODE = struct.Struct("=IHH")  # The value's size or a child's page, flags, the key's size.
U16, U64 = struct.Struct("=H"), struct.Struct("=Q")
BRANCH, LEAF, OVERFLOW, META = 1, 2, 4, 8
BIG_DATA = 1  # The flag of a node that holds the number of its value's first page.
INTEGER_KEYS = 8  # The flag of the tree of free pages.
MAGIC, NO_PAGE, MAX_KEY_SIZE = 0xBEEFC0DE, 2**64 - 1, 511
_META = struct.Struct("=10xH4xII8xQIH34xQIHHQQ8xQQQQ")
_TREE_FLAGS, _MAX_DEPTH = 0x7E, 32
_LEAVES_MAPPED = 16
_MAGIC_OF_1_0 = slice(24, 28)  # Its page header is longer.


class _Meta(NamedTuple):
    """The fields of a meta page."""

    kind: int
    magic: int
    version: int
    map_size: int
    page_size: int
    free_flags: int
    free_root: int
    """The root of the list of free pages."""
    key_size: int
    """Only a tree of duplicates has one."""
    flags: int
    depth: int
    branches: int
    leaves: int
    entries: int
    root: int
    last_page: int
    transaction: int


class Leaf(NamedTuple):
    """A page of records, and the keys that may lie in it."""

    page: int
    low: bytes
    """Looking a key up leads here if it is at least this, and below `high`."""
    high: bytes | None


class Tree:
    """Safe to pickle, to fork and to share between threads. It opens the file when it needs it."""

    def __init__(self, folder: Path, meta_pages: Sequence[bytes] = (), tail: bytes = b"") -> None:
        """An unfinished file lacks its `meta_pages` and its last pages, the `tail`, so the caller
        supplies them. Its records can be read in order only."""
        self._file = pin(folder / "data.mdb")
        self._view: View | None = None
        self._index: tuple[array[int], array[int]] | None = None
        read = partial(self._file.read, size=_META.size)
        first = _parse_meta(meta_pages[0] if meta_pages else read(0))
        second = _parse_meta(meta_pages[1] if meta_pages else read(first.page_size))
        self.meta = _newest(first, second)
        self.size = (self.meta.last_page + 1) * self.meta.page_size
        self._tail, self._stored = tail, self.size - len(tail)
        self._pages = self.meta.last_page + 1
        if (size := self._file.size) < self._stored and (meta_pages or not self._fits_in(size)):
            raise ValueError(f"data.mdb is truncated: it has {size:,} of {self.size:,} bytes")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_view": None}

    def __len__(self) -> int:
        return self.meta.entries

    def key(self, position: int) -> bytes:
        return self.item(position, with_value=False)[0]

    def item(self, position: int, with_value: bool = True) -> tuple[bytes, memoryview]:
        """The value points into the file."""
        pages, starts = self._index or self.index()
        view = self._view or self._map()
        page, size = pages[leaf := bisect_right(starts, position) - 1], self.meta.page_size
        try:
            holder = view[page * size : (page + 1) * size]
            return self._node(view if with_value else None, holder, page, position - starts[leaf])
        except ValueError:
            self.check_unchanged()
            raise

    def index(self) -> tuple["array[int]", "array[int]"]:
        """Each leaf's page, and the position of its first record."""
        if self._index is None:
            pages, starts = array("Q", (leaf.page for leaf in self.leaves())), array("Q", [0])
            places = (page * self.meta.page_size for page in pages)
            heads = self._file.read_each(places, PAGE_HEADER.size)  # The map would read far ahead.
            for page, head in zip(pages, heads, strict=True):
                starts.append(starts[-1] + self._count(head, page, LEAF))
            if starts[-1] != len(self):
                raise ValueError(f"its tree holds {starts[-1]:,} of {len(self):,} records")
            self._index = pages, starts
        return self._index

    def leaves(self) -> list[Leaf]:
        meta, branches = self.meta, 0
        level = [(meta.root, b"")] if meta.depth else []
        for _ in range(meta.depth - 1):
            branches += len(level)
            parents, level = level, []
            for page, low in parents:
                self._check_number(page)
                level += self._children(self._read(page), page, low)
                if len(level) >= self._pages:
                    raise ValueError("its tree has a cycle")
        if (branches, len(level)) != (meta.branches, meta.leaves):
            raise ValueError("its tree does not have the pages that its root counts")
        for page, _ in level:
            self._check_number(page)
        highs = [*(low for _, low in level[1:]), None]
        return [Leaf(page, low, high) for (page, low), high in zip(level, highs, strict=False)]

    def items(self) -> Iterator[tuple[bytes, memoryview]]:
        for number, leaf in enumerate(self.leaves(), 1):
            yield from self.items_of(leaf)
            if number % _LEAVES_MAPPED == 0:
                self.close()

    def items_of(self, leaf: Leaf) -> Iterator[tuple[bytes, memoryview]]:
        """A leaf's records, each proved to be where a search for its key would look."""
        view, size = self._view or self._map(in_order=True), self.meta.page_size
        low, high, start = leaf.low, leaf.high, leaf.page * size
        is_stored = start < self._stored
        holder = view[start : start + size] if is_stored else memoryview(self._read(leaf.page))
        for slot in range(self._count(holder, leaf.page, LEAF)):
            key, value = self._node(view, holder, leaf.page, slot)
            if key < low or (high is not None and key >= high):
                raise ValueError(f"page {leaf.page:,} has a key out of order")
            low = key + b"\0"
            yield key, value

    def close(self) -> None:
        """The map goes when the last value that points into it does."""
        self._view = None

    def check_unchanged(self) -> None:
        self._file.check()

    def _fits_in(self, size: int) -> bool:
        """LMDB does not write pages that are freed at once, so its file may end before its last."""
        self._pages = size // self.meta.page_size
        self._stored = self._pages * self.meta.page_size
        try:
            records = sum(1 for _ in self.items())
        except ValueError:
            return False
        finally:
            self.close()
        has_free_list = self.meta.free_root == NO_PAGE or self.meta.free_root < self._pages
        return records == len(self) and has_free_list and self.size <= self.meta.map_size

    def _map(self, in_order: bool | None = None) -> View:
        self._view = view = self._file.view(self._stored, in_order)
        return view

    def _read(self, page: int) -> bytes:
        size = self.meta.page_size
        if (start := page * size - self._stored) >= 0:
            return self._tail[start : start + size]
        return self._file.read(page * size, size)

    def _check_number(self, page: int) -> None:
        if not 2 <= page < self._pages:
            raise ValueError(f"its tree points to page {page:,}, which it does not have")

    def _count(self, content: bytes | memoryview, page: int, kind: int) -> int:
        number, found, lower, upper = PAGE_HEADER.unpack_from(content)
        in_bounds = PAGE_HEADER.size + 2 <= lower <= upper < self.meta.page_size
        if number != page or found != kind or not in_bounds:
            raise _damaged(page)
        return int(lower - PAGE_HEADER.size) // 2

    def _children(self, content: bytes, page: int, low: bytes) -> Iterator[tuple[int, bytes]]:
        for slot in range(self._count(content, page, BRANCH)):
            key_at = U16.unpack_from(content, PAGE_HEADER.size + 2 * slot)[0] + NODE.size
            if key_at > len(content):
                raise _damaged(page)
            child, high_bits, key_size = NODE.unpack_from(content, key_at - NODE.size)
            if key_at + key_size > len(content):
                raise _damaged(page)
            yield child | high_bits << 32, content[key_at : key_at + key_size] if slot else low

    def _node(
        self, file: View | None, holder: memoryview, leaf: int, slot: int
    ) -> tuple[bytes, memoryview]:
        """A key and its value. `holder` is the leaf's page. Without `file`, the value is empty."""
        page_size, view = self.meta.page_size, holder
        try:
            key_at = U16.unpack_from(holder, 16 + 2 * slot)[0] + 8
            size, flags, key_size = NODE.unpack_from(holder, key_at - 8)
            at = key_end = key_at + key_size
            if file is None:
                size, end, sound = 0, page_size, True
            elif flags == BIG_DATA:
                (page,) = U64.unpack_from(holder, at)
                view = file[page * page_size : page * page_size + 16 + size]
                number, kind, pages = OVERFLOW_HEADER.unpack_from(view)
                at, end = 16, pages * page_size
                sound = (
                    number == page and kind == OVERFLOW and page * page_size + end <= self._stored
                )
            else:
                end, sound = page_size, not flags
        except (struct.error, OverflowError):
            raise _damaged(leaf) from None
        if not sound or at + size > end:
            raise _damaged(leaf)
        return bytes(holder[key_at:key_end]), view[at : at + size]


def check_tasks(expected: Expected, workers: int) -> list[CheckTask]:
    tree = Tree(expected.path)
    if expected.records not in (None, len(tree)):
        raise ValueError(f"it holds {len(tree):,} of {expected.records:,} records")
    if expected.checksum and tree.meta.map_size != tree.size:  # Readers reserve that much.
        raise ValueError("the map size in its header has changed")
    leaves = tree.leaves()

    def read(run: range, heartbeat: Callable[[], None]) -> Sum:
        with contextlib.closing(tree):
            items = map(tree.items_of, leaves[run.start : run.stop])
            return sum_records(chain.from_iterable(items), heartbeat)

    return [partial(read, run) for run in resources.cut_work(len(leaves), tree.size, workers)]


def _damaged(page: int) -> ValueError:
    return ValueError(f"page {page:,} of its tree is damaged")


def _newest(first: _Meta, second: _Meta) -> _Meta:
    """Commits write the two meta pages in turn."""
    meta = second if second.transaction > first.transaction else first
    # With a lock file, LMDB picks the meta page by this parity.
    misplaced = meta.transaction % 2 != (meta is second)
    is_consistent = (
        first.page_size == second.page_size
        and (meta.root == NO_PAGE) == (meta.depth == 0)
        and meta.depth <= _MAX_DEPTH
        and meta.entries <= meta.leaves * meta.page_size
        and not meta.key_size
        and meta.free_flags & _TREE_FLAGS == INTEGER_KEYS
        and (meta.free_root == NO_PAGE or 2 <= meta.free_root <= meta.last_page)
    )
    if misplaced or not is_consistent:
        raise ValueError("the root of its tree is damaged")
    if meta.flags:
        raise ValueError("its keys are not plain sorted bytes, as those of Caffe's stores are")
    return meta


def _parse_meta(content: bytes) -> _Meta:
    if len(content) < _META.size:
        raise ValueError("data.mdb is truncated: it ends inside its header")
    meta = _Meta(*_META.unpack_from(content))
    if content[_MAGIC_OF_1_0] == MAGIC.to_bytes(4, sys.byteorder):
        raise ValueError(
            "data.mdb is of LMDB 1.0, and convert reads LMDB 0.9, as Caffe does. Copy its records "
            "into a store of that version"
        )
    known = meta.kind & META and (meta.magic, meta.version) == (MAGIC, 1)
    if not known or meta.page_size not in (1 << bits for bits in range(9, 17)):
        raise ValueError("data.mdb does not begin as a 64-bit LMDB 0.9 does")
    return meta
