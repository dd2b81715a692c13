"""Reading some of a source's files only for their hashes."""

import contextlib
from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from convert.columns import Indices
from convert.metrics import Metrics
from convert.plan import Shard, split_numbers
from convert.report.progress import Progress
from convert.run.pools import open_pool
from convert.run.resolve import Conversion
from convert.storage.root import Sweep
from convert.workers.batch import Locator
from convert.workers.held_out import Table, file_hash, make_table

_Hashed = Generator[tuple[list[int], list[int]]]
"""Places in a shard, and their files' hashes."""


def hash_held_out(
    conversion: Conversion, shards: Sequence[Shard], locator: Locator | None, shown: bool = False
) -> Table:
    """Of all splits but the first. Their shards follow each other, so they are read as one."""
    later = [shard for shard in shards if shard.split != shards[0].split]
    whole = replace(later[0], order=np.concatenate([shard.order for shard in later]))
    hashes = hash_files(conversion, whole, locator, shown)
    return make_table(hashes, split_numbers(shards)[whole.order], whole.order)


def hash_files(
    conversion: Conversion, shard: Shard, locator: Locator | None, shown: bool = False
) -> NDArray[np.uint64]:
    """0 for a file that cannot be read. Without a locator, they come from a sweep of the root."""
    hashes, done = np.zeros(len(shard), np.uint64), 0
    hashed = _by_workers(conversion, shard, locator) if locator else _by_sweep(conversion, shard)
    with contextlib.closing(hashed), Progress(len(shard), 0, shown, "hashing") as progress:
        for places, found in hashed:
            hashes[places] = np.array(found, np.uint64)
            progress.update(done := done + len(places), 0, 0)
    return hashes


def hash_entries(conversion: Conversion, indices: Indices) -> NDArray[np.uint64]:
    """The same for some of the entries, read in the way that suits their root."""
    settings, entries, root = conversion
    locator = Locator() if root.read_order(settings.runtime.read_order) == "list" else None
    return hash_files(conversion, Shard(0, "", 0, entries, indices), locator)


def _by_workers(conversion: Conversion, shard: Shard, locator: Locator) -> _Hashed:
    with (
        open_pool(conversion, "cpu", locator, only_hashes=True) as pool,
        contextlib.closing(pool.stream(shard, 0)) as batches,
    ):
        for batch in filter(None, batches):
            yield [row.number - shard.first_number for row in batch.rows], batch.outcome.hashes


def _by_sweep(conversion: Conversion, shard: Shard) -> _Hashed:
    sweep = Sweep.of(shard.entries, shard.order, conversion.settings.runtime.readers)
    if faults := shard.entries.faults:
        sweep.wanted[faults.mask[shard.order]] = False
    with contextlib.closing(conversion.root.sweep(sweep, Metrics())) as found:
        for places, content in found:
            sweep.have[places] = True
            yield places, [file_hash(content) if isinstance(content, bytes) else 0] * len(places)
