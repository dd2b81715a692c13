"""A whole job, from its list to its manifest."""

import contextlib
import os
import shutil
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from convert import formats, text
from convert.errors import ConvertError, TakenError, UsageError, collected, explained, log
from convert.fields import CAPTION, Field, Mask, Pair, Text
from convert.formats.checksum import to_text
from convert.formats.manifest import Manifest, ShardEntry
from convert.job import Job, prints_report, report_paths, resumes, sources_of, values_of
from convert.output.bucket import Bucket
from convert.output.layout import APPENDS, RECORD
from convert.output.workspace import Workspace
from convert.report.monitor import Monitor
from convert.report.report_files import print_report, remove_reports, save_report
from convert.report.result import Result, make_result
from convert.run import copies, machine, space, user_function
from convert.run.begin import begin, check_columns, open_source
from convert.run.cluster import Cluster, connect, import_ray
from convert.run.finish import finish
from convert.run.identity import Identity, identify
from convert.run.machine import Task
from convert.run.pools import check_device
from convert.run.replaced import Replaced, renumbered
from convert.run.resolve import Conversion
from convert.run.resume import Output, publisher_for
from convert.run.retry import retrying_skips
from convert.run.sample import Sample
from convert.run.tally import Tally
from convert.run.totals import RunTotals
from convert.storage.retry import retrying_for
from convert.system import disk, resources
from convert.upgrade.sources import as_begun

Figures = dict[str, Any]


@explained()
def convert_imageset(job: Job, *, progress: bool = False) -> Result:
    """Carry `job` out, or raise ConvertError. Warnings also go to the `convert` logger."""
    started = time.monotonic()
    remove_reports(report_paths(job))
    check_machine(job)
    with collected() as warnings, retrying_for(job.retry_seconds):
        with Workspace(publisher_for(job)) as workspace:
            content, figures = _make_dataset(job, workspace, progress)
        result = make_result(job.out, content, time.monotonic() - started, warnings, figures)
        for path in report_paths(job):
            _save_report(Path(path), result, workspace)
    if prints_report(job):
        print_report(result)
    return result


def check_machine(job: Job) -> None:
    """Fail at once if a package or a device that the job needs is not there."""
    resources.fill_standard_descriptors()
    kind = formats.get(job.to)
    asked: dict[str, tuple[object, Field]] = {
        "--keep": (values_of(job)["keep"] not in (None, ("none",)), Text()),
        "--captions": (CAPTION in sources_of(job), Text()),
        "--sizes": (job.sizes, Text()),
        "--masks": (job.masks, Mask()),
        "--pair": (job.pair, Pair()),
    }
    for option, (is_given, field) in asked.items():
        if is_given and not kind.holds(field):
            others = formats.that_hold(field)
            raise UsageError(f"{kind.info.title} has no place for {option}. Use --to {others}.")
    if job.transform is not None:
        user_function.find(job.transform)
    if job.cluster is None:
        check_device(job.device, job.gpus)
    else:
        import_ray()


def open_job(
    job: Job, stored: dict[str, Any] | None = None, replaced: Replaced | None = None
) -> tuple[Conversion, Identity]:
    """`stored` is the run that it resumes, and `replaced` the dataset that it overwrites."""
    defaults_of, classes = ((stored or {}).get(key) for key in ("defaults_of", "classes"))
    renumber = replaced.numbered if replaced else partial(renumbered, first=classes or ())
    conversion = open_source(job, stored or {}, renumber)
    if stored and defaults_of:
        entries, settings = as_begun(stored, conversion.entries), conversion.settings
        schema = entries.schema(settings.schema.policy)
        conversion = Conversion(settings._replace(schema=schema), entries, conversion.root)
    elif not stored:
        check_columns(job, conversion)
    return conversion, identify(conversion, defaults_of)


def _make_dataset(job: Job, workspace: Workspace, progress: bool) -> tuple[Manifest, Figures]:
    if job.scratch and workspace.publisher.drafted(job.scratch).is_relative_to(workspace.folder):
        job = replace(job, scratch=None)  # Inside OUT, it would take its place.
    if resumes(job) and workspace.is_unfinished() and APPENDS in (record := workspace.record()):
        if not workspace.publisher.has_dataset():
            raise ConvertError(
                f"an earlier run began to add to {workspace.shown}, which has gone. Put it back, "
                "or give --overwrite in place of --resume."
            )
        job = replace(job, append=True, overwrite=False, relabel=job.relabel or record["relabel"])
    if job.append and workspace.publisher.has_dataset():
        return _append(job, workspace, progress)
    (output := Output(job, workspace)).check()
    stored = output.stored_run()
    goes_on = stored is not None and workspace.is_unfinished()
    replaced = None if goes_on else Replaced.find(job, workspace.publisher)
    conversion, identity = open_job(job, stored, replaced)
    if content := output.already_done(conversion, identity):
        return content, {"resumed": len(conversion.entries)}
    if stored and not goes_on:  # It replaces that dataset, and chooses for itself.
        del conversion  # Or two whole lists would be in memory.
        conversion, identity = open_job(job, None, replaced)
    with connect(job) as cluster:
        return _convert(output, conversion, identity, replaced, cluster, progress)


def _convert(
    output: Output,
    conversion: Conversion,
    identity: Identity,
    replaced: Replaced | None,
    cluster: Cluster | None,
    progress: bool,
) -> tuple[Manifest, Figures]:
    job, workspace, settings = output.job, output.workspace, conversion.settings
    with workspace.turn(workspace.folder / RECORD):
        task, plan, sample = begin(job, conversion, workspace, identity, replaced, cluster)
    task = _with_uploads(task, workspace.publisher.bucket)
    totals = RunTotals(settings, sample.entries, task.skip_rule)
    try:
        if task.hashes:
            with workspace.turn(task.hashes):
                copies.prepare(task, plan, progress)
        with workspace.alone(f"shard-{job.only_shard}") as ours:
            if not ours:
                raise ConvertError(f"another run is converting shard {job.only_shard}.")
            with retrying_skips(task, workspace):
                figures = _run(task, sample, totals, cluster, progress)
        if task.remote:
            own = ShardEntry.of(task.shards[0].path, None, totals.stats, {"checksum": to_text(0)})
            content = Manifest.of(job.to, settings.schema, totals.stats, Counter(), [own])
            return replace(content, device=task.strategy.device), figures | {"complete": False}
        record = workspace.record()
        earlier = workspace.scratch(record["scratch"] and os.path.dirname(record["scratch"]))
        for scratch in (task.strategy.scratch, earlier):
            shutil.rmtree(scratch, ignore_errors=True)
        with disk.writing(workspace.folder):
            return finish(task, workspace), figures
    except BaseException as error:
        _keep_or_clear(error, task, workspace, totals)
        raise


def _append(job: Job, workspace: Workspace, progress: bool) -> tuple[Manifest, Figures]:
    from convert.run.append import begin_growth, open_growth  # Most runs need neither.
    from convert.run.grown import finish_growth

    output, old = Output(job, workspace), workspace.publisher.published
    output.check_growth()
    growth = open_growth(job, workspace.publisher)
    changed = len(growth.difference.changed)
    figures: Figures = {"added": 0, "relabelled": changed, "gone": len(growth.difference.gone)}
    if not (growth.plan or changed):
        workspace.clear()
        return old, figures
    with connect(job) as cluster:
        task, sample = begin_growth(job, growth, workspace, cluster)
        task = _with_uploads(task, workspace.publisher.bucket)
        totals = RunTotals(task.settings, growth.conversion.entries, task.skip_rule)
        totals.stats.shapes = (tally := Tally.of(old, workspace.publisher)).total().shapes
        try:
            if task.shards:
                with retrying_skips(task, workspace):
                    figures |= _run(task, sample, totals, cluster, progress)
            shutil.rmtree(task.strategy.scratch, ignore_errors=True)
            with disk.writing(workspace.folder):
                content = finish_growth(growth, task, tally, workspace)
        except BaseException as error:
            _keep_or_clear(error, task, workspace, totals)
            raise
    if content is None:
        workspace.clear()
        return old, figures
    return content, figures | {"added": content.written - old.written}


def _with_uploads(task: Task, bucket: Bucket | None) -> Task:
    """It then knows of the shards that are uploaded, and uploads the others."""
    if bucket:
        with disk.writing(task.work):
            bucket.recover(map(task.home, task.shards))
    return replace(task, bucket=bucket)


def _run(
    task: Task, sample: Sample, totals: RunTotals, cluster: Cluster | None, progress: bool
) -> Figures:
    pending, resumed = machine.restore(task, totals, converts=not cluster), totals.stats.done
    if pending and not cluster and task.strategy.device != "cpu":
        check_device(task.strategy.device, task.runtime.gpus)  # A resume may be on another machine.
    space.check_address_space(sample, pending)
    space.check_disk(sample, task, pending, totals.stats)
    monitor = Monitor(task.run_setup, sum(map(len, task.shards)), resumed, progress)
    run = (
        cluster.run_shards(task, pending) if cluster else machine.run_shards(task, pending, totals)
    )
    with contextlib.closing(monitor), contextlib.closing(run):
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
        saved = sum(task.saved(shard).written for shard in task.shards)
    except ConvertError:
        return
    if isinstance(error, ConvertError):
        copies.distrust(task)
    if saved or totals.in_buckets:
        kept = text.count(saved, "record") if saved else text.count(totals.in_buckets, "file")
        error.add_note(
            f"The work so far ({kept}) is kept in {workspace.publisher.kept_in}. "
            "To go on, run the same command with --resume."
        )
    elif not task.remote and task.runtime.cluster is None:
        shutil.rmtree(task.strategy.scratch, ignore_errors=True)
        with contextlib.suppress(ConvertError):  # The storage may be what has failed.
            workspace.clear()
    elif task.runtime.cluster is not None:
        error.add_note("To go on, run the same command with --resume.")


def _save_report(path: Path, result: Result, workspace: Workspace) -> None:
    try:
        drafted = workspace.publisher.drafted(path)
        if not result.complete and drafted.is_relative_to(workspace.draft):
            path = drafted
        save_report(path, result)
    except ConvertError as error:  # The status tells whether the dataset was made.
        log.warning(f"the report is not saved: {error}")
