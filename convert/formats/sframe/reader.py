"""Reading any value of an SFrame, ours or one that Turi Create saved."""

import contextlib
import os
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import lz4.block
import numpy as np
from numpy.typing import NDArray

from convert.formats.sframe import index
from convert.formats.sframe.index import Part
from convert.formats.sframe.unpack import unpack
from convert.formats.sframe.values import BLOCK_ENTRY, LZ4
from convert.system.pinned_file import PinnedFile

_CACHED_BLOCKS = 4
_LZ4_MAX_RATIO = 255
_MAX_BLOCK_VALUES = 1 << 26  # In one block. A run of missing values takes no bytes, however long.


class _Blocks(NamedTuple):
    entries: NDArray[np.void]
    ends: NDArray[np.int64]
    """The row after each block's last."""


class _Cached(NamedTuple):
    first_row: int
    values: list[Any]


class SFrameReader:
    """Holds no file open, so it may be pickled, forked, and shared between threads.

    Values are int, float, str, list, dict, datetime, None, `values.TuriImage`, or NumPy arrays.
    """

    def __init__(self, folder: Path) -> None:
        self._rows, self._columns = index.read_index(folder)
        self.columns = {name: column.type for name, column in self._columns.items()}
        self._starts = {
            name: [0, *accumulate(part.rows for part in column.parts)]
            for name, column in self._columns.items()
        }
        self._files: dict[Path, PinnedFile] = {}
        for path in {part.file for column in self._columns.values() for part in column.parts}:
            with contextlib.suppress(OSError):  # The other segments may be all that is needed.
                self._files[path] = PinnedFile(path)
        self._footers: dict[Path, list[_Blocks]] = {}
        self._cache: dict[str, tuple[_Cached, ...]] = {}

    def __len__(self) -> int:
        return self._rows

    def value(self, column: str, row: int) -> Any:
        if not 0 <= row < self._rows:
            raise IndexError(f"row {row} of {self._rows}")
        recent = self._cache.get(column, ())
        for first_row, values in recent:
            if 0 <= row - first_row < len(values):
                return values[row - first_row]
        block = self._load(column, row)
        self._cache[column] = (block, *recent[: _CACHED_BLOCKS - 1])
        return block.values[row - block.first_row]

    def _load(self, column: str, row: int) -> _Cached:
        starts = self._starts[column]
        number = bisect_right(starts, row) - 1
        part = self._columns[column].parts[number]
        with (
            index.reading(part.file),
            (self._files.get(part.file) or PinnedFile(part.file)).open() as file,
        ):
            entries, ends = self._blocks(part, file)
            block = int(ends.searchsorted(row - starts[number], "right"))
            at, stored, size, count, flags, _ = entries[block].item()
            file.seek(at)
            data = file.read(stored)
            values = unpack(_decompress(data, size) if flags & LZ4 else data, count, flags)
        return _Cached(starts[number] + int(ends[block]) - count, values)

    def _blocks(self, part: Part, file: BinaryIO) -> _Blocks:
        if part.file not in self._footers:
            self._footers[part.file] = _read_footer(file)
        footer = self._footers[part.file]
        ends = footer[part.column].ends if part.column < len(footer) else np.zeros(0)
        if (held := int(ends[-1]) if len(ends) else 0) != part.rows:
            raise ValueError(f"it holds {held:,} rows, but the index gives it {part.rows:,}")
        return footer[part.column]


def _read_footer(file: BinaryIO) -> list[_Blocks]:
    broken = ValueError("it is truncated, or its footer is broken")

    def number() -> int:
        return int.from_bytes(file.read(8), "little")

    end = file.seek(0, os.SEEK_END) - 8
    file.seek(max(end, 0))
    if not 0 <= (start := end - number()) <= end - 8:
        raise broken
    file.seek(start)
    columns = []
    for _ in range(number()):
        if (size := number() * BLOCK_ENTRY.itemsize) > end - file.tell():
            raise broken
        entries = np.frombuffer(file.read(size), BLOCK_ENTRY)
        outside = (entries["at"] > start) | (entries["stored"] > start - entries["at"])
        if outside.any() or (entries["values"] > _MAX_BLOCK_VALUES).any():
            raise broken
        columns.append(_Blocks(entries, np.cumsum(entries["values"], dtype=np.int64)))
    if file.tell() != end:
        raise broken
    return columns


def _decompress(data: bytes, size: int) -> bytes:
    if size >= min(2**31, _LZ4_MAX_RATIO * (len(data) + 1)):
        raise ValueError(f"a block of {len(data):,} bytes claims to hold {size:,}")
    try:
        return bytes(lz4.block.decompress(data, uncompressed_size=size))
    except lz4.block.LZ4BlockError:
        raise ValueError("a block does not decompress") from None
