"""A short measurement of the storage: what one read costs, and whether seeks are the cost."""

import random
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from convert.entries import Entries, Row
from convert.errors import BadImageError
from convert.picture import Content, size_of
from convert.system import resources

# The files that are read one at a time, all at once, and in the order in which they lie.
_ALONE, _TOGETHER, _NEIGHBOURS = 16, 32, 32
SLOW_READ = 1.5e-3  # In seconds.
_FAST_RANDOM_RATE = 1000  # Buckets cost a second pass, which such a drive never repays.
_FEWEST_TO_REORDER = 200
_ENOUGH_SECONDS, _ENOUGH_BYTES = 1, 12 << 20


@dataclass(frozen=True)
class StorageProfile:
    """The means of a few reads."""

    file_bytes: float = 0
    latency: float = 0
    """Of a read with no other in flight."""
    seconds_per_byte: float | None = None
    """The part of that which grows with the file. Unknown if the files are all of a size."""
    random_rate: float = 0
    disk_rate: float = 0
    """Files a second in each order, where the storage is slow enough for that to matter."""

    @property
    def has_slow_seeks(self) -> bool:
        return self.disk_rate > 2 * self.random_rate


def profile_storage(
    read: Callable[[Row], Content],
    entries: Entries,
    neighbours: Callable[[list[Row], int], list[bytes]] | None = None,
) -> StorageProfile:
    """A disk has `neighbours`, which names other files than these that lie side by side."""
    # Other files each time, since those that an earlier run or dry run read are still cached.
    count = min(len(entries), _ALONE + _TOGETHER)
    indices = random.SystemRandom().sample(range(len(entries)), count)
    rows = entries.rows(np.array(indices, np.uint32), 0)
    reads, started = [], perf_counter()
    for row in rows[:_ALONE]:
        reads.append(_timed(read, row))
        has_enough = sum(size for size, _ in reads) > _ENOUGH_BYTES
        if len(reads) >= 4 and (has_enough or perf_counter() - started > _ENOUGH_SECONDS):
            break
    if not (reads := [(size, seconds) for size, seconds in reads if size]):
        return StorageProfile()
    sizes, times = zip(*reads, strict=True)
    profile = StorageProfile(statistics.fmean(sizes), statistics.fmean(times), _slope(reads))
    slow = statistics.median(times) > SLOW_READ + statistics.median(sizes) * 1e-9
    if not (slow and neighbours) or len(entries) < _FEWEST_TO_REORDER:
        return profile
    started = perf_counter()
    with ThreadPoolExecutor(_TOGETHER) as threads:
        together = list(threads.map(lambda row: _timed(read, row), rows[_ALONE:]))
    random_rate = len(together) / (perf_counter() - started)
    if random_rate >= _FAST_RANDOM_RATE:
        return profile
    near = (_timed(read, Row(0, name, 0)) for name in neighbours(rows, _NEIGHBOURS))
    in_order = [seconds for size, seconds in near if size]
    disk_rate = 1 / statistics.median(in_order) if len(in_order) >= 8 else 0
    return replace(profile, random_rate=random_rate, disk_rate=disk_rate)


def _timed(read: Callable[[Row], Content], row: Row) -> tuple[int, float]:
    """The bytes and the seconds of one read. A file that cannot be read has no bytes."""
    stopwatch = resources.Stopwatch()
    try:
        size = size_of(read(row))
    except BadImageError:
        size = 0
    return size, sum(stopwatch.read())


def _slope(reads: list[tuple[int, float]]) -> float | None:
    """The median over all pairs, so that one cached or delayed read does not sway it."""
    slopes = [(t - u) / (s - r) for s, t in reads for r, u in reads if s > 1.2 * r]
    return max(0, statistics.median(slopes)) if len(slopes) >= len(reads) else None
