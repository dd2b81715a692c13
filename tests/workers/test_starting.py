"""Workers start when there is work for them, and all come from one process."""

import sys

import pytest
from faults import long_set, outcome, saved, started, until, with_site, workers
from support import cli

FLAGS = ["imageset", "--device=cpu", "--resize=64", "--checkpoint-seconds=0.05"]
WATCH = """
import os, time
from convert.storage.folder import Folder
from convert.system import resources
from convert.workers import worker

def open_decoder(*arguments, real=worker.open_decoder):
    with open(os.environ["STARTS"], "a") as log:
        print(imported_in, file=log)
    return real(*arguments)

def read(*arguments, real=Folder.read):
    time.sleep(float(os.environ["LATENCY"]))
    return real(*arguments)

imported_in, worker.open_decoder, Folder.read = os.getpid(), open_decoder, read
resources.usable_cores = lambda: int(os.environ["CORES"])
"""
WITH_A_THREAD = """
import threading
from convert.cli.main import main

threading.Thread(target=threading.Event().wait, daemon=True).start()
main()
"""


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return long_set(tmp_path_factory.mktemp("long"), 1500)


@pytest.fixture(scope="module")
def with_one_worker(images):
    cli(*FLAGS, "--workers=1", images.root, images.list, out := images.list.parent / "one")
    return outcome(out)


def starts(images, folder, *flags, cores, latency=0, **options):
    """For each worker that a run starts, the process that did its imports."""
    settings = {"STARTS": str(folder / "starts"), "CORES": str(cores), "LATENCY": str(latency)}
    words = [*FLAGS, *flags, images.root, images.list, folder / "db"]
    cli(*words, env=with_site(folder, WATCH) | settings, **options)
    return (folder / "starts").read_text().split()


def test_a_small_job_on_many_cores_starts_few_workers(photos, tmp_path):
    assert len(starts(photos, tmp_path, cores=64)) <= 3  # It has three batches.


@pytest.mark.exhaustive
def test_all_start_where_there_is_work_for_all(images, with_one_worker, tmp_path):
    assert len(starts(images, tmp_path, cores=16, latency=0.02)) == 16
    assert outcome(tmp_path / "db") == with_one_worker


def test_more_workers_than_the_cores_can_use_never_start(images, with_one_worker, tmp_path):
    assert len(starts(images, tmp_path, "--workers=64", cores=2)) < 32
    assert outcome(tmp_path / "db") == with_one_worker


def test_a_caller_with_threads_starts_one_interpreter(images, with_one_worker, tmp_path):
    program = sys.executable, "-c", WITH_A_THREAD
    importers = starts(images, tmp_path, cores=4, latency=0.02, program=program)
    assert (len(importers), len(set(importers))) == (4, 1)
    assert outcome(tmp_path / "db") == with_one_worker


def test_a_run_outlives_its_fork_server(images, with_one_worker, tmp_path):
    out = tmp_path / "db"
    with started(*FLAGS, "--workers=2", images.root, images.list, out) as run:
        until(lambda: saved(out))
        server = workers(run)[0].parent()
        assert server.pid != run.pid
        server.kill()
        assert run.wait() == 0
    assert outcome(out) == with_one_worker
