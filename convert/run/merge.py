"""Copying the records of several stores into one, without decoding them."""

import contextlib
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convert import disk, text
from convert.decode.header import read_header
from convert.entries import MAX_IMAGES
from convert.errors import BadImageError, ConvertError, UsageError
from convert.formats import caffe, checksum, datum, manifest, stores
from convert.formats.manifest import Manifest
from convert.job import PathLike
from convert.picture import Shape
from convert.report import advice
from convert.report.progress import Progress
from convert.report.result import Result, make_result
from convert.run.assemble import describe, describe_shard
from convert.run.staging import Staging
from convert.run.tally import Tally, extremes

_BATCH_BYTES, _BATCH_RECORDS = 4 << 20, 1024
_BACKENDS = ("lmdb", "leveldb")


@dataclass(frozen=True)
class _Input:
    store: Path
    records: int
    dataset: Path | None = None
    """The folder with its manifest, if it is one of ours."""
    checksum: str | None = None


def merge_stores(
    paths: Sequence[PathLike], out: PathLike, to: str, overwrite: bool, show_progress: bool
) -> Result:
    started = time.monotonic()
    if to not in _BACKENDS:
        raise UsageError(f"--to is {to!r}. Choose from {', '.join(_BACKENDS)}.")
    if isinstance(paths, str | Path) or not paths:
        raise UsageError("merge needs a list of one or more inputs.")
    stores.check_library(to)
    inputs = [found for path in paths for found in _find(Path(path))]
    total = sum(found.records for found in inputs)
    if not 0 < total <= MAX_IMAGES:
        raise ConvertError(f"the inputs hold {total:,} records; a store holds 1 to {MAX_IMAGES:,}.")
    with advice.collected() as warnings, Staging(out) as staging:
        if staging.is_unfinished() and not overwrite:
            raise ConvertError(f"a run left {staging.shown} unfinished. --overwrite discards it.")
        staging.check_replaceable(overwrite, paths)
        staging.begin(None)
        _check_space(inputs, staging)
        with Progress(total, 0, show_progress) as progress, disk.writing(staging.draft):
            content = _copy(inputs, staging.draft, to, progress)
            content |= _carry_over(inputs, staging.draft, total)
            manifest.write(staging.draft, content | {"merged_from": [text.show(p) for p in paths]})
            staging.publish()
    figures = {"bytes_read": content["record_bytes"]}
    return make_result(out, content, time.monotonic() - started, warnings, figures)


def _find(path: Path) -> Iterator[_Input]:
    if located := manifest.locate(path):
        folder, content, shards = located
        if content["format"] not in _BACKENDS:
            raise ConvertError(
                f"{text.show(path)} is {content['format']}; merge joins Caffe stores."
            )
        for shard in shards:
            yield _Input(folder / shard["path"], shard["written"], folder, shard["checksum"])
    else:
        with contextlib.closing(caffe.open_store(path)) as store:
            yield _Input(path, len(store))


def _check_space(inputs: list[_Input], staging: Staging) -> None:
    files = [file for found in inputs for file in found.store.glob("*")]
    needed, free = sum(f.stat().st_blocks * 512 for f in files), disk.free_bytes(staging.folder)
    if needed > free * 1.1:
        raise ConvertError(
            f"the output needs about {text.size(needed)}, but {text.show(staging.out.parent)} "
            f"has {text.size(free)} free."
        )


def _keeps_keys(inputs: list[_Input]) -> bool:
    """Whether the keys already rise throughout: one store, or one dataset's shards in order."""
    stores = [found.store for found in inputs]
    one_dataset = inputs[0].dataset and len({found.dataset for found in inputs}) == 1
    return len(inputs) == 1 or bool(one_dataset and stores == sorted(set(stores)))


def _copy(inputs: list[_Input], folder: Path, to: str, progress: Progress) -> Manifest:
    keep_keys, tally, classes = _keeps_keys(inputs), Tally(), Counter[int]()
    with contextlib.closing(caffe.CaffeWriter(folder, to, None)) as writer:
        for found in inputs:
            for keys, values in _batches(found):
                for key, value in zip(keys, values, strict=True):
                    label, shape = _look_at(found.store, key, value)
                    classes[label] += 1
                    if shape not in tally.shapes:
                        where = f"{text.show(found.store)}: {text.show(key)}"
                        tally.shapes = extremes(tally.shapes | {shape: where})
                if not keep_keys:
                    names = enumerate(map(datum.key_name, keys), tally.written)
                    keys = [datum.key(number, name)[:511] for number, name in names]
                if not writer.has_room(values):
                    writer.checkpoint()
                writer.put(keys, values)
                tally.written += len(keys)
                tally.record_bytes += sum(map(len, values))
                progress.update(tally.written, 0, tally.record_bytes)
        shard = describe_shard(".", tally, writer.finish())
    advice.ShapeWatch(None).check(tally.shapes)
    return describe(to, tally, classes, [shard])


def _batches(found: _Input) -> Iterator[tuple[list[bytes], list[memoryview]]]:
    total, size = 0, 0
    keys: list[bytes] = []
    values: list[memoryview] = []
    with contextlib.closing(caffe.open_store(found.store)) as store:
        for key, value in store.items():
            if size >= _BATCH_BYTES or len(keys) >= _BATCH_RECORDS:
                yield keys, values
                keys, values, size = [], [], 0
            keys.append(key)
            values.append(memoryview(bytes(value)))
            size += len(value)
            total += checksum.of_records([key], [value])
    if found.checksum not in (None, checksum.to_text(total)):
        raise ConvertError(f"{text.show(found.store)} is damaged: its checksum has changed.")
    yield keys, values


def _look_at(store: Path, key: bytes, value: memoryview) -> tuple[int, Shape]:
    try:
        record = datum.parse(value)
        if not record.encoded:
            return record.label, record.shape
        header = read_header(bytes(record.data))
        return record.label, (header.channels, header.size[1], header.size[0])
    except (ValueError, BadImageError) as error:
        raise ConvertError(f"{text.show(store)}: record {text.show(key)}: {error}.") from None


def _carry_over(inputs: list[_Input], folder: Path, total: int) -> dict[str, Any]:
    """All of one dataset's shards make the same dataset, with the same mean and skipped list."""
    dataset = inputs[0].dataset
    source = manifest.read(dataset) if dataset and _keeps_keys(inputs) else None
    if not dataset or not source or source["written"] != total:
        return {}
    for name in (manifest.MEAN, manifest.SKIPPED):
        if (dataset / name).exists():
            disk.sync(Path(shutil.copyfile(dataset / name, folder / name)))
    kept = ("skipped", "channel_mean", "channel_std")
    return {name: source[name] for name in kept if name in source}
