"""Real processes, mounts and signals for the tests that break things."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from support import CONVERT, TOP, all_records, make_set, program, write_list

import convert
from benchmarks import local_ray


def long_set(folder, lines, distinct=40):
    """A list that takes some seconds, with bad images all through it."""
    images = make_set(folder, distinct, size=(320, 240))
    names = [images.names[i % distinct] if i % 97 != 50 else f"gone/{i}.jpg" for i in range(lines)]
    write_list(images.list, names, [i % 3 for i in range(lines)])
    return images._replace(names=names)


def outcome(out):
    """All that must not depend on what happened to the run."""
    files = ("manifest.json", "skipped.tsv", "mean.binaryproto")
    return all_records(out), {n: (out / n).read_bytes() for n in files if (out / n).exists()}


@contextlib.contextmanager
def started(*words, prefix=(), **options):
    command = [*map(str, prefix), *CONVERT, *map(str, words)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            until(lambda: gone(_group_of(process.pid)))  # One behind a prefix may hold a lock.


def _group_of(leader):
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(pid) == leader:
                yield psutil.Process(pid)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


def saved(out, shard="*"):
    """How many records the checkpoints of an unfinished run hold."""
    total = 0
    for path in Path(f"{out}.partial").glob(f"work/{shard}/[0-9]*/checkpoint"):
        with contextlib.suppress(OSError):
            total += json.loads(path.read_bytes().partition(b"\n")[0])["tally"]["written"]
    return total


def workers(process):
    """Those that are at work, and so have a second thread, which their fork server never has."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            forked = child.cmdline() == child.parent().cmdline() and "imageset" in child.cmdline()
            if (forked or "spawn_main" in " ".join(child.cmdline())) and child.num_threads() > 1:
                found.append(child)
    return found


def gone(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1

    return not any(map(runs, processes))


@contextlib.contextmanager
def _or_skip(namespace):
    try:
        with namespace as entered:
            yield entered
    except local_ray.NoNamespacesError as error:
        pytest.skip(str(error))


@contextlib.contextmanager
def own_mounts():
    """A prefix that runs commands among private mounts, and the path from here to their root."""
    with _or_skip(local_ray.namespace("mount")) as (prefix, holder):
        yield prefix, f"/proc/{holder}/root"


@contextlib.contextmanager
def own_network():
    with _or_skip(local_ray.loopback_only()) as (prefix, _):
        yield prefix


def slowdisk(kind, folder):
    program("cc", "gcc")
    return [TOP / "tools/slowdisk", kind, folder]


def preloaded(folder, name, **constants):
    """A library from one of the C files here."""
    library, source = folder / f"{name}.so", Path(__file__).with_name(f"{name}.c")
    defines = (f"-D{constant}={value}" for constant, value in constants.items())
    command = [program("cc", "gcc"), "-shared", "-fPIC", *defines, "-o", library, source]
    subprocess.run(command, check=True)
    return library


def slow_writes(folder, bytes_per_second):
    library = preloaded(folder, "slow_writes", BYTES_PER_SECOND=bytes_per_second)
    return ["env", f"LD_PRELOAD={library}"]


def shell(prefix, script):
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


def injecting(*faults, path=None, threads=False):
    """A prefix with which strace injects each fault, such as `rename:signal=KILL:when=2`."""
    words = [program("strace", "strace"), "-o", "/dev/null", *(["-f"] if threads else [])]
    words += ["-P", path] if path else []
    return [*words, *(f"--inject={fault}" for fault in faults)]


def status_of(*words, prefix=(), **options):
    """The exit status and the messages of a command that may end in any way but a traceback."""
    command = [*map(str, prefix), *CONVERT, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stderr


def content(out):
    """The same as `outcome`, for any format. It also proves the checksums."""
    assert convert.verify(out, workers=1).faults == []
    files = ("manifest.json", "skipped.tsv", "mean.binaryproto")
    return {name: (out / name).read_bytes() for name in files if (out / name).exists()}


def with_site(folder, code):
    """An environment in which every Python process first runs `code`."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(code)
    path = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path}
