"""Putting finished shards together as a dataset. Every step can be done again after a crash."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.columns import BoxColumn, ClassColumn, VectorColumn, count_each
from convert.errors import ConvertError, DamageError, log
from convert.fields import Mask, Schema
from convert.formats import manifest
from convert.formats.caffe import datum
from convert.formats.manifest import Manifest, ShardEntry, class_counts
from convert.labels.lists.skipped import HEADER
from convert.options import flag
from convert.output import attempts, checkpoint
from convert.output.destination import Destination
from convert.output.shard import skipped_rows
from convert.plan import split_numbers
from convert.report import dataset_warnings
from convert.run import dropped
from convert.run.identity import without_local_paths
from convert.run.machine import Task
from convert.run.replaced import SplitRecord, keys_of
from convert.stats import DROPPED_BY, JOINED_CLASS, LEFT_CLASS, RecordStats, mask_kind
from convert.workers import held_out


def finish(task: Task, destination: Destination, record: dict[str, Any]) -> Manifest:
    """`record` is the run's job.json."""
    settings, entries, first_split = task.settings, task.shards[0].entries, task.shards[0].split
    kind, label = settings.format, entries.label
    total, described, skipped = RecordStats(), [], []
    by_split = defaultdict[str | None, RecordStats](RecordStats)
    labels = defaultdict[str | None, Counter[int]](Counter)
    for shard in task.shards:
        folder = attempts.current(task.home(shard))
        saved = checkpoint.load(folder)
        if not saved.finished:
            raise DamageError(f"{text.show(folder / checkpoint.NAME)} has gone.")
        task.check(shard, saved, folder)
        destination.add(kind, shard, saved, folder)
        described.append(ShardEntry.of(shard.path, shard.split, saved.stats, saved.finished))
        skipped.append(skipped_rows(folder, saved))
        total.add(saved.stats, pixels=False)
        by_split[shard.split].add(saved.stats, pixels=shard.split == first_split)
        if isinstance(label, ClassColumn | VectorColumn):
            labels[shard.split] += _as_labelled(label.main_classes[shard.order], saved.stats)
    _check_written(by_split)
    dataset_warnings.after_run(entries.origin, total)

    all_labels = sum(labels.values(), Counter[int]())
    content = replace(
        Manifest.of(
            kind.info.name, _as_stored(settings.schema, total), total, all_labels, described
        ),
        boxes=dataset_warnings.box_counts(total) if isinstance(label, BoxColumn) else None,
        chosen=record.get("chosen"),
        guessed=record.get("guessed"),
        settings=without_local_paths(record["settings"]),
        defaults_of=record.get("defaults_of"),
        source=record["list"],
        device=task.strategy.device,
        began_on=record.get("began_on"),
    )
    if first_split is not None:
        content.splits = {
            str(name): {
                "written": own.written,
                "skipped": own.skipped,
                "class_counts": class_counts(labels[name]),
            }
            | ({"dropped": own.dropped} if own.dropped else {})
            for name, own in by_split.items()
        }
    files = {manifest.SKIPPED: [HEADER, *skipped]}
    if total.dropped:
        bad, unwanted = dropped.separate(skipped, task.shards)
        files = {manifest.SKIPPED: [HEADER, bad], manifest.DROPPED: [dropped.HEADER, unwanted]}
    if task.hashes:
        files[manifest.SPLITS] = _split_record(task, task.hashes).encode()
    if (first := by_split[first_split]).sums is not None:
        content.channel_mean, content.channel_std = first.channel_statistics()
        files[manifest.MEAN] = [datum.mean_blob(first.sums / first.written)]
    for name, data in kind.side_files(entries, content, destination.out).items():
        files[name] = [data]
    destination.commit(content, files, settings.options["mean"])
    return content


def _as_labelled(listed: NDArray[np.int32], stats: RecordStats) -> Counter[int]:
    """A shard's records in each class."""
    left, joined = (
        Counter({int(label): count for label, count in stats.counted(kind).items()})
        for kind in (LEFT_CLASS, JOINED_CLASS)
    )
    return count_each(listed) + joined - left - stats.skipped_labels - stats.dropped_labels


def _as_stored(schema: Schema, total: RecordStats) -> Schema:
    """With the depth of the masks, which only the records could tell."""
    stored = Schema(schema)
    for name, field in schema.items():
        for bits, channels in product((8, 16), (1, 3, 4)):
            if (
                isinstance(field, Mask)
                and total.counts[mask_kind(name, bits, channels)] == total.written
            ):
                stored[name] = replace(field, bits=bits, channels=channels)
    return stored


def _split_record(task: Task, hashes: Path) -> SplitRecord:
    if (table := held_out.load(hashes, task.run_id)) is None:
        raise DamageError(f"{text.show(hashes)} has gone, or is damaged.")
    return SplitRecord(keys_of(task.shards[0].entries), split_numbers(task.shards), table[:2])


def _check_written(by_split: dict[str | None, RecordStats]) -> None:
    """Only the first split must have records."""
    for number, (name, stats) in enumerate(by_split.items()):
        if stats.written:
            continue
        options, of_split = stats.counted(DROPPED_BY), f" of the split {name}" if name else ""
        if stats.dropped and not options:
            raise ConvertError(
                f"the split {name} would be empty, since a later split has a copy of each of its "
                "images. Remove the copies from the source, or try another --seed."
            )
        images = text.count(stats.done, "image") + of_split
        outcome = f"pass {' and '.join(map(flag, options))}" if options else "could be converted"
        if number == 0:
            raise ConvertError(f"none of the {images} {outcome}.")
        log.warning(f"none of the {images} {outcome}, so it is empty.")
