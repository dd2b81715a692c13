"""Copying the records of several Caffe stores into one, without decoding them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, cast

from convert import formats, text
from convert.dataset.checks import expectations
from convert.dataset.classes import UNLABELLED, join
from convert.dataset.find import DatasetInfo
from convert.dataset.records import Records
from convert.errors import BadImageError, ConvertError
from convert.fields import Class, Schema, Vector
from convert.formats import manifest
from convert.formats.base import Format, State
from convert.formats.caffe import datum, prototxt
from convert.formats.caffe.format import Caffe
from convert.formats.caffe.lmdb_tree import MAX_KEY_SIZE
from convert.formats.caffe.writer import CaffeWriter
from convert.formats.manifest import Manifest, ShardEntry, Store
from convert.formats.record import Image
from convert.output.rewrite import datum_batches
from convert.output.workspace import Workspace
from convert.picture import Shape
from convert.report.dataset_warnings import ShapeWatch
from convert.report.progress import Progress
from convert.run.tally import Tally
from convert.settings import ImagePolicy
from convert.stats import RecordStats, extremes


class _Input(NamedTuple):
    dataset: DatasetInfo
    store: Store
    records: int
    new_labels: Mapping[int, int]
    """The labels that change, so that all inputs number their classes alike."""


class Merge:
    """Each split becomes one store."""

    def __init__(self, kind: Format, splits: Mapping[str | None, list[DatasetInfo]]) -> None:
        self._kind, datasets = cast(Caffe, kind), list(chain(*splits.values()))
        self._classes, new_labels = _joined_classes(datasets)
        self._splits = {
            name: [one for info in own for one in _inputs(info, new_labels[info.folder])]
            for name, own in splits.items()
        }
        found = list(chain(*self._splits.values()))
        self.records = sum(one.records for one in found)
        self._is_labelled = any(info.is_labelled for info in datasets)
        self._paired = [one.store.path for one in found if one.store.labels]
        if self._paired and (lone := [one.store.path for one in found if not one.store.labels]):
            raise ConvertError(
                f"{text.show(self._paired[0])} has a store of labels and {text.show(lone[0])} "
                "has none, so the merged labels would be out of step."
            )

    def write(
        self, workspace: Workspace, progress: Progress
    ) -> tuple[Manifest, dict[str, list[bytes]]]:
        tally, kind, lengths = Tally(), self._kind, set[int]()
        for split, inputs in self._splits.items():
            folder, done = workspace.draft / (split or ""), tally.total()
            stats, labels, state = _copy(inputs, folder, kind, partial(_show, progress, done))
            if self._paired:
                own, _, pair = _copy(
                    inputs, folder / manifest.LABEL_STORE, kind, lambda _: None, True
                )
                state["labels_checksum"] = pair["checksum"]
                lengths.update(channels for channels, _, _ in own.shapes)
            tally.shards.append(ShardEntry.of(split or ".", split, stats, state))
            tally.stats[split], tally.labels[split] = (
                stats,
                labels if self._is_labelled else Counter(),
            )
        if len(lengths) > 1:
            fewest, most = min(lengths), max(lengths)
            raise ConvertError(f"some inputs have {fewest} labels for each image, and some {most}.")
        ShapeWatch(kind.info, ImagePolicy()).check(tally.total().shapes)
        label = Vector(self._classes, lengths.pop()) if lengths else Class(self._classes)
        schema = Schema.of(ImagePolicy(), label if self._is_labelled else None, {})
        content = tally.as_manifest(kind.info.name, schema)
        files = _carry_over(self._splits[None], content) if None in self._splits else {}
        files |= prototxt.files(content, workspace.publisher.dataset)
        return content, {name: [data] for name, data in files.items()}


def _show(progress: Progress, before: RecordStats, now: RecordStats) -> None:
    progress.update(before.written + now.written, 0, before.record_bytes + now.record_bytes)


def _inputs(info: DatasetInfo, new_labels: Mapping[int, int]) -> Iterator[_Input]:
    for store in info.stores:
        records = store.written
        if records is None:
            with contextlib.closing(Records(info.of_store(store))) as own:
                records = len(own)
        yield _Input(info, store, records, new_labels)


def _keeps_keys(inputs: list[_Input]) -> bool:
    """Whether the keys are already in order: one store, or one split's shards in order."""
    stores = [one.store.path for one in inputs]
    one_split = len({(one.dataset.folder, one.store.split) for one in inputs}) == 1
    in_order = bool(inputs[0].dataset.manifest) and one_split and stores == sorted(set(stores))
    return len(inputs) == 1 or in_order


def _copy(
    inputs: list[_Input],
    folder: Path,
    kind: Caffe,
    show: Callable[[RecordStats], None],
    of_labels: bool = False,
) -> tuple[RecordStats, Counter[int], State]:
    """Copy the stores of images, or else the stores of labels beside them."""
    stats, classes, keeps_keys = RecordStats(), Counter[int](), _keeps_keys(inputs)
    with contextlib.closing(CaffeWriter(kind.backend, folder, None)) as writer:
        for one in inputs:
            images, *labels = expectations(one.store)
            expected = (labels[0] if of_labels else images)._replace(records=one.records)
            own = cast(Caffe, formats.get(one.dataset.format.name))
            for keys, values in datum_batches(own, expected):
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
                show(stats)
        return stats, classes, writer.finish()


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
