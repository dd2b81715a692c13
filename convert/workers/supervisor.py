"""The parent's side of one worker: it feeds it, watches it, and replaces it when it dies."""

import contextlib
import pickle
import queue
import signal
import threading
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from convert import text
from convert.errors import ConvertError, memory_limit
from convert.system import resources
from convert.system.process import start_worker
from convert.workers.batch import WHOLE_BATCH, Batch, Outcome

_TICK = 0.1
# A worker may also be killed from outside, so one death proves nothing against an image.
_CRASHES_TO_SKIP, _HANGS_TO_SKIP, _BLAMELESS_DEATHS = 3, 2, 20


@dataclass
class Pending:
    batch: Batch
    result: Future[tuple[Outcome, list[bytes]]] = field(default_factory=Future)
    strikes: Counter[int] = field(default_factory=Counter)


class Watch(NamedTuple):
    status: memoryview
    image_timeout: float
    has_dali: bool


class Supervisor(threading.Thread):
    def __init__(
        self,
        queue_: queue.SimpleQueue[Pending | None],
        depth: int,
        setup: bytes,
        ring: int,
        watch: Watch,
    ) -> None:
        super().__init__(daemon=True)
        self._queue, self._depth, self._setup = queue_, depth, setup
        self._ring, (self._status, self._image_timeout, self._has_dali) = ring, watch
        self._held: deque[Pending] = deque()
        self._sent = self._blameless_deaths = 0
        self._process: Any = None
        self._connection: Any = None
        self.closing = self._answered = self._unsent_setup = False

    def run(self) -> None:
        try:
            while self._take_batches():
                try:
                    # A worker that failed has said why, and that can be read though it is gone.
                    with contextlib.suppress(ConnectionError):
                        self._send()
                    self._receive()
                except (EOFError, ConnectionError):
                    self._blame(hung=False)
        except Exception as error:
            for pending in self._held:
                pending.result.set_exception(error)
            while (later := self._queue.get()) is not None:
                later.result.set_exception(error)
        finally:
            self._stop_process()

    def _take_batches(self) -> bool:
        # Until its worker has answered, it takes one batch, and leaves the rest to others.
        while len(self._held) < (self._depth if self._answered else 1) and not self.closing:
            try:
                pending = self._queue.get(block=not self._held)
            except queue.Empty:
                break
            if pending is None:
                return False
            self._held.append(pending)
        return not self.closing

    def launch(self, fork: bool) -> None:
        try:
            self._process, self._connection = start_worker(self._ring, fork)
        except OSError as error:
            raise ConvertError(f"cannot start a worker: {error}. Use fewer --workers.") from None
        self._unsent_setup = True

    def _send(self) -> None:
        if self._process is None:
            self.launch(fork=False)
        if self._unsent_setup:
            self._unsent_setup = False
            self._connection.send_bytes(self._setup)
        while self._sent < len(self._held):
            self._connection.send_bytes(pickle.dumps(self._held[self._sent].batch))
            self._sent += 1

    def _receive(self) -> None:
        # Counting ticks, not reading the clock, so that a suspended run is not taken for a hang.
        seen, stuck, computed = None, 0.0, 0.0
        while not self._connection.poll(_TICK):
            status, (state, now) = self._status.tolist(), resources.activity(self._process.pid)
            # A worker that is stopped, swapping, or waiting for a core is not hung.
            spent, computed = _TICK if state == "S" else now - computed, now
            seen, stuck = status, stuck + spent if status == seen and status[1] else 0
            if self.closing:
                return
            if stuck >= self._image_timeout:
                return self._blame(hung=True)
        try:
            outcome = pickle.loads(self._connection.recv_bytes())
            if isinstance(outcome, Exception):
                raise outcome
            spilled = [self._connection.recv_bytes() for _ in outcome.sizes[outcome.in_slot :]]
        except OSError as error:  # Killed in the middle of a message.
            raise EOFError from error
        self._sent, self._blameless_deaths, self._answered = self._sent - 1, 0, True
        self._held.popleft().result.set_result((outcome, spilled))

    def _blame(self, hung: bool) -> None:
        """Blame the image that was being decoded. The next worker gets the same batches."""
        if not hung:
            self._process.join(1)
        cause = _cause(code := self._stop_process())
        serial, row = self._status.tolist()
        self._status[1] = 0
        pending = next((t for t in self._held if row and t.batch.serial == serial), None)
        if pending is None:
            self._blameless_deaths += 1
            if self._blameless_deaths >= _BLAMELESS_DEATHS or cause.startswith("status"):
                raise ConvertError(f"workers keep dying ({cause}), and no image is the cause.")
            return
        batch = pending.batch
        if row == WHOLE_BATCH:
            batch.one_by_one = True
            return
        pending.strikes[row] += 1
        if pending.strikes[row] < (_HANGS_TO_SKIP if hung else _CRASHES_TO_SKIP):
            return
        if self._has_dali and row - 1 not in batch.on_cpu:
            batch.on_cpu.add(row - 1)
            del pending.strikes[row]
        elif not hung and not _is_crash(code):
            raise ConvertError(
                f"workers keep dying at {text.show(batch.rows[row - 1].name)} ({cause}"
                f"{memory_limit()}). Give the run more memory, or use fewer --workers."
            )
        elif hung:
            batch.given_up[row - 1] = f"it hangs the decoder for over {self._image_timeout:g} s"
        else:
            batch.given_up[row - 1] = f"it crashes the decoder ({cause})"
        if len({*batch.on_cpu, *batch.given_up}) == len(batch.rows) >= 4 and not self._answered:
            raise ConvertError(f"the decoder fails on every image ({cause}). Run convert doctor.")

    def _stop_process(self) -> int | None:
        process, self._process, self._sent = self._process, None, 0
        if process is None:
            return None
        process.kill()
        process.join(2)  # One stuck in a read from a dead mount may never go.
        self._connection.close()
        code: int | None = process.exitcode
        return code


def _is_crash(code: int | None) -> bool:
    """Whether the decoder itself failed. Libraries also abort when they are refused memory."""
    if code is None or (-code == signal.SIGABRT and memory_limit()):
        return False
    return code >= 0 or -code in (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


def _cause(code: int | None) -> str:
    if code is None or -code == signal.SIGKILL:
        return "SIGKILL, perhaps for lack of memory"
    return signal.Signals(-code).name if -code in set(signal.Signals) else f"status {code}"
