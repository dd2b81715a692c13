import codecs
import io
import os
import re
import tracemalloc
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from listing import labels_of, numbers_of, pairs, read, refusal, resolved, rows
from support import Datum, cli, make_set, records, skipped_rows

from convert import Job
from convert.entries import MAX_NAME_BYTES, Row
from convert.errors import ConvertError
from convert.fields import Class, Vector
from convert.labels import builder, errors
from convert.labels.lists import caffe, skipped
from convert.labels.rules import Rules
from convert.labels.textfile import MAX_LINE_BYTES, TextFile
from convert.names import plain_name
from convert.run.source import load

CLEAN = [("a/x.jpg", 0), ("b/two words.png", 12), ("b/café 7.JPEG", -1), ("c/bare", 3)]
FILES = [name for name, _ in CLEAN]
TEXT = "".join(f"{name} {label}\n" for name, label in CLEAN)


def spelled(pattern):
    return "".join(pattern.format(*pair) for pair in CLEAN)


SAVED = {
    "clean": TEXT,
    "bom": codecs.BOM_UTF8 + TEXT.encode(),
    "joined boms": spelled("\ufeff{} {}\n"),
    **{name: TEXT.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "cp1252": TEXT.encode("cp1252"),
    "decomposed": unicodedata.normalize("NFD", TEXT),
    "crlf": spelled("{} {}\r\n"),
    "cr": spelled("{} {}\r"),
    "tabs": spelled("{}\t{}\n"),
    "aligned tabs": spelled("{}\t\t{}\n"),
    "one tab": TEXT.replace(" 12", "\t12"),
    "padded": spelled("  {}   {} \t\n"),
    "commas": spelled("{},{}\n"),
    "semicolons": spelled("{}; {};\n"),
    "quoted": spelled('"{}" {}\n'),
    "blank lines": "\n \n" + spelled("{} {}\n\n"),
    "no final newline": TEXT[:-1],
    "end of file mark": TEXT + "\x1a",
    "backslashes": TEXT.replace("/", "\\"),
    "all of windows": spelled('"{}"\t{}\r\n').replace("/", "\\").encode("cp1252"),
    "comments": "# made from x.jpg 1\n" + spelled("{} {}\n#a/y.jpg 4\n"),
    "header": "path label\n" + TEXT,
    "count": "4\n" + TEXT,
    "title with a year": "Training set 2024\n\npath label\n" + TEXT,
    "signs and zeros": TEXT.replace(" 12", " +012"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_list_saved_another_way_gives_the_clean_result(how):
    entries = read(SAVED[how], FILES)
    assert pairs(entries) == CLEAN
    assert entries.fingerprint() == read(TEXT, FILES).fingerprint()


def test_other_lines_use_up_no_key_number_and_a_header_is_named(caplog):
    entries = read("name label\n\n# note\na.jpg 1\n\nb.jpg 2\n")
    assert [(row.number, row.line) for row in rows(entries)] == [(0, 4), (1, 6)]
    assert caplog.messages == ["L:1: read as a header, not an image: name label"]


@pytest.mark.parametrize(
    "name", ["/a/x.jpg", "#1.jpg", "a\\b.jpg", '"q".jpg', "a,b.jpg", "a.jpg 1", "img 7", "[1].png"]
)
def test_a_name_that_caffe_would_open_is_kept_as_it_stands(name):
    assert pairs(read(f"{name} 5\n", [name])) == [(name, 5)]


@pytest.mark.parametrize("first", ["7up.jpg", "a,b.jpg", "scan 12", "my photo 3.png"])
def test_a_list_may_have_no_labels(first):
    names = [first, "two words.jpg", "plain"]
    entries = read("\r\n".join(names), names)
    assert pairs(entries) == [(name, 0) for name in names]
    assert not entries.label


def test_a_missing_first_image_is_not_taken_for_a_header():
    assert pairs(read("gone 1\nb.jpg 2\n", ["b.jpg"])) == [("gone", 1), ("b.jpg", 2)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b.jpg 2.9", "'2.9' is not an integer.*--multi-label"),
        ("b.jpg 1e-3", "'1e-3' is not an integer"),
        ("b.jpg cat", "'cat' is not an integer.*--classes"),
        ("b.jpg tabby cat", "'tabby cat' is not an integer"),
        ("b.jpg 1 2 3", r"several labels \(1 2 3\).*--multi-label"),
        ("b.jpg 1,2,3", "several labels.*--multi-label"),
        ("b.jpg\t1\t2", "several labels.*--multi-label"),
        ("bare 1 2", "several labels"),
        ("b.jpg 4294967297", "does not fit in 32 bits"),
        ("b.jpg 2147483648", "does not fit in 32 bits"),
        pytest.param("b.jpg " + "9" * 60_000 + "x", "not an integer", id="many digits"),
        ("b.jpg", "no label, but line 1 has one"),
        ("b.jpg\0 1", "binary data"),
    ],
)
def test_a_wrong_line_is_refused_with_its_number(line, cause):
    assert re.match(f"L:3: .*{cause}", refusal(f"a.jpg 0\n\n{line}\nc.jpg 1\n", ["bare"]))


def test_a_label_in_a_list_without_labels_is_refused():
    assert refusal("a.jpg\nb.jpg 1\n") == "L:2: there is a label, but line 1 has none."


@pytest.mark.parametrize("empty", [b"", b"\n \r\n", codecs.BOM_UTF8, b"# none\n", b"name label\n"])
@pytest.mark.parametrize("multi_label", [False, True])
def test_an_empty_list_is_refused(empty, multi_label):
    assert refusal(empty, multi_label=multi_label) == "L: the list names no images."


def test_a_missing_list_or_a_folder_is_refused(tmp_path):
    with pytest.raises(ConvertError, match=r"cannot read .*gone\.txt: No such file"):
        load(Job(tmp_path, tmp_path / "gone.txt", "out"))
    with pytest.raises(ConvertError, match="is a folder"):
        load(Job(tmp_path, tmp_path, "out"))


def test_broken_utf16_is_refused_with_its_line():
    assert refusal(TEXT.encode("utf-16")[:-1]).startswith("L:4: this is not valid utf-16-le")


def test_a_list_may_come_through_a_pipe(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b"a.jpg 1\n" * 1000)
    os.close(writing)
    entries, _ = load(Job(tmp_path, f"/dev/fd/{reading}", "out"))
    os.close(reading)
    assert pairs(entries) == [("a.jpg", 1)] * 1000


def test_class_names_in_a_plain_list_need_classes():
    entries = read("a.jpg tabby cat\nb.jpg 0\nc.jpg dog\n", classes=["dog", "tabby cat"])
    assert pairs(entries) == [("a.jpg", 1), ("b.jpg", 0), ("c.jpg", 0)]
    assert entries.classes == ("dog", "tabby cat")
    assert refusal("a.jpg 0\nb.jpg dgo\n", classes=["dog"]) == (
        "L:2: the class 'dgo' is not in classes.txt. Did you mean 'dog'?"
    )
    for names in (["dog", "cat"], ["1", "0"]):
        assert labels_of(read("a.jpg -1\nb.jpg -1\n", classes=names)) == [-1, -1]
    for label in (2, -2):
        message = refusal(f"a.jpg 0\nb.jpg {label}\n", classes=["dog", "cat"])
        assert message.startswith(f"L:2: the label {label} is out of range")


def test_classes_that_are_numerals_are_matched_by_name():
    assert pairs(read("a.jpg 1\nb.jpg 10\n", classes=["1", "10"])) == [("a.jpg", 0), ("b.jpg", 1)]
    assert "'0' is not in classes.txt" in refusal("a.jpg 0\n", classes=["1", "10"])


def test_several_labels_and_fractions():
    entries = read("x y z\n\na b.jpg 3 0.5\n# no\nbare 4 -1e2\n", ["bare"], multi_label=True)
    assert pairs(entries) == [("a b.jpg", 3), ("bare", 4)]
    assert (entries.lines.tolist(), numbers_of(entries)) == ([3, 5], [[3, 0.5], [4, -100]])
    assert labels_of(read("a.jpg 0.5\nb.jpg 2\n", multi_label=True)) == [0, 0]
    named = read("a.jpg dog 0.5\n", classes=["cat", "dog"], multi_label=True)
    assert numbers_of(named) == [[1, 0.5]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1", "1 label, but the one on line 1 has 2"),
        ("1 nan", "not a number"),
        ("1 1e39", "32 bits"),
    ],
)
def test_wrong_labels_among_several(line, cause):
    assert re.match(f"L:2: .*{cause}", refusal(f"a.jpg 1 2\nb.jpg {line}\n", multi_label=True))


def test_the_limit_on_names():
    name = "n" * (MAX_NAME_BYTES - 4) + ".jpg"
    assert pairs(read(f"{name} 1")) == [(name, 1)]
    assert re.match("L:2: .* past the limit of 502 bytes", refusal(f"a.jpg 0\nn{name} 1"))


def test_the_limit_on_lines():
    line = "b.jpg 1".rjust(MAX_LINE_BYTES)
    assert pairs(read(f"a.jpg 0\n{line}\n"))[1] == ("b.jpg", 1)
    assert refusal(f"a.jpg 0\n {line}\n") == "L:2: this line is past the limit of 65,536 bytes."


def test_an_endless_line_is_refused_from_its_start():
    file = io.BytesIO(b"x" * 20_000_000)
    with pytest.raises(ConvertError, match="L:1: this line is past the limit"):
        list(TextFile(file, "L").lines())
    assert file.tell() < 5_000_000


@pytest.mark.parametrize("line", ["a.jpg 1\n", "a.jpg 1\r", "a.jpg,cat\n"])
def test_the_limit_on_the_list(monkeypatch, line):
    for module in (errors, builder, caffe):
        monkeypatch.setattr(module, "MAX_IMAGES", 10)
    assert len(read(line * 10)) == 10
    assert "past the limit of 10 lines" in refusal(line * 11)


@pytest.mark.parametrize(
    ("header", "pattern", "classes"),
    [
        ("", "/a/field/{:08d}.jpg {}\n", None),
        ("", "/a/field/{:08d}.jpg {}\r\n", [f"c{n}" for n in range(365)]),
        ("", "a\\my field\\{:08d}.JPEG\t{}\n", None),
        ("Export 2024\nfile,label\n", "a/field/{:08d}.jpg,{}\r\n", None),
        ("", "{:08d}.jpg\n", None),
    ],
)
def test_a_plain_list_is_read_in_bulk(monkeypatch, header, pattern, classes):
    calls, split = [], caffe.split_label
    monkeypatch.setattr(caffe, "split_label", lambda *words: calls.append(1) or split(*words))
    monkeypatch.setattr(builder.EntriesBuilder, "add", None)
    listed = header + "".join(pattern.format(n, n % 365) for n in range(5000))
    assert len(read(listed, classes=classes)) == 5000
    assert len(calls) < 8


def test_memory_is_the_names_and_a_few_numbers_for_each_line():
    def peak(count):
        listed = b"/a/airfield/00000001.jpg 364\n" * count
        tracemalloc.start()
        try:
            assert len(read(listed)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(900_000) - peak(300_000) < 600_000 * 70


def read_blocks(blocks, there, labelled=True):
    listed = caffe.CaffeList("L", blocks, there.__contains__, 1, labelled, three_decimals=False)
    return caffe.read_caffe_list(listed, Rules())


NAME = st.from_regex(r"[a-z0-9é/_-][a-z0-9é /,_-]{0,12}\.(jpg|PNG|jpeg)", fullmatch=True)
LABEL = st.integers(-(2**31), 2**31 - 1)
LISTED = st.lists(
    st.tuples(NAME, LABEL),
    min_size=1,
    max_size=12,
    unique_by=lambda row: plain_name(row[0].encode()),
)


@given(
    LISTED,
    st.sampled_from([" ", "\t", "  ", ",", ";"]),
    st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.integers(1, 40),
)
def test_any_list_reads_back_in_blocks_of_any_size(listed, gap, end, encoding, size):
    saved = end.join(f"{name}{gap}{label}" for name, label in listed).encode(encoding)
    there = {name.encode() for name, _ in listed}
    blocks = TextFile(io.BytesIO(saved), "L", size).lines()
    entries = read_blocks(blocks, there)
    assert pairs(entries) == listed
    assert entries.lines.tolist() == [1 + (2 if " " in end else 1) * n for n in range(len(listed))]
    assert pairs(read(saved, there)) == listed


PIECES = ["a", "b.jpg", ".png", " ", "\t", ",", "-", "+", "7", "0", "123456789", ".", "#", "\n"]


@given(st.sampled_from(["z.jpg 1\n", "z.jpg\n"]), st.lists(st.sampled_from(PIECES), max_size=7))
def test_the_bulk_path_agrees_with_the_line_by_line_path(first, pieces):
    def outcome(listed):
        try:
            return rows(read_blocks([(1, listed.encode())], {b"a"}, labelled=" " in first))
        except ConvertError as error:
            return str(error)

    for tail in ("\n", " 42\n", ".jpg -7\n"):
        listed = first + "".join(pieces) + tail + first
        bulk = outcome(listed)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(caffe, "_plain_names", lambda *_: False)
            assert outcome(listed) == bulk


@given(
    st.lists(st.sampled_from([*PIECES, '"', ";", "\r", "é", "[", "{", "<", "label"]), max_size=20),
    st.booleans(),
)
def test_any_text_gives_entries_or_a_clear_error(pieces, multi_label):
    try:
        outcome = len(read("".join(pieces), ["a"], multi_label=multi_label)) > 0
    except ConvertError as error:
        outcome = str(error).startswith("L")
    assert outcome


@given(
    st.lists(st.binary(min_size=1, max_size=9), min_size=1, max_size=5),
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=3),
)
def test_skipped_rows_read_back(names, values):
    names = [re.sub(rb"\0", b"=", name) + b".jpg" for name in names]
    label = Vector(length=len(values)) if values else Class()
    skips = [(Row(0, name, 1, (values or 7,)), "cut\tshort") for name in names]
    saved = skipped.HEADER + skipped.format_rows(skips, label)
    entries = read(saved, names, multi_label=bool(values))
    assert [row.name for row in rows(entries)] == names
    assert numbers_of(entries) == [values or [7]] * len(names)
    assert not re.search(rb"^[=+@-]", skipped.format_rows(skips[:1], label))


def test_skipped_labels_are_numbers_whatever_the_classes_are_called():
    saved = skipped.HEADER + skipped.format_rows([(Row(0, b"a.jpg", 9, (1,)), "gone")], Class())
    assert pairs(read(saved, classes=["1", "2"])) == [("a.jpg", 1)]
    with pytest.raises(ConvertError, match=r"L:2: a\.jpg: the label 1 is neither"):
        resolved(read(saved, classes=["1"]))
    assert pairs(read(saved.replace(b"\t", b";"))) == [("a.jpg", 1)]
    assert "none was skipped" in refusal(skipped.HEADER)


def test_names_that_are_not_utf8_survive_in_any_locale(tmp_path):
    made = make_set(tmp_path, 3)
    root, names = bytes(made.root), [b"caf\xe9 1.jpg", "naïve.jpg".encode(), b"sp\xe4t.jpg"]
    for old, new in zip(made.names[:2], names, strict=False):
        os.rename(made.root / old, root + b"/" + new)
    made.list.write_bytes(b"".join(b"/%s %d\r\n" % (name, n) for n, name in enumerate(names)))
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    out, again = tmp_path / "out", tmp_path / "again"

    cli("imageset", "--workers=1", made.root, made.list, out, env=plain)
    assert [key for key, _ in records(out)] == [b"00000000_/" + names[0], b"00000001_/" + names[1]]
    assert skipped_rows(out) == [["/sp\udce4t.jpg", "2", "3", "the file is missing"]]

    os.rename(made.root / made.names[2], root + b"/" + names[2])
    cli("imageset", "--workers=1", made.root, out / "skipped.tsv", again, env=plain)
    [(key, value)] = records(again)
    assert (key, Datum.FromString(value).label) == (b"00000000_/" + names[2], 2)


def test_a_run_with_several_labels_leaves_a_list_of_what_it_skipped(tmp_path):
    made = make_set(tmp_path, 1)
    made.list.write_text(f"{made.names[0]} 1 2\ngone.jpg -3 0.1\n")
    cli("imageset", "--workers=1", "--multi-label", made.root, made.list, tmp_path / "out")
    entries, _ = load(Job(made.root, tmp_path / "out/skipped.tsv", "again", multi_label=True))
    assert (entries.name(0), numbers_of(entries)) == (b"gone.jpg", [[-3, 0.1]])


def test_the_command_names_a_wrong_line_and_writes_nothing(photos, tmp_path):
    with photos.list.open("a") as file:
        file.write("c0/00000.jpg 1 2\n")
    done = cli("imageset", photos.root, photos.list, tmp_path / "out", status=1)
    assert f"{photos.list}:13: there are several labels (1 2)" in done.stderr
    assert not list(tmp_path.glob("out*"))


def test_a_list_may_mix_both_forms_of_an_accent():
    names = [f"\xe9{n}.jpg" for n in range(20)]
    saved = "".join(f"{name} 0\n" for name in [*names, "e\u03010.jpg"])
    assert pairs(read(saved, names))[-1] == (names[0], 0)


def test_many_labels_after_a_bare_name_cost_few_looks_for_files():
    asked = []
    name, labels = caffe.split_label(
        b"a" + b" 1" * 9000, lambda name: asked.append(name) or name == b"a"
    )
    assert (name, len(labels.split())) == (b"a", 9000)
    assert len(asked) < 300
