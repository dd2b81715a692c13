"""The checksum of a store: the sum of a hash for each record.

A sum can be carried through a checkpoint, added up over shards, and checked in parallel.
"""

from collections.abc import Iterable

import xxhash

ALGORITHM = "xxh3-64-sum"


def of_records(keys: Iterable[bytes], values: Iterable[bytes | memoryview]) -> int:
    digest = xxhash.xxh3_64_intdigest
    return sum(digest(value, digest(key)) for key, value in zip(keys, values, strict=True))


def to_text(total: int) -> str:
    return f"{total % 2**64:016x}"
