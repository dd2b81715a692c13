"""A request that fails is never taken for a no: a source is read rightly, or not at all."""

import itertools
import shutil
import uuid
from pathlib import Path

import cv2
import numpy as np
import pytest
from foreign_shards import PNG, write_shard
from support import make_set, needs_module
from whole import write

import convert
from convert import ConvertError, Job
from convert.commands.audit import inputs
from convert.run.source import class_names, load
from convert.storage.retry import retrying_for

CARD = """---
configs:
- config_name: default
  data_files: [{split: test, path: 'data/a-*'}]
dataset_info:
  features: [{name: label, dtype: {class_label: {names: [ant, bee]}}}]
---
"""


def one_tar(folder):
    write_shard(folder / "a.tar", [1, 0])
    return "a.tar"


def one_split_with_a_card(folder):
    write_shard(folder / "data/a-0.tar", [1])
    write(folder, {"README.md": CARD.encode()})
    return "test"


def shards_beside_another_split(folder):
    write_shard(folder / "train-0.tar", ["bee"])
    write_shard(folder / "val-0.tar", ["ant"])
    return "train-0.tar"


def one_of_our_shards(folder):
    images = make_set(folder.parent, 4)
    convert.convert_imageset(Job(images.root, None, folder, to="webdataset", shards=2, workers=1))
    return "train-000001.tar"


def unfinished_output(folder):
    write_shard(folder / "out/train-000000.tar", [0])
    write(folder, {"out.partial/job.json": b"{}"})
    return "out"


def folders_beside_another_split(folder):
    write(folder, {"train/ant/0.png": PNG, "train/bee/1.png": PNG, "val/bee/2.png": PNG})
    return "val"


def folders_with_annotations(folder):
    boxes = b'{"images": [], "annotations": [{"bbox": [0, 0, 1, 1]}], "categories": []}'
    write(folder, {"set/a/0.png": PNG, "set/b/1.png": PNG, "set/x.json": boxes})
    return "set"


def files_that_metadata_names(folder):
    row = b'{"file_name": "0.png", "second_file_name": "1.png"}'
    mask = cv2.imencode(".png", np.zeros((6, 8), np.uint16))[1].tobytes()
    write(folder, {"0.png": PNG, "1.png": mask, "metadata.jsonl": row})
    return ""


@pytest.fixture
def store():
    """fsspec's store in memory as flaky://. It fails the request with the number `failing`."""
    needs_module("fsspec", "pip install fsspec")
    import fsspec
    from fsspec.implementations.memory import MemoryFileSystem

    class Flaky(MemoryFileSystem):
        protocol, store, pseudo_dirs = "flaky", {}, [""]
        requests, failing = 0, None

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("flaky://"))

    def flaky(method):
        def request(self, *args, **kwargs):
            Flaky.requests += 1
            if Flaky.requests == Flaky.failing:
                raise ConnectionResetError("the store has gone")
            return method(self, *args, **kwargs)

        return request

    for name in ("ls", "info", "cat_file", "_open"):
        setattr(Flaky, name, flaky(getattr(MemoryFileSystem, name)))
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    return Flaky


def uploaded(store, folder):
    top = f"flaky://{uuid.uuid4().hex}/source"
    for path in filter(Path.is_file, folder.rglob("*")):
        store().pipe_file(f"{top}/{path.relative_to(folder)}", path.read_bytes())
    return top


def assert_right_or_stopped(store, read, expected):
    """Whichever of its requests fails."""

    def outcome():
        try:
            return read()
        except ConvertError as error:
            return str(error)

    assert expected in (right := outcome())
    for store.failing in itertools.count(1):
        store.requests = 0
        found = outcome()
        assert found == right or "the store has gone" in found, store.failing
        if store.requests < store.failing:
            break
    assert store.failing > 3


def understood(job):
    entries = load(job)[0]
    columns = entries.label, entries.folds, *entries.others.values()
    values = [own and (own.field, list(own.values(np.arange(len(entries))))) for own in columns]
    values += [own.field for own in entries.attached.values()]
    return repr((list(map(entries.name, range(len(entries)))), values))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (one_tar, "[1, 0]"),
        (one_split_with_a_card, "('ant', 'bee')), [1]), (Text(), ['test'])"),
        (shards_beside_another_split, "('ant', 'bee')), [1])"),
        (one_of_our_shards, "('c0', 'c1', 'c2')"),
        (unfinished_output, "is unfinished"),
        (folders_beside_another_split, "Add --classes"),
        (folders_with_annotations, "has annotations"),
        (files_that_metadata_names, "Mask"),
    ],
)
def test_an_outage_at_any_request(store, tmp_path, make, expected):
    root = make(folder := tmp_path / "source")
    root = f"{uploaded(store, folder)}/{root}"
    job = Job(root, None, tmp_path / "out", to="webdataset", retry_seconds=1e-9)
    assert_right_or_stopped(store, lambda: understood(job), expected)


def test_an_outage_as_an_audit_finds_its_inputs(store, tmp_path):
    one_of_our_shards(tmp_path / "source/train")
    shutil.copytree(tmp_path / "source/train", tmp_path / "other/train")
    paths = [uploaded(store, tmp_path / name) for name in ("source", "other")]

    def kinds():
        with retrying_for(1e-9), inputs.opened(*inputs.separate_list(paths), {}) as collection:
            return " ".join(type(images).__name__ for images in collection.inputs)

    assert_right_or_stopped(store, kinds, "DatasetImages DatasetImages")


@pytest.mark.parametrize("read", [load, class_names])
def test_a_list_is_tried_again_only_for_as_long_as_the_job_says(store, tmp_path, read):
    store().pipe_file(listed := f"flaky://{uuid.uuid4().hex}/list.txt", b"a.jpg 0\n")
    store.requests, store.failing = 0, 1
    with pytest.raises(ConvertError, match="the store has gone"):
        read(Job(tmp_path, listed, "out", retry_seconds=1e-9))
