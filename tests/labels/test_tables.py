import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from listing import numbers_of, pairs, read, refusal

NAMES = ["a.jpg", "b, c.png", "d/é.jpg"]
ANIMALS = ["dog", "Bär", "tabby cat"]


def table(rows, delimiter=",", **dialect):
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter, **dialect).writerows(rows)
    return saved.getvalue()


def forms(labels):
    body = list(zip(NAMES, labels, strict=True))
    headed = [("filename", "label"), *body]
    return {
        "no header": table(body),
        **{f"with {gap!r}": table(headed, gap) for gap in ",;\t|"},
        "all quoted": table(headed, quoting=csv.QUOTE_ALL),
        "utf-16": table(headed, "\t").encode("utf-16"),
        "cp1252": table(headed, ";").encode("cp1252"),
        "sep line": "sep=;\r\n" + table(headed, ";"),
        "title": "Export of 3.4.2024,\n,\n" + table(headed),
        "title with cells": "Made by,Export,2024\n\n" + table(headed),
        "empty rows": table(row for pair in headed for row in (pair, ("", ""), ())),
        "empty columns": table(("", *row, "", "") for row in headed),
        "padded": table(headed).replace("jpg,", "jpg , "),
        "other words": table([("Datei", "Tierart"), *body], ";"),
        "label first": table(row[::-1] for row in headed),
        "label first, no header": table(row[::-1] for row in body),
        "pandas' index": table((n - 1 if n else "", *row) for n, row in enumerate(headed)),
        "notes": table([("Image Path", "Class", "Notes"), *((*r, 'one\n"two"') for r in body)]),
        "total": table([*headed, ("Total", 17)]),
        "comments": "# from x.jpg, by hand\n" + table(headed) + "# end\n",
    }


@pytest.mark.parametrize("how", forms(ANIMALS))
def test_class_names_are_numbered_in_sorted_order(how):
    entries = read(forms(ANIMALS)[how], NAMES)
    assert pairs(entries) == list(zip(NAMES, [1, 0, 2], strict=True))
    assert entries.classes == ("Bär", "dog", "tabby cat")


@pytest.mark.parametrize("how", forms(ANIMALS))
@pytest.mark.parametrize("labels", [[5, 0, 12], ["5.0", "0.0", "12.0"]])
def test_numbers_are_kept(how, labels):
    entries = read(forms(labels)[how], NAMES)
    assert pairs(entries) == list(zip(NAMES, [5, 0, 12], strict=True))
    assert entries.classes == ()


def test_the_names_of_files_may_be_in_windows_1252():
    assert pairs(read("file;label\nd/é.jpg;dog\n".encode("cp1252"), NAMES)) == [("d/é.jpg", 0)]


def test_classes_fix_the_numbers():
    entries = read("file,class\na.jpg,dog\n", classes=["ant", "cat", "dog"])
    assert (pairs(entries), entries.classes) == ([("a.jpg", 2)], ("ant", "cat", "dog"))


def test_a_numeral_among_names_is_a_name():
    assert read("a.jpg,747\nb.jpg,A300\nc.jpg,DC-3\n").classes == ("747", "A300", "DC-3")


def test_a_total_below_plain_numbers_is_no_image():
    assert pairs(read("file,label\na.jpg,3\nb.jpg,4\nTotal,7\n\n")) == [("a.jpg", 3), ("b.jpg", 4)]


def test_classes_that_differ_only_in_case_get_a_warning(caplog):
    assert read("a.jpg,cat\nb.jpg,Cat\n").classes == ("Cat", "cat")
    assert "'Cat' and 'cat' count as two classes" in caplog.text


def test_names_without_extensions():
    entries = read("id,kind\ngone,cat\nx1,dog\n", ["x1"])
    assert pairs(entries) == [("gone", 0), ("x1", 1)]


@pytest.mark.parametrize("saved", ["id,file\n1,a.jpg\n", "file,label\na.jpg,\n", "file\na.jpg\n"])
def test_a_table_may_have_no_labels(saved):
    entries = read(saved)
    assert (pairs(entries), entries.label) == ([("a.jpg", 0)], None)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("a.jpg,1\nb.jpg,2\nc.jpg,n/a\n", "L:3: the label 'n/a' is not an integer"),
        ("file,label\na.jpg,0.5\n", "L:2: .*--multi-label"),
        ("file;label\na.jpg;0,5\n", "L:2: .*--multi-label"),
        ("a.jpg,1,2\n", "L:1: there are several labels.*--multi-label"),
        ("file,coarse,fine\na.jpg,1,2\n", r"L:1: several columns .*\(coarse, fine\)"),
        ("file,label\na.jpg,cat\nb.jpg,\n", "L:3: this image has no label, but .* line 2 has 1"),
        ("file,label\na.jpg,cat\n,dog\n", "L:3: column 1 holds no image"),
        ("file,label\na.jpg,cat\nb.jpg,cat, tabby\n", "L:3: this row has more cells"),
        ('file,label\na.jpg,cat\nb.jpg,"dog\nc.jpg,cat\n', "L:3: a quote opens here"),
        ("file,label\n", "L: the list names no images"),
        (b"PK\x03\x04\x14\0\x06\0" + bytes(range(1, 200)), "L:1: .*save it as CSV"),
    ],
)
def test_a_wrong_table_is_refused_with_its_line(saved, message):
    assert re.match(message, refusal(saved))


@pytest.mark.parametrize(
    "saved",
    [
        "a.jpg,1,0.5\nb.jpg,2,-3\n",
        "a.jpg\t1 0.5\nb.jpg\t2 -3\n",
        "file;age;score\na.jpg;1;0,5\nb.jpg;2;-3\n",
        ",image,label,score,author\n0,a.jpg,1,0.5,x\n1,b.jpg,2,-3,y\n",
        "file,0,1\na.jpg,1,0.5\nb.jpg,2,-3\n",
    ],
)
def test_several_labels(saved):
    entries = read(saved, multi_label=True)
    assert pairs(entries) == [("a.jpg", 1), ("b.jpg", 2)]
    assert numbers_of(entries) == [[1, 0.5], [2, -3]]


def test_a_comma_that_may_be_a_decimal_one_is_refused():
    assert "L:1: 1,5 may be one label or two" in refusal("a.jpg\t1,5\n", multi_label=True)


@pytest.mark.parametrize(
    ("saved", "value"),
    [
        ("a.jpg,1.200,7\n", 1.2),
        ("a.jpg;1,200;7\n", 1.2),
        ('a.jpg,"1,200","0,5"\n', 1.2),
    ],
)
def test_three_decimals_are_read_where_the_table_bears_them_out(saved, value):
    assert numbers_of(read(saved, multi_label=True))[0][0] == value


@pytest.mark.parametrize(
    "saved",
    [
        'file,a,b\na.jpg,"1,200",7\n',
        "file;a;b\na.jpg;1.200;7\nb.jpg;3;0,5\n",
        "file;a;b\na.jpg;1,200;0.5\n",
        "file;a;b\na.jpg;1.200;7\n",
        'file,label,x1,y1,x2,y2\na.jpg,cat,1,2,"1,200",30\n',
    ],
)
def test_a_mark_that_may_separate_thousands_is_refused(saved):
    message = refusal(saved, multi_label="x1" not in saved)
    assert re.match("L:2: 1.200 may be a fraction or have a thousands separator", message)


def test_a_column_that_is_not_read_as_a_label_is_named(caplog):
    entries = read("file,price,score\na.jpg,1 200,0.5\n", multi_label=True)
    assert numbers_of(entries) == [[0.5]]
    assert "L:1: columns that hold no plain numbers are not read: price." in caplog.text


WORD = st.from_regex(r"[a-zé]([a-z,;\"' \t]{0,6}[a-z])?", fullmatch=True)


@given(
    st.lists(st.tuples(WORD, WORD), min_size=1, max_size=6, unique_by=lambda row: row[0]),
    st.sampled_from(",;\t"),
)
def test_any_table_reads_back(body, gap):
    body, classes = [(f"{name}.jpg", label) for name, label in body], [*{row[1] for row in body}]
    entries = read(table([("path", "label"), *body], gap), [name for name, _ in body], classes)
    assert [(name, entries.classes[label]) for name, label in pairs(entries)] == body
