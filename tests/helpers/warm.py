"""Runs `convert` in a fork of an interpreter that has its imports, which are most of a short run.

As a program, this is that interpreter. For each command it forks a supervisor, which forks the
command itself, attaches strace if asked to, and reports the exit status.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from functools import cache
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple

_READ_AT_START = ("LD_", "LC_", "LANG", "PYTHON", "JSIMD_", "FSSPEC_")
_PR_SET_PTRACER = 0x59616D61
_USUAL = dict(os.environ)


class Strace(list):
    """A prefix that works as well when it is attached to a running process."""


class AddressSpace(list):
    """A prefix with which a command may map so many bytes."""

    def __init__(self, limit):
        super().__init__(["prlimit", f"--as={limit}"])


class _Request(NamedTuple):
    words: list
    cwd: str
    environment: dict
    strace: list
    prlimit: list


def can_run(prefix=(), cwd=None, env=None, **others):
    """Whether a fork would behave as a new interpreter does."""
    changes = (env or os.environ).items() ^ _USUAL.items()
    changed = {name for name, _ in changes} - {"PYTHONPATH"}
    if others or any(name.startswith(_READ_AT_START) for name in changed):
        return False
    return not prefix or isinstance(prefix, Strace | AddressSpace)


def run(words, **options):
    """Like subprocess.run."""
    with Process(words, **options) as process:
        output, errors = process.communicate()
    return subprocess.CompletedProcess(words, process.returncode, output, errors)


class Process:
    """Like subprocess.Popen, with a session of its own and its output captured."""

    def __init__(self, words, prefix=(), cwd=None, env=None):
        self.returncode = None
        self._outputs = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        self._supervisor, theirs = Pipe()
        place, environment = os.path.abspath(cwd or "."), dict(env or os.environ)
        server = _server("s3fs") if "AWS_ENDPOINT_URL" in environment else _server()
        with theirs:
            socket.send_fds(server, [b"."], [end.fileno() for end in (theirs, *self._outputs)])
        tools = (list(prefix) if isinstance(prefix, own) else [] for own in (Strace, AddressSpace))
        self._supervisor.send((words, place, environment, *tools))
        self.pid = self._supervisor.recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()
        for end in (self._supervisor, *self._outputs):
            end.close()

    def poll(self):
        return self.wait() if self._supervisor.poll() else None

    def wait(self, timeout=None):
        if self.returncode is None:
            if not self._supervisor.poll(timeout):
                raise subprocess.TimeoutExpired("convert", timeout)
            self.returncode = self._supervisor.recv()
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        for file in self._outputs:
            file.seek(0)
        return [file.read().decode(errors="surrogateescape") for file in self._outputs]

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _server(*imports):
    (ours, theirs), program = socket.socketpair(), [sys.executable, "-P", __file__, *imports]
    with theirs:
        server = subprocess.Popen(program, stdin=theirs, env=_USUAL)
    atexit.register(server.wait)
    atexit.register(server.kill)
    return ours


def _serve():
    """Returns only in the fork that is to run a command."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import convert.cli.main
    import convert.commands.export
    import convert.commands.inspect
    import convert.commands.verify
    import convert.run.imageset
    import convert.workers.worker  # noqa: F401
    from convert import catalog, formats

    for info in catalog.FORMATS.values():
        if not info.package:
            formats.get(info.name)
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that no supervisor need be waited for.
    requests = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if not os.fork():
            requests.detach()
            return _supervise(Connection(descriptors[0]), descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
    sys.exit()


def _supervise(test, outputs):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, (ours, theirs) = _Request(*test.recv()), Pipe()
    if not (child := os.fork()):
        os.setsid()
        if request.strace:  # Yama would let only an ancestor trace it.
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(os.getppid()), 0, 0, 0)
        with test, ours, theirs:
            theirs.send("ready")
            theirs.recv()
        return _adopt(request, outputs)
    ours.recv()
    if request.strace:
        strace = subprocess.Popen([*request.strace, f"--attach={child}"], stderr=subprocess.PIPE)
        while b"attached" not in (said := strace.stderr.readline()):
            if not said:
                os.kill(child, signal.SIGKILL)
                sys.exit("strace could not attach to the command.")
    if request.prlimit:
        subprocess.run([*request.prlimit, f"--pid={child}"], check=True)
    ours.send("go")
    test.send(child)
    if request.strace:
        strace.communicate()
    test.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def _adopt(request, outputs):
    """Take on all that a new interpreter would have begun with."""
    for standard, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    os.chdir(request.cwd)
    os.environ.clear()
    os.environ.update(request.environment)
    tempfile.tempdir = None  # It remembers TMPDIR.
    sys.argv = ["convert", *request.words]
    folders = request.environment.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = added = [folder for folder in folders if folder and folder not in sys.path]
    for site in (Path(folder, "sitecustomize.py") for folder in added):
        if site.exists():
            exec(site.read_text(), {"__file__": str(site)})


if __name__ == "__main__":
    _serve()
    from convert.cli.main import main

    main()
