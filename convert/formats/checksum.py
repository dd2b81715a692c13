"""Checksums: the sum of a hash for each record of a store, or for each piece of a file.

A sum can be carried through a checkpoint, added up over shards, and checked in parallel.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import xxhash

from convert import text
from convert.errors import ConvertError
from convert.system import resources

ALGORITHM = "xxh3-64-sum"
PIECE = 1 << 20


def of_records(keys: Iterable[bytes], values: Iterable[bytes | memoryview]) -> int:
    digest = xxhash.xxh3_64_intdigest
    return sum(digest(value, digest(key)) for key, value in zip(keys, values, strict=True))


def of_bytes(data: bytes, start: int = 0) -> int:
    """Of bytes that stand at `start` in their file. Each piece's offset seeds its hash."""
    view, digest = memoryview(data), xxhash.xxh3_64_intdigest
    return sum(digest(view[at : at + PIECE], start + at) for at in range(0, len(view), PIECE))


def of_file(path: Path, start: int = 0, stop: int | None = None) -> int:
    """Ranges that meet at multiples of PIECE add up to the whole file's checksum."""
    total = 0
    try:
        with open(path, "rb") as file:
            file.seek(start)
            while piece := file.read(PIECE if stop is None else min(PIECE, stop - start)):
                total += of_bytes(piece, start)
                start += len(piece)
    except OSError as error:
        raise ConvertError(f"cannot read {text.show(path)}: {error.strerror}.") from None
    return total


class RunningSum:
    """The checksum of a growing file, from a multiple of PIECE on."""

    def __init__(self, size: int, whole_pieces: int = 0) -> None:
        self.size, self.whole_pieces = size, whole_pieces
        self.piece = xxhash.xxh3_64(seed=size)

    @property
    def total(self) -> int:
        return self.whole_pieces + (self.piece.intdigest() if self.size % PIECE else 0)

    def add(self, values: Iterable[bytes | memoryview]) -> None:
        for value in (memoryview(value) for value in values):
            while len(value) >= (room := PIECE - self.size % PIECE):
                self.piece.update(value[:room])
                self.skip(room, self.piece.intdigest())
                value = value[room:]
            self.piece.update(value)
            self.size += len(value)

    def skip(self, size: int, checksum: int) -> None:
        """Go on after bytes that end on a multiple of PIECE, and were hashed elsewhere."""
        if size:
            self.size, self.whole_pieces = self.size + size, self.whole_pieces + checksum
            self.piece = xxhash.xxh3_64(seed=self.size)


def to_text(total: int) -> str:
    return f"{total % 2**64:016x}"


class Expected(NamedTuple):
    """A store or a file, and what the manifest says of it, if there is one."""

    path: Path
    checksum: str | None
    records: int | None = None
    size: int | None = None


class Sum(NamedTuple):
    """What a piece of a store holds."""

    records: int
    checksum: int
    size: int


Piece = Callable[[Callable[[], None]], Sum]
"""Reads a part of a store, and calls its argument now and then to show that it is not stuck."""


def sum_records(items: Iterator[tuple[bytes, memoryview]], beat: Callable[[], None]) -> Sum:
    records = total = size = 0
    while batch := list(islice(items, 32)):
        keys, values = zip(*batch, strict=True)
        total += of_records(keys, values)
        records, size = records + len(keys), size + sum(map(len, values))
        beat()
    return Sum(records, total, size)


def check_size(path: Path, expected: int | None) -> int:
    size = path.stat().st_size
    if expected is not None and size != expected:
        change = "is truncated" if size < expected else "has grown"
        raise ValueError(f"it {change}: it has {size:,} bytes in place of {expected:,}")
    return size


def file_pieces(expected: Expected, workers: int) -> list[Piece]:
    """The checker of a store that is one file. A checker raises ValueError for what it can see
    without reading the records."""
    size = check_size(expected.path, expected.size)
    blocks, records = -(-size // PIECE), expected.records or 0

    def read(run: range, beat: Callable[[], None]) -> Sum:
        total = 0
        for block in run:
            total += of_file(expected.path, block * PIECE, (block + 1) * PIECE)
            beat()
        share = records * run.stop // blocks - records * run.start // blocks
        return Sum(share, total, len(run) * PIECE)

    return [partial(read, run) for run in resources.cut_work(blocks, size, workers)]
