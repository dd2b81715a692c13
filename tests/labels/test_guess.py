import csv
import datetime
import decimal
import io
import json
import logging
import re
import shlex
import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from listing import annotations_of, cells_of, labels_of, numbers_of, pairs, plan_of, resolved, rows

from convert import Job, convert_imageset
from convert.columns import BoxColumn, ScalarsBuilder
from convert.entries import NO_LABEL
from convert.errors import ConvertError
from convert.fields import Vector
from convert.options import as_flags
from convert.run.source import load

NAMES = ["a.jpg", "b.jpg", "c.jpg"]
RECORDS = [
    {
        "file": "a.jpg",
        "kind": "dog",
        "age": 3,
        "said": "A dog,\n asleep",
        "who": "007",
        "fold": "val",
    },
    {"file": "b.jpg", "kind": "cat", "age": None, "said": 'A "cat"', "who": "8", "fold": "train"},
    {"file": "c.jpg", "kind": "dog", "age": 12, "said": "Bär", "who": "007", "fold": "train"},
]


def as_csv(records, header=True, **dialect):
    saved = io.StringIO()
    writer = csv.DictWriter(saved, list(records[0]), **dialect)
    if header:
        writer.writeheader()
    writer.writerows(records)
    return saved.getvalue()


def as_parquet(records, metadata=None):
    arrow = pytest.importorskip("pyarrow", reason='needs pip install ".[parquet]"')
    from pyarrow import parquet

    saved = io.BytesIO()
    table = arrow.Table.from_pylist(records).replace_schema_metadata(metadata)
    parquet.write_table(table, saved, row_group_size=2)
    return saved.getvalue()


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


KINDS = {
    "csv": as_csv,
    "tsv in utf-16": lambda records: as_csv(records, delimiter="\t").encode("utf-16"),
    "json lines": as_lines,
    "json": json.dumps,
    "parquet": as_parquet,
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The entries of a list named L, under a real root."""
    monkeypatch.chdir(tmp_path)

    def read(content, files=NAMES, root="images", **options):
        for name in files:
            (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        if root == "URL":
            pytest.importorskip("fsspec", reason='needs pip install ".[s3]"')
            root = f"file://{tmp_path}/images"
        elif root != "images":
            shutil.make_archive("images", root.rpartition(".")[2], "images")
        (tmp_path / "L").write_bytes(content.encode() if isinstance(content, str) else content)
        return load(Job(root, "L", "out", **options))[0]

    return read


def cells(column):
    return [column.text(index).decode() for index in range(len(column))]


def boxes(entries):
    return [rect[:5] for each in annotations_of(entries) for rect in each.rects]


@pytest.mark.parametrize("kind", KINDS)
def test_named_columns_are_read_with_their_types(read, kind, caplog):
    caplog.set_level(logging.INFO)
    named = {"label_column": "kind", "keep": ["age", "4"], "group_column": "who"}
    entries = read(KINDS[kind](RECORDS), to="sframe", split={"train": 1}, **named)
    assert (pairs(entries), entries.classes) == (
        list(zip(NAMES, [1, 0, 1], strict=True)),
        ("cat", "dog"),
    )
    assert list(entries.columns) == ["age", "said"]
    assert cells_of(entries) == [(r["age"], r["said"]) for r in RECORDS]
    assert cells(entries.groups) == ["007", "8", "007"]
    assert caplog.messages == [
        "L: 3 images, 2 classes, with age, said. Guessed: --image-column file. Unused: fold."
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_a_set_may_have_captions_and_no_label(read, kind, caplog):
    saved = KINDS[kind]([{key: r[key] for key in ("said", "file", "fold")} for r in RECORDS])
    entries = read(saved, to="sframe", keep="said", split_column="fold")
    assert (entries.label, cells(entries.folds)) == (None, ["val", "train", "train"])
    assert cells(entries.columns["said"]) == [record["said"] for record in RECORDS]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        ("x,5,a.jpg,z.jpg\ny,7,b.jpg,z.jpg\n", {"image_column": 3, "label_column": "2"}),
        ("a.jpg 1 5\nb.jpg  1 7\n", {"label_column": 3}),
        ("2,pic,0\n9,a.jpg,5\n9,b.jpg,7\n", {"image_column": "pic", "label_column": "0"}),
        ("Größe;Datei\n5;a.jpg\n7;b.jpg\n", {"label_column": "größe"}),
        ("Größe;Datei\n5;a.jpg\n7;b.jpg\n".encode("cp1252"), {"label_column": "größe"}),
        (
            "Export\nmask,pic,1\nc.jpg,a.jpg,5\nc.jpg,b.jpg,7\n",
            {"image_column": 2, "label_column": "1"},
        ),
        ("a.jpg\t5\t0\t3\t20\t22\nb.jpg\t7\t5\t5\t17\t19\n", {"label_column": 2}),
    ],
)
def test_options_settle_any_table(read, saved, options):
    assert pairs(read(saved, **options)) == [("a.jpg", 5), ("b.jpg", 7)]


def test_several_label_columns_need_no_other_flag(read):
    entries = read("file,date,a,b\na.jpg,1,2,0.5\n", label_column=["b", "date"])
    assert numbers_of(entries) == [[0.5, 1]]


@pytest.mark.parametrize(
    ("saved", "options", "message"),
    [
        ("file,kind\na.jpg,x\n", {"label_column": "knd"}, "no column 'knd'.* are file, kind"),
        ("a.jpg,1\n", {"split_column": 3}, "no header, so give a number from 1 to 2"),
        ("file,x,x\na.jpg,1,2\n", {"label_column": "x"}, "L:1: several .* a number: 2 or 3"),
        ("a.jpg\nb.jpg\n", {"split_column": 2}, "--split-column needs a table"),
        ('{"images": []}', {"split_column": "x"}, "--split-column needs a table"),
        ("<annotation/>", {"keep": "x", "to": "sframe"}, "--keep needs a table"),
        ('{"file": "a.jpg"}\n{"file": \n', {}, "L:2: this is not valid JSON"),
        ('{"file": "a.jpg"}\n\n{"y": 1}\n', {}, "L:3: column 1 holds no image"),
        (r'[{"a": "a\u0000.jpg", "b": "z.jpg", "y": 1}]', {}, "L: item 1: column 1 holds no"),
        ("f,x,y\na.jpg,1,\nb.jpg,,2\n", {"multi_label": True}, "L:3: the column x is empty"),
        ("a.jpg,999\nb.jpg,1.000\n", {}, "L:2: the point in '1.000' may separate thousands"),
        ("id,label\nx,a\ny,b\n", {}, "L:1: none of the columns"),
        ("id,kind\nx,dog\ny,cat\n", {}, r"L:1: none of the columns \(id, kind\) names an image"),
    ],
)
def test_what_cannot_be_had_is_an_error(read, saved, options, message):
    with pytest.raises(ConvertError, match=message):
        read(saved, **options)


def test_class_folders_have_no_columns(read):
    read("a.jpg 0")
    with pytest.raises(ConvertError, match="--split-column needs a table"):
        load(Job("images", None, "out", split_column="fold"))


def test_parquet_names_its_own_classes_and_its_damage(read):
    features = {"info": {"features": {"label": {"names": ["z", "y", "x"]}}}}
    saved = as_parquet([{"file": "a.jpg", "label": 1}], {"huggingface": json.dumps(features)})
    entries = read(saved)
    assert (pairs(entries), entries.classes) == ([("a.jpg", 1)], ("z", "y", "x"))
    with pytest.raises(ConvertError, match="L: this Parquet file is damaged or cut short"):
        read(saved[:-20])


def coco(*kinds):
    return json.dumps(
        {
            "images": [{"id": n, "file_name": name} for n, name in enumerate(NAMES)],
            "categories": [{"id": 1, "name": "rust"}, {"id": 2, "name": "mold"}],
            "annotations": [{"image_id": n, "category_id": kind} for n, kind in kinds],
        }
    )


@pytest.mark.parametrize("to", ["lmdb", "sframe"])
def test_coco_without_boxes_has_classes(read, to):
    entries = read(coco((0, 1), (2, 2)), to=to)
    assert (labels_of(entries), entries.classes) == ([1, -1, 0], ("mold", "rust"))
    assert [row.fault for row in rows(entries)] == ["", NO_LABEL, ""]
    assert list(resolved(entries, to=to).entries.columns) == (
        ["image_id"] if to == "sframe" else []
    )


def test_a_coco_image_without_a_class_is_skipped_with_its_reason(tmp_path):
    for name in NAMES:
        cv2.imwrite(str(tmp_path / name), np.zeros((8, 8, 3), np.uint8))
    (tmp_path / "L").write_text(coco((0, 1), (2, 2)))
    result = convert_imageset(Job(tmp_path, tmp_path / "L", tmp_path / "out", workers=1))
    assert (result.written, result.skipped) == (2, 1)
    assert f"b.jpg\t\t2\t{NO_LABEL}" in (tmp_path / "out/skipped.tsv").read_text()


@pytest.mark.parametrize(
    ("saved", "separator"),
    [
        ("image,labels\na.jpg,rust\nb.jpg,\nc.jpg,rust  mold\n", " "),
        ("a.jpg,rust\nb.jpg\nc.jpg,rust,mold\n", ","),
        ("a.jpg rust\nb.jpg\nc.jpg rust mold\n", " "),
        ("a.jpg,rust\nb.jpg,\nc.jpg,rust | mold|rust\n", "|"),
        ("image,tags\na.jpg,['rust']\nb.jpg,[]\nc.jpg,\"['rust', 'mold']\"\n", ","),
        (
            as_lines(
                {"f": n, "t": t}
                for n, t in zip(NAMES, (["rust"], [], ["mold", "rust"]), strict=True)
            ),
            " ",
        ),
        (coco((0, 1), (2, 1), (2, 2)), ","),
        ("image,tags,Remarks\na.jpg,rust,x\nb.jpg,,x\nc.jpg,rust\u00a0mold,x\n", " "),
        ("image,tags\na.jpg,rust\nb.jpg,\nc.jpg,rust·mold\n", "·"),
        ("image,tags\na.jpg,rust\nb.jpg,\nc.jpg,rust·mold\n".encode("cp1252"), "·"),
        ("f\ty\na.jpg\t[\"r\\u0075st\"]\nb.jpg\t[]\nc.jpg\t['rust' 'm\\x6fld']\n", ","),
    ],
)
def test_tags_become_a_vector(read, saved, separator):
    entries = read(saved, tags=separator)
    assert [name for name, _ in pairs(entries)] == NAMES
    assert (entries.classes, numbers_of(entries)) == (
        ("mold", "rust"),
        [[0, 1], [0, 0], [1, 1]],
    )


def test_tags_that_are_numbers_stand_in_their_order(read):
    assert read("a.jpg,16|0\nb.jpg,7\n", tags="|").classes == ("0", "7", "16")
    assert read("f,y\na.jpg,[16 7]\nb.jpg,7.0\n", tags="|").classes == ("7", "16")


def test_too_many_tags_for_their_images_are_refused(read):
    with pytest.raises(ConvertError, match="50,000 tags are past the limit"):
        read("".join(f"a.jpg,t{n}\n" for n in range(50_000)), tags="|")


IDS = ["0a1b.tif", "x/007.JPG", "1.2.3.png"]


@pytest.mark.parametrize("root", ["images", "images.tar", "images.zip", "URL"])
@pytest.mark.parametrize(
    "saved",
    [
        "id,label\n0a1b,4\nx/007,5\n1.2.3,6\n",
        "case,age,url,image_id,label\nL,1,http://x/y.jpg,0a1b,4\nM,2,,x/007,5\nN,3,,1.2.3,6\n",
        "0a1b 4\nx/007 5\n1.2.3 6\n",
        "0a1b.tif 4\nx/007 5\n1.2.3 6\n",
        as_lines({"y": n, "id": name[:-4]} for n, name in enumerate(IDS, 4)),
    ],
)
def test_an_id_finds_its_file(read, saved, root):
    entries = read(saved, [*IDS, "0a1b.json"], root)
    assert pairs(entries) == list(zip(IDS, [4, 5, 6], strict=True))


def test_labels_and_row_numbers_are_not_taken_for_numbered_files(read):
    entries = read(",label,id\n0,1,2\n1,1,3\n2,2,1\n", ["1.jpg", "2.jpg", "3.jpg"])
    assert pairs(entries) == [("2.jpg", 1), ("3.jpg", 1), ("1.jpg", 2)]


def test_a_column_that_is_named_as_a_label_is_not_the_image(read):
    entries = read("a,b\n1,2\n2,1\n", ["1.jpg", "2.jpg"], label_column="a")
    assert pairs(entries) == [("2.jpg", 1), ("1.jpg", 2)]


def test_an_id_with_two_files_is_an_error(read):
    with pytest.raises(ConvertError, match=r"L:3: b may be b\.jpg or b\.png"):
        read("id,label\na,0\nb,1\n", [*NAMES, "b.png"])


@pytest.mark.parametrize(
    ("convention", "edges"),
    [("xyxy", "2,4,8,12"), ("xywh", "2,4,6,8"), ("cxcywh", "5,8,6,8")],
)
def test_named_box_columns_follow_their_format(read, convention, edges):
    saved = f"a.jpg,cat,{edges},p\na.jpg,dog,{edges},p\nb.jpg,,,,,,q\n"
    entries = read(saved, to="sframe", box_columns=[3, 4, 5, 6], box_format=convention, keep=7)
    assert boxes(entries) == [("cat", 2, 4, 6, 8), ("dog", 2, 4, 6, 8)]
    assert cells(entries.columns["7"]) == ["p", "q"]


def test_boxes_from_0_to_1_wait_for_the_images_size(read):
    entries = read(
        "a.jpg,3,.5,.5,.5,.25\n", to="sframe", box_columns=[3, 4, 5, 6], box_format="yolo"
    )
    assert (boxes(entries), entries.label.frames.tolist()) == (
        [("3", 0.25, 0.375, 0.5, 0.25)],
        [[-1, -1]],
    )


def test_turis_own_table_of_boxes_is_read(read):
    box = [{"coordinates": {"x": 5, "y": 8, "width": 6, "height": 8}, "label": "cat"}]
    for cell in (json.dumps(box), repr(box)):
        saved = as_csv([{"path": "a.jpg", "annotations": cell}])
        assert boxes(read(saved, to="sframe")) == [("cat", 2, 4, 6, 8)]


def test_a_boxs_own_size_is_not_taken_for_the_images(read):
    entries = read("file,label,x1,y1,x2,y2,width,height\na.jpg,cat,2,4,8,12,6,8\n", to="sframe")
    assert annotations_of(entries)[0].frame is None


def outcome(entries):
    if isinstance(entries.label, BoxColumn):
        return boxes(entries)
    if entries.columns:
        return cells_of(entries)
    return numbers_of(entries) if isinstance(entries.label_field, Vector) else labels_of(entries)


BOX, SFRAME = [("cat", 2, 4, 6, 8)], {"to": "sframe"}
ONE_HOT = "file,cat,dog,Unlabeled\na.jpg,1,0,0\nb.jpg,0,0,1\n"
ADVICE = {
    "no class": (
        "f,cx,cy,w,h\na.jpg,5,8,6,8\n",
        SFRAME,
        "--box-columns --box-format",
        [("object", 2, 4, 6, 8)],
    ),
    "a size": (
        "a.jpg,20,4,6,8,cat\n",
        SFRAME | {"box_columns": [2, 3, 4, 5]},
        "--box-format",
        [("cat", 20, 4, 6, 8)],
    ),
    "boxes in a cell": ('f,bbox\na.jpg,"[1, 2, 3, 4]"\n', SFRAME, "--keep", [("[1, 2, 3, 4]",)]),
    "masks": ("image,mask\na.jpg,m/a.png\n", SFRAME, "--keep", [("m/a.png",)]),
    "captions": (
        "f,text\na.jpg,A dog on grass\nb.jpg,Two cats asleep\n",
        SFRAME,
        "--keep",
        [("A dog on grass",), ("Two cats asleep",)],
    ),
    "json": ('f,meta\na.jpg,"{""iso"": 1}"\n', SFRAME, "--keep", [('{"iso": 1}',)]),
    "vectors": ('f,y\na.jpg,"[1, 0.5]"\n', {}, "--multi-label", [[1, 0.5]]),
    "one hot": (ONE_HOT, {}, "--multi-label", [[1, 0, 0], [0, 0, 1]]),
    "words": (
        "f,y\na.jpg,rust\nb.jpg,mold\nc.jpg,rust mold\n",
        {},
        "--tags",
        [[0, 1], [1, 0], [1, 1]],
    ),
    "numbers": (
        "f,y\na.jpg,16|0\nb.jpg,5|0\nc.jpg,5\n",
        {},
        "--tags",
        [[1, 0, 1], [1, 1, 0], [0, 1, 0]],
    ),
    "spaced numbers": (
        "f,y\na.jpg,16 0\nb.jpg,5\nc.jpg,5\n",
        {},
        "--tags",
        [[1, 0, 1], [0, 1, 0], [0, 1, 0]],
    ),
    "a class and a box": (
        "a.jpg\tbee\t0\t3\t20\t22\nb.jpg\tant\t5\t5\t7\t9\n",
        {},
        "--label-column",
        [1, 0],
    ),
    "row numbers": (
        "1\t1.000000\tb.jpg\n2\t0.000000\tc.jpg\n0\t0.000000\ta.jpg\n",
        {},
        "--label-column",
        [1, 0, 0],
    ),
    "row numbers among several": (
        "0,a.jpg,.5\n1,b.jpg,2\n2,c.jpg,3\n",
        {"multi_label": True},
        "--label-column",
        [[0.5], [2], [3]],
    ),
    "two classes": (coco((0, 1), (0, 2)), {}, "--tags", [[1, 1], [0, 0], [0, 0]]),
}


@pytest.mark.parametrize("case", ADVICE)
def test_following_the_advice_gives_the_right_reading(read, case, caplog):
    saved, options, flags, right = ADVICE[case]
    try:
        read(saved, **options)
        said = caplog.text
    except ConvertError as error:
        said = str(error)
    for flag in flags.split():
        assert flag in said
        value = re.search(flag + r"(?: ('[^']*'|,|\w+(?:,\w+)*))?", said)[1] or "''"
        word = shlex.split(value)[0]
        given = {"--multi-label": True, "--box-columns": word.split(",")}.get(flag, word)
        options = options | {flag[2:].replace("-", "_"): given}
    assert outcome(resolved(read(saved, **options), **options).entries) == right


@pytest.mark.parametrize("titles", ["apple,date,fig", "no,yes,maybe"])
def test_no_column_of_numbers_is_lost_for_its_title(read, titles):
    with pytest.raises(ConvertError, match="Name all the labels with --label-column"):
        read(f"file,{titles}\na.jpg,1,0,0\nb.jpg,0,1,0\n", multi_label=True)


@pytest.mark.parametrize("to", ["lmdb", "parquet"])
@pytest.mark.parametrize(
    "titles", ["x0,y0,x1,y1,width,height", "b_x1,b_x2,b_y1,b_y2,u,v", "x,y,w,h,u,v"]
)
def test_titles_that_leave_a_box_in_doubt_stop_any_format(read, titles, to):
    with pytest.raises(ConvertError, match=r"--box-columns.*--box-format none"):
        read(f"f,{titles},label\na.jpg,2,4,8,12,32,24,cat\n", to=to)


@pytest.mark.parametrize(
    ("saved", "options", "guessed"),
    [
        ("a.jpg 1\n", {}, ""),
        ("f,y\na.jpg,1\n", {}, "--image-column f --label-column y"),
        ("cat,a.jpg\n", {}, "--image-column 2 --label-column 1"),
        ('id,"a, b",z\na,1,2\n', {"multi_label": True}, "--image-column id --label-column 2,z"),
        (
            "f,class,cx,cy,w,h\na.jpg,cat,5,8,6,8\n",
            {"image_column": "f"},
            "--label-column class --box-columns cx,cy,w,h --box-format cxcywh",
        ),
    ],
)
def test_the_guess_is_printed_as_flags_that_say_the_same(read, saved, options, guessed):
    entries = read(saved, **options)
    assert as_flags(entries.guessed) == guessed
    again = read(saved, **options, **entries.guessed)
    assert (again.fingerprint(), again.guessed) == (entries.fingerprint(), {})


def test_an_older_run_without_room_for_boxes_still_reads_the_labels_alone(read):
    read("f,kind,x1,y1,x2,y2\na.jpg,cat,1,2,3,4\n")
    for to, has_boxes in (("lmdb", False), ("parquet", True)):
        entries, _ = load(Job("images", "L", "out", to=to, label_column="kind"), is_older=True)
        assert isinstance(entries.label, BoxColumn) == has_boxes


@pytest.mark.parametrize(
    "saved",
    [
        "a.jpg 1.0\n",
        "a.jpg 1.000\n",
        "a.jpg,1.000\n",
        "a.jpg\t1E+00\n",
        "file,label\na.jpg,1.000000\n",
    ],
)
def test_a_whole_label_may_be_written_as_a_fraction(read, saved):
    assert pairs(read(saved)) == [("a.jpg", 1)]


CELL = st.from_regex(r"[a-z]([a-z,;\"#\n ]{0,5}[a-z])?", fullmatch=True)


def test_any_long_table_reads_back_with_its_lines(read):
    @settings(max_examples=15, deadline=None)
    @given(st.dictionaries(st.integers(0, 1299), CELL, max_size=4))
    def check(odd):
        records = [{"f": f"{n}.jpg", "y": n % 7, "t": odd.get(n, "x")} for n in range(1300)]
        entries = read(as_csv(records), to="sframe", label_column="y", keep="t")
        assert pairs(entries) == [(record["f"], record["y"]) for record in records]
        assert cells(entries.columns["t"]) == [record["t"] for record in records]
        assert entries.lines[-1] == 1301 + sum(r["t"].count("\n") for r in records[:-1])

    check()


def test_blocks_with_and_without_quotes_follow_each_other(read):
    lines = [f"{n:0200}.jpg,{n % 7},x" for n in range(60_000)]
    lines[30_000], lines[-1] = " a.jpg\u00a0, 5 ,x", 'b.jpg,6,"one\ntwo"'
    entries = read("\n".join(["file,y,t", *lines, "Total,9,"]), label_column="y")
    assert entries.lines.tolist() == list(range(2, 60_002))
    assert [pairs(entries)[at] for at in (30_000, -1)] == [("a.jpg", 5), ("b.jpg", 6)]


@pytest.mark.parametrize(
    ("values", "kept"),
    [
        ([datetime.date(2020, 1, 2), None], ["2020-01-02", None]),
        ([decimal.Decimal("1.50")], ["1.50"]),
        ([b"abc"], [b"abc"]),
        ([["a", "b"]], [["a", "b"]]),
        (["a", float("nan")], ["a", None]),
        ([2**53, 0.5], [2.0**53, 0.5]),
        ([2**53 + 1, 0.5], ["9007199254740993", "0.5"]),
    ],
)
def test_a_kept_cell_keeps_its_value(values, kept):
    assert ScalarsBuilder().extend(values).build().values(np.arange(len(values))) == kept


@pytest.mark.parametrize("role", ["split", "group"])
def test_nan_is_neither_a_split_nor_a_group(read, role):
    saved = as_lines([{"file": "a.jpg", "x": "train"}, {"file": "b.jpg", "x": float("nan")}])
    options = {f"{role}_column": "x"} | ({"split": {"train": 1}} if role == "group" else {})
    with pytest.raises(ConvertError, match=f"L:2: b.jpg has no {role}"):
        plan_of(resolved(read(saved, **options), split={"train": 1}))


def test_parquets_class_names_are_normalized_and_must_differ(read):
    def saved(*names):
        features = {"info": {"features": {"label": {"names": names}}}}
        return as_parquet([{"file": "a.jpg", "label": 1}], {"huggingface": json.dumps(features)})

    entries = read(saved("cat", "hot\ndog "))
    assert (pairs(entries), entries.classes) == ([("a.jpg", 1)], ("cat", "hot dog"))
    with pytest.raises(ConvertError, match="L: several of its classes are named 'cat'"):
        read(saved("cat", "cat "))


def test_an_ambiguous_number_is_reported_with_its_item(read):
    with pytest.raises(ConvertError, match="L: item 1: 1,200 may be a fraction"):
        read(json.dumps([{"file": "a.jpg", "x": "1,200", "y": 1}]), label_column=["x", "y"])


def test_a_class_name_that_is_not_unicode_is_refused(read, tmp_path):
    (tmp_path / "classes.json").write_text(r'["cat", "\ud800"]')
    with pytest.raises(ConvertError, match=r"classes\.json: one of the names is not valid Unicode"):
        read("a.jpg 0\n", classes="classes.json")


def hub_table(labels, feature, **others):
    records = [
        {"file": name, "label": label, **others} for name, label in zip(NAMES, labels, strict=False)
    ]
    return as_parquet(
        records, {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
    )


def arrow_table(**columns):
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.table({"file": NAMES[:2], **columns}), saved := io.BytesIO())
    return saved.getvalue()


@pytest.mark.parametrize("names", [("z", "y", "x"), ("1", "-1", "0"), ("1.0", "2.0", "0.0")])
@pytest.mark.parametrize("labels", [[2, -1, 0], [-1, -1, -1]])
def test_a_class_label_keeps_its_numbers_and_its_minus_one(read, names, labels):
    entries = read(hub_table(labels, {"names": names}))
    assert (labels_of(entries), entries.classes) == (labels, names)
    with pytest.raises(ConvertError, match="row 2: the label 3 is out of range"):
        read(hub_table([0, 3], {"names": names}))


def test_a_class_label_is_joined_to_other_classes_by_name(read, tmp_path):
    (tmp_path / "C").write_text("x\ny\nz\n")
    saved = hub_table([2, -1, 0], {"names": ["z", "y", "x"]})
    assert labels_of(read(saved, classes="C")) == [0, -1, 2]


def test_a_class_label_names_tags_and_boxes_too(read):
    feature = {"names": ["z", "y", "x"]}
    for several in ([feature], {"feature": feature}):
        entries = read(hub_table([[2], [0, 2]], several), tags=",")
        assert (entries.classes, numbers_of(entries)) == (
            ("z", "y", "x"),
            [[0, 0, 1], [1, 0, 1]],
        )
    entries = read(hub_table([2], feature, x1=2, y1=4, x2=8, y2=12), to="sframe")
    assert (entries.classes, boxes(entries)) == (("z", "y", "x"), [("x", 2, 4, 6, 8)])


def test_unused_categories_take_their_numbers(read):
    arrow = pytest.importorskip("pyarrow", reason='needs pip install ".[parquet]"')
    label = arrow.DictionaryArray.from_arrays([0, 0], ["dog", "emu", "cat"])
    edges = {"x1": [2, 2], "y1": [4, 4], "x2": [8, 8], "y2": [9, 9]}
    for columns, options in (({}, {}), ({}, {"tags": "|"}), (edges, SFRAME)):
        assert read(arrow_table(label=label, **columns), **options).classes == ("cat", "dog", "emu")


def test_minus_one_among_names_is_no_class(read):
    entries = read("file,label\na.jpg,-1\nb.jpg,dog\nc.jpg,-1\n")
    assert (labels_of(entries), entries.classes) == ([-1, 0, -1], ("dog",))


def test_a_class_may_be_named_like_a_whole_fraction(read, tmp_path):
    (tmp_path / "classes.json").write_text('["1.0", "2.0", "3.0"]')
    assert labels_of(read("f,y\na.jpg,1.0\nb.jpg,2.0\n", classes="classes.json")) == [0, 1]


def test_whole_numbers_as_the_labels_of_boxes_are_kept(read, tmp_path):
    saved = "f,label,x1,y1,x2,y2\na.jpg,2,1,2,3,4\nb.jpg,{},1,2,3,4\nc.jpg,2.0,1,2,3,4\n"
    assert read(saved.format(10), **SFRAME).label.labels.tolist() == [2, 10, 2]
    assert read(saved.format(999_999_999), **SFRAME).classes == ("2", "999999999")
    (tmp_path / "C").write_text("x\ny\nz\n")
    assert [box[0] for box in boxes(read(saved.format(0), classes="C", **SFRAME))] == list("zxz")


def test_the_rows_of_one_image_are_joined_however_it_is_spelled(read, tmp_path):
    saved = "f,label,x1,y1,x2,y2\nd/a.jpg,cat,1,2,3,4\n{},dog,1,2,3,4\n"
    for other in ("./d/a.jpg", "d//a.jpg", "d\\a.jpg", "/d/../d/a.jpg"):
        entries = read(saved.format(other), ["d/a.jpg"], **SFRAME)
        assert (entries.names, len(boxes(entries))) == (b"d/a.jpg\0", 2)
    for other in ("d/a", tmp_path / "images/d/a.jpg"):
        with pytest.raises(ConvertError, match=r"L:3: .* is the same file as d/a\.jpg"):
            read(saved.format(other), **SFRAME)


def test_a_whole_path_under_root_names_its_file(read, tmp_path):
    entries = read(f"a.jpg 0\n{tmp_path}/images/b.jpg 1\n/c.jpg 2\n")
    assert pairs(entries) == [("a.jpg", 0), ("b.jpg", 1), ("/c.jpg", 2)]


@pytest.mark.parametrize("kind", [as_csv, lambda records: json.dumps(records, ensure_ascii=False)])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "utf-8", "utf-16"])
def test_all_of_a_tables_text_is_decoded_alike(read, kind, encoding):
    saved = kind([{"f": "a.jpg", "label": "café", "légende": "“5 €”", "who": "Zoë"}])
    entries = read(
        saved.encode(encoding), keep="légende", group_column="who", split={"a": 1}, **SFRAME
    )
    found = entries.classes, cells_of(entries)[0], cells(entries.groups)
    assert found == (("café",), ("“5 €”",), ["Zoë"])


@pytest.mark.parametrize(
    ("saved", "kept"),
    [
        ("f;s;n\na.jpg;0,75;1.200\nb.jpg;1;7\n", "1.200"),
        ("f\ts\tn\na.jpg\t0,75\t1.200\n", "1.200"),
        ("f;s;n\na.jpg;1;1.200\n", "1.200"),
        ("f;s;n\na.jpg;0.75;1.200\n", 1.2),
        ("f;s;n\na.jpg;0,75;1.200\nb.jpg;1;0.5\n", 1.2),
        ("f,s,n\na.jpg,1,1.200\n", 1.2),
    ],
)
def test_a_kept_point_is_decimal_only_if_the_table_bears_that_out(read, saved, kept):
    assert cells_of(read(saved, keep=["s", "n"], **SFRAME))[0][1] == kept


def test_times_that_python_cannot_hold_are_no_damage(read):
    arrow = pytest.importorskip("pyarrow", reason='needs pip install ".[parquet]"')
    kind, time = arrow.timestamp("ns"), 1700000000123456789
    saved = arrow_table(
        label=[0, 1],
        date=arrow.array([time, None], kind),
        notes=arrow.array([[{"at": time}], []], arrow.list_(arrow.struct([("at", kind)]))),
        source=arrow.array([2**60, 0], arrow.timestamp("us")),
    )
    found = cells_of(read(saved, keep="date", **SFRAME))
    assert found == [("2023-11-14 22:13:20.123456789",), (None,)]


@pytest.mark.parametrize("kind", [as_parquet, as_lines])
def test_a_table_past_the_limit_is_refused_before_its_rows_are_read(read, kind, monkeypatch):
    monkeypatch.setattr("convert.labels.tables.typed.MAX_IMAGES", 2)
    with pytest.raises(ConvertError, match="past the limit"):
        read(kind([{"no image": 1}] * 3))


def test_objects_with_ever_new_keys_are_refused(read):
    with pytest.raises(ConvertError, match="10,000 different keys"):
        read(as_lines({f"{n}.jpg": "cat"} for n in range(10_001)))


@pytest.mark.parametrize(
    ("kept", "spare", "classes"),
    [
        ("caption", ["pug", "pug", "husky"], ("husky", "pug")),
        ("caption", ["checked"] * 3, ()),
        ("weight", ["pug", "boxer", "husky"], ("boxer", "husky", "pug")),
    ],
)
def test_a_spare_column_is_the_label_unless_it_is_a_remark_on_captions(
    photos, tmp_path, kept, spare, classes
):
    rows = (f"{photos.names[at]},{at},{cell}\n" for at, cell in enumerate(spare))
    photos.list.write_text(f"image,{kept},breed\n{''.join(rows)}")
    job = Job(photos.root, photos.list, tmp_path / "out", to="webdataset", keep=kept)
    assert load(job)[0].classes == classes
