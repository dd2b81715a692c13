"""Adding up what a cluster's tasks have done, from a small file that each keeps up to date."""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path

from convert.output import attempts, checkpoint
from convert.plan import Shard
from convert.run.machine import Assignment
from convert.run.tally import Tally
from convert.run.totals import Totals
from convert.stats import Meter

_PULSE, _PULSE_SECONDS = "pulse", 1


def pulse(home: Path, totals: Totals) -> Callable[[], None]:
    """What a task calls now and then, to tell the board of its totals."""
    due = 0.0

    def beat() -> None:
        nonlocal due
        if time.monotonic() >= due:
            due, (tally, meter) = time.monotonic() + _PULSE_SECONDS, totals.snapshot()
            with contextlib.suppress(OSError):  # It is only news.
                home.mkdir(exist_ok=True)
                (home / _PULSE).write_text(json.dumps([tally.encode()[0], meter.encode()]))

    return beat


class Board:
    def __init__(self, task: Assignment, pending: list[Shard]) -> None:
        self._task, self._origin = task, task.shards[0].entries.origin
        self._ended = Totals(task.job, self._origin)
        self._latest: dict[int, tuple[Tally, Meter]] = {}
        unfinished = {shard.index for shard in pending}
        for shard in task.shards:
            tally = checkpoint.load(attempts.current(task.home(shard))).tally
            if shard.index in unfinished:
                tally.sums = None
                self._latest[shard.index] = tally, Meter()
                (task.home(shard) / _PULSE).unlink(missing_ok=True)
            else:
                self._ended.admit(tally, [])
        self._at_once = Meter()

    def finish(self, shard: Shard, tally: Tally, meter: Meter) -> None:
        del self._latest[shard.index]
        self._ended.admit(tally, [])
        meter.counts["workers"] = meter.counts["writers"] = 0
        self._ended.measured(meter)

    def read(self, running: list[Shard]) -> tuple[Tally, Meter]:
        for shard in running:
            with contextlib.suppress(OSError, ValueError):
                tally, meter = json.loads((self._task.home(shard) / _PULSE).read_bytes())
                self._latest[shard.index] = Tally.decode(tally, b""), Meter.decode(meter)
        totals = Totals(self._task.job, self._origin)  # Its limits hold for all nodes together.
        for tally, meter in (self._ended.snapshot(), *self._latest.values()):
            totals.admit(tally, [])
            totals.measured(meter)
        for name in ("workers", "writers"):
            most = max(self._at_once.counts[name], totals.meter.counts[name])
            self._at_once.counts[name] = totals.meter.counts[name] = most
        return totals.tally, totals.meter
