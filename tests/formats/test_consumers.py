"""WebDataset, Parquet and TFRecord, each opened unchanged by the programs that it is for."""

import csv
import hashlib
import json
import sys
import tarfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from frameworks import in_frameworks
from listing import entries_of, resolved
from PIL import Image, ImageOps
from samples import turned, variants
from support import make_set, needs_module, photo, write_list
from turi import in_turi

from convert import ConvertError, Job, convert_imageset, formats, open_dataset
from convert.formats import manifest
from convert.formats.tfrecord import example

FORMATS = ["webdataset", "parquet", "tfrecord"]
CLASSES = ["cat", "no: 'dog'", "émeu 🦤"]
COUNT, MISSING = 40, 5
BOXES = {0: [], 1: [[2, 3, 9, 6], [1, 1, 4.5, 3]]}


@cache
def _make(folder):
    folder.mkdir()
    images = make_set(folder, COUNT, size=(48, 32))
    odd = [
        turned("JPEG", photo(0), 6),
        *map(variants().get, ["jpeg-gray", "jpeg-cmyk", "png-16", "gif"]),
    ]
    for name, data in zip(images.names, odd, strict=False):
        (images.root / name).write_bytes(data)
    (images.root / images.names[MISSING]).unlink()
    with open(folder / "table.csv", "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["file", "kind", "caption", "id", "score", "tags"])
        for at, name in enumerate(images.names):
            table.writerow(
                [
                    name,
                    CLASSES[at % 3],
                    *map(str, cells(at)[:2]),
                    cells(at)[2],
                    "a b"[: at % 2 * 2 + 1],
                ]
            )
    coco = {
        "images": [{"id": at, "file_name": images.names[at + 10]} for at in BOXES],
        "categories": [{"id": at, "name": name} for at, name in enumerate(CLASSES)],
        "annotations": [
            {"image_id": at, "category_id": n, "bbox": box}
            for at, boxes in BOXES.items()
            for n, box in enumerate(boxes)
        ],
    }
    (folder / "boxes.json").write_text(json.dumps(coco))
    table = {"list_file": folder / "table.csv", "image_column": "file"}
    shares = {"train": 0.75, "holdout": 0.25}
    jobs = {
        "plain": table | {"label_column": "kind", "keep": ("caption", "id", "score")},
        "split": {"list_file": None, "resize": 16, "split": shares, "split_stable": False},
        "tags": table | {"label_column": "tags", "tags": " ", "shards": 1},
        "boxes": {"list_file": folder / "boxes.json"},
    }
    lines = {}
    for to in FORMATS:
        for kind, options in jobs.items():
            job = Job(images.root, out=folder / f"{to}-{kind}", to=to, workers=1, **options)
            job = replace(job, shuffle=False)
            lines[to, kind] = convert_imageset(job)._load_with
    return images, lines


def cells(at):
    return [f'a "photo", № {at}', 2**40 + at, None if at % 4 == 1 else at / 4]


@pytest.fixture
def made(tmp_path_factory):
    needs_module("pyarrow", "pip install pyarrow")
    return _make(tmp_path_factory.getbasetemp() / "consumers")


def assert_plain(images, rows):
    """Each row is an image's digest, its label, its name and its cells."""
    kept = [at for at in range(COUNT) if at != MISSING]
    assert [row[1:] for row in rows] == [[at % 3, images.names[at], *cells(at)] for at in kept]
    for at, (found, *_) in zip(kept, rows, strict=True):
        with Image.open(images.root / images.names[at]) as image:
            pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
        assert found[0] == list(pixels.shape)
        if at == 1 or at > 4:  # Those that needed no change.
            assert found[1] == hashlib.sha256(pixels.tobytes()).hexdigest()


def test_webdataset_wids_and_datasets(made):
    images, lines = made
    script = f"""
        import datasets, wids
        {lines["webdataset", "plain"]}
        def row(image, label, described):
            keys = "file_name", "caption", "id", "score"
            return [digest(image), label, *(described[key] for key in keys)]
        samples = sorted(dataset, key=lambda sample: sample["__key__"])
        assert all(sample["txt"] == sample["json"]["caption"] for sample in samples)
        result["webdataset"] = [row(s["jpg"], s["cls"], s["json"]) for s in samples]
        indexed = wids.ShardListDataset("webdataset-plain/wids-train.json")
        samples = [indexed[at] for at in range(len(indexed))]
        result["wids"] = [row(s[".jpg"].convert("RGB"), s[".cls"], s[".json"]) for s in samples]
        loaded = datasets.load_dataset("webdataset-plain")["train"]
        result["datasets"] = [row(s["jpg"], s["cls"], s["json"]) for s in loaded]
        result["classes"] = loaded.features["cls"].names
        result["splits"] = datasets.load_dataset("webdataset-split").num_rows
        result["tags"] = datasets.load_dataset("webdataset-tags")["train"][1]["json"]["labels"]
        boxes = datasets.load_dataset("webdataset-boxes")["train"]
        result["boxes"] = [sample["json"]["objects"] for sample in boxes]
    """
    found = in_frameworks(script, images.list.parent)
    for consumer in ("webdataset", "wids", "datasets"):
        assert_plain(images, found[consumer])
    assert_as_datasets_has_them(found)


def assert_as_datasets_has_them(found):
    assert (found["classes"], found["tags"]) == (CLASSES, [1, 1])
    assert found["splits"] == {"train": 29, "holdout": 10}
    classes = ("category", "category_id")
    wanted = [{"bbox": b} | dict.fromkeys(classes, [0, 1][: len(b)]) for b in BOXES.values()]
    assert found["boxes"] == wanted


def test_datasets_and_pyarrow(made):
    images, lines = made
    script = f"""
        import pyarrow.parquet
        {lines["parquet", "plain"]}
        loaded, table = dataset["train"], pyarrow.parquet.read_table("parquet-plain/data")
        assert isinstance(loaded.features["image"], datasets.Image)
        result["rows"] = [
            [digest(s["image"]), s["label"], image["path"], s["caption"], s["id"], s["score"]]
            for s, image in zip(loaded, table["image"].to_pylist(), strict=True)
        ]
        result["classes"] = loaded.features["label"].names
        result["splits"] = datasets.load_dataset("parquet-split").num_rows
        result["tags"] = datasets.load_dataset("parquet-tags")["train"][1]["labels"]
        boxes = datasets.load_dataset("parquet-boxes")["train"]
        assert boxes.features["objects"]["category"].feature.names == result["classes"]
        result["boxes"] = [sample["objects"] for sample in boxes]
    """
    found = in_frameworks(script, images.list.parent)
    assert_plain(images, found["rows"])
    assert_as_datasets_has_them(found)


def test_tf_data_and_tfds(made):
    images, lines = made
    script = f"""
        import tensorflow as tf
        {lines["tfrecord", "plain"]}
        def row(image, s, score):
            texts = [s[key].numpy().decode() for key in ("image/filename", "caption")]
            score = score.numpy().tolist() or [None]
            return [digest(image), int(s["image/class/label"]), *texts, int(s["id"]), *score]
        one = lambda kind: tf.io.FixedLenFeature([], kind)
        wanted = dict.fromkeys(["image/encoded", "image/filename", "caption"], one(tf.string))
        wanted |= dict.fromkeys(["image/class/label", "image/height", "id"], one(tf.int64))
        wanted["score"], result["tf.data"] = tf.io.VarLenFeature(tf.float32), []
        for record in tf.data.TFRecordDataset(sorted(tf.io.gfile.glob("tfrecord-plain/train-*"))):
            s = tf.io.parse_single_example(record, wanted)
            image = tf.io.decode_jpeg(s["image/encoded"], 3, dct_method="INTEGER_ACCURATE")
            assert image.shape[0] == int(s["image/height"])
            result["tf.data"].append(row(image, s, s["score"].values))
        samples = sorted(dataset, key=lambda sample: int(sample["id"]))
        result["tfds"] = [row(s["image/encoded"], s, s["score"]) for s in samples]
        builder = lambda kind: tfds.builder_from_directory("tfrecord-" + kind)
        result["classes"] = builder("plain").info.features["image/class/label"].names
        splits = builder("split").as_dataset(as_supervised=True)
        result["splits"] = {{name: sum(1 for _ in split) for name, split in splits.items()}}
        _, (_, tags), *_ = builder("tags").as_dataset("train", as_supervised=True)
        result["tags"] = tags.numpy().tolist()
        names = builder("boxes").info.features["image/object/class/label"].names
        keys = "bbox/xmin", "bbox/ymax", "class/label"
        result["boxes"] = [names, *(
            [s["image/object/" + key].numpy().tolist() for key in keys]
            for s in builder("boxes").as_dataset("train")
        )]
    """
    found = in_frameworks(script, images.list.parent)
    assert_plain(images, found["tf.data"])
    outline = [[[row[0][0], *row[1:]] for row in found[name]] for name in ("tfds", "tf.data")]
    assert outline[0] == outline[1]  # TFDS takes the quicker inverse DCT.
    assert (found["classes"], found["tags"]) == (CLASSES, [1, 1])
    assert found["splits"] == {"train": 29, "holdout": 10}
    names, empty, (left, bottom, labels) = found["boxes"]
    assert (names, empty, labels) == (["background", *CLASSES], [[], [], []], [1, 2])
    assert [*left, *bottom] == pytest.approx([2 / 48, 1 / 48, 9 / 32, 4 / 32])


def test_dali(made):
    needs_module("nvidia.dali", "pip install nvidia-dali-cuda120")
    images, _ = made
    script = """
        from glob import glob
        from nvidia import dali
        from nvidia.dali import tfrecord as tf
        def files(to, pattern):
            return [sorted(glob(f"{to}-plain/{p}")) for p in (pattern, "index/*")]
        pipeline = dali.Pipeline(39, 1, None)
        with pipeline:
            shards, indexes = files("webdataset", "*.tar")
            tars = [
                dali.fn.readers.webdataset(paths=shards, ext=["jpg", "cls"], **more)
                for more in ({"index_paths": indexes}, {})
            ]
            shards, indexes = files("tfrecord", "train-*")
            wanted = {
                "image/encoded": tf.FixedLenFeature((), tf.string, ""),
                "image/class/label": tf.FixedLenFeature([1], tf.int64, -1),
            }
            records = dali.fn.readers.tfrecord(path=shards, index_path=indexes, features=wanted)
            pairs = [*tars, [records[name] for name in wanted]]
            decode = dali.fn.decoders.image
            pipeline.set_outputs(*(x for file, label in pairs for x in (decode(file), label)))
        outputs = [[np.asarray(each) for each in output] for output in pipeline.run()]
        result["images"] = [list(map(digest, output)) for output in outputs[::2]]
        result["labels"] = [[int(n.tobytes()) for n in output] for output in outputs[1:4:2]]
        result["labels"].append([int(n[0]) for n in outputs[5]])
    """
    found = in_frameworks(script, images.list.parent, sys.executable)
    assert found["labels"] == [[at % 3 for at in range(COUNT) if at != MISSING]] * 3
    indexed, scanned, records = found["images"]
    assert indexed == scanned
    assert indexed[:3] + indexed[5:] == records[:3] + records[5:]  # Two are PNGs in TFRecord.
    assert found["images"][0][-1][0] == [32, 48, 3]


def convert_list(folder, to, labels, out="out", classes=CLASSES, **options):
    """Tiny images with these labels. One whose label is None is missing."""
    images = make_set(folder, len(labels), size=(8, 8))
    names = [f"gone-{n}" if at is None else n for n, at in zip(images.names, labels, strict=True)]
    write_list(images.list, names, [label or 0 for label in labels])
    (folder / "classes.json").write_text(json.dumps(classes))
    options |= {"classes": classes and folder / "classes.json", "overwrite": True, "workers": 1}
    job = Job(images.root, images.list, folder / out, to=to, shuffle=False, **options)
    return convert_imageset(job)


def test_a_cache_never_gives_another_dataset(tmp_path):
    needs_module("pyarrow", "pip install pyarrow")
    versions = [([0, 1], CLASSES), ([1, 0], CLASSES), ([1, 0], CLASSES[::-1])]
    for number, (labels, classes) in enumerate(versions):
        for to in ("parquet", "webdataset"):
            convert_list(tmp_path / str(number), to, labels, to, classes)
    script = """
        import datasets, os, wids
        for number in "012":
            os.rename(number, "same")  # As after --overwrite.
            rows = datasets.load_dataset("same/parquet")["train"]
            samples = datasets.load_dataset("same/webdataset")["train"]
            indexed = wids.ShardListDataset("same/webdataset/wids-train.json")
            result[number] = [
                [rows.features["label"].names[row["label"]] for row in rows],
                [samples.features["cls"].names[sample["cls"]] for sample in samples],
                [indexed[at][".json"]["class_name"] for at in range(2)],
            ]
            os.rename("same", number)
    """
    found = list(in_frameworks(script, tmp_path).values())
    assert found == [[[classes[n] for n in labels]] * 3 for labels, classes in versions]


def test_the_label_minus_one_empty_shards_and_a_huge_offset(tmp_path, monkeypatch):
    needs_module("pyarrow", "pip install pyarrow")
    monkeypatch.chdir(tmp_path)
    labels, here = [None, 2, -1], Path()
    line = convert_list(here, "parquet", labels, "parquet", shards=3)._load_with
    convert_list(here, "webdataset", labels, "tars", shards=3)
    convert_list(here, "tfrecord", labels, "named", shards=3, label_offset=1)
    convert_list(here, "tfrecord", labels, "huge", None, label_offset=2 * 10**9)
    script = f"""
        import tensorflow_datasets as tfds
        {line}
        result["parquet"] = [row["label"] for row in dataset["train"]]
        samples = datasets.load_dataset("tars")["train"]
        result["tars"] = [[sample["cls"], sample["json"]["class_name"]] for sample in samples]
        for name in ("named", "huge"):
            records = tfds.builder_from_directory(name).as_dataset()["train"]
            result[name] = sorted(int(record["image/class/label"]) for record in records)
    """
    assert in_frameworks(script, tmp_path) == {
        "parquet": [2, -1],
        "tars": [[2, CLASSES[2]], [-1, None]],
        "named": [-1, 3],
        "huge": [-1, 2 * 10**9 + 2],
    }
    with pytest.raises(ConvertError, match="With class names, give at most 100,000"):
        convert_list(here, "tfrecord", labels, label_offset=2 * 10**9)


def test_turi_has_no_class_for_the_label_minus_one(tmp_path):
    convert_list(tmp_path, "sframe", [2, -1])
    assert open_dataset(tmp_path / "out").targets == [2, -1]
    found = in_turi("result['labels'] = list(tc.SFrame('out')['label'])", tmp_path)
    assert found["labels"] == [CLASSES[2], None]


def test_the_line_for_parquet_in_a_bucket_names_no_empty_shard(tmp_path):
    needs_module("pyarrow", "pip install pyarrow")
    convert_list(tmp_path, "parquet", [None, 1], shards=2)
    line = formats.get("parquet").load_with("s3://b/out", manifest.read(tmp_path / "out"))
    assert "{'train': ['s3://b/out/data/train-00001-of-00002.parquet']}" in line


def test_a_sample_has_what_open_clip_reads_and_strict_json(tmp_path):
    images, out = make_set(tmp_path, 2, size=(8, 8)), tmp_path / "out"
    rows = [{"file_name": name, "TEXT": f"№ {name}", "score": np.nan} for name in images.names]
    (table := tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    convert_imageset(Job(images.root, table, out, to="webdataset", keep=("TEXT", "score")))
    with tarfile.open(out / "train-000000.tar") as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    assert files["00000001.txt"].decode() == rows[1]["TEXT"]
    assert json.loads(files["00000001.json"]) == rows[1] | {"score": None}
    assert json.loads((out / "sizes.json").read_text()) == {"train-000000.tar": 2}


def test_a_card_names_no_more_classes_than_the_hub_takes(tmp_path):
    convert_list(tmp_path, "webdataset", [0, 1], classes=[f"c{n}" for n in range(50_000)])
    assert (tmp_path / "out/README.md").stat().st_size < 2000


def test_a_tfrecord_of_boxes_has_cocos_id_as_its_source(tmp_path):
    images = make_set(tmp_path, 1, size=(8, 8))
    coco = {
        "images": [{"id": 139, "file_name": images.names[0]}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 139, "category_id": 1, "bbox": [1, 1, 4, 4]}],
    }
    (listed := tmp_path / "coco.json").write_text(json.dumps(coco))
    convert_imageset(Job(images.root, listed, tmp_path / "out", to="tfrecord", workers=1))
    record = (tmp_path / "out/train-00000-of-00001").read_bytes()
    assert example.parse(example.unframed(record))["image/source_id"] == [b"139"]


@pytest.mark.parametrize("label", [-2, 3])
def test_a_label_that_is_no_class_is_refused_by_its_line(label):
    entries = entries_of("ab", [-1, label], CLASSES)
    with pytest.raises(ConvertError, match=f"list:2: b: the label {label} is neither -1 nor"):
        resolved(entries, to="webdataset")
