"""writers_only.py WRITERS RECORDS OUT: the real shard function, fed records that are ready made."""

import os
import shutil
import sys
import threading
from collections.abc import Generator
from pathlib import Path

import numpy as np

from convert import Job
from convert.entries import Entries
from convert.plan import Shard, make_plan
from convert.run.machine import Task, in_threads, write_shards
from convert.run.strategy import Strategy
from convert.run.totals import RunTotals
from convert.stats import Metrics
from convert.storage.folder import Folder
from convert.storage.profile import StorageProfile
from convert.system import resources
from convert.workers.batch import Locator
from convert.workers.pool import Pool, RecordBatch

_BATCH, _RECORD = 16, 196_624


class ReadyMade(Pool):
    def __init__(self) -> None:
        self._values = [memoryview(os.urandom(_RECORD)) for _ in range(_BATCH)]
        self.locator = Locator()

    def stream(self, shard: Shard, start: int) -> Generator[RecordBatch | None]:
        for first in range(start, len(shard), _BATCH):
            rows = shard.rows(first, first + _BATCH)
            shapes = [(3, 256, 256)] * len(rows)
            yield RecordBatch(rows, self._values[: len(rows)], shapes, [], None, [], Metrics())


def main(writers: int, records: int, out: Path) -> None:
    resources.tune_memory()
    job = Job("", "list", out)
    zeros = np.zeros(records, np.int32)
    entries = Entries.pack("list", b"image.jpg\0" * records, zeros, zeros.astype(np.uint32))
    totals, plan = RunTotals(job, "list"), make_plan(job, entries, 1000)
    task = Task(job, Folder("", 0), Strategy("cpu", "list", StorageProfile(), out), plan, out)
    shards, source = iter(plan), ReadyMade()

    def work(stop: threading.Event) -> None:
        for shard in shards:
            write_shards(task, iter([shard]), source, totals, stop)
            shutil.rmtree(task.home(shard))  # Or memory would have to hold all of the output.

    for _ in in_threads(work, writers, totals):
        pass


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
