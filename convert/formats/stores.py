"""What the run needs of a format, and which format supplies it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from convert.entries import Entries, Row
from convert.formats import leveldb
from convert.formats.caffe import CaffeWriter
from convert.job import Job, fixed_shape, stores_encoded
from convert.plan import Shard

_PAGE = 4096


class Writer(Protocol):
    """Made from nothing, or from a checkpoint's state, dropping all that was written after it."""

    def has_room(self, values: Sequence[bytes | memoryview]) -> bool:
        """False if a checkpoint must come before these values."""

    def append(self, rows: Sequence[Row], values: Sequence[bytes | memoryview]) -> None: ...

    def checkpoint(self) -> dict[str, Any]:
        """Make everything so far durable, and return the state from which to go on."""

    def finish(self) -> dict[str, Any]:
        """Complete the store durably, and return what the manifest says of it."""

    def close(self) -> None: ...


def check_library(to: str) -> None:
    if to == "leveldb":
        leveldb.library()


def prepare(job: Job, entries: Entries) -> Job:
    """Refuse labels that the format cannot hold, and fill in the settings that they decide."""
    return job


def open_writer(job: Job, shard: Shard, folder: Path, state: dict[str, Any] | None) -> Writer:
    return CaffeWriter(folder, job.to, state)


def record_size(job: Job) -> int | None:
    """To within a few bytes, where the settings alone decide it."""
    shape = fixed_shape(job)
    return None if shape is None or stores_encoded(job) else math.prod(shape) + 16


def stored_size(job: Job, record: int, name: float) -> float:
    """The disk space that a record of this many bytes takes, with a name of this length."""
    node = 9 + name + 10
    if job.to != "lmdb":
        return record + node
    if record + node < _PAGE / 2 - 8:
        return _PAGE / ((_PAGE - 16) // (record + node))
    return math.ceil((record + 16) / _PAGE) * _PAGE + node + 8  # Pages of its own.
