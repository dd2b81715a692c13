"""However a run is stopped, resuming it gives the unbroken run's result."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from faults import gone, saved, started, until, workers
from support import all_records, cli, manifest, matrix, needs_leveldb, records, write_list

from convert import ConvertError, Job, convert_imageset

pytestmark = pytest.mark.on_disk


def finish(long, out, *more):
    done = cli(*long.words(out, "--resume", *more))
    assert long.gave(out)
    assert not Path(f"{out}.partial").exists()
    return done


@pytest.mark.parametrize("seed", matrix(range(4), quick=[2]))
def test_kill_9_at_seeded_moments(long, tmp_path, seed):
    """Six kills for each seed: two in start-up, three under way, and one while finishing."""
    out, chance = tmp_path / "db", random.Random(seed)
    partial = Path(f"{out}.partial")
    counts = sorted(chance.sample(range(1, 1700), 3))
    ends = [
        partial / "out/shard-00000",
        partial / "out/skipped.tsv",
        partial / "out/manifest.json",
        out,
    ]
    moments = [
        (partial.exists, 0.1),
        ((partial / "job.json").exists, 0.5),
        *((lambda count=count: saved(out) >= count, 0.05) for count in counts),
        (ends[seed].exists, 0),
    ]
    mean = f"--mean={out}.mean"
    for condition, spread in moments:
        flags = ["--resume", mean, f"--workers={chance.randint(1, 3)}"]
        with started(*long.words(out, *flags)) as run:
            until(lambda: condition() or run.poll() is not None)  # noqa: B023
            time.sleep(chance.uniform(0, spread))
        assert not out.exists() or long.gave(out)
    finish(long, out, mean)
    assert Path(f"{out}.mean").read_bytes() == (out / "mean.binaryproto").read_bytes()


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_leaves_a_checkpoint_and_says_how_to_resume(long, tmp_path, number, status):
    out = tmp_path / "db"
    with started(*long.words(out, "--checkpoint-seconds=999", "--workers=1")) as run:
        until(Path(f"{out}.partial/work/00001/0/store/data.mdb").exists)
        os.killpg(run.pid, number)
        os.killpg(run.pid, number)
        said = run.communicate(timeout=30)[1]
    assert (run.returncode, "--resume" in said, "Traceback" in said) == (status, True, False)
    assert not out.exists()
    assert "Add --resume" in cli(*long.words(out), status=1).stderr
    assert (
        "--seed was 0 and is now 5"
        in cli(*long.words(out, "--resume", "--seed=5"), status=1).stderr
    )
    shorter = write_list(tmp_path / "shorter.txt", long.images.names[:9], range(9))
    refusal = cli(*long.words(out, "--resume", list=shorter), status=1).stderr
    assert "had 2,000 images" in refusal
    assert "now has 9 images" in refusal
    assert "resumed after" in finish(long, out).stderr


def test_a_signal_while_workers_start_prints_no_traceback(long, tmp_path):
    with started(*long.words(tmp_path / "db", "--workers=24")) as run:
        until(lambda: workers(run))
        os.killpg(run.pid, signal.SIGINT)
        said = run.communicate(timeout=30)[1]
    assert (run.returncode, "Traceback" in said) == (130, False)


SIGNAL_IN_A_FINALIZER = """
import signal, sys, weakref
from convert.cli.main import main

def signal_once(event, _, left=[signal.{}]):
    if event == "os.mkdir" and left and callable(signal.getsignal(signal.SIGTERM)):
        weakref.finalize(set(), signal.raise_signal, left.pop())

sys.addaudithook(signal_once)
main()
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_lands_in_a_finalizer_still_stops_the_run(long, tmp_path, stop):
    program = sys.executable, "-c", SIGNAL_IN_A_FINALIZER.format(stop.name)
    stopped = cli(*long.words(tmp_path / "db"), status=128 + stop, program=program)
    assert f"stopped by {stop.name}" in stopped.stderr
    finish(long, tmp_path / "db")


def test_workers_follow_a_killed_parent_and_leave_no_shared_memory(long, tmp_path):
    with started(*long.words(tmp_path / "db")) as run:
        until(lambda: saved(tmp_path / "db"))
        children = psutil.Process(run.pid).children(recursive=True)
        mapped = {region.path for child in children for region in child.memory_maps()}
        run.kill()
        until(lambda: gone(children), 10)
    assert any("memfd:convert-ring" in path for path in mapped)
    assert not any(path.startswith("/dev/shm") for path in mapped)
    finish(long, tmp_path / "db")


def test_killed_workers_are_replaced(long, tmp_path):
    out = tmp_path / "db"
    with started(*long.words(out, "--workers=2")) as run:
        until(lambda: workers(run))[0].kill()
        for count in (100, 500, 900):
            until(lambda: saved(out) >= count)  # noqa: B023
            until(lambda: workers(run))[0].kill()
        assert run.wait() == 0
    assert long.gave(out)


def test_a_second_run_is_refused(long, tmp_path):
    out = tmp_path / "db"
    with started(*long.words(out)) as run:
        until(lambda: saved(out))
        run.send_signal(signal.SIGSTOP)
        for flag in ("--resume", "--overwrite", "--only-shard=1"):
            assert "another run" in cli(*long.words(out, flag), status=1).stderr
        run.send_signal(signal.SIGCONT)
        assert run.wait() == 0
    assert long.gave(out)


@pytest.mark.exhaustive
def test_leveldb_resumes(long, tmp_path):
    needs_leveldb()
    out = tmp_path / "db"
    with started(*long.words(out, "--to=leveldb")):
        until(lambda: saved(out) > 300)
    cli(*long.words(out, "--to=leveldb", "--resume"))
    cli("merge", out, tmp_path / "lmdb")
    assert records(tmp_path / "lmdb") == all_records(long.unbroken)


def test_a_damaged_choice_is_not_blamed_on_the_command(photos, tmp_path):
    job = Job(photos.root, photos.list, tmp_path / "db", resume=True, workers=1)
    convert_imageset(job)
    content = manifest(job.out) | {"chosen": {"fit": ""}}
    (job.out / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(ConvertError, match="choices of the run to resume are damaged: --fit"):
        convert_imageset(job)
