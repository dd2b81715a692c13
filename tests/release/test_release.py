"""What a release wrote and offered still works. Only the public interface is used here."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import record

import convert

HERE = Path(__file__).parent
RELEASE = json.loads((HERE / "050e7b5.json").read_text())
UNFINISHED = [*(f"unfinished/{name}" for name in record.JOBS), "assembling/lmdb-shards"]


@pytest.fixture(autouse=True)
def _among_the_releases_files(tmp_path, monkeypatch, request):
    if "leveldb" in request.node.name:
        pytest.importorskip("plyvel", reason="needs plyvel: pip install plyvel")
    with tarfile.open(HERE / "050e7b5.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    monkeypatch.chdir(tmp_path)


def run(*words):
    done = subprocess.run([sys.executable, "-m", "convert", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def load(path):
    return json.loads(Path(path).read_text())


def within(now, then):
    """`now`, without the fields that were added since `then`."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: within(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(within, now, then))
    return now


def corrected(described):
    """The release said that Caffe's raw records are rgb."""
    settings = described.get("settings") or {}
    if settings.get("to") in ("lmdb", "leveldb") and not settings["encoded"]:
        return described | {"settings": settings | {"channel_order": "bgr"}}
    return dict(described)


def assert_same_as_released(name):
    released = Path("finished", name)
    expected = corrected(load(released / "manifest.json"))
    assert within(load(f"{name}/manifest.json"), expected) == expected
    assert record.records_digest(name) == RELEASE["records"][str(released)]
    for file in ("skipped.tsv", "labels.txt", "mean.binaryproto"):
        if (released / file).exists():
            assert Path(name, file).read_bytes() == (released / file).read_bytes()
    run("verify", "--decode", name)


@pytest.mark.parametrize("dataset", RELEASE["records"])
def test_a_dataset_opens_whole_and_verifies(dataset):
    assert record.records_digest(dataset) == RELEASE["records"][dataset]
    run("verify", "--decode", dataset)
    expected = corrected(RELEASE["inspect"][dataset])
    if expected["box_counts"] is None:  # The release counted them only without a manifest.
        del expected["box_counts"]
    assert within(json.loads(run("inspect", "--json", dataset).stdout), expected) == expected


@pytest.mark.parametrize("name", record.JOBS)
def test_a_job_gives_the_same_records_and_checksums(name):
    run(*record.job_words(name))
    assert_same_as_released(name)


@pytest.mark.parametrize("work", UNFINISHED)
def test_unfinished_work_goes_on_from_its_checkpoints(work):
    name = Path(work).name
    lines = [
        p.read_bytes().split(b"\n")[0] for p in Path().glob(f"{work}.partial/*/*/*/checkpoint")
    ]
    tallies = [json.loads(line)["tally"] for line in lines]
    done = sum(t["written"] + sum(count for _, count in t["skipped_labels"]) for t in tallies)
    shutil.move(f"{work}.partial", ".")
    run(*record.job_words(name), "--resume", "--report=resumed.json")
    assert load("resumed.json")["resumed"] == done > 0
    assert_same_as_released(name)
    assert not Path(f"{name}.partial").exists()


@pytest.mark.parametrize("name", record.JOBS)
def test_a_complete_dataset_needs_no_work(name):
    shutil.copytree(f"finished/{name}", name)
    assert "is complete" in run(*record.job_words(name), "--resume").stderr


def test_merge_gives_the_same_store():
    run("merge", "finished/lmdb-labels", "merged")
    assert_same_as_released("merged")


def test_the_recipe_gives_the_same_datasets():
    run("run", "recipe.toml", "--root=.", "--out=recipe")
    for split in ("train", "val"):
        released = f"finished/recipe/{split}"
        assert record.records_digest(f"recipe/{split}") == RELEASE["records"][released]
    mean = "recipe/mean.binaryproto"
    assert Path(mean).read_bytes() == Path("finished", mean).read_bytes()


def outline(value):
    """A JSON value's fields and their types."""
    if isinstance(value, dict):
        return {key: outline(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [outline(inner) for inner in value[:1] if isinstance(inner, dict)]
    return "number" if type(value) in (int, float) else type(value).__name__


@pytest.mark.parametrize(
    ("report", "job", "flags"),
    [("report.json", "nntrainer-labels", []), ("dry-run.json", "lmdb", ["--dry-run"])],
)
def test_a_report_has_the_same_fields(report, job, flags):
    run(*record.job_words(job), *flags, "--report=now.json")
    now, then = load("now.json"), load(report)
    assert within(outline(now), outline(then)) == outline(then)
    settled = {"format_version", "out", "format", "written", "skipped", "record_bytes", "images"}
    assert all(now[field] == then[field] for field in settled & set(then))


def test_doctor_has_the_same_fields():
    assert set(json.loads(run("doctor", "--json").stdout)) >= set(RELEASE["doctor"])


@pytest.mark.parametrize("command", RELEASE["flags"])
def test_every_flag_is_still_taken(command):
    assert set(record.flags(run(command, "--help-all").stdout)) >= set(RELEASE["flags"][command])


@pytest.mark.parametrize("name", RELEASE["api"])
def test_a_public_name_takes_the_same_arguments(name):
    now, then = record.api()[name], RELEASE["api"][name]
    assert within(now, then) == then
    positional = [key for key in then if then[key][0] != "KEYWORD_ONLY"]
    assert list(now)[: len(positional)] == positional
    assert all(now[key][1] is not None for key in now.keys() - then.keys())


def test_a_dataset_has_the_same_members():
    dataset = convert.open_dataset("finished/lmdb-shards")
    assert isinstance(dataset, convert.Dataset)
    assert (len(dataset), dataset.classes) == (18, ("circle", "square", "triangle"))
    assert dataset.splits == {"train": range(12), "val": range(12, 18)}
    assert issubclass(convert.ConvertError, Exception)
