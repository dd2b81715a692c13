"""Copying the records of several stores into one, without decoding them."""

import contextlib
import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from convert import text
from convert.dataset.find import CAFFE, find, unreadable
from convert.entries import MAX_IMAGES
from convert.errors import BadImageError, ConvertError, UsageError
from convert.formats import checksum, labels, manifest, stores
from convert.formats.base import Image
from convert.formats.caffe import datum, prototxt
from convert.formats.caffe.leveldb import LevelDbReader
from convert.formats.caffe.lmdb_tree import Tree
from convert.formats.caffe.writer import LABELS, CaffeWriter
from convert.formats.manifest import Manifest
from convert.job import PathLike, expand_home, local_path
from convert.output.workspace import Workspace
from convert.picture import Shape
from convert.report import advice
from convert.report.progress import Progress
from convert.report.result import Result, make_result
from convert.run.finish import describe, describe_shard
from convert.run.tally import RecordStats, extremes
from convert.system import disk, resources

_BATCH_BYTES, _BATCH_RECORDS = 4 << 20, 1024
log = logging.getLogger("convert")


@dataclass(frozen=True)
class _Input:
    store: Path
    backend: str
    records: int
    dataset: Path | None = None
    """The folder with its manifest, if it is one of ours."""
    checksum: str | None = None
    split: str | None = None
    labels: Path | None = None
    labels_checksum: str | None = None


def merge_stores(
    paths: Sequence[PathLike], out: PathLike, to: str, overwrite: bool, show_progress: bool
) -> Result:
    started = time.monotonic()
    if to not in CAFFE:
        raise UsageError(f"--to is {to!r}. Choose from {', '.join(CAFFE)}.")
    if isinstance(paths, str | os.PathLike) or not (paths := list(paths)):
        raise UsageError("merge needs a list of one or more inputs.")
    resources.fill_standard_descriptors()
    out = local_path("OUT", out)
    stores.check_library(to)
    inputs = [found for path in paths for found in _find(path)]
    total = sum(found.records for found in inputs)
    if not 0 < total <= MAX_IMAGES:
        raise ConvertError(f"the inputs hold {total:,} records; a store holds 1 to {MAX_IMAGES:,}.")
    with advice.collected() as warnings, Workspace(out) as workspace:
        if workspace.is_unfinished() and not overwrite:
            raise ConvertError(f"a run left {workspace.shown} unfinished. --overwrite discards it.")
        sources = [*expand_home(paths), *(found.store for found in inputs)]
        workspace.check_replaceable(overwrite, sources)
        workspace.begin(None)
        _check_space(inputs, workspace)
        label_inputs, keep_keys = _label_stores(inputs), _keeps_keys(inputs)
        with Progress(total, 0, show_progress) as progress, disk.writing(workspace.draft):
            content = _copy(inputs, workspace.draft, to, keep_keys, progress)
            content |= _carry_over(inputs, workspace.draft, total)
            content |= _class_names(inputs, workspace.draft)
            if label_inputs:
                _copy_labels(label_inputs, workspace, to, keep_keys, content)
            manifest.write(
                workspace.draft, content | {"merged_from": [text.show(p) for p in paths]}
            )
            workspace.publish(overwrite, sources)
    figures = {"bytes_read": content["record_bytes"]}
    return make_result(out, content, time.monotonic() - started, warnings, figures)


def _find(path: PathLike) -> Iterator[_Input]:
    info = find(path)
    if info.format not in CAFFE:
        raise ConvertError(
            f"{text.show(path)} has the format {info.format}, and merge joins LMDBs and "
            "LevelDBs. convert imageset can make one of it."
        )
    if len(splits := list(dict.fromkeys(store.split or "" for store in info.stores))) > 1:
        raise ConvertError(
            f"{text.show(path)} has the splits {', '.join(splits)}, which merging would mix. "
            f"Name one, such as {text.show(info.path / splits[0])}."
        )
    for store in info.stores:
        if (records := store.written) is None:
            with _reading(store.path, info.format) as reader:
                records = len(reader)
        shard = store.shard or {}
        yield _Input(
            store.path,
            info.format,
            records,
            dataset=info.folder if info.manifest else None,
            checksum=shard.get("checksum"),
            split=store.split,
            labels=store.labels,
            labels_checksum=shard.get("labels_checksum"),
        )


@contextlib.contextmanager
def _reading(store: Path, backend: str) -> Iterator[Tree | LevelDbReader]:
    try:
        reader = Tree(store) if backend == "lmdb" else LevelDbReader(store)
        with contextlib.closing(reader):
            yield reader
    except (ValueError, OSError) as error:
        raise unreadable(store, error) from None


def _label_stores(inputs: list[_Input]) -> list[_Input]:
    """The second store of each input, or nothing if they have only one label for each image."""
    paired = [found for found in inputs if found.labels]
    if paired and (lone := [found for found in inputs if not found.labels]):
        raise ConvertError(
            f"{text.show(paired[0].store)} has a store of labels and {text.show(lone[0].store)} "
            "has none, so the merged labels would be out of step."
        )
    return [replace(i, store=i.labels, checksum=i.labels_checksum) for i in inputs if i.labels]


def _check_space(inputs: list[_Input], workspace: Workspace) -> None:
    files = [file for found in inputs for file in found.store.rglob("*")]
    needed, free = sum(f.stat().st_blocks * 512 for f in files), disk.free_bytes(workspace.folder)
    if needed > free * 1.1:
        raise ConvertError(
            f"the output needs about {text.size(needed)}, but {text.show(workspace.out.parent)} "
            f"has {text.size(free)} free."
        )


def _keeps_keys(inputs: list[_Input]) -> bool:
    """Whether the keys already rise throughout: one store, or one split's shards in order."""
    stores = [found.store for found in inputs]
    one_dataset = inputs[0].dataset and len({(found.dataset, found.split) for found in inputs}) == 1
    return len(inputs) == 1 or bool(one_dataset and stores == sorted(set(stores)))


def _copy(
    inputs: list[_Input], folder: Path, to: str, keep_keys: bool, progress: Progress | None
) -> Manifest:
    stats, classes = RecordStats(), Counter[int]()
    with contextlib.closing(CaffeWriter(folder, to, None)) as writer:
        for found in inputs:
            for keys, values in _batches(found):
                for key, value in zip(keys, values, strict=True):
                    label, shape = _look_at(found.store, key, value)
                    classes[label] += 1
                    if shape not in stats.shapes:
                        where = f"{text.show(found.store)}: {text.show(key)}"
                        stats.shapes = extremes(stats.shapes | {shape: where})
                if not keep_keys:
                    names = enumerate(map(datum.key_name, keys), stats.written)
                    keys = [datum.key(number, name)[:511] for number, name in names]
                if not writer.has_room(values):
                    writer.checkpoint()
                writer.put(keys, values)
                stats.written += len(keys)
                stats.record_bytes += sum(map(len, values))
                if progress:
                    progress.update(stats.written, 0, stats.record_bytes)
        shard = describe_shard(".", stats, writer.finish())
    advice.ShapeWatch(None).check(stats.shapes)
    return describe(to, stats, classes, [shard])


def _copy_labels(
    inputs: list[_Input], workspace: Workspace, to: str, keep_keys: bool, content: Manifest
) -> None:
    disk.make_folder(workspace.draft / LABELS)
    copied = _copy(inputs, workspace.draft / LABELS, to, keep_keys, None)
    fewest, most = copied["shape"]["channels"]
    if fewest != most:
        raise ConvertError(f"some inputs have {fewest} labels for each image, and some {most}.")
    content["label_values"], content["shards"][0]["labels_checksum"] = most, copied["checksum"]
    mean = workspace.out / manifest.MEAN if "channel_mean" in content else None
    layers = prototxt.data_layers([workspace.out], to, mean, label_stores=True)
    disk.replace(workspace.draft / prototxt.NAME, layers)


def _batches(found: _Input) -> Iterator[tuple[list[bytes], list[memoryview]]]:
    total, size, count = 0, 0, 0
    keys: list[bytes] = []
    values: list[memoryview] = []
    with _reading(found.store, found.backend) as store:
        for key, value in store.items():
            if size >= _BATCH_BYTES or len(keys) >= _BATCH_RECORDS:
                yield keys, values
                keys, values, size = [], [], 0
            keys.append(key)
            values.append(memoryview(bytes(value)))
            size, count = size + len(value), count + 1
            total += checksum.of_records([key], [value])
    if found.checksum not in (None, checksum.to_text(total)):
        raise ConvertError(f"{text.show(found.store)} is damaged: its checksum has changed.")
    if count != found.records:
        raise ConvertError(
            f"{text.show(found.store)} has {text.count(count, 'record')}, not {found.records:,}."
        )
    yield keys, values


def _look_at(store: Path, key: bytes, value: memoryview) -> tuple[int, Shape]:
    try:
        record = datum.parse(value)
        return record.label, Image(record.data).shape() if record.encoded else record.shape
    except (ValueError, BadImageError) as error:
        raise ConvertError(f"{text.show(store)}: record {text.show(key)}: {error}.") from None


def _carry_over(inputs: list[_Input], folder: Path, total: int) -> dict[str, Any]:
    """All the shards of a dataset, or of a split, keep what was known of that whole."""
    dataset, split = inputs[0].dataset, inputs[0].split
    source = manifest.read(dataset) if dataset and _keeps_keys(inputs) else None
    if not dataset or not source:
        return {}
    if (source["splits"][split] if split else source)["written"] != total:
        return {}
    files: list[str] = []
    kept: list[str] = []
    if split == source["shards"][0].get("split"):
        files, kept = [manifest.MEAN], ["channel_mean", "channel_std"]
    if not split:  # One skipped list serves all the splits.
        files, kept = [*files, manifest.SKIPPED], [*kept, "skipped"]
    for name in files:
        if (dataset / name).exists():
            disk.sync(Path(shutil.copyfile(dataset / name, folder / name)))
    return {name: source[name] for name in kept if name in source}


def _class_names(inputs: list[_Input], folder: Path) -> dict[str, Any]:
    datasets = dict.fromkeys(found.dataset for found in inputs)
    sources = [(dataset and manifest.read(dataset)) or {} for dataset in datasets]
    named = {tuple(source.get("classes", ())) for source in sources}
    if len(named - {()}) > 1:
        log.warning(
            "the inputs number their classes differently, and merge keeps each record's number. "
            "Convert them with the same --classes to make them agree."
        )
    if len(named) > 1 or not (classes := named.pop()):
        return {}
    disk.replace(folder / manifest.LABELS, labels.file_content(classes))
    return {"classes": list(classes)}
