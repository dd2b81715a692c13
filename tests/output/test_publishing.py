"""Nothing of the user's is deleted, and at every instant the old or the new dataset exists."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import threading
from dataclasses import replace

import psutil
import pytest
from faults import content, injecting, own_mounts, shell, started, status_of
from readback import write_lmdb
from support import cli, manifest, needs_module, program, records, write_list

import convert
from convert import ConvertError, Job
from convert.catalog import FORMATS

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


@pytest.mark.exhaustive(after=2)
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


@pytest.mark.exhaustive
@pytest.mark.parametrize("command", ["merge", "export"])
def test_other_commands_keep_their_work_and_say_how_to_publish_it(photos, tmp_path, command):
    source, out = make(photos, tmp_path / "source"), tmp_path / "it's out"
    place = out / "images" if command == "export" else out
    held = injecting("rename:delay_enter=1s:when=1")

    def intrude():
        while not any(tmp_path.glob("*out.partial/out")) and not any(out.glob("*.partial/out")):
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


@pytest.mark.exhaustive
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
    add(old, added := ["LICENSE", "runs/model"])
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
        assert records(out) == either[1]
        for left in tmp_path.glob("out.partial/undeleted-*"):
            assert (fault, str(left) in said) == ("error=EIO", True)
            shutil.copytree(left, out, dirs_exist_ok=True)
            shutil.rmtree(left.parent)
        assert (files_in(out) >= set(added), (tmp_path / "out.partial").exists()) == (True, False)
        if status == 0 and "undeleted" not in said:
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
    out = make(photos, tmp_path / "out", shards=2)
    (out / "shard-00001").chmod(0o555)
    as_user = []
    if not os.geteuid():
        as_user = [program("setpriv", "util-linux"), "--bounding-set=-dac_override,-fowner"]
    words = ["imageset", "--overwrite", "--resize=8", photos.root, photos.list, out]
    left = re.search("or deleted, and is in (.*)\\.", cli(*words, prefix=as_user).stderr)
    assert os.listdir(left[1]) == ["shard-00001"]
    assert "warning" not in cli(*words, "--shuffle", prefix=as_user).stderr
    assert manifest(out)["settings"]["shuffle"]


ADDED = ["LICENSE", "model.pth.tar", "20260101.log", "data/notes", "index/mine", "runs/a/b.ckpt"]


def add(out, names):
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(name)


def files_in(out):
    return {str(path.relative_to(out)) for path in out.rglob("*") if not path.is_dir()}


@pytest.mark.exhaustive(after=3)
@pytest.mark.parametrize("info", FORMATS.values(), ids=FORMATS)
def test_overwriting_deletes_all_of_the_old_dataset_and_nothing_else(photos, tmp_path, info):
    if info.package:
        needs_module(info.package, f"pip install {info.package}")
    shards, split = 2 if info.has_shards else None, {"first": 0.5, "second": 0.5}
    out = make(photos, tmp_path / "out", to=info.name, resize=8, shards=shards, split=split)
    add(out, added := [*ADDED, "first/shard-00000/notes", "second/notes"])
    (out / "link").symlink_to(photos.root)
    make(photos, out, to="webdataset", overwrite=True)
    fresh = make(photos, tmp_path / "fresh", to="webdataset")
    assert files_in(out) == files_in(fresh) | set(added)
    assert [(out / name).read_text() for name in added] == added
    assert (out / "link").readlink() == photos.root
    assert (convert.verify(out).faults, (tmp_path / "out.partial").exists()) == ([], False)


def test_a_file_whose_name_the_new_dataset_needs_is_kept_under_another(photos, tmp_path):
    out, options = tmp_path / "out", {"resize": 8, "mean": tmp_path / "out/mean"}
    add(make(photos, out, **options), ["README.md", "README.md.old", "index"])
    job = Job(photos.root, photos.list, out, to="webdataset", gray=True, overwrite=True, **options)
    warnings = convert.convert_imageset(job).warnings
    kept = {path.read_text() for path in out.glob("*.old*")}
    assert kept == {"README.md", "README.md.old", "index"}
    assert any(warning.endswith("is now index.old.") for warning in warnings)
    assert (out / "mean").read_bytes() == (out / "mean.binaryproto").read_bytes()


def test_caffes_own_store_is_replaced_and_what_lies_beside_it_stays(photos, tmp_path):
    add(out := write_lmdb(tmp_path / "out", [(b"key", b"value")]), ADDED)
    convert.merge([source := make(photos, tmp_path / "source")], out, overwrite=True)
    files = files_in(source) - {"hashes.bin"}
    assert (records(out), files_in(out)) == (records(source), files | set(ADDED))


@pytest.mark.parametrize("way", ["list", "link"])
def test_listed_images_inside_out_are_kept(photos, tmp_path, way):
    out = make(photos, tmp_path / "out")
    before = files_in(inside := shutil.copytree(photos.root, out / "photos"))
    job = Job(tmp_path / "classes", None, out, resize=4, overwrite=True)
    if way == "link":
        job.root.mkdir()
        (job.root / "all").symlink_to(inside)
    else:
        names = [f"out/photos/{name}" for name in photos.names]
        job = replace(job, root=tmp_path, list_file=write_list(photos.list, names, photos.labels))
    assert (convert.convert_imageset(job).written, files_in(inside)) == (12, before)


def test_a_dataset_is_not_replaced_while_it_is_the_source_under_any_name(photos, tmp_path):
    out = make(photos, tmp_path / "out", to="webdataset", shards=2)
    (links := tmp_path / "links").mkdir()
    for shard in out.glob("*.tar"):
        (links / shard.name).symlink_to(shard)
    for root in (links, f"file://{shard}", f"simplecache::{shard}"):
        with pytest.raises(ConvertError, match="would delete the input"):
            convert.convert_imageset(Job(root, None, out, overwrite=True))
    with own_mounts() as (inside, _):
        shell(inside, f"mount --bind {out} {links}")
        said = cli("imageset", "--overwrite", links, out, prefix=inside, status=1).stderr
    assert "would delete the input" in said


def test_the_mean_never_replaces_an_image(photos, tmp_path):
    with pytest.raises(ConvertError, match="would replace an image"):
        make(photos, tmp_path / "out", resize=8, overwrite=True, mean=photos.root / photos.names[0])


def test_a_manifest_that_cannot_tell_the_datasets_files_stops_overwrite(photos, tmp_path):
    out = make(photos, tmp_path / "out", to="webdataset")
    (out / "manifest.json").write_text(json.dumps(manifest(out) | {"format_version": 99}))
    with pytest.raises(ConvertError, match="cannot tell the dataset's files from yours"):
        make(photos, out, overwrite=True)


def test_a_mount_that_cannot_rename_a_folder_is_refused_at_the_start(photos, tmp_path):
    words = ["imageset", "--overwrite", photos.root, photos.list]
    said = cli(*words, tmp_path / "new", prefix=injecting("renameat:error=ENOSYS"), status=1).stderr
    assert said.startswith("convert: error: cannot rename a folder")
    make(photos, tmp_path / "lower/out")
    layers = f"lowerdir={tmp_path}/lower,upperdir=rw/upper,workdir=rw/work,redirect_dir=nofollow"
    with own_mounts() as (inside, _):
        shell(
            inside,
            f"cd {tmp_path}; mkdir rw all; mount -t tmpfs none rw; mkdir rw/upper rw/work;"
            f"mount -t overlay -o {layers} none all",
        )
        said = cli(*words, tmp_path / "all/out", prefix=inside, status=1).stderr
    assert said.startswith("convert: error: cannot rename a folder")


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize("to", ["webdataset", "tfrecord"])
@pytest.mark.parametrize("also_lost", ["nothing", "work/*/*/store/*"])
def test_an_index_that_is_lost_from_the_draft_is_made_again(photos, tmp_path, to, also_lost):
    with meanwhile(photos, f"--to={to}", "--shards=2", out := tmp_path / "out"):
        add(out, ["in the way"])
    shutil.rmtree(out)
    lost, cut = (work := tmp_path / "out.partial").glob("out/index/*")
    for path in (lost, *work.glob(also_lost)):
        path.unlink()
    os.truncate(cut, 10)
    make(photos, out, to=to, shards=2, resume=True)
    assert content(out) == content(make(photos, tmp_path / "unbroken", to=to, shards=2))


def test_the_folders_that_a_run_lists_grow_with_its_shards_alone(photos, tmp_path, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(
        os, "listdir", lambda *path: listed.extend(listdir(*path)) or listdir(*path)
    )
    write_list(photos.list, photos.names * 5, photos.labels * 5)
    make(photos, tmp_path / "out", to="tfrecord", shards=60)
    assert len(listed) < 60 * 10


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


@pytest.mark.exhaustive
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
