"""What the run needs of a format, and which format supplies it."""

import math
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any, Protocol

import numpy as np

from convert.entries import Entries, Row
from convert.formats import appendfile, labels, manifest, nntrainer
from convert.formats.caffe import datum, leveldb, prototxt, writer
from convert.formats.caffe.writer import LABELS, CaffeWriter, PairWriter
from convert.formats.sframe import index, pack
from convert.formats.sframe import writer as sframe
from convert.formats.sframe.values import BLOCK_ENTRY
from convert.formats.sframe.writer import SegmentWriter
from convert.job import Job, fixed_shape, stores_encoded
from convert.plan import Shard

_PAGE = 4096


class Writer(Protocol):
    """Made from nothing, or from a checkpoint's state, dropping all that was written after it."""

    def has_room(self, values: Sequence[bytes | memoryview]) -> bool:
        """False if a checkpoint must come before these values."""

    def append(self, rows: Sequence[Row], values: Sequence[bytes | memoryview]) -> None: ...

    def checkpoint(self) -> dict[str, Any]:
        """Make everything so far durable, and return the state from which to go on."""

    def finish(self) -> dict[str, Any]:
        """Complete the store durably, and return what the manifest says of it."""

    def close(self) -> None: ...


def check_library(to: str) -> None:
    if to == "leveldb":
        leveldb.library()


def prepare(job: Job, entries: Entries) -> Job:
    """Refuse labels that the format cannot hold, and fill in the settings that they decide."""
    job = labels.settle(job, entries)
    if job.to == "nntrainer":
        nntrainer.check(job, entries)
    return job


def open_writer(job: Job, shard: Shard, folder: Path, state: dict[str, Any] | None) -> Writer:
    if job.to == "sframe":
        return SegmentWriter(folder, shard, state)
    if job.to == "nntrainer":
        return nntrainer.NNTrainerWriter(folder / nntrainer.file_name(shard.split), state)
    if shard.entries.values is not None:
        return PairWriter(folder, job.to, shard.entries.values.shape[1], state)
    return CaffeWriter(folder, job.to, state)


def check_unfinished(job: Job, shard: Shard, folder: Path, state: dict[str, Any]) -> None:
    """Raises ValueError unless a writer can go on from `state`. It changes nothing."""
    if job.to == "sframe":
        sframe.check_unfinished(folder, shard, state)
    elif job.to == "nntrainer":
        appendfile.check(folder / nntrainer.file_name(shard.split), state)
    else:
        writer.check_unfinished(folder, job.to, state)


def is_own_name(job: Job, path: PurePath) -> bool:
    """Whether the job may itself write at this path inside OUT, or needs it for a folder."""
    first, splits = path.parts[0], list(job.split or ())
    if first in (manifest.NAME, manifest.SKIPPED, manifest.LABELS):
        return True
    if job.to == "nntrainer":
        return first in (nntrainer.INI, *map(nntrainer.file_name, splits or ["train"]))
    if splits and first not in splits:
        return False
    inner = path.parts[1:] if splits else path.parts
    if inner and re.fullmatch(r"shard-\d{5}", inner[0]):
        inner = inner[1:]
    if not inner:
        return True
    if job.to == "sframe":
        return inner[0] in index.index_files({}, {}) or bool(re.fullmatch(r"data\.\d+", inner[0]))
    leveldb_file = re.fullmatch(r"CURRENT|LOCK|LOG|MANIFEST-\d+|\d+\.(ldb|log)", inner[0])
    return bool(leveldb_file) or inner[0] in ("data.mdb", "lock.mdb", LABELS, prototxt.NAME)


def record_size(job: Job) -> int | None:
    """To within a few bytes, where the settings alone decide it. An SFrame's boxes are extra."""
    shape = fixed_shape(job)
    if shape is None or stores_encoded(job):
        return None
    if job.to == "nntrainer":
        unknown = job.multi_label and not job.num_classes
        return None if unknown else 4 * (math.prod(shape) + sum(job.num_classes or ()))
    return math.prod(shape) + (pack.IMAGE_START if job.to == "sframe" else 16)


def label_size(job: Job, entries: Entries) -> float:
    """The disk space that an image's labels take beyond `stored_size`, on average."""
    values = 0 if entries.values is None else entries.values.shape[1]
    if job.to == "nntrainer":
        return 0
    if job.to != "sframe":
        name = len(entries.names) / len(entries) - 1
        return values and stored_size(job, len(datum.of_floats([0] * values)), name)
    if entries.boxes:
        return BLOCK_ENTRY.itemsize
    if entries.classes and not values:
        lengths = np.array([len(pack.utf8(name)) for name in entries.classes])
        return 8 + float(lengths[entries.labels].mean())
    return 8 * (entries.labelled + values)


def stored_size(job: Job, record: int, name: float) -> float:
    """The disk space that a record of this many bytes takes, with a name of this length."""
    if job.to == "nntrainer":
        return record
    if job.to == "sframe":
        return record + BLOCK_ENTRY.itemsize + 8 + name
    node = 9 + name + 10
    if job.to != "lmdb":
        return record + node
    if record + node < _PAGE / 2 - 8:
        return _PAGE / ((_PAGE - 16) // (record + node))
    return math.ceil((record + 16) / _PAGE) * _PAGE + node + 8  # Pages of its own.
