"""How large the output will be: from the settings where they tell, or else from a sample."""

import math
import statistics
from pathlib import Path

from convert import disk, text
from convert.errors import ConvertError
from convert.formats import stores
from convert.job import fixed_shape
from convert.run.sample import Sample

DOUBT = 1.1  # A sample may be this far off, so refuse only past it.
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


def check_space(sample: Sample, images: int, folder: Path, reusable: int) -> None:
    free, shape = disk.free_bytes(folder) + reusable, fixed_shape(sample.job)
    at_most = stores.record_size(sample.job) or (2 * math.prod(shape) + 1024 if shape else _AMPLE)
    if stored(sample, at_most) * images <= free:
        return
    if (needed := sampled(sample) * images) > free * DOUBT:
        raise ConvertError(
            f"the output needs about {text.size(needed)}, but {text.show(folder.parent)} has "
            f"{text.size(free)} free. Make room, or store less with --resize or --encoded. "
            "On a file system that compresses, add --nocheck-space."
        )
