"""Every record's place and shard, fixed from the job and its seed before any image is read."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from convert import split
from convert.entries import Entries, Row
from convert.errors import ConvertError
from convert.job import MAX_SHARDS, Job


@dataclass(frozen=True)
class Shard:
    """One output store: the unit of checkpoints and of resume."""

    index: int
    path: str
    """The folder inside OUT that holds it. Shards that are single files may share one."""
    first_number: int
    entries: Entries
    order: NDArray[np.uint32]
    """Which of the entries it holds, in the order in which they are written."""
    split: str | None = None

    def __len__(self) -> int:
        return len(self.order)

    def rows(self, start: int, stop: int) -> list[Row]:
        return self.entries.rows(self.order[start:stop], self.first_number + start)


def make_plan(job: Job, entries: Entries, records_per_shard: int | None) -> list[Shard]:
    order = np.arange(len(entries), dtype=np.uint32)
    if job.shuffle:
        # NumPy promises that RandomState's stream never changes; Generator's may.
        np.random.RandomState(job.seed).shuffle(order)
    if not job.split and (job.shards or 1) > len(order):
        raise ConvertError(f"--shards is {job.shards:,}, but there are only {len(order):,} images.")
    shards: list[Shard] = []
    for name, own in _splits(job, entries, order).items():
        if records_per_shard is None:
            count = min(job.shards or 1, len(own))
            starts = (len(own) * number // count for number in range(count))
        else:
            count = -(-len(own) // records_per_shard)
            starts = (records_per_shard * number for number in range(count))
        if len(shards) + count > MAX_SHARDS:
            raise ConvertError(
                f"that would make more than {MAX_SHARDS:,} shards. "
                + ("Raise --shard-size." if records_per_shard else "Lower --shards.")
            )
        sharded = (job.shards or 1) > 1 or records_per_shard is not None
        for number, (start, stop) in enumerate(pairwise([*starts, len(own)])):
            path = _folder(job, name, number if sharded else None)
            shards.append(Shard(len(shards), path, start, entries, own[start:stop], name))
    return shards


def _splits(
    job: Job, entries: Entries, order: NDArray[np.uint32]
) -> dict[str | None, NDArray[np.uint32]]:
    if not job.split:
        return {None: order}
    assigned = split.assign(entries, job.split, job.seed)[order]
    return {name: order[assigned == number] for number, name in enumerate(job.split)}


def _folder(job: Job, split_name: str | None, number: int | None) -> str:
    if job.to == "nntrainer":
        return "."
    own = "" if job.to == "sframe" or number is None else f"shard-{number:05d}"
    return str(PurePosixPath(split_name or "", own))
