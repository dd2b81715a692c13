"""Handing each batch to the worker that has been idle for the shortest time, and so is warm."""

import threading
from collections import deque
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class Dispatcher(Generic[T]):
    """A queue whose items leave in order, and whose takers are served last come, first served."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._idle: list[SimpleQueue[T | None]] = []
        self._lock = threading.Lock()
        self.closed = False

    def put(self, item: T) -> bool:
        """Whether a taker was idle. If not, the item waits for the next one."""
        with self._lock:
            if was_idle := bool(self._idle):
                self._idle.pop().put(item)
            else:
                self._items.append(item)
        return was_idle

    def take(self, wait: bool = True) -> T | None:
        """None once it is closed, or if there is no item and we do not `wait`."""
        with self._lock:
            if self.closed or not (self._items or wait):
                return None
            if self._items:
                return self._items.popleft()
            self._idle.append(inbox := SimpleQueue[T | None]())
        return inbox.get()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            while self._idle:
                self._idle.pop().put(None)
