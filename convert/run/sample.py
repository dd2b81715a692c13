"""A few of a job's own images, on which to try it before it starts."""

import contextlib
import math
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from convert.entries import Entries
from convert.errors import BadImageError
from convert.formats import stores
from convert.job import Job
from convert.plan import Shard
from convert.run import lanes
from convert.run.devices import devices_for
from convert.storage import members
from convert.storage.archive import Archive
from convert.storage.root import Root
from convert.workers.batch import Place
from convert.workers.pool import Locate, Pool, RecordBatch

_IMAGES, _MOST_ROWS = 200, 200_000
_MOST_BYTES = 64 << 20
_WARM_UP, _TIMED = 0.7, 1.5


@dataclass
class Sample:
    """It depends only on the job and its images, so every run learns the same sizes from it."""

    job: Job
    entries: Entries
    root: Root

    @cached_property
    def files(self) -> list[bytes]:
        """An archive cannot be sampled at random, so its first images stand in for the list's."""
        if not isinstance(self.root, Archive):
            return []
        with self.root.walk() as walk:
            return first_files(images_in(self.root, walk), min(_IMAGES, len(self.entries)))

    @property
    def record_sizes(self) -> list[int]:
        """One for each image of the sample. A bad image's is 0."""
        return self._converted[0]

    @property
    def pixels(self) -> int:
        """The values in the sample's largest image."""
        return self._converted[1]

    @cached_property
    def _converted(self) -> tuple[list[int], int]:
        pixels = 0
        order = self.entries.spread(len(self.files) or _IMAGES)
        sizes: list[int] = []
        for batch in self._convert("cpu", Shard(0, "", 0, self.entries, order)):
            sizes += [*map(len, batch.values), *[0] * len(batch.skips)]
            pixels = max([pixels, *map(math.prod, batch.shapes)])
        return sizes, pixels

    @cached_property
    def label_bytes(self) -> float:
        return stores.label_size(self.job, self.entries)

    def rate_on(self, device: str) -> float:
        """Images a second, once the workers are warm, with nothing written."""
        order = np.resize(self.entries.spread(_IMAGES), 1_000_000)
        seen, timed, started = 0, 0, 0.0
        with contextlib.closing(self._convert(device, Shard(0, "", 0, self.entries, order))) as run:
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

    def _convert(self, device: str, shard: Shard) -> Generator[RecordBatch]:
        devices = devices_for(self.job, device, lanes.choose_workers(self.job))
        locate = cycled(self.files) if isinstance(self.root, Archive) else None
        with Pool(self.job, self.root, devices, locate) as pool:
            yield from filter(None, pool.stream(shard, 0))


def scattered(order: NDArray[np.uint32], run: int) -> NDArray[np.uint32]:
    """Runs of neighbours in a random order, so that any start of it is a fair sample."""
    starts = np.random.default_rng().permutation(np.arange(0, len(order), run))
    places = (starts[: _MOST_ROWS // run, None] + np.arange(run)).ravel()
    chosen: NDArray[np.uint32] = order[places[places < len(order)]]
    return chosen


def images_in(archive: Archive, walk: Iterator[members.Member]) -> Iterator[bytes]:
    for member in walk:
        if archive.exists(member.name) and not member.link and b"/._" not in b"/" + member.name:
            with contextlib.suppress(BadImageError):
                yield member.read()


def first_files(files: Iterator[bytes], most: int) -> list[bytes]:
    kept: list[bytes] = []
    size = 0
    for data in files:
        kept.append(data)
        if len(kept) >= most or (size := size + len(data)) >= _MOST_BYTES:
            break
    return kept


def cycled(files: list[bytes]) -> Locate:
    def locate(shard: Shard, start: int, stop: int) -> list[Place]:
        return [files[place % len(files)] if files else b"" for place in range(start, stop)]

    return locate
