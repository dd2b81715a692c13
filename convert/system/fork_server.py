"""Forking children while threads run: a process that has only one thread does it for us."""

import contextlib
import ctypes
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from multiprocess import reduction
from multiprocess.connection import Connection

from convert.system import process
from convert.system.process import Child

_PR_SET_PDEATHSIG = 1
_FORK, _STOP = "fork", "stop"


class ForkServer:
    """Starts children that run `serve(connection, *descriptors)`, for any thread.

    They share the server's imports, so each takes milliseconds. While there is no server, before
    `open` or after its death, they are spawned.
    """

    def __init__(self, serve: Callable[..., None], *descriptors: int) -> None:
        self._serve, self._descriptors = serve, descriptors
        self._server: Child | None = None
        self._lock = threading.Lock()

    def open(self) -> None:
        """Call it before starting threads, and the server has no imports to repeat either."""
        if sys.platform == "linux":
            start = process.fork if process.may_fork() else process.spawn
            self._server = start(partial(_answer_requests, self._serve), *self._descriptors)

    def close(self) -> None:
        if self._server:
            self._server.stop()

    def start_child(self) -> Child:
        """Raises OSError."""
        if server := self._server:
            with self._lock, contextlib.suppress(EOFError, ConnectionError):
                server.send((_FORK,))
                if isinstance(pid := server.receive(), OSError):
                    raise pid
                connection = Connection(reduction.recv_handle(server.connection))
                return Child(connection, pid, partial(self._stop_child, server, pid))
        return process.spawn(self._serve, *self._descriptors)

    def _stop_child(self, server: Child, pid: int, has_died: bool) -> str:
        with self._lock, contextlib.suppress(EOFError):
            server.send((_STOP, pid, has_died))
            return str(server.receive())
        return "SIGKILL"  # It went with the server.


def _answer_requests(serve: Callable[..., None], connection: Any, *descriptors: int) -> None:
    children: dict[int, Child] = {}
    while True:
        request, *arguments = pickle.loads(connection.recv_bytes())
        if request == _STOP:
            pid, has_died = arguments
            process.reply(connection, children.pop(pid).stop(has_died))
            continue
        try:
            child = process.fork(partial(_follow_the_server, serve), *descriptors)
        except OSError as error:
            process.reply(connection, error)
            continue
        children[child.pid] = child
        process.reply(connection, child.pid)
        with child.connection:
            reduction.send_handle(connection, child.connection.fileno(), None)


def _follow_the_server(serve: Callable[..., None], connection: Any, *descriptors: int) -> None:
    """Only the server can stop this child, so it must not outlive the server."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    serve(connection, *descriptors)
