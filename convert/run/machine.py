"""Converting shards on this machine: all of a local run's, or one task's of a cluster.

The functions that take long are generators. The work goes on in threads, while the calling thread
gets the status five times a second, so an interrupt lands there and never inside a write. Close
the generator to stop the work at a checkpoint.
"""

import contextlib
import itertools
import shutil
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import NamedTuple

import numpy as np

from convert import text
from convert.errors import ConvertError, DamageError, log
from convert.metrics import Metrics, Seconds, Status
from convert.output import attempts, checkpoint
from convert.output.bucket import Bucket
from convert.output.checkpoint import Checkpoint
from convert.output.layout import DRAFT
from convert.output.shard import ShardWriter, check_shard
from convert.plan import Shard
from convert.report.verdict import RunSetup
from convert.run.buckets import Buckets
from convert.run.hashing import hash_held_out
from convert.run.pools import choose_writers, open_pool
from convert.run.resolve import Conversion, Settings
from convert.run.totals import RunTotals, SkipRule, stats_of
from convert.settings import Runtime
from convert.stats import RecordStats
from convert.storage.profile import StorageProfile
from convert.storage.root import Root, Sweep
from convert.system import disk
from convert.system.threads import Executor
from convert.workers import held_out
from convert.workers.batch import BucketError, Locator
from convert.workers.pool import Pool

_SCRATCH_DOUBT = 1.3  # The size of a file is known only from a handful.
_TICK = 0.2


class Strategy(NamedTuple):
    """How a job's images are read, and what decodes them."""

    device: str
    read_order: str
    """list, disk, or archive for one pass through it."""
    profile: StorageProfile
    scratch: Path
    """The folder for this run's buckets."""


@dataclass(frozen=True)
class Task:
    """All that a machine needs to convert some shards."""

    settings: Settings
    root: Root
    strategy: Strategy
    shards: list[Shard]
    work: Path
    remote: bool = False
    """Whether it runs where the lock on OUT does not reach."""
    run_id: str = ""
    """Tells this job's checkpoints and buckets from those of any other."""
    bucket: Bucket | None = None
    """Where each shard goes as soon as it is finished, if OUT is in object storage."""
    skip_rule: SkipRule | None = None
    """The whole job's, even where the task has only one of its shards."""
    hashes: Path | None = None
    """Where those of the held-out files are kept, if their copies are to be dropped."""

    @property
    def runtime(self) -> Runtime:
        return self.settings.runtime

    @property
    def conversion(self) -> Conversion:
        return Conversion(self.settings, self.shards[0].entries, self.root)

    @property
    def run_setup(self) -> RunSetup:
        info, policy = self.settings.format.info, self.settings.schema.policy
        device, read_order, profile, _ = self.strategy
        return RunSetup(self.runtime, info, policy, device, read_order, profile)

    def home(self, shard: Shard) -> Path:
        return self.work / f"{shard.index:05d}"

    def saved(self, shard: Shard) -> RecordStats:
        """What the shard's last checkpoint covers."""
        return checkpoint.load(attempts.current(self.home(shard))).stats

    def discard(self, shard: Shard) -> None:
        checkpoint.discard(attempts.fenced(self.home(shard)))

    def owner(self, shard: Shard) -> str:
        return f"{self.run_id}/{shard.index}"

    def check(self, shard: Shard, saved: Checkpoint, folder: Path) -> None:
        if saved.owner != self.owner(shard):
            raise DamageError(f"{text.show(folder)} holds another shard's or run's work.")
        check_shard(self.settings.format, shard, saved, folder, self.work.with_name(DRAFT))

    def hand_over(self, shard: Shard) -> None:
        """Upload the shard, if it is finished and there is a bucket."""
        folder = attempts.current(self.home(shard))
        if self.bucket and (saved := checkpoint.load(folder)).finished:
            with disk.writing(folder):
                self.bucket.upload(self.settings.format, shard, saved, folder)


def restore(task: Task, totals: RunTotals, converts: bool = True) -> list[Shard]:
    """Count the sound work of earlier runs, and return the shards that still need some.

    An unfinished shard is checked only by the machine that `converts` it.
    """
    pending = []
    for shard in task.shards:
        folder = (attempts.fenced if converts else attempts.current)(task.home(shard))
        saved = checkpoint.load(folder)
        try:
            if saved.finished or (converts and (saved.writer or saved.stats.done)):
                task.check(shard, saved, folder)
        except DamageError as error:
            log.warning(f"{error} That shard is converted again.")
            checkpoint.discard(folder)
            saved = Checkpoint()
        task.hand_over(shard)
        totals.admit(saved.stats, [])
        totals.saved[shard.index] = saved.stats.done
        pending += [] if saved.finished else [shard]
    return pending


def run_shards(task: Task, pending: list[Shard], totals: RunTotals) -> Generator[Status]:
    if not pending:
        yield totals.snapshot()
        return
    if task.strategy.read_order == "list":
        yield from convert_shards(task, pending, totals, Locator())
        return
    try:
        yield from _through_buckets(task, pending, totals)
    except BucketError as error:
        log.warning(f"{error} The files that are still needed are read again.")
        yield from _through_buckets(task, pending, totals)


def convert_shards(
    task: Task, shards: list[Shard], totals: RunTotals, locator: Locator
) -> Generator[Status]:
    """Each writer is a thread that takes one shard after another. All share the workers."""
    with open_pool(
        task.conversion, task.strategy.device, locator, len(shards), task.hashes
    ) as pool:
        totals.status.workers, totals.status.writers = pool.workers, pool.writers
        stop, clocks = Event(), _read_clocks()
        work = partial(_write_shards, task, iter(shards), pool, totals, stop)
        with contextlib.closing(_in_threads(work, pool.writers, stop)) as ticks:
            for _ in ticks:
                earlier, clocks = clocks, _read_clocks()
                totals.measured(clocks.since(earlier))
                yield totals.snapshot()


def _read_clocks() -> Metrics:
    """Those of the whole process, which all its writers share."""
    return Metrics(
        Seconds(converting=time.monotonic(), disk=disk.busy.read(), main_cpu=time.process_time())
    )


def _write_shards(
    task: Task, shards: Iterator[Shard], pool: Pool, totals: RunTotals, stop: Event
) -> None:
    """One shard is uploaded while the next converts, so a writer has at most two on the disk."""
    upload: Future[None] | None = None
    with Executor(1) as uploader:
        for shard in itertools.takewhile(lambda _: not stop.is_set(), shards):
            _write_shard(task, shard, pool, totals, stop)
            if upload:
                upload.result()
            if task.bucket and not stop.is_set():
                upload = uploader.submit(task.hand_over, shard)
        if upload:
            upload.result()


def _write_shard(task: Task, shard: Shard, pool: Pool, totals: RunTotals, stop: Event) -> None:
    with attempts.claimed(task.home(shard), task.remote) as folder, disk.writing(folder):
        saved = replace(checkpoint.load(folder), owner=task.owner(shard))
        if not saved.finished:
            writer = ShardWriter(task.settings.format, task.settings.schema, shard, folder, saved)
            with contextlib.closing(writer):
                _append_batches(task, shard, writer, pool, totals, stop)


def _append_batches(
    task: Task, shard: Shard, writer: ShardWriter, pool: Pool, totals: RunTotals, stop: Event
) -> None:
    """Until the shard ends or `stop` is set. It leaves a checkpoint."""
    interval = task.runtime.checkpoint_seconds
    due, ended = time.monotonic() + interval, False
    with contextlib.closing(pool.stream(shard, writer.saved, writer.offset)) as batches:
        while not (ended or stop.is_set()):
            metrics = Metrics()
            try:
                if batch := next(batches, None):
                    if failure := batch.outcome.failure:
                        raise ConvertError(failure)
                    totals.admit(stats := stats_of(batch, shard), batch.skips)
            except ConvertError:
                writer.save()  # The store is sound. After a failed write it is not, and is left.
                raise
            metrics.seconds.write_wait += metrics.lap()
            if batch:
                writer.append(
                    batch.rows,
                    batch.values,
                    batch.packed,
                    batch.skips,
                    batch.drops,
                    batch.outcome.hashes,
                    stats,
                )
                metrics.add(batch.outcome.metrics)
                metrics.counts.images, metrics.counts.bytes_written = stats.done, stats.record_bytes
            if ended := writer.stats.done == len(shard):
                writer.finish()
            elif time.monotonic() >= due or pool.locator.would_free(shard, writer.stats.done):
                writer.save()
                due = time.monotonic() + interval
            if writer.saved != totals.saved.get(shard.index):
                totals.saved[shard.index] = writer.saved
                pool.locator.free(shard, writer.saved)
            metrics.seconds.write += metrics.lap()
            totals.measured(metrics)
        writer.save()


def _in_threads(work: Callable[[], None], threads: int, stop: Event) -> Generator[None]:
    """Yields at every tick, and at the end. After an interrupt or one thread's failure, the
    others are told to stop, and waited for."""
    with Executor(threads) as executor:
        try:
            running = {executor.submit(work) for _ in range(threads)}
            while running:
                ended, running = wait(running, _TICK, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                yield
        finally:
            stop.set()


def _through_buckets(task: Task, pending: list[Shard], totals: RunTotals) -> Generator[Status]:
    """Two phases: sweep the root into buckets, then convert from those."""
    order = np.concatenate([shard.order for shard in task.shards])
    wanted, starts, start = np.ones(len(order), np.bool_), {}, 0
    for shard in task.shards:
        wanted[start : start + totals.saved[shard.index]] = False
        starts[shard.index], start = start, start + len(shard)
    folder, file_bytes = _bucket_folder(task), task.strategy.profile.file_bytes
    source = f"{task.owner(task.shards[0])} {task.root.version()}"
    writers = choose_writers(task.runtime.workers, len(pending))
    wanted = wanted.repeat(per_row := 1 + len(task.root.parts))
    buckets = Buckets(folder, wanted, file_bytes, source, starts, writers, per_row)
    try:
        with contextlib.closing(buckets):
            # A repaired archive has another version, and so new buckets.
            buckets.may_be_stale = bool(buckets.have.any()) and task.strategy.read_order == "disk"
            if not buckets.progress.get("complete"):
                totals.status.to_sweep = missing = int((wanted & ~buckets.have).sum())
                size = file_bytes * missing / per_row
                lack = disk.lack_of_room(
                    folder.parents[1], "the buckets need", size, 0, _SCRATCH_DOUBT
                )
                if lack and task.runtime.check_space:
                    raise ConvertError(f"{lack} Give --scratch a folder with more room.")
                entries, readers, stop = task.shards[0].entries, task.runtime.readers, Event()
                sweep = Sweep(entries, order, wanted, buckets.have, buckets.progress, readers, stop)
                work = partial(_sweep, task, sweep, buckets, totals)
                with contextlib.closing(_in_threads(work, 1, stop)) as ticks:
                    yield from (totals.snapshot() for _ in ticks)
                totals.status.to_sweep = 0
            if task.hashes and not task.hashes.exists():
                table = hash_held_out(task.conversion, task.shards, buckets)
                held_out.save(task.hashes, task.run_id, table)
            yield from convert_shards(task, pending, totals, buckets)
    except BucketError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)
    totals.in_buckets = 0


def _sweep(task: Task, sweep: Sweep, buckets: Buckets, totals: RunTotals) -> None:
    metrics, due, interval = Metrics(), 0.0, task.runtime.checkpoint_seconds
    try:
        found = task.root.sweep_all(sweep, metrics)
        with contextlib.closing(buckets.fill(found, metrics, interval)) as filling:
            for _ in itertools.takewhile(lambda _: not sweep.stop.is_set(), filling):
                if time.monotonic() >= due:
                    totals.measured(metrics.take())
                    due = time.monotonic() + _TICK / 2
    finally:
        totals.measured(metrics)
        totals.in_buckets = int(buckets.have.sum())


def _bucket_folder(task: Task) -> Path:
    """A remote task moves what its shard's last task swept, as that one may still write."""
    scratch, prefix = task.strategy.scratch, f"{task.shards[0].index:05d}-"
    if not task.remote:
        return scratch / "buckets"
    folder = scratch / (prefix + uuid.uuid4().hex)
    for old in scratch.glob(prefix + "*"):
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            old.rename(folder)
    return folder
