"""The start of the work: its plan and strategy, as decided now or by the run that it resumes."""

import contextlib
import math
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError, log, without_doubts
from convert.job import Job, resumes
from convert.options import as_flags
from convert.output.workspace import Workspace
from convert.plan import Kept, Shard, draws_splits, make_plan
from convert.report import dataset_warnings
from convert.run import source, split_checks
from convert.run.added_fields import with_added_fields
from convert.run.cluster import Cluster
from convert.run.device_trial import best_device
from convert.run.identity import Identity, RevisedError, check_same
from convert.run.machine import Strategy, Task
from convert.run.replaced import Replaced, kept_as_text, kept_from_text
from convert.run.resolve import Conversion, resolve
from convert.run.sample import Sample
from convert.run.totals import SkipRule
from convert.system import disk
from convert.version import VERSION

_USUAL_SHARDS, _FEWEST_IN_A_SHARD = 16, 16


def open_source(
    job: Job, stored: dict[str, Any], renumber: Callable[[Entries], Entries]
) -> Conversion:
    """Read the source and settle the options, as the `stored` run did if there was one."""
    is_older = bool(stored.get("defaults_of"))
    with without_doubts() if is_older else contextlib.nullcontext():
        entries, root = source.load(job, is_older)
        return with_added_fields(resolve(job, renumber(entries), root, stored.get("chosen")))


def check_columns(job: Job, conversion: Conversion) -> None:
    """Those of splits and groups."""
    settings, entries, _ = conversion
    if job.split_column or "split_column" in entries.guessed or entries.groups:
        split_checks.refuse_shared_names(settings.sharding, entries)


def begin(
    job: Job,
    conversion: Conversion,
    workspace: Workspace,
    identity: Identity,
    replaced: Replaced | None,
    cluster: Cluster | None,
) -> tuple[Task, list[Shard], Sample]:
    """The plan is the whole job's, even if the task has only one shard."""
    scratch, record, overwrite = workspace.scratch(job.scratch), None, job.overwrite
    if resumes(job) and workspace.is_unfinished():
        record = workspace.record()
        try:
            check_same(conversion, identity, record, workspace.shown)
        except RevisedError as error:
            log.warning(f"{error.cause} So the conversion starts again.")
            overwrite, record = overwrite or record["overwrite"], None
    sample = locate(conversion)
    settings, entries, root = sample.conversion
    if cluster:
        cluster.check_nodes(sample, workspace.publisher.common)
    kept = replaced.splits(sample.conversion) if replaced else None
    if record and "kept_splits" in record:
        kept = kept_from_text(record["kept_splits"])
    per_shard = record["records_per_shard"] if record else records_per_shard(sample)
    chosen = announce(sample, per_shard)
    plan, rule = checked_plan(sample, per_shard, kept, is_new=not record)
    if job.only_shard is not None and job.only_shard >= len(plan):
        raise ConvertError(
            f"--only-shard is {job.only_shard}, but the shards are 0 to {len(plan) - 1}."
        )
    if record and job.device not in ("auto", record["device"]):  # The CPU follows a lost GPU.
        record |= {"device": job.device, "began_on": record["device"]}
        workspace.amend(record)
    strategy = choose_strategy(sample, scratch, record["device"] if record else None, cluster)
    if not record:
        record = new_record(job, identity, entries, strategy, overwrite)
        record |= {"chosen": chosen, "records_per_shard": per_shard}
        if replaced and entries.classes:
            record["classes"] = list(entries.classes)
        if kept is not None:
            record["kept_splits"] = kept_as_text(kept)
        shutil.rmtree(scratch, ignore_errors=True)
        workspace.begin(record)
    for folder in (workspace.draft, workspace.shards):
        disk.make_folder(folder)
    drops_copies = draws_splits(settings.sharding, entries) and not identity["defaults_of"]
    task = Task(
        settings,
        root,
        strategy,
        plan if job.only_shard is None else [plan[job.only_shard]],
        workspace.shards,
        remote=job.only_shard is not None,
        run_id=record["id"],
        skip_rule=rule,
        hashes=workspace.hashes if drops_copies else None,
    )
    return task, plan, sample


def new_record(
    job: Job, identity: Identity, entries: Entries, strategy: Strategy, overwrite: bool
) -> dict[str, Any]:
    """What every job.json has, but for the choices and the size of the shards."""
    return identity | {
        "convert_version": VERSION,
        "guessed": entries.guessed or None,
        "device": strategy.device,
        "id": uuid.uuid4().hex,
        "overwrite": overwrite,
        "scratch": job.scratch and os.fspath(strategy.scratch),
    }


def located(conversion: Conversion) -> Conversion:
    """Check that the entries are in the root, and make ready to read them."""
    settings, entries, root = conversion
    root.check(entries)
    return conversion._replace(entries=root.locate(entries, settings.runtime.read_order))


def locate(conversion: Conversion) -> Sample:
    """The same for a whole run, which first hears what is doubtful about its source."""
    settings, entries, _ = conversion = located(conversion)
    is_shuffled, no_label = settings.sharding.shuffle, settings.options["label"] is False
    dataset_warnings.before_run(settings.format, entries, is_shuffled, no_label)
    return Sample(conversion)


def records_per_shard(sample: Sample) -> int | None:
    """By default, enough shards for a loader's workers to share, and none too large."""
    sharding, values = sample.settings.sharding, sample.settings.schema.policy.usual_values
    most = sample.settings.format.info.shard_bytes
    if isinstance(sharding.shard_size, str):
        return max(1, int((text.parse_size(sharding.shard_size) or 0) / (sample.bytes_each or 1)))
    if sharding.shard_size or sharding.shards or not most:
        return sharding.shard_size
    records = max(_FEWEST_IN_A_SHARD, math.ceil(len(sample.entries) / _USUAL_SHARDS))
    if records == _FEWEST_IN_A_SHARD or (values and records * values <= most):
        return records
    return max(1, min(records, int(most / (sample.bytes_each or 1))))


def announce(sample: Sample, per_shard: int | None) -> dict[str, Any]:
    """Print the automatic choices, and return them."""
    settings, chosen = sample.settings, dict(sample.settings.chosen)
    if per_shard and not settings.sharding.shard_size:
        chosen["shard_size"] = per_shard
    if chosen:
        log.info(f"Defaults for {settings.format.info.title}: {as_flags(chosen)}")
    return chosen


def checked_plan(
    sample: Sample, per_shard: int | None, kept: Kept | None = None, is_new: bool = False
) -> tuple[list[Shard], SkipRule]:
    settings = sample.settings
    plan = make_plan(settings.sharding, settings.format.info, sample.entries, per_shard, kept)
    if is_new:
        split_checks.advise(settings.sharding, plan, kept)
    (rule := SkipRule(settings.runtime.max_skipped, plan)).check_listed(plan)
    return plan, rule


def choose_strategy(
    sample: Sample, scratch: Path, device: str | None = None, cluster: Cluster | None = None
) -> Strategy:
    """These two choices are made by timing, and each says why if it had any to make."""
    device, images = device or sample.settings.runtime.device, len(sample.entries)
    if device == "auto":
        device, reason = cluster.best_device(sample) if cluster else best_device(sample, images)
        if reason:
            log.info(reason)
    return Strategy(device, sample.read_order, sample.profile, scratch)
