import gzip
import io
import os
import shutil
import unicodedata

import pytest
from listing import labels_of, numbers_of, pairs, rows
from support import Datum, cli, records

from convert import Job, convert_imageset
from convert.errors import ConvertError
from convert.labels.classes import read_classes
from convert.run.source import load

LITTER = [
    *(".DS_Store", "cat/._1.jpg", "cat/Thumbs.db", "cat/desktop.ini", "cat/1.jpg:Zone.Identifier"),
    *("__MACOSX/cat/1.jpg", ".ipynb_checkpoints/1.jpg", "cat/@eaDir/1.jpg/thumb.jpg"),
]


@pytest.fixture
def folder(tmp_path):
    def entries(names, classes=None, **settings):
        for name in names:
            (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "set" / name).touch()
        if classes:
            settings["classes"] = tmp_path / "classes.txt"
            settings["classes"].write_text(classes)
        return load(Job(tmp_path / "set", None, tmp_path / "out", **settings))[0]

    return entries


def test_classes_are_numbered_in_sorted_order_without_litter(folder, caplog):
    entries = folder(["dog/b.png", "dog/a", "cat/1.jpg", "Zebra/1.JPEG", *LITTER])
    assert pairs(entries) == [("Zebra/1.JPEG", 0), ("cat/1.jpg", 1), ("dog/a", 2), ("dog/b.png", 2)]
    assert entries.classes == ("Zebra", "cat", "dog")
    assert not caplog.messages


def test_a_nested_class_is_named_by_its_path(folder):
    classes = ("a/airfield", "a/arena/hockey", "a/arena/rodeo", "b/field", "b/field/wild")
    assert folder([f"{name}/1.jpg" for name in classes]).classes == classes


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_the_folder_around_an_archive_names_no_class(folder, tmp_path, kind):
    plain = folder(["cat/1.jpg", "dog/old/2.jpg", ".DS_Store"])
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "set")
    entries, _ = load(Job(archive, None, "out"))
    assert pairs(entries) == [("set/cat/1.jpg", 0), ("set/dog/old/2.jpg", 1)]
    assert entries.classes == plain.classes


def test_what_is_left_out_is_said(folder, caplog):
    entries = folder(["cat/1.jpg", "cat/1.xml", "docs/README", "preview.jpg"])
    assert (pairs(entries), entries.classes) == ([("cat/1.jpg", 0), ("preview.jpg", -1)], ("cat",))
    assert "ignored 2 files that are not images, such as cat/1.xml" in caplog.text
    assert "outside the class folders" in rows(entries)[1].fault


def test_a_flat_folder_has_no_labels(folder):
    entries = folder(["b.jpg", "a.jpg"])
    assert pairs(entries) == [("a.jpg", 0), ("b.jpg", 0)]
    assert (entries.label, entries.classes) == (None, ())


@pytest.mark.parametrize("above", ["", "data/"])
def test_splits_are_classes_only_if_they_are_listed(folder, above):
    names = [f"{above}{split}/cat/1.jpg" for split in ("Train", "extra", "val")]
    assert folder(names).classes == ("cat",)
    assert len(folder(names, f"{above}Train\n{above}extra\n{above}val").classes) == 3


def test_a_folder_without_images_is_refused(folder):
    with pytest.raises(ConvertError, match="set holds no images"):
        folder(LITTER)


def test_classes_fix_the_numbers_and_take_in_the_folders_below_them(folder):
    decomposed = unicodedata.normalize("NFD", "bär/1.jpg")
    entries = folder(["cat/images/1.jpg", decomposed], "dog\ncat\nbär\n", multi_label=True)
    assert pairs(entries) == [("cat/images/1.jpg", 1), (decomposed, 2)]
    assert (entries.classes, numbers_of(entries)) == (("dog", "cat", "bär"), [[1], [2]])


def test_a_folder_that_is_no_listed_class_is_refused(folder):
    with pytest.raises(ConvertError, match=r"set/cats/: the class 'cats' .* Did you mean 'cat'\?"):
        folder(["cats/1.jpg"], "dog\ncat\n")


@pytest.mark.parametrize(
    ("saved", "names"),
    [
        ("dog\r\n\r\n tabby cat \r\n".encode("utf-16"), ("dog", "tabby cat")),
        (b"/a/airfield 0\n/a/arena/hockey 1", ("a/airfield", "a/arena/hockey")),
        (b'id,name\n1,"cat, tabby"\n0,dog\n', ("dog", "cat, tabby")),
        (b"n01440764 tench, Tinca tinca\nn01443537 goldfish\n", ("n01440764", "n01443537")),
        (b"grade 1\ngrade 0\n", ("grade 1", "grade 0")),
        (b"other\ngrade 0\nlevel 2\n", ("other", "grade 0", "level 2")),
        (b"10\n2\n", ("10", "2")),
        (b"tench, Tinca tinca\nBoeing, 747\n", ("tench, Tinca tinca", "Boeing, 747")),
        (b"0,tench, Tinca tinca\n1,cat\n", ("tench, Tinca tinca", "cat")),
        (b"# pets\ndog\ncat\n", ("dog", "cat")),
        (b"dog;;\ncat;;\n", ("dog", "cat")),
        (b'"id","name"\n"1","cat"\n"0","dog"\n', ("dog", "cat")),
        (b"sep=;\nPets;\n\nname;id;\ndog;0.0;\ncat;1.0;\n", ("dog", "cat")),
        (b"id,colour,class name\n0,red,dog\n1,blue,cat\n", ("dog", "cat")),
    ],
)
def test_the_forms_of_a_classes_file(saved, names):
    assert read_classes(io.BytesIO(saved), "C").names == names


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"\n", "C: it names no"),
        (b"a\nb\na\n", "C:3: .*'a' is on line 1 too"),
        (b"id,name\n2,cat\n3,dog\n", "C: no class has the number 0"),
        (b"cat\t0\ndog\t2\n", "C: no class has the number 1"),
    ],
)
def test_a_wrong_classes_file(saved, message):
    with pytest.raises(ConvertError, match=message):
        read_classes(io.BytesIO(saved), "C")


@pytest.mark.parametrize("saved", [b"class_name\ncat", b"id name\n1 cat\n2 dog"])
def test_a_heading_is_no_class(saved):
    with pytest.raises(ConvertError, match=r"C:1: .* looks like a heading"):
        read_classes(io.BytesIO(saved), "C")


def test_a_number_that_may_be_part_of_a_name_gets_a_warning(caplog):
    assert read_classes(io.BytesIO(b"1 cat\n2 dog"), "C").names == ("1 cat", "2 dog")
    assert "C:1: '1 cat' is read as the name of class 0" in caplog.text


@pytest.mark.parametrize(
    ("root", "listed", "message"),
    [
        (".", b"3 a.png\n", "L:1: .*Put each label after its name"),
        (".", gzip.compress(b"a.png 3\n"), "L:1: .*unpack it first"),
        ("a.png", b"b.png 3\n", "ROOT must be a folder, a tar or a zip"),
        ("a.png", b"", "ROOT must be a folder, a tar or a zip"),
    ],
    ids=["label first", "compressed", "a file with a list", "a file alone"],
)
def test_a_common_slip_is_refused_with_its_cause(tmp_path, root, listed, message):
    (tmp_path / "a.png").touch()
    (tmp_path / "L").write_bytes(listed)
    with pytest.raises(ConvertError, match=message):
        convert_imageset(Job(tmp_path / root, tmp_path / "L" if listed else None, tmp_path / "db"))


def test_the_command_converts_class_folders_and_its_output_is_none_of_them(photos):
    words = ["imageset", "--workers=1", "--resize=8", "--resume", ".", "out"]
    cli(*words, cwd=photos.root)
    assert "warning" not in cli(*words, cwd=photos.root).stderr
    stored = [(k[9:].decode(), Datum.FromString(v).label) for k, v in records(photos.root / "out")]
    assert stored == sorted(zip(photos.names, photos.labels, strict=True))
    assert (photos.root / "out/labels.txt").read_text() == "c0\nc1\nc2\n"


@pytest.mark.parametrize(
    "names",
    [("0 cat", "1 dog"), ("cat 1", "dog 0"), ('"q"', "# x"), ("class", "n01440764 tench")],
    ids=str,
)
def test_an_outputs_own_labels_number_the_next_set_alike(photos, tmp_path, caplog, names):
    for split, some in (("train", names), ("val", names[1:])):
        for name in some:
            shutil.copytree(photos.root / "c0", tmp_path / split / name)
    convert_imageset(Job(tmp_path / "train", None, tmp_path / "db", resize=4, shuffle=True))
    caplog.clear()
    classes = tmp_path / "db/labels.txt"
    entries, _ = load(Job(tmp_path / "val", None, tmp_path / "out", classes=classes))
    assert (entries.classes, set(labels_of(entries)), caplog.messages) == (names, {1}, [])
    classes.write_text(f"edited\nin\n{names[1]}.\n")
    with pytest.raises(ConvertError, match="is not in"):
        load(Job(tmp_path / "val", None, tmp_path / "out", classes=classes))


def test_folders_that_are_all_numerals_sort_as_numbers(folder):
    names = [f"{number}/a.png" for number in range(11)]
    assert pairs(folder(names)) == list(zip(names, range(11), strict=True))
    assert folder(["x/a.png"]).classes[:3] == ("0", "1", "10")


def test_an_empty_class_folder_is_mentioned(folder, caplog):
    assert folder(["ant/1.jpg", "cat/1.jpg", "bee/.DS_Store"]).classes == ("ant", "bee", "cat")
    assert "set/bee/ is empty, so class 1 has no images" in caplog.text


@pytest.mark.parametrize(
    "saved", ["1 wren\n2 owl\n", "wren 1\nowl 2\n", "id,name\n2,owl\n1,wren\n"]
)
def test_classes_may_be_numbered_from_one(folder, caplog, saved):
    entries = folder(["owl/a.jpg", "wren/b.jpg"], saved)
    assert pairs(entries) == [("wren/b.jpg", 0), ("owl/a.jpg", 1)]
    assert (entries.classes, len(caplog.messages)) == (("wren", "owl"), 1)


def test_numbers_in_a_list_follow_a_table_of_classes_from_one(tmp_path):
    (tmp_path / "C").write_text("1,wren\n2,owl\n")
    (tmp_path / "L").write_text("a.jpg 2\nb.jpg 1\nc.jpg 1\n")
    entries, _ = load(Job(tmp_path, tmp_path / "L", "out", classes=tmp_path / "C"))
    assert [entries.classes[label] for label in labels_of(entries)] == ["owl", "wren", "wren"]


def test_tiny_imagenets_validation_list_takes_the_training_numbers(folder, tmp_path):
    train = folder([f"{name}/images/1.JPEG" for name in ("ant", "bee", "cat")], "ant\nbee\ncat")
    (tmp_path / "C").write_text("\n".join(train.classes))
    (tmp_path / "L").write_text("v0.JPEG\tcat\t0\t3\t20\t22\nv1.JPEG\tant\t5\t5\t17\t19\n")
    job = Job(tmp_path, tmp_path / "L", "out", classes=tmp_path / "C", label_column=2)
    assert labels_of(load(job)[0]) == [2, 0]


@pytest.mark.parametrize(
    ("root", "name", "message"),
    [
        ("", "~/a.png", "A ~ in a list is not expanded"),
        ("sett", "cat/a.png", "there is no folder .*sett"),
        ("set", "a.png", "names fit if ROOT is .*set/cat"),
        ("set/cat", "cat/a.png", r"names fit if ROOT is .*set\.$"),
        ("set", "cat/a.jpg", r"There is a file cat/a\.png"),
    ],
)
def test_missing_files_are_blamed_on_the_real_cause(folder, tmp_path, root, name, message):
    folder(["cat/a.png"])
    (tmp_path / "L").write_text(f"{name} 0\n")
    entries, source = load(Job(root and tmp_path / root, tmp_path / "L", "out"))
    with pytest.raises(ConvertError, match=message):
        source.check(entries)


def test_a_file_in_a_class_folder_has_no_line_number(folder, tmp_path):
    assert folder(["cat/a.png", "dog/b.png"]).where(1) == str(tmp_path / "set")
    with pytest.raises(ConvertError, match=r"set: cat/a\.png: the file is empty"):
        convert_imageset(Job(tmp_path / "set", None, tmp_path / "db", on_error="stop", workers=1))


@pytest.mark.parametrize("packed", [False, True])
def test_a_class_folder_in_an_unknown_encoding_is_refused(tmp_path, packed):
    (inside := tmp_path / "top" / os.fsdecode("狗".encode("gbk"))).mkdir(parents=True)
    (tmp_path / "top/dog").mkdir()
    for folder in (inside, tmp_path / "top/dog"):
        (folder / "a.jpg").touch()
    root = tmp_path / "top"
    with pytest.raises(ConvertError, match="name is not UTF-8"):
        load(Job(shutil.make_archive(root, "tar", root) if packed else root, None, "out"))


def test_an_unpacked_webdataset_is_not_read_without_its_labels(tmp_path):
    for name in ("0.jpg", "0.cls"):
        (tmp_path / name).touch()
    with pytest.raises(ConvertError, match=r"a WebDataset's labels, such as 0\.cls"):
        load(Job(tmp_path, None, "out"))


def test_a_folder_name_that_is_not_utf8(folder):
    entries = folder([os.fsdecode(b"b\xe4r/1.jpg")])
    assert (entries.name(0), entries.classes) == (b"b\xe4r/1.jpg", ("bär",))
