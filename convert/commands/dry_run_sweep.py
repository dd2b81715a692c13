"""A dry run's part for the first phase: filling buckets for a moment, scaled up to the whole."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convert.run import sweep
from convert.run.buckets import Buckets
from convert.run.sample import Sample, cycled, images_in, scattered
from convert.stats import Metrics
from convert.storage import members
from convert.storage.archive import Archive
from convert.storage.folder import Folder
from convert.storage.inodes import disk_order
from convert.storage.profile import StorageProfile
from convert.system import disk, resources
from convert.workers.pool import Locate

_SECONDS = 2.5
_KEPT_BYTES = 192 << 20
_CACHED_SHARE = 0.1  # Of the memory. Linux makes a writer wait for the disk beyond about that.


class _Spell(NamedTuple):
    kept: list[bytes]
    files: int
    size: int
    reading: float
    writing: float
    """The seconds for which the buckets held the reading up."""


def time_gathering(
    sample: Sample, folder: Path, profile: StorageProfile, metrics: Metrics
) -> tuple[Locate, float]:
    """Put the whole pass's time in the metrics. Return some of the files, and their mean size."""
    root, images = sample.root, len(sample.entries)
    wanted = np.ones(images, np.bool_)
    with contextlib.closing(Buckets(folder, wanted, profile.file_bytes, "")) as buckets:
        if isinstance(root, Archive):
            spell, file_bytes = _from_archive(root, images, buckets, metrics)
        else:
            assert isinstance(root, Folder)
            spell, file_bytes = _from_files(root, sample, buckets, metrics)
    writing = spell.writing
    if file_bytes * images > _CACHED_SHARE * resources.usable_memory():
        writing = max(writing, _seconds_to_sync(folder) - spell.reading)
    metrics.seconds["gather_write"] = writing * file_bytes * images / max(1, spell.size)
    return cycled(spell.kept), file_bytes


def _from_archive(
    root: Archive, images: int, buckets: Buckets, metrics: Metrics
) -> tuple[_Spell, float]:
    with root.open() as file:
        spell = _fill(images_in(root, members.walk(file)), buckets)
        scale = file.size / max(1, file.position)
    metrics.seconds["gather_read"], metrics.counts["bytes_read"] = spell.reading * scale, file.size
    # The first images may be unlike the rest, but the archive's size says what all weigh.
    is_all_listed = 0.5 < spell.files * scale / images < 2
    return spell, spell.size * scale / images if is_all_listed else spell.size / max(1, spell.files)


def _from_files(
    root: Folder, sample: Sample, buckets: Buckets, metrics: Metrics
) -> tuple[_Spell, float]:
    entries, own = sample.entries, Metrics()
    everything = np.arange(len(entries), dtype=np.uint32)
    order = scattered(everything[disk_order(root, entries, everything)], 128)
    own.lap("gather_read")
    found = sweep.from_files(sample.job, root, entries, order, np.arange(len(order)), own)
    with contextlib.closing(found):
        spell = _fill((data if isinstance(data, bytes) else b"" for _, data in found), buckets)
    scale = len(entries) / spell.files
    metrics.add(own.scaled(scale))
    metrics.seconds["gather_read"] = own.seconds["gather_read"] + spell.reading * scale
    return spell, spell.size / spell.files


def _fill(files: Iterator[bytes], buckets: Buckets) -> _Spell:
    metrics, kept, count, size = Metrics(), list[bytes](), 0, 0
    chance = np.random.default_rng()
    for data in files:
        count, size = count + 1, size + len(data)
        if size <= _KEPT_BYTES or not kept:
            kept.append(data)
        metrics.lap("read")
        buckets.put(int(chance.integers(len(buckets.have))), data)
        metrics.lap("write")
        if sum(metrics.seconds.values()) > _SECONDS:
            break
    buckets.flush()
    metrics.lap("write")
    return _Spell(kept, count, size, metrics.seconds["read"], metrics.seconds["write"])


def _seconds_to_sync(folder: Path) -> float:
    started = time.monotonic()
    with disk.writing(folder):
        for bucket in folder.iterdir():
            disk.sync(bucket)
    return time.monotonic() - started
