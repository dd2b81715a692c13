"""Starting a worker process. The child imports this first, so it imports nothing heavy."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any

import multiprocess
from multiprocess import reduction, resource_tracker

from convert.system import resources, signals

_NAME = "convert-worker"
_starting = threading.Lock()


class _Inherited:
    """A descriptor that arrives in the child as its plain number."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (reduction.DupFd(self._descriptor),)


def _detach(duplicate: Any) -> Any:
    return duplicate.detach()


@atexit.register
def _kill_strays() -> None:
    """An interrupt can strand a worker. multiprocess would send it SIGTERM, and wait for ever.

    This runs before multiprocess's own handler, which importing `resource_tracker` registered.
    """
    for process in multiprocess.active_children():
        if process.name == _NAME:
            process.kill()


def may_fork() -> bool:
    """A fork saves each worker its imports, but is safe only while no other thread runs."""
    return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1


def start_worker(ring: int, fork: bool) -> tuple[Any, Any]:
    """A new process and the connection to it."""
    context = multiprocess.get_context("fork" if fork else "spawn")
    with _starting, _apart_from_the_script():
        ours, theirs = context.Pipe()
        if fork:
            importlib.import_module("convert.workers.worker")
            process = context.Process(target=_after_fork, args=(theirs, ring), daemon=True)
        else:
            process = context.Process(target=_boot, args=(theirs, _Inherited(ring)), daemon=True)
            resource_tracker.ensure_running()  # Starting it would undo the mask below.
        process.name = _NAME
        with signals.held_back(), theirs:
            process.start()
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


def _after_fork(connection: Any, ring: int) -> None:
    """Only the parent may hold the output's locks, and the ends that close when it dies."""
    gc.freeze()
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, connection.fileno()}:
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{descriptor}")
            if target.startswith("socket:") or target.endswith(".lock"):
                os.close(descriptor)
    _boot(connection, ring)


def _boot(connection: Any, ring: int) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or each worker starts a thread for every core.
    gc.set_threshold(resources.GC_THRESHOLD)
    warnings.simplefilter("ignore")
    from convert.workers.worker import serve

    # Image libraries print complaints that name no file. Reasons and errors go through the pipe.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    serve(connection, ring)
