"""Workers start when there is work for them, and all come from one process."""

import sys

import pytest
from faults import saved, started, until, with_site, workers
from support import cli

WATCH = """
import os, sys, time
from convert.system import resources
from convert.workers import worker

def open_decoder(*arguments, real=worker.open_decoder):
    with open(os.environ["STARTS"], "a") as log:
        print(imported_in, file=log)
    return real(*arguments)

def delay_images(event, arguments):
    if event == "open" and ".jpg" in str(arguments[0]):
        time.sleep(float(os.environ["LATENCY"]))

sys.addaudithook(delay_images)
imported_in, worker.open_decoder = os.getpid(), open_decoder
resources.usable_cores = lambda: int(os.environ["CORES"])
"""
WITH_A_THREAD = """
import threading
from convert.cli.main import main

threading.Thread(target=threading.Event().wait, daemon=True).start()
main()
"""


def starts(words, folder, cores, latency=0, **options):
    """For each worker that a run starts, the process that did its imports."""
    settings = {"STARTS": str(folder / "starts"), "CORES": str(cores), "LATENCY": str(latency)}
    cli(*words, "--device=cpu", env=with_site(folder, WATCH) | settings, **options)
    return (folder / "starts").read_text().split()


def test_a_small_job_on_many_cores_starts_few_workers(photos, tmp_path):
    words = ["imageset", "--resize=64", photos.root, photos.list, tmp_path / "db"]
    assert len(starts(words, tmp_path, cores=64)) <= 3  # It has three batches.


@pytest.mark.exhaustive
def test_all_start_where_there_is_work_for_all(long, tmp_path):
    assert len(starts(long.words(tmp_path / "db"), tmp_path, cores=16, latency=0.02)) == 16
    assert long.gave(tmp_path / "db")


def test_more_workers_than_the_cores_can_use_never_start(long, tmp_path):
    assert len(starts(long.words(tmp_path / "db", "--workers=64"), tmp_path, cores=2)) < 32
    assert long.gave(tmp_path / "db")


def test_a_caller_with_threads_starts_one_interpreter(long, tmp_path):
    program = sys.executable, "-c", WITH_A_THREAD
    importers = starts(
        long.words(tmp_path / "db"), tmp_path, cores=4, latency=0.02, program=program
    )
    assert (len(importers), len(set(importers))) == (4, 1)
    assert long.gave(tmp_path / "db")


def test_a_run_outlives_its_fork_server(long, tmp_path):
    out = tmp_path / "db"
    with started(*long.words(out, "--device=cpu", "--workers=2")) as run:
        until(lambda: saved(out))
        server = workers(run)[0].parent()
        assert server.pid != run.pid
        server.kill()
        assert run.wait() == 0
    assert long.gave(out)
