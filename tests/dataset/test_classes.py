"""The classes of another program's dataset, whose shards and splits may each have their own."""

import random

import pytest
from foreign_shards import PNG, SUFFIXES, entries_of, write_examples, write_shard
from frameworks import in_frameworks
from support import manifest, needs_module, skipped_rows

from convert import ConvertError, Job, convert_imageset, open_dataset
from convert.commands.inspect import as_text, gather
from convert.dataset.classes import ClassCollector
from convert.dataset.find import find
from convert.formats.record import Labels
from convert.formats.tfrecord import example

every_format = pytest.mark.parametrize("suffix", SUFFIXES)


def labels_and_classes(path):
    """As ROOT. open_dataset must say the same."""
    entries, dataset = entries_of(path), open_dataset(path, split="all")
    assert [label for _, label in dataset] == dataset.targets == entries.main_classes.tolist()
    assert dataset.classes == entries.classes
    return entries.main_classes.tolist(), entries.classes


@every_format
def test_shards_with_other_classes_are_joined_by_name(tmp_path, suffix):
    write_shard(tmp_path / f"a{suffix}", [0, 1], ["cat", "dog"])
    write_shard(tmp_path / f"b{suffix}", [0, 1], ["dog", "emu"])
    assert labels_and_classes(tmp_path) == ([0, 1, 1, 2], ("cat", "dog", "emu"))
    assert gather(find(tmp_path), False)["class_counts"] == {"0": 1, "1": 2, "2": 1}


@every_format
def test_numbers_that_agree_stay(tmp_path, suffix):
    write_shard(tmp_path / f"a{suffix}", [1, 0], ["emu", "dog"])
    write_shard(tmp_path / f"b{suffix}", [2, 0], ["emu", "dog", "cat"])
    assert labels_and_classes(tmp_path) == ([1, 0, 2, 0], ("emu", "dog", "cat"))


@every_format
def test_numbers_without_names_cannot_be_joined_to_shards_that_disagree(tmp_path, suffix):
    for name, classes in {"a": ["cat", "dog"], "b": ["dog", "emu"], "c": None}.items():
        write_shard(tmp_path / f"{name}{suffix}", [0, 1], classes)
    for read in (entries_of, open_dataset):
        with pytest.raises(ConvertError, match="the label 0 comes without a name"):
            read(tmp_path)


@every_format
@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize(
    ("file", "root"), [("{}-0", "val"), ("{}-0", "val-0{}"), ("data/{}/0", "data/val")]
)
def test_a_split_alone_is_numbered_as_the_whole(tmp_path, suffix, numbered, file, root):
    for split, names in {"train": ["ant", "cat", "dog"], "val": ["cat", "dog"]}.items():
        labels = (list(range(len(names))), names) if numbered else (names,)
        write_shard(tmp_path / (file.format(split) + suffix), *labels)
    assert labels_and_classes(tmp_path / root.format(suffix)) == ([1, 2], ("ant", "cat", "dog"))


@every_format
def test_minus_one_stays_and_an_unlabelled_split_is_kept(tmp_path, suffix):
    write_shard(tmp_path / f"test{suffix}", [None, None])
    write_shard(tmp_path / f"train{suffix}", [0, -1, 1], ["b", "a"])
    assert labels_and_classes(tmp_path) == ([-1, -1, 0, -1, 1], ("b", "a"))
    assert entries_of(tmp_path).faults is None
    assert not entries_of(tmp_path / "test").label
    (tmp_path / "names").write_text("a\nb")
    assert entries_of(tmp_path, classes=tmp_path / "names").main_classes.tolist() == [
        -1,
        -1,
        1,
        -1,
        0,
    ]
    assert "Classes   2, with 1 record each" in as_text(gather(find(tmp_path), False))


@every_format
@pytest.mark.parametrize("labels", [[None, 0, 1], [None, "a", "b"]])
def test_a_record_without_a_label_is_skipped(tmp_path, suffix, labels):
    shard = write_shard(tmp_path / f"0{suffix}", labels)
    convert_imageset(Job(shard, None, tmp_path / "out", workers=1))
    assert manifest(tmp_path / "out")["class_counts"] == {"0": 1, "1": 1}
    ((_, label, line, reason),) = skipped_rows(tmp_path / "out")
    assert (label, line, "no label" in reason) == ("", "1", True)
    with pytest.raises(ConvertError, match="record 0: it has no label"):
        open_dataset(shard)[0]


def test_a_categorical_declares_its_classes(tmp_path):
    needs_module("pyarrow", "pip install pyarrow")
    import pyarrow as pa

    shard = write_shard(tmp_path / "0.parquet", pa.DictionaryArray.from_arrays([0], ["b", "a"]))
    assert labels_and_classes(shard) == ([1], ("a", "b"))


def test_two_classes_of_one_name_stay_two(tmp_path):
    write_shard(tmp_path / "0.tfrecord", [0, 1, 2], ["crane", "hen", "crane"])
    write_shard(tmp_path / "1.tfrecord", [2], ["crane", "hen", "crane"])
    assert labels_and_classes(tmp_path) == ([0, 1, 2, 2], ("crane", "hen", "crane (2)"))


@every_format
def test_a_card_names_the_classes(tmp_path, suffix):
    write_shard(tmp_path / f"data/train{suffix}", [1])
    names = "{'0': no, '1': 007, '2': é}"
    feature = f"{{name: label, dtype: {{class_label: {{names: {names}}}}}}}"
    card = f"---\ndataset_info:\n  features: [{feature}]\n---\n"
    (tmp_path / "README.md").write_text(card, encoding="utf-8")
    assert labels_and_classes(tmp_path) == ([1], ("no", "007", "é"))


TFDS = """
    import numpy as np, tensorflow as tf, tensorflow_datasets as tfds
    features = tfds.features.FeaturesDict(
        {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["z", "y y", "x"])}
    )
    features.save_config("set")
    with tf.io.TFRecordWriter("set/s-train.tfrecord-00000-of-00001") as shard:
        image = np.zeros((4, 4, 3), "u1")
        shard.write(features.serialize_example({"image": image, "label": "y y"}))
"""


def test_tfds_names_the_classes(tmp_path):
    (tmp_path / "set").mkdir()
    in_frameworks(TFDS, tmp_path)
    assert labels_and_classes(tmp_path / "set") == ([1], ("z", "y y", "x"))


def with_boxes(**features):
    edges = {"xmin": 0, "ymin": 0, "xmax": 1, "ymax": 1}
    boxes = {f"image/object/bbox/{edge}": example.floats(at) for edge, at in edges.items()}
    classes = {f"image/object/class/{key}": value for key, value in features.items()}
    return {"image/encoded": example.strings(PNG), **boxes, **classes}


@pytest.mark.parametrize("box", [{"label": example.integers(7)}, {"text": example.strings(b"ant")}])
def test_a_label_map_numbers_the_classes_of_boxes(tmp_path, box):
    write_examples(tmp_path / "val.record", with_boxes(**box))
    (tmp_path / "pets_label_map.pbtxt").write_text(
        "item { id: 7 name: '/m/0' display_name: \"ant\" keypoints { id: 0 } }\n"
        "# item { id: 2 name: 'gone' }\n"
        "item {\n  name: '\\303\\251meu }'\n  id: 1\n}\n"
    )
    entries = entries_of(tmp_path / "val.record")
    assert (entries.label.labels.tolist(), entries.classes) == ([1], ("émeu }", "ant"))


def test_the_splits_of_boxes_agree_without_a_label_map(tmp_path):
    for split, names in {"train": [b"dog", b"cat"], "val": [b"dog"]}.items():
        records = (with_boxes(text=example.strings(name)) for name in names)
        write_examples(tmp_path / f"{split}.record", *records)
    assert entries_of(tmp_path / "val.record").label.labels.tolist() == [1]
    assert entries_of(tmp_path / "train.record").label.labels.tolist() == [1, 0]


def test_every_record_keeps_its_class_whatever_its_shard_calls_it():
    chance = random.Random(0)
    for _ in range(300):
        survey, records = ClassCollector("set", {}), []
        for shard in range(chance.randint(1, 3)):
            names, style = chance.sample("abcde", chance.randint(1, 4)), chance.randrange(3)
            survey.add_list(names if style == 0 else None)
            for label in chance.choices(range(len(names)), k=3):
                records.append((None if style == 1 else label, names[label]))
                survey.add(shard, Labels(b"", *records[-1]))
        numbering = survey.numbering()
        assert [numbering.names[numbering.number(*r)] for r in records] == [r[1] for r in records]
