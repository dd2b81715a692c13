"""Merging datasets with splits, and those whose shards are files."""

import tarfile

import pytest
from support import manifest
from whole import THREE, jpeg, mask, run, samples, saved, splits_of, write

import convert
from convert import ConvertError


def made(folder, to, names, **options):
    files = {name: jpeg(int(name[-5])) for name in names}
    return run(write(folder / "in", files), None, folder / "out", to, **options)


def records(*datasets):
    rows = [
        row | {"label": classes[row["label"]]}
        for classes, _, own in map(samples, datasets)
        for row in own
    ]
    return sorted(rows, key=lambda row: row["name"])


@pytest.mark.parametrize("to", [*THREE, "sframe", "lmdb"])
def test_split_by_split_and_class_by_name(tmp_path, to):
    first = made(tmp_path / "a", to, ["train/bee/0.jpg", "train/cat/1.jpg", "val/cat/2.jpg"])
    second = made(tmp_path / "b", to, ["train/ant/3.jpg", "train/cat/4.jpg", "test/cat/5.jpg"])
    out = tmp_path / "out"
    assert convert.merge([first, second], out).format == to
    assert convert.verify(out, decode=True).faults == []
    assert records(out) == records(first, second)
    assert {name: len(own) for name, own in splits_of(out).items()} == {
        "train": 4,
        "val": 1,
        "test": 1,
    }
    assert manifest(out)["class_counts"] == {"0": 1, "1": 1, "2": 4}
    with pytest.raises(ConvertError, match="made by convert merge"):
        run(tmp_path / "a/in", None, out, to, append=True)


@pytest.mark.parametrize("to", THREE)
def test_every_field_comes_along(tmp_path, to):
    inputs = []
    for n, label in enumerate(["cat", "ant"]):
        top = write(tmp_path / str(n), {f"i/{n}.jpg": jpeg(n), f"m/{n}.png": saved(mask(n))})
        box = {
            "file_name": f"{n}.jpg",
            "label": label,
            "xmin": 5,
            "ymin": 6,
            "xmax": 15,
            "ymax": 18,
        }
        options = {
            "masks": top / "m",
            "sizes": True,
            "transform": lambda s: s | {"b": b"\0", "x": [1]},
        }
        inputs.append(run(top / "i", [box], top / "out", to, **options))
    convert.merge(inputs, out := tmp_path / "out")
    assert samples(out)[0] == ("ant", "cat")
    assert samples(out)[2] == [samples(own)[2][0] for own in inputs]


def test_keys_that_repeat_are_numbered_anew(tmp_path):
    inputs = [made(tmp_path / name, "webdataset", [f"{name}/0.jpg"]) for name in "ab"]
    convert.merge(inputs, tmp_path / "out")
    with tarfile.open(tmp_path / "out/train-000001.tar") as tar:
        assert tar.getnames()[0] == "00000001.jpg"


@pytest.mark.parametrize(
    ("to", "options", "said"),
    [
        ("webdataset", {"encode_type": "png"}, "'image' is jpg in .* and png in"),
        ("webdataset", {"sizes": True}, "'width' is absent in .* and int in"),
        ("webdataset", {"label": False}, "the label is named classes in"),
        ("webdataset", {"split": {"val": 1}}, "has no splits, .* --split val=1"),
        ("tfrecord", {}, "has the format tfrecord, and not webdataset. Convert it first"),
    ],
)
def test_inputs_that_differ_are_refused(tmp_path, to, options, said):
    inputs = (
        made(tmp_path / "a", "webdataset", ["a/0.jpg"]),
        made(tmp_path / "b", to, ["a/1.jpg"], **options),
    )
    with pytest.raises(ConvertError, match=said):
        convert.merge(inputs, tmp_path / "out")
    assert not (tmp_path / "out").exists()
