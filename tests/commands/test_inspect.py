import json
import os
import shutil
from collections import Counter

import cv2
import numpy as np
import pytest
from readback import CLASSES, HEIGHT, KINDS, WIDTH, caffe_converts, raw_datum, write_lmdb
from readback import made as made
from support import as_first_release, cli, manifest

import convert
from convert import Job
from convert.commands import inspect
from convert.dataset import named
from convert.dataset.find import find
from convert.dataset.records import open_records
from convert.report import contact_sheet

SHAPE = {"channels": [3, 3], "height": [HEIGHT, HEIGHT], "width": [WIDTH, WIDTH]}
EVEN = {"0": 4, "1": 4, "2": 4}


def gather(path):
    return inspect.gather(find(path), show_progress=False)


def test_json_and_text(made):
    found = json.loads(cli("inspect", "--json", made.dataset("shards")).stdout)
    size = sum(file.stat().st_size for file in made.dataset("shards").glob("*/*.mdb"))
    expected = {"format": "lmdb", "records": 12, "shards": 3, "shape": SHAPE, "bytes": size}
    expected |= {"class_counts": EVEN, "classes": list(CLASSES), "encoded": True}
    assert {key: found[key] for key in expected} == expected
    told = cli("inspect", made.dataset("shards")).stdout
    for words in ("lmdb, in 3 shards", "3 x 14 x 20", "4  1 dog 1", "--shards 3"):
        assert words in told
    told = inspect.as_text(gather(made.dataset("nntrainer")))
    assert "--split train=0.75,val=0.25 " in told
    assert "--root" not in inspect.as_text(gather(made.dataset("several")))
    assert "--box-frame" not in inspect.as_text(gather(made.dataset("several")))


@pytest.mark.parametrize("kind", KINDS)
def test_with_a_manifest_no_record_is_read(made, tmp_path, kind):
    copy = shutil.copytree(made.dataset(kind), tmp_path / "copy")
    for file in find(copy).files():
        os.truncate(file, 0)
    assert gather(copy) == gather(made.dataset(kind)) | {"bytes": 0}
    assert "Records   12" in inspect.as_text(gather(copy))


@pytest.mark.parametrize("kind", ["lmdb", "gray", "leveldb", "several", "sframe"])
def test_without_it_the_records_tell_the_same(made, tmp_path, kind):
    copy = shutil.copytree(made.dataset(kind), tmp_path / "copy")
    (copy / "manifest.json").unlink()
    found, expected = gather(copy), gather(made.dataset(kind))
    assert found.keys() == expected.keys()
    for key in ("format", "records", "shape", "encoded", "class_counts", "classes", "label_values"):
        assert found[key] == expected[key], key


def test_a_part_gets_its_own_counts_or_none(made):
    split = gather(made.dataset("split") / "val")
    assert (split["records"], split["class_counts"]) == (3, dict.fromkeys(EVEN, 1))
    shard = gather(made.dataset("shards") / "shard-00001")
    assert (shard["records"], shard["class_counts"]) == (4, None)


def test_a_store_that_caffe_wrote(made, tmp_path):
    found = gather(caffe_converts(made.images, tmp_path / "db"))
    assert (found["manifest"], found["shape"], found["class_counts"]) == (False, SHAPE, EVEN)


def test_an_empty_store(tmp_path):
    assert "Records   0" in inspect.as_text(gather(write_lmdb(tmp_path, [])))


def test_the_sheet_has_true_colours_and_captions(tmp_path):
    colours = [(250, 10, 20), (5, 20, 240)]
    items = [(b"%d" % n, raw_datum(np.full((8, 8, 3), c, "u1"), n)) for n, c in enumerate(colours)]
    store = write_lmdb(tmp_path / "db", [*items, (b"2", b"junk")])
    assert "record 2" in cli("inspect", "--sheet", tmp_path / "a.png", store).stderr
    drawn, captions = cv2.imread(str(tmp_path / "a.png"))[:, :, ::-1], []
    for cell, colour in enumerate(colours):
        left = contact_sheet.GAP + cell * (contact_sheet.SIDE + contact_sheet.GAP)
        assert tuple(drawn[80, left + 80]) == colour
        captions.append(
            drawn[contact_sheet.GAP + contact_sheet.SIDE :, left : left + contact_sheet.SIDE]
        )
    assert not np.array_equal(*captions)
    assert ".png" in cli("inspect", "--sheet", store / "data.mdb", store, status=2).stderr


def test_boxes_are_drawn_where_they_lie(made):
    records = open_records(made.dataset("boxes"))
    drawn = np.asarray(
        contact_sheet.thumbnail(np.zeros((HEIGHT, WIDTH, 3), "u1"), records.labels(1), 200)
    )
    assert np.flatnonzero(drawn[60, :, 0]).tolist() == [30, 31, 119, 120]
    assert np.flatnonzero(drawn[:, 100, 0]).tolist() == [30, 31, 89, 90]


def test_boxes_are_counted_by_class(made):
    dataset = convert.open_dataset(made.dataset("boxes"))
    expected = Counter(box["label"] for _, boxes in dataset for box in boxes)
    (one,) = named.datasets(made.dataset("boxes"))
    found = inspect.gather_one(one, show_progress=False)
    assert (found["box_counts"], len(expected) > 1) == (expected, True)
    assert "boxes  class" in inspect.as_text(found)


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, "bgr"),
        ({"encoded": True}, None),
        ({"gray": True}, None),
        ({"to": "sframe", "encoded": False}, "rgb"),
        ({"to": "nntrainer"}, "rgb"),
        ({"to": "nntrainer", "channel_order": "bgr"}, "bgr"),
    ],
)
def test_the_stored_channel_order(photos, tmp_path, options, order):
    out = tmp_path / "out"
    convert.convert_imageset(Job(photos.root, photos.list, out, resize=8, workers=1, **options))
    content = manifest(out)
    if content["format"] == "lmdb":  # As the first release described a Datum.
        content["settings"]["channel_order"] = "rgb"
        content = as_first_release(content)
    (out / "manifest.json").write_text(json.dumps(content))
    found = gather(out)
    assert found["channel_order"] == order
    assert order in (None, found["settings"]["channel_order"])
    assert ("stored as B, G, R" in inspect.as_text(found)) == (order == "bgr")


def test_a_recipes_folder(made, tmp_path):
    for name, kind in (("train", "shards"), ("val", "lmdb")):
        shutil.copytree(made.dataset(kind), tmp_path / name)
    found = json.loads(cli("inspect", "--json", tmp_path).stdout)
    assert found == {"datasets": {name: gather(tmp_path / name) for name in ("train", "val")}}
    told = cli("inspect", "--sheet", tmp_path / "look.png", tmp_path).stdout
    assert f"\n\n{tmp_path}/val\nFormat" in told
    assert sorted(path.name for path in tmp_path.glob("*.png")) == [
        "look-train.png",
        "look-val.png",
    ]
