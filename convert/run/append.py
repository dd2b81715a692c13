"""The start of --append: what the source adds to OUT, and the plan of the new shards."""

import math
import shutil
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import xxhash

from convert import text
from convert.catalog import MAX_SHARDS
from convert.columns import Indices, VectorColumn
from convert.dataset.checks import check_present
from convert.entries import Entries
from convert.errors import ChangedLabelsError, ConvertError, log
from convert.fields import Boxes, Class
from convert.formats.manifest import Manifest, ShardEntry
from convert.formats.record import class_name
from convert.job import Job
from convert.output.layout import APPENDS
from convert.output.publisher import Publisher
from convert.output.workspace import Workspace
from convert.plan import Shard
from convert.run.begin import (
    check_columns,
    choose_strategy,
    located,
    new_record,
    open_source,
    records_per_shard,
)
from convert.run.cluster import Cluster
from convert.run.difference import NONE, Difference, compare
from convert.run.identity import changed_settings, identify, stored_settings
from convert.run.machine import Task
from convert.run.replaced import renumbered
from convert.run.resolve import Conversion
from convert.run.sample import Sample
from convert.run.totals import SkipRule
from convert.system import disk

_APART = "new-"  # The path of new records that will join an old store.
_TO_START_AGAIN = "give --overwrite in place of --append, which converts all the images again."


class Growth(NamedTuple):
    """A job that adds to OUT, with all decided but how its images are read."""

    conversion: Conversion
    """Of the whole source."""
    difference: Difference
    plan: list[Shard]
    """Of the new entries alone."""
    next_numbers: dict[str, int]


def open_growth(job: Job, out: Publisher) -> Growth:
    """Raises ConvertError if the job cannot add to the dataset. Nothing is written."""
    old, shown = out.published, out.shown
    if old.source is None:
        raise ConvertError(
            f"{shown} was made by convert merge, so its source is not known. Convert the new "
            "images to a dataset of their own, and merge that in."
        )
    check_present(out.dataset)
    as_stored = partial(_as_stored, job, old, shown)
    conversion = open_source(job, old.stored_run(), as_stored)
    _check_settings(job, conversion, old, shown)
    check_columns(job, conversion)
    entries = (conversion := located(conversion)).entries
    has_folders = job.list_file is None and entries.unit != "record"
    difference = compare(conversion, out, has_folders)
    _check_labels(job, entries, difference, shown)
    return _planned(conversion, difference, old)


def _as_stored(job: Job, old: Manifest, shown: str, entries: Entries) -> Entries:
    """With the dataset's numbers for its classes, and no column that an older release lacked."""
    if old.defaults_of:
        columns = {t: own for t, own in entries.columns.items() if text.utf8(t) in old.schema}
        entries = replace(entries, columns=columns)
    before, now = old.classes, entries.classes
    if (
        not (before and now)
        or now[: len(before)] == before
        or isinstance(entries.label, VectorColumn)
    ):
        return entries
    if job.classes is not None and not set(now) < set(before):
        at = next(at for at in count() if before[at : at + 1] != now[at : at + 1])
        raise ConvertError(
            f"cannot append to {shown}: class {at} was {text.show(before[at])} and in --classes is "
            f"now {text.show(now[at])}. Put new classes after the stored ones."
        )
    return renumbered(replace(entries, classes_inferred=True), before)


def _check_settings(job: Job, conversion: Conversion, old: Manifest, shown: str) -> None:
    (settings, entries, _), stored = conversion, old.stored_run()
    now = stored_settings(settings)
    if entries.folds and old.splits and not job.split:  # The source's own, whose shares may change.
        now["split"] = stored["settings"].get("split")
    if changes := changed_settings(settings.runtime.device, stored, now):
        raise ConvertError(
            f"cannot append to {shown}: {'; '.join(changes)}. Change that back, or "
            + _TO_START_AGAIN
        )
    if difference := old.schema.difference(settings.schema):
        what, before, after = difference
        raise ConvertError(
            f"cannot append to {shown}: {what} was {before} and is now {after}, and all records "
            f"must have the same fields. Change that back, or {_TO_START_AGAIN}"
        )


def _check_labels(job: Job, entries: Entries, difference: Difference, shown: str) -> None:
    if not len(changed := difference.changed):
        return
    first, field = changed.item(0), entries.label_field
    stored = difference.stored[difference.records[first]]
    where = f"{entries.describe(first)} has another label than in {shown}"
    if isinstance(field, Class):
        labels = stored["label"], entries.main_classes[first]
        before, now = (text.show(class_name(field.classes, int(n)) or str(n)) for n in labels)
        where = f"{entries.describe(first)} has the label {now}, but {before} in {shown}"
    where += f" ({text.count(len(changed), 'such image')} in all)."
    if job.list_file is None and entries.unit != "record" and not stored["file"]:
        where += " If it is a new picture that only has the same file name, rename it."
    if isinstance(field, Boxes):
        raise ConvertError(f"{where} Boxes must be placed on their images, so {_TO_START_AGAIN}")
    if not job.relabel:
        raise ChangedLabelsError(
            f"{where} To store the new labels without decoding again, add --relabel."
        )


def _planned(conversion: Conversion, difference: Difference, old: Manifest) -> Growth:
    settings, entries, _ = conversion
    sharding, info, is_new = settings.sharding, settings.format.info, difference.records == NONE
    is_new[list(difference.copies)] = False
    new = np.flatnonzero(is_new).astype(np.uint32)
    if sharding.shuffle:
        np.random.RandomState(sharding.seed).shuffle(new)
    per_shard = _records_per_shard(conversion, new, old)
    plan, numbers, index = (
        list[Shard](),
        _next_numbers(old),
        count(1 + max(map(index_of, old.shards, count()))),
    )
    for number, split in enumerate(difference.split_names):
        own, before = new[difference.splits[new] == number], old.by_folder().get(split or ".", [])
        starts, first = range(0, len(own), per_shard or len(own) or 1), numbers.get(split or ".", 0)
        for at, start in enumerate(starts, len(before)):
            path = info.folder_of(split, at if per_shard else None)
            if before and is_one_store(before[0]):
                path = f"{_APART}{number}"
            order, shards = own[start : start + starts.step], len(before) + len(starts)
            plan.append(Shard(next(index), path, first + start, entries, order, split, at, shards))
        numbers[split or "."] = first + len(own)
    if len(old.shards) + len(plan) > MAX_SHARDS:
        raise ConvertError(f"that would make more than {MAX_SHARDS:,} shards.")
    return Growth(conversion, difference, plan, numbers)


def index_of(shard: ShardEntry, place: int) -> int:
    """An SFrame's segment has its index in its name."""
    ending = (shard.file or "").rpartition(".")[2]
    return int(ending) if ending.isdigit() else place


def is_one_store(shard: ShardEntry) -> bool:
    """Whether it is Caffe's store of a whole split, which a net reads by that one path."""
    return not shard.file and shard.path == (shard.split or ".")


def _records_per_shard(conversion: Conversion, new: Indices, old: Manifest) -> int | None:
    """As in the stored shards, unless that would make far more shards than a first run does."""
    sharding = conversion.settings.sharding
    if not len(new) or is_one_store(old.shards[0]):
        return None
    usual = records_per_shard(Sample(conversion._replace(entries=conversion.entries.take(new))))
    if sharding.shard_size:
        return usual
    largest = max(shard.written + shard.skipped for shard in old.shards)
    return max(largest, usual or math.ceil(len(new) / (sharding.shards or 1)))


def _next_numbers(old: Manifest) -> dict[str, int]:
    """An image that was left out has used up its number."""
    counts = old.splits or {".": old.to_json()}
    used = {
        name: sum(own.get(k, 0) for k in ("written", "skipped", "dropped"))
        for name, own in counts.items()
    }
    return dict(old.next_numbers or used)


def begin_growth(
    job: Job, growth: Growth, workspace: Workspace, cluster: Cluster | None
) -> tuple[Task, Sample]:
    """Earlier work goes on if it adds the same images to the same dataset."""
    (conversion, difference, plan, _), old = growth, workspace.publisher.published
    settings, entries, root = conversion
    identity = identify(conversion, old.defaults_of)
    new = np.concatenate([difference.changed, *(shard.order for shard in plan)])
    digest = xxhash.xxh3_64(f"{old.checksum} {identity['list']} {list(map(len, plan))}".encode())
    digest.update(new.data)
    record = workspace.record() if workspace.is_unfinished() else None
    if record and record.get(APPENDS) != digest.hexdigest():
        log.info(f"The source has changed since the last try to add to {workspace.shown}.")
        record = None
    sample = Sample(conversion._replace(entries=entries.take(np.sort(new))))
    if cluster:
        cluster.check_nodes(sample, workspace.publisher.common)
    scratch = workspace.scratch(job.scratch)
    strategy = choose_strategy(sample, scratch, _device(job, record, old), cluster)
    if not record:
        record = new_record(job, identity, entries, strategy, overwrite=True)
        record |= {"chosen": old.chosen or {}, "records_per_shard": None}
        record |= {APPENDS: digest.hexdigest(), "relabel": job.relabel}
        shutil.rmtree(scratch, ignore_errors=True)
        workspace.begin(record)
    for folder in (workspace.draft, workspace.shards):
        disk.make_folder(folder)
    rule = None
    if plan:
        rule = SkipRule(settings.runtime.max_skipped, plan).for_more(len(entries), old.skipped)
        rule.check_listed(plan)
    task = Task(settings, root, strategy, plan, workspace.shards, False, record["id"], None, rule)
    return task, sample


def _device(job: Job, record: dict[str, Any] | None, old: Manifest) -> str:
    """Pixels differ a little between devices, so `auto` stays on the CPU if that began it."""
    if job.device != "auto":
        return job.device
    return record["device"] if record else "cpu" if old.device == "cpu" else "auto"
