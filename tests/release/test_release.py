"""What each release stored still opens, and its unfinished runs still finish."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import record
from support import cli, matrix, needs_leveldb, needs_module
from whole import samples

import convert
from convert.fields import Rect
from convert.upgrade.manifest import upgrade_settings

HERE = Path(__file__).parent
RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(HERE.glob("*.json"))}
# The jobs whose records a fix has changed, and words of the cause that is given.
REVISED = {
    "lacking-class": "every class that a source declares",
    "dotted-names": "spelled",
    "split-tags": "tags",
    "text-column": ".txt",
}


# With these, a new run gives what the releases gave.
OLD_DEFAULTS = [
    *("--fit=squash", "--resample=linear", "--noshuffle", "--nosrgb", "--nosplit-stable"),
    *("--background=none", "--keep-metadata", "--box-frame=stored"),
]


def unpack(release, folder):
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(folder, filter="tar")


def cases(names_of):
    return [(release, name) for release in RELEASES for name in names_of(release)]


def _unfinished(release):
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        found = [name[2:-8] for name in archive.getnames() if name.endswith(".partial")]
    return [work for work in found if Path(work).name not in REVISED]


DATASETS = cases(lambda release: RELEASES[release]["records"])
DATASETS = matrix(DATASETS, quick=[case for case in DATASETS if "-" not in case[1]])
JOBS = cases(lambda release: sorted(RELEASES[release]["jobs"].keys() - REVISED))
JOBS = matrix(JOBS, quick=[case for case in JOBS if case[0] == "310a711" and "-" not in case[1]])
UNFINISHED = cases(_unfinished)
UNFINISHED = matrix(UNFINISHED, quick=[case for case in UNFINISHED if "-" not in case[1]])


@pytest.fixture(autouse=True)
def _among_the_releases_files(release, tmp_path, monkeypatch, request):
    if "leveldb" in request.node.name:
        needs_leveldb()
    if "parquet" in request.node.name:
        needs_module("pyarrow", "pip install pyarrow")
    unpack(release, tmp_path)
    monkeypatch.chdir(tmp_path)


def run(release, name, *flags, status=0):
    """The job's own flags come last, and so win."""
    command, *words = record.job_words(RELEASES[release]["jobs"][name], name)
    return cli(command, *flags, *words, status=status)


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
    """The first release said that Caffe's raw records are rgb."""
    settings = described.get("settings") or {}
    if settings.get("to") in ("lmdb", "leveldb") and not settings["encoded"]:
        return described | {"settings": settings | {"channel_order": "bgr"}}
    return dict(described)


def assert_same_records(release, name):
    released = Path("finished", name)
    assert record.records_digest(name) == RELEASES[release]["records"][str(released)]
    for file in ("skipped.tsv", "labels.txt", "mean.binaryproto"):
        if (released / file).exists():
            assert Path(name, file).read_bytes() == (released / file).read_bytes()
    assert convert.verify(name, decode=True, workers=1).faults == []


def assert_same_bytes(release, name):
    assert_same_records(release, name)
    now, then = load(f"{name}/manifest.json"), corrected(load(f"finished/{name}/manifest.json"))
    if "tags" in then.get("settings", ()):  # The release counted two classes, by the first tag.
        del then["class_counts"]
    then.get("boxes", {}).pop("misframed", None)  # Such an image is skipped.
    then.pop("merged_from", None)  # It has lost its folders.
    del then["format_version"]
    assert (now["convert_version"], now["format_version"]) == (convert.__version__, 2)
    assert within(now, then) == then


def files_in(folder):
    return {path.relative_to(folder) for path in Path(folder).rglob("*")}


@pytest.mark.parametrize(("release", "dataset"), DATASETS)
def test_a_dataset_opens_whole_and_verifies(release, dataset):
    assert record.records_digest(dataset) == RELEASES[release]["records"][dataset]
    assert convert.verify(dataset, decode=True, workers=1).faults == []
    expected = corrected(RELEASES[release]["inspect"][dataset])
    if expected["box_counts"] is None:  # The first release counted them only without a manifest.
        del expected["box_counts"]
    assert within(json.loads(cli("inspect", "--json", dataset).stdout), expected) == expected


@pytest.mark.parametrize(("release", "name"), JOBS)
def test_a_job_gives_the_same_records_and_replaces_all_of_its_dataset(release, name):
    shutil.copytree(f"finished/{name}", name)
    assert "is complete" in run(release, name, "--resume").stderr
    kept_type = ["--encode-type=jpg"] if name.startswith(("parquet", "tfrecord")) else []
    run(release, name, "--overwrite", *OLD_DEFAULTS, *kept_type)
    has_ids = "coco" in name  # This release also stores each image's id.
    (assert_same_records if has_ids else assert_same_bytes)(release, name)
    shutil.rmtree(name)
    shutil.copytree(f"finished/{name}", name)
    for out in (name, "fresh"):
        convert.convert_imageset(convert.Job("images", None, out, overwrite=True, workers=1))
    assert files_in(name) == files_in("fresh")


@pytest.mark.parametrize("release", ["310a711"])
@pytest.mark.parametrize(("to", "chosen"), [("lmdb", ""), ("sframe", ""), ("tfrecord", "jpg")])
def test_a_type_that_only_the_user_could_choose_must_be_given_again(to, chosen):
    assert upgrade_settings({"to": to, "encode_type": "jpg"})["chosen"]["encode_type"] == chosen


@pytest.mark.parametrize(("release", "work"), UNFINISHED)
def test_unfinished_work_goes_on_from_its_checkpoints(release, work):
    name, done = Path(work).name, record.images_done(f"{work}.partial")
    shutil.move(f"{work}.partial", ".")
    run(release, name, "--resume", "--report=resumed.json")
    assert load("resumed.json")["resumed"] == done > 0
    assert_same_bytes(release, name)
    assert not Path(f"{name}.partial").exists()
    assert "is complete" in run(release, name, "--resume").stderr


@pytest.mark.parametrize("release", ["310a711"])
@pytest.mark.parametrize(("name", "cause"), REVISED.items())
def test_a_run_whose_records_a_fix_has_changed_starts_again(release, name, cause):
    run(release, name, *OLD_DEFAULTS)
    fresh = load(Path(name).rename("fresh") / "manifest.json")
    assert fresh["checksum"] != load(f"finished/{name}/manifest.json")["checksum"]
    shutil.move(f"unfinished/{name}.partial", ".")
    said = run(release, name, "--resume").stderr
    assert (cause in said, "starts again" in said) == (True, True)
    if "boxes" not in fresh:
        assert load(f"{name}/manifest.json")["shards"] == fresh["shards"]
    found, wanted = (samples(out) for out in (name, "fresh"))
    for row in wanted[2] if "boxes" in fresh else ():  # That release stored no more of a box.
        row["label"] = [{key: box[key] for key in Rect._fields[:5]} for box in row["label"]]
    assert found == wanted


@pytest.mark.parametrize("release", ["310a711"])
def test_a_finished_run_whose_list_a_fix_has_changed_names_the_cause(release):
    shutil.copytree("finished/lacking-class", "lacking-class")
    said = run(release, "lacking-class", "--resume", status=1).stderr
    assert REVISED["lacking-class"] in said
    assert ("--overwrite" in said, "Change that back" in said) == (True, False)


def go_to(folder):
    """These runs store ROOT's whole path."""
    os.chdir(folder)
    for file in Path().rglob("*.json"):
        file.write_text(file.read_text().replace("@HERE@", os.getcwd()))


@pytest.mark.parametrize("release", ["050e7b5-revised"])
def test_the_first_releases_run_of_a_tar_of_samples_starts_again(release):
    go_to("tar")
    said = cli("imageset", "--resize=8", "--resume", "pairs.tar", "out").stderr
    assert ("shards and samples" in said, "starts again" in said) == (True, True)
    assert sorted(convert.open_dataset("out").names) == ["a.jpg", "b.jpg", "d.jpg"]


@pytest.mark.parametrize("release", ["050e7b5-revised"])
def test_the_first_releases_recipe_with_two_numberings_names_the_cause(release):
    go_to("recipe")
    words = ["run", "recipe.toml", "--root=data", "--out=out", "--resume"]
    said = cli(*words, status=1).stderr
    assert ("one numbering of the classes" in said, "Change that back" in said) == (True, False)
    cli(*words, "--overwrite")
    assert convert.open_dataset("out/val").classes == convert.open_dataset("out/train").classes


@pytest.mark.parametrize("release", ["310a711"])
def test_a_run_finishes_although_a_new_one_would_stop_at_its_source(release):
    table = Path("table.csv")
    table.write_text(table.read_text().replace(",fold,", ",patient_id,"))
    assert "--group-column patient_id" in run(release, "webdataset", status=1).stderr
    shutil.move("unfinished/webdataset.partial", ".")
    run(release, "webdataset", "--resume")
    assert_same_bytes(release, "webdataset")


@pytest.mark.parametrize("release", RELEASES)
def test_a_list_that_the_user_has_changed_is_still_refused(release):
    shutil.move("unfinished/lmdb-shards.partial", ".")
    done = record.images_done("lmdb-shards.partial")
    Path("list.txt").write_text(Path("list.txt").read_text().replace(" 0\n", " 1\n", 1))
    assert "Change that back" in run(release, "lmdb-shards", "--resume", status=1).stderr
    assert record.images_done("lmdb-shards.partial") == done


@pytest.mark.parametrize("release", ["310a711"])
def test_a_dataset_that_is_replaced_gets_todays_defaults(release):
    shutil.copytree("finished/tfrecord", "tfrecord")
    run(release, "tfrecord", "--resume", "--overwrite", "--seed=1")
    now = load("tfrecord/manifest.json")
    assert (now["settings"]["fit"], now["settings"]["shuffle"]) == ("crop", True)
    assert "defaults_of" not in now


@pytest.mark.parametrize("release", RELEASES)
def test_merge_gives_the_same_store(release):
    convert.merge(["finished/lmdb-labels"], "merged")
    assert_same_bytes(release, "merged")


@pytest.mark.parametrize("release", RELEASES)
def test_the_recipe_gives_the_same_datasets(release):
    cli("run", "recipe.toml", "--root=.", "--out=recipe", "--fit=squash", "--resample=linear")
    for split in ("train", "val"):
        released = RELEASES[release]["records"][f"finished/recipe/{split}"]
        assert record.records_digest(f"recipe/{split}") == released
    mean = "recipe/mean.binaryproto"
    assert Path(mean).read_bytes() == Path("finished", mean).read_bytes()


@pytest.mark.parametrize(("release", "name"), [job for job in JOBS if "nntrainer" not in str(job)])
def test_a_dataset_grows(release, name):
    shutil.copytree(f"finished/{name}", name)
    assert "Nothing is new" in run(release, name, "--append").stderr
    assert_same_records(release, name)
    before = samples(name)[2]
    for line in Path(name, "skipped.tsv").read_text().splitlines()[1:]:
        shutil.copyfile(next(Path("images").rglob("*.jpg")), repaired := line.split("\t")[0])
        with open(repaired, "ab") as file:
            file.write(line.encode())  # So that it is no copy.
    run(release, name, "--append")
    assert convert.verify(name, decode=True, workers=1).faults == []
    after = samples(name)[2]
    assert len(after) > len(before)
    assert {repr(row) for row in before} < {repr(row) for row in after}
