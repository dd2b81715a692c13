"""Copying the records of several Caffe stores into one, without decoding them."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

from convert import catalog, formats, text
from convert.catalog import check_ending
from convert.dataset.checks import expectations, mismatch
from convert.dataset.classes import UNLABELLED, join
from convert.dataset.find import DatasetInfo, find_each, unreadable
from convert.entries import MAX_IMAGES
from convert.errors import BadImageError, ConvertError, UsageError, collected, explained
from convert.fields import Class, Label, Schema, Vector
from convert.formats import manifest
from convert.formats.caffe import datum, prototxt
from convert.formats.caffe.format import Caffe
from convert.formats.caffe.leveldb import LevelDbReader
from convert.formats.caffe.lmdb_tree import MAX_KEY_SIZE, Tree
from convert.formats.caffe.writer import CaffeWriter
from convert.formats.checksum import Expected, Sum, of_records
from convert.formats.manifest import Manifest, ShardEntry, Store
from convert.formats.record import Image
from convert.output.destination import LocalFolder
from convert.output.workspace import Workspace
from convert.paths import PathLike, local_path
from convert.picture import Shape
from convert.report.dataset_warnings import ShapeWatch
from convert.report.progress import Progress
from convert.report.result import Result, make_result
from convert.settings import ImagePolicy
from convert.stats import RecordStats, extremes
from convert.system import disk, resources

_BATCH_BYTES, _BATCH_RECORDS = 4 << 20, 1024


class _Input(NamedTuple):
    dataset: DatasetInfo
    store: Store
    records: int
    new_labels: Mapping[int, int]
    """The labels that change, so that all inputs number their classes alike."""


@explained()
def merge(
    inputs: Sequence[PathLike],
    out: PathLike,
    *,
    to: str = catalog.DEFAULT,
    overwrite: bool = False,
    progress: bool = False,
) -> Result:
    """Copy the records of Caffe stores, or of our shards, into one store without decoding."""
    started = time.monotonic()
    resources.fill_standard_descriptors()
    if to not in catalog.MERGEABLE:
        raise UsageError(f"--to is {to!r}. Choose from {', '.join(catalog.MERGEABLE)}.")
    if isinstance(inputs, str | os.PathLike) or not (paths := list(inputs)):
        raise UsageError("merge needs a list of one or more inputs.")
    out, kind = local_path("OUT", out), cast(Caffe, formats.get(to))
    check_ending(out, to)
    datasets = list(find_each(paths))
    classes, new_labels = _joined_classes(datasets)
    found = [one for info in datasets for one in _inputs(info, new_labels[info.folder])]
    if not 0 < (total := sum(one.records for one in found)) <= MAX_IMAGES:
        raise ConvertError(f"the inputs hold {total:,} records; a store holds 1 to {MAX_IMAGES:,}.")
    paired = [one.store.path for one in found if one.store.labels]
    if paired and (lone := [one.store.path for one in found if not one.store.labels]):
        raise ConvertError(
            f"{text.show(paired[0])} has a store of labels and {text.show(lone[0])} "
            "has none, so the merged labels would be out of step."
        )
    with collected() as warnings, Workspace(out) as workspace:
        if workspace.is_unfinished() and not overwrite:
            raise ConvertError(f"a run left {workspace.shown} unfinished. --overwrite discards it.")
        stores = [one.store.path for one in found]
        sources = [info.path for info in datasets] + stores
        (destination := LocalFolder(workspace, overwrite, sources)).check()
        workspace.begin(None)
        size = sum(file.stat().st_blocks * 512 for store in stores for file in store.rglob("*"))
        if lack := disk.lack_of_room(workspace.out.parent, "the output needs", size, doubt=1.1):
            raise ConvertError(lack)
        with Progress(total, 0, progress) as shown, disk.writing(workspace.draft):
            content = _copy(found, workspace.draft, kind, shown)
            label: Label | None = Class(classes)
            if paired:
                folder = workspace.draft / manifest.LABEL_STORE
                label = Vector(classes, _copy_labels(found, folder, kind, content))
            files = _carry_over(found, content)
            content.merged_from = [text.show(Path(os.path.abspath(path)).name) for path in paths]
            if not any(info.is_labelled for info in datasets):
                label, content.class_counts = None, {}
            content.schema = Schema.of(ImagePolicy(), label, {})
            files |= prototxt.files(content, workspace.out)
            destination.commit(content, {name: [data] for name, data in files.items()})
    figures = {"bytes_read": content.record_bytes}
    return make_result(out, content, time.monotonic() - started, warnings, figures)


def _inputs(info: DatasetInfo, new_labels: Mapping[int, int]) -> Iterator[_Input]:
    path = info.path
    if info.format.name not in catalog.MERGEABLE:
        raise ConvertError(
            f"{text.show(path)} has the format {info.format.name}, and merge joins LMDBs and "
            "LevelDBs. convert imageset can make one of it."
        )
    if len(splits := info.splits) > 1:
        raise ConvertError(
            f"{text.show(path)} has the splits {', '.join(splits)}, which merging would mix. "
            f"Name one, such as {text.show(info.path / splits[0])}."
        )
    for store in info.stores:
        if (records := store.written) is None:
            with _reading(info, store.path) as reader:
                records = len(reader)
        yield _Input(info, store, records, new_labels)


@contextlib.contextmanager
def _reading(dataset: DatasetInfo, store: Path) -> Iterator[Tree | LevelDbReader]:
    kind = cast(Caffe, formats.get(dataset.format.name))
    try:
        with contextlib.closing(kind.open_store(store)) as reader:
            yield reader
    except (ValueError, OSError) as error:
        raise unreadable(store, error) from None


def _keeps_keys(inputs: list[_Input]) -> bool:
    """Whether the keys are already in order: one store, or one split's shards in order."""
    stores = [one.store.path for one in inputs]
    one_split = len({(one.dataset.folder, one.store.split) for one in inputs}) == 1
    in_order = bool(inputs[0].dataset.manifest) and one_split and stores == sorted(set(stores))
    return len(inputs) == 1 or in_order


def _copy(
    inputs: list[_Input], folder: Path, kind: Caffe, progress: Progress, of_labels: bool = False
) -> Manifest:
    """Copy the stores of images, or else the stores of labels beside them."""
    stats, classes, keeps_keys = RecordStats(), Counter[int](), _keeps_keys(inputs)
    with contextlib.closing(CaffeWriter(kind.backend, folder, None)) as writer:
        for one in inputs:
            images, *labels = expectations(one.store)
            expected = (labels[0] if of_labels else images)._replace(records=one.records)
            for keys, values in _batches(one.dataset, expected):
                for at, key in enumerate(keys):
                    label, shape = _label_and_shape(expected.path, key, values[at])
                    if label in one.new_labels:
                        label = one.new_labels[label]
                        values[at] = datum.relabelled(values[at], label)
                    classes[label] += 1
                    if shape not in stats.shapes:
                        where = f"{text.show(expected.path)}: {text.show(key)}"
                        stats.shapes = extremes(stats.shapes | {shape: where})
                if not keeps_keys:
                    names = enumerate(map(datum.key_name, keys), stats.written)
                    keys = [datum.key(number, name)[:MAX_KEY_SIZE] for number, name in names]
                writer.put(keys, values)
                stats.add(RecordStats(len(keys), sum(map(len, values))))
                progress.update(stats.written, 0, stats.record_bytes)
        shard = ShardEntry.of(".", None, stats, writer.finish())
    ShapeWatch(kind.info, ImagePolicy()).check(stats.shapes)
    return Manifest.of(kind.info.name, Schema(), stats, classes, [shard])


def _copy_labels(inputs: list[_Input], folder: Path, kind: Caffe, content: Manifest) -> int:
    """Returns how many each image has."""
    disk.make_folder(folder)
    copied = _copy(inputs, folder, kind, Progress(0, 0, False), of_labels=True)
    fewest, most = copied.shape["channels"]
    if fewest != most:
        raise ConvertError(f"some inputs have {fewest} labels for each image, and some {most}.")
    content.shards[0].labels_checksum = copied.checksum
    return most


def _batches(
    dataset: DatasetInfo, expected: Expected
) -> Iterator[tuple[list[bytes], list[memoryview]]]:
    keys, values, size, count, total = list[bytes](), list[memoryview](), 0, 0, 0
    with _reading(dataset, expected.path) as store:
        for key, value in store.items():
            if size >= _BATCH_BYTES or len(keys) >= _BATCH_RECORDS:
                yield keys, values
                keys, values, size = [], [], 0
            keys.append(key)
            values.append(memoryview(bytes(value)))
            size, count, total = size + len(value), count + 1, total + of_records([key], [value])
    if fault := mismatch(expected, [Sum(count, total, 0)]):
        raise ConvertError(f"{text.show(expected.path)} is damaged: {fault}.")
    yield keys, values


def _label_and_shape(store: Path, key: bytes, value: memoryview) -> tuple[int, Shape]:
    try:
        record = datum.parse(value)
        return record.label, Image(record.data).shape() if record.encoded else record.shape
    except (ValueError, BadImageError) as error:
        raise ConvertError(f"{text.show(store)}: record {text.show(key)}: {error}.") from None


def _carry_over(inputs: list[_Input], content: Manifest) -> dict[str, bytes]:
    """If all shards of a dataset or split are merged, its mean and skipped list still hold."""
    first = inputs[0]
    folder, source, split = first.dataset.folder, first.dataset.manifest, first.store.split
    shards = source.by_folder()[split or "."] if source and _keeps_keys(inputs) else []
    if not source or sum(shard.written for shard in shards) != content.written:
        return {}
    names = []
    if split == source.shards[0].split:
        names.append(manifest.MEAN)
        content.channel_mean, content.channel_std = source.channel_mean, source.channel_std
    if not split:  # One skipped list serves all the splits.
        names.append(manifest.SKIPPED)
        content.skipped = source.skipped
    return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}


def _joined_classes(
    datasets: list[DatasetInfo],
) -> tuple[tuple[str, ...], dict[Path, dict[int, int]]]:
    """The classes of all inputs, and for each dataset's folder the labels that must change."""
    unique = {info.folder: info for info in datasets}
    labelled = [info for info in unique.values() if info.is_labelled]
    named = [info for info in labelled if info.classes]
    classes = join([info.classes or () for info in named])
    number_of = {name: number for number, name in enumerate(classes)}
    # The Datums of an input without labels hold 0, which must not count as a class.
    changes = dict.fromkeys(unique, {0: UNLABELLED} if labelled else {})
    for info in labelled:
        moves = enumerate(number_of[name] for name in info.classes or ())
        changes[info.folder] = {old: new for old, new in moves if old != new}
    plain = [info for info in labelled if not info.classes]
    several = [info for info in labelled if info.stores[0].labels]
    if (moved := [info for info in named if changes[info.folder]]) and (fixed := plain or several):
        why = "has labels without names" if plain else "has several labels for each image"
        raise ConvertError(
            f"{text.show(moved[0].path)} numbers its classes differently from another input. They "
            f"cannot be joined by name, as {text.show(fixed[0].path)} {why}. Convert all inputs "
            "with the same --classes."
        )
    return () if plain else classes, changes
