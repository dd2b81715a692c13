"""After a stop for too many skips, giving the images that were skipped another try."""

import contextlib
import re
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from convert import text
from convert.errors import log, silenced
from convert.output import attempts, checkpoint
from convert.output.shard import skipped_rows
from convert.output.workspace import Workspace
from convert.plan import Shard
from convert.run import machine
from convert.run.machine import Task
from convert.run.totals import RunTotals, TooManySkipsError
from convert.system import disk

_STOPPED = "stopped_for_skips"
_LINE = re.compile(rb"\t([0-9]{1,10})\t[^\t\n]*\n")


@contextlib.contextmanager
def retrying_skips(task: Task, workspace: Workspace) -> Iterator[None]:
    """Around a run. It notes such a stop in job.json, and acts on the note of an earlier run."""
    if workspace.record().get(_STOPPED):
        _reopen_repaired(task)
    try:
        yield
    except TooManySkipsError:
        workspace.amend(workspace.record() | {_STOPPED: True})
        raise


def _reopen_repaired(task: Task) -> None:
    """Records lie in their final order, so a shard that gains one is converted again."""
    trials: list[tuple[Shard, int]] = []
    for shard in task.shards:
        folder = attempts.current(task.home(shard))
        if not (saved := checkpoint.load(folder)).stats.skipped:
            continue
        if not saved.stats.written:
            task.discard(shard)
            continue
        with contextlib.suppress(FileNotFoundError):  # The shard's own check reports that.
            lines = list(map(int, _LINE.findall(skipped_rows(folder, saved))))
            done = shard.order[: saved.stats.done]
            chosen = np.isin(shard.entries.lines[done], lines)
            chosen[chosen.argmin()] = True  # An archive must be seen to hold one of the files.
            trials.append((replace(shard, order=done[chosen]), saved.stats.skipped))
    if not trials:
        return
    log.info(f"Trying the {text.count(sum(n for _, n in trials), 'skipped image')} again.")
    still_skipped = _skips_in(task, [shard for shard, _ in trials])
    for (shard, before), now in zip(trials, still_skipped, strict=True):
        if now < before:
            task.discard(shard)


def _skips_in(task: Task, shards: list[Shard]) -> list[int]:
    """Convert these on this machine, in the job's own way of reading, and keep only the counts."""
    settings, parent = task.settings.with_runtime(on_error="skip"), task.work.parent
    with (
        disk.writing(parent),
        tempfile.TemporaryDirectory(".draft", ".", parent) as folder,
        silenced(),
    ):
        strategy = task.strategy._replace(device="cpu", scratch=Path(folder, "scratch"))
        trial = Task(settings, task.root, strategy, shards, Path(folder, "work"))
        totals = RunTotals(settings, shards[0].entries)
        pending = machine.restore(trial, totals)
        with contextlib.closing(machine.run_shards(trial, pending, totals)) as run:
            deque(run, maxlen=0)
        return [trial.saved(shard).skipped for shard in shards]
