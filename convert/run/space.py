"""The checks, before the work starts, that it will fit on the disks and in the address space."""

import math
import resource
import sys

from convert import text
from convert.errors import ConvertError
from convert.fields import Pair
from convert.plan import Shard
from convert.run.buckets import bucket_bytes
from convert.run.machine import Task
from convert.run.pools import choose_writers
from convert.run.sample import Sample
from convert.stats import RecordStats, sums_type
from convert.system import disk, resources

SHARDS_KEPT = 2
"""Of output to a bucket, a writer has one shard on the disk that it uploads, and the next."""
_MARGIN = 1.1  # A sample may be this far off, so refuse only past it.
_SHARD_BYTES = 32 << 10  # A store's first pages and its lock, a checkpoint, and their folders.
_FLOAT_BYTES = 4
_AMPLE = 200 << 20  # With this much room for each image, a sample is not worth its time.


def check_disk(sample: Sample, task: Task, shards: list[Shard], done: RecordStats) -> None:
    """For what is left of these shards, with all else that the run keeps on OUT's disk."""
    check_file_sizes(sample, shards)
    folder, values = task.work.parent, sample.settings.schema.policy.usual_values
    if not (task.runtime.check_space and (images := sum(map(len, task.shards)) - done.done)):
        return
    if task.bucket and task.runtime.cluster is not None and not task.remote:
        return  # Each node checks its own disk.
    # Buckets are freed as the output grows, and so is what followed the last checkpoint.
    held = disk.used_bytes(task.home(task.shards[0]) if task.remote else folder)
    reusable = max(0, held - done.record_bytes)
    overhead = len(shards) * _SHARD_BYTES + _mean_bytes(sample, shards)
    buckets = _scratch_bytes(task, images)
    writers = choose_writers(task.runtime.workers, len(shards))
    # Each writer frees a bucket once it has saved its records, which may take the whole shard.
    lengths, info = sorted(map(len, shards)), sample.settings.format.info
    unsaved = 0 if info.checkpoints else sum(lengths[-writers:])
    lag = min(buckets, writers * bucket_bytes(buckets) + buckets * unsaved / images)
    on_disk = min(images, sum(lengths[-SHARDS_KEPT * writers :])) if task.bucket else images
    what, advice = "the output needs", "store less with --resize or --encoded"
    if buckets or task.bucket:
        what, advice = "the output and its scratch files need", "give --scratch another disk"
    if info.has_shards and (task.bucket or (buckets and not info.checkpoints)):
        advice += ", or make smaller shards with --shard-size"

    def lack(each: float, margin: float) -> str:
        output = each * on_disk
        if buckets and not task.bucket:
            peak = max(output + lag, buckets + output * lag / buckets)
        else:
            peak = output + buckets
        return disk.lack_of_room(folder.parent, what, overhead + peak, reusable, margin)

    at_most = sample.known_size or (2 * values + 1024 if values else _AMPLE)
    margin = 1 if sample.known_size and not buckets else _MARGIN
    if not lack(sample.stored(at_most), 1):
        return  # It fits at worst, so no sample is converted.
    if cause := lack(sample.converted.bytes_each, margin):
        raise ConvertError(
            f"{cause} Make room, or {advice}. "
            "On a file system that compresses, add --nocheck-space."
        )


def check_file_sizes(sample: Sample, shards: list[Shard]) -> None:
    """For a consumer that misreads a large file. Its samples are floats, and all of one shape."""
    kind, schema = sample.settings.format, sample.settings.schema
    if not ((info := kind.info).largest_file and shards):
        return
    shard, shape = max(shards, key=len), schema.policy.shape or (sample.converted.most_values, 1, 1)
    if (size := kind.raw_size(schema, shape) * len(shard)) <= info.largest_file:
        return
    limit = info.largest_file * len(sample.entries) // size
    if len(shard) < len(sample.entries):  # A subset's splits have only about their shares.
        limit = limit * 9 // 10
    raise ConvertError(
        f"{shard.split or 'train'}{info.suffix} would take {text.size(size)}, and {info.title} "
        f"loses samples of a file of 4 GiB or more. Give a smaller --resize, or --limit {limit}."
    )


def _mean_bytes(sample: Sample, shards: list[Shard]) -> int:
    """The sums in each shard's checkpoint, and in one being replaced, and the mean's two copies."""
    if not (policy := sample.settings.schema.policy).for_mean:
        return 0
    values = math.prod(policy.shape) if policy.shape else sample.converted.most_values
    sums = [sums_type(len(shard)).itemsize for shard in shards]
    return values * (sum(sums) + max(sums, default=0) + 2 * _FLOAT_BYTES)


def _scratch_bytes(task: Task, images: int) -> float:
    """Of the buckets, if there are any and they lie on OUT's disk."""
    if task.strategy.read_order == "list" or task.runtime.cluster is not None:
        return 0
    scratch = disk.nearest_existing(task.strategy.scratch)
    same_disk = scratch.stat().st_dev == task.work.parent.stat().st_dev
    files = images * (1 + sum(isinstance(own, Pair) for own in task.settings.schema.values()))
    return task.strategy.profile.file_bytes * files if same_disk else 0


def check_address_space(sample: Sample, shards: list[Shard]) -> None:
    runtime = sample.settings.runtime
    info, limit = sample.settings.format.info, resources.soft_limit(resource.RLIMIT_AS)
    if not (info.mapped and limit < sys.maxsize and shards) or runtime.cluster is not None:
        return
    writers = choose_writers(runtime.workers, len(shards))
    if (needed := writers * sample.bytes_each * max(map(len, shards))) > limit:
        raise ConvertError(
            f"checking these {info.title}s maps {text.size(needed)}, past the limit of "
            f"{text.size(limit)} (ulimit -v). Raise it, or add "
            f"--shard-size {max(1, limit // writers // 4 >> 20)}MB."
        )
