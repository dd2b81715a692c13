import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from support import CONVERT, TOP, cli, make_set, records

import convert
from convert import ConvertError, Job
from convert.cli.command import given
from convert.cli.imageset import imageset
from convert.cli.job_options import job_fields
from convert.cli.main import commands
from convert.system import resources

CAFFE = [str(Path(sys.executable).parent / "convert_imageset")]


def parsed(line):
    typed = given(imageset.make_context("imageset", line.split()))
    return typed.pop("paths", ()), job_fields(typed, as_caffe=True)


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("-gray a b c", {"gray": True}),
        ("a b --gray c", {"gray": True}),
        ("--gray=YES a b c", {"gray": True}),
        ("--gray=t --nogray a b c", {"gray": False}),
        ("--nogray -gray=1 a b c", {"gray": True}),
        ("--check_size --check-size=0 a b c", {"check_size": False}),
        ("--nocheck_size a b c", {"check_size": False}),
        ("a b c -resize_width 0x10 --resize-height=010", {"resize": (16, 10)}),
        ("--resize_width=9 --resize_width=5 --resize_height 4 a b c", {"resize": (5, 4)}),
        ("--resize_width -1 --resize_height=4 a b c", {}),
        ("--resize 320x240 a b c", {"resize": (320, 240)}),
        ("-backend leveldb --encode_type= a b c", {"to": "leveldb", "encode_type": ""}),
        ("--fancy=1 --undefok=fancy,other --noother a b c", {}),
        ("--logtostderr --minloglevel=2 -v 1 a b c", {}),
        ("--shuffle -- a b c", {"shuffle": True}),
        ("--shard-size 100 a b c", {"shard_size": 100}),
    ],
)
def test_gflags_spellings(line, fields):
    assert parsed(line) == (("a", "b", "c"), fields)


def test_a_switch_never_takes_the_next_word():
    assert parsed("--gray true a -- --b") == (("true", "a", "--b"), {"gray": True})


def test_flags_from_files_and_the_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLAGS_seed", "7")
    Path("flags").write_bytes(b"\xef\xbb\xbf# sizes\r\n--resize=9\r\n\r\n  -gray\r\n--fromenv=seed")
    fields = parsed("--resize=1 --flagfile flags --nogray --tryfromenv=quality")[1]
    assert fields == {"resize": (9, 9), "gray": False, "seed": 7}
    Path("flags").write_text("--flagfile=flags")
    with pytest.raises(click.UsageError, match="includes itself"):
        parsed("--flagfile=flags")


@pytest.mark.parametrize("line", ["--gra", "--no-gray", "--gray=on", "--seed=1.5", "--seed"])
def test_what_gflags_refuses(line):
    with pytest.raises((click.UsageError, ConvertError)):
        parsed(line)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"to": "LMDB"}, "--to is 'LMDB'"),
        ({"resize": (0, 5)}, "--resize"),
        ({"resize": 10**5}, "1 to 500,000,000 pixels"),
        ({"workers": 0}, "--workers is 0"),
        ({"seed": -1}, "--seed"),
        ({"fit": "crop"}, "needs a size"),
        ({"quality": 80}, "--encoded"),
        ({"encode_type": "xyz"}, "Choose from jpg"),
        ({"shards": 2, "shard_size": 5}, "one of them"),
        ({"shard_size": "5 furlongs"}, "2GB"),
        ({"shard_size": "9" * 400 + "GB"}, "2GB"),
        ({"resize": 8, "fit": "shorter", "mean": "m"}, "one shape"),
        ({"split": {"train": 0.5}}, "add up to 1"),
        ({"split": {"../up": 1}}, "plain names"),
        ({"gray": "false"}, "--gray is 'false'. Give True or False"),
        ({"channel_order": "rgb"}, "--channel-order is for --to nntrainer"),
        ({"to": "parquet", "channel_order": "bgr"}, "--channel-order is for --to nntrainer"),
        ({"encode_type": "png", "quality": 80}, "Drop --quality"),
        ({"encode_type": "jpg", "encoded": False}, "Drop one"),
        ({"cluster": "auto", "gpus": [1]}, "Drop --gpus"),
        ({"report": ["run.json", None]}, "--report is None. Give a path"),
        ({"split": {None: 1}}, "--split is None=1. Give different plain names"),
        ({"mean": True}, "--mean is True. Give a path"),
        ({"mean": ""}, "--mean is empty"),
        ({"classes": ["cat", "dog"]}, "--classes is .* Give a path"),
        ({"report": ["a.json", "s3://bucket/a.html"]}, "--report is the URL"),
        ({"encode_type": None}, "--encode-type is None"),
        ({"cluster": True}, "--cluster is True"),
    ],
)
def test_a_job_that_cannot_work_is_refused(fields, message):
    with pytest.raises(ConvertError, match=message):
        Job("root", "list", "out", **fields)


def test_a_job_takes_numpys_numbers():
    numbers = {"pixel_mean": np.array([1.0, 2, 3]), "num_classes": (np.int32(5),)}
    job = Job("root", None, "out", to="nntrainer", resize=np.int64(8), **numbers)
    assert json.dumps([job.resize, job.pixel_mean, job.num_classes]) == "[8, [1.0, 2.0, 3.0], [5]]"


def test_the_public_names_are_the_documented_ones():
    table = (TOP / "docs/python.md").read_text().partition("| Name |")[2].partition("\n\n")[0]
    cells = [row.split(" | ")[0] for row in table.splitlines()[2:]]
    assert sorted(re.findall(r"`(\w+)", " ".join(cells))) == dir(convert) == convert.__all__
    assert [getattr(convert, name).__name__ for name in convert.__all__] == convert.__all__


@pytest.mark.parametrize("name", commands.commands)
def test_every_help_opens_with_examples(name):
    assert (
        cli(name, "--help").stdout.split("\n\n")[1].startswith(f"  Examples:\n    convert {name}")
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify a b", "got unexpected extra argument (b). See convert verify --help."),
        ("inspect", "missing argument 'DATASET'. See convert inspect --help."),
        ("imageset a", "give ROOT LIST OUT or ROOT OUT, not 1 path."),
        ("imageset a gs://bucket/b", "OUT is the URL gs://bucket/b. Give a path"),
        ("merge a gs://bucket/b", "OUT is the URL"),
        ("export a s3://bucket/b", "DIR is the URL"),
        ("mean a s3://bucket/b", "FILE is the URL"),
        ("run coco --root . --out gs://bucket/b", "--out is the URL"),
        ("inspect memory://me:secret@a/b?c", "the dataset is memory://a/b?"),
    ],
)
def test_wrong_arguments_are_told_in_one_voice(tmp_path, line, message):
    told = cli(*line.split(), status=2, cwd=tmp_path).stderr
    assert told.startswith(f"convert: error: {message}")
    assert not list(tmp_path.iterdir())


def test_exit_status_for_wrong_usage():
    assert "--shuffle" in cli("imageset", "--shufle", "a", "b", "c", status=2).stderr
    cli("--shufle", "a", "b", "c", status=1, program=CAFFE)
    cli("a", "b", status=1, program=CAFFE)


@pytest.mark.parametrize(
    "line", ["in.png -resize 50% out.jpg", "-density 300 a.pdf[0] b", "-version"]
)
def test_imagemagick_arguments_get_a_hint(line):
    assert "meant for ImageMagick" in cli(*line.split(), status=2).stderr


def test_help_opens_with_examples_and_imports_nothing_heavy():
    done = cli("imageset", "--help", program=[sys.executable, "-X", "importtime", "-m", "convert"])
    places = [done.stdout.index(title) for title in ("Examples:", "Common options", "More options")]
    assert places == sorted(places)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "cv2", "multiprocess", "PIL", "lmdb", "tqdm", "ray"}


@pytest.mark.parametrize("name", ["x.parquet", "x.TAR/", "x.tfrecords", "x.sframe", "x.dat"])
def test_an_ending_that_promises_another_format_is_refused(name):
    with pytest.raises(ConvertError, match="named like") as refusal:
        Job("root", None, name)
    assert Job("root", None, name, to=re.search(r"--to (\w+)", str(refusal.value))[1]).out == name


@pytest.mark.parametrize(
    "typed",
    [
        {"resize_height": 9},
        {"on_error": "stop", "max_skipped": "5"},
        {"tags": "|", "multi_label": False},
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(typed):
    with pytest.raises(ConvertError, match=r"--resize 9|Drop"):
        job_fields(typed)


def test_a_quality_that_no_image_would_get_is_refused(tmp_path):
    images = make_set(tmp_path, 2, "png")
    with pytest.raises(ConvertError, match="Add --encode-type jpg"):
        convert.convert_imageset(Job(images.root, None, tmp_path / "db", encoded=True, quality=50))


def test_caffes_command_resizes_nothing_by_one_side(photos, tmp_path):
    words = "--resize_width=9", "--quiet", photos.root, photos.list, tmp_path / "db"
    assert "nothing is resized" in cli(*words, program=CAFFE).stderr


def test_a_script_gets_json_and_silence(photos, tmp_path):
    words = "imageset", "--quiet", "--resize=8", photos.root, photos.list, "db"
    done = cli(*words, "--report", "-", "--report=r.json", "--report=r.html", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (report["written"], report["format_version"], done.stderr) == (12, 1, "")
    assert report == json.loads((tmp_path / "r.json").read_text())
    assert report["images_per_second"] == pytest.approx(12 / report["seconds"])
    done = cli("verify", "--json", "--quiet", tmp_path / "db")
    sound = {"format_version": 1, "sound": True, "records": 12, "faults": []}
    assert (json.loads(done.stdout), done.stderr) == (sound, "")

    reports = "--report=r.json", "--report=r.html", "--report=list.txt"
    assert "error" in cli(*words, *reports, "--seed=-1", cwd=tmp_path, status=2).stderr
    assert sorted(os.listdir(tmp_path)) == ["db", "images", "list.txt"]
    os.truncate(tmp_path / "db/data.mdb", 9000)
    found = json.loads(cli("verify", "--json", tmp_path / "db", status=1).stdout)
    assert (found["sound"], len(found["faults"])) == (False, 1)


def test_a_recipe_that_fails_leaves_no_earlier_report(photos, tmp_path):
    (tmp_path / "own.toml").write_text('[options]\nreport="r.json"\n[splits.val]\nroot="images"')
    words = "run", "own.toml", "--out=sets", "--resize=8", "--quiet", "--resume"
    assert not cli(*words, "--root=.", "--shuffle", cwd=tmp_path).stderr
    done = cli(*words, "--root=.", "--shuffle", "--report=-", cwd=tmp_path)
    assert json.loads(done.stdout)["written"] == 12
    assert (tmp_path / "sets/r-val.json").exists()
    cli(*words, "--root=absent", cwd=tmp_path, status=1)
    assert os.listdir(tmp_path / "sets") == ["val"]


@pytest.mark.exhaustive
def test_a_terminal_gets_a_bar(tmp_path):
    images = make_set(tmp_path, 60)
    ours, theirs = pty.openpty()
    slow = ["--resize=800", "--encode-type=png", "--workers=1"]  # A short run draws no figures.
    words = ["imageset", *slow, images.root, images.list, tmp_path / "db"]
    termios = pytest.importorskip("termios")
    termios.tcsetwinsize(theirs, (24, 120))
    with subprocess.Popen([*CONVERT, *words], stderr=theirs):
        os.close(theirs)
        screen = b""
        while True:
            try:
                screen += os.read(ours, 4096)
            except OSError:
                break
    os.close(ours)
    assert all(part in screen for part in (b"% |", b"images/s, ", b"MB/s", b"Wrote 60 records"))


def test_a_script_without_a_main_guard_works(photos, tmp_path):
    script = """from convert import Job, convert_imageset
print(convert_imageset(Job('images', 'list.txt', 'db')).written)"""
    (tmp_path / "plain.py").write_text(script)
    assert cli("plain.py", program=[sys.executable], cwd=tmp_path).stdout == "12\n"
    assert len(records(tmp_path / "db")) == 12


def test_python_files_in_the_current_folder_are_not_imported(photos, tmp_path):
    for name in ("random", "signal", "cv2"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(3)")
    cli("images", "list.txt", "db", program=CAFFE, cwd=tmp_path)
    assert len(records(tmp_path / "db")) == 12


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, [1.5]),
        ("0::/elsewhere", {"cpu.max": "400000 100000"}, [4]),
        (
            "4:memory:/\n3:cpu,cpuacct:/j",
            {
                "cpu,cpuacct/j/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/j/cpu.cfs_period_us": "100000",
            },
            [0.5],
        ),
        (
            "3:cpuacct,cpu:/j",
            {"cpu,cpuacct/j/cpu.cfs_quota_us": "200", "cpu,cpuacct/j/cpu.cfs_period_us": "100"},
            [2],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, quotas):
    contents = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (contents | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert list(resources.cpu_quotas(tmp_path)) == quotas


def test_workers_follow_the_affinity_mask(photos, tmp_path):
    core = min(os.sched_getaffinity(0))
    words = ["imageset", "--report=r.json", "images", "list.txt", "db"]
    cli(*words, cwd=tmp_path, prefix=["taskset", "-c", str(core)])
    assert json.loads((tmp_path / "r.json").read_text())["workers"] == 1
