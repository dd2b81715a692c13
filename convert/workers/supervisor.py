"""The parent's side of one worker: it feeds it, watches it, and replaces it when it dies."""

import contextvars
import threading
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain, islice
from queue import SimpleQueue

from convert import text
from convert.errors import ConvertError, explain, log, memory_limit
from convert.system import gpu
from convert.system.gpu import Device, DeviceError, DeviceLostError
from convert.system.process import Child, ForkServer
from convert.workers.batch import STARTING, WHOLE_BATCH, Batch, Outcome, Setup
from convert.workers.ring import Ring

_TICK = 0.1
# A worker may also be killed from outside, so one death proves nothing against an image.
_CRASHES_TO_SKIP, _HANGS_TO_SKIP, _BLAMELESS_DEATHS = 3, 2, 20
_FAILED_STARTS = 3
# More than these say that the device is at fault, and not the images.
_MOST_ON_CPU_IN_A_BATCH, _MOST_LOSSES_IN_A_ROW = 8, 5


@dataclass(eq=False)
class Pending:
    """A batch that has been submitted, and the deaths that each of its rows has caused."""

    batch: Batch
    result: Future[tuple[Outcome, list[bytes]]] = field(default_factory=Future)
    strikes: Counter[int] = field(default_factory=Counter)


class Dispatcher:
    """Gives each batch, in order, to the supervisor that became idle last, whose worker is warm."""

    def __init__(self, workers: int = 1) -> None:
        self._workers = workers
        self._waiting: deque[Pending] = deque()
        self._idle: list[SimpleQueue[Pending | None]] = []
        self._lock = threading.Lock()
        self.closed = False

    def put(self, batch: Pending) -> bool:
        """Whether a supervisor was idle. If not, the batch waits for the next one."""
        with self._lock:
            if was_idle := bool(self._idle):
                self._idle.pop().put(batch)
            else:
                self._waiting.append(batch)
        return was_idle

    def take(self, wait: bool = True, for_later: bool = False) -> Pending | None:
        """None once it is closed, or if there is no batch and we do not `wait`.

        One `for_later` is given only if that leaves one for each of the other workers.
        """
        reserved = self._workers - 1 if for_later else 0
        with self._lock:
            if self.closed or not (wait or len(self._waiting) > reserved):
                return None
            if self._waiting:
                return self._waiting.popleft()
            self._idle.append(inbox := SimpleQueue[Pending | None]())
        return inbox.get()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            while self._idle:
                self._idle.pop().put(None)


class Supervisor(threading.Thread):
    """Holds up to `depth` batches at a time, and starts its worker for the first."""

    def __init__(
        self,
        batches: Dispatcher,
        server: ForkServer,
        depth: int,
        setup: Setup,
        device: Device,
        ring: Ring,
        lanes: list[int],
    ) -> None:
        super().__init__(target=contextvars.copy_context().run, args=(self._serve,), daemon=True)
        self._batches, self._server, self._depth, self._ring = batches, server, depth, ring
        self._setup, self._device, self._lanes = setup, device, lanes
        self._statuses = list(map(ring.status, lanes))
        self._held: deque[Pending] = deque()
        self._sent = self._blameless_deaths = self._failed_starts = self._losses = 0
        self._child: Child | None = None
        self._answered = False

    def _serve(self) -> None:
        try:
            while self._take_batches():
                child = self._child or self._launch()
                try:
                    self._exchange(child)
                except EOFError:
                    self._blame(child, hung=False)
                except DeviceLostError as error:
                    self._give_to_cpu(child, error)
        except Exception as error:
            for pending in chain(self._held, iter(self._batches.take, None)):
                pending.result.set_exception(error)
        finally:
            if self._child:
                self._child.connection.close()  # So that all workers leave at once.
                self._child.stop()

    def _take_batches(self) -> bool:
        # Until its worker has answered, it takes one batch, and leaves the rest to others.
        while len(self._held) < (self._depth if self._answered else 1):
            for_later = len(self._held) >= len(self._lanes)
            if not (pending := self._batches.take(not self._held, for_later)):
                break
            self._held.append(pending)
        return not self._batches.closed

    def _launch(self) -> Child:
        try:
            self._child = self._server.start_child()
        except OSError as error:
            raise ConvertError(
                f"cannot start a worker: {explain(error)}. Use fewer --workers."
            ) from None
        self._child.send((self._setup, self._device, self._ring.size, self._lanes))
        self._sent = 0
        return self._child

    def _exchange(self, child: Child) -> None:
        """Send the batches that the worker lacks, and wait for an answer."""
        # While an image to blame is sought, no other lane may be at work.
        most = 1 if any(held.batch.one_by_one for held in self._held) else len(self._held)
        for pending in islice(self._held, self._sent, most):
            child.send(pending.batch)
            self._sent += 1
        # Counting ticks, not reading the clock, so that a suspended run is not taken for a hang.
        while not child.has_answered(_TICK):
            if self._batches.closed:
                return
            busy = self._busy()
            stuck, starting = child.stuck_for(busy, _TICK), STARTING in busy.values()
            if starting and stuck >= max(gpu.START_SECONDS, self._setup.image_timeout):
                raise DeviceError(f"DALI did not start on {self._device.place} in {stuck:.0f} s.")
            if busy and not starting and stuck >= self._setup.image_timeout:
                return self._blame(child, hung=True)
        outcome: Outcome = child.receive()
        spilled = [child.receive_bytes() for _ in outcome.sizes[len(outcome.offsets) :]]
        self._sent, self._answered = self._sent - 1, True
        self._blameless_deaths = self._failed_starts = 0
        pending = next(held for held in self._held if held.batch.serial == outcome.serial)
        self._held.remove(pending)
        if not pending.batch.lost_device:
            self._losses = 0
        pending.result.set_result((outcome, spilled))

    def _busy(self) -> dict[int, int]:
        """The batches that the worker is decoding, each with what its status says of the row."""
        return {serial: row for serial, row in map(memoryview.tolist, self._statuses) if row}

    def _stop_worker(self, child: Child, has_died: bool) -> tuple[str, dict[int, int]]:
        """How it ended, and what it was decoding. The next worker gets the same batches."""
        end, self._child = child.stop(has_died), None
        busy = self._busy()
        for status in self._statuses:
            status[1] = 0
        return end, busy

    def _give_to_cpu(self, child: Child, error: DeviceLostError) -> None:
        """CUDA does not say which image broke it, and to find out would cost another worker."""
        _, busy = self._stop_worker(child, has_died=True)
        self._losses += 1
        if self._losses >= _MOST_LOSSES_IN_A_ROW:
            raise DeviceError(f"{error} That happens with batch after batch.")
        for batch in (held.batch for held in self._held):
            if batch.serial in busy and not batch.lost_device:
                batch.lost_device = True
                log.warning(
                    f"{self._device.place} failed during the batch of "
                    f"{text.count(len(batch.rows), 'image')} that begins with "
                    f"{text.show(batch.rows[0].name)}, so that batch is decoded without DALI."
                )

    def _blame(self, child: Child, hung: bool) -> None:
        """Count a death or a hang against what was being decoded."""
        end, busy = self._stop_worker(child, has_died=not hung)
        cause = f"{end}, perhaps for lack of memory" if end == "SIGKILL" else end
        if STARTING in busy.values():
            self._failed_starts += 1
            if self._failed_starts >= _FAILED_STARTS:
                raise DeviceError(f"DALI crashes as it starts on {self._device.place} ({cause}).")
            return
        if not (suspects := [held for held in self._held if held.batch.serial in busy]):
            self._blameless_deaths += 1
            if self._blameless_deaths >= _BLAMELESS_DEATHS or end.startswith("status"):
                raise ConvertError(f"workers keep dying ({cause}), and no image is the cause.")
        for pending in suspects:
            if (row := busy[pending.batch.serial]) == WHOLE_BATCH:
                pending.batch.one_by_one = True
            else:
                self._strike(pending, row - 1, hung, end, cause)

    def _strike(self, pending: Pending, index: int, hung: bool, end: str, cause: str) -> None:
        batch, name = pending.batch, text.show(pending.batch.rows[index].name)
        pending.strikes[index] += 1
        if pending.strikes[index] < (_HANGS_TO_SKIP if hung else _CRASHES_TO_SKIP):
            return
        if self._device.uses_dali and not batch.avoids_dali(index):
            batch.on_cpu.add(index)
            del pending.strikes[index]
            if len(batch.on_cpu) >= _MOST_ON_CPU_IN_A_BATCH:
                failure = "DALI hangs." if hung else f"DALI crashes ({cause})."
                raise DeviceError(f"{failure} That happens with image after image.")
            log.warning(
                f"{name} brings down the worker that decodes it, so it is tried without DALI."
            )
        elif self._setup.transform and (hung or _is_crash(end)):  # That is no reason to skip it.
            fault = (
                f"took over --image-timeout {self._setup.image_timeout:g}"
                if hung
                else f"crashed ({cause})"
            )
            raise ConvertError(
                f"--transform or the decoder {fault} at {name}. To leave that image out, name it "
                "in the file of --exclude."
            )
        elif hung:
            batch.given_up[index] = f"it hangs the decoder for over {self._setup.image_timeout:g} s"
        elif _is_crash(end):
            batch.given_up[index] = f"it crashes the decoder ({cause})"
        else:
            raise ConvertError(
                f"workers keep dying at {name} ({cause}{memory_limit()}). Give the run more "
                "memory, or use fewer --workers."
            )
        if len({*batch.on_cpu, *batch.given_up}) == len(batch.rows) >= 4 and not self._answered:
            raise ConvertError(f"the decoder fails on every image ({cause}). Run convert doctor.")


def _is_crash(end: str) -> bool:
    """Whether the decoder itself failed. Libraries also abort when they are refused memory."""
    if end == "SIGABRT":
        return not memory_limit()
    return end.startswith(("status", "SIGSEGV", "SIGFPE", "SIGILL"))
