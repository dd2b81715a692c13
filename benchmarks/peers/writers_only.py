"""writers_only.py WRITERS RECORDS OUT: the real shard function, fed records that are ready made."""

import os
import sys
import threading
from collections.abc import Generator
from pathlib import Path

import numpy as np

from convert import Job
from convert.entries import Entries
from convert.plan import Shard, make_plan
from convert.run import lanes
from convert.run.shard import convert_shard
from convert.run.totals import RunTotals
from convert.stats import Metrics
from convert.system import resources
from convert.workers.pool import RecordBatch

_BATCH, _RECORD = 16, 196_624


class ReadyMade:
    def __init__(self) -> None:
        self._values = [memoryview(os.urandom(_RECORD)) for _ in range(_BATCH)]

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
    source, totals = ReadyMade(), RunTotals(job, "list")

    def work(shard: Shard, stop: threading.Event) -> None:
        (folder := out / str(shard.index)).mkdir(parents=True)
        convert_shard(job, shard, folder, source, totals, stop)
        (folder / "store/data.mdb").unlink()  # Or memory would have to hold all of the output.

    lanes.run_lanes(work, make_plan(job, entries, 1000), writers, lambda: None)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
