"""Keeping reads in flight ahead of their use, as many as it takes to hide their latency."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

from convert.picture import Content, size_of
from convert.system import resources

_BUFFER_BYTES = 64 << 20
_MOST_READERS, _SPARE_FILES = 128, 8
_TOO_QUICK_FOR_THREADS = 250e-6
# To tell sleep from work costs half as much as a read from the cache. So once that many reads in a
# row have not slept, only one in a few is watched.
_AWAKE_IN_A_ROW, _ONE_IN, _SHORTEST_SLEEP = 256, 16, 30e-6


class Read:
    """One read, and its result once it is done."""

    __slots__ = ("asleep", "data", "done", "dropped", "error", "fetch", "seconds", "stall")

    def __init__(self, fetch: Callable[[], Content]) -> None:
        self.fetch = fetch
        self.data: Content = b""
        self.seconds = self.asleep = self.stall = 0.0
        """How long it took, waited for the storage, and kept its taker waiting for that."""
        self.error: Exception | None = None
        self.done = self.dropped = False

    def run(self, may_sleep: bool = True) -> None:
        stopwatch, started = resources.Stopwatch() if may_sleep else None, perf_counter()
        try:
            self.data = self.fetch()
        except Exception as error:  # Raised again for the one who takes it.
            self.error = error
        computing, self.asleep = stopwatch.read() if stopwatch else (perf_counter() - started, 0)
        self.seconds = computing + self.asleep


class ReadAhead:
    """Reads are taken, or dropped, in the order in which they were added.

    It has no threads until reads are slow: from the page cache, reading in line is the cheapest.
    """

    def __init__(self, fixed: int | None) -> None:
        wanted = fixed or _MOST_READERS
        allowed = resources.spare_files(wanted + _SPARE_FILES) - _SPARE_FILES
        self._fixed, self._most = fixed, max(1, min(wanted, allowed))
        self._limit = self._most if fixed else 0
        self._waiting: deque[Read] = deque()
        self._lock = threading.Lock()
        self._work, self._arrival = threading.Condition(self._lock), threading.Condition(self._lock)
        self._threads = self._running = self._buffered = self._awake = 0
        self._latency = 0.0
        self._closed = False

    def add(self, fetches: Iterable[Callable[[], Content]]) -> list[Read]:
        reads = list(map(Read, fetches))
        with self._lock:
            self._waiting.extend(reads)
            self._wake()
        return reads

    def take(self, read: Read) -> Any:
        with self._lock:
            in_line = not self._limit and bool(self._waiting) and self._waiting[0] is read
            if in_line:
                self._waiting.popleft()
            else:
                started = perf_counter()
                while not read.done:
                    self._arrival.wait()
                read.stall = min(perf_counter() - started, read.asleep)
                self._release(read)
        if in_line:
            read.run(may_sleep=self._awake < _AWAKE_IN_A_ROW or not self._awake % _ONE_IN)
            read.stall = read.asleep
            self._awake = self._awake + 1 if read.asleep < _SHORTEST_SLEEP else 0
        data, read.data = read.data, b""
        if read.error:
            raise read.error
        return data

    def drop(self, reads: Iterable[Read]) -> None:
        with self._lock:
            for read in reads:
                read.dropped = True
                if read.done:
                    self._release(read)
                elif self._waiting and self._waiting[0] is read:
                    self._waiting.popleft()

    def tune(self, reads: list[Read], work: float) -> None:
        """From some reads that are done, and the mean seconds that each image then kept us busy."""
        if self._fixed:
            return
        # A few reads sleep while another thread runs Python, which says nothing of the storage.
        usual = sorted(read.asleep for read in reads)[: len(reads) - len(reads) // 16]
        latency = sum(usual) / len(usual)
        self._latency = (self._latency + latency) / 2 if self._latency else latency
        # Little's law gives the reads that must overlap. Twice that absorbs the slow ones.
        wanted = math.ceil(2 * self._latency / max(work, 1e-5)) + 1
        quick = self._latency < max(_TOO_QUICK_FOR_THREADS, 0.15 * work)
        stalled = any(read.stall > _TOO_QUICK_FOR_THREADS for read in reads)
        with self._lock:
            if self._limit and not (stalled or self._waiting or self._running):
                # They are well ahead, so what they took was perhaps a wait for each other.
                wanted = min(wanted, max(1, self._limit * 7 // 8))
            self._limit = 0 if quick else min(wanted, self._most)
            self._wake()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._work.notify_all()

    def _release(self, read: Read) -> None:
        was_full = self._buffered >= _BUFFER_BYTES
        self._buffered -= size_of(read.data)
        if was_full:
            self._wake()

    def _wake(self) -> None:
        while self._threads < min(self._limit, self._running + len(self._waiting)):
            threading.Thread(target=self._serve, daemon=True).start()
            self._threads += 1
        self._work.notify(max(0, self._limit - self._running))

    def _serve(self) -> None:
        with self._lock:
            while not self._closed:
                is_full = self._running >= self._limit or self._buffered >= _BUFFER_BYTES
                if is_full or not self._waiting:
                    self._work.wait()
                    continue
                read = self._waiting.popleft()
                self._running += 1
                self._lock.release()
                read.run()
                self._lock.acquire()
                self._running -= 1
                self._buffered += 0 if read.dropped else size_of(read.data)
                read.done = True
                self._arrival.notify()
