"""Whatever we write reads back the same, and our own output is never taken for input."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Datum, cli, make_set, manifest, needs_leveldb, records, write_list

import convert
from convert import Job
from convert.catalog import FORMATS
from convert.errors import without_doubts

PIECES = [*' \t\r\n"#,;|=-./\\[{<01', "\ufeff", "\x1a", "é", "\udcff", "a", "name", "Total", ".jpg"]
NAME = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
FILE_NAME = NAME.map(lambda name: name.replace("/", "_")).filter(lambda name: name[0] != ".")
FOLDER_NAME = FILE_NAME.filter(lambda name: "\udcff" not in name)  # A class must be text.


def make(*paths, **options):
    return convert.convert_imageset(Job(*paths, workers=1, resize=4, **options))


def labels(dataset):
    return [label for _, label in convert.open_dataset(dataset)]


@pytest.mark.parametrize("first", list(FORMATS))
def test_the_first_of_several_labels_stays_the_datums(photos, tmp_path, first):
    if first == "leveldb":
        needs_leveldb()
    write_list(photos.list, photos.names[:2], ["2 0.25", "5 1"])
    make(photos.root, photos.list, tmp_path / "first", to=first, multi_label=True)
    make(tmp_path / "first", None, tmp_path / "second", multi_label=True)
    assert manifest(tmp_path / "second")["class_counts"] == {"2": 1, "5": 1}


def test_a_datums_label_stays_exact_where_its_floats_are_rounded(photos, tmp_path):
    write_list(photos.list, photos.names[:2], [f"{2**24 + 1} 0.25", "5 1"])
    with without_doubts():  # An older release stored such labels.
        make(photos.root, photos.list, tmp_path / "first", multi_label=True)
    make(tmp_path / "first", None, tmp_path / "second")
    assert [Datum.FromString(v).label for _, v in records(tmp_path / "second")] == [2**24 + 1, 5]


@settings(max_examples=15)
@given(st.lists(FILE_NAME, min_size=1, max_size=12, unique=True))
def test_skipped_tsv_lists_any_names(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("skipped")
    image = next(make_set(folder, 1).root.glob("*/*"))
    files = [folder / "flat" / name for name in names]
    shutil.copytree(image.parent, folder / "flat")
    for file in files:
        file.write_text("bad")
    assert make(folder / "flat", None, folder / "db", max_skipped=12).skipped == len(names)
    for file in files:
        shutil.copy(image, file)
    repaired = make(folder / "flat", folder / "db/skipped.tsv", folder / "again")
    assert (repaired.written, repaired.skipped) == (len(names), 0)


def test_the_first_releases_skipped_tsv_with_a_bare_carriage_return(photos, tmp_path):
    shutil.copy(photos.root / photos.names[0], photos.root / "c\rd.jpg")
    photos.list.write_bytes(b"name\tlabel\tline\treason\nc\rd.jpg\t3\t1\tgone\n")
    make(photos.root, photos.list, tmp_path / "db")
    assert labels(tmp_path / "db") == [3]


@pytest.mark.exhaustive
@settings(max_examples=10)
@given(st.lists(st.tuples(FOLDER_NAME, FILE_NAME), min_size=2, max_size=6), st.booleans())
def test_folders_are_classes_and_exports_command_brings_them_back(tmp_path_factory, files, several):
    folder = tmp_path_factory.mktemp("export")
    image = next(make_set(folder, 1).root.glob("*/*"))
    for parts in files:
        (path := Path(folder, "tree", *parts)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, path)
    make(folder / "tree", None, folder / "db", multi_label=several)
    assert len(set(manifest(folder / "db")["classes"])) == len(dict(files))
    words = shlex.split(cli("export", "--workers=1", folder / "db", folder / "files").stdout)
    cli(*words[1:], "--workers=1")
    assert str(labels(words[-1])) == str(labels(folder / "db"))
    classes = [" ".join(name.splitlines()) for name in manifest(folder / "db")["classes"]]
    assert manifest(words[-1])["classes"] in (classes, manifest(folder / "db")["classes"])


def test_a_class_that_looks_like_a_comment(photos, tmp_path):
    rows = zip(photos.names, ["# 1", "cat", "/dog"], strict=False)
    photos.list.write_text("file,label\n" + "".join(f"{name},{label}\n" for name, label in rows))
    make(photos.root, photos.list, tmp_path / "db")
    words = shlex.split(cli("export", tmp_path / "db", tmp_path / "files").stdout)
    cli(*words[1:])
    for field in ("classes", "checksum"):
        assert manifest(words[-1])[field] == manifest(tmp_path / "db")[field]
    assert json.loads((tmp_path / "files/labels.json").read_text()) == ["# 1", "/dog", "cat"]


def test_folders_that_differ_in_a_space_are_two_classes_with_a_warning(photos, tmp_path):
    (photos.root / "c1").rename(photos.root / "c0 ")
    result = make(photos.root, None, tmp_path / "db", shuffle=True)
    assert "'c0' and 'c0 ' count as two classes" in result.warnings[0]
    make(photos.root, None, tmp_path / "again", classes=tmp_path / "db/labels.txt")
    assert labels(tmp_path / "again") == [0] * 4 + [1] * 4 + [2] * 4


@pytest.mark.parametrize("flat", [False, True])
def test_nothing_that_we_wrote_inside_root_is_input(photos, tmp_path, flat):
    root = photos.root / "c0" if flat else photos.root
    expected = make(root, None, tmp_path / "clean")
    for to in ("sframe", "nntrainer"):
        make(root, None, root / "sets" / to, to=to)
    make(root, None, root / "begun", shards=2, only_shard=0, read_order="disk", scratch=root)
    (root / "convert-0123456789abcdef/buckets").mkdir(parents=True)
    (root / "convert-0123456789abcdef/buckets/000000").write_text("left by a killed run")
    own = {"mean": root / "mean", "report": root / "report", "scratch": photos.root / "c0"}
    for _ in range(2):
        result = make(root, None, root / "out", resume=True, **own)
        assert (result.written, result.skipped) == (expected.written, 0)
        assert set(result.warnings) <= set(expected.warnings)
        assert records(root / "out") == records(tmp_path / "clean")


def test_a_tilde_is_the_home_folder(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    side = {"mean": "~/mean", "report": ["~/r.json"], "scratch": Path("~/s"), "read_order": "disk"}
    make("~/images", Path("~/list.txt"), "~/out", **side)
    convert.merge(["~/out"], "~/merged")
    cli("export", "~/merged", "~/files")
    cli("mean", "~/merged", "~/mean2")
    cli("inspect", "--sheet=~/sheet.png", "~/merged")
    assert (len(convert.open_dataset("~/merged")), os.listdir(here)) == (12, [])
    assert {"mean", "r.json", "files", "mean2", "sheet.png"} <= set(os.listdir(tmp_path))
