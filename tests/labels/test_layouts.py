"""What lies around the images: other splits, archives, and files without a label."""

import csv
import io
import re
import shlex
import shutil
import tarfile

import cv2
import numpy as np
import pytest
from listing import annotations_of, labels_of, pairs, rows

from convert import Job, convert_imageset, open_dataset
from convert.errors import ConvertError
from convert.labels.files.left_out import without_left_out
from convert.run.source import load

JPEG = cv2.imencode(".jpg", np.zeros((8, 8, 3), np.uint8))[1].tobytes()
BOX = b"0 .5 .5 .5 .5"


def make(top, *names, **contents):
    for name in names:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            (top / name).mkdir()
        else:
            (top / name).write_bytes(contents.get(name.rpartition(".")[2], JPEG))
    return top


def read(root, listed=None, **options):
    return load(Job(root, listed, "out", to="webdataset", **options))[0]


def skips(entries):
    return {row.name.decode(): row.fault for row in rows(entries) if row.fault}


@pytest.fixture(params=["folder", "zip", "tar", "URL"])
def place(request, tmp_path):
    """The location of a folder under tmp_path/set, on each kind of storage."""

    def locate(name):
        if request.param == "URL":
            pytest.importorskip("fsspec", reason='needs pip install ".[s3]"')
            return f"file://{tmp_path}/set/{name}"
        if request.param == "folder":
            return f"{tmp_path}/set/{name}"
        return f"{shutil.make_archive(tmp_path / 'all', request.param, tmp_path / 'set')}/{name}"

    return locate


@pytest.mark.parametrize("above", ["", "a/"])
def test_val_is_numbered_as_its_train_or_stops(tmp_path, place, above):
    train = [f"train/{above}{name}/1.jpg" for name in ("ant", "bee", "cat")]
    make(tmp_path / "set", *train, f"val/{above}ant/1.jpg", f"val/{above}cat/1.jpg")
    with pytest.raises(ConvertError, match=f"1 would be '{above}cat' .* but '{above}bee'") as stop:
        read(place("val"))
    (classes,) = shlex.split(re.search("Add --classes (.*)[.]$", str(stop.value))[1])
    assert labels_of(read(place("val"), classes=classes)) == [0, 2]
    assert not read(place("train")).classes_inferred


@pytest.mark.parametrize("val", [["ant", "bee"], ["ant"], ["emu", "fox"], ["images"]])
def test_a_val_that_cannot_be_mistaken_goes_on(tmp_path, val):
    make(tmp_path, "train/ant/1.jpg", "train/bee/1.jpg", *(f"val/{name}/1.jpg" for name in val))
    assert read(tmp_path / "val").classes == tuple(val)


def test_a_class_that_train_lacks_needs_a_file(tmp_path):
    make(tmp_path, "train/bee/1.jpg", "Test/ant/1.jpg", "Test/bee/1.jpg")
    with pytest.raises(ConvertError, match="List the classes of both in a file"):
        read(tmp_path / "Test")


@pytest.mark.parametrize("kind", [None, "zip", "gztar"])
def test_an_empty_folder_takes_its_number_where_a_class_would_stand(tmp_path, kind):
    empty = "a/bee/", "b/.gitkeep", "a/ant/tmp/", "notes/a.csv", "notes/old/", ".git/x/"
    root = make(tmp_path / "set", "a/ant/1.jpg", "c/1.jpg", *empty)
    entries = read(shutil.make_archive(root, kind, tmp_path, "set") if kind else root)
    assert (entries.classes, labels_of(entries)) == (("a/ant", "a/bee", "b", "c"), [0, 3])


def test_a_folder_for_the_output_is_no_class(tmp_path):
    root = make(tmp_path, "cat/1.jpg", "dog/1.jpg", "built/", "a_log/")
    job = Job(root, None, root / "built/out", report=root / "a_log/report.json")
    assert load(job)[0].classes == ("cat", "dog")


def test_images_beside_a_folder_are_skips_and_too_many_stop_the_run(tmp_path):
    root, out = make(tmp_path / "set", "thumbs/1.jpg"), tmp_path / "out"
    before = read(root).fingerprint()
    make(root, *(f"{n}.jpg" for n in range(20)))
    assert without_left_out(read(root)).fingerprint() == before
    with pytest.raises(ConvertError, match="outside the class folders"):
        convert_imageset(Job(root, None, out, workers=1))
    convert_imageset(Job(root, None, out, workers=1, max_skipped=20))
    assert len(open_dataset(out)) == 1
    with open(out / "skipped.tsv") as file:
        assert [row["label"] for row in csv.DictReader(file, delimiter="\t")] == [""] * 20


def test_skipped_rows_without_a_label_are_skipped_again(tmp_path):
    listed = tmp_path / "skipped.tsv"
    listed.write_text("name\tlabel\tline\treason\na.jpg\t\t1\tx\nb.jpg\t3\t2\tx\n")
    entries = read(make(tmp_path, "a.jpg", "b.jpg"), listed)
    assert (pairs(entries), list(skips(entries))) == ([("a.jpg", -1), ("b.jpg", 3)], ["a.jpg"])


@pytest.mark.parametrize("inner", ["dog.zip", "cat/more.tar.gz", "dog.tar.xz"])
def test_an_archive_in_an_archive_stops_or_is_a_skip(tmp_path, inner):
    archive = shutil.make_archive(
        tmp_path / "all", "tar", make(tmp_path / "set", "cat/1.jpg", "cat/2.jpg", inner)
    )
    with pytest.raises(ConvertError, match=f"such as {inner}.*--max-skipped 1"):
        read(archive)
    assert list(skips(read(archive, max_skipped=1))) == [inner]


def test_the_download_beside_its_unpacked_folders_is_no_skip(tmp_path):
    assert not read(make(tmp_path, "cat/1.jpg", "cat.tar", "pets.zip")).faults


@pytest.mark.parametrize("ending", ["json", "txt"])
def test_labels_that_begin_late_in_a_shard_stop_the_run(tmp_path, ending):
    with tarfile.open(tmp_path / "shard.tar", "w") as tar:
        for name in [*(f"{n}.jpg" for n in range(9)), f"8.{ending}"]:
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(ConvertError, match=f"such as 8.{ending}, but its first images"):
        read(tmp_path / "shard.tar")


def test_images_outside_the_splits_of_data_yaml_are_skips(tmp_path, caplog):
    files = (f"{s}/{n}" for s in ("train", "valid") for n in ("images/a.jpg", "labels/a.txt"))
    yaml = b"names: [a]\ntrain: train/images\nval: val/images\ntest: test/images"
    entries = read(make(tmp_path, *files, "data.yaml", txt=BOX, yaml=yaml))
    assert list(skips(entries)) == ["valid/images/a.jpg"]
    assert len(entries.folds) == len(entries.label.frames) == 2
    assert "has no images for val: val/images, test: test/images" in caplog.text


def test_a_missing_label_file_is_background_only_among_labelled_images(tmp_path):
    images = (f"images/{name}.jpg" for name in ("a/1", "a/2", "a/3", "b/4", "backgrounds/5"))
    entries = read(make(tmp_path, *images, "labels/a/1.txt", "labels/a/3.jpg.txt", txt=BOX))
    assert list(skips(entries)) == ["images/a/3.jpg", "images/b/4.jpg"]


def test_an_image_without_an_xml_file_is_a_skip(tmp_path, place):
    corners = "<xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax>"
    xml = f"<annotation><object><name>a</name><bndbox>{corners}</bndbox></object></annotation>"
    make(tmp_path / "set/voc", "JPEGImages/1.jpg", "JPEGImages/2.jpg", "SegmentationClass/1.png")
    labels = make(tmp_path / "set/voc/Annotations", "1.xml", xml=xml.encode())
    assert list(skips(read(place("voc"), labels))) == ["JPEGImages/2.jpg"]
    with pytest.raises(ConvertError, match="Pascal VOC set"):
        read(place("voc"))


def test_darknets_layout_is_a_yolo_set(tmp_path):
    files = "obj.names", "obj_train_data/1.PNG", "obj_train_data/1.txt"
    entries = read(make(tmp_path, *files, txt=BOX, names=b"ball"))
    assert annotations_of(entries)[0].rects == (("ball", 0.25, 0.25, 0.5, 0.5, ()),)


@pytest.mark.parametrize("start", ["/data/upload/3/", "..\\..\\media\\"])
def test_paths_from_another_machine_are_shown_beside_the_file(tmp_path, start):
    root = make(tmp_path / "images", "a.jpg")
    (tmp_path / "L").write_text(f"file,label\n{start}a.jpg,cat\n")
    with pytest.raises(ConvertError, match=re.escape(f"a file {root}/a.jpg. If that is the image")):
        convert_imageset(Job(root, tmp_path / "L", tmp_path / "out"))


def test_a_table_as_root_is_called_a_file(tmp_path):
    with pytest.raises(ConvertError, match="If it is the LIST, give the folder"):
        read(make(tmp_path, "a.jsonl", jsonl=b"{}") / "a.jsonl", keep="text")
