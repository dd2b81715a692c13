"""A whole job, from its list to its manifest."""

import contextlib
import os
import shutil
import time
import uuid
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from convert import formats, text
from convert.errors import ConvertError, collected, explained, log, without_doubts
from convert.formats import manifest
from convert.formats.checksum import to_text
from convert.formats.manifest import Manifest, ShardEntry
from convert.job import Job, report_paths
from convert.output import attempts, checkpoint, resume
from convert.output.destination import TakenError, put_file
from convert.output.identity import Identity, RevisedError, check_same, identify
from convert.output.workspace import Workspace
from convert.plan import Shard, draws_splits
from convert.report import advice
from convert.report.load import RunSetup
from convert.report.monitor import Monitor
from convert.report.result import Result, make_result, print_report, remove_reports, save_report
from convert.run import copies, machine, selection, space
from convert.run.cluster import Cluster, connect, import_ray
from convert.run.devices import check_device
from convert.run.finish import finish
from convert.run.image_type import with_type_as_begun
from convert.run.machine import Task
from convert.run.replaced import Replaced, kept_as_text, kept_from_text
from convert.run.retry import retrying_skips
from convert.run.sample import Sample
from convert.run.skips import SkipRule
from convert.run.totals import RunTotals
from convert.system import disk, resources
from convert.upgrade.defaults import with_old_defaults
from convert.upgrade.sources import as_begun
from convert.version import VERSION

Figures = dict[str, Any]


@explained()
def convert_imageset(job: Job, *, progress: bool = False) -> Result:
    """Carry `job` out, or raise ConvertError. Warnings also go to the `convert` logger."""
    started = time.monotonic()
    remove_reports(report_paths(job))
    check_machine(job)
    with collected() as warnings:
        with resume.workspace_for(job) as workspace:
            if job.scratch and workspace.drafted(job.scratch).is_relative_to(workspace.folder):
                job = replace(job, scratch=None)  # Inside OUT, it would take its place.
            resume.check_outputs(job, workspace)
            stored = resume.stored_run(job, workspace)
            goes_on = stored is not None and workspace.is_unfinished()
            replaced = None if goes_on else Replaced.find(job, workspace)
            sample, identity = _open(job, stored, replaced)
            if content := _already_done(sample, workspace, identity):
                figures: Figures = {"resumed": len(sample.entries)}
            else:
                if identity["defaults_of"] and not goes_on:  # It replaces an older release's.
                    sample, identity = _open(job, None, replaced)
                with connect(job.cluster) as cluster:
                    content, figures = _convert(
                        sample, workspace, identity, replaced, cluster, progress
                    )
        result = make_result(job.out, content, time.monotonic() - started, warnings, figures)
        for path in map(Path, report_paths(job)):
            try:
                inside = not result.complete and workspace.drafted(path).is_relative_to(
                    workspace.draft
                )
                save_report(workspace.drafted(path) if inside else path, result)
            except ConvertError as error:  # The status tells whether the dataset was made.
                log.warning(f"the report is not saved: {error}")
    print_report(job, result)
    return result


def check_machine(job: Job) -> None:
    """Fail at once if a package or a device that the job needs is not there."""
    resources.fill_standard_descriptors()
    formats.get(job.to)
    if job.cluster is None:
        check_device(job.device, job.gpus)
    else:
        import_ray()


def _open(
    job: Job, stored: dict[str, Any] | None, replaced: Replaced | None
) -> tuple[Sample, Identity]:
    """The job and its source, as the `stored` run that it resumes has them."""
    defaults_of = stored.get("defaults_of") if stored else None
    if stored:
        job = with_old_defaults(job, stored)
        job = with_type_as_begun(job, stored) if "id" in stored else job  # Only job.json has one.
    with without_doubts() if defaults_of else contextlib.nullcontext():
        sample = Sample.open(job, stored, replaced)
    if stored and defaults_of:
        sample.entries = as_begun(stored, sample.entries)
    return sample, identify(sample.job, sample.entries, defaults_of)


def _already_done(sample: Sample, workspace: Workspace, identity: Identity) -> Manifest | None:
    job = sample.job
    if not resume.resumes(job) or workspace.is_unfinished() or not workspace.has_dataset():
        return None
    destination = resume.destination(job, workspace, begun=False)
    content = destination.published()
    try:
        check_same(job, sample.entries, identity, content.to_json(), workspace.shown)
        destination.check_published()
    except ConvertError:
        if not job.overwrite:
            raise
        resume.check_fresh(job, workspace)
        return None
    if job.mean is not None:
        mean = destination.read(manifest.MEAN)
        if not put_file(Path(os.path.realpath(job.mean)), mean, job.overwrite):
            raise ConvertError(
                f"{text.show(job.mean)} is another mean. Add --overwrite to replace it."
            )
    return content


def _convert(
    sample: Sample,
    workspace: Workspace,
    identity: Identity,
    replaced: Replaced | None,
    cluster: Cluster | None,
    progress: bool,
) -> tuple[Manifest, Figures]:
    job = sample.job
    with workspace.turn("begin", wait=True):
        task, plan, earlier_scratch = _begin(sample, workspace, identity, replaced, cluster)
        destination = resume.destination(job, workspace, begun=True)
        destination.recover()
    totals = RunTotals(task.job, sample.entries, task.skip_rule)
    if destination.takes_shards_early:
        task = replace(task, destination=destination)
    try:
        with workspace.turn("hashes", wait=True):
            copies.prepare(task, plan, progress)
        with workspace.turn(f"shard-{job.only_shard}", wait=False) as ours:
            if not ours:
                raise ConvertError(f"another run is converting shard {job.only_shard}.")
            with retrying_skips(task, workspace):
                figures = _run(task, sample, totals, cluster, progress)
        if task.remote:
            own = ShardEntry.of(task.shards[0].path, None, totals.stats, {"checksum": to_text(0)})
            content = Manifest.of(job.to, totals.stats, Counter(), [own])
            return replace(content, device=task.strategy.device), figures | {"complete": False}
        for scratch in (task.strategy.scratch, earlier_scratch):
            shutil.rmtree(scratch, ignore_errors=True)
        with disk.writing(workspace.folder):
            identity = identity | {"began_on": workspace.record().get("began_on")}
            return finish(task, destination, identity), figures
    except BaseException as error:
        _keep_or_clear(error, task, workspace, totals)
        raise


def _begin(
    sample: Sample,
    workspace: Workspace,
    identity: Identity,
    replaced: Replaced | None,
    cluster: Cluster | None,
) -> tuple[Task, list[Shard], Path]:
    """The task and the whole plan, as decided now or by an earlier run, and that run's scratch."""
    job, scratch = sample.job, workspace.scratch(sample.job.scratch)
    record, overwrite = None, job.overwrite
    if resume.resumes(job) and workspace.is_unfinished():
        record = workspace.record()
        try:
            check_same(job, sample.entries, identity, record, workspace.shown)
        except RevisedError as error:
            log.warning(f"{error.cause} So the conversion starts again.")
            overwrite = overwrite or record["overwrite"]
            record = None
    sample.locate()
    entries = sample.entries
    if cluster:
        cluster.check_nodes(sample, workspace.folder)
    advice.before_run(job, entries)
    kept = replaced.splits(job, entries, sample.root) if replaced else None
    if record and "kept_splits" in record:
        kept = kept_from_text(record["kept_splits"])
    plan, per_shard = sample.plan(record["records_per_shard"] if record else None, kept)
    if not record:
        selection.advise(job, plan, kept)
    (rule := SkipRule(job, plan)).check_listed(plan)
    shards = plan
    if job.only_shard is not None:
        if job.only_shard >= len(shards):
            raise ConvertError(
                f"--only-shard is {job.only_shard}, but the shards are 0 to {len(shards) - 1}."
            )
        shards = [shards[job.only_shard]]
    if record:
        if job.device not in ("auto", record["device"]):  # The CPU takes over from a lost GPU.
            record |= {"device": job.device, "began_on": record["device"]}
            workspace.amend(record)
        device = record["device"]
    else:
        device = cluster.choose_device(sample) if cluster else sample.choose_device(len(entries))
    strategy = sample.choose_strategy(device, scratch)
    if not record:
        record = identity | {
            "convert_version": VERSION,
            "records_per_shard": per_shard,
            "device": device,
            "id": uuid.uuid4().hex,
        }
        record |= {"overwrite": overwrite, "scratch": job.scratch and os.fspath(scratch)}
        if replaced and entries.classes:
            record["classes"] = list(entries.classes)
        if kept is not None:
            record["kept_splits"] = kept_as_text(kept)
        shutil.rmtree(scratch, ignore_errors=True)
        workspace.begin(record)
    for folder in (workspace.draft, workspace.shards):
        disk.make_folder(folder)
    remote, run_id = job.only_shard is not None, record["id"]
    task = Task(
        job, sample.root, strategy, shards, workspace.shards, remote, run_id, skip_rule=rule
    )
    if draws_splits(job, entries) and not identity["defaults_of"]:
        task = replace(task, hashes=workspace.hashes)
    return task, plan, workspace.scratch(record["scratch"] and os.path.dirname(record["scratch"]))


def _run(
    task: Task, sample: Sample, totals: RunTotals, cluster: Cluster | None, progress: bool
) -> Figures:
    pending, resumed = machine.restore(task, totals, converts=not cluster), totals.stats.done
    if pending and not cluster and task.strategy.device != "cpu":
        check_device(task.strategy.device, task.job.gpus)  # A resume may be on another machine.
    space.check_address_space(sample, pending)
    space.check_disk(sample, task, pending, totals.stats)
    setup = RunSetup(task.job, *task.strategy[:3])
    with (
        contextlib.closing(
            Monitor(setup, sum(map(len, task.shards)), resumed, progress)
        ) as monitor,
        contextlib.closing(
            cluster.run_shards(task, pending)
            if cluster
            else machine.run_shards(task, pending, totals)
        ) as run,
    ):
        for status in run:
            monitor.update(status)
    return monitor.figures() | {"resumed": resumed}


def _keep_or_clear(
    error: BaseException, task: Task, workspace: Workspace, totals: RunTotals
) -> None:
    """With no work saved there is nothing to resume, and the next run needs no extra flag."""
    if isinstance(error, TakenError) or not workspace.is_unfinished():
        return
    try:
        folders = (attempts.current(task.home(shard)) for shard in task.shards)
        saved = sum(checkpoint.load(folder).stats.written for folder in folders)
    except ConvertError:
        return
    if isinstance(error, ConvertError):
        copies.doubt(task)
    if saved or totals.in_buckets:
        kept = text.count(saved, "record") if saved else text.count(totals.in_buckets, "file")
        error.add_note(
            f"The work so far ({kept}) is kept in {workspace.kept_in}. "
            "To go on, run the same command with --resume."
        )
    elif not task.remote and task.job.cluster is None:
        shutil.rmtree(task.strategy.scratch, ignore_errors=True)
        with contextlib.suppress(ConvertError):  # The storage may be what has failed.
            workspace.clear()
    elif task.job.cluster is not None:
        error.add_note("To go on, run the same command with --resume.")
