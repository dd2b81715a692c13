"""Identical files stay in one split: the last that has them. The others drop their copies.

The later splits are hashed before any shard is converted, and the workers compare as they read.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from convert.errors import log
from convert.plan import Shard, split_numbers
from convert.run.hashing import hash_files, hash_held_out
from convert.run.machine import Task
from convert.workers import held_out
from convert.workers.batch import Locator

_DISTRUSTED = ".old"


def prepare(task: Task, plan: Sequence[Shard], shown: bool) -> None:
    """Save the hashes, unless they are there, or this run's buckets are about to give them."""
    if not task.hashes or held_out.load(task.hashes, task.run_id) is not None:
        return
    task.hashes.unlink(missing_ok=True)
    before = held_out.load(task.hashes.with_suffix(_DISTRUSTED), task.run_id)
    done = [task.saved(shard).done for shard in plan]
    locator = Locator() if task.strategy.read_order == "list" else None
    if not (locator or task.remote or task.runtime.cluster or any(done) or before is not None):
        return
    table = hash_held_out(task.conversion, plan, locator, shown)
    if before is not None and (added := table[:, ~np.isin(table[0], before[0])]).size:
        _discard_leaks(task, plan, done, added, locator)
    held_out.save(task.hashes, task.run_id, table)


def distrust(task: Task) -> None:
    """After an error the user may repair files, so a resume hashes them again."""
    if task.hashes and not task.remote:
        with contextlib.suppress(OSError):
            task.hashes.rename(task.hashes.with_suffix(_DISTRUSTED))


def _discard_leaks(
    task: Task,
    plan: Sequence[Shard],
    done: list[int],
    added: held_out.Table,
    locator: Locator | None,
) -> None:
    """The shards that already hold a copy of a repaired file are converted again."""
    parts = [
        (shard, shard.order[:count])
        for shard, count in zip(plan, done, strict=True)
        if count and shard.split != plan[-1].split
    ]
    if not parts:
        return
    order, splits = np.concatenate([own for _, own in parts]), split_numbers(plan)
    hashes = hash_files(task.conversion, replace(plan[0], order=order), locator)
    at = np.searchsorted(added[0], hashes).clip(max=added.shape[1] - 1)
    leaks = order[(added[0, at] == hashes) & (added[1, at] > splits[order])]
    for shard, own in parts:
        if np.isin(leaks, own).any():
            log.info(f"Shard {shard.index} has a copy of a repaired file, so it starts again.")
            task.discard(shard)
