from pathlib import Path
from unittest.mock import create_autospec

import cv2
import numpy as np
import pytest
from listing import labels_of
from readback import CLASSES, COUNT, boxes, raw_datum, same, values, write_lmdb
from readback import made as made
from support import (
    Datum,
    cli,
    make_set,
    manifest,
    needs_module,
    photo,
    records,
    skipped_rows,
    write_list,
)

from convert import ConvertError, Job, convert_imageset, merge
from convert.catalog import FORMATS
from convert.dataset.find import is_dataset
from convert.dataset.records import open_records
from convert.dataset.training import open_dataset
from convert.fields import Tags, Vector
from convert.run.source import load


def convert(source, out, **settings):
    convert_imageset(Job(source, None, out, workers=1, **settings))
    return open_dataset(out)


def test_an_lmdb_becomes_a_smaller_sframe(made, tmp_path):
    flags = "--to", "sframe", "--resize", 8, "--fit=squash", "--resample=linear", "--workers", 1
    cli("imageset", made.dataset("lmdb"), tmp_path / "new.sframe", *flags)
    for index, (image, label) in enumerate(open_dataset(tmp_path / "new.sframe")):
        assert same(image, cv2.resize(made.rgb[index], (8, 8)))
        assert label == index % 3
    assert index == COUNT - 1


@pytest.mark.parametrize("kind", ["leveldb", "sframe"])
def test_the_records_are_those_that_the_files_give(made, tmp_path, kind):
    dataset = convert(made.dataset(kind), tmp_path / "out")
    assert records(tmp_path / "out") == records(made.dataset("lmdb"))
    assert dataset.classes == (CLASSES if kind == "sframe" else None)


def test_raw_records_become_pngs_when_they_are_to_be_encoded(made, tmp_path):
    dataset = convert(made.dataset("nntrainer") / "val.dat", tmp_path / "out", encoded=True)
    assert all(Datum.FromString(v).data[:4] == b"\x89PNG" for _, v in records(tmp_path / "out"))
    assert same(dataset[2][0], open_dataset(made.dataset("nntrainer"), split="val")[2][0])


def test_several_labels_carry_over(made, tmp_path):
    with pytest.raises(ConvertError, match="Drop --nomulti-label"):
        convert(made.dataset("several"), tmp_path / "out", multi_label=False)
    dataset = convert(made.dataset("several"), tmp_path / "out", to="nntrainer")
    assert [label.tolist() for _, label in dataset] == [values(i) for i in range(COUNT)]


def test_a_gray_dataset_stays_gray_unless_told(made, tmp_path):
    source, before = made.dataset("gray"), open_dataset(made.dataset("gray"))[0][0]
    assert same(convert(source, tmp_path / "gray", to="nntrainer")[0][0], before)
    assert convert(source, tmp_path / "colour", gray=False)[0][0].shape[2] == 3
    foreign = write_lmdb(tmp_path / "db", [(b"a", raw_datum(before, 5))])
    assert same(convert(foreign, tmp_path / "again")[0][0], before)


def test_boxes_follow_a_resize(made, tmp_path):
    dataset = convert(made.dataset("boxes"), tmp_path / "out", to="sframe", resize=(40, 28))
    found = [[list(box.values())[1:] for box in rects] for _, rects in dataset]
    assert found == [[[2 * edge for edge in box] for box in boxes(i)] for i in range(COUNT)]


def test_classes_renumber_named_labels_and_name_plain_ones(made, tmp_path):
    (tmp_path / "names").write_text("\n".join(["new", *CLASSES[::-1]]), encoding="utf-8")
    for kind, labels in (("sframe", [3, 2, 1]), ("lmdb", [0, 1, 2])):
        entries, _ = load(Job(made.dataset(kind), None, "out", classes=tmp_path / "names"))
        assert (labels_of(entries), entries.classes) == (labels * 4, ("new", *CLASSES[::-1]))
    (tmp_path / "names").write_text("cat\ndog")
    for kind, words in (("sframe", "'dog 1' is not in"), ("lmdb", "label 2 is out of range")):
        with pytest.raises(ConvertError, match=words):
            load(Job(made.dataset(kind), None, "out", classes=tmp_path / "names"))


def test_a_bad_record_is_skipped_with_its_reason(tmp_path):
    items = [(b"a", raw_datum(photo(0), 5)), (b"b", b"junk"), (b"c", raw_datum(photo(1), 6))]
    dataset = convert(write_lmdb(tmp_path / "db", items), tmp_path / "out")
    assert [label for _, label in dataset] == [5, 6]
    assert [row[2:] for row in skipped_rows(tmp_path / "out")] == [["2", "it is not a Datum"]]
    assert manifest(tmp_path / "out")["class_counts"] == {"5": 1, "6": 1}


def test_a_folder_of_images_is_no_dataset_whatever_its_manifest(made, tmp_path):
    assert is_dataset(made.dataset("split") / "val")
    assert not is_dataset(made.images.root)
    for content in ("[1, 2]", "not JSON"):
        (tmp_path / "manifest.json").write_text(content)
        assert not is_dataset(tmp_path)


@pytest.mark.parametrize("part", ["", "train.dat"])
def test_a_newer_dataset_is_not_taken_for_a_folder_of_images(photos, tmp_path, part):
    convert(photos.root, tmp_path / "old", to="nntrainer", resize=4)
    path = tmp_path / "old/manifest.json"
    path.write_text(path.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(ConvertError, match="Upgrade convert"):
        convert(tmp_path / "old" / part, tmp_path / "new")


@pytest.fixture(scope="module")
def large_images(tmp_path_factory):
    return make_set(tmp_path_factory.mktemp("large"), 160, "png", (200, 150))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def subset(source, **options):
    entries, root = load(Job(source, None, "out", **options))
    root.check(entries)
    rows = entries.rows(np.arange(len(entries), dtype=np.uint32), 0)
    return [(row.name, row.values, bytes(root.read(row))) for row in rows]


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read")
@pytest.mark.parametrize(
    ("to", "with_manifest"),
    [(to, own) for to in FORMATS for own in (True, False) if own or not FORMATS[to].manifest_keys],
)
def test_a_limit_reads_little_else(large_images, tmp_path, monkeypatch, to, with_manifest):
    if package := FORMATS[to].package:
        needs_module(package, f"pip install {package}")
    shards = {"shards": 10} if FORMATS[to].suffix and FORMATS[to].has_shards else {}
    convert_imageset(Job(*large_images[:2], out := tmp_path / "set", to=to, workers=1, **shards))
    if not with_manifest:
        (out / "manifest.json").unlink()
    expected = subset(out, limit=2, max_per_class=160)  # This has to list every record.
    stored = open_records(out)
    reader = type(stored.reader(0))
    for name in ("image", "labels"):  # The bytes of a mapped file are not counted, so calls are.
        method = getattr(reader, name)
        monkeypatch.setattr(reader, name, create_autospec(method, side_effect=method))
    before = bytes_read()
    assert subset(out, limit=2) == expected
    if to != "leveldb":  # Its keys lie among its values.
        assert bytes_read() - before < stored.info.size() / 2
    assert (len(expected), reader.image.call_count) == (2, 3)  # One is the check of ROOT.
    assert reader.labels.call_count < 10 or not FORMATS[to].store_files


@pytest.mark.parametrize("to", ["lmdb", "webdataset"])
def test_a_subset_has_the_types_of_the_whole(photos, tmp_path, to):
    listed = write_list(tmp_path / "several.txt", photos.names, ["0.5 2"] + ["1 0"] * 11)
    options = {"multi_label": True, "resize": 4, "workers": 1}
    convert_imageset(Job(photos.root, listed, tmp_path / "set", to=to, **options))
    (tmp_path / "odd").write_text(photos.names[0])
    entries, _ = load(Job(tmp_path / "set", None, "out", limit=2, exclude=tmp_path / "odd"))
    assert entries.label.field == Vector((), 2, starts_with_class=False)
    assert entries.label.rows.tolist() == [[1, 0]] * 2


def test_merged_tags_stay_tags(photos, tmp_path):
    listed = write_list(tmp_path / "tags.txt", photos.names, ["1 0", "0 1"] * 6)
    options = {"multi_label": True, "resize": 4, "shards": 2, "workers": 1}
    convert_imageset(Job(photos.root, listed, tmp_path / "set", **options))
    merge([tmp_path / "set"], tmp_path / "merged")
    assert load(Job(tmp_path / "merged", None, "out", limit=2))[0].label.field == Tags((), 2)


@pytest.mark.parametrize("options", [{}, {"encode_type": "jpg"}])
def test_raw_records_reach_the_output_as_pixels(made, tmp_path, monkeypatch, options):
    source, seen = made.dataset("lmdb"), tmp_path / "seen"
    convert_imageset(Job(*made.images[:2], tmp_path / "direct", workers=1, **options))
    seen.touch()

    def noted(name, original):
        def call(first, *rest):
            with open(seen, "a") as file:  # The workers are forked, and so note their calls too.
                print(name, first if isinstance(first, str) else "", file=file)
            return original(first, *rest)

        return call

    for name in ("imencode", "imdecode"):
        monkeypatch.setattr(cv2, name, noted(name, getattr(cv2, name)))
    entries, root = load(Job(source, None, "out"))
    for row in entries.rows(np.arange(COUNT, dtype=np.uint32), 0):
        assert same(root.read(row), made.rgb[row.number][:, :, ::-1])
    job = Job(source, None, tmp_path / "again", workers=1, **options)
    assert convert_imageset(job).bytes_read == sum(rgb.size for rgb in made.rgb)
    assert set(seen.read_text().splitlines()) <= {"imencode .jpg"}
    assert records(tmp_path / "again") == records(tmp_path / "direct")
