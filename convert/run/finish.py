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
from convert.output.workspace import Staging, put_file
from convert.plan import Shard
from convert.run.companions import write_companions
from convert.run.machine import Assignment
from convert.run.tally import Tally
from convert.system import disk

log = logging.getLogger("convert")
_BOX_WARNINGS = {
    "clipped": "reached past the edge of the image or of its crop, and were clipped",
    "dropped": "had no area inside the image or its crop, and were dropped",
    "rescaled": "were drawn on a larger or smaller copy of the image, and were scaled to it",
    "misframed": "come with an image size that is not the image's, and were left as they are",
}


def assemble(
    task: Assignment, staging: Staging, identity: dict[str, Any], overwrite: bool
) -> Manifest:
    job, shards, mean = task.job, task.shards, None
    with disk.writing(staging.folder):
        for shard in shards:
            saved = checkpoint.load(folder := staging.work(shard.index))
            if not saved.finished:
                raise DamageError(f"{text.show(folder / checkpoint.NAME)} has gone.")
            integrity.check(job, shard, saved, folder, staging.draft)
            integrity.collect(shard, saved, folder, staging.draft)
        content, first = _describe_run(job, shards, staging)
        _join_skipped(shards, staging)
        if job.mean is not None and first.sums is not None:
            mean = staging.drafted(job.mean), datum.mean_blob(first.sums / first.written)
            disk.replace(staging.draft / manifest.MEAN, mean[1])
            if mean[0].is_relative_to(staging.draft):
                put_file(*mean, overwrite=True)
        content |= write_companions(job, shards[0].entries, content, staging) | identity
        manifest.write(staging.draft, content)
        staging.publish(overwrite, resume.inputs(job), mean)
    return content


def _describe_run(job: Job, shards: list[Shard], staging: Staging) -> tuple[Manifest, Tally]:
    """The manifest, and the tally of the first split, from which the mean comes."""
    total, described, entries = Tally(), [], shards[0].entries
    tallies = {shard.split: Tally() for shard in shards}
    classes = {name: Counter[int]() for name in tallies}
    for shard in shards:
        state = checkpoint.load(staging.work(shard.index))
        assert state.finished is not None
        total.add(state.tally, pixels=False)
        tallies[shard.split].add(state.tally, pixels=shard.split == shards[0].split)
        if not entries.boxes:
            classes[shard.split] += _listed_labels(shard) - state.tally.skipped_labels
        split = {"split": shard.split} if shard.split else {}
        described.append(describe_shard(shard.path, state.tally, split | state.finished))
    _check_written(tallies)
    first = tallies[shards[0].split]
    content = describe(job.to, total, sum(classes.values(), Counter()), described)
    content |= first.channel_statistics()
    if job.split:
        content["splits"] = {
            name: {
                "written": tally.written,
                "skipped": tally.skipped,
                "class_counts": _class_counts(classes[name]),
            }
            for name, tally in tallies.items()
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


def _check_written(tallies: dict[str | None, Tally]) -> None:
    for number, (name, tally) in enumerate(tallies.items()):
        if not tally.written:
            images = text.count(tally.skipped, "image") + (f" of the split {name}" if name else "")
            if not number:
                raise ConvertError(f"none of the {images} could be converted.")
            log.warning(f"none of the {images} could be converted, so it is empty.")


def _report_boxes(total: Tally, origin: str) -> dict[str, int]:
    counts = {fate: total.counts[f"boxes_{fate}"] for fate in _BOX_WARNINGS}
    for fate, count in counts.items():
        if count:
            log.warning(f"{origin}: boxes that {_BOX_WARNINGS[fate]}: {count:,}.")
    return counts


def describe_shard(path: str, tally: Tally, finished: dict[str, Any]) -> dict[str, Any]:
    counts = {"written": tally.written, "skipped": tally.skipped}
    return {"path": path, **counts, "record_bytes": tally.record_bytes, **finished}


def describe(
    to: str, total: Tally, classes: dict[int, int], shards: list[dict[str, Any]]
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


def _join_skipped(shards: list[Shard], staging: Staging) -> None:
    with open(staging.draft / manifest.SKIPPED, "wb") as joined:
        joined.write(skipped.HEADER)
        for shard in shards:
            with open((folder := staging.work(shard.index)) / manifest.SKIPPED, "rb") as part:
                joined.write(part.read(checkpoint.load(folder).skipped_bytes))
    disk.sync(staging.draft / manifest.SKIPPED)
