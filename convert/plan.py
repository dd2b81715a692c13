"""Every record's place and shard, fixed from the job and its seed before any image is read."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from convert.entries import Entries, Row
from convert.errors import ConvertError
from convert.job import MAX_SHARDS, Job


@dataclass(frozen=True)
class Shard:
    """One output store: the unit of checkpoints and of resume."""

    index: int
    path: str
    """Its place inside OUT."""
    first_number: int
    entries: Entries
    order: NDArray[np.uint32]
    """Which of the entries it holds, in the order in which they are written."""

    def __len__(self) -> int:
        return len(self.order)

    def rows(self, start: int, stop: int) -> list[Row]:
        return self.entries.rows(self.order[start:stop], self.first_number + start)


def make_plan(job: Job, entries: Entries, records_per_shard: int | None) -> list[Shard]:
    order = np.arange(len(entries), dtype=np.uint32)
    if job.shuffle:
        # NumPy promises that RandomState's stream never changes; Generator's may.
        np.random.RandomState(job.seed).shuffle(order)
    bounds = _bounds(len(order), job.shards or 1, records_per_shard)
    sharded = len(bounds) > 2 or records_per_shard is not None
    return [
        Shard(index, f"shard-{index:05d}" if sharded else ".", start, entries, order[start:stop])
        for index, (start, stop) in enumerate(pairwise(bounds))
    ]


def _bounds(images: int, shards: int, records_per_shard: int | None) -> list[int]:
    if records_per_shard is not None:
        if images > records_per_shard * MAX_SHARDS:
            raise ConvertError(
                f"--shard-size would make more than {MAX_SHARDS:,} shards. Raise it."
            )
        return [*range(0, images, records_per_shard), images]
    if shards > images:
        raise ConvertError(f"--shards is {shards:,}, but there are only {images:,} images.")
    return [images * index // shards for index in range(shards + 1)]
