"""What the tests share. Stores are read back with py-lmdb and protobuf, not with our own code."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import cv2
import lmdb
import numpy as np
import pytest
import warm
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

TOP = Path(__file__).parents[2]
CONVERT = [sys.executable, "-m", "convert"]
FOR_BOXES = FOR_COLUMNS = ("webdataset", "parquet", "tfrecord", "sframe")


def _message(name, fields):
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name=name)
    message = file.message_type.add(name=name)
    for number, spec in enumerate(fields, 1):
        label, kind, title = spec.split()
        message.field.add(
            name=title,
            number=number,
            label=getattr(field, f"LABEL_{label.upper()}"),
            type=getattr(field, f"TYPE_{kind.upper()}"),
        )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


_SHAPE = [f"optional int32 {axis}" for axis in ("channels", "height", "width")]
_CONTENT = ["optional bytes data", "optional int32 label", "repeated float float_data"]
Datum = _message("Datum", [*_SHAPE, *_CONTENT, "optional bool encoded"])
Blob = _message("Blob", ["optional int32 num", *_SHAPE, "repeated float data"])


class ImageSet(NamedTuple):
    root: Path
    list: Path
    names: list
    labels: list


def photo(seed, width=64, height=48):
    """Smooth colour with some grain, as B, G, R."""
    random = np.random.RandomState(seed)
    coarse = random.randint(0, 256, (4, 5, 3)).astype(np.uint8)
    smooth = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
    return np.clip(smooth + random.normal(0, 4, smooth.shape), 0, 255).astype(np.uint8)


def make_set(folder, count, extension="jpg", size=None, classes=3):
    root = folder / "images"
    names = [f"c{i % classes}/{i:05d}.{extension}" for i in range(count)]
    labels = [i % classes for i in range(count)]
    for i, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(root / name), photo(i, *(size or (40 + 7 * (i % 9), 70 - 5 * (i % 7)))))
    write_list(folder / "list.txt", names, labels)
    return ImageSet(root, folder / "list.txt", names, labels)


def write_list(path, names, labels):
    path.write_text("".join(f"{n} {label}\n" for n, label in zip(names, labels, strict=True)))
    return path


def cli(*words, status=0, prefix=(), program=CONVERT, **options):
    """Run the real command, and check that it printed no traceback. A `status` of None is any."""
    words = list(map(str, words))
    if program is CONVERT and warm.can_run(prefix, **options):
        done = warm.run(words, prefix=prefix, **options)
    else:
        command = [*map(os.fspath, prefix), *program, *words]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="surrogateescape", **options
        )
    assert status in (None, done.returncode), done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def manifest(out):
    return json.loads((Path(out) / "manifest.json").read_text())


def as_first_release(content):
    """A manifest without the fields that came later."""
    later = "convert_version", "schema", "chosen"
    return {key: content[key] for key in content if key not in later} | {"format_version": 1}


def records(*stores):
    """The keys and values of LMDB stores, in order."""
    found = []
    for store in stores:
        with lmdb.open(str(store), readonly=True, lock=False) as env, env.begin() as transaction:
            found += transaction.cursor()
    return found


def all_records(out):
    return records(*(Path(out) / shard["path"] for shard in manifest(out)["shards"]))


def pixels(value):
    """A record's image as OpenCV holds it: height, width, channels."""
    datum = Datum.FromString(value)
    if datum.encoded:
        return np.atleast_3d(cv2.imdecode(np.frombuffer(datum.data, np.uint8), -1))
    planes = np.frombuffer(datum.data, np.uint8).reshape(datum.channels, datum.height, datum.width)
    return planes.transpose(1, 2, 0)


def difference(first, second):
    first, second = np.atleast_3d(first), np.atleast_3d(second)
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second)


def skipped_rows(out):
    lines = (Path(out) / "skipped.tsv").read_text(errors="surrogateescape").splitlines()
    return [line.split("\t") for line in lines[1:]]


def peer(name):
    """The folder with the programs of real Caffe or Turi Create, or a skip."""
    folder = Path(os.environ.get("PEERS", Path.home() / ".cache/convert-peers")) / name
    if not (folder / ".ready").exists():
        pytest.skip(f"needs real {name}: run `tools/peers {name}`")
    return folder / "bin"


def matrix(cases, quick):
    """Parameters of which only the `quick` ones run without --exhaustive."""
    cases, quick = list(cases), list(quick)
    assert all(case in cases for case in quick)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in quick else pytest.mark.exhaustive,
        )
        for case in cases
    ]


def program(name, package):
    return shutil.which(name) or pytest.skip(f"needs {name}: install the package {package}")


def needs_leveldb():
    needs_module("plyvel", "pip install plyvel")


def needs_module(name, how):
    if importlib.util.find_spec(name.partition(".")[0]) is None or not importlib.util.find_spec(
        name
    ):
        pytest.skip(f"needs {name}: {how}")
