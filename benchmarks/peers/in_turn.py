"""in_turn.py ROOT LIST OUT WORKERS [discard]: the pace of one store with all its workers at work.

Decoding is taken out, so a few workers would do, and no more would start. Here all must take
batches in turn, with as many in flight as on a machine that has a core for each. It prints the
records a second, and the main process's microseconds for a record, in the middle half of the run.
With `discard`, nothing reaches the disk, so that the disk cannot hide what the workers cost.
"""

import contextlib
import mmap
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.peers.no_decoding import Blank
from convert import Job, convert_imageset
from convert.decode.base import Step
from convert.entries import Row
from convert.output.shard import ShardWriter
from convert.system import disk, resources
from convert.workers import stages, worker
from convert.workers.dispatch import Dispatcher, T

_decoded_by = np.frombuffer(mmap.mmap(-1, 1 << 26), np.int32)  # Shared with the workers.
_clocks: list[tuple[int, float, float]] = []
_append, _frame = ShardWriter.append, stages.frame


def sign_and_frame(images: Iterable[Step], rows: Sequence[Row], *more: Any) -> Iterator[Step]:
    _decoded_by[rows[0].number] = os.getpid()
    return _frame(images, rows, *more)


class InTurn(Dispatcher[T]):
    def put(self, item: T) -> bool:
        with self._lock:
            if self._idle:
                self._idle.append(self._idle.pop(0))
        super().put(item)
        return False  # So that every worker is started.


class TimedEnough(Exception):
    pass


def append_and_read_clocks(writer: ShardWriter, *batch: Any) -> None:
    _append(writer, *batch)
    if writer.stats.done > total * 3 / 4:
        raise TimedEnough
    if writer.stats.done >= total / 4:
        _clocks.append((writer.stats.done, time.perf_counter(), time.process_time()))


if __name__ == "__main__":
    root, list_file, out, workers = *sys.argv[1:4], int(sys.argv[4])
    total = Path(list_file).read_text().count("\n")
    worker.open_decoder = lambda policy, device: Blank()  # The workers are forked, and keep this.
    resources.usable_cores = lambda: workers
    if sys.argv[5:] == ["discard"]:
        disk.write_all = lambda descriptor, pieces: sum(map(len, pieces))
    job = Job(root, list_file, out, resize=256, shuffle=True, device="cpu", on_error="stop")
    with (
        patch("convert.workers.pool.Dispatcher", InTurn),
        patch.object(ShardWriter, "append", append_and_read_clocks),
        patch.object(stages, "frame", sign_and_frame),
        contextlib.suppress(TimedEnough),
    ):
        convert_imageset(job)
    first, last = _clocks[0], _clocks[-1]
    if (seen := len(set(_decoded_by[first[0] : last[0]]) - {0})) != workers:
        sys.exit(f"Only {seen} of the {workers} workers took part.")
    records, seconds, computed = np.subtract(last, first)
    print(records / seconds, computed / records * 1e6)
