"""How large the output will be: from the settings where they tell, or else from a sample."""

import math
import resource
import statistics
import sys

from convert import text
from convert.errors import ConvertError
from convert.formats import stores
from convert.job import fixed_shape
from convert.plan import Shard
from convert.run import lanes
from convert.run.buckets import bucket_bytes
from convert.run.machine import Task
from convert.run.sample import Sample
from convert.run.tally import sums_type
from convert.system import disk
from convert.system.resources import soft_limit, usable_cores

DOUBT = 1.1  # A sample may be this far off, so refuse only past it.
_SHARD_BYTES = 32 << 10  # A store's first pages and its lock, a checkpoint, and their folders.
_AMPLE = 200 << 20  # With this much room for each image, a sample is not worth its time.


def _name_bytes(sample: Sample) -> float:
    return len(sample.entries.names) / len(sample.entries) - 1


def stored(sample: Sample, record: int) -> float:
    job = sample.job
    return record and stores.stored_size(job, record, _name_bytes(sample)) + sample.label_bytes


def sampled(sample: Sample) -> float:
    """Disk bytes for each line of the list."""
    return statistics.fmean(stored(sample, size) for size in sample.record_sizes)


def records_per_shard(sample: Sample) -> int | None:
    wanted = sample.job.shard_size
    if not isinstance(wanted, str):
        return wanted
    each = stored(sample, stores.record_size(sample.job) or 0) or sampled(sample) or 1
    return max(1, int((text.parse_size(wanted) or 0) / each))


def check_space(
    sample: Sample,
    task: Task,
    shards: list[Shard],
    images: int,
    reusable: int,
    on_cluster: bool,
) -> None:
    """For these shards' remaining images, with all else that the run keeps on OUT's disk."""
    job, folder = sample.job, task.work.parent
    free, shape = disk.free_bytes(folder) + reusable, fixed_shape(job)
    known = stores.record_size(job)
    besides = len(shards) * _SHARD_BYTES
    if job.mean is not None:
        pixels = math.prod(shape) if shape else sample.pixels
        sums = [sums_type(len(shard)).itemsize for shard in shards]
        besides += pixels * (sum(sums) + max(sums, default=0) + 2 * 4)  # The mean stands twice.
    buckets = 0.0
    scratch = disk.nearest_existing(task.strategy.scratch)
    if (
        task.strategy.read_order != "list"
        and not on_cluster
        and scratch.stat().st_dev == folder.stat().st_dev
    ):
        buckets = task.strategy.profile.file_bytes * images
    # Each writer frees a bucket only once it is past it.
    writers = lanes.choose_writers(job.workers or usable_cores(), len(shards))
    lag = min(buckets, writers * bucket_bytes(buckets))

    def peak(output: float) -> float:
        return besides + (
            max(output + lag, buckets + output * lag / buckets) if buckets else output
        )

    if (
        peak(stored(sample, known or (2 * math.prod(shape) + 1024 if shape else _AMPLE)) * images)
        <= free
    ):
        return
    if (needed := peak(sampled(sample) * images)) > free * (1 if known and not buckets else DOUBT):
        what, advice = "the output needs", "store less with --resize or --encoded"
        if buckets:
            what, advice = "the output and its scratch files need", "give --scratch another disk"
        raise ConvertError(
            f"{what} about {text.size(needed)}, but {text.show(folder.parent)} has "
            f"{text.size(free)} free. Make room, or {advice}. "
            "On a file system that compresses, add --nocheck-space."
        )


def check_address_space(sample: Sample, shards: list[Shard]) -> None:
    """LMDB maps each store that it is writing, whole."""
    job, limit = sample.job, soft_limit(resource.RLIMIT_AS)
    if job.to != "lmdb" or limit == sys.maxsize or not shards:
        return
    writers = lanes.choose_writers(job.workers or usable_cores(), len(shards))
    each = stored(sample, stores.record_size(job) or 0) or sampled(sample)
    if (needed := writers * each * max(map(len, shards))) > limit:
        raise ConvertError(
            f"writing these LMDBs maps {text.size(needed)}, past the limit of {text.size(limit)} "
            f"(ulimit -v). Raise it, or add --shard-size {max(1, limit // writers // 4 >> 20)}MB."
        )
