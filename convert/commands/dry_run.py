"""A dry run: the real pipeline on a sample for a few seconds, scaled up to the whole job."""

import contextlib
import math
import random
import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from convert import text
from convert.entries import random_runs
from convert.errors import UsageError, collected, explained, log
from convert.job import Job, prints_report, report_paths
from convert.metrics import Metrics, Status
from convert.report import verdict
from convert.report.dataset_warnings import ShapeWatch
from convert.report.report_files import is_html, print_report, remove_reports, save_report
from convert.report.result import Forecast
from convert.report.verdict import Load
from convert.run import begin, resume, source, space
from convert.run.buckets import Buckets
from convert.run.imageset import check_machine, open_job
from convert.run.machine import Strategy, Task, convert_shards
from convert.run.pools import choose_workers, choose_writers
from convert.run.sample import InMemory, Sample
from convert.run.totals import RunTotals
from convert.storage.retry import retrying_for
from convert.storage.root import Found
from convert.system import disk, resources
from convert.workers.batch import Locator

_WARM_UP, _CONVERT_SECONDS, _SWEEP_SECONDS = 0.7, 5, 2.5
_PREFIX = ".convert-dry-run-"
_KEPT_BYTES = 192 << 20
_CACHED_SHARE = 0.1  # Of the memory. Linux makes a writer wait for the disk beyond about that.


@explained()
def dry_run(job: Job, *, price_per_hour: float | None = None) -> Forecast:
    """Try `job` on a sample for a few seconds, and predict the whole. Nothing is left behind."""
    started = time.monotonic()
    remove_reports(report_paths(job))
    _check(job, price_per_hour)
    resume.check_side_files(job, out := resume.publisher_for(job), source.inputs(job))
    if job.append:
        raise UsageError("--dry-run predicts a whole conversion. Drop it, or --append.")
    check_machine(job)
    # It works on the job's own disks, since they may be the limit.
    out_disk = disk.nearest_existing(out.folder.parent)
    scratch_disk = disk.nearest_existing(Path(job.scratch).absolute()) if job.scratch else out_disk
    with collected() as warnings, disk.writing(out_disk), retrying_for(job.retry_seconds):
        sample = begin.locate(open_job(job)[0])
        if sample.entries.attached and sample.read_order != "list":
            titles = " and ".join(map(text.show, sample.entries.attached))
            log.warning(f"this source is read in one pass, so the forecast leaves out {titles}.")
            sample = Sample(sample.conversion.without_attached())
        images, predicted, locator, scratch = len(sample.entries), Status(), Locator(), 0
        metrics = predicted.metrics
        with TemporaryDirectory(prefix=_PREFIX, dir=out_disk) as folder:
            strategy = begin.choose_strategy(sample, Path(folder))
            trial, shards = _trial(sample, strategy)
            seconds = time.monotonic() - started
            if strategy.read_order != "list":
                with disk.writing(scratch_disk):
                    locator, scratch = _time_sweep(sample, strategy, scratch_disk, metrics)
            seconds += metrics.seconds.sweep_read + metrics.seconds.sweep_write
            converting, output = _time_converting(trial, sample, locator, predicted)
            on_disk = output
            if bucket := out.bucket:
                writers = len(trial.shards)
                uploading = output / bucket.upload_rate(Path(folder), output // shards, writers)
                converting = _with_uploads(converting, uploading, writers / shards, metrics)
                on_disk = min(output, space.SHARDS_KEPT * writers * output // shards)
        for what, size, place in (
            ("the output needs", on_disk, out_disk),
            ("the buckets need", scratch, scratch_disk),
        ):
            if lack := disk.lack_of_room(place, what, size):
                log.warning(lack)
    figures = verdict.figures(Load(predicted, trial.run_setup))
    result = Forecast(
        images=images,
        seconds=seconds + converting,
        output_bytes=output,
        scratch_bytes=scratch,
        cost=None if price_per_hour is None else price_per_hour * (seconds + converting) / 3600,
        device=strategy.device,
        read_order=strategy.read_order,
        bottleneck=figures.get("bottleneck"),
        verdict=figures.get("verdict"),
        warnings=warnings,
    )
    for path in report_paths(job):
        save_report(Path(path), result)
    if prints_report(job):
        print_report(result)
    return result


def _check(job: Job, price_per_hour: float | None) -> None:
    if price_per_hour is not None and not 0 <= price_per_hour < math.inf:
        raise UsageError(f"--price-per-hour is {price_per_hour!r}. Give a number, 0 or more.")
    if job.cluster is not None or job.only_shard is not None:
        raise UsageError("a dry run measures one machine. Drop --cluster and --only-shard.")
    if any(map(is_html, report_paths(job))):
        raise UsageError("a dry run has no HTML report. Give --report a .json file.")


def _trial(sample: Sample, strategy: Strategy) -> tuple[Task, int]:
    """As many shards as the real run would write at once, cut from all over its plan, and the
    number of shards in that."""
    begin.announce(sample, per_shard := begin.records_per_shard(sample))
    shards, _ = begin.checked_plan(sample, per_shard)
    space.check_file_sizes(sample, shards)
    order = random_runs(np.concatenate([shard.order for shard in shards]), 4)
    workers = choose_workers(sample.settings.runtime.workers)
    parts = np.array_split(order, choose_writers(workers, len(shards)))
    own = [replace(shard, order=part) for shard, part in zip(shards, parts, strict=False)]
    lenient = sample.settings.with_runtime(on_error="skip")
    return Task(lenient, sample.root, strategy, own, strategy.scratch / "work"), len(shards)


def _with_uploads(converting: float, uploading: float, alone: float, predicted: Metrics) -> float:
    """The two go on side by side, but for the share that is done `alone`: the first shards'
    converting, or the last ones' upload. As in a run, the uploads count as the disk's time."""
    total = max(converting, uploading) + alone * min(converting, uploading)
    predicted.seconds.disk = max(predicted.seconds.disk, uploading)
    predicted.seconds.converting += total - converting
    return total


def _time_sweep(
    sample: Sample, strategy: Strategy, parent: Path, predicted: Metrics
) -> tuple[Locator, int]:
    """Put the whole sweep's time in the metrics. Return some of the files, and the size of all."""
    images, own, kept = len(sample.entries), Metrics(), list[bytes]()
    places = random.Random()  # The module's own generator is the caller's.
    size, share = 0, 1.0  # The bytes read so far, and their share of the whole sweep.

    def at_random_places() -> Found:
        nonlocal size, share
        files = sample.root.sweep_sample(sample.entries, sample.settings.runtime.readers, own)
        with contextlib.closing(files):
            for data, share in files:  # noqa: B007
                if (size := size + len(data)) <= _KEPT_BYTES or not kept:
                    kept.append(data)
                yield [places.randrange(images)], data
                if own.seconds.sweep_read + own.seconds.sweep_write > _SWEEP_SECONDS:
                    return

    wanted = np.ones(images, np.bool_)
    with TemporaryDirectory(prefix=_PREFIX, dir=parent) as folder:
        buckets = Buckets(Path(folder), wanted, strategy.profile.file_bytes, "", {})
        with contextlib.closing(buckets):
            deque(buckets.fill(at_random_places(), own, math.inf), maxlen=0)
            own.seconds.sweep_write += own.lap()
        syncing = own.lap()  # Closing waits for the last checkpoint.
    # An archive's first images may be unlike the rest, but its size gives the total.
    files = max(1, own.counts.swept)
    total = size / share if 0.5 < files / share / images < 2 else size / files * images
    reading, writing = own.seconds.sweep_read, own.seconds.sweep_write
    if total > _CACHED_SHARE * resources.usable_memory():
        writing = max(writing, syncing - reading)
    predicted.add(own.scaled(1 / share))
    predicted.counts.bytes_read = round(size / share)
    predicted.seconds.sweep_read += own.seconds.listing
    predicted.seconds.sweep_write = writing * total / max(1, size)
    return InMemory(kept), round(total)


def _time_converting(
    trial: Task, sample: Sample, locator: Locator, predicted: Status
) -> tuple[float, int]:
    """The seconds and the disk bytes that all images would take."""
    totals, started = RunTotals(trial.settings, sample.entries), time.monotonic()
    shapes = ShapeWatch(trial.settings.format.info, trial.settings.schema.policy)
    images = len(sample.entries)
    points: list[tuple[float, int, Metrics]] = []  # The time, the images done, and the metrics.
    with contextlib.closing(convert_shards(trial, trial.shards, totals, locator)) as run:
        for status in run:
            shapes.check(status.stats.shapes)
            if status.stats.done > (points[-1][1] if points else 0):
                points.append((time.monotonic(), status.stats.done, status.metrics))
                if points[-1][0] - points[0][0] > _WARM_UP + _CONVERT_SECONDS:
                    break
    elapsed, stats = time.monotonic() - started, totals.stats
    end, last, final = points[-1]
    start, first, before = next(
        (m for m in points[:-1] if m[0] >= points[0][0] + _WARM_UP), (started, 0, Metrics())
    )
    predicted.metrics.add(final.since(before).scaled(images / (last - first)))
    predicted.workers, predicted.writers = totals.status.workers, totals.status.writers
    # A writer without checkpoints drops what it holds when it is stopped.
    stored = max(disk.used_bytes(trial.work), stats.record_bytes)
    size = sample.bytes_each * stats.written if sample.known_size else stored
    seconds = elapsed + (images - stats.done) * (end - start) / (last - first)
    return seconds, round(size / stats.done * images)
