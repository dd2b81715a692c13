"""Putting finished shards together as a dataset. Every step can be done again after a crash."""

import logging
from collections import Counter
from typing import Any

import numpy as np

from convert import text
from convert.errors import ConvertError, DamageError
from convert.formats import checksum, manifest
from convert.formats.caffe import datum
from convert.formats.manifest import Manifest
from convert.job import Job
from convert.labels import skipped
from convert.output import checkpoint, integrity, resume
from convert.output.workspace import Workspace, put_file
from convert.plan import Shard
from convert.run.companions import write_companions
from convert.run.machine import Task
from convert.run.tally import RecordStats
from convert.system import disk

log = logging.getLogger("convert")
_BOX_WARNINGS = {
    "clipped": "reached past the edge of the image or of its crop, and were clipped",
    "dropped": "had no area inside the image or its crop, and were dropped",
    "rescaled": "were drawn on a larger or smaller copy of the image, and were scaled to it",
    "misframed": "come with an image size that is not the image's, and were left as they are",
}


def assemble(
    task: Task, workspace: Workspace, identity: dict[str, Any], overwrite: bool
) -> Manifest:
    job, shards, mean = task.job, task.shards, None
    with disk.writing(workspace.folder):
        for shard in shards:
            saved = checkpoint.load(folder := workspace.work(shard.index))
            if not saved.finished:
                raise DamageError(f"{text.show(folder / checkpoint.NAME)} has gone.")
            integrity.check(job, shard, saved, folder, workspace.draft)
            integrity.collect(shard, saved, folder, workspace.draft)
        content, first = _describe_run(job, shards, workspace)
        _join_skipped(shards, workspace)
        if job.mean is not None and first.sums is not None:
            mean = workspace.drafted(job.mean), datum.mean_blob(first.sums / first.written)
            disk.replace(workspace.draft / manifest.MEAN, mean[1])
            if mean[0].is_relative_to(workspace.draft):
                put_file(*mean, overwrite=True)
        content |= write_companions(job, shards[0].entries, content, workspace) | identity
        manifest.write(workspace.draft, content)
        workspace.publish(overwrite, resume.inputs(job), mean)
    return content


def _describe_run(
    job: Job, shards: list[Shard], workspace: Workspace
) -> tuple[Manifest, RecordStats]:
    """The manifest, and the stats of the first split, from which the mean comes."""
    total, described, entries = RecordStats(), [], shards[0].entries
    by_split = {shard.split: RecordStats() for shard in shards}
    classes = {name: Counter[int]() for name in by_split}
    for shard in shards:
        state = checkpoint.load(workspace.work(shard.index))
        assert state.finished is not None
        total.add(state.stats, pixels=False)
        by_split[shard.split].add(state.stats, pixels=shard.split == shards[0].split)
        if not entries.boxes:
            classes[shard.split] += _listed_labels(shard) - state.stats.skipped_labels
        split = {"split": shard.split} if shard.split else {}
        described.append(describe_shard(shard.path, state.stats, split | state.finished))
    _check_written(by_split)
    first = by_split[shards[0].split]
    content = describe(job.to, total, sum(classes.values(), Counter()), described)
    content |= first.channel_statistics()
    if job.split:
        content["splits"] = {
            name: {
                "written": stats.written,
                "skipped": stats.skipped,
                "class_counts": _class_counts(classes[name]),
            }
            for name, stats in by_split.items()
        }
    if entries.classes:
        content["classes"] = list(entries.classes)
    if entries.values is not None:
        content["label_values"] = entries.values.shape[1]
    if entries.boxes:
        content["boxes"] = _report_boxes(total, entries.origin)
    return content, first


def _listed_labels(shard: Shard) -> Counter[int]:
    labels, counts = np.unique(shard.entries.labels[shard.order], return_counts=True)
    return Counter(dict(zip(labels.tolist(), counts.tolist(), strict=True)))


def _check_written(by_split: dict[str | None, RecordStats]) -> None:
    for number, (name, stats) in enumerate(by_split.items()):
        if not stats.written:
            images = text.count(stats.skipped, "image") + (f" of the split {name}" if name else "")
            if not number:
                raise ConvertError(f"none of the {images} could be converted.")
            log.warning(f"none of the {images} could be converted, so it is empty.")


def _report_boxes(total: RecordStats, origin: str) -> dict[str, int]:
    counts = {fate: total.counts[f"boxes_{fate}"] for fate in _BOX_WARNINGS}
    for fate, count in counts.items():
        if count:
            log.warning(f"{origin}: boxes that {_BOX_WARNINGS[fate]}: {count:,}.")
    return counts


def describe_shard(path: str, stats: RecordStats, finished: dict[str, Any]) -> dict[str, Any]:
    counts = {"written": stats.written, "skipped": stats.skipped}
    return {"path": path, **counts, "record_bytes": stats.record_bytes, **finished}


def describe(
    to: str, total: RecordStats, classes: dict[int, int], shards: list[dict[str, Any]]
) -> Manifest:
    return {
        "format": to,
        "written": total.written,
        "skipped": total.skipped,
        "record_bytes": total.record_bytes,
        "shape": total.shape_ranges(),
        "checksum_algorithm": checksum.ALGORITHM,
        "checksum": checksum.to_text(sum(int(shard["checksum"], 16) for shard in shards)),
        "shards": shards,
        "class_counts": _class_counts(classes),
    }


def _class_counts(classes: dict[int, int]) -> dict[str, int]:
    return {str(label): count for label, count in sorted(classes.items())}


def _join_skipped(shards: list[Shard], workspace: Workspace) -> None:
    with open(workspace.draft / manifest.SKIPPED, "wb") as joined:
        joined.write(skipped.HEADER)
        for shard in shards:
            with open((folder := workspace.work(shard.index)) / manifest.SKIPPED, "rb") as part:
                joined.write(part.read(checkpoint.load(folder).skipped_bytes))
    disk.sync(workspace.draft / manifest.SKIPPED)
