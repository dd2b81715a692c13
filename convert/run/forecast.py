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
from numpy.typing import NDArray

from convert import disk, text
from convert.errors import UsageError
from convert.formats import stores
from convert.job import Job, report_paths
from convert.machine import usable_cores
from convert.meter import Meter
from convert.plan import make_plan
from convert.report import advice, verdict
from convert.report.result import Forecast
from convert.report.save import is_page, save_report
from convert.run import decide, estimate, gather, lanes, local, resume
from convert.run.local import Assignment
from convert.run.pool import Locate
from convert.run.route import Route
from convert.run.sample import Sample, cycled, images_in
from convert.run.totals import Totals
from convert.sources import members
from convert.sources.archive import Archive
from convert.sources.files import Files
from convert.sources.inodes import disk_order
from convert.sources.load import load

_READ_SECONDS, _WARM_UP, _CONVERT_SECONDS = 2.5, 0.7, 5
_MOST_ROWS, _KEPT_BYTES = 200_000, 192 << 20
log = logging.getLogger("convert")


class _EnoughError(Exception):
    pass


def forecast(job: Job, price_per_hour: float | None) -> Forecast:
    started = time.monotonic()
    _check(job, price_per_hour)
    decide.check_libraries(job)
    out = Path(os.path.realpath(job.out))
    beside = next(folder for folder in out.parents if folder.is_dir())
    with advice.collected() as warnings, disk.writing(beside):
        entries, root = load(job)
        job = stores.prepare(job, entries)
        root.check(entries)
        advice.before_run(job, entries)
        sample = Sample(job, entries, root)
        # On the output's own disk, since that may be the limit.
        with tempfile.TemporaryDirectory(prefix=".convert-dry-run-", dir=beside) as folder:
            route = decide.route(sample, decide.device(sample, len(entries)), Path(folder))
            trial = _trial(sample, route, Path(folder))
            seconds = time.monotonic() - started
            meter, locate, file_bytes = Meter(), None, 0.0
            if route.read_order != "list":
                locate, file_bytes = _time_gathering(sample, meter)
            seconds += meter.seconds["gather_read"]
            converting, record_bytes = _time_converting(trial, sample, locate, meter)
        seconds += converting
        output, scratch = round(record_bytes * len(entries)), round(file_bytes * len(entries))
        for name, size, place in (("output", output, beside), ("buckets", scratch, job.scratch)):
            if size > (free := disk.free_bytes(Path(place or beside).absolute())):
                log.warning(
                    f"the {name} will not fit: {text.size(size)}, with {text.size(free)} free."
                )
    setting = verdict.Setting(job, route.device, route.read_order, route.survey, usable_cores())
    figures = verdict.figures(meter, setting)
    result = Forecast(
        images=len(entries),
        seconds=seconds,
        output_bytes=output,
        scratch_bytes=scratch,
        cost=None if price_per_hour is None else price_per_hour * seconds / 3600,
        device=route.device,
        read_order=route.read_order,
        bottleneck=figures.get("bottleneck"),
        verdict=figures.get("verdict"),
        warnings=warnings,
    )
    for path in report_paths(job):
        save_report(Path(path), result)
    return result


def _check(job: Job, price_per_hour: float | None) -> None:
    if price_per_hour is not None and not 0 <= price_per_hour < math.inf:
        raise UsageError(f"--price-per-hour is {price_per_hour!r}. Give a number, 0 or more.")
    if job.cluster is not None or job.only_shard is not None:
        raise UsageError("a dry run measures one machine. Drop --cluster and --only-shard.")
    if any(map(is_page, report_paths(job))):
        raise UsageError("a dry run has no page to show. Give --report a .json file.")
    resume.check_side_files(job)


def _trial(sample: Sample, route: Route, folder: Path) -> Assignment:
    """As many shards as the real run would write at once, cut from all over its plan."""
    job = sample.job
    shards = make_plan(job, sample.entries, estimate.records_per_shard(sample))
    order = _scattered(np.concatenate([shard.order for shard in shards]), 4)[:_MOST_ROWS]
    parts = np.array_split(order, lanes.choose_writers(lanes.choose_workers(job), len(shards)))
    shards = [dataclasses.replace(s, order=part) for s, part in zip(shards, parts, strict=False)]
    lenient = dataclasses.replace(job, on_error="skip", max_skipped=None)
    return Assignment(lenient, sample.root, route, shards, folder / "work")


def _scattered(order: NDArray[np.uint32], run: int) -> NDArray[np.uint32]:
    """Runs of neighbours in a random order, so that any start of it is a fair sample."""
    starts = np.random.default_rng().permutation(np.arange(0, len(order), run))[:_MOST_ROWS]
    places = (starts[: _MOST_ROWS // run + 1, None] + np.arange(run)).ravel()
    scattered: NDArray[np.uint32] = order[places[places < len(order)]]
    return scattered


def _time_gathering(sample: Sample, meter: Meter) -> tuple[Locate, float]:
    """Put the whole pass's time in the meter. Return some of the files, and their mean size."""
    root, entries = sample.root, sample.entries
    if isinstance(root, Archive):
        with root.open() as file:
            kept, sizes, seconds = _read_a_while(images_in(root, members.walk(file)))
            meter.seconds["gather_read"] = seconds * file.size / max(1, file.position)
            # The first images may be unlike the rest, but the archive's size says what all weigh.
            unpacked = sum(sizes) * file.size / max(1, file.position)
            share = len(sizes) * file.size / max(1, file.position) / len(entries)
        meter.counts["bytes_read"] = file.size
        whole = 0.5 < share < 2
        return cycled(kept), unpacked / len(entries) if whole else sum(sizes) / max(1, len(sizes))
    assert isinstance(root, Files)
    everything, own = np.arange(len(entries), dtype=np.uint32), Meter()
    order = _scattered(everything[disk_order(root, entries, everything)], 128)
    own.lap("gather_read")
    found = gather.from_files(sample.job, root, entries, order, np.arange(len(order)), own)
    with contextlib.closing(found):
        kept, sizes, seconds = _read_a_while(d if isinstance(d, bytes) else b"" for _, d in found)
    scale = len(entries) / len(sizes)
    _add_scaled(meter, own, scale)
    meter.seconds["gather_read"] = own.seconds["gather_read"] + seconds * scale
    return cycled(kept), sum(sizes) / len(sizes)


def _read_a_while(files: Iterator[bytes]) -> tuple[list[bytes], list[int], float]:
    started, kept, sizes, total = time.monotonic(), list[bytes](), [], 0
    for data in files:
        sizes.append(len(data))
        if (total := total + len(data)) <= _KEPT_BYTES or not kept:
            kept.append(data)
        if time.monotonic() - started > _READ_SECONDS:
            break
    return kept, sizes, time.monotonic() - started


def _time_converting(
    trial: Assignment, sample: Sample, locate: Locate | None, meter: Meter
) -> tuple[float, float]:
    """The seconds that all images would take, and the disk bytes that each would."""
    totals, started = Totals(trial.job, sample.entries.origin), time.monotonic()
    shapes, images = advice.ShapeWatch(trial.job), len(sample.entries)
    marks: list[tuple[float, int, Meter]] = []

    def tick() -> None:
        tally, measured = totals.snapshot()
        shapes.check(tally.shapes)
        if (done := tally.written + tally.skipped) > (marks[-1][1] if marks else 0):
            marks.append((time.monotonic(), done, measured))
            if marks[-1][0] - marks[0][0] > _WARM_UP + _CONVERT_SECONDS:
                raise _EnoughError

    with contextlib.suppress(_EnoughError):
        local.convert(trial, trial.shards, totals, tick, locate)
    elapsed, tally = time.monotonic() - started, totals.tally
    done = tally.written + tally.skipped
    end, last, final = marks[-1]
    start, first, before = next(
        (m for m in marks[:-1] if m[0] >= marks[0][0] + _WARM_UP), (started, 0, Meter())
    )
    _add_scaled(meter, final.since(before), images / (last - first))
    meter.counts["writers"] = len(trial.shards)
    seconds = elapsed + (images - done) * (end - start) / (last - first)
    if known := stores.record_size(trial.job):
        return seconds, estimate.stored(sample, known) * tally.written / done
    return seconds, disk.used_bytes(trial.work) / done


def _add_scaled(meter: Meter, part: Meter, scale: float) -> None:
    for stage, seconds in part.seconds.items():
        meter.seconds[stage] += seconds * scale
    meter.counts["bytes_read"] += round(part.counts["bytes_read"] * scale)
    meter.latencies.update({step: round(n * scale) for step, n in part.latencies.items()})
