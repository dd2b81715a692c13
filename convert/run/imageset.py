"""A whole job, from its list to its manifest."""

import dataclasses
import logging
import os
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

from convert import text
from convert.commands.verify import check_present
from convert.dataset.find import find
from convert.errors import ConvertError
from convert.formats import manifest, stores
from convert.formats.manifest import Manifest
from convert.job import Job, report_paths, settings
from convert.output import checkpoint, resume
from convert.output.workspace import TakenError, Workspace, put_file
from convert.plan import Shard, make_plan
from convert.report import advice
from convert.report.monitor import Monitor
from convert.report.result import Result, make_result
from convert.report.save import save_report
from convert.run import machine, space
from convert.run.cluster import Cluster, connect
from convert.run.finish import assemble
from convert.run.machine import Task
from convert.run.sample import Sample
from convert.run.source import load
from convert.run.strategy import (
    check_libraries,
    check_recorded_device,
    choose_strategy,
    decide_device,
)
from convert.run.totals import RunTotals
from convert.system import disk, resources

Figures = dict[str, Any]
log = logging.getLogger("convert")


def run_job(job: Job, show_progress: bool) -> Result:
    started = time.monotonic()
    resources.fill_standard_descriptors()
    check_libraries(job)
    with advice.collected() as warnings:
        with Workspace(job.out, job.only_shard is not None) as workspace:
            if job.scratch and workspace.drafted(job.scratch).is_relative_to(workspace.folder):
                job = dataclasses.replace(job, scratch=None)  # Inside OUT, it would take its place.
            resume.check_outputs(job, workspace)
            entries, root = load(job)
            job = stores.prepare(job, entries)
            identity = {"settings": settings(job), "list": entries.fingerprint()}
            if content := _already_done(job, workspace, identity):
                figures: Figures = {"resumed": len(entries)}
            else:
                with connect(job) as cluster:
                    sample = Sample(job, entries, root)
                    content, figures = _convert(sample, workspace, identity, cluster, show_progress)
        result = make_result(job.out, content, time.monotonic() - started, warnings, figures)
        for path in map(Path, report_paths(job)):
            try:
                inside = not result.complete and workspace.drafted(path).is_relative_to(
                    workspace.draft
                )
                save_report(workspace.drafted(path) if inside else path, result)
            except ConvertError as error:  # The status tells whether the dataset was made.
                log.warning(f"the report is not saved: {error}")
    return result


def _already_done(job: Job, workspace: Workspace, identity: dict[str, Any]) -> Manifest | None:
    if not resume.resumes(job) or workspace.is_unfinished() or not manifest.is_ours(workspace.out):
        return None
    info = find(workspace.out)
    assert info.manifest
    try:
        if changes := resume.differences(job, info.manifest, identity):
            raise resume.mismatch(workspace, changes)
        check_present(info)
    except ConvertError:
        if not job.overwrite:
            raise
        resume.check_fresh(job, workspace)
        return None
    if job.mean is not None:
        mean = (workspace.out / manifest.MEAN).read_bytes()
        if not put_file(Path(os.path.realpath(job.mean)), mean, job.overwrite):
            raise ConvertError(
                f"{text.show(job.mean)} is another mean. Add --overwrite to replace it."
            )
    return info.manifest


def _convert(
    sample: Sample,
    workspace: Workspace,
    identity: dict[str, Any],
    cluster: Cluster | None,
    show_progress: bool,
) -> tuple[Manifest, Figures]:
    job, totals = sample.job, RunTotals(sample.job, sample.entries.origin)
    with workspace.turn("begin", wait=True):
        record, shards = _begin(sample, workspace, identity, cluster)
    try:
        strategy = choose_strategy(sample, record["device"], workspace.scratch(job.scratch))
        task = Task(
            job, sample.root, strategy, shards, workspace.shards, run_id=record.get("id", "")
        )
        if job.only_shard is not None:
            task = dataclasses.replace(task, shards=[shards[job.only_shard]], remote=True)
        with workspace.turn(f"shard-{job.only_shard}", wait=False) as ours:
            if not ours:
                raise ConvertError(f"another run is converting shard {job.only_shard}.")
            figures = _run(task, sample, totals, cluster, show_progress)
        if job.only_shard is not None:
            return _one_shard(task, totals), figures | {"complete": False}
        for chosen in (job.scratch, record["scratch"] and os.path.dirname(record["scratch"])):
            shutil.rmtree(workspace.scratch(chosen), ignore_errors=True)
        identity = identity | {"device": strategy.device}
        return assemble(task, workspace, identity, job.overwrite or record["overwrite"]), figures
    except BaseException as error:
        _keep_or_clear(error, job, shards, workspace, totals)
        raise


def _begin(
    sample: Sample, workspace: Workspace, identity: dict[str, Any], cluster: Cluster | None
) -> tuple[dict[str, Any], list[Shard]]:
    """The record of what was decided for this output, now or by an earlier run, and its plan."""
    job, entries = sample.job, sample.entries
    earlier = workspace.record() if resume.resumes(job) and workspace.is_unfinished() else None
    if earlier and (changes := resume.differences(job, earlier, identity)):
        raise resume.mismatch(workspace, changes)
    sample.root.check(entries)
    if cluster:
        cluster.check_nodes(sample, workspace.folder)
    advice.before_run(job, entries)
    per_shard = earlier["records_per_shard"] if earlier else space.records_per_shard(sample)
    shards = make_plan(job, entries, per_shard)
    if job.only_shard is not None and job.only_shard >= len(shards):
        raise ConvertError(
            f"--only-shard is {job.only_shard}, but the shards are 0 to {len(shards) - 1}."
        )
    if earlier:
        for folder in (workspace.draft, workspace.shards):
            disk.make_folder(folder)
        return earlier, shards
    device = cluster.decide_device(sample) if cluster else decide_device(sample, len(entries))
    record = identity | {"records_per_shard": per_shard, "device": device}
    scratch = job.scratch and os.fspath(workspace.scratch(job.scratch))
    record |= {"overwrite": job.overwrite, "scratch": scratch, "id": uuid.uuid4().hex}
    shutil.rmtree(workspace.scratch(job.scratch), ignore_errors=True)
    workspace.begin(record)
    return record, shards


def _run(
    task: Task, sample: Sample, totals: RunTotals, cluster: Cluster | None, show_progress: bool
) -> Figures:
    pending = machine.restore(task, totals, converts=not cluster)
    images, resumed = sum(map(len, task.shards)), sum(totals.saved.values())
    if pending and not cluster:
        check_recorded_device(task.job, task.strategy.device)
    if not cluster:
        space.check_address_space(sample, pending)
    if task.job.check_space and images > resumed:
        # Buckets are freed as the output grows, and so is what followed the last checkpoint.
        held = disk.used_bytes(task.home(task.shards[0]) if task.remote else task.work.parent)
        reusable = max(0, held - totals.stats.record_bytes)
        space.check_space(sample, task, pending, images - resumed, reusable, bool(cluster))
    with Monitor(task, images, resumed, show_progress) as monitor:
        if cluster:
            cluster.run_shards(task, pending, monitor.tick)
        else:
            machine.run_shards(task, pending, totals, lambda: monitor.tick(*totals.snapshot()))
    return monitor.figures() | {"resumed": resumed}


def _one_shard(task: Task, totals: RunTotals) -> Manifest:
    counts = {name: getattr(totals.stats, name) for name in ("written", "skipped", "record_bytes")}
    return {"format": task.job.to, "device": task.strategy.device, "shards": task.shards, **counts}


def _keep_or_clear(
    error: BaseException, job: Job, shards: list[Shard], workspace: Workspace, totals: RunTotals
) -> None:
    """With no work saved there is nothing to resume, and the next run needs no extra flag."""
    if isinstance(error, TakenError) or not workspace.is_unfinished():
        return
    try:
        saved = sum(checkpoint.load(workspace.work(shard.index)).stats.written for shard in shards)
    except ConvertError:
        return
    if saved or totals.in_buckets:
        kept = text.count(saved, "record") if saved else text.count(totals.in_buckets, "file")
        error.add_note(
            f"The work so far ({kept}) is kept in {text.show(workspace.folder)}. "
            "To go on, run the same command with --resume."
        )
    elif job.only_shard is None and job.cluster is None:
        shutil.rmtree(workspace.scratch(job.scratch), ignore_errors=True)
        workspace.clear()
    elif job.cluster is not None:
        error.add_note("To go on, run the same command with --resume.")
