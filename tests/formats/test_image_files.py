"""What WebDataset, Parquet and TFRecord hold, and each of them as a source."""

import json
import os
import tarfile
from itertools import islice

import numpy as np
import pytest
from frameworks import in_frameworks
from hypothesis import given
from hypothesis import strategies as st
from readback import boxes, flip
from readback import made as made
from support import make_set, manifest, needs_module
from turi import in_turi

import convert
from convert import ConvertError, Job
from convert.catalog import FORMATS
from convert.columns import ScalarsBuilder
from convert.dataset.find import find
from convert.dataset.records import open_records
from convert.formats.tfrecord import codecs, example, reader
from convert.formats.webdataset.format import _header

NEW = [name for name, info in FORMATS.items() if not info.holds_pixels]


@pytest.fixture(autouse=True)
def _needs_pyarrow():
    needs_module("pyarrow", "pip install pyarrow")


def run(root, listed, out, to, **options):
    return convert.convert_imageset(Job(root, listed, out, to=to, workers=1, **options))


def stored(path):
    records = open_records(path)
    return [(records.labels(at), bytes(records.image(at).file)) for at in range(len(records))]


def test_any_format_converts_to_any_other_with_its_files_and_columns(tmp_path):
    images = make_set(tmp_path, 20)
    rows = [
        {"file_name": name, "label": "abc"[at % 3], "note": f"é{at}" if at % 5 else None}
        | {"id": -(2**50) + at if at else None, "score": at / 8, "ok": at % 2 == 0}
        for at, name in enumerate(images.names)
    ]
    (tmp_path / "list.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source, keep = tmp_path / "0", ("note", "id", "score", "ok")
    run(images.root, tmp_path / "list.jsonl", source, NEW[0], keep=keep, shuffle=False)
    for step, to in enumerate([*NEW[1:], NEW[0], *NEW[:0:-1], "sframe"], 1):
        result = run(source, None, source := tmp_path / str(step), to)
        assert not result.warnings
        for row, (labels, file) in zip(rows, stored(source), strict=True):
            found = {"file_name": labels.name.decode(), "label": labels.class_name, **labels.cells}
            assert (found, file) == (row, (images.root / row["file_name"]).read_bytes())
        assert list(manifest(source)["columns"].values()) == ["str", "int", "float", "bool"]
    said = run(source, None, tmp_path / "db", "lmdb").warnings[0]
    assert "also holds note, id, score, ok" in said
    script = f"result['rows'] = list(tc.SFrame('{step}')[{list(keep)}])"
    assert in_turi(script, tmp_path)["rows"] == [{key: row[key] for key in keep} for row in rows]


@pytest.mark.parametrize(("named", "kind"), [("jpg", "png"), ("png", "jpg")])
def test_a_datasets_files_keep_their_type_whatever_their_names_say(tmp_path, named, kind):
    images = make_set(tmp_path, 5, named)
    run(images.root, images.list, tmp_path / "db", "lmdb", encode_type=kind)
    run(tmp_path / "db", None, tmp_path / "out", "webdataset")
    before, after = ([file for _, file in stored(tmp_path / name)] for name in ("db", "out"))
    assert after == before


@pytest.mark.parametrize("to", NEW)
def test_boxes_and_several_labels_come_back(made, tmp_path, to):
    run(made.dataset("boxes"), None, tmp_path / "boxes", to)
    for at, (labels, _) in enumerate(stored(tmp_path / "boxes")):
        assert np.allclose([rect.edges for rect in labels.rects], boxes(at), atol=1e-4)
        assert [rect.label for rect in labels.rects] == ["cat", "dog 1"][: at % 3]
    run(made.dataset("several"), None, tmp_path / "several", to, multi_label=True)
    sets = map(convert.open_dataset, (made.dataset("several"), tmp_path / "several"))
    assert np.array_equal(*(dataset.targets for dataset in sets))


def test_the_label_offset_is_stored_and_taken_off_again(photos, tmp_path):
    run(
        photos.root, photos.list, out := tmp_path / "out", "tfrecord", label_offset=1, shuffle=False
    )
    assert convert.open_dataset(out).targets == photos.labels
    (out / "manifest.json").unlink()
    assert convert.open_dataset(out).targets == [label + 1 for label in photos.labels]


@pytest.mark.parametrize(("offset", "first"), [(None, 1), (0, 0)])
def test_the_classes_of_boxes_start_at_1_unless_0_is_asked_for(made, tmp_path, offset, first):
    run(made.dataset("boxes"), None, out := tmp_path / "out", "tfrecord", label_offset=offset)
    assert (out / "label_map.pbtxt").read_text().startswith(f'item {{ id: {first} name: "cat" }}')
    shard = find(out).stores[0].path.read_bytes()
    ends = reader.ends(find(out).stores[0].path)
    record = example.parse(example.unframed(shard[slice(*islice(ends, 2))]))
    assert record[codecs.BOX_LABEL] == [first]
    assert [rect.label for rect in stored(out)[1][0].rects] == ["cat"]


def test_only_a_dataset_that_keeps_its_order_is_called_sorted(tmp_path):
    images = make_set(tmp_path, 6)
    assert not run(images.root, None, tmp_path / "a", "webdataset", shuffle=False).warnings
    (said,) = run(tmp_path / "a", None, tmp_path / "b", "tfrecord").warnings
    assert "add --shuffle" in said


@pytest.mark.exhaustive(after=6)
@pytest.mark.parametrize("to", NEW)
@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("how", ["cut", "flipped", "gone"])
def test_a_damaged_source_is_an_error_that_names_the_shard(photos, tmp_path, to, ours, how):
    run(photos.root, photos.list, source := tmp_path / "source", to, shards=3)
    shard = find(source).stores[1].path
    if not ours:
        (source / "manifest.json").unlink()
    if how == "cut":
        os.truncate(shard, shard.stat().st_size // 2 // 512 * 512)
    elif how == "gone":
        shard.unlink()
    else:  # In another's tar, only a header shows it.
        flip(shard, 20 if to == "webdataset" and not ours else 1000)
    if how == "gone" and not ours and "-of-" not in shard.name:
        (warning,) = (
            w for w in run(source, None, tmp_path / "out", "lmdb").warnings if "lacks" in w
        )
        assert shard.name in warning
        return
    named = "2 of the 3 shards" if how == "gone" and not ours else shard.name
    with pytest.raises(ConvertError, match=named):
        run(source, None, tmp_path / "out", "lmdb")


THEIRS = """
    import datasets, glob, tensorflow as tf, webdataset
    names = sorted(glob.glob("images/*/*"), key=lambda name: name[-9:])
    files = [open(name, "rb").read() for name in names]
    with webdataset.ShardWriter("classic/%06d.tar", maxcount=5, verbose=0) as shards:
        for at, file in enumerate(files):
            shards.write({"__key__": f"a.b/{at}", "cls": at % 3, "jpg": file})
    with webdataset.TarWriter("captioned/00000.tar") as shard:
        for at, file in enumerate(files):
            described = {"url": "x", "label": "cab"[at % 3]}
            sample = {"jpg": file, "txt": f"№ {at}", "json": described}
            shard.write({"__key__": f"{99 - at:09d}", **sample})
    features = {"img": datasets.Image(), "fine": datasets.ClassLabel(names=["x", "y", "z"])}
    rows = {"img": [{"bytes": file, "path": None} for file in files], "fine": [0, 1, 2] * 4}
    table = datasets.Dataset.from_dict(rows, datasets.Features(features))
    table.to_parquet("hub/data/train-00000-of-00001-0a1b.parquet", batch_size=5)
    table.select([0]).to_parquet("hub/data/test-00000-of-00001-2c3d.parquet")
    with tf.io.TFRecordWriter("imagenet/validation-00000-of-00001") as shard:
        for at, file in enumerate(files):
            record = tf.train.Example()
            feature = record.features.feature
            feature["image/encoded"].bytes_list.value.append(file)
            feature["image/class/label"].int64_list.value.append(at % 3 + 1)
            feature["image/class/synset"].bytes_list.value.append(b"n%08d" % (at % 3))
            feature["image/object/bbox/xmin"].float_list.value.append(0.5)
            shard.write(record.SerializeToString())
"""


def test_other_programs_shards(photos, tmp_path):
    for name in ("classic", "captioned", "hub/data", "imagenet"):
        (tmp_path / name).mkdir(parents=True)
    in_frameworks(THEIRS, tmp_path)
    table = tmp_path / "hub/data/test-00000-of-00001-2c3d.parquet"
    (tmp_path / "captioned/00000.parquet").write_bytes(table.read_bytes())  # As img2dataset's.
    files = [(photos.root / name).read_bytes() for name in photos.names]
    for root, labels, classes in [
        ("classic", [0, 1, 2], None),
        ("captioned", [2, 0, 1], ["a", "b", "c"]),
        ("captioned/00000.tar", [2, 0, 1], ["a", "b", "c"]),
        ("hub/train", [0, 1, 2], ["x", "y", "z"]),
        ("imagenet", [1, 2, 3], ["0", "n00000000", "n00000001", "n00000002"]),
    ]:
        keep = "caption" if "captioned" in root else "none"
        run(tmp_path / root, None, out := tmp_path / "out", "parquet", overwrite=True, keep=keep)
        assert [(found.label, file) for found, file in stored(out)] == [
            *zip(labels * 4, files, strict=True)
        ]
        assert manifest(out).get("classes") == classes
        assert stored(out)[3][0].cells == ({"caption": "№ 3"} if keep != "none" else {})
    assert convert.open_dataset(tmp_path / "hub", split="all").splits == {
        "test": range(1),
        "train": range(1, 13),
    }


def test_a_tar_of_class_folders_with_notes_is_no_webdataset(photos, tmp_path):
    for name in photos.names:
        (photos.root / name).with_suffix(".txt").touch()
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        tar.add(photos.root, ".")
    run(tmp_path / "all.tar", None, tmp_path / "out", "lmdb")
    assert manifest(tmp_path / "out")["classes"] == ["c0", "c1", "c2"]


@pytest.mark.parametrize(("name", "to"), [("x.parquet", "parquet"), ("x.TAR", "webdataset")])
def test_an_out_that_is_named_as_another_format_is_refused(name, to):
    with pytest.raises(ConvertError, match=f"Give --to {to}"):
        Job("root", None, name)
    assert Job("root", None, name, to=to).out == name


@given(st.integers(0, 8**11 - 1), st.integers(0, 10**8 - 1))
def test_a_tar_header_is_what_tarfile_reads(size, number):
    info = tarfile.TarInfo.frombuf(_header(b"%08d.jpg" % number, size), "ascii", "strict")
    assert (info.name, info.size, info.isreg()) == (f"{number:08d}.jpg", size, True)


FEATURES = st.one_of(
    st.lists(st.binary()),
    st.lists(st.integers(-(2**63), 2**63 - 1)),
    st.lists(st.floats(width=32, allow_nan=False)),
)


@given(st.dictionaries(st.text(), FEATURES))
def test_an_example_comes_back_from_its_frame(features):
    makers = {bytes: example.strings, int: example.integers, float: example.floats}
    built = {name: makers[type(v[0]) if v else int](*v) for name, v in features.items()}
    assert (
        example.parse(example.unframed(b"".join(example.framed(example.build(built))))) == features
    )


@given(st.binary(max_size=40))
def test_any_bytes_are_an_example_or_a_value_error(content):
    try:
        assert isinstance(example.parse(content), dict)
    except ValueError as error:
        assert str(error)  # noqa: PT017


def test_a_frame_is_tensorflows():
    assert b"".join(example.framed(b"abc")).hex() == "0300000000000000b099490e6162636e57f121"


CELLS = st.sampled_from(
    [st.text(), st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), st.booleans()]
)


@given(CELLS.flatmap(lambda cell: st.lists(st.none() | cell, min_size=1)))
def test_a_column_keeps_its_cells_and_their_type(values):
    backwards = np.arange(len(values), dtype=np.uint32)[::-1]
    found = ScalarsBuilder().extend(values).build().take(backwards).values(backwards)
    assert list(map(repr, found)) == list(map(repr, values))
