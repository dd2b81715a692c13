"""Starting a child process and watching it. A child imports this first, so it is light."""

import atexit
import contextlib
import gc
import os
import pickle
import resource
import select
import signal
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import multiprocess
from multiprocess import reduction, resource_tracker

from convert.errors import ConvertError, explained
from convert.system import resources, signals

_NAME = "convert-worker"
_spawning = threading.Lock()


def fork(serve: Callable[..., None], *descriptors: int) -> "Child":
    """Run `serve(connection, *descriptors)`, which may be any closure. See `may_fork`."""
    return _start("fork", serve, *descriptors)


def spawn(serve: Callable[..., None], *descriptors: int) -> "Child":
    """The same in a new interpreter, which unpickles `serve` once its environment is set."""
    with _spawning, _apart_from_the_script():
        resource_tracker.ensure_running()  # Starting it would undo the signal mask.
        return _start("spawn", pickle.dumps(serve), *map(_Inherited, descriptors))


def may_fork() -> bool:
    """A fork is safe only while no other thread runs."""
    return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1


class Child:
    """The parent's end of a child process, which ends when its parent does."""

    def __init__(self, connection: Any, pid: int, end: Callable[[bool], str]) -> None:
        self.connection, self.pid, self._end = connection, pid, end
        self._poller = select.poll()
        self._poller.register(self.connection, select.POLLIN)
        self._progress: object = None
        self._stuck = self._computed = 0.0

    def send(self, message: object) -> None:
        """A child that has failed has said why, and `receive` tells that though it is gone."""
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(pickle.dumps(message))

    def has_answered(self, seconds: float) -> bool:
        """Waits for that. The connection's own `poll` builds a selector for every call."""
        return bool(self._poller.poll(1000 * seconds))

    def receive(self) -> Any:
        """Raises the child's ConvertError, or EOFError if it has died."""
        if isinstance(message := pickle.loads(self.receive_bytes()), ConvertError):
            raise message
        return message

    def receive_bytes(self) -> bytes:
        try:
            return bytes(self.connection.recv_bytes())
        except OSError as error:  # Killed in the middle of a message.
            raise EOFError from error

    def stuck_for(self, progress: object, waited: float) -> float:
        """The seconds for which `progress` has stood still, of those that the caller has waited.

        Time in which the child was stopped, swapping or waiting for a core does not count.
        """
        state, computed = resources.activity(self.pid)
        spent = waited if state == "S" else computed - self._computed
        self._stuck = self._stuck + spent if progress == self._progress else 0
        self._progress, self._computed = progress, computed
        return self._stuck

    def stop(self, has_died: bool = False) -> str:
        """Kill it, and say how it ended: by a signal's name, or as "status 1"."""
        with self.connection:
            return self._end(has_died)


def reply(connection: Any, message: object) -> None:
    """In the child."""
    connection.send_bytes(pickle.dumps(message))


def _start(method: str, *arguments: object) -> Child:
    context = multiprocess.get_context(method)
    ours, theirs = context.Pipe()
    process = context.Process(target=_boot, name=_NAME, args=(theirs, *arguments), daemon=True)
    with signals.held_back(), theirs:
        process.start()
    return Child(ours, process.pid, partial(_kill, process))


def _kill(process: Any, has_died: bool) -> str:
    process.join(1 if has_died else 0)
    process.kill()
    process.join(2)  # One stuck in a read from a dead mount may never go.
    code = -signal.SIGKILL if process.exitcode is None else process.exitcode
    return signal.Signals(-code).name if -code in set(signal.Signals) else f"status {code}"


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


def _boot(connection: Any, serve: Callable[..., None] | bytes, *descriptors: int) -> None:
    if callable(serve):
        gc.freeze()
        _close_inherited(connection.fileno())
    multiprocess.current_process().daemon = False  # A daemon may not have children.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or each child starts a thread for every core.
    gc.set_threshold(resources.GC_THRESHOLD)
    warnings.simplefilter("ignore")
    resources.tune_memory()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crashing image is a result, not a dump.
    # Image libraries print complaints that name no file. Reasons and errors go through the pipe.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        with explained():
            (serve if callable(serve) else pickle.loads(serve))(connection, *descriptors)
    except EOFError:
        pass  # The parent has gone.
    except ConvertError as error:
        reply(connection, error)
    except Exception:
        reply(
            connection, ConvertError(f"a worker failed, which is a bug:\n{traceback.format_exc()}")
        )
    finally:
        os._exit(0)


def _close_inherited(kept: int) -> None:
    """Only the parent may hold the output's locks, and the ends that close when it dies."""
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, kept}:
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{descriptor}")
            if target.startswith("socket:") or target.endswith(".lock"):
                os.close(descriptor)
