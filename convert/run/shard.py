"""Converting one shard, from its last checkpoint to its end."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import xxhash

from convert.errors import ConvertError
from convert.formats import manifest, stores
from convert.job import Job
from convert.labels.skipped import format_rows
from convert.output import checkpoint, integrity
from convert.output.integrity import STORE
from convert.plan import Shard
from convert.run.buckets import ShardBuckets
from convert.run.tally import RecordStats
from convert.run.totals import RunTotals
from convert.stats import Metrics
from convert.system import disk
from convert.workers.pool import Converter, RecordBatch


def convert_shard(
    job: Job,
    shard: Shard,
    folder: Path,
    converter: Converter,
    totals: RunTotals,
    stop: threading.Event,
    owner: str = "",
    buckets: ShardBuckets | None = None,
) -> None:
    """Work in `folder` until the shard is finished or `stop` is set, and leave a checkpoint."""
    state = checkpoint.load(folder)
    if state.finished:
        return
    state.owner = owner
    with disk.writing(folder), contextlib.ExitStack() as stack:
        if not state.writer:
            integrity.discard(folder)
        (folder / STORE).mkdir(exist_ok=True)
        skipped = stack.enter_context(open(folder / manifest.SKIPPED, "a+b"))
        skipped.truncate(state.skipped_bytes)
        skipped.seek(0)
        listed = xxhash.xxh3_64(skipped.read())
        state.skipped_checksum = listed.hexdigest()
        writer = stores.open_writer(job, shard, folder / STORE, state.writer)
        stack.callback(writer.close)
        stream = stack.enter_context(contextlib.closing(converter.stream(shard, state.done)))

        def saved(done: int) -> None:
            totals.saved[shard.index] = done
            if buckets:
                buckets.free(shard, done)

        saver = _Saver(folder, state, writer, skipped, job.checkpoint_seconds, saved)
        while not stop.is_set():
            metrics = Metrics()
            try:
                batch = next(stream)
                stats = batch and _tally(batch, totals)
                if batch and stats:
                    totals.admit(stats, batch.skips)
            except StopIteration:
                saver.finish()
                metrics.lap("write")
                return totals.measured(metrics)
            except ConvertError:
                saver.save()  # The store is sound. After a failed write it is not, and is left.
                raise
            metrics.lap("write_wait")
            computing = time.thread_time()
            if batch and stats:
                if not writer.has_room(batch.values):
                    saver.save(always=True)
                writer.append(batch.rows, batch.values)
                if batch.skips:
                    listed.update(rows := format_rows(batch.skips, shard.entries.labelled))
                    state.skipped_bytes += skipped.write(rows)
                    state.skipped_checksum = listed.hexdigest()
                state.stats.add(stats)
                metrics.add(batch.metrics)
            if buckets and buckets.would_free(shard, state.done):
                saver.save()
            saver.save_if_due()
            metrics.seconds["write_cpu"] = time.thread_time() - computing
            metrics.lap("write")
            totals.measured(metrics)
        saver.save()


def _tally(batch: RecordBatch, totals: RunTotals) -> RecordStats:
    shapes = batch.shapes
    return RecordStats(
        written=len(batch.rows),
        record_bytes=sum(map(len, batch.values)),
        skipped_labels=Counter(row.label for row, _ in batch.skips),
        shapes={s: totals.where(batch.rows[shapes.index(s)]) for s in dict.fromkeys(shapes)},
        sums=batch.sums,
        squares=batch.squares,
        counts=Counter({k: n for k, n in batch.metrics.counts.items() if k.startswith("boxes_")}),
    )


class _Saver:
    def __init__(
        self,
        folder: Path,
        state: checkpoint.Checkpoint,
        writer: stores.Writer,
        skipped: BinaryIO,
        interval: float,
        announce: Callable[[int], None],
    ) -> None:
        self._folder, self._state, self._writer = folder, state, writer
        self._skipped, self._interval, self._announce = skipped, interval, announce
        self._saved, self._due = state.done, time.monotonic() + interval

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save(self, always: bool = False) -> None:
        if always or self._state.done > self._saved:
            self._state.writer = self._writer.checkpoint()
            self._record()

    def finish(self) -> None:
        self._state.writer, self._state.finished = None, self._writer.finish()
        self._writer.close()
        store = self._folder / STORE
        self._state.files = integrity.stamps(store, integrity.own_files(store, self._state))
        self._record()

    def _record(self) -> None:
        self._skipped.flush()
        os.fsync(self._skipped.fileno())
        for folder in (self._folder / STORE, self._folder):
            disk.sync(folder)
        checkpoint.save(self._folder, self._state)
        self._announce(self._state.done)
        self._saved, self._due = self._state.done, time.monotonic() + self._interval
