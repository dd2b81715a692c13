import shutil
import subprocess

import numpy as np
import pytest
from readback import caffe_converts, raw_datum, write_lmdb
from readback import made as made
from support import Blob, Datum, cli, peer, photo

from convert import ConvertError
from convert.commands.mean import compute_mean
from convert.dataset.records import open_records
from convert.dataset.training import open_dataset


def mean_of(path, workers=2):
    return compute_mean(open_records(path), None, workers, show_progress=False)[0]


def as_planes(images):
    return np.mean(images, axis=0)[:, :, ::-1].transpose(2, 0, 1)


@pytest.mark.parametrize("kind", ["lmdb", "shards", "leveldb", "several", "sframe"])
def test_every_format_gives_the_exact_mean(made, kind):
    assert np.array_equal(mean_of(made.dataset(kind)), as_planes(made.rgb))


@pytest.mark.parametrize("kind", ["split", "nntrainer"])
def test_of_splits_the_first_counts(made, kind):
    train = [image for image, _ in open_dataset(made.dataset(kind), split="train")]
    assert np.array_equal(mean_of(made.dataset(kind)), as_planes(train))


@pytest.mark.parametrize("flag", ["--backend=lmdb", "--backend=leveldb", "--gray", "--encoded"])
def test_caffes_tool_writes_the_same_file(made, tmp_path, flag):
    store = caffe_converts(made.images, tmp_path / "db", flag)
    words = ["-backend", "leveldb" if "leveldb" in flag else "lmdb", store]
    ours = cli("mean", *words, tmp_path / "ours").stderr
    command = [peer("caffe") / "compute_image_mean", *words, tmp_path / "theirs"]
    theirs = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    logged = [float(t.split("channel [0]:")[1].split()[0]) for t in (ours, theirs)]
    assert logged[0] == pytest.approx(logged[1], abs=0.002)


def test_long_runs_of_bright_pixels_do_not_overflow(tmp_path):
    white = raw_datum(np.full((2, 2, 3), 255, "u1"), 0)
    store = write_lmdb(tmp_path, [(b"%05d" % n, white) for n in range(5000)])
    assert (mean_of(store, workers=1) == 255).all()


def test_gray_among_colour_counts_in_every_channel(tmp_path):
    gray, colour = photo(0)[:, :, :1], photo(1)
    store = write_lmdb(tmp_path, [(b"a", raw_datum(gray, 0)), (b"b", raw_datum(colour, 0))])
    assert np.array_equal(mean_of(store), as_planes([np.dstack([gray] * 3), colour]))


def test_floats(tmp_path):
    rows = [[0.5, 1, -3], [1.5, 4, 2]]
    stored = [Datum(channels=3, height=1, width=1, float_data=r).SerializeToString() for r in rows]
    cli("mean", write_lmdb(tmp_path / "db", zip([b"a", b"b"], stored, strict=True)), tmp_path / "m")
    assert Blob.FromString((tmp_path / "m").read_bytes()).data == [1, 2.5, -0.5]


def test_what_has_no_mean_is_refused(tmp_path):
    with pytest.raises(ConvertError, match="holds no records"):
        mean_of(write_lmdb(tmp_path, []))
    write_lmdb(
        tmp_path, [(b"a", raw_datum(photo(0, 6, 4), 0)), (b"b", raw_datum(photo(0, 4, 6), 0))]
    )
    told = cli("mean", tmp_path, tmp_path / "mean", status=1).stderr
    assert "record 1: it is 3x6x4, but the first is 3x4x6" in told
    assert not (tmp_path / "mean").exists()


def test_only_a_mean_is_written_over(made, tmp_path):
    dataset = shutil.copytree(made.dataset("shards"), tmp_path / "copy")
    for name in ("shard-00001/data.mdb", "labels.txt", "manifest.json"):
        told = cli("mean", dataset / "shard-00000", dataset / name, status=1).stderr
        assert f"{name} already exists, and is not a mean" in told
        assert (dataset / name).read_bytes() == (made.dataset("shards") / name).read_bytes()
    for source, channels in ((made.dataset("gray"), 1), (dataset, 3)):
        cli("mean", source, tmp_path / "mean")
        assert Blob.FromString((tmp_path / "mean").read_bytes()).channels == channels
