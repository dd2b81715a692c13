"""A dry run: the real pipeline on a sample for a few seconds, scaled up to the whole job."""

import contextlib
import dataclasses
import logging
import math
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from convert import text
from convert.commands.dry_run_sweep import time_gathering
from convert.errors import UsageError
from convert.formats import stores
from convert.job import Job, report_paths
from convert.output import resume
from convert.plan import make_plan
from convert.report import advice, verdict
from convert.report.result import Forecast
from convert.report.save import is_page, save_report
from convert.run import lanes, machine, space
from convert.run.machine import Task
from convert.run.route import Strategy
from convert.run.sample import Sample, scattered
from convert.run.source import load
from convert.run.strategy import check_libraries, choose_strategy, decide_device
from convert.run.totals import RunTotals
from convert.stats import Metrics
from convert.system import disk
from convert.system.resources import fill_standard_descriptors, usable_cores
from convert.workers.pool import Locate

_WARM_UP, _CONVERT_SECONDS = 0.7, 5
log = logging.getLogger("convert")


class _EnoughError(Exception):
    pass


def forecast(job: Job, price_per_hour: float | None) -> Forecast:
    started = time.monotonic()
    fill_standard_descriptors()
    _check(job, price_per_hour)
    check_libraries(job)
    beside = _nearest_folder(Path(os.path.realpath(job.out)).parent)
    aside = _nearest_folder(Path(job.scratch).absolute()) if job.scratch else beside
    with advice.collected() as warnings, disk.writing(beside):
        entries, root = load(job)
        job = stores.prepare(job, entries)
        root.check(entries)
        advice.before_run(job, entries)
        sample = Sample(job, entries, root)
        # On the job's own disks, since they may be the limit.
        with _temporary(beside) as folder:
            strategy = choose_strategy(sample, decide_device(sample, len(entries)), folder)
            trial = _trial(sample, strategy, folder)
            seconds = time.monotonic() - started
            metrics, locate, file_bytes = Metrics(), None, 0.0
            if strategy.read_order != "list":
                with _temporary(aside) as buckets:
                    locate, file_bytes = time_gathering(sample, buckets, strategy.profile, metrics)
            seconds += metrics.seconds["gather_read"] + metrics.seconds["gather_write"]
            converting, record_bytes = _time_converting(trial, sample, locate, metrics)
        seconds += converting
        output, scratch = round(record_bytes * len(entries)), round(file_bytes * len(entries))
        for name, size, place in (("output", output, beside), ("buckets", scratch, aside)):
            if size > (free := disk.free_bytes(place)):
                log.warning(
                    f"the {name} will not fit: {text.size(size)}, with {text.size(free)} free."
                )
    setting = verdict.Circumstances(
        job, strategy.device, strategy.read_order, strategy.profile, usable_cores()
    )
    figures = verdict.figures(metrics, setting)
    result = Forecast(
        images=len(entries),
        seconds=seconds,
        output_bytes=output,
        scratch_bytes=scratch,
        cost=None if price_per_hour is None else price_per_hour * seconds / 3600,
        device=strategy.device,
        read_order=strategy.read_order,
        bottleneck=figures.get("bottleneck"),
        verdict=figures.get("verdict"),
        warnings=warnings,
    )
    for path in report_paths(job):
        save_report(Path(path), result)
    return result


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


@contextlib.contextmanager
def _temporary(parent: Path) -> Iterator[Path]:
    with disk.writing(parent):
        made = tempfile.TemporaryDirectory(prefix=".convert-dry-run-", dir=parent)
    with made as folder:
        yield Path(folder)


def _check(job: Job, price_per_hour: float | None) -> None:
    if price_per_hour is not None and not 0 <= price_per_hour < math.inf:
        raise UsageError(f"--price-per-hour is {price_per_hour!r}. Give a number, 0 or more.")
    if job.cluster is not None or job.only_shard is not None:
        raise UsageError("a dry run measures one machine. Drop --cluster and --only-shard.")
    if any(map(is_page, report_paths(job))):
        raise UsageError("a dry run has no page to show. Give --report a .json file.")
    resume.check_side_files(job)


def _trial(sample: Sample, strategy: Strategy, folder: Path) -> Task:
    """As many shards as the real run would write at once, cut from all over its plan."""
    job = sample.job
    shards = make_plan(job, sample.entries, space.records_per_shard(sample))
    order = scattered(np.concatenate([shard.order for shard in shards]), 4)
    parts = np.array_split(order, lanes.choose_writers(lanes.choose_workers(job), len(shards)))
    shards = [dataclasses.replace(s, order=part) for s, part in zip(shards, parts, strict=False)]
    lenient = dataclasses.replace(job, on_error="skip", max_skipped=None)
    return Task(lenient, sample.root, strategy, shards, folder / "work")


def _time_converting(
    trial: Task, sample: Sample, locate: Locate | None, metrics: Metrics
) -> tuple[float, float]:
    """The seconds that all images would take, and the disk bytes that each would."""
    totals, started = RunTotals(trial.job, sample.entries.origin), time.monotonic()
    shapes, images = advice.ShapeWatch(trial.job), len(sample.entries)
    marks: list[tuple[float, int, Metrics]] = []

    def tick() -> None:
        stats, measured = totals.snapshot()
        shapes.check(stats.shapes)
        if (done := stats.written + stats.skipped) > (marks[-1][1] if marks else 0):
            marks.append((time.monotonic(), done, measured))
            if marks[-1][0] - marks[0][0] > _WARM_UP + _CONVERT_SECONDS:
                raise _EnoughError

    with contextlib.suppress(_EnoughError):
        machine.convert(trial, trial.shards, totals, tick, locate)
    elapsed, stats = time.monotonic() - started, totals.stats
    done = stats.written + stats.skipped
    end, last, final = marks[-1]
    start, first, before = next(
        (m for m in marks[:-1] if m[0] >= marks[0][0] + _WARM_UP), (started, 0, Metrics())
    )
    metrics.add(final.since(before).scaled(images / (last - first)))
    metrics.counts["writers"] = len(trial.shards)
    seconds = elapsed + (images - done) * (end - start) / (last - first)
    if known := stores.record_size(trial.job):
        return seconds, space.stored(sample, known) * stats.written / done
    return seconds, disk.used_bytes(trial.work) / done
