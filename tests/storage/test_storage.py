"""Slow storage, simulated, and the dry run's forecast."""

import json
import os
import shutil
import threading
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest
from faults import outcome, own_mounts, saved, shell, slowdisk, started, until
from hypothesis import given
from hypothesis import strategies as st
from support import cli, make_set, photo, write_list

import convert
from convert.plan import Shard
from convert.run.buckets import Buckets
from convert.storage.readahead import ReadAhead
from convert.workers.batch import Extent

pytestmark = pytest.mark.on_disk
FLAGS = ["imageset", "--resize=32", "--shuffle", "--shards=2", "--workers=1"]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    images = make_set(tmp_path_factory.mktemp("slow"), 900)
    (images.root / images.names[17]).unlink()
    return images


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """150 MB in 60 files that decode at once."""
    images = make_set(tmp_path_factory.mktemp("heavy"), 60)
    for number, name in enumerate(images.names):
        with open(images.root / name, "ab") as file:
            file.write(bytes(1_000_000 + number % 4 * 1_000_000))
    return images


def reported(images, folder, *flags, prefix=()):
    words = [*FLAGS, f"--report={folder}/r.json", *flags, images.root, images.list, folder / "db"]
    said = cli(*words, prefix=prefix).stderr
    return json.loads((folder / "r.json").read_text()), said


@pytest.fixture(scope="module")
def plain(images):
    report, _ = reported(images, images.list.parent)
    assert report["read_order"] == "list"
    return outcome(images.list.parent / "db")


def test_latency_is_hidden_by_reads_in_flight(images, plain, tmp_path):
    report, _ = reported(images, tmp_path, prefix=slowdisk("network", images.root))
    assert (report["read_order"], outcome(tmp_path / "db")) == ("list", plain)
    assert report["read_latency_ms"]["p50"] > 9
    decode, read = report["stages"]["decode"], report["stages"]["read"]
    assert read["busy_seconds"] > 2 * decode["waiting_seconds"]  # Equal, one read at a time.


def test_slow_seeks_choose_disk_order(images, plain, tmp_path):
    scratch = tmp_path / "scratch"
    prefix = slowdisk("spinning", images.root)
    report, said = reported(images, tmp_path, f"--scratch={scratch}", prefix=prefix)
    assert (report["read_order"], outcome(tmp_path / "db")) == ("disk", plain)
    assert "Reading in disk order" in said
    assert not os.listdir(scratch)


@pytest.mark.exhaustive
@pytest.mark.parametrize("scratch_is_lost", [False, True])
def test_resume_in_both_phases(images, plain, tmp_path, scratch_is_lost):
    out, scratch = tmp_path / "db", tmp_path / "scratch"
    flags = ["--resume", "--read-order=disk", f"--scratch={scratch}", "--checkpoint-seconds=0.01"]
    words = [*FLAGS, *flags, images.root, images.list, out]
    with started(*words, "--readers=1", prefix=slowdisk("network", images.root)):
        until(lambda: any(path.stat().st_size > 100_000 for path in scratch.glob("*/*/0*")))
    assert not saved(out)
    with started(*words):
        until(lambda: saved(out))
    if scratch_is_lost:
        shutil.rmtree(scratch)
    report, _ = reported(images, tmp_path, *flags)
    assert report["resumed"] > 0
    assert outcome(out) == plain


def test_scratch_space_is_checked_first(heavy, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    words = [
        *FLAGS,
        "--read-order=disk",
        f"--scratch={scratch}",
        heavy.root,
        heavy.list,
        tmp_path / "db",
    ]
    with own_mounts() as (inside, _):
        shell(inside, f"mount -t tmpfs -o size=10m none {scratch}")
        said = cli(*words, prefix=inside, status=1).stderr
    assert "the buckets need about" in said
    assert f"{scratch} has 10.5 MB free" in said


@given(st.permutations(range(12)), st.integers(0, 12), st.integers(0, 12))
def test_buckets_keep_their_checkpoint_and_are_freed_when_done(tmp_path_factory, order, kept, done):
    def opened():
        return Buckets(folder, np.ones(12, bool), 10 << 20, "source", {0: 0})  # Three to a bucket.

    def content(place):
        return "a reason" if place == 5 else bytes([place]) * place

    def fetch(place):
        if not isinstance(place, Extent):
            return place
        with open(place.bucket, "rb") as file:
            return os.pread(file.fileno(), place.size, place.offset)

    folder, shard = tmp_path_factory.mktemp("buckets"), Shard(0, "", 0, None, None)
    buckets = opened()
    for place in order[:kept]:
        buckets.put(place, content(place))
    buckets.checkpoint()
    buckets.put(order[0], bytes(2 << 20))  # Written out, but after the checkpoint.
    buckets.close()
    buckets = opened()
    assert set(np.flatnonzero(buckets.have)) == set(order[:kept])
    for place in order[kept:]:
        buckets.put(place, content(place))
    buckets.checkpoint()
    assert list(map(fetch, buckets.places(shard, 0, 12))) == list(map(content, range(12)))
    buckets.free(shard, done)
    buckets.close()
    assert len(list(folder.glob("0*"))) == 4 - done // 3


def test_fixed_readers_are_exactly_that_many():
    barrier, lock, running, seen = threading.Barrier(5), threading.Lock(), [], []

    def fetch():
        with lock:
            running.append(0)
            seen.append(len(running))
        barrier.wait(30)
        running.pop()
        return b"x"

    ahead = ReadAhead(5)
    assert [ahead.take(read) for read in ahead.add([fetch] * 20)] == [b"x"] * 20
    ahead.close()
    assert max(seen) == 5


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize(
    "fields",
    [{"resize": 40}, {"read_order": "disk"}, {"to": "sframe"}, {"to": "nntrainer", "resize": 9}],
)
def test_a_dry_run_leaves_nothing_and_predicts_the_size(images, tmp_path, fields):
    job = convert.Job(images.root, images.list, tmp_path / "new/db", workers=1, **fields)
    forecast = convert.dry_run(job, price_per_hour=7200)
    assert not os.listdir(tmp_path)
    assert forecast.cost == pytest.approx(2 * forecast.seconds)
    sources = sum(path.stat().st_size for path in images.root.rglob("*.jpg"))
    assert forecast.scratch_bytes == pytest.approx(sources * ("read_order" in fields), rel=0.05)
    convert.convert_imageset(job)
    size = sum(path.stat().st_size for path in tmp_path.glob("new/db/*"))
    assert forecast.output_bytes == pytest.approx(size, rel=0.05)


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize("packing", ["tar", "gztar", "zip"])
def test_a_dry_run_of_an_archive_predicts_its_scratch_space(images, tmp_path, packing):
    archive = shutil.make_archive(tmp_path / "all", packing, images.root)
    job = convert.Job(archive, images.list, tmp_path / "db", resize=8, read_order="disk")
    forecast = convert.dry_run(job)
    sources = sum(path.stat().st_size for path in images.root.rglob("*.jpg"))
    assert forecast.scratch_bytes == pytest.approx(sources, rel=0.05)
    assert os.listdir(tmp_path) == [os.path.basename(archive)]


def test_the_page_keeps_names_as_text_and_loads_nothing(photos, tmp_path):
    hostile = '<img src=x onerror="alert(1)">&amp;.jpg'
    cv2.imwrite(str(photos.root / hostile), photo(0))
    write_list(photos.list, [*photos.names, hostile, "<script>gone.jpg"], [*photos.labels, 0, 1])
    cli(*FLAGS, f"--report={tmp_path}/r.html", photos.root, photos.list, tmp_path / "db")
    tags, words = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = words.append
    parser.feed((tmp_path / "r.html").read_text())
    assert {hostile, "<script>gone.jpg", "the file is missing"} <= {word.strip() for word in words}
    assert {"Speed", "Classes", "Sample records"} <= set(words)
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert len(sources) == 13
    assert all(source.startswith("data:image/jpeg") for source in sources)
    assert not {"script", "link"} & {tag for tag, _ in tags}
