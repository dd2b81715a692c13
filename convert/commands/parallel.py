"""Tasks on every core, in processes that are watched: damaged data can crash or hang a library.

The workers are forked, so they start in a millisecond with all that the parent has opened. That
is safe only where no other thread holds a lock: in a command, or under `process.call`.
"""

import mmap
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from multiprocess.connection import wait

from convert import text
from convert.errors import ConvertError
from convert.report.progress import Progress
from convert.system import resources
from convert.system.process import Child, fork, reply

if TYPE_CHECKING:
    from convert.dataset.records import Records

T = TypeVar("T")
Answer = TypeVar("Answer")
Beat = Callable[[], None]
"""A heartbeat: work calls this for each record, to show that it is not stuck."""


class Failure(NamedTuple):
    """The answer to a task that crashed, hung or failed."""

    cause: str


def run(
    work: Callable[[T, Beat], Answer], tasks: Sequence[T], workers: int, timeout: float = 60
) -> Iterator[tuple[T, Answer | Failure]]:
    """Each task with its answer, as they finish. Close this iterator to stop early."""
    beats = memoryview(mmap.mmap(-1, 8 * len(tasks) + 8)).cast("Q")
    waiting, busy, idle = deque(range(len(tasks))), dict[Child, int](), list[Child]()
    tick = min(1, timeout / 4)
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                child = idle.pop() if idle else fork(partial(_serve, work, tasks, beats))
                busy[child] = waiting.popleft()
                child.send(busy[child])
            started = time.monotonic()
            ready = wait([child.connection for child in busy], tick)
            waited = min(tick, time.monotonic() - started)
            for child, number in list(busy.items()):
                if child.connection in ready:
                    try:
                        answer = child.receive()
                        idle.append(child)
                    except EOFError:
                        answer = Failure(f"the process reading it died of {child.stop(True)}")
                elif child.stuck_for((number, beats[number]), waited) >= timeout:
                    answer = Failure(f"reading it hung for {timeout:g} s")
                    child.stop()
                else:
                    continue
                yield tasks[busy.pop(child)], answer
    finally:
        for child in (*busy, *idle):
            child.stop()


def over_records(
    records: "Records",
    work: Callable[[Iterator[int]], Answer],
    workers: int,
    show_progress: bool,
    count: int | None = None,
) -> Iterator[Answer]:
    """The answers for runs of all records, or of the first `count`, in order. A failure ends it."""

    def with_heartbeat(piece: range, beat: Beat) -> Iterator[int]:
        for index in piece:
            yield index
            beat()

    def work_on(piece: range, beat: Beat) -> Answer:
        answer = work(with_heartbeat(piece, beat))
        records.release()
        return answer

    finished: dict[int, tuple[range, Answer]] = {}
    done, size, count = 0, records.info.size(), len(records) if count is None else count
    with Progress(count, 0, show_progress) as progress:
        for piece, answer in run(work_on, resources.cut_work(count, size, workers), workers):
            if isinstance(answer, Failure):
                shown = text.show(records.info.path)
                raise ConvertError(f"{shown}: {answer.cause}. Try convert verify on it.")
            finished[piece.start] = piece, answer
            while done in finished:
                piece, ready = finished.pop(done)
                progress.update(done := piece.stop, 0, size * done // len(records))
                yield ready


def _serve(
    work: Callable[[T, Beat], Any], tasks: Sequence[T], beats: memoryview, connection: Any
) -> None:
    def beat() -> None:
        beats[number] += 1

    while True:
        number = pickle.loads(connection.recv_bytes())
        reply(connection, work(tasks[number], beat))
