"""A job with its source open, and what a few of its own images tell before it starts."""

import contextlib
import math
import statistics
import time
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from convert import formats, text
from convert.entries import Entries
from convert.errors import log
from convert.formats.base import Format
from convert.job import Job, fixed_shape
from convert.plan import Shard, make_plan
from convert.run import selection
from convert.run.devices import choose_device, devices_for
from convert.run.source import load
from convert.run.strategy import Strategy, choose_read_order, choose_workers
from convert.stats import Metrics
from convert.storage.profile import StorageProfile, profile_storage
from convert.storage.root import Root
from convert.workers.batch import Locator, Place, Setup
from convert.workers.pool import Pool, RecordBatch

_IMAGES, _MOST_BYTES = 200, 64 << 20
_USUAL_SHARDS, _FEWEST_IN_A_SHARD = 16, 16
_WARM_UP, _TIMED = 0.7, 1.5


class InMemory(Locator):
    """Some files, which stand in for all of the list's."""

    def __init__(self, files: list[bytes]) -> None:
        self.files = files

    def places(self, shard: Shard, start: int, stop: int) -> list[Place]:
        return [
            self.files[at % len(self.files)] if self.files else b"" for at in range(start, stop)
        ]


@dataclass
class Sample:
    """It depends only on the job and its images, so every run learns the same sizes from it."""

    job: Job
    entries: Entries
    root: Root

    @classmethod
    def open(cls, job: Job) -> "Sample":
        """Read the source, and complete the job with what its labels decide."""
        entries, root = load(job)
        job, entries = selection.select(job, entries)
        return cls(formats.get(job.to).prepare(job, entries), entries, root)

    def locate(self) -> None:
        """Check that the entries are in the root, and make ready to read them."""
        self.root.check(self.entries)
        self.entries = self.root.locate(self.entries, self.job.read_order)

    def choose_device(self, images: int) -> str:
        name, reason = choose_device(self.job, images, self.rate_on)
        if reason:
            log.info(reason)
        return name

    def choose_strategy(self, device: str, scratch: Path) -> Strategy:
        if "list" not in self.root.orders and self._stand_ins:
            profile = StorageProfile(statistics.fmean(map(len, self._stand_ins.files or [b""])))
        else:
            profile = profile_storage(self.root, self.entries)
        return Strategy(device, choose_read_order(self.job, self.root, profile), profile, scratch)

    def plan(self, per_shard: int | None = None) -> tuple[list[Shard], int | None]:
        """The shards, and the records for each, which an earlier run may have settled."""
        wanted = per_shard or self.job.shard_size or self._usual_shard_size()
        if isinstance(wanted, str):
            wanted = max(1, int((text.parse_size(wanted) or 0) / (self.bytes_each or 1)))
        return make_plan(self.job, self.entries, wanted), wanted

    def _usual_shard_size(self) -> int | None:
        """Enough shards for a loader's workers to share, and none too large."""
        if self.job.shards or not (most := self._format.info.shard_bytes):
            return None
        records = max(_FEWEST_IN_A_SHARD, math.ceil(len(self.entries) / _USUAL_SHARDS))
        shape = fixed_shape(self.job)
        if records == _FEWEST_IN_A_SHARD or (shape and records * math.prod(shape) <= most):
            return records
        return max(1, min(records, int(most / (self.bytes_each or 1))))

    def stored(self, record: int) -> float:
        """The disk space that a record of this size takes."""
        return record and self._format.stored_size(self.entries, record) + self._label_bytes

    @property
    def known_size(self) -> int | None:
        return self._format.known_size(self.job)

    @property
    def bytes_each(self) -> float:
        """Disk bytes for each line of the list, from the settings if they tell."""
        return self.stored(self.known_size or 0) or self.converted[0]

    @cached_property
    def converted(self) -> tuple[float, int]:
        """The sample's disk bytes for each line, and the values in its largest image."""
        order = self.entries.spread(
            len(self._stand_ins.files if self._stand_ins else ()) or _IMAGES
        )
        total, pixels = 0.0, 0
        for batch in self._convert("cpu", order):
            total += sum(self.stored(len(value)) for value in batch.values)
            pixels = max([pixels, *map(math.prod, batch.shapes)])
        return total / len(order), pixels

    def rate_on(self, device: str) -> float:
        """Images a second, once the workers are warm, with nothing written."""
        order = np.resize(self.entries.spread(_IMAGES), 1_000_000)
        seen, timed, started = 0, 0, 0.0
        with contextlib.closing(self._convert(device, order)) as run:
            for batch in run:
                now, images = time.monotonic(), len(batch.rows) + len(batch.skips)
                if seen < min(_IMAGES, len(self.entries)):  # The first round comes from the disk.
                    seen, warm, started = seen + images, now + _WARM_UP, now
                elif started < warm:
                    started = now
                else:
                    timed += images
                    if now - started >= _TIMED:
                        break
        return timed / max(now - started, 1e-3)

    @cached_property
    def _format(self) -> Format:
        return formats.get(self.job.to)

    @cached_property
    def _label_bytes(self) -> float:
        return self._format.label_size(self.entries)

    @cached_property
    def _stand_ins(self) -> InMemory | None:
        """An archive's first images. They decide the shards, however it is then read."""
        if "archive" not in self.root.orders:
            return None
        files, size = list[bytes](), 0
        with contextlib.closing(self.root.sweep_sample(self.entries, None, Metrics())) as first:
            for data, _ in islice(first, min(_IMAGES, len(self.entries))):
                files.append(data)
                if (size := size + len(data)) >= _MOST_BYTES:
                    break
        return InMemory(files)

    def _convert(self, device: str, order: NDArray[np.uint32]) -> Generator[RecordBatch]:
        devices = devices_for(self.job, device, choose_workers(self.job.workers))
        with Pool(
            Setup.of(self.job, self.root, self.entries), devices, self._stand_ins or Locator()
        ) as pool:
            yield from filter(None, pool.stream(Shard(0, "", 0, self.entries, order), 0))
