"""Tasks on every core, in processes that are watched: damaged data can crash or hang a library.

The workers are forked, so they start in a millisecond with all that the parent has opened. Only
commands use this, since they know that no other thread of theirs holds a lock.
"""

import contextlib
import mmap
import os
import pickle
import select
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, NoReturn, TypeVar

from convert.errors import ConvertError, explained
from convert.system import signals

Task = TypeVar("Task")
Answer = TypeVar("Answer")
Beat = Callable[[], None]
"""Work calls this for each record, to show that it is not stuck."""

PATIENCE = 60.0
_PIECE_BYTES = 256 << 20


class Failure(NamedTuple):
    cause: str


@dataclass
class _Worker:
    pid: int
    orders: int
    answers: BinaryIO
    pulse: mmap.mmap
    task: int = 0
    heard: float = 0


def cut(items: int, size: int, workers: int) -> list[range]:
    """Runs of items with `size` bytes in all: enough to keep the workers level, and none long."""
    pieces = min(items, max(8 * workers, size // _PIECE_BYTES))
    return [range(items * i // pieces, items * (i + 1) // pieces) for i in range(pieces)]


def run(
    work: Callable[[Task, Beat], Answer],
    tasks: Sequence[Task],
    workers: int,
    patience: float = PATIENCE,
) -> Iterator[tuple[Task, Answer | Failure]]:
    """Each task with its answer, as they finish. Close this iterator to stop early."""
    waiting = deque(range(len(tasks)))
    busy: dict[int, _Worker] = {}
    poll = select.poll()

    def assign(worker: _Worker) -> None:
        worker.task, worker.heard = waiting.popleft(), time.monotonic()
        with contextlib.suppress(BrokenPipeError):  # Its other pipe will tell of its death.
            os.write(worker.orders, worker.task.to_bytes(8))

    def dismiss(descriptor: int) -> int:
        poll.unregister(descriptor)
        return _end(busy.pop(descriptor))

    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                worker = _start(work, tasks, list(busy.values()))
                busy[worker.answers.fileno()] = worker
                poll.register(worker.answers, select.POLLIN)
                assign(worker)
            for descriptor, _ in poll.poll(1000 * min(1, patience / 4)):
                worker = busy[descriptor]
                task = tasks[worker.task]
                try:
                    answer = pickle.load(worker.answers)
                except (EOFError, pickle.UnpicklingError):
                    yield task, Failure(f"the process reading it {_death(dismiss(descriptor))}")
                    continue
                if isinstance(answer, ConvertError):
                    raise answer
                if waiting:
                    assign(worker)
                else:
                    dismiss(descriptor)
                yield task, answer
            for descriptor, worker in list(busy.items()):
                if worker.pulse[0]:
                    worker.pulse[0], worker.heard = 0, time.monotonic()
                elif time.monotonic() - worker.heard > patience:
                    dismiss(descriptor)
                    yield tasks[worker.task], Failure(f"reading it hung for {patience:g} s")
    finally:
        for worker in busy.values():
            _end(worker)


def answers(
    work: Callable[[Task, Beat], Answer], tasks: Sequence[Task], workers: int, subject: str
) -> Iterator[tuple[Task, Answer]]:
    """As `run`, for work that any failure ends."""
    for task, answer in run(work, tasks, workers):
        if isinstance(answer, Failure):
            raise ConvertError(f"{subject}: {answer.cause}. Try convert verify on it.")
        yield task, answer


def _start(
    work: Callable[[Task, Beat], Any], tasks: Sequence[Task], others: list[_Worker]
) -> _Worker:
    (take, give), (hear, tell), pulse = os.pipe(), os.pipe(), mmap.mmap(-1, 1)
    with signals.held_back():
        if not (pid := os.fork()):
            # Once the parent alone holds these, its death ends the worker.
            theirs = [end for other in others for end in (other.orders, other.answers.fileno())]
            _serve(work, tasks, take, tell, pulse, [give, hear, *theirs])
    os.close(take)
    os.close(tell)
    return _Worker(pid, give, os.fdopen(hear, "rb"), pulse)


def _serve(
    work: Callable[[Task, Beat], Any],
    tasks: Sequence[Task],
    orders: int,
    answers: int,
    pulse: mmap.mmap,
    to_close: list[int],
) -> NoReturn:
    def beat() -> None:
        pulse[0] = 1

    try:
        for descriptor in to_close:
            os.close(descriptor)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Decoders' complaints name no record.
        out = os.fdopen(answers, "wb")
        while order := os.read(orders, 8):
            try:
                with explained():
                    answer = work(tasks[int.from_bytes(order)], beat)
            except ConvertError as error:
                answer = ConvertError(str(error))
            except Exception:
                answer = ConvertError(f"a worker failed, which is a bug:\n{traceback.format_exc()}")
            beat()
            pickle.dump(answer, out, pickle.HIGHEST_PROTOCOL)
            out.flush()
    finally:
        os._exit(0)


def _end(worker: _Worker) -> int:
    os.kill(worker.pid, signal.SIGKILL)
    os.close(worker.orders)
    worker.answers.close()
    return os.waitstatus_to_exitcode(os.waitpid(worker.pid, 0)[1])


def _death(status: int) -> str:
    return f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
