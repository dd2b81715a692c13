"""A table that may mean two things stops the run, and the flag that it names settles that."""

import json
from dataclasses import replace

import pytest
from listing import numbers_of
from PIL import Image

from convert import Job, convert_imageset
from convert.errors import ConvertError
from convert.run.source import load

SPLIT = {"split": {"train": 0.5, "val": 0.5}}
CORNERS = {"box_columns": list("abcd")}


@pytest.fixture
def read(tmp_path):
    def entries(content, **options):
        for name in "abcd":
            (tmp_path / f"{name}.jpg").touch()
        (tmp_path / "L").write_text(content.replace(" / ", "\n") + "\n")
        return load(Job(tmp_path, tmp_path / "L", "out", to="webdataset", **options))[0]

    return entries


@pytest.mark.parametrize(
    ("table", "options", "message", "answer", "classes"),
    [
        ("file,label / a.jpg,a|b / b.jpg,a", {}, "--tags '[|]'", {"tags": "|"}, ("a", "b")),
        ("file,y / a.jpg,a|b", {}, "--label-column y", {"label_column": "y"}, ("a|b",)),
        (
            "file,camera_class,species / a.jpg,slr,owl",
            {},
            "camera_class, species.*--label-column",
            {"label_column": "species"},
            ("owl",),
        ),
        ("file,text / a.jpg,A kite / b.jpg,A kite", {}, "--keep text", {"keep": "text"}, ()),
        (
            "file,label,x,y,w,h / a.jpg,owl,1,2,30,40",
            {"box_columns": list("xywh")},
            "w, h are a size.*--box-format",
            {"box_format": "xywh"},
            ("owl",),
        ),
        (
            "file,label,a,b,c,d / a.jpg,owl,30,40,5,5",
            CORNERS,
            "L:2: .*--box-format xywh",
            {"box_format": "xywh"},
            ("owl",),
        ),
        (
            "file,label,a,b,c,d / a.jpg,owl,30,40,5,5",
            CORNERS,
            "the same with xyxy",
            {"box_format": "xyxy"},
            ("owl",),
        ),
    ],
)
def test_the_flag_that_a_stop_names_settles_it(read, table, options, message, answer, classes):
    with pytest.raises(ConvertError, match=message):
        read(table, **options)
    assert read(table, **options, **answer).classes == classes


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("file,label / a.jpg,owl / b.jpg,cat / ./a.jpg,cat", {}, "L:4: .* label on line 2"),
        ("file,label / a.jpg,0 / a.jpg,1", {}, "L:3: .* label on line 2"),
        ("file,tags / a.jpg,owl / a.jpg,cat", {"tags": "|"}, "L:3: .* label on line 2"),
        ("file,label / a.jpg,owl / b.jpg,NaN", {}, "L:3: this image has no label"),
        ("file,label / a.jpg,nan / b.jpg,1", {}, "L:3: .* 1 label, but .* line 2 has no label"),
        (
            "file,label,x1,y1,x2,y2,set / a.jpg,owl,1,1,5,5,train / a.jpg,owl,1,1,6,6,val",
            {"split_column": "set"},
            "L:3: a.jpg has another set on line 2",
        ),
        ("<annotations><meta/><image/></annotations>", {}, "CVAT's own format"),
    ],
)
def test_a_contradiction_is_refused_with_its_lines(read, table, options, message):
    with pytest.raises(ConvertError, match=message):
        read(table, **options)


@pytest.mark.parametrize(
    "names",
    [
        ["red fox", "red wolf", "grey fox", "grey wolf"],
        ["a/abbey", "a/arena", "b/abbey", "b/abbey"],
        ["Nan", "None", "NA"],
        ["great white shark", "tiger shark"],
    ],
)
def test_ordinary_names_are_classes(read, names, caplog):
    body = (f"{file}.jpg,{name}" for file, name in zip("abcd", names, strict=False))
    entries = read(" / ".join(["file,species", *body]))
    assert (entries.classes, entries.classes_inferred) == (tuple(sorted({*names})), True)
    assert not caplog.messages


def test_nan_is_no_tag_and_no_box(read):
    assert numbers_of(read("file,tags / a.jpg,owl / b.jpg,NaN", tags="|")) == [[1], [0]]
    entries = read("file,label,x1,y1,x2,y2 / a.jpg,owl,1,1,5,5 / b.jpg,NaN,NaN,NaN,NaN,NaN")
    assert (entries.classes, entries.faults) == (("owl",), None)


def test_a_rotated_box_in_a_table_is_a_skip(read):
    entries = read("file,label,x1,y1,x2,y2,angle / a.jpg,owl,1,1,5,5,0 / b.jpg,owl,1,1,5,5,30")
    assert entries.faults.mask.tolist() == [False, True]


def test_beside_kept_columns_only_a_title_makes_a_label(read):
    assert not read("file,caption,remarks / a.jpg,A kite,checked", keep="caption").label
    assert read("file,caption,class / a.jpg,A kite,toy", keep="caption").classes == ("toy",)


@pytest.mark.parametrize("title", ["patient_id", "Subject", "StudyInstanceUID", "video_name"])
@pytest.mark.parametrize("box", ["", ",x1,y1,x2,y2"])
def test_a_split_stops_for_a_column_of_groups(read, title, box):
    edges = box and ",1,1,5,5"
    body = (f"{file}.jpg,owl,{group}{edges}" for file, group in zip("abc", "ppq", strict=True))
    table = " / ".join([f"file,label,{title}{box}", *body])
    with pytest.raises(ConvertError, match=f"--group-column {title}.*--group-column file"):
        read(table, **SPLIT)
    assert read(table, group_column=title, **SPLIT).groups.text(1) == b"p"
    assert read(table, group_column="file", **SPLIT).groups is None
    assert len(read(table)) == 3


@pytest.mark.parametrize(
    ("title", "cells"), [("patient_id", "pqr"), ("patient_age", "556"), ("study", "ppp")]
)
def test_a_column_that_groups_nothing_stops_no_split(read, title, cells):
    body = (f"{file}.jpg,owl,{cell}" for file, cell in zip("abc", cells, strict=True))
    assert len(read(" / ".join([f"file,label,{title}", *body]), **SPLIT)) == 3


@pytest.mark.parametrize("box", [{}, {"bbox": [1, 1, 5, 5]}])
def test_a_split_of_coco_stops_for_its_videos(read, box):
    images = [{"id": n, "file_name": f"{'abc'[n]}.jpg", "video_id": n // 2} for n in range(3)]
    annotations = [{"image_id": n, "category_id": 1, **box} for n in range(3)]
    categories = [{"id": 1, "name": "owl"}]
    saved = json.dumps({"images": images, "annotations": annotations, "categories": categories})
    with pytest.raises(ConvertError, match=r"--group-column video_id.*--group-column file_name"):
        read(saved, **SPLIT)
    assert read(saved, group_column="video_id", **SPLIT).groups.text(2) == b"1"
    assert read(saved, group_column="file_name", **SPLIT).groups is None


def test_a_split_of_a_dataset_stops_for_its_patients(tmp_path):
    for shade, name in enumerate("abc"):
        Image.new("RGB", (8, 8), shade).save(tmp_path / f"{name}.png")
    (tmp_path / "L").write_text("file,patient\na.png,p\nb.png,p\nc.png,q\n")
    whole = tmp_path / "whole"
    convert_imageset(Job(tmp_path, tmp_path / "L", whole, to="webdataset", keep="patient"))
    job = Job(whole, None, tmp_path / "out", to="webdataset", **SPLIT)
    with pytest.raises(ConvertError, match="--group-column patient"):
        load(job)
    assert load(replace(job, group_column="patient"))[0].groups.text(2) == b"q"
