"""The small files beside a dataset's records, with which its consumer finds and reads them."""

import logging
import os
from pathlib import PurePath
from typing import Any

from convert import text
from convert.entries import Entries
from convert.formats import labels, manifest, nntrainer
from convert.formats.caffe import prototxt
from convert.formats.manifest import Manifest
from convert.formats.sframe.writer import write_index
from convert.job import Job, fixed_shape
from convert.output.workspace import Workspace
from convert.system import disk

log = logging.getLogger("convert")


def write_companions(
    job: Job, entries: Entries, content: Manifest, workspace: Workspace
) -> Manifest:
    """Returns what they add to the manifest."""
    if entries.classes:
        disk.replace(workspace.draft / manifest.LABELS, labels.file_content(entries.classes))
    if job.to == "nntrainer":
        return {"sample": _write_ini(job, content, workspace)}
    splits: dict[str, list[dict[str, Any]]] = {}
    for shard in content["shards"]:
        splits.setdefault(shard.get("split", "."), []).append(shard)
    if job.to == "sframe":
        checksums = {}
        for folder, shards in splits.items():
            segments = {shard["file"]: shard["written"] for shard in shards}
            for name, checksum in write_index(workspace.draft / folder, entries, segments).items():
                checksums[os.fspath(PurePath(folder, name))] = checksum
        return {"index_files": checksums}
    for folder, shards in splits.items():
        if shards[0]["path"] != folder or "label_values" in content:
            _write_prototxt(job, folder, shards, workspace)
    return {}


def _write_ini(job: Job, content: Manifest, workspace: Workspace) -> dict[str, Any]:
    channels, height, width = (least for least, _ in content["shape"].values())
    values = content.get("label_values", 0)
    sample = nntrainer.describe_sample(job, (channels, height, width), values)
    files = [workspace.out / shard["file"] for shard in content["shards"]]
    disk.replace(workspace.draft / nntrainer.INI, nntrainer.ini(sample, files))
    if fixed_shape(job) is None:  # Otherwise the size was known, and judged, before the run.
        for shard in content["shards"]:
            size = nntrainer.sample_bytes(sample)
            nntrainer.warn_if_too_large(shard["file"], shard["written"], size)
    return sample


def _write_prototxt(
    job: Job, folder: str, shards: list[dict[str, Any]], workspace: Workspace
) -> None:
    if not (stores := [workspace.out / shard["path"] for shard in shards if shard["written"]]):
        return
    if empty := [shard["path"] for shard in shards if not shard["written"]]:
        log.warning(
            f"every image of {text.count(len(empty), 'shard')} was skipped, first {empty[0]}. "
            f"Caffe crashes on an empty store, so {prototxt.NAME} leaves those out."
        )
    mean = None if job.mean is None else workspace.out / manifest.MEAN
    layers = prototxt.data_layers(stores, job.to, mean, "labels_checksum" in shards[0])
    disk.replace(workspace.draft / folder / prototxt.NAME, layers)
