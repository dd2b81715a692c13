"""What a command says and does when the machine takes something away."""

import os
import signal
import subprocess

import pytest
from faults import long_set, own_mounts, saved, shell, started, until, with_site
from support import CONVERT, cli, make_set

from convert import Job, convert_imageset

# As at a limit on processes, which root is not held to.
NO_THREAD = """
import threading

def start(self, real=threading.Thread.start):
    if getattr(self._target, "__qualname__", "") == "{target}":
        raise RuntimeError("can't start new thread")
    real(self)

threading.Thread.start = start
"""


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    images = make_set(folder := tmp_path_factory.mktemp("limits"), 4, size=(8, 8))
    convert_imageset(Job(images.root, images.list, folder / "db", workers=1, shards=2))
    return folder / "db"


@pytest.mark.parametrize("command", ["--help", "inspect DB", "verify DB", "export DB FILES"])
def test_a_full_standard_output_is_one_error_and_a_closed_pipe_is_none(dataset, tmp_path, command):
    def run(output):
        places = {"DB": dataset, "FILES": tmp_path / str(output)}
        words = [places.get(word, word) for word in command.split()]
        done = subprocess.run([*CONVERT, *words], stdout=output, stderr=subprocess.PIPE, text=True)
        return done.returncode, [line for line in done.stderr.splitlines() if "rror" in line]

    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full, open(writer, "w"):
        error = "convert: error: standard output: No space left on device."
        assert run(full.fileno()) == (1, [error])
        assert run(writer) == (0, [])


@pytest.mark.parametrize("under_nohup", [False, True])
def test_a_lost_terminal_saves_the_work_unless_it_is_ignored(tmp_path, under_nohup):
    images, out = long_set(tmp_path, 50_000, distinct=4), tmp_path / "out"
    action = signal.SIG_IGN if under_nohup else signal.SIG_DFL
    words = ["imageset", "--resize=8", "--workers=1", "--checkpoint-seconds=0.01"]
    words += [images.root, images.list, out]
    with started(*words, preexec_fn=lambda: signal.signal(signal.SIGHUP, action)) as run:
        until(lambda: saved(out))
        os.killpg(run.pid, signal.SIGHUP)
        if under_nohup:
            before = saved(out)
            until(lambda: saved(out) > before + 500 or run.poll() is not None)
            run.terminate()
        said = run.communicate()[1]
    assert run.returncode == 128 + (signal.SIGTERM if under_nohup else signal.SIGHUP)
    assert f"The work so far ({saved(out):,} records)" in said


@pytest.mark.parametrize("target", ["_worker", "_listen", "ReadAhead._serve"])
def test_a_limit_on_threads_is_named_in_the_main_process_and_in_a_worker(photos, tmp_path, target):
    words = ["imageset", "--workers=1", "--readers=4", photos.root, photos.list, tmp_path / "out"]
    said = cli(*words, env=with_site(tmp_path, NO_THREAD.format(target=target)), status=1).stderr
    assert ("ulimit -u" in said, "memory" in said) == (True, False)


def test_a_file_system_without_a_size_is_not_full(dataset, photos, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    with own_mounts() as (inside, seen):
        shell(inside, f"mount -t ramfs none {disk}")
        cli("imageset", "--workers=1", photos.root, photos.list, disk / "made", prefix=inside)
        cli("merge", dataset, disk / "merged", prefix=inside)
        assert sorted(os.listdir(f"{seen}{disk}")) == ["made", "merged"]
