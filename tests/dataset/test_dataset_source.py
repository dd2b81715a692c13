import cv2
import pytest
from listing import labels_of
from readback import CLASSES, COUNT, boxes, raw_datum, same, values, write_lmdb
from readback import made as made
from support import Datum, cli, manifest, photo, records, skipped_rows

from convert import ConvertError, Job, convert_imageset
from convert.dataset.records import open_dataset
from convert.dataset.source import is_dataset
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
