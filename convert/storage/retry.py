"""Trying a failed request again."""

import contextlib
import errno
import random
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from convert.system import signals

T = TypeVar("T")
_JITTER = random.SystemRandom()  # Or all workers would come back at the same moment.
patience = ContextVar[float]("patience", default=30)
"""The seconds for which to retry. A root or a file keeps those with which it was opened."""


@contextlib.contextmanager
def retrying_for(seconds: float) -> Iterator[None]:
    token = patience.set(seconds)
    try:
        yield
    finally:
        patience.reset(token)


def retry(
    call: Callable[[], T],
    seconds: float,
    should_retry: Callable[[Exception], bool] = lambda error: isinstance(error, OSError),
) -> T:
    """With growing pauses. The last error is raised once `seconds` have passed since the first."""
    give_up, pause = 0.0, 0.05
    while True:
        try:
            return call()
        except Exception as error:
            give_up = give_up or time.monotonic() + seconds
            if time.monotonic() >= give_up or signals.stopping or not should_retry(error):
                raise
        time.sleep(pause * _JITTER.uniform(0.5, 1))
        pause = min(2 * pause, 1)


def is_transient(error: Exception) -> bool:
    """Stricter than the default, for a file that has never been read."""
    return isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE)
