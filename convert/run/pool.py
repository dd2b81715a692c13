"""The workers of one machine, shared by its writers. It turns a shard into a stream of records."""

import itertools
import math
import os
import pickle
import queue
import threading
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from convert.entries import Row
from convert.formats import stores
from convert.job import Job
from convert.meter import Meter
from convert.picture import Shape
from convert.plan import Shard
from convert.run import ring
from convert.run.batch import MAX_ROWS, Batch, Outcome
from convert.run.tender import Tender, Ticket
from convert.sources.root import Root

_SLOT_BYTES = 4 << 20
_SLOTS_PER_WORKER = 5  # Two at the worker, and the rest to work on while a writer syncs.
_BATCH_SECONDS = 0.25
_PATIENCE = 0.1


@dataclass
class Converted:
    """A batch as its writer gets it. The memory is lent only until it asks for the next."""

    rows: list[Row]
    values: list[memoryview]
    shapes: list[Shape]
    skips: list[tuple[Row, str]]
    sums: NDArray[np.uint16] | None
    squares: list[int]
    meter: Meter


class Converter(Protocol):
    def stream(self, shard: Shard, start: int) -> Generator[Converted | None]:
        """The shard's batches in order, with None between them whenever one keeps us waiting."""


class Pool:
    def __init__(self, job: Job, files: Root, workers: int) -> None:
        self.workers = workers
        slot_bytes = max(_SLOT_BYTES, min(4 * (stores.record_size(job) or 0), 64 << 20))
        self._layout = ring.Layout(workers, _SLOTS_PER_WORKER * workers, slot_bytes).within_limits()
        self._descriptor = ring.create(self._layout)
        self._ring = ring.Ring(self._descriptor, self._layout)
        self._free = list(range(self._layout.slots))
        self._lock = threading.Condition()
        self._streams, self._serials = 0, itertools.count(1)
        self._batch_rows, self._window = 4, workers + 1
        self._tickets: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._tenders = [
            Tender(
                self._tickets,
                2,
                pickle.dumps((job, files, self._layout, index)),
                self._descriptor,
                self._ring.status(index),
                job.image_timeout,
            )
            for index in range(workers)
        ]

    def __enter__(self) -> Self:
        for tender in self._tenders:
            tender.start()
        return self

    def __exit__(self, *_: object) -> None:
        for tender in self._tenders:
            tender.closing = True
        for _tender in self._tenders:
            self._tickets.put(None)
        for tender in self._tenders:
            tender.join()
        os.close(self._descriptor)

    def stream(self, shard: Shard, start: int) -> Generator[Converted | None]:
        """A stream that is left unfinished keeps its slots, so the pool must then be closed."""
        flying: deque[Ticket] = deque()
        with self._lock:
            self._streams += 1
        try:
            while flying or start < len(shard):
                while start < len(shard) and (slot := self._take_slot(len(flying))) is not None:
                    # Batches shrink towards the end, so that all workers finish together.
                    fair = math.ceil((len(shard) - start) / (2 * self.workers))
                    rows = shard.rows(start, start + min(self._batch_rows, max(fair, 4)))
                    flying.append(self._submit(slot, rows))
                    start += len(rows)
                try:
                    answer = flying[0].result.result(_PATIENCE) if flying else None
                except TimeoutError:
                    answer = None
                if answer is None:
                    yield None
                    continue
                batch, (outcome, spilled) = flying.popleft().batch, answer
                self._adapt(outcome)
                yield self._unpack(batch, outcome, spilled)
                if rest := batch.rows[outcome.handled :]:
                    flying.appendleft(self._submit(batch.slot, rest))
                else:
                    with self._lock:
                        self._free.append(batch.slot)
                        self._lock.notify()
        finally:
            with self._lock:
                self._streams -= 1

    def _take_slot(self, held: int) -> int | None:
        with self._lock:
            if not held and not self._free:
                self._lock.wait(_PATIENCE)
            share = max(1, self._window // self._streams)
            return self._free.pop() if self._free and held < share else None

    def _submit(self, slot: int, rows: list[Row]) -> Ticket:
        ticket = Ticket(Batch(next(self._serials), slot, rows))
        self._tickets.put(ticket)
        return ticket

    def _adapt(self, outcome: Outcome) -> None:
        """Size batches to fit a slot and to end soon. Their size never shows in the output."""
        sizes = outcome.sizes[: len(outcome.shapes)]
        room = 0.8 * self._layout.slot_bytes - sum(outcome.sizes[len(sizes) :])
        by_size = room * len(sizes) / sum(sizes) if sizes else MAX_ROWS
        busy = sum(seconds for stage, seconds in outcome.meter.seconds.items() if stage != "idle")
        by_time = _BATCH_SECONDS * outcome.handled / max(busy, 1e-6)
        self._batch_rows = max(1, int(min(by_size, by_time, MAX_ROWS, 2 * self._batch_rows)))
        # A record too large for a slot waits in the parent's memory, so keep few in flight.
        oversized = max(sizes, default=0) > max(self._layout.slot_bytes, _SLOT_BYTES)
        self._window = self.workers + 1 if oversized else self._layout.slots

    def _unpack(self, batch: Batch, outcome: Outcome, spilled: list[bytes]) -> Converted:
        slot, edges = self._ring.slot(batch.slot), [0, *outcome.sizes[: outcome.in_slot]]
        values = [slot[a:b] for a, b in itertools.pairwise(itertools.accumulate(edges))]
        values += map(memoryview, spilled)
        sums = None
        if outcome.sums_shape:
            sums = np.frombuffer(values.pop(), np.uint16).reshape(outcome.sums_shape)
        handled = batch.rows[: outcome.handled]
        rows = [row for index, row in enumerate(handled) if index not in outcome.skips]
        skips = [(handled[index], reason) for index, reason in outcome.skips.items()]
        return Converted(rows, values, outcome.shapes, skips, sums, outcome.squares, outcome.meter)
