"""A few of a job's own images, and what they tell of its storage and of its records' sizes."""

import math
import statistics
import time
from collections.abc import Generator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert.errors import log
from convert.fields import Pair
from convert.plan import Shard
from convert.run.pools import open_pool
from convert.run.resolve import Conversion
from convert.storage.profile import StorageProfile
from convert.workers.batch import Locator, Place
from convert.workers.pool import RecordBatch

IMAGES = 200
_MOST_BYTES = 64 << 20


class Sizes(NamedTuple):
    """What converting the sample showed."""

    bytes_each: float
    """On the disk, for each line of the list."""
    most_values: int
    """In its largest image."""


class InMemory(Locator):
    """Some files, which stand in for all of the list's."""

    def __init__(self, files: list[bytes]) -> None:
        self.files = files

    def places(self, shard: Shard, start: int, stop: int) -> list[Place]:
        files = self.files or [b""]
        return [files[at % len(files)] for at in range(start, stop)]


class Sample:
    """It depends only on the job and its source, so every run finds the same sizes."""

    def __init__(self, conversion: Conversion) -> None:
        self.conversion = conversion
        self.settings, self.entries, self.root = conversion
        self.known_size = self.settings.format.known_size(self.settings.schema)
        self.archive_rate = math.inf
        """The files a second at which `stand_ins` came."""

    def stored(self, record: int) -> float:
        """The disk space that a record of this size takes."""
        return record and self.settings.format.stored_size(self.entries, record) + self._label_bytes

    @property
    def bytes_each(self) -> float:
        """Disk bytes for each line of the list, from the settings if they tell."""
        return self.stored(self.known_size or 0) or self.converted.bytes_each

    @cached_property
    def converted(self) -> Sizes:
        stand_ins = self.stand_ins.files if self.stand_ins else []
        order = self.entries.spread(len(stand_ins) or IMAGES)
        total, most_values = 0.0, 0
        for batch in self.convert("cpu", order):
            total += sum(self.stored(len(value)) for value in batch.values)
            most_values = max([most_values, *map(math.prod, batch.outcome.shapes)])
        if self.tried is not self.conversion:  # A pair is about as large as its image.
            total *= 1 + sum(isinstance(field, Pair) for field in self.settings.schema.values())
        return Sizes(total / len(order), most_values)

    @cached_property
    def tried(self) -> Conversion:
        """What a trial converts. In one pass, an image's attached files cannot be picked out."""
        is_swept = self.root.read_order(self.settings.runtime.read_order) == "archive"
        return self.conversion.without_attached() if is_swept else self.conversion

    @cached_property
    def profile(self) -> StorageProfile:
        if self.root.read_order(self.settings.runtime.read_order) == "archive" and self.stand_ins:
            return StorageProfile(statistics.fmean(map(len, self.stand_ins.files or [b""])))
        return self.root.profile(self.entries)

    @cached_property
    def read_order(self) -> str:
        asked, profile = self.settings.runtime.read_order, self.profile
        if asked == "auto" and profile.has_slow_seeks:
            log.info(
                f"Reading in disk order: it gives {profile.disk_rate:,.0f} files/s here, against "
                f"{profile.random_rate:,.0f} at random."
            )
            return "disk"
        return self.root.read_order(asked)

    @cached_property
    def _label_bytes(self) -> float:
        return self.settings.format.label_size(self.entries)

    @cached_property
    def stand_ins(self) -> InMemory | None:
        """An archive's first images. They decide the shards, however it is then read."""
        if not (first := self.root.first_files(self.entries, min(IMAGES, len(self.entries)))):
            return None
        files, size, started = list[bytes](), 0, time.monotonic()
        for data in first:
            files.append(data)
            if (size := size + len(data)) >= _MOST_BYTES:
                break
        self.archive_rate = max(1, len(files)) / (time.monotonic() - started)
        return InMemory(files)

    def convert(self, device: str, order: NDArray[np.uint32]) -> Generator[RecordBatch]:
        """Nothing is written."""
        with open_pool(self.tried, device, self.stand_ins or Locator()) as pool:
            yield from filter(None, pool.stream(Shard(0, "", 0, self.tried.entries, order), 0))
