"""Converting shards on this machine: all of a local run's, or one task's of a cluster."""

import contextlib
import itertools
import logging
import shutil
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.errors import ConvertError, DamageError
from convert.job import Job
from convert.output import attempts, checkpoint, integrity
from convert.plan import Shard
from convert.run import lanes, sweep
from convert.run.buckets import Buckets, ShardBuckets
from convert.run.devices import devices_for
from convert.run.route import Strategy
from convert.run.shard import convert_shard
from convert.run.totals import RunTotals
from convert.stats import Metrics
from convert.storage.archive import Archive
from convert.storage.folder import Folder
from convert.storage.inodes import disk_order
from convert.storage.root import Root
from convert.system import disk
from convert.workers.batch import BucketError
from convert.workers.pool import Locate, Pool

_SCRATCH_DOUBT = 1.3  # The size of a file is known only from a handful.
Tick = Callable[[], None]
log = logging.getLogger("convert")


@dataclass(frozen=True)
class Task:
    """All that a machine needs to convert some shards."""

    job: Job
    root: Root
    strategy: Strategy
    shards: list[Shard]
    work: Path
    remote: bool = False
    run_id: str = ""
    """Tells this job's checkpoints and buckets from those of any other."""

    def home(self, shard: Shard) -> Path:
        return attempts.home(self.work, shard.index)

    def owner(self, shard: Shard) -> str:
        return f"{self.run_id}/{shard.index}"


def restore(task: Task, totals: RunTotals, converts: bool = True) -> list[Shard]:
    """Count the sound work of earlier runs, and return the shards that still need some.

    An unfinished shard is checked only by the machine that `converts` it.
    """
    pending = []
    for shard in task.shards:
        folder = (attempts.fenced if converts else attempts.current)(task.home(shard))
        saved = checkpoint.load(folder)
        try:
            if saved.owner not in (None, task.owner(shard)):
                raise DamageError(f"{text.show(folder)} holds another shard's or run's work.")
            if saved.finished or (converts and (saved.writer or saved.done)):
                integrity.check(task.job, shard, saved, folder, task.work.with_name("out"))
        except DamageError as error:
            log.warning(f"{error} That shard is converted again.")
            integrity.discard(folder)
            saved = checkpoint.Checkpoint()
        totals.restored(shard.index, saved.stats)
        if not saved.finished:
            pending.append(shard)
    return pending


def run_shards(task: Task, pending: list[Shard], totals: RunTotals, tick: Tick) -> None:
    if task.strategy.read_order == "list" or not pending:
        return convert(task, pending, totals, tick, None)
    try:
        _run_through_buckets(task, pending, totals, tick)
    except BucketError as error:
        log.warning(f"{error} The files that are still needed are read again.")
        _run_through_buckets(task, pending, totals, tick)


def _run_through_buckets(task: Task, pending: list[Shard], totals: RunTotals, tick: Tick) -> None:
    starts = itertools.accumulate(map(len, task.shards), initial=0)
    bases = dict(zip((shard.index for shard in task.shards), starts, strict=False))
    writers = lanes.choose_writers(lanes.choose_workers(task.job), len(pending))
    with _gathered(task, bases, totals, tick) as buckets:
        own = ShardBuckets(buckets, bases, writers)
        # A file may have been repaired since. A repaired archive has new buckets anyway.
        reread = buckets.is_resumed and not isinstance(task.root, Archive)
        try:
            convert(task, pending, totals, tick, own.places, own, reread)
        except BucketError:
            buckets.close()
            shutil.rmtree(buckets.folder, ignore_errors=True)
            raise
    shutil.rmtree(buckets.folder, ignore_errors=True)
    totals.in_buckets = 0


def convert(
    task: Task,
    shards: list[Shard],
    totals: RunTotals,
    tick: Tick,
    locate: Locate | None,
    buckets: ShardBuckets | None = None,
    reread: bool = False,
) -> None:
    job = task.job
    devices = devices_for(job, task.strategy.device, workers := lanes.choose_workers(job))
    writers = lanes.choose_writers(workers, len(shards))
    totals.metrics.counts["workers"], totals.metrics.counts["writers"] = len(devices), writers
    with Pool(job, task.root, devices, locate, reread) as pool:

        def work(shard: Shard, stop: threading.Event) -> None:
            with attempts.claimed(task.home(shard), task.remote) as folder:
                convert_shard(job, shard, folder, pool, totals, stop, task.owner(shard), buckets)

        lanes.run_lanes(work, shards, writers, tick)


@contextlib.contextmanager
def _gathered(
    task: Task, bases: dict[int, int], totals: RunTotals, tick: Tick
) -> Iterator[Buckets]:
    job, root, entries = task.job, task.root, task.shards[0].entries
    order = np.concatenate([shard.order for shard in task.shards])
    wanted = np.ones(len(order), np.bool_)
    for index, done in totals.saved.items():
        wanted[bases[index] : bases[index] + done] = False
    folder = task.strategy.scratch / "buckets"
    if task.remote:  # A task that was given up for dead may still be writing to its own.
        folder = _inherited(task.strategy.scratch, task.shards[0].index)
    version = root.version() if isinstance(root, Archive) else ""
    source = f"{task.owner(task.shards[0])} {version}"
    buckets = Buckets(folder, wanted, task.strategy.profile.file_bytes, source)

    def fill(_: object, stop: threading.Event) -> None:
        metrics = Metrics()
        if isinstance(root, Archive):
            found = sweep.from_archive(root, entries, order, wanted, buckets, metrics)
        else:
            assert isinstance(root, Folder)
            places = np.flatnonzero(missing)
            places = places[disk_order(root, entries, order[places], stop.is_set)]
            found = sweep.from_files(job, root, entries, order, places, metrics)
        with contextlib.closing(found):
            sweep.fill(found, buckets, metrics, job.checkpoint_seconds, totals.measured, stop)

    with contextlib.closing(buckets):
        if not buckets.progress.get("complete"):
            missing = wanted & ~buckets.have
            _check_scratch(task, folder, missing)
            totals.measured(Metrics(counts=Counter(to_gather=int(missing.sum()), gathering=1)))
            try:
                lanes.run_lanes(fill, [None], 1, tick)
            finally:
                totals.in_buckets = int(buckets.have.sum())
            totals.measured(Metrics(counts=Counter(gathering=-1)))
        yield buckets


def _inherited(scratch: Path, index: int) -> Path:
    """A folder for this task alone, with what its shard's last task gathered."""
    folder = scratch / f"{index:05d}-{uuid.uuid4().hex}"
    for old in scratch.glob(f"{index:05d}-*"):
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            old.rename(folder)
    return folder


def _check_scratch(task: Task, folder: Path, missing: NDArray[np.bool_]) -> None:
    needed, free = task.strategy.profile.file_bytes * missing.sum(), disk.free_bytes(folder)
    if task.job.check_space and needed > free * _SCRATCH_DOUBT:
        raise ConvertError(
            f"the buckets need about {text.size(needed)}, but {text.show(folder.parents[1])} has "
            f"{text.size(free)} free. Give --scratch a folder with more room."
        )
