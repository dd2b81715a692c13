"""Finding other programs' shards: in the Hub's layouts, with gaps, and by a pattern."""

import os
import re
import shlex

import pytest
from foreign_shards import PNG, SUFFIXES, entries_of, write_shard

from convert import ConvertError, Job, convert_imageset, open_dataset
from convert.dataset.find import find, is_dataset
from convert.errors import DamageError


def write(top, *names, classes=None):
    """Each shard has one record, whose label is its place among the names."""
    for label, name in enumerate(names):
        suffix = next(suffix for suffix in SUFFIXES if suffix in name)
        os.renames(write_shard(top / f"new{suffix}", [label], classes), top / name)


def found(path, top):
    return [(str(store.path.relative_to(top)), store.split) for store in find(path).stores]


def card(top, head):
    (top / "README.md").write_text(f"---\n{head}\n---\n![](assets/figure.png)\n")


def advice(path):
    with pytest.raises(ConvertError) as error:
        find(path)
    words = shlex.split(re.split("[Gg]ive ", str(error.value))[1].removesuffix("."))
    return [word.removesuffix(",") for word in words if word != "or"]


LAYOUTS = [
    {
        "data/test-00000-of-00001-9f.parquet": "test",
        "data/train-00000-of-00002-ab12.parquet": "train",
        "data/train-00001-of-00002-07cd.parquet": "train",
    },
    {"train/0000.parquet": "train", "validation/0000.parquet": "validation"},
    {"data/train/9.tar": "train", "data/train/10.tar": "train", "data/val/0.tar": "val"},
    {"plain_text/test-0.parquet": "test", "plain_text/train-0.parquet": "train"},
    {"default/extra/0000.parquet": "extra", "default/partial-train/0000.parquet": "train"},
    {"en/train-part0/0000.parquet": "train", "en/train-part1/0000.parquet": "train"},
    {"test/train-00000-of-00001.tar": "test", "train/train-00000-of-00001.tar": "train"},
    {"test/train-0.tar": "train", "test/val-0.tar": "val"},
    {
        "dev_set/3.0.1/dev_set-extra.tfrecord-00000-of-00001": "extra",
        "dev_set/3.0.1/dev_set-train.tfrecord-00000-of-00001": "train",
    },
    {"test_a-00000-of-00001.tar": "test_a", "test_b-00000-of-00001.tar": "test_b"},
    {"data-00000-of-00002.parquet": None, "data-00001-of-00002.parquet": None},
    {"data/images-00000-of-00001.parquet": None},
    {"shard-00000-of-00001.tfrecord": None},
    {"train/data-00000-of-00001.parquet": "train"},
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: next(iter(layout)))
def test_each_shard_has_its_split(tmp_path, layout, caplog):
    write(tmp_path, *layout, ".git/lfs/0.tar", ".cache/huggingface/0.parquet")
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/figure.png").write_bytes(PNG)
    card(tmp_path, "license: mit")
    assert found(tmp_path, tmp_path) == list(layout.items())
    assert open_dataset(tmp_path, split="all").targets == list(range(len(layout)))
    assert not caplog.text
    if (last := list(layout.values())[-1]) and "test/" not in next(iter(layout)):
        assert found(tmp_path / last, tmp_path) == [p for p in layout.items() if p[1] == last]


def test_images_that_the_readme_does_not_show_are_named(tmp_path, caplog):
    write(tmp_path, "0.tar")
    card(tmp_path, "license: mit")
    (tmp_path / "0.png").write_bytes(PNG)
    assert len(entries_of(tmp_path)) == 1
    assert "ignored 1 image file beside the shards" in caplog.text
    for number in range(30):
        (tmp_path / f"{number}.png").write_bytes(PNG)
    assert not is_dataset(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["en/train-0.parquet", "fr/train-0.parquet"],
        ["data/train-0.parquet", "small/train-0.parquet"],
        ["parquet/train-0.parquet", "wds/train-0.tar"],
        ["a/1.0.0/a-train.tfrecord-0-of-1", "a/2.0.0/a-train.tfrecord-0-of-1"],
    ],
)
def test_several_configs_are_refused_with_their_folders(tmp_path, names):
    write(tmp_path, *names)
    assert [found(one, tmp_path) for one in advice(tmp_path)] == [[(n, "train")] for n in names]
    with pytest.raises(ConvertError, match="is missing"):
        find(tmp_path / "typo")


@pytest.mark.parametrize(
    "listed",
    ["[{split: train, path: a/*}, {split: hard, path: [b/0.tar]}]", "{train: a/**, hard: b/*}"],
)
def test_the_card_names_the_splits(tmp_path, listed, caplog):
    write(tmp_path, "a/0.tar", "b/0.tar", "old/0.tar")
    card(tmp_path, f"configs: [{{config_name: default, data_files: {listed}}}]")
    assert found(tmp_path, tmp_path) == [("b/0.tar", "hard"), ("a/0.tar", "train")]
    assert open_dataset(tmp_path / "hard").targets == [1]
    assert "does not list, such as old/0.tar" in caplog.text


def test_configs_that_share_a_folder_are_named_by_patterns(tmp_path):
    write(tmp_path, "data/a-0.tar", "data/b-0.tar", "data/c-0.tar")
    one, two = "{train: data/a-*, test: data/b-*}", "{train: data/c-*}"
    card(tmp_path, f"configs: [{{data_files: {one}}}, {{config_name: c, data_files: {two}}}]")
    assert [found(pattern, tmp_path) for pattern in advice(tmp_path)] == [
        [("data/b-0.tar", "test"), ("data/a-0.tar", "train")],
        [("data/c-0.tar", "train")],
    ]


@pytest.mark.parametrize(
    "head", ["configs: 3", "configs: [{data_files: {../x: '*.tar'}}]", "configs: [", "- configs"]
)
def test_a_malformed_card_declares_nothing(tmp_path, head):
    write(tmp_path, "val-0.tar")
    card(tmp_path, head)
    assert found(tmp_path, tmp_path) == [("val-0.tar", "val")]


def features(*names):
    return f"features: [{{name: label, dtype: {{class_label: {{names: [{', '.join(names)}]}}}}}}]"


@pytest.mark.parametrize("name", ["plain_text/train-0", "default/partial-train/0", "data/en/val/0"])
def test_the_card_above_a_config_names_the_classes(tmp_path, name):
    write(tmp_path, f"{name}.tar")
    card(tmp_path, f"dataset_info: {{{features('cat', 'dog')}}}")
    for path in (tmp_path, (tmp_path / name).parent):
        assert open_dataset(path).classes == ("cat", "dog")


def test_each_config_has_its_own_classes(tmp_path):
    write(tmp_path, "x/train-0.tar", "y/train-0.tar", "other/0.tar")
    files = "[{config_name: a, data_files: x/*}, {config_name: b, data_files: y/*}]"
    infos = f"[{{config_name: a, {features('p', 'q')}}}, {{config_name: b, {features('r', 's')}}}]"
    card(tmp_path, f"configs: {files}\ndataset_info: {infos}")
    classes = [open_dataset(tmp_path / folder).classes for folder in ("x", "y", "other")]
    assert classes == [("p", "q"), ("r", "s"), None]


def test_tfds_names_the_classes_in_a_version_folder(tmp_path):
    write(tmp_path, "pets/1.0.0/pets-train.tfrecord-00000-of-00001")
    (tmp_path / "pets/1.0.0/label.labels.txt").write_text("dog\ncat\n")
    assert open_dataset(tmp_path).classes == ("dog", "cat")


@pytest.mark.parametrize(
    ("train", "val"), [("a/0", "b/0"), ("default/partial-train/0", "default/val/0")]
)
def test_a_split_is_numbered_with_the_others(tmp_path, train, val):
    write_shard(tmp_path / f"{train}.tar", ["ant", "cat"])
    write_shard(tmp_path / f"{val}.tar", ["cat"])
    card(tmp_path, "configs: [{data_files: {train: a/*, val: b/*}}]")
    assert open_dataset(tmp_path / "val").targets == [1]


@pytest.mark.parametrize("ending", [".png", ""])
def test_class_folders_are_not_walked(tmp_path, monkeypatch, ending):
    for number in range(3000):
        (folder := tmp_path / f"train/{number // 30}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number}{ending}").touch()
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert not is_dataset(tmp_path)
    assert len(listed) < (10 if ending else 80)


def test_a_gap_is_one_warning(tmp_path):
    write(tmp_path / "set", *(f"cc3m-{number:04d}.tar" for number in (0, 1, 3, 7)))
    for _ in range(2):
        job = Job(tmp_path / "set", None, tmp_path / "out", workers=1, overwrite=True)
        result = convert_imageset(job)
        (warning,) = (warning for warning in result.warnings if "lacks" in warning)
        assert "lacks cc3m-0002.tar, cc3m-0004.tar to cc3m-0006.tar." in warning
    assert len(open_dataset(tmp_path / "out")) == 4


@pytest.mark.parametrize("ends", [("", ""), ("-0a", "-f1")])
def test_too_few_of_a_total_is_an_error_whose_advice_works(tmp_path, ends, caplog):
    names = (f"data/train-0000{n}-of-00004{end}.tar" for n, end in zip((0, 2), ends, strict=True))
    write(tmp_path, *names, "data/val-00000-of-00001.tar")
    with pytest.raises(DamageError, match="2 of the 4 shards of train"):
        entries_of(tmp_path)
    assert len(entries_of(tmp_path / "val")) == 1
    assert open_dataset(*advice(tmp_path)).targets == [0, 1]
    assert "lacks train-00001-of-00004" in caplog.text


@pytest.mark.parametrize(
    ("pattern", "labels"),
    [
        ("train-{08..10}.tar", [0, 1, 2]),
        ("train-{10..9}.tar", [2]),
        ("{val,train}-{08..09}.tar", [0, 1, 3]),
        ("{train-{08,10},val-*}.tar", [0, 2, 3]),
        ("train-{08,08}.tar", [0]),
    ],
)
def test_a_pattern_names_shards(tmp_path, pattern, labels):
    write(top := tmp_path / "{a,b}", "train-08.tar", "train-09.tar", "train-10.tar", "val-08.tar")
    assert entries_of(top / pattern).main_classes.tolist() == labels
    assert find(top / pattern).splits == ["train", "val"][: 1 + (3 in labels)]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{5..9}.tar", "only shards that are missing"),
        ("{0..99999999999}.tar", "more than 100,000"),
        ("{0..999}{0..999}{0..999}.tar", "more than 100,000"),
        ("0.{tar,tfrecord}", "of one format"),
        ("{cat,dog}", "names the folder"),
        ("cat/{0,1}.png", "which is no WebDataset"),
    ],
)
def test_a_pattern_that_cannot_be_read(tmp_path, pattern, message):
    write(tmp_path, "0.tar", "0.tfrecord", "cat/0.tar")
    (tmp_path / "cat/0.png").write_bytes(PNG)
    with pytest.raises(ConvertError, match=message):
        entries_of(tmp_path / pattern)


def test_a_file_with_braces_in_its_name_wins(tmp_path):
    write(tmp_path, "0.tar", "1.tar", "{0..1}.tar")
    assert open_dataset(tmp_path / "{0..1}.tar").targets == [2]


@pytest.mark.parametrize(
    ("to", "pattern"), [("webdataset", "train-{000001..000003}.tar"), ("lmdb", "shard-0000{2,1}")]
)
def test_our_own_shards_keep_their_manifest(tmp_path, to, pattern):
    write(tmp_path / "set", "0.tar", "1.tar", "2.tar", classes=["a", "b", "c"])
    convert_imageset(Job(tmp_path / "set", None, tmp_path / "out", to=to, shards=3, workers=1))
    assert find(tmp_path / "out" / pattern).manifest
    dataset = open_dataset(tmp_path / "out" / pattern)
    assert (dataset.targets, dataset.classes) == ([1, 2], ("a", "b", "c"))
