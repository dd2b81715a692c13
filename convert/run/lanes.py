"""Running several shards at once on one machine, each in a thread with a writer of its own."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from convert.job import Job
from convert.system import resources

_WORKERS_PER_WRITER = 4  # About as many as one LMDB writer keeps up with.
_MOST_WRITERS = 32
_FILES_PER_WORKER, _FILES_PER_WRITER, _FILES_SPARE = 3, 11, 12
_TICK = 0.2
T = TypeVar("T")
log = logging.getLogger("convert")


def choose_workers(job: Job) -> int:
    wanted = job.workers or resources.usable_cores()
    needed = wanted * _FILES_PER_WORKER + _writers_for(wanted) * _FILES_PER_WRITER + _FILES_SPARE
    spare = resources.spare_files(needed + 4096)
    if spare >= needed:
        return wanted
    workers = max(1, (spare - _FILES_SPARE - 2 * _FILES_PER_WRITER) // (_FILES_PER_WORKER + 2))
    if workers < wanted:
        log.warning(f"the open-file limit (ulimit -n) allows {workers} of {wanted} workers.")
    return min(workers, wanted)


def choose_writers(workers: int, shards: int) -> int:
    return max(1, min(shards, _writers_for(workers)))


def cores_per_task(cores: int, shards_per_node: int) -> int:
    """A task has one writer, so a large node runs several, if there are shards enough."""
    return cores // max(1, min(shards_per_node, cores // _WORKERS_PER_WRITER))


def _writers_for(workers: int) -> int:
    return min(workers, _MOST_WRITERS, max(2, math.ceil(workers / _WORKERS_PER_WRITER)))


def run_lanes(
    work: Callable[[T, threading.Event], None],
    items: Sequence[T],
    lanes: int,
    tick: Callable[[], None],
) -> None:
    """The calling thread only waits, so an interrupt lands here and never inside a write.

    After an interrupt or one lane's failure, the others are told to stop, and are waited for.
    """
    stop, waiting = threading.Event(), iter(items)

    def lane() -> None:
        for item in waiting:
            if stop.is_set():
                return
            work(item, stop)

    with ThreadPoolExecutor(lanes) as executor:
        try:
            running = {executor.submit(lane) for _ in range(lanes)}
            while running:
                ended, running = wait(running, _TICK, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                tick()
        finally:
            stop.set()
