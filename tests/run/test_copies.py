"""Identical files lie in one of the splits that we draw."""

import csv
import shutil
from dataclasses import replace

import pytest
from support import make_set, manifest, skipped_rows

import convert
from convert import ConvertError, Job
from convert.report.summary import summary

SHARES = {"train": 0.5, "val": 0.3, "test": 0.2}


@pytest.fixture
def job(tmp_path):
    """Twenty images with two names each."""
    images = make_set(tmp_path, 20, size=(8, 8))
    for name in images.names:
        shutil.copy(images.root / name, images.root / name.replace(".", '"\tcopy.'))
    return Job(images.root, None, tmp_path / "out", split=SHARES, workers=1, shards=2)


def run(job, **changes):
    return convert.convert_imageset(replace(job, **changes))


def names(out):
    return {split: convert.open_dataset(out, split=split).names for split in SHARES}


def outcome(out):
    return names(out), (out / "dropped.tsv").read_bytes(), manifest(out)["splits"]


def assert_no_leak(job):
    files = [{(job.root / n).read_bytes() for n in own} for own in names(job.out).values()]
    assert sum(map(len, files)) == len(set.union(*files)) == 20


@pytest.mark.parametrize("to", ["lmdb", "tfrecord"])
def test_the_later_split_wins_and_drops_are_not_skips(job, to):
    result = run(job, on_error="stop", max_skipped=0, to=to, resize=8)
    assert_no_leak(job)
    with open(job.out / "dropped.tsv", newline="") as file:
        rows = list(csv.DictReader(file, dialect="excel-tab"))
    found, content = names(job.out), manifest(job.out)
    assert 0 < len(rows) == content["dropped"] == result.dropped == 40 - result.written
    assert f"Dropped {len(rows)} images" in summary(result)
    assert (result.skipped, skipped_rows(job.out)) == (0, [])
    assert sum(content["class_counts"].values()) == result.written
    assert {row["split"] for row in rows} == {"val", "test"}
    for row in rows:
        assert row["copy_of"] in found[row["split"]]
        assert (job.root / row["name"]).read_bytes() == (job.root / row["copy_of"]).read_bytes()


@pytest.mark.exhaustive(after=3)
@pytest.mark.parametrize("by_shard", [False, True])
@pytest.mark.parametrize("source", ["disk", "gztar", "zip", "dataset"])
def test_every_way_of_reading_drops_the_same(job, tmp_path, source, by_shard):
    run(job, out=tmp_path / "plain")
    if source == "disk":
        job = replace(job, read_order="disk")
    elif source == "dataset":
        run(job, out=tmp_path / "whole", split=None, encoded=True)
        job = replace(job, root=tmp_path / "whole")
    else:
        job = replace(job, root=shutil.make_archive(tmp_path / "packed", source, job.root))
    if by_shard:
        run(job, only_shard=1)
    run(job, resume=True)
    found, expected = outcome(job.out), outcome(tmp_path / "plain")
    assert (found[0], found[2]) == (expected[0], expected[2])


def test_bad_files_that_are_alike_are_all_skips(job):
    for number in range(10):
        (job.root / f"c0/bad{number}.jpg").write_bytes(b"<html>Not found</html>")
    assert run(job).skipped == len(skipped_rows(job.out)) == 10


def test_damaged_hashes_are_made_again(job, tmp_path):
    run(job, out=tmp_path / "plain")
    run(job, only_shard=0)
    hashes = tmp_path / "out.partial/hashes"
    hashes.write_bytes(hashes.read_bytes()[:-8])
    run(job, resume=True)
    assert outcome(job.out) == outcome(tmp_path / "plain")


def test_a_file_that_is_repaired_before_a_resume_is_compared_too(job, tmp_path):
    run(job, out=tmp_path / "plain")
    with open(tmp_path / "plain/dropped.tsv", newline="") as file:
        path = job.root / next(csv.DictReader(file, dialect="excel-tab"))["copy_of"]
    sound = path.read_bytes()
    path.write_bytes(b"broken")
    with pytest.raises(ConvertError, match="Repair it"):
        run(job, on_error="stop")
    path.write_bytes(sound)
    run(job, resume=True)
    assert outcome(job.out) == outcome(tmp_path / "plain")


def test_a_split_of_nothing_but_copies_is_refused(job):
    first, *others = job.root.glob("*/*")
    for path in others:
        shutil.copy(first, path)
    with pytest.raises(ConvertError, match="the split train would be empty"):
        run(job)
    assert not job.out.exists()
