"""Threads that work for a call, so that what they log counts as that call's."""

import contextvars
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")


class Executor(ThreadPoolExecutor):
    """Runs each task with the context variables of the thread that submitted it."""

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return super().submit(contextvars.copy_context().run, partial(work, *args, **kwargs))


def in_parallel(request: Callable[[Item], T], items: Iterable[Item], at_once: int = 16) -> list[T]:
    """For work that mostly waits. After a failure or an interrupt, no more is begun."""
    with Executor(at_once) as threads:
        return list(threads.map(request, items))
