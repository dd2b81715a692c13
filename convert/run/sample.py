"""A job with its source open, and what a few of its own images tell before it starts."""

import contextlib
import math
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert import formats, text
from convert.decode.dali.request import takes_any
from convert.entries import Entries
from convert.errors import log
from convert.formats.base import Format
from convert.job import Job, fixed_shape
from convert.paths import is_url
from convert.plan import Kept, Shard, make_plan
from convert.run import selection
from convert.run.defaults import with_defaults
from convert.run.devices import ONE_MACHINE, Limits, Pace, Tasks, choose_device, devices_for
from convert.run.image_type import with_one_type
from convert.run.replaced import Replaced, renumbered
from convert.run.source import load
from convert.run.strategy import Strategy, choose_read_order, choose_workers
from convert.stats import Metrics
from convert.storage.profile import StorageProfile, profile_storage
from convert.storage.root import Root
from convert.system import disk, gpu
from convert.system.appender import Appender
from convert.workers.batch import Locator, Place, Setup
from convert.workers.pool import Pool, RecordBatch

_IMAGES, _MOST_BYTES = 200, 64 << 20
_USUAL_SHARDS, _FEWEST_IN_A_SHARD = 16, 16
_WARM_UP_SECONDS, _TIMED_SECONDS = 0.7, 1.5
_TRIAL_IMAGES = 1_000_000  # More than a trial has time for.
_WRITE_SECONDS, _MOST_WRITTEN = 1, 1 << 30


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
        return [
            self.files[at % len(self.files)] if self.files else b"" for at in range(start, stop)
        ]


@dataclass
class Sample:
    """A job and its source. The sample depends only on these, so every run finds the same sizes."""

    job: Job
    entries: Entries
    root: Root
    _archive_rate: float = field(default=math.inf, init=False)

    @classmethod
    def open(
        cls, job: Job, stored: dict[str, Any] | None = None, replaced: Replaced | None = None
    ) -> "Sample":
        """Read the source, and complete the job with what its labels decide.

        `stored` is the run that it resumes, and `replaced` the dataset that it overwrites.
        """
        entries, root = load(job)
        by_column = job.split_column is not None or entries.groups
        job, entries = selection.select(job, entries)
        if by_column and not stored:
            selection.refuse_shared_names(job, entries)
        if replaced:
            entries = replaced.numbered(job, entries)
        elif stored:
            entries = renumbered(job, entries, stored.get("classes", ()))
        job = formats.get(job.to).prepare(with_defaults(job, entries), entries)
        return cls(with_one_type(job, entries, root), entries, root)

    def locate(self) -> None:
        """Check that the entries are in the root, and make ready to read them."""
        self.root.check(self.entries)
        self.entries = self.root.locate(self.entries, self.job.read_order)

    def choose_device(self, images: int) -> str:
        name, reason = self.choose_for(images)
        if reason:
            log.info(reason)
        return name

    def choose_strategy(self, device: str, scratch: Path) -> Strategy:
        order = choose_read_order(self.job, self.root, self._profile)
        return Strategy(device, order, self._profile, scratch)

    def plan(
        self, per_shard: int | None = None, kept: Kept | None = None
    ) -> tuple[list[Shard], int | None]:
        """The shards, and the records for each, which an earlier run may have settled."""
        wanted = per_shard or self.job.shard_size or self._usual_shard_size()
        if isinstance(wanted, str):
            wanted = max(1, int((text.parse_size(wanted) or 0) / (self.bytes_each or 1)))
        return make_plan(self.job, self.entries, wanted, kept), wanted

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
        return self.stored(self.known_size or 0) or self.converted.bytes_each

    @cached_property
    def converted(self) -> Sizes:
        stand_ins = self._stand_ins.files if self._stand_ins else []
        order = self.entries.spread(len(stand_ins) or _IMAGES)
        total, most_values = 0.0, 0
        for batch in self._convert("cpu", order):
            total += sum(self.stored(len(value)) for value in batch.values)
            most_values = max([most_values, *map(math.prod, batch.shapes)])
        return Sizes(total / len(order), most_values)

    def choose_for(self, images: int, tasks: Tasks = ONE_MACHINE) -> tuple[str, str]:
        """The device for a job of `images` images like the sample's, and the reason."""
        may_choose = self.job.device == "auto" and gpu.has_driver()
        has_work = may_choose and takes_any(self._format.image_policy(self.job), self.entries)
        return choose_device(self.job, images, self if has_work else None, tasks)

    def pace_on(self, device: str) -> Pace:
        """Timed after a warm-up. If the job will read its files at random, so does the trial."""
        order = self.entries.spread(_IMAGES)
        if not (self._stand_ins or self._reads_in_disk_order):
            # Unseeded, so that a trial does not find the last one's files in the page cache.
            order = np.random.default_rng().integers(
                len(self.entries), size=_TRIAL_IMAGES, dtype=np.uint32
            )
        seen, timed, spent = 0, 0, Metrics()
        began = first_batch = timed_from = warm_at = time.monotonic()
        with contextlib.closing(self._convert(device, np.resize(order, _TRIAL_IMAGES))) as run:
            for batch in run:
                now, images = time.monotonic(), len(batch.rows) + len(batch.skips)
                if not seen:
                    first_batch = now
                if seen < min(_IMAGES, len(self.entries)):  # The first round comes from the disk.
                    seen += images
                    timed_from, warm_at = now, now + _WARM_UP_SECONDS
                elif timed_from < warm_at:
                    timed_from = now
                else:
                    timed += images
                    spent.add(batch.metrics)
                    if now - timed_from >= _TIMED_SECONDS:
                        break
        return Pace(
            rate=max(1, timed) / max(now - timed_from, 1e-3),
            start_seconds=first_batch - began,
            waits_for_source=spent.seconds["read"] > spent.seconds["decode"] / 2,
        )

    def limits(self) -> Limits:
        output = first_pass = math.inf
        if not is_url(self.job.out) and self.bytes_each:
            beside = disk.nearest_existing(Path(os.path.realpath(self.job.out)).parent)
            output = _write_rate(beside) / self.bytes_each
        if "list" not in self.root.orders and self._stand_ins:
            first_pass = self._archive_rate
        elif self._reads_in_disk_order:
            first_pass = self._profile.disk_rate or math.inf
        return Limits(output, first_pass)

    @cached_property
    def _profile(self) -> StorageProfile:
        if "list" not in self.root.orders and self._stand_ins:
            return StorageProfile(statistics.fmean(map(len, self._stand_ins.files or [b""])))
        return profile_storage(self.root, self.entries)

    @property
    def _reads_in_disk_order(self) -> bool:
        asked = self.job.read_order
        return asked == "disk" or (asked == "auto" and self._profile.has_slow_seeks)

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
        files, size, started = list[bytes](), 0, time.monotonic()
        with contextlib.closing(self.root.sweep_sample(self.entries, None, Metrics())) as first:
            for data, _ in islice(first, min(_IMAGES, len(self.entries))):
                files.append(data)
                if (size := size + len(data)) >= _MOST_BYTES:
                    break
        self._archive_rate = max(1, len(files)) / (time.monotonic() - started)
        return InMemory(files)

    def _convert(self, device: str, order: NDArray[np.uint32]) -> Generator[RecordBatch]:
        devices = devices_for(self.job, device, choose_workers(self.job.workers))
        setup = Setup.of(self.job, self.root, self.entries)
        with Pool(setup, devices, self._stand_ins or Locator()) as pool:
            yield from filter(None, pool.stream(Shard(0, "", 0, self.entries, order), 0))


def _write_rate(folder: Path) -> float:
    """The bytes a second that a store's file would take there."""
    piece = memoryview(mmap.mmap(-1, 8 << 20))
    piece[:] = os.urandom(len(piece))  # Some file systems compress.
    most = min(_MOST_WRITTEN, disk.free_bytes(folder) // 2)
    try:
        with (
            tempfile.TemporaryDirectory(prefix=".convert-trial-", dir=folder) as trial,
            contextlib.closing(Appender(Path(trial, "file"), 0)) as file,
        ):
            started = time.monotonic()
            while file.size < most and time.monotonic() - started < _WRITE_SECONDS:
                file.write([piece])
            file.sync()
            return file.size / (time.monotonic() - started) or math.inf
    except OSError:  # If the job meets this too, it will say so.
        return math.inf
