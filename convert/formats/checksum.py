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
from convert.storage.pinned import pin
from convert.system import resources

ALGORITHM = "xxh3-64-sum"
PIECE = 1 << 20
"""A file is hashed in pieces of this size."""


def of_records(keys: Iterable[bytes], values: Iterable[bytes | memoryview]) -> int:
    digest = xxhash.xxh3_64_intdigest
    return sum(digest(value, digest(key)) for key, value in zip(keys, values, strict=True))


def of_bytes(data: bytes, start: int = 0) -> int:
    """`start` is the position of the bytes in their file. Each piece's offset seeds its hash."""
    view, digest = memoryview(data), xxhash.xxh3_64_intdigest
    return sum(digest(view[at : at + PIECE], start + at) for at in range(0, len(view), PIECE))


def of_file(
    path: Path,
    start: int = 0,
    stop: int | None = None,
    heartbeat: Callable[[], None] = lambda: None,
) -> int:
    """Ranges that meet at multiples of PIECE add up to the whole file's checksum."""
    total = 0
    try:
        with pin(path).open() as file:
            file.seek(start)
            while piece := file.read(PIECE if stop is None else min(PIECE, stop - start)):
                total += of_bytes(piece, start)
                start += len(piece)
                heartbeat()
    except OSError as error:
        raise ConvertError(f"cannot read {text.show(path)}: {error.strerror}.") from None
    return total


class RunningSum:
    """The checksum of a growing file, from a multiple of PIECE on."""

    def __init__(self, size: int, whole_pieces: int = 0) -> None:
        self.size, self.whole_pieces = size, whole_pieces
        self.piece = xxhash.xxh3_64(seed=size)

    def add(self, values: Iterable[bytes | memoryview]) -> None:
        for value in (memoryview(value) for value in values):
            while len(value) >= (room := PIECE - self.size % PIECE):
                self.piece.update(value[:room])
                self.skip(room, self.piece.intdigest())
                value = value[room:]
            self.piece.update(value)
            self.size += len(value)

    def skip(self, size: int, checksum: int) -> None:
        """Account for bytes that were hashed elsewhere. They must end on a multiple of PIECE."""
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
    """What one `CheckTask` found in its part of a store."""

    records: int
    checksum: int
    size: int


CheckTask = Callable[[Callable[[], None]], Sum]
"""Reads a part of a store, and calls its argument now and then to show that it is not stuck."""


def sum_records(items: Iterator[tuple[bytes, memoryview]], heartbeat: Callable[[], None]) -> Sum:
    records = total = size = 0
    while batch := list(islice(items, 32)):
        keys, values = zip(*batch, strict=True)
        total += of_records(keys, values)
        records, size = records + len(keys), size + sum(map(len, values))
        heartbeat()
    return Sum(records, total, size)


def check_size(path: Path, expected: int | None) -> int:
    size = path.stat().st_size
    if expected is not None and size != expected:
        change = "is truncated" if size < expected else "has grown"
        raise ValueError(f"it {change}: it has {size:,} bytes instead of {expected:,}")
    return size


def file_check_tasks(expected: Expected, workers: int) -> list[CheckTask]:
    """For a store that is one file. Like every format's checker, it raises ValueError for damage
    that shows without reading the records."""
    size = check_size(expected.path, expected.size)
    pieces, records = -(-size // PIECE), expected.records or 0

    def read(run: range, heartbeat: Callable[[], None]) -> Sum:
        total = of_file(expected.path, run.start * PIECE, run.stop * PIECE, heartbeat)
        # The records are not parsed, so each task reports its share of them, for the progress bar.
        share = records * run.stop // pieces - records * run.start // pieces
        return Sum(share, total, len(run) * PIECE)

    return [partial(read, run) for run in resources.cut_work(pieces, size, workers)]
