"""Starting child processes and watching them. A child imports this first, so it is light."""

import atexit
import contextlib
import ctypes
import errno
import gc
import os
import pickle
import resource
import select
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import multiprocess
import multiprocess.util
from multiprocess import reduction
from multiprocess.connection import Connection, Pipe

from convert.errors import PROCESS_LIMIT, ConvertError, explained
from convert.system import resources, signals

T = TypeVar("T")
_NAME = "convert-worker"
_PR_SET_PDEATHSIG = 1
_CHILD_MARK = "--multiprocessing-fork"  # By this, other tools tell a Python's child from a program.
_SPAWN = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from convert.system.process import spawn_main; spawn_main(sys.argv[2])"
)


def fork(serve: Callable[..., None], *descriptors: int) -> "Child":
    """Run `serve(connection, *descriptors)`, which may be any closure. See `may_fork`."""
    ours, theirs = Pipe()
    process = multiprocess.get_context("fork").Process(
        target=_boot, name=_NAME, args=(theirs, serve, *descriptors), daemon=True
    )
    with _starting(), theirs:
        process.start()
    return Child(ours, process.pid, partial(_kill_forked, process))


def spawn(serve: Callable[..., None], *descriptors: int) -> "Child":
    """The same in a new interpreter, which unpickles `serve` once its environment is set.

    multiprocess would run the caller's script again in it, and leave a process of its own behind.
    """
    pickled, (ours, theirs) = pickle.dumps(serve), Pipe()
    passed = theirs.fileno(), *descriptors
    python = sys.executable, *multiprocess.util._args_from_interpreter_flags()
    path = (str(folder or multiprocess.process.ORIGINAL_DIR) for folder in sys.path)
    command = [*python, "-c", _SPAWN, _CHILD_MARK, ",".join(map(str, passed)), *path]
    with _starting(), theirs:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=passed)
    child = Child(ours, process.pid, partial(_kill_spawned, process))
    with contextlib.suppress(ConnectionError):
        ours.send_bytes(pickled)
    return child


def spawn_main(passed: str) -> None:
    """Where a spawned child begins."""
    own, *descriptors = map(int, passed.split(","))
    _boot(Connection(own), None, *descriptors)


def call(work: Callable[[], T], seconds: float | None = None) -> T:
    """In a new interpreter, so both it and its answer are pickled. Raises ConvertError."""
    child = spawn(partial(_answer, work))
    try:
        if seconds and not child.has_answered(seconds):
            raise ConvertError(f"a child process gave no answer in {seconds} s.")
        answer: T = child.receive()
    except EOFError:
        raise ConvertError(f"a child process died of {child.stop(has_died=True)}.") from None
    finally:
        child.stop()
    return answer


def _answer(work: Callable[[], object], connection: Any) -> None:
    reply(connection, work())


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


class ForkServer:
    """A process with only one thread, which can therefore `fork` for any of ours.

    Its children share its imports, so each starts in milliseconds. While there is no server, before
    `open` or after its death, they are spawned.
    """

    def __init__(self, serve: Callable[..., None], *descriptors: int) -> None:
        self._serve, self._descriptors = serve, descriptors
        self._server: Child | None = None
        self._only_child: Child | None = None
        self._lock = threading.Lock()

    def open(self, children: int) -> None:
        """Call it before starting threads, and the server has no imports to repeat either."""
        if children == 1 and may_fork():  # Then it takes no server.
            self._only_child = fork(partial(_follow_the_parent, self._serve), *self._descriptors)
        elif sys.platform == "linux":
            start = fork if may_fork() else spawn
            self._server = start(partial(_answer_requests, self._serve), *self._descriptors)

    def close(self) -> None:
        for child in filter(None, (self._server, self._only_child)):
            child.stop()

    def start_child(self) -> Child:
        """Raises OSError."""
        if child := self._only_child:
            self._only_child = None
            return child
        if server := self._server:
            with self._lock, contextlib.suppress(EOFError, ConnectionError):
                server.send(None)
                if isinstance(pid := server.receive(), OSError):
                    raise pid
                connection = Connection(reduction.recv_handle(server.connection))
                return Child(connection, pid, partial(self._stop_child, server, pid))
        return spawn(self._serve, *self._descriptors)

    def _stop_child(self, server: Child, pid: int, has_died: bool) -> str:
        with self._lock, contextlib.suppress(EOFError):
            server.send((pid, has_died))
            return str(server.receive())
        return "SIGKILL"  # It went with the server.


def _answer_requests(serve: Callable[..., None], connection: Any, *descriptors: int) -> None:
    """A request names a child to stop, or is None for a new one."""
    children: dict[int, Child] = {}
    while True:
        if request := pickle.loads(connection.recv_bytes()):
            pid, has_died = request
            reply(connection, children.pop(pid).stop(has_died))
            continue
        try:
            child = fork(partial(_follow_the_parent, serve), *descriptors)
        except OSError as error:
            reply(connection, error)
            continue
        children[child.pid] = child
        reply(connection, child.pid)
        with child.connection:
            reduction.send_handle(connection, child.connection.fileno(), None)


def _follow_the_parent(serve: Callable[..., None], connection: Any, *descriptors: int) -> None:
    """Only its parent can stop this child, so it must not outlive that."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    serve(connection, *descriptors)


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    try:
        with signals.held_back():
            yield
    except BlockingIOError:
        raise OSError(errno.EAGAIN, PROCESS_LIMIT) from None


def _kill_forked(process: Any, has_died: bool) -> str:
    process.join(1 if has_died else 0)
    process.kill()
    process.join(2)  # One stuck in a read from a dead mount may never go.
    return _ending(process.exitcode)


def _kill_spawned(process: subprocess.Popen[bytes], has_died: bool) -> str:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1 if has_died else 0)
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(2)
    return _ending(process.returncode)


def _ending(code: int | None) -> str:
    code = -signal.SIGKILL if code is None else code
    return signal.Signals(-code).name if -code in set(signal.Signals) else f"status {code}"


@atexit.register
def _kill_strays() -> None:
    """An interrupt can strand a worker. multiprocess would send it SIGTERM, and wait for ever.

    This runs before multiprocess's own handler, which importing its `util` registered.
    """
    for process in multiprocess.active_children():
        if process.name == _NAME:
            process.kill()


def _boot(connection: Any, serve: Callable[..., None] | None, *descriptors: int) -> None:
    """A spawned child gets `serve` through its connection."""
    if serve:
        gc.freeze()
        _close_inherited(connection.fileno())
    multiprocess.current_process().daemon = False  # A daemon may not have children.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or each child starts a thread for every core.
    gc.set_threshold(resources.GC_THRESHOLD)
    warnings.simplefilter("ignore")
    _forget_pillow_settings()
    resources.tune_memory()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crashing image is a result, not a dump.
    # Image libraries print complaints that name no file. Reasons and errors go through the pipe.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        with explained():
            (serve or pickle.loads(connection.recv_bytes()))(connection, *descriptors)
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


def _forget_pillow_settings() -> None:
    """A forked child inherits its caller's, which must not reach the records."""
    if image_file := sys.modules.get("PIL.ImageFile"):
        vars(image_file).update(LOAD_TRUNCATED_IMAGES=False)
    if image := sys.modules.get("PIL.Image"):
        vars(image).update(MAX_IMAGE_PIXELS=None)


def _close_inherited(kept: int) -> None:
    """Only the parent may hold the output's locks, and the ends that close when it dies."""
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, kept}:
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{descriptor}")
            if target.startswith("socket:") or target.endswith(".lock"):
                os.close(descriptor)
