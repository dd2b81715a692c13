"""Checksums: the sum of a hash for each record of a store, or for each piece of a file.

A sum can be carried through a checkpoint, added up over shards, and checked in parallel.
"""

from collections.abc import Iterable
from pathlib import Path

import xxhash

from convert import text
from convert.errors import ConvertError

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


def to_text(total: int) -> str:
    return f"{total % 2**64:016x}"
