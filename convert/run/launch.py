"""Starting a worker process. The child imports this first, so it imports nothing heavy."""

import contextlib
import gc
import os
import signal
import sys
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any

import multiprocess
from multiprocess import reduction, resource_tracker

from convert import machine

_STOPS = {signal.SIGINT, signal.SIGTERM}
_starting = threading.Lock()


class _Inherited:
    """A descriptor that arrives in the child as its plain number."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (reduction.DupFd(self._descriptor),)


def _detach(duplicate: Any) -> Any:
    return duplicate.detach()


def start_worker(ring: int) -> tuple[Any, Any]:
    """A new process and the connection to it.

    It is spawned, since a replacement starts while writer threads run, and CUDA forbids a fork.
    """
    context = multiprocess.get_context("spawn")
    with _starting, _apart_from_the_script():
        ours, theirs = context.Pipe()
        process = context.Process(target=_boot, args=(theirs, _Inherited(ring)), daemon=True)
        resource_tracker.ensure_running()  # Starting it would undo the mask below.
        # Ctrl-C reaches the whole process group, and only the parent is to act on it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
    return process, ours


@contextlib.contextmanager
def _apart_from_the_script() -> Iterator[None]:
    """A child would run its parent's script again, and import a random.py in the folder."""
    script, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    unset = "PYTHONSAFEPATH" not in os.environ
    os.environ.setdefault("PYTHONSAFEPATH", "1")
    try:
        yield
    finally:
        sys.modules["__main__"] = script
        if unset:
            del os.environ["PYTHONSAFEPATH"]


def _boot(connection: Any, ring: int) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or each worker starts a thread for every core.
    gc.set_threshold(machine.GC_THRESHOLD)
    warnings.simplefilter("ignore")
    from convert.run.worker import serve

    # Image libraries print complaints that name no file. Reasons and errors go through the pipe.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    serve(connection, ring)
