"""Small datasets of every kind for the tests that read them back, each made once."""

import json
import subprocess
from functools import cache
from typing import NamedTuple

import cv2
import lmdb
import numpy as np
import pytest
from support import Datum, make_set, needs_leveldb, needs_module, peer

from convert import Job, convert_imageset
from convert.catalog import FORMATS

COUNT, WIDTH, HEIGHT = 12, 20, 14
CLASSES = ("cat", "dog 1", "émeu")
# Every format as it is by default. The rows below vary some, and add others.
KINDS = {name: {"to": name} for name in FORMATS} | {
    "leveldb": {"to": "leveldb", "shards": 2},
    "shards": {"shards": 3, "classes": "classes.txt", "encoded": True},
    "gray": {"gray": True},
    "several": {"multi_label": True, "list": "several.txt", "shards": 2},
    "sframe": {"to": "sframe", "shards": 3, "classes": "classes.txt"},
    "split": {"to": "sframe", "encoded": False, "split": {"train": 0.75, "val": 0.25}, "shards": 2},
    "boxes": {"to": "sframe", "list": "boxes.json"},
    "nntrainer": {
        "to": "nntrainer",
        "split": {"train": 0.75, "val": 0.25},
        "scale": 1 / 255,
        "pixel_mean": (0.485, 0.456, 0.406),
        "pixel_std": (0.229, 0.224, 0.225),
    },
}


class Made(NamedTuple):
    folder: object
    images: object
    rgb: list
    """The source images, in the list's order."""
    dataset: object
    """Gives the path of a kind of dataset."""


def values(index):
    return [index % 3, index / 4, -1.5]


def boxes(index):
    """Left, top, width and height. Every third image has none."""
    return [[2 + index % 4, 3, 9, 6], [1, 1, 4.5, 3]][: index % 3]


@cache
def _make(folder):
    folder.mkdir()
    images = make_set(folder, COUNT, "png", (WIDTH, HEIGHT))
    (folder / "classes.txt").write_text("\n".join(CLASSES), encoding="utf-8")
    lines = (f"{name} {' '.join(map(str, values(i)))}\n" for i, name in enumerate(images.names))
    (folder / "several.txt").write_text("".join(lines))
    coco = {
        "images": [{"id": i, "file_name": name} for i, name in enumerate(images.names)],
        "categories": [{"id": i, "name": name} for i, name in enumerate(CLASSES)],
        "annotations": [
            {"image_id": i, "category_id": n, "bbox": box}
            for i in range(COUNT)
            for n, box in enumerate(boxes(i))
        ],
    }
    (folder / "boxes.json").write_text(json.dumps(coco))

    @cache
    def dataset(kind):
        settings = {"shuffle": False, "split_stable": False} | KINDS[kind]  # For known places.
        if package := FORMATS[settings.get("to", "lmdb")].package:
            needs_module(package, f"pip install {package}")
        listed = folder / settings.pop("list", "list.txt")
        if "classes" in settings:
            settings["classes"] = folder / settings["classes"]
        convert_imageset(Job(images.root, listed, folder / kind, workers=1, **settings))
        return folder / kind

    rgb = [cv2.imread(str(images.root / name))[:, :, ::-1] for name in images.names]
    return Made(folder, images, rgb, dataset)


@pytest.fixture
def made(tmp_path_factory):
    return _make(tmp_path_factory.getbasetemp() / "readback")


def raw_datum(rgb, label):
    height, width, channels = rgb.shape
    planes = rgb[:, :, ::-1].transpose(2, 0, 1).tobytes()
    record = Datum(channels=channels, height=height, width=width, data=planes, label=label)
    return record.SerializeToString()


def write_lmdb(path, items):
    with lmdb.open(str(path), 1 << 30, sync=False) as env, env.begin(write=True) as transaction:
        for key, value in items:
            transaction.put(key, value)
    return path


def flip(path, at, bits=1):
    with open(path, "r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ bits]))


def caffe_converts(images, out, *flags):
    if "--backend=leveldb" in flags:
        needs_leveldb()
    command = [peer("caffe") / "convert_imageset", *flags, f"{images.root}/", images.list, out]
    subprocess.run(command, check=True, capture_output=True)
    return out


def same(first, second):
    return first.shape == second.shape and np.array_equal(first, second)
