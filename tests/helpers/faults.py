"""Real processes, mounts and signals for the tests that break things."""

import contextlib
import json
import os
import signal
import subprocess
import time
from functools import cached_property
from pathlib import Path

import psutil
import pytest
import warm
from support import CONVERT, all_records, cli, make_set, program, write_list

import convert
from benchmarks import harness, local_ray

# No known file breaks a decoder, so this breaks the workers' copy for files with certain endings.
_FRAGILE_DECODER = """
import ctypes, os, pathlib, simplejpeg, time
os.environ["CONVERT_KERNEL"] = "0"
def decode(data, *arguments, real=simplejpeg.decode_jpeg, **options):
    if data[-7:-2] == b"kill ":
        os.kill(os.getpid(), int(data[-2:]))
    if data.endswith(b"hang"):
        ctypes.PyDLL(None).sleep(9999)
    if data.endswith(b"slow"):
        pathlib.Path(__file__).with_name("begun").touch()
        time.sleep(0.5)
    return real(data, *arguments, **options)
simplejpeg.decode_jpeg = decode
"""


def long_set(folder, lines, distinct=40):
    """A list that takes some seconds, with bad images all through it."""
    images = make_set(folder, distinct, size=(320, 240))
    names = [images.names[i % distinct] if i % 97 != 50 else f"gone/{i}.jpg" for i in range(lines)]
    write_list(images.list, names, [i % 3 for i in range(lines)])
    return images._replace(names=names)


class LongJob:
    """A job that takes long enough to be disturbed, and what it gives when it is not."""

    def __init__(self, folder, lines):
        self.images = long_set(folder, lines)

    def words(self, out, *more, **other_images):
        images = self.images._replace(**other_images)
        flags = ["--resize=48", "--shuffle", "--shards=3", "--checkpoint-seconds=0.05"]
        flags += [f"--mean={out}/mean.binaryproto", *more]
        return ["imageset", *flags, images.root, images.list, out]

    @cached_property
    def unbroken(self):
        """The dataset of a run with one worker."""
        cli(*self.words(out := self.images.list.with_name("unbroken"), "--workers=1"))
        return out

    def gave(self, out):
        return outcome(out) == outcome(self.unbroken)


def outcome(out):
    """All that must not depend on what happened to the run."""
    files = ("manifest.json", "skipped.tsv", "mean.binaryproto")
    return all_records(out), {n: (out / n).read_bytes() for n in files if (out / n).exists()}


@contextlib.contextmanager
def started(*words, prefix=(), **options):
    """The command, still running. It and all its children are killed after the block."""
    words = list(map(str, words))
    if not prefix and warm.can_run(**options):
        process = warm.Process(words, **options)
    else:
        command = [*map(str, prefix), *CONVERT, *words]
        process = subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
        )
    with process:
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
            words = child.cmdline()
            forked = words == child.parent().cmdline() and {"imageset", warm.__file__} & set(words)
            if (forked or "spawn_main" in " ".join(words)) and child.num_threads() > 1:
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
    return list(harness.slowdisk(kind, folder))


def preloaded(folder, name, **constants):
    """A library from one of the C files here."""
    library, source = folder / f"{name}.so", Path(__file__).with_name(f"{name}.c")
    defines = (f"-D{constant}={value}" for constant, value in constants.items())
    command = [program("cc", "gcc"), "-shared", "-fPIC", *defines, "-o", library, source]
    subprocess.run(command, check=True)
    return library


def slow_writes(folder, bytes_per_second):
    program("cc", "gcc")
    return harness.slow_writes(folder, bytes_per_second)


def shell(prefix, script):
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


def injecting(*faults, path=None, threads=False):
    """A prefix with which strace injects each fault, such as `read:error=EIO`.

    `path` limits them to one file, or to a list of files.
    """
    words = [program("strace", "strace"), "-o", "/dev/null", *(["-f"] if threads else [])]
    paths = path if isinstance(path, list) else [path] if path else []
    words += [f"--trace-path={each}" for each in paths]
    return warm.Strace([*words, *(f"--inject={fault}" for fault in faults)])


def kill_before_saving(out, name, time=1):
    """A prefix that kills a run as it is about to put this file of OUT.partial in place."""
    path = Path(f"{out}.partial", name)
    draft = path.with_name(f".{path.name}.draft")
    return injecting(f"rename:signal=KILL:when={time}", path=draft, threads=True)


def kill_before_checkpoint(out, shard, number=1):
    """The same for a shard's checkpoint. With a tiny --checkpoint-seconds, each batch has one."""
    return kill_before_saving(out, f"work/{shard:05d}/0/checkpoint", number)


def kill_before_moving(out, shard, names):
    """The same as one of these files of a finished shard is about to join the dataset."""
    store = Path(f"{out}.partial/work/{shard:05d}/0/store")
    return injecting("rename:signal=KILL", path=[store / name for name in names])


def fragile_decoder(folder):
    """An environment in which the end of a JPEG file says what befalls the worker that decodes it.

    `kill 11` sends it that signal, and `hang` hangs it. `slow` makes FOLDER/site/begun, and waits.
    """
    return with_site(folder, _FRAGILE_DECODER)


def status_of(*words, **options):
    """The exit status and the messages of a command that may end in any way but a traceback."""
    done = cli(*words, status=None, **options)
    return done.returncode, done.stderr


def content(out):
    """The same as `outcome`, for any format. It also proves the checksums."""
    assert convert.verify(out, workers=1).faults == []
    files = ("manifest.json", "skipped.tsv", "hashes.bin", "mean.binaryproto")
    return {name: (out / name).read_bytes() for name in files if (out / name).exists()}


def with_site(folder, code):
    """An environment in which every Python process first runs `code`."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(code)
    path = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path}
