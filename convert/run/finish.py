"""Putting finished shards together as a dataset. Every step can be done again after a crash."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from convert import formats, text
from convert.errors import ConvertError, DamageError, log
from convert.formats import manifest
from convert.formats.caffe import datum
from convert.formats.manifest import Manifest, ShardEntry, class_counts
from convert.labels.skipped import HEADER
from convert.output import attempts, checkpoint
from convert.output.destination import Destination
from convert.output.shard import skipped_rows
from convert.report import notices
from convert.run.machine import Task
from convert.stats import RecordStats


def finish(task: Task, destination: Destination, identity: dict[str, Any]) -> Manifest:
    job, entries, first_split = task.job, task.shards[0].entries, task.shards[0].split
    kind = formats.get(job.to)
    total, described, skipped = RecordStats(), [], [HEADER]
    by_split, labels = (
        defaultdict[str | None, RecordStats](RecordStats),
        defaultdict[str | None, Counter[int]](Counter),
    )
    for shard in task.shards:
        saved = checkpoint.load(folder := attempts.current(task.home(shard)))
        if not saved.finished:
            raise DamageError(f"{text.show(folder / checkpoint.NAME)} has gone.")
        task.check(shard, saved, folder)
        destination.add(kind, shard, saved, folder)
        described.append(ShardEntry.of(shard.path, shard.split, saved.stats, saved.finished))
        skipped.append(skipped_rows(folder, saved))
        total.add(saved.stats, pixels=False)
        by_split[shard.split].add(saved.stats, pixels=shard.split == first_split)
        if not entries.boxes:
            listed = zip(*np.unique(entries.labels[shard.order], return_counts=True), strict=True)
            labels[shard.split] += (
                Counter({int(label): int(n) for label, n in listed}) - saved.stats.skipped_labels
            )
    _check_written(by_split)
    notices.warn(job, entries, total)

    content = Manifest.of(job.to, total, sum(labels.values(), Counter()), described)
    content.classes, content.label_values = (
        list(entries.classes or ()) or None,
        entries.label_values or None,
    )
    content.boxes = notices.box_counts(total) if entries.boxes else None
    content.settings, content.source, content.device = (
        identity["settings"],
        identity["list"],
        task.strategy.device,
    )
    content.began_on = identity["began_on"]
    content.columns = {title: column.kind for title, column in entries.columns.items()} or None
    if first_split is not None:
        content.splits = {
            str(name): {
                "written": own.written,
                "skipped": own.skipped,
                "class_counts": class_counts(labels[name]),
            }
            for name, own in by_split.items()
        }
    files = {manifest.SKIPPED: skipped}
    if (first := by_split[first_split]).sums is not None:
        content.channel_mean, content.channel_std = first.channel_statistics()
        files[manifest.MEAN] = [datum.mean_blob(first.sums / first.written)]
    own_files = kind.side_files(job, entries, content, destination.out)
    destination.commit(
        content, files | {name: [data] for name, data in own_files.items()}, job.mean
    )
    return content


def _check_written(by_split: dict[str | None, RecordStats]) -> None:
    for number, (name, stats) in enumerate(by_split.items()):
        if not stats.written:
            images = text.count(stats.skipped, "image") + (f" of the split {name}" if name else "")
            if not number:
                raise ConvertError(f"none of the {images} could be converted.")
            log.warning(f"none of the {images} could be converted, so it is empty.")
