"""A whole job, from its list to its manifest."""

import os
import threading
import time
from pathlib import Path
from typing import Any

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError
from convert.formats import manifest, stores
from convert.formats.manifest import Manifest
from convert.job import Job, report_paths, settings
from convert.plan import Shard, make_plan
from convert.report import advice
from convert.report.progress import Progress
from convert.report.result import Result, make_result
from convert.report.save import save_report
from convert.run import checkpoint, lanes, resume
from convert.run.assemble import assemble, copy_mean
from convert.run.estimate import SizeEstimate
from convert.run.pool import Pool
from convert.run.shard import convert_shard
from convert.run.staging import Staging
from convert.run.totals import Totals
from convert.sources.load import load
from convert.sources.root import Root


def run_job(job: Job, show_progress: bool) -> Result:
    started = time.monotonic()
    stores.check_library(job.to)
    with advice.collected() as warnings, Staging(job.out) as staging:
        resume.check_outputs(job, staging)
        entries, files = load(job)
        job = stores.prepare(job, entries)
        identity = {"settings": settings(job), "list": entries.fingerprint()}
        if content := _already_done(job, staging, identity):
            figures: dict[str, Any] = {"resumed": len(entries)}
        else:
            content, figures = _convert(job, entries, files, staging, identity, show_progress)
    result = make_result(job.out, content, time.monotonic() - started, warnings, figures)
    for path in report_paths(job):
        save_report(Path(path), result)
    return result


def _already_done(job: Job, staging: Staging, identity: dict[str, Any]) -> Manifest | None:
    if not job.resume or staging.is_unfinished() or not (content := manifest.read(staging.out)):
        return None
    if changes := resume.differences(content, identity):
        if not job.overwrite:
            raise resume.mismatch(staging, changes)
        resume.check_fresh(job, staging)
        return None
    if job.mean is not None and not os.path.exists(job.mean):
        copy_mean(staging.out, Path(job.mean))
    return content


def _convert(
    job: Job,
    entries: Entries,
    files: Root,
    staging: Staging,
    identity: dict[str, Any],
    show_progress: bool,
) -> tuple[Manifest, dict[str, Any]]:
    record = staging.record() if job.resume and staging.is_unfinished() else None
    if record and (changes := resume.differences(record, identity)):
        raise resume.mismatch(staging, changes)
    files.check(entries)
    advice.before_run(job, entries)
    totals = Totals(job, entries.origin)
    with Pool(job, files, lanes.choose_workers(job)) as pool:
        estimate = SizeEstimate(job, entries, pool)
        per_shard = record["records_per_shard"] if record else estimate.records_per_shard()
        shards = make_plan(job, entries, per_shard)
        if not record:
            staging.begin({**identity, "records_per_shard": per_shard, "overwrite": job.overwrite})
        try:
            pending = _restore(shards, staging, totals)
            resumed = totals.tally.written + totals.tally.skipped
            if job.check_space:
                estimate.check_space(len(entries) - resumed, staging.folder)
            with Progress(len(entries), resumed, show_progress) as progress:
                _run_shards(job, pending, staging, pool, totals, progress)
            content = assemble(job, shards, staging, identity)
        except BaseException as error:
            _keep_or_clear(error, shards, staging)
            raise
    counts = totals.meter.counts
    return content, {
        "resumed": resumed,
        "workers": pool.workers,
        "bytes_read": counts["bytes_read"],
    }


def _restore(shards: list[Shard], staging: Staging, totals: Totals) -> list[Shard]:
    """Count the work that earlier runs did, and return the shards that still need some."""
    pending = []
    for shard in shards:
        state = checkpoint.load(staging.work(shard.index))
        totals.admit(state.tally, [])
        if not state.finished:
            pending.append(shard)
    return pending


def _run_shards(
    job: Job, shards: list[Shard], staging: Staging, pool: Pool, totals: Totals, progress: Progress
) -> None:
    shapes = advice.ShapeWatch(job)

    def work(shard: Shard, stop: threading.Event) -> None:
        convert_shard(job, shard, staging.work(shard.index), pool, totals, stop)

    def tick() -> None:
        tally, meter = totals.snapshot()
        shapes.check(tally.shapes)
        progress.update(tally.written + tally.skipped, tally.skipped, meter.counts["bytes_read"])

    lanes.run_lanes(work, shards, lanes.choose_writers(pool.workers, len(shards)), tick)


def _keep_or_clear(error: BaseException, shards: list[Shard], staging: Staging) -> None:
    """With no record saved there is nothing to resume, and the next run needs no extra flag."""
    if not staging.is_unfinished():
        return
    try:
        saved = sum(checkpoint.load(staging.work(shard.index)).tally.written for shard in shards)
    except ConvertError:
        return
    if saved:
        error.add_note(
            f"{text.count(saved, 'record')} saved in {text.show(staging.folder)}. "
            "To go on, run the same command with --resume."
        )
    else:
        staging.clear()
