"""The workers of one machine, shared by its writers. It turns a shard into a stream of records."""

import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import Self

import numpy as np

from convert.entries import Row
from convert.formats.base import Packed
from convert.plan import Shard
from convert.system import resources
from convert.system.gpu import Device
from convert.system.process import ForkServer
from convert.workers import ring, worker
from convert.workers.batch import MAX_ROWS, Batch, Locator, Outcome, Place, Setup
from convert.workers.supervisor import Dispatcher, Pending, Supervisor

_SLOT_BYTES = 12 << 20
_USUAL_RECORD = 600_000
_FILL = 0.8
_DEPTH = 4  # The batches that a worker holds. It reads ahead through all of them.
_SPARE_SLOTS = 2  # For each worker, to go on with while a writer syncs.
_BATCH_SECONDS = 0.25
_FEWEST_ROWS = 4
_PATIENCE = 0.1


@dataclass
class RecordBatch:
    """A batch as its writer gets it. The memory is lent until it asks for the one after the next,
    so that the disk can take one while it prepares another."""

    rows: list[Row]
    values: list[memoryview]
    packed: Packed
    skips: list[tuple[Row, str]]
    drops: list[tuple[Row, str]]
    outcome: Outcome


class Pool:
    """Up to one supervised worker for each device, and the ring in which they leave records.

    A worker starts when a batch finds all others busy. If DALI would have nothing to do, workers on
    the CPU stand in for its devices.
    """

    def __init__(
        self, setup: Setup, devices: list[Device], locator: Locator, writers: int = 1
    ) -> None:
        self._stands_in = devices[0].uses_dali and not setup.needs_dali
        if self._stands_in:
            devices = [Device()] * sum(device.threads for device in devices)
        self.workers, self.writers = len(devices), writers
        self.locator, self._setup = locator, setup
        self._on_cpu, self._wanted_rows = devices[0].gpu is None, devices[0].batch_rows
        record, lanes = setup.record_size, sum(device.lanes for device in devices)
        if self._wanted_rows:
            depth = max(device.lanes for device in devices) + 1
            slot_bytes = int((self._wanted_rows + 2) * (record or _USUAL_RECORD) / _FILL)
        else:
            depth, slot_bytes = _DEPTH, min(4 * (record or 0), 64 << 20)
        slot_bytes = min(max(slot_bytes, _SLOT_BYTES), 256 << 20)
        slots = (depth + _SPARE_SLOTS) * self.workers
        self._size = ring.RingSize(lanes, slots + writers, slot_bytes).within_limits()
        self._ring = ring.Ring(ring.create(self._size), self._size)
        self._free, self._reserves = list(range(slots)), list(range(slots, slots + writers))
        self._lock = threading.Condition()
        self._streams, self._serials = 0, itertools.count(1)
        self._batch_rows = self._fewest_rows = max(_FEWEST_ROWS, (self._wanted_rows or 0) // 4)
        at_once = min(lanes, resources.usable_cores())
        self._window, self._widest = at_once + 1, max(lanes + 1, (depth + _SPARE_SLOTS) * at_once)
        """The batches in flight. Their slots take memory only once used, so it grows on demand."""
        self._enough_for_cores = self._widest if self._wanted_rows else depth * at_once
        """More batches help only a GPU, and workers that read ahead from slow storage."""
        self._batches = Dispatcher(min(self.workers, at_once))
        self._server = ForkServer(worker.serve, self._ring.descriptor)
        self._supervisors = []
        numbers = iter(range(lanes))
        for device in devices:
            own = list(itertools.islice(numbers, device.lanes))
            readers = setup.readers and max(1, (setup.readers + own[0]) // lanes)
            its_setup = setup._replace(readers=readers)
            self._supervisors.append(
                Supervisor(self._batches, self._server, depth, its_setup, device, self._ring, own)
            )
        self._unstarted = iter(self._supervisors)

    def __enter__(self) -> Self:
        if self._on_cpu:  # CUDA does not survive a fork.
            self._server.open(self.workers)
        return self

    def __exit__(self, *_: object) -> None:
        self._batches.close()
        for supervisor in filter(Supervisor.is_alive, self._supervisors):
            supervisor.join()
        self._server.close()
        os.close(self._ring.descriptor)

    def stream(
        self, shard: Shard, start: int, offset: int | None = None
    ) -> Generator[RecordBatch | None]:
        """The batches from `start` on, whose records go to `offset`, and None while it waits.

        A stream that is closed early keeps its slots, so the pool must then be closed.
        """
        flying, kept_waiting, size = deque[Pending](), False, self._setup.record_size or 0
        offset = offset if size else None  # Otherwise no batch knows where it will lie.
        with self._lock:
            self._streams += 1
            lent = [self._reserves.pop()]
        try:
            while flying or start < len(shard):
                while start < len(shard) and (slot := self._take_slot(len(flying))) is not None:
                    # Batches shrink towards the end, so that the workers in use finish together.
                    fair = math.ceil((len(shard) - start) / (2 * min(self.workers, self._window)))
                    count = min(self._batch_rows, max(fair, self._fewest_rows))
                    rows = shard.rows(start, start + count)
                    places = self.locator.places(shard, start, start + len(rows))
                    ahead = rows[0].number - (flying[0].batch.rows if flying else rows)[0].number
                    at = None if offset is None else offset + ahead * size
                    flying.append(self._submit(shard, slot, rows, places, at))
                    start += len(rows)
                kept_waiting |= not (flying and flying[0].result.done())
                try:
                    answer = flying[0].result.result(_PATIENCE) if flying else None
                except TimeoutError:
                    answer = None
                if answer is None:
                    yield None
                    continue
                batch, (outcome, spilled) = flying.popleft().batch, answer
                self._adapt(outcome, kept_waiting)
                kept_waiting = False
                if places := self._second_try(batch, outcome):
                    flying.appendleft(self._submit(shard, batch.slot, batch.rows, places, offset))
                    continue
                lent.append(batch.slot)
                yield self._unpack(batch, outcome, spilled)
                if offset is not None:
                    offset += sum(outcome.sizes[: len(outcome.shapes)])
                if rest := batch.rows[outcome.handled :]:
                    places = batch.places and batch.places[outcome.handled :]
                    flying.appendleft(self._submit(shard, lent.pop(0), rest, places, offset))
                else:
                    self._release(lent.pop(0))
        finally:
            with self._lock:
                self._streams -= 1
                self._reserves.append(lent.pop())
            for slot in lent:
                self._release(slot)

    def _second_try(self, batch: Batch, outcome: Outcome) -> list[Place] | None:
        """Places that read the bad files from the root, where they may have been repaired."""
        places = batch.places if self.locator.may_be_stale else None
        if not places or all(places[at] is None for at in outcome.skips):
            return None
        return [None if at in outcome.skips else place for at, place in enumerate(places)]

    def _release(self, slot: int) -> None:
        with self._lock:
            self._free.append(slot)
            self._lock.notify()

    def _take_slot(self, held: int) -> int | None:
        with self._lock:
            if not held and not self._free:
                self._lock.wait(_PATIENCE)
            share = max(1, self._window // self._streams)
            return self._free.pop() if self._free and held < share else None

    def _submit(
        self, shard: Shard, slot: int, rows: list[Row], places: list[Place] | None, at: int | None
    ) -> Pending:
        pending = Pending(Batch(next(self._serials), slot, rows, places, at, shard.split))
        if not self._batches.put(pending) and (another := next(self._unstarted, None)):
            another.start()
        return pending

    def _adapt(self, outcome: Outcome, kept_waiting: bool) -> None:
        """Size batches to fit a slot and to end soon. Their size never shows in the output."""
        sizes = outcome.sizes[: len(outcome.shapes)]
        room = _FILL * self._size.slot_bytes - sum(outcome.sizes[len(sizes) :])
        by_size = room * len(sizes) / sum(sizes) if sizes else MAX_ROWS
        by_time = _BATCH_SECONDS * outcome.handled / max(outcome.metrics.seconds.working, 1e-6)
        by_time = min(max(_FEWEST_ROWS, by_time), self._wanted_rows or MAX_ROWS)
        self._batch_rows = max(1, int(min(by_size, by_time, 2 * self._batch_rows)))
        reads_ahead = outcome.metrics.seconds.read_asleep > outcome.metrics.seconds.working
        grows = kept_waiting and (reads_ahead or self._window < self._enough_for_cores)
        # A record too large for a slot waits in the parent's memory, so keep few in flight.
        oversized = max(sizes, default=0) > max(self._size.slot_bytes, _SLOT_BYTES)
        self._window = min(self._window + grows, self.workers + 1 if oversized else self._widest)

    def _unpack(self, batch: Batch, outcome: Outcome, spilled: list[bytes]) -> RecordBatch:
        slot, values, padded = self._ring.slot(batch.slot), [], []
        margins = {size: self._setup.format.packer.margins(size) for size in set(outcome.sizes)}
        for start, size in zip(outcome.offsets, outcome.sizes, strict=False):
            before, after = margins[size]
            values.append(slot[start : start + size])
            padded.append(slot[start - before : start + size + after])
        values += map(memoryview, spilled)
        if outcome.sums_shape:
            outcome.stats.sums = np.frombuffer(values.pop(), np.uint16).reshape(outcome.sums_shape)
        packed = Packed(padded[: len(values)], outcome.checksum, batch.offset)
        if self._stands_in:
            outcome.metrics.counts.cpu_decoded = len(outcome.shapes)
        skips = [(batch.rows[index], reason) for index, reason in outcome.skips.items()]
        drops = [(batch.rows[index], reason) for index, reason in outcome.drops.items()]
        return RecordBatch(outcome.stored(batch.rows), values, packed, skips, drops, outcome)
