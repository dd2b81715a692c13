"""Putting finished shards together as a dataset. Every step can be done again after a crash."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from convert import text
from convert.columns import BoxColumn, ClassColumn, VectorColumn, count_each
from convert.errors import ConvertError, DamageError, log
from convert.fields import Bytes, Mask, Schema
from convert.formats import manifest
from convert.formats.caffe import datum
from convert.formats.manifest import Manifest, ShardEntry, class_counts
from convert.labels.lists.skipped import HEADER
from convert.output import attempts, checkpoint
from convert.output.destination import Destination
from convert.output.shard import skipped_rows
from convert.plan import split_numbers
from convert.report import dataset_warnings
from convert.run import copies
from convert.run.identity import without_local_paths
from convert.run.machine import Task
from convert.run.replaced import SplitRecord, keys_of
from convert.stats import RecordStats, mask_kind, nulls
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
            left_out = saved.stats.skipped_labels + saved.stats.dropped_labels
            labels[shard.split].update(count_each(label.main_classes[shard.order]) - left_out)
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
        bad, dropped = copies.separate(skipped, task.shards)
        files = {manifest.SKIPPED: [HEADER, bad], manifest.DROPPED: [copies.HEADER, dropped]}
    if task.hashes:
        files[manifest.SPLITS] = _split_record(task, task.hashes).encode()
    if (first := by_split[first_split]).sums is not None:
        content.channel_mean, content.channel_std = first.channel_statistics()
        files[manifest.MEAN] = [datum.mean_blob(first.sums / first.written)]
    for name, data in kind.side_files(entries, content, destination.out).items():
        files[name] = [data]
    destination.commit(content, files, settings.options["mean"])
    return content


def _as_stored(schema: Schema, total: RecordStats) -> Schema:
    """With what only the records could tell, such as the depth of the masks."""
    stored = Schema(schema)
    for name, field in schema.items():
        if isinstance(field, Bytes) and total.counts[nulls(name)]:
            stored[name] = Bytes(has_nulls=True)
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
        if not stats.written and stats.dropped:
            raise ConvertError(
                f"the split {name} would be empty, since a later split has a copy of each of its "
                "images. Remove the copies from the source, or try another --seed."
            )
        if not stats.written:
            images = text.count(stats.skipped, "image") + (f" of the split {name}" if name else "")
            if number == 0:
                raise ConvertError(f"none of the {images} could be converted.")
            log.warning(f"none of the {images} could be converted, so it is empty.")
