"""The second store of float labels, in step with the images and read by real Caffe."""

import re
import shutil
import subprocess
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Datum, cli, manifest, needs_leveldb, peer, records

import convert
from convert import ConvertError, Job
from convert.formats import checksum
from convert.formats.caffe import datum

NET = """
layer { name: "level" type: "Pooling" bottom: "data" top: "level"
  pooling_param { pool: AVE global_pooling: true } }
layer { name: "fc" type: "InnerProduct" bottom: "level" top: "fc"
  inner_product_param { num_output: 2 } }
layer { name: "loss" type: "EuclideanLoss" bottom: "fc" bottom: "label" top: "loss" }
"""
SOLVER = """net: "net.prototxt" base_lr: 0.00001 lr_policy: "fixed" max_iter: 60 display: 20
solver_mode: CPU snapshot_after_train: false"""


def labels_of(level):
    return [level / 2, -level]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Flat images whose labels follow from their level. Every fifth is missing."""
    folder = tmp_path_factory.mktemp("labels")
    for level in range(1, 200, 7):
        if level % 5:
            cv2.imwrite(str(folder / f"{level}.png"), np.full((4, 4, 3), level, np.uint8))
    lines = [f"{n}.png {labels_of(n)[0]} {labels_of(n)[1]}\n" for n in range(1, 200, 7)]
    (folder / "list").write_text("".join(lines))
    words = "--multi-label --shuffle --shards 3 --workers 1"
    cli("imageset", folder, folder / "list", folder / "out", *words.split())
    return folder


def check_in_step(store):
    images, labels = records(store), records(store / "labels")
    assert images
    assert [key for key, _ in images] == [key for key, _ in labels]
    for (_, image), (_, label) in zip(images, labels, strict=True):
        assert Datum.FromString(label).float_data == labels_of(Datum.FromString(image).data[0])
    return checksum.to_text(checksum.of_records(*zip(*labels, strict=True)))


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=200))
def test_a_datum_of_floats_is_what_protobuf_writes(values):
    message = Datum(channels=len(values), height=1, width=1, float_data=values)
    assert datum.of_floats(values) == message.SerializeToString()


def test_labels_stay_in_step_through_shuffle_and_skips(folder):
    content = manifest(folder / "out")
    assert (content["written"], content["skipped"], content["label_values"]) == (23, 6, 2)
    for shard in content["shards"]:
        assert check_in_step(folder / "out" / shard["path"]) == shard["labels_checksum"]


def test_merge_brings_the_labels_along(folder, tmp_path):
    convert.merge([folder / "out/shard-00002", folder / "out"], tmp_path / "out")
    content = manifest(tmp_path / "out")
    assert check_in_step(tmp_path / "out") == content["shards"][0]["labels_checksum"]
    assert content["label_values"] == 2


def test_merge_refuses_what_would_put_them_out_of_step(folder, tmp_path):
    lone = shutil.copytree(folder / "out/shard-00000", tmp_path / "lone")
    shutil.rmtree(lone / "labels")
    with pytest.raises(ConvertError, match="lone has none"):
        convert.merge([folder / "out", lone], tmp_path / "out")
    convert.merge([folder / "out"], tmp_path / "all")
    shutil.copytree(tmp_path / "all/labels", lone / "labels")
    with pytest.raises(ConvertError, match="it has 7 images but 23 labels"):
        convert.merge([lone], tmp_path / "out")


@pytest.mark.parametrize("to", ["lmdb", "leveldb"])
def test_caffe_learns_the_labels_from_the_images(folder, tmp_path, to):
    """The loss can only fall to nothing if every image comes with its own labels."""
    caffe, out = peer("caffe") / "caffe", folder / "out"
    if to == "leveldb":
        needs_leveldb()
        job = Job(folder, folder / "list", out := tmp_path / "out", to=to, multi_label=True)
        convert.convert_imageset(replace(job, shuffle=True, workers=1))
    (tmp_path / "net.prototxt").write_text((out / "data.prototxt").read_text() + NET)
    (tmp_path / "solver.prototxt").write_text(SOLVER)
    command = [caffe, "train", "--solver=solver.prototxt"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    losses = [float(loss) for loss in re.findall(r"Iteration .*, loss = (\S+)", log)]
    assert losses[0] > 1000
    assert losses[-1] < 0.01
