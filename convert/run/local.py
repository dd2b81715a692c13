"""Converting shards on this machine: all of a local run's, or one task's of a cluster."""

import contextlib
import itertools
import os
import shutil
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from convert import disk, text
from convert.errors import ConvertError
from convert.job import Job, is_url
from convert.meter import Meter
from convert.plan import Shard
from convert.run import attempts, checkpoint, choose, gather, lanes
from convert.run.batch import Place
from convert.run.buckets import Buckets
from convert.run.pool import Locate, Pool
from convert.run.route import Route
from convert.run.shard import convert_shard
from convert.run.totals import Totals
from convert.sources.archive import Archive
from convert.sources.files import Files
from convert.sources.inodes import disk_order
from convert.sources.root import Root

_SCRATCH_DOUBT = 1.3  # The size of a file is known only from a handful.
Tick = Callable[[], None]


@dataclass(frozen=True)
class Assignment:
    """All that a machine needs to convert some shards."""

    job: Job
    root: Root
    route: Route
    shards: list[Shard]
    work: Path
    remote: bool = False

    def home(self, shard: Shard) -> Path:
        return attempts.home(self.work, shard.index)


def restore(task: Assignment, totals: Totals) -> list[Shard]:
    """Count the work that earlier runs did, and return the shards that still need some."""
    pending = []
    for shard in task.shards:
        state = checkpoint.load(attempts.current(task.home(shard)))
        totals.restored(shard.index, state.tally)
        if not state.finished:
            pending.append(shard)
    return pending


def run_shards(task: Assignment, pending: list[Shard], totals: Totals, tick: Tick) -> None:
    if task.route.read_order == "list" or not pending:
        return convert(task, pending, totals, tick, None)
    lengths = map(len, task.shards)
    bases = dict(
        zip((s.index for s in task.shards), itertools.accumulate(lengths, initial=0), strict=False)
    )
    with _gathered(task, bases, totals, tick) as buckets:
        freed = dict(totals.saved)
        kept = 2 * lanes.choose_writers(lanes.choose_workers(task.job), len(pending)) + 2

        def locate(shard: Shard, start: int, stop: int) -> list[Place]:
            return buckets.places(bases[shard.index] + start, bases[shard.index] + stop, kept)

        def free_and_tick() -> None:
            for index, done in totals.saved.copy().items() - freed.items():
                buckets.free(bases[index] + freed.get(index, 0), bases[index] + done)
                freed[index] = done
            tick()

        convert(task, pending, totals, free_and_tick, locate)
    shutil.rmtree(buckets.folder, ignore_errors=True)
    totals.in_buckets = 0


def convert(
    task: Assignment, shards: list[Shard], totals: Totals, tick: Tick, locate: Locate | None
) -> None:
    job = task.job
    devices = choose.devices_for(job, task.route.device, workers := lanes.choose_workers(job))
    writers = lanes.choose_writers(workers, len(shards))
    totals.measured(Meter(counts=Counter(workers=len(devices), writers=writers)))
    with Pool(job, task.root, devices, locate) as pool:

        def work(shard: Shard, stop: threading.Event) -> None:
            with attempts.claimed(task.home(shard), task.remote) as folder:
                convert_shard(job, shard, folder, pool, totals, stop)

        lanes.run_lanes(work, shards, writers, tick)


@contextlib.contextmanager
def _gathered(
    task: Assignment, bases: dict[int, int], totals: Totals, tick: Tick
) -> Iterator[Buckets]:
    job, root, entries = task.job, task.root, task.shards[0].entries
    order = np.concatenate([shard.order for shard in task.shards])
    wanted = np.ones(len(order), np.bool_)
    for index, done in totals.saved.items():
        wanted[bases[index] : bases[index] + done] = False
    folder = task.route.scratch / "buckets"
    if task.remote:  # A task that was given up for dead may still be writing to its own.
        folder = _inherited(task.route.scratch, task.shards[0].index)
    buckets = Buckets(folder, wanted, task.route.survey.file_bytes, _signature(root))

    def fill(_: object, stop: threading.Event) -> None:
        meter = Meter()
        if isinstance(root, Archive):
            found = gather.from_archive(root, entries, order, wanted, buckets, meter)
        else:
            assert isinstance(root, Files)
            places = np.flatnonzero(missing)
            places = places[disk_order(root, entries, order[places], stop.is_set)]
            found = gather.from_files(job, root, entries, order, places, meter)
        with contextlib.closing(found):
            gather.fill(found, buckets, meter, job.checkpoint_seconds, totals.measured, stop)

    with contextlib.closing(buckets):
        if not buckets.progress.get("complete"):
            missing = wanted & ~buckets.have
            _check_scratch(task, folder, missing)
            totals.measured(Meter(counts=Counter(to_gather=int(missing.sum()), gathering=1)))
            try:
                lanes.run_lanes(fill, [None], 1, tick)
            finally:
                totals.in_buckets = int(buckets.have.sum())
            totals.measured(Meter(counts=Counter(gathering=-1)))
        yield buckets


def _inherited(scratch: Path, index: int) -> Path:
    """A folder for this task alone, with what its shard's last task gathered."""
    folder = scratch / f"{index:05d}-{uuid.uuid4().hex}"
    for old in scratch.glob(f"{index:05d}-*"):
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            old.rename(folder)
    return folder


def _signature(root: Root) -> str:
    """Buckets from an archive that has since been replaced, perhaps to repair it, are no use."""
    if not isinstance(root, Archive):
        return "files"
    with root.open() as file:
        return f"{file.size} {0 if is_url(root.location) else os.stat(root.location).st_mtime_ns}"


def _check_scratch(task: Assignment, folder: Path, missing: NDArray[np.bool_]) -> None:
    needed, free = task.route.survey.file_bytes * missing.sum(), disk.free_bytes(folder)
    if task.job.check_space and needed > free * _SCRATCH_DOUBT:
        raise ConvertError(
            f"the buckets need about {text.size(needed)}, but {text.show(folder.parents[1])} has "
            f"{text.size(free)} free. Give --scratch a folder with more room."
        )
