import shutil

import cv2
import pytest
from listing import annotations_of, rows
from support import photo

from convert import Job, convert_imageset
from convert.dataset.records import open_records
from convert.errors import ConvertError
from convert.labels.boxes.yolo_description import is_description
from convert.run.source import load

LAYOUTS = {
    "ultralytics": ("{kind}/{split}", "path: ../datasets/x\ntrain: images/train\nval: images/val"),
    "roboflow": ("{split}/{kind}", "train: ../train/images\nval: ../val/images\ntest:"),
    "another machine's": ("{split}/{kind}", "train: /content/x/train\nval: [C:\\x\\val\\images]"),
    "lists": ("{kind}/{split}", "train: train.txt\nval: val.txt"),
}
LABELS = {"train/a": "1 0.5 0.5 0.25 0.5\n", "train/b": "", "val/c": "0 .25 .25 .5 .5\r\n"}
BOXES = [[("no", 0.375, 0.25, 0.25, 0.5)], [], [("zebra", 0, 0, 0.5, 0.5)]]


def make(top, layout="roboflow", labels=LABELS, names="names:\n  0: zebra\n  1: no\n"):
    pattern, splits = LAYOUTS[layout]
    for name, content in labels.items():
        split, stem = name.split("/")
        images, texts = (top / pattern.format(kind=k, split=split) for k in ("images", "labels"))
        for folder in (images, texts):
            folder.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(images / f"{stem}.jpg"), cv2.resize(photo(1), (32, 24)))
        (texts / f"{stem}.txt").write_text(content)
        with open(top / f"{split}.txt", "a") as listed:
            listed.write(f"./{images.relative_to(top)}/{stem}.jpg\n")
    (top / "data.yaml").write_text(f"{splits}\n{names}")
    return top


def read(root, listed=None, **options):
    return load(Job(root, listed, "out", to="sframe", **options))[0]


def boxes(entries):
    return [[rect[:5] for rect in each.rects] for each in annotations_of(entries)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("given", ["with LIST", "alone", "zip", "URL"])
def test_data_yaml_gives_the_names_and_the_splits(tmp_path, layout, given, caplog):
    root = make(tmp_path / "x", layout)
    if given == "zip":
        root = shutil.make_archive(root, "zip", tmp_path, "x")
    if given == "URL":
        pytest.importorskip("fsspec", reason='needs pip install ".[s3]"')
        root = f"file://{root}"
    entries = read(root, root / "data.yaml" if given == "with LIST" else None)
    assert (entries.classes, boxes(entries)) == (("zebra", "no"), BOXES)
    assert [entries.folds.text(at) for at in range(3)] == [b"train", b"train", b"val"]
    assert not caplog.messages


@pytest.mark.parametrize("root", ["train", "train/images"])
def test_a_folder_of_labels_finds_the_names_above_it(tmp_path, root):
    entries = read(make(tmp_path) / root, tmp_path / "train/labels")
    assert (boxes(entries), entries.folds) == (BOXES[:2], None)


def test_without_names_the_classes_are_numbers_until_a_file_names_them(tmp_path, caplog):
    root = make(tmp_path) / "train"
    assert read(root).classes == ("0", "1")
    assert "Give one as --classes" in caplog.text
    (tmp_path / "C").write_text("zebra\nno\n")
    assert boxes(read(root, classes=tmp_path / "C")) == BOXES[:2]


def test_all_that_is_odd_is_said_and_costs_only_itself(tmp_path, caplog):
    odd = "0 .1 .2\n7 .5 .5 .1 .1\n0 50 50 10 10\n1 0 0 .5 .25 .25 1\n"
    root = make(tmp_path, labels=LABELS | {"train/a": odd})
    (root / "train/labels/b.txt").unlink()
    (root / "val/labels/gone.txt").write_text(LABELS["val/c"])
    assert boxes(read(root)) == [[("no", 0, 0, 0.5, 1)], *BOXES[1:]]
    assert ["a.txt:1: it needs" in row.fault for row in rows(read(root))] == [True, False, False]
    for said in ("outline", "labels/gone.txt", "images/b.jpg"):
        assert said in caplog.text


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("names: [a\n", r"data.yaml:\d: this is not valid YAML"),
        ("names: {1: a}", "number them from 0"),
        ("names: [a, a]", "a name of its own"),
    ],
)
def test_a_wrong_data_yaml_is_refused(tmp_path, names, message):
    with pytest.raises(ConvertError, match=message):
        read(make(tmp_path, names=names))


def test_a_set_is_refused_without_room_for_boxes_and_stored_in_pixels_with_it(tmp_path):
    root, out = make(tmp_path / "x"), tmp_path / "out"
    with pytest.raises(ConvertError, match=r"no place for boxes. Use --to .*webdataset"):
        convert_imageset(Job(root, None, out))
    convert_imageset(Job(root, None, out, to="webdataset", workers=1, shuffle=False))
    assert {split: len(own) for split, own in open_records(out).splits.items()} == {
        "train": 2,
        "val": 1,
    }
    assert boxes(read(out)) == [[("no", 12, 6, 8, 12)], [], [("zebra", 0, 0, 16, 12)]]


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("train: train.txt", "train.txt:2: this is binary data"),
        (r'train: "\ud800"', "train must be a path"),
        (r'names: ["\U00FFFFFF"]', "data.yaml: this is not valid YAML"),
        (r'names: ["\UFFFFFFFF"]', "data.yaml: this is not valid YAML"),
    ],
)
def test_what_cannot_be_a_name_is_refused(tmp_path, description, message):
    (make(tmp_path) / "data.yaml").write_text(description)
    (tmp_path / "train.txt").write_text("train/images/a.jpg\nb\0.jpg\n")
    with pytest.raises(ConvertError, match=message):
        read(tmp_path, tmp_path / "data.yaml")


def one_file(top, content, names="names: [a]\n"):
    (top / "images").mkdir(exist_ok=True)
    (top / "labels").mkdir(exist_ok=True)
    (top / "images/0.jpg").touch()
    (top / "labels/0.txt").write_text(content)
    (top / "data.yaml").write_text(names)
    return top


BOX = "0 .5 .5 .5 .25"
OUTLINE = "0 .25 .375 .75 .375 .5 .625"


@pytest.mark.parametrize(
    ("row", "task"),
    [
        (f"{BOX} .9 17", None),
        (f"{BOX} .5 .5 2 0 0 0", None),
        (f"{BOX} .5 .5 1 0 0 0 .4 .5 1", None),
        (OUTLINE, None),
        ("0 .25 .375 .75 .375 .75 .625 .25 .625", None),
        (f"{BOX} .9 1", "detect"),
        (f"{BOX} .4 .5 .6 .45", "detect"),
        (f"{BOX} .4 .5 .9 .6 .45 .9", "detect"),
        (f"{OUTLINE} .9", "segment"),
        (f"{OUTLINE} .9 17", "segment"),
    ],
)
def test_a_long_row_gives_its_box_or_asks_for_the_task(tmp_path, row, task):
    if task:
        with pytest.raises(ConvertError, match=f"0.txt:1: this row may be .*task: {task}"):
            read(one_file(tmp_path, row))
    (tmp_path / "classes.txt").write_text("a\n")
    one_file(tmp_path, row, f"task: {task}" if task else "names: [a]")
    for given in ([tmp_path], [tmp_path / "images", tmp_path / "labels"]):
        assert boxes(read(*given)) == [[("a", 0.25, 0.375, 0.5, 0.25)]]


def test_a_fifth_value_may_be_an_angle_until_the_task_is_given(tmp_path):
    with pytest.raises(ConvertError, match=r"0\.txt:1: a fifth value .*task: detect"):
        read(one_file(tmp_path, f"{BOX} .9"))
    root = one_file(tmp_path, f"{BOX} .9", "names: [a]\ntask: detect")
    assert boxes(read(root)) == [[("a", 0.25, 0.375, 0.5, 0.25)]]


def test_unnamed_classes_are_as_many_as_declared_and_not_too_many(tmp_path):
    assert read(one_file(tmp_path, BOX, "nc: 3")).classes == ("0", "1", "2")
    with pytest.raises(ConvertError, match=r"0\.txt: the class 999999 is past the limit"):
        read(one_file(tmp_path, "999999 .5 .5 .5 .5", ""))


def test_a_label_file_that_fits_two_images_is_refused(tmp_path):
    (one_file(tmp_path, BOX) / "images/0.png").touch()
    with pytest.raises(ConvertError, match=r"boxes of images/0\.jpg or of images/0\.png"):
        read(tmp_path)


def test_every_image_finds_its_label_file(tmp_path):
    one_file(tmp_path, BOX)
    pairs = {"1.mpo": "1.txt", "2.DNG": "2.TXT", "3.cr2": "3.txt", "e\u0301.jpg": "\xe9.txt"}
    for image, label in pairs.items():
        (tmp_path / "images" / image).touch()
        (tmp_path / "labels" / label).write_text(BOX)
    (tmp_path / "images/0.pp3").touch()
    for given in ([tmp_path], [tmp_path / "images", tmp_path / "labels"]):
        assert list(map(len, boxes(read(*given)))) == [1] * 5


def test_other_text_files_are_not_read(tmp_path):
    one_file(tmp_path, BOX)
    for name in ("log.txt", "labels/log.txt"):
        (tmp_path / name).write_bytes(b"\xff\xfe\0\xd8a\0")  # Reading it would be an error.
    for listed in (None, tmp_path / "data.yaml", tmp_path / "labels"):
        assert len(read(tmp_path, listed).label.labels) == 1


def test_a_signed_url_is_known_by_its_files_ending():
    assert is_description("https://host/data.yaml?sig=a.b")
    assert not is_description("https://host/list.txt?from=data.yaml")
    assert is_description("why?.yaml")


def test_label_files_that_are_links_in_an_archive_keep_their_boxes(tmp_path):
    (root := tmp_path / "x").mkdir()
    (one_file(root, BOX) / "images/1.jpg").touch()
    (root / "labels/1.txt").hardlink_to(root / "labels/0.txt")
    assert list(map(len, boxes(read(shutil.make_archive(root, "tar", root))))) == [1, 1]
