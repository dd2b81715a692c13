"""The splits that a source has come along."""

import pytest
from foreign_shards import write_shard
from packing import tar_of
from support import cli, manifest, skipped_rows
from whole import by_name, jpeg, run, splits_of, write

import convert
from convert import ConvertError

NAMES = ["train/ant/0.jpg", "train/bee/1.jpg", "train/cat/2.jpg", "val/cat/3.jpg", "test/bee/4.jpg"]


def folder(tmp_path, names=NAMES):
    return write(tmp_path / "data", {name: jpeg(at) for at, name in enumerate(names)})


@pytest.mark.parametrize("to", ["webdataset", "lmdb"])
def test_split_folders_share_one_numbering(tmp_path, to):
    said = cli("imageset", "--to", to, "--workers=1", folder(tmp_path), out := tmp_path / "out")
    assert "Splits: train 3, test 1, val 1." in said.stderr
    assert splits_of(out) == {"train": NAMES[:3], "test": NAMES[4:], "val": NAMES[3:4]}
    assert by_name(out, "label") == dict(zip(NAMES, [0, 1, 2, 2, 1], strict=True))
    assert manifest(out)["classes"] == ["ant", "bee", "cat"]


@pytest.mark.parametrize(
    ("names", "splits", "labels"),
    [
        ("x/train/a/0 x/train/b/1 x/valid/b/2", ["train", "valid"], [0, 1, 1]),
        ("a/train/0 b/train/1 b/test/2", ["train", "test"], [0, 1, 1]),
        ("train/a/0 train/b/1 test/2", ["train", "test"], [0, 1, -1]),
        ("train/a/0 train/b/1 test/unknown/2", ["train", "test"], [0, 1, -1]),
        ("seg_train/a/0 seg_train/b/1 seg_test/a/2", ["seg_train", "seg_test"], [0, 1, 0]),
        ("train/a/0 val/a/1 extra/b/2", ["train", "extra", "val"], [0, 0, 1]),
        ("train2017/0 train2017/1 val2017/2", ["train2017", "val2017"], None),
        ("train/images/0 val/images/1", ["train", "val"], None),
        ("val/a/0 val/b/1", ["val"], [0, 1]),
        ("bus/0 car/1 train/2", [], [0, 1, 2]),
        ("blood_test/0 bullet_train/1 cat/2", [], [0, 1, 2]),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_layouts(tmp_path, names, splits, labels, packed):
    names = [f"{name}.jpg" for name in names.split()]
    root = folder(tmp_path, names)
    if packed:
        (root := tmp_path / "a.tar").write_bytes(tar_of({name: jpeg(0) for name in names}))
    out = run(root, None, tmp_path / "out")
    assert list(splits_of(out)) == splits
    if labels:
        assert by_name(out, "label") == dict(zip(names, labels, strict=True))
    else:
        assert "label" not in manifest(out)["schema"]


def test_an_image_beside_the_splits_or_their_classes_is_skipped(tmp_path):
    out = run(folder(tmp_path, [*NAMES, "logo.jpg", "train/stray.jpg"]), None, tmp_path / "out")
    assert sorted(row[0] for row in skipped_rows(out)) == ["logo.jpg", "train/stray.jpg"]


def test_classes_that_look_like_splits_stop_the_run(tmp_path):
    with pytest.raises(ConvertError, match=r"look like splits, beside truck.*--classes"):
        run(folder(tmp_path, ["train/0.jpg", "test/1.jpg", "truck/2.jpg"]), None, tmp_path / "out")


def test_split_divides_train_alone_and_drops_its_copies_of_test_images(tmp_path):
    names = [f"train/{'ab'[n % 2]}/{n}.jpg" for n in range(30)]
    root = write(folder(tmp_path, names), {"test/a/copy.jpg": jpeg(4), "test/b/new.jpg": jpeg(99)})
    found = splits_of(run(root, None, tmp_path / "out", split={"train": 0.7, "val": 0.3}))
    assert list(found) == ["train", "val", "test"]
    assert found["test"] == ["test/a/copy.jpg", "test/b/new.jpg"]
    assert sorted(found["train"] + found["val"]) == sorted({*names} - {names[4]})
    write(root, {"train/a/late.jpg": jpeg(98)})
    again = splits_of(
        run(root, None, tmp_path / "out", split={"train": 0.7, "val": 0.3}, overwrite=True)
    )
    assert set(found["val"]) <= set(again["val"])


def test_a_name_that_the_source_has_is_refused_until_its_splits_are_joined(tmp_path):
    root, shares = folder(tmp_path), {"train": 0.6, "val": 0.4}
    with pytest.raises(ConvertError, match=r"has a split val already.*--join-splits"):
        run(root, None, tmp_path / "out", split=shares)
    with pytest.raises(ConvertError, match=r"has only test.*--join-splits"):
        run(root / "test", None, tmp_path / "out", split=shares, label=False)
    assert list(splits_of(run(root, None, tmp_path / "out", split=shares, join_splits=True))) == [
        *shares
    ]
    joined = convert.open_dataset(run(root, None, tmp_path / "joined", join_splits=True))
    assert (joined.splits, joined.classes, len(joined)) == ({}, ("ant", "bee", "cat"), 5)


def test_one_split_alone_keeps_its_name_unless_out_is_the_store(tmp_path):
    root = folder(tmp_path, ["val/a/0.jpg", "val/b/1.jpg"]) / "val"
    assert [path.name for path in run(root, None, tmp_path / "tars").glob("*.tar")] == [
        "val-000000.tar"
    ]
    assert (run(root, None, tmp_path / "lmdb", "lmdb") / "data.mdb").exists()


@pytest.mark.parametrize("title", ["split", "Subset"])
def test_a_table_has_its_splits_in_a_column(tmp_path, title):
    root = folder(tmp_path, ["0.jpg", "1.jpg", "2.jpg", "3.jpg"])
    rows = f"file,label,{title}\n0.jpg,a,train\n1.jpg,b,train\n2.jpg,,test\n3.jpg,,train\n"
    out = run(root, write(tmp_path, {"t.csv": rows}) / "t.csv", tmp_path / "out")
    assert splits_of(out) == {"train": ["0.jpg", "1.jpg"], "test": ["2.jpg"]}
    assert by_name(out, "label")["2.jpg"] == -1
    assert [row[0] for row in skipped_rows(out)] == ["3.jpg"]


def test_a_column_of_other_words_gives_no_splits(tmp_path):
    table = write(tmp_path, {"t.csv": "file,label,subset\n0.jpg,a,indoor\n1.jpg,b,outdoor\n"})
    assert (
        splits_of(run(folder(tmp_path, ["0.jpg", "1.jpg"]), table / "t.csv", tmp_path / "out"))
        == {}
    )


@pytest.mark.parametrize("suffix", [".tar", ".parquet", ".tfrecord"])
def test_a_dataset_keeps_its_splits(tmp_path, suffix):
    write_shard(tmp_path / f"in/train-0{suffix}", [0, 1, 1])
    write_shard(tmp_path / f"in/validation-0{suffix}", [1])
    out = run(tmp_path / "in", None, tmp_path / "out", "tfrecord")
    assert {name: len(own) for name, own in splits_of(out).items()} == {"train": 3, "validation": 1}
    assert list(splits_of(run(out / "validation", None, tmp_path / "one"))) == ["validation"]
    assert len(convert.open_dataset(run(out, None, tmp_path / "all", join_splits=True))) == 4
