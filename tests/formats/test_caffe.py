"""Beside real Caffe: the same bytes from its converter, and training from ours."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from readback import flip
from readback import made as made
from support import (
    Blob,
    Datum,
    all_records,
    cli,
    difference,
    make_set,
    manifest,
    needs_leveldb,
    peer,
    photo,
    pixels,
    program,
    records,
    write_list,
)

import convert

OURS = [str(Path(sys.executable).parent / "convert_imageset")]
LOSS = """
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
  inner_product_param { num_output: 3 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
"""


def caffe(tool, *words, **options):
    command = [peer("caffe") / tool, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, done.stderr
    return done.stderr


def train(folder, layers):
    (folder / "net.prototxt").write_text(layers + LOSS)
    (folder / "solver.prototxt").write_text(
        'net: "net.prototxt" base_lr: 1e-7 lr_policy: "fixed" max_iter: 100 display: 50 '
        "solver_mode: CPU snapshot_after_train: false"
    )
    log = caffe("caffe", "train", "--solver=solver.prototxt", cwd=folder)
    losses = [float(loss) for loss in re.findall(r"Iteration \d+.*loss = (\S+)", log)]
    assert "Optimization Done" in log
    assert losses[-1] < losses[0] / 2
    return log


@pytest.fixture(scope="module")
def pngs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pngs")
    images = make_set(folder, 6, "png")
    odd = {
        "gray.png": photo(1)[:, :, 0],
        "alpha é.png": np.dstack([photo(2), photo(3)[:, :, 0]]),
        "deep.png": photo(4).astype(np.uint16) * 250,
    }
    for name, image in odd.items():
        cv2.imencode(".png", image)[1].tofile(images.root / name)
    names = [*images.names, "missing.png", *odd, "/" + images.names[0]]
    write_list(images.list, names, [0, 300, -1, 7, 2**31 - 1, 1, 2, 3, 4, 5, 6])
    return images


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--resize_width=33 --resize_height=21",
        "-gray -resize_width 200 -resize-height 0x80",
        "--gray=true",
        "--resize_width=32",
        "--resize_width=0 --resize_height=0 --nogray --backend=lmdb",
        "--encoded",
        "--encode_type=.png",
        "--encode_type=bmp --resize_width=8 --resize_height=8",
    ],
)
def test_records_equal_caffes_byte_for_byte(pngs, tmp_path, flags):
    words = [*flags.split(), f"{pngs.root}/", pngs.list]
    caffe("convert_imageset", *words, tmp_path / "theirs")
    cli("--background=none", *words, tmp_path / "ours", program=OURS)
    assert len(records(tmp_path / "ours")) == 10
    assert records(tmp_path / "ours") == records(tmp_path / "theirs")


def test_reencoded_pngs_hold_caffes_pixels(pngs, tmp_path):
    words = ["--encoded", "--resize_width=20", "--resize_height=30", f"{pngs.root}/", pngs.list]
    caffe("convert_imageset", *words, tmp_path / "theirs")
    cli("--background=none", *words, tmp_path / "ours", program=OURS)
    for ours, theirs in zip(records(tmp_path / "ours"), records(tmp_path / "theirs"), strict=True):
        assert ours[0] == theirs[0]
        fields = [[f.name for f, _ in Datum.FromString(r[1]).ListFields()] for r in (ours, theirs)]
        assert fields == [["data", "label", "encoded"]] * 2
        assert not difference(pixels(ours[1]), pixels(theirs[1])).any()


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_caffe_computes_our_mean_and_trains(photos, tmp_path, backend):
    if backend == "leveldb":
        needs_leveldb()
    flags = ["--resize=32", "--shuffle", "--mean=ours.binaryproto", f"--backend={backend}"]
    cli("imageset", *flags, photos.root, photos.list, "db", cwd=tmp_path)
    caffe("compute_image_mean", f"--backend={backend}", "db", "theirs.binaryproto", cwd=tmp_path)
    ours, theirs = ((tmp_path / f"{who}.binaryproto").read_bytes() for who in ("ours", "theirs"))
    assert ours == theirs
    again = ["-backend", backend, "db", "again"]
    cli(*again, program=[Path(OURS[0]).with_name("compute_image_mean")], cwd=tmp_path)
    assert (tmp_path / "again").read_bytes() == theirs
    assert Blob.FromString(ours).height == 32
    log = train(
        tmp_path,
        'layer { name: "d" type: "Data" top: "data" top: "label" '
        'transform_param { mean_file: "ours.binaryproto" } '
        f'data_param {{ source: "db" backend: {backend.upper()} batch_size: 12 }} }}',
    )
    assert "output data size: 12,3,32,32" in log


def test_caffe_trains_on_shards_with_our_prototxt(photos, tmp_path):
    out = tmp_path / 'a "quoted" \\ é name'
    for name in photos.names[:3]:  # All of the first shard, which Caffe must not be given.
        (photos.root / name).unlink()
    job = convert.Job(photos.root, photos.list, out, resize=32, shards=4, mean=tmp_path / "mean")
    assert any("shard-00000" in warning for warning in convert.convert_imageset(job).warnings)
    log = train(tmp_path, (out / "data.prototxt").read_text())
    assert log.count("output data size: 21,3,32,32") == 3


def test_mdb_stat_opens_a_tight_store_of_records_alone(photos, tmp_path):
    convert.convert_imageset(convert.Job(photos.root, photos.list, tmp_path / "db", resize=256))
    shown = cli("-e", tmp_path / "db", program=[program("mdb_stat", "lmdb-utils")]).stdout
    assert "Entries: 12\n" in shown
    size = (tmp_path / "db/data.mdb").stat().st_size
    assert int(re.search(r"Map size: (\d+)", shown)[1]) == size < 12 * 200_704 * 1.03


def test_a_script_in_the_manner_of_create_imagenet(photos, tmp_path):
    script = """set -e
    for set in train val; do
      GLOG_logtostderr=1 $TOOLS/convert_imageset --resize_height=0 --resize_width=0 --shuffle \
        images/ list.txt ${set}_lmdb
    done"""
    environment = os.environ | {"TOOLS": str(Path(OURS[0]).parent)}
    done = cli("-c", script, program=["sh"], cwd=tmp_path, env=environment)
    assert "nothing is resized" not in done.stderr
    assert sorted(key[9:].decode() for key, _ in records(tmp_path / "val_lmdb")) == sorted(
        photos.names
    )


def test_merge_takes_caffes_stores(pngs, photos, tmp_path):
    size = ["--resize_width=8", "--resize_height=8"]
    caffe("convert_imageset", *size, f"{pngs.root}/", pngs.list, tmp_path / "theirs")
    cli("imageset", *size, photos.root, photos.list, tmp_path / "ours")
    cli("merge", tmp_path / "theirs", tmp_path / "ours", tmp_path / "both")
    before = records(tmp_path / "theirs", tmp_path / "ours")
    renumbered = [(b"%08d" % n + key[8:], value) for n, (key, value) in enumerate(before)]
    assert records(tmp_path / "both") == renumbered
    assert "Processed 22 files" in caffe("compute_image_mean", tmp_path / "both", tmp_path / "m")


@pytest.fixture
def shards(made, tmp_path):
    return shutil.copytree(made.dataset("shards"), tmp_path / "shards")


def test_merge_of_shards_that_lost_their_manifest(shards, tmp_path):
    expected = all_records(shards)
    (shards / "manifest.json").unlink()
    convert.merge([shards], tmp_path / "all")
    assert records(tmp_path / "all") == expected


def test_merge_takes_an_iterator(shards, tmp_path):
    paths = sorted(shards.glob("shard-*"))
    convert.merge(iter(paths), tmp_path / "all")
    assert manifest(tmp_path / "all")["merged_from"] == [path.name for path in paths]


def test_merge_cannot_replace_a_shard_of_the_input(shards):
    before = all_records(shards)
    with pytest.raises(convert.ConvertError, match="is a part of the dataset"):
        convert.merge([shards], shards / "shard-00001", overwrite=True)
    assert all_records(shards) == before


def test_merge_of_a_damaged_tree_is_an_error_and_not_a_crash(shards, tmp_path):
    flip(shards / "shard-00001/data.mdb", 2 * 4096 + 17, 0xF0)  # Where the first record lies.
    told = cli("merge", shards, tmp_path / "all", status=1).stderr
    assert "shard-00001: page 2 of its tree is damaged" in told
    assert not list(tmp_path.glob("all*"))


def test_merge_refuses_other_formats(made, tmp_path):
    with pytest.raises(convert.ConvertError, match="has the format sframe, and not lmdb"):
        convert.merge([made.dataset("sframe")], tmp_path / "all", to="lmdb")
