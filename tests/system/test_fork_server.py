import contextlib
import ctypes
import errno
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from faults import gone, until

from convert.system import process
from convert.system.process import ForkServer


def obey(connection, descriptor):
    process.reply(connection, (os.getpid(), os.getppid(), os.pread(descriptor, 9, 0)))
    if number := pickle.loads(connection.recv_bytes()):
        os.kill(os.getpid(), number)
    process.reply(connection, "hanging")
    ctypes.PyDLL(None).sleep(9999)


@pytest.fixture
def server(tmp_path):
    (tmp_path / "shared").write_text("shared")
    with (
        open(tmp_path / "shared") as file,
        contextlib.closing(ForkServer(obey, file.fileno())) as server,
    ):
        server.open(2)
        yield server


def test_many_threads_get_their_own_children_from_one_server(server):
    with ThreadPoolExecutor(4) as threads:
        children = list(threads.map(lambda _: server.start_child(), range(12)))
    pids, parents, contents = zip(*(child.receive() for child in children), strict=True)
    assert list(pids) == [child.pid for child in children]
    assert set(contents) == {b"shared"}
    (parent,) = set(parents)
    assert psutil.Process(parent).ppid() == os.getpid()
    assert psutil.Process(parent).num_threads() == 1


@pytest.mark.parametrize("cause", [signal.SIGSEGV, signal.SIGKILL, signal.SIGABRT])
def test_it_tells_how_a_child_died(server, cause):
    child = server.start_child()
    child.receive()
    child.send(cause)
    with pytest.raises(EOFError):
        child.receive()
    later = server.start_child()
    assert child.stop(has_died=True) == cause.name
    assert not psutil.pid_exists(child.pid)
    assert later.receive()[0] == later.pid


def test_a_hung_child_is_stopped(server):
    child = server.start_child()
    child.send(None)
    assert [child.receive(), child.receive()][1] == "hanging"
    assert child.stop() == "SIGKILL"
    assert not psutil.pid_exists(child.pid)


def test_children_die_with_a_killed_server_and_later_ones_are_spawned(server):
    child = server.start_child()
    pid, parent, _ = child.receive()
    child.send(None)
    assert child.receive() == "hanging"
    watched = [psutil.Process(pid)]
    os.kill(parent, signal.SIGKILL)
    until(lambda: gone(watched), 10)
    assert child.stop(has_died=True) == "SIGKILL"
    later = server.start_child()
    assert later.receive() == (later.pid, os.getpid(), b"shared")
    later.stop()


def refuse_to_fork(serve, connection, answer=process._answer_requests):
    def refuse():
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    os.fork = refuse
    answer(serve, connection)


def test_a_refused_fork_is_raised_and_the_server_lives_on(monkeypatch):
    monkeypatch.setattr(process, "_answer_requests", refuse_to_fork)
    with contextlib.closing(ForkServer(obey)) as server:
        server.open(2)
        for _ in range(2):
            with pytest.raises(OSError, match="limit on processes"):
                server.start_child()
