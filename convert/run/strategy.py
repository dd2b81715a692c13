"""How a job will run: on which device, in which read order, and with how many workers."""

import math
from pathlib import Path
from typing import NamedTuple

from convert.errors import log
from convert.storage.profile import StorageProfile
from convert.system import resources

_WORKERS_PER_WRITER = 4  # More writers hide the pauses at a checkpoint and at a shard's end.
_MOST_WRITERS = 32
_FILES_PER_WORKER, _FILES_PER_WRITER, _FILES_SPARE = 3, 11, 12


class Strategy(NamedTuple):
    """How a job's images are read, and what decodes them."""

    device: str
    read_order: str
    """list, disk, or archive for one pass through it."""
    profile: StorageProfile
    scratch: Path
    """The folder for this run's buckets."""


def choose_workers(asked: int | None) -> int:
    wanted = asked or resources.usable_cores()
    needed = wanted * _FILES_PER_WORKER + choose_writers(wanted) * _FILES_PER_WRITER + _FILES_SPARE
    spare = resources.spare_files(needed + 4096)
    if spare >= needed:
        return wanted
    workers = max(1, (spare - _FILES_SPARE - 2 * _FILES_PER_WRITER) // (_FILES_PER_WORKER + 2))
    if workers < wanted:
        log.warning(f"the open-file limit (ulimit -n) allows {workers} of {wanted} workers.")
    return min(workers, wanted)


def choose_writers(workers: int | None, shards: int = _MOST_WRITERS) -> int:
    workers = workers or resources.usable_cores()
    wanted = max(2, math.ceil(workers / _WORKERS_PER_WRITER))
    return max(1, min(wanted, workers, shards, _MOST_WRITERS))


def cores_per_task(cores: int, shards_per_node: int) -> int:
    """A task has one writer, so a large node runs several, if there are shards enough."""
    return cores // max(1, min(shards_per_node, cores // _WORKERS_PER_WRITER))
