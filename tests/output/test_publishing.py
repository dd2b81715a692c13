"""Nothing of the user's is deleted, and at every instant the old or the new dataset exists."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import threading

import psutil
import pytest
from faults import content, injecting, own_mounts, shell, started, status_of
from support import cli, manifest, program, records

import convert
from convert import ConvertError, Job

NO_EXCHANGE = "renameat2:error=EINVAL"  # As on NFS.


def make(photos, out, **options):
    convert.convert_imageset(Job(photos.root, photos.list, out, workers=1, **options))
    return out


@contextlib.contextmanager
def meanwhile(photos, *words):
    """The block runs after the command's first checks, as its list is slow to come."""
    os.mkfifo(slow := photos.list.with_name("slow.txt"))
    with started("imageset", *words[:-1], photos.root, slow, words[-1]) as run:
        with open(slow, "wb") as pipe:
            yield run
            pipe.write(photos.list.read_bytes())
        run.said = run.communicate()[1]


@pytest.mark.parametrize(
    ("flags", "intruder"),
    [
        *itertools.product([[], ["--overwrite"]], ["folder", "file", "inner dataset"]),
        ([], "dataset"),
    ],
)
def test_what_appears_at_out_during_a_run_stays(photos, tmp_path, flags, intruder):
    out = tmp_path / "out"
    with meanwhile(photos, *flags, out) as run:
        if intruder.endswith("dataset"):
            theirs = make(photos, tmp_path / "theirs", resize=4)
            os.renames(theirs, out / "val" if intruder == "inner dataset" else out)
            precious = next(out.rglob("data.mdb"))
        else:
            precious = out / "notes.txt" if intruder == "folder" else out
            precious.parent.mkdir(exist_ok=True)
            precious.write_text("my only copy")
        before = precious.read_bytes()
    assert (run.returncode, precious.read_bytes()) == (1, before)
    assert f"move {out} away and run the same command with --resume" in run.said
    out.rename(tmp_path / "away")
    assert "is complete" in cli("imageset", "--resume", photos.root, photos.list, out).stderr
    assert records(out) == records(make(photos, tmp_path / "unbroken"))


def test_a_mean_that_appears_during_a_run_stays(photos, tmp_path):
    out, mean = tmp_path / "out", tmp_path / "mean"
    with meanwhile(photos, "--resize=8", f"--mean={mean}", out) as run:
        mean.write_text("theirs")
    again = ["imageset", "--resize=8", f"--mean={mean}", "--resume", photos.root, photos.list, out]
    assert f"move {mean} away" in run.said
    assert "already exists" in cli(*again, status=1).stderr
    assert (run.returncode, mean.read_text(), out.exists()) == (1, "theirs", False)
    cli(*again, "--overwrite")
    assert mean.read_bytes() == (out / "mean.binaryproto").read_bytes()
    mean.write_text("theirs")
    assert "is another mean" in cli(*again, status=1).stderr


@pytest.mark.parametrize("command", ["merge", "export"])
def test_other_commands_keep_their_work_and_say_how_to_publish_it(photos, tmp_path, command):
    source, out = make(photos, tmp_path / "source"), tmp_path / "it's out"
    place = out / "images" if command == "export" else out
    held = injecting("rename:delay_enter=1s:when=1")

    def intrude():
        while not any(tmp_path.rglob("*out.partial/out")) and not any(out.glob("*.partial/out")):
            pass
        place.mkdir()
        (place / "notes.txt").write_text("my only copy")

    (thread := threading.Thread(target=intrude, daemon=True)).start()
    said = cli(command, source, out, prefix=held, status=1).stderr
    thread.join()
    place.rename(tmp_path / "away")
    assert os.listdir(tmp_path / "away") == ["notes.txt"]
    if command == "merge":
        assert "could not publish it" in cli(command, source, out, status=1).stderr
    subprocess.run(re.search("run: (.*)", said)[1], shell=True, check=True)
    if command == "merge":
        assert records(out) == records(source)
    else:
        assert len(list(place.glob("*/*"))) == 12


@pytest.mark.parametrize("exchange", [True, False], ids=["exchange", "two-renames"])
@pytest.mark.parametrize("fault", ["signal=KILL", "signal=TERM", "error=EIO"])
@pytest.mark.parametrize("command", ["imageset", "merge"])
def test_a_fault_at_any_rename_leaves_the_old_or_the_new(
    photos, tmp_path, command, fault, exchange
):
    old, out = make(photos, tmp_path / "old", resize=4), tmp_path / "out"
    words = ["merge", "--overwrite", make(photos, tmp_path / "source"), out]
    if command == "imageset":
        words = [
            "imageset",
            "--overwrite",
            "--resume",
            "--workers=1",
            photos.root,
            photos.list,
            out,
        ]
    cli(*words)
    either = [records(old), records(out)]
    for when in itertools.count(1):
        shutil.rmtree(out)
        shutil.copytree(old, out)
        faults = [f"rename:{fault}:when={when}", *([] if exchange else [NO_EXCHANGE])]
        status, said = status_of(*words, prefix=injecting(*faults))
        if not out.exists():  # Only a kill between two renames, and the next run puts it back.
            assert (fault, exchange) == ("signal=KILL", False)
            status_of("imageset", photos.root, photos.list, out)
        assert records(out) in either
        if status > 0:
            assert ("is complete, and in place" in said) == (records(out) == either[1])
        cli(*words)
        assert (records(out), (tmp_path / "out.partial").exists()) == (either[1], False)
        if status == 0:
            break
    assert when > 4


def test_a_kill_just_after_the_swap_never_takes_the_old_for_the_new(photos, tmp_path):
    out = make(photos, tmp_path / "out", resize=4)
    words = ["imageset", "--overwrite", "--workers=1", photos.root, photos.list, out]
    with started(*words, prefix=injecting("renameat2:delay_exit=60s")) as run:
        while manifest(out)["settings"]["resize"]:
            assert run.poll() is None
        os.killpg(run.pid, signal.SIGKILL)
    assert manifest(tmp_path / "out.partial/out")["settings"]["resize"] == [4, 4]
    assert "is complete" in cli("imageset", "--resume", *words[2:]).stderr
    assert content(out) == content(make(photos, tmp_path / "unbroken"))


def test_an_old_dataset_that_cannot_be_deleted_costs_one_warning(photos, tmp_path):
    out = make(photos, tmp_path / "out")
    (out / "x").mkdir()
    (out / "x/y").touch()
    (out / "x").chmod(0o555)
    as_user = []
    if not os.geteuid():
        as_user = [program("setpriv", "util-linux"), "--bounding-set=-dac_override,-fowner"]
    words = ["imageset", "--overwrite", "--resize=8", photos.root, photos.list, out]
    left = re.search("could not be deleted, and is in (.*)\\.", cli(*words, prefix=as_user).stderr)
    assert os.listdir(f"{left[1]}/x") == ["y"]
    assert "warning" not in cli(*words, "--shuffle", prefix=as_user).stderr
    assert manifest(out)["settings"]["shuffle"]


def test_overwriting_spares_other_datasets_and_mounts_inside(photos, tmp_path):
    out = make(photos, tmp_path / "out")
    make(photos, out / "val")
    with pytest.raises(ConvertError, match=r"would delete .*out/val, inside it"):
        make(photos, out, overwrite=True)
    shutil.rmtree(out / "val")
    with own_mounts() as (inside, _):
        shell(inside, f"mkdir {out}/disk; mount -t tmpfs none {out}/disk")
        words = ["imageset", "--overwrite", photos.root, photos.list, out]
        assert "out/disk, inside it" in cli(*words, prefix=inside, status=1).stderr


def test_only_our_own_files_are_cleared_from_the_working_folder(photos, tmp_path):
    with meanwhile(photos, tmp_path / "out") as run:
        (tmp_path / "out.partial/notes.txt").write_text("mine")
    assert (run.returncode, (tmp_path / "out.partial/notes.txt").read_text()) == (0, "mine")
    make(photos, tmp_path / "out", overwrite=True)
    inner = shutil.copytree(tmp_path / "out", tmp_path / "out.partial/out")
    with pytest.raises(ConvertError, match="which would delete it"):
        convert.merge([inner], tmp_path / "out", overwrite=True)
    assert records(inner) == records(tmp_path / "out")


def test_the_jobs_own_files_inside_out_do_not_take_its_place(photos, tmp_path):
    out = tmp_path / "out"
    options = {"scratch": out / "tmp", "read_order": "disk", "report": out / "report.json"}
    for shard in (0, 1):
        make(photos, out, shards=2, only_shard=shard, **options)
    make(photos, out, shards=2, resume=True, **options)
    assert {"report.json", "shard-00001"} <= set(os.listdir(out)) - {"tmp"}
    assert len(convert.open_dataset(out)) == 12


def test_mean_does_not_replace_a_file_that_appears_meanwhile(photos, tmp_path):
    store, target = make(photos, tmp_path / "db", resize=8), tmp_path / "mean"
    prefix = injecting("clone:delay_exit=2s:when=1")
    with started("mean", "--workers=1", store, target, prefix=prefix) as run:
        while not psutil.Process(run.pid).children(recursive=True)[1:]:
            assert run.poll() is None
        target.write_text("my only copy")
        assert "is not a mean" in run.communicate()[1]
    assert target.read_text() == "my only copy"


def test_a_failure_to_open_the_workspace_releases_its_lock(photos, tmp_path):
    (unreadable := tmp_path / "db.partial" / "finished").mkdir(parents=True)
    (tmp_path / "db.partial" / "convert.lock").touch()
    with pytest.raises(ConvertError, match="Is a directory"):
        make(photos, tmp_path / "db")
    unreadable.rmdir()
    assert len(records(make(photos, tmp_path / "db"))) == 12
