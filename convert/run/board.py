"""Adding up what a cluster's tasks have done, from a small file that each keeps up to date."""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path

from convert.output import attempts, checkpoint
from convert.plan import Shard
from convert.run.machine import Task
from convert.run.tally import RecordStats
from convert.run.totals import RunTotals
from convert.stats import Metrics

_PULSE, _PULSE_SECONDS = "pulse", 1


def pulse(home: Path, totals: RunTotals) -> Callable[[], None]:
    """What a task calls now and then, to tell the board of its totals."""
    due = 0.0

    def beat() -> None:
        nonlocal due
        if time.monotonic() >= due:
            due, (stats, metrics) = time.monotonic() + _PULSE_SECONDS, totals.snapshot()
            with contextlib.suppress(OSError):  # It is only news.
                home.mkdir(exist_ok=True)
                (home / _PULSE).write_text(json.dumps([stats.encode()[0], metrics.encode()]))

    return beat


class Board:
    def __init__(self, task: Task, pending: list[Shard]) -> None:
        self._task, self._origin = task, task.shards[0].entries.origin
        self._ended = RunTotals(task.job, self._origin)
        self._latest: dict[int, tuple[RecordStats, Metrics]] = {}
        unfinished = {shard.index for shard in pending}
        for shard in task.shards:
            stats = checkpoint.load(attempts.current(task.home(shard))).stats
            if shard.index in unfinished:
                stats.sums = None
                self._latest[shard.index] = stats, Metrics()
                (task.home(shard) / _PULSE).unlink(missing_ok=True)
            else:
                self._ended.admit(stats, [])
        self._at_once = Metrics()

    def finish(self, shard: Shard, stats: RecordStats, metrics: Metrics) -> None:
        del self._latest[shard.index]
        self._ended.admit(stats, [])
        metrics.counts["workers"] = metrics.counts["writers"] = 0
        self._ended.measured(metrics)

    def read(self, running: list[Shard]) -> tuple[RecordStats, Metrics]:
        for shard in running:
            with contextlib.suppress(OSError, ValueError):
                stats, metrics = json.loads((self._task.home(shard) / _PULSE).read_bytes())
                self._latest[shard.index] = RecordStats.decode(stats, b""), Metrics.decode(metrics)
        totals = RunTotals(self._task.job, self._origin)  # Its limits hold for all nodes together.
        for stats, metrics in (self._ended.snapshot(), *self._latest.values()):
            totals.admit(stats, [])
            totals.measured(metrics)
        for name in ("workers", "writers"):
            most = max(self._at_once.counts[name], totals.metrics.counts[name])
            self._at_once.counts[name] = totals.metrics.counts[name] = most
        return totals.stats, totals.metrics
