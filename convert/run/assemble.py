"""Putting finished shards together as a dataset. Every step can be done again after a crash."""

import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from convert import disk, text
from convert.errors import ConvertError
from convert.formats import checksum, datum, manifest, prototxt
from convert.formats.manifest import Manifest
from convert.job import Job
from convert.plan import Shard
from convert.run import checkpoint
from convert.run.shard import STORE
from convert.run.staging import Staging
from convert.run.tally import Tally
from convert.sources import skipped

log = logging.getLogger("convert")


def assemble(job: Job, shards: list[Shard], staging: Staging, identity: dict[str, Any]) -> Manifest:
    total, described = Tally(), []
    for shard in shards:
        state = checkpoint.load(staging.work(shard.index))
        assert state.finished is not None
        total.add(state.tally)
        described.append(describe_shard(shard.path, state.tally, state.finished))
    if not total.written:
        raise ConvertError(f"none of the {text.count(total.skipped, 'image')} could be converted.")
    labels, counts = np.unique(shards[0].entries.labels, return_counts=True)
    listed = zip(labels.tolist(), counts.tolist(), strict=True)
    classes = {label: count - total.skipped_labels[label] for label, count in listed}
    content = describe(job.to, total, classes, described) | identity

    with disk.writing(staging.draft):
        for shard in shards:
            _move_contents(staging.work(shard.index) / STORE, staging.draft / shard.path)
        _join_skipped(shards, staging)
        if job.mean is not None and total.sums is not None:
            disk.replace(staging.draft / manifest.MEAN, datum.mean_blob(total.sums / total.written))
            copy_mean(staging.draft, staging.drafted(job.mean))
        if shards[0].path != ".":
            _write_prototxt(job, described, staging)
        manifest.write(staging.draft, content)
        staging.publish()
    return content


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
        **total.channel_statistics(),
        "checksum_algorithm": checksum.ALGORITHM,
        "checksum": checksum.to_text(sum(int(shard["checksum"], 16) for shard in shards)),
        "shards": shards,
        "class_counts": {str(label): count for label, count in sorted(classes.items()) if count},
    }


def copy_mean(dataset: Path, target: Path) -> None:
    with disk.writing(target):
        disk.make_folder(target.parent)
        disk.replace(target, (dataset / manifest.MEAN).read_bytes())


def _move_contents(source: Path, target: Path) -> None:
    disk.make_folder(target)
    for path in source.iterdir():
        path.rename(target / path.name)
    disk.sync(target)


def _join_skipped(shards: list[Shard], staging: Staging) -> None:
    with open(staging.draft / manifest.SKIPPED, "wb") as joined:
        joined.write(skipped.HEADER)
        for shard in shards:
            with open(staging.work(shard.index) / manifest.SKIPPED, "rb") as part:
                shutil.copyfileobj(part, joined)
    disk.sync(staging.draft / manifest.SKIPPED)


def _write_prototxt(job: Job, shards: list[dict[str, Any]], staging: Staging) -> None:
    if empty := [shard["path"] for shard in shards if not shard["written"]]:
        log.warning(
            f"every image of {text.count(len(empty), 'shard')} was skipped, first {empty[0]}. "
            f"Caffe crashes on an empty store, so {prototxt.NAME} leaves those out."
        )
    stores = [staging.out / shard["path"] for shard in shards if shard["written"]]
    mean = None if job.mean is None else staging.out / manifest.MEAN
    disk.replace(staging.draft / prototxt.NAME, prototxt.data_layers(stores, job.to, mean))
