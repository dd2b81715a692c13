import json
import shlex
import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from readback import KINDS, caffe_converts, raw_datum, same, write_lmdb
from readback import made as made
from support import cli, manifest, photo, pixels, records

from convert import ConvertError, Job
from convert.commands.export import export_dataset
from convert.dataset.records import open_records
from convert.run.source import load


def export(dataset, folder, fix=False):
    return export_dataset(open_records(dataset), folder, fix, workers=2, show_progress=False)


def convert_back(command):
    words = shlex.split(command)
    cli(*words[1:], "--workers=1")
    return words[-1]


def contents(*datasets):
    found = []
    for stored in map(open_records, datasets):
        for index in range(len(stored)):
            file, raw = stored.image(index)
            found.append((stored.labels(index), file and bytes(file), raw is None or raw.tolist()))
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_the_commands_give_the_same_records_back(made, tmp_path, kind):
    again = [convert_back(line) for line in export(made.dataset(kind), tmp_path / "it's $(here)")]
    assert contents(*again) == contents(made.dataset(kind))
    if kind == "nntrainer":
        for out, name in zip(again, ("train.dat", "val.dat"), strict=True):
            with open(f"{out}/train.dat", "rb") as file:
                assert file.read() == (made.dataset(kind) / name).read_bytes()
    elif manifest(again[0])["format"] != "sframe":
        assert manifest(again[0])["checksum"] == manifest(made.dataset(kind))["checksum"]


def test_a_store_that_caffe_wrote_comes_back_byte_for_byte(photos, tmp_path):
    store = caffe_converts(photos, tmp_path / "db", "--shuffle")
    done = cli("export", store, tmp_path / "files")
    assert "12 files kept a name" in done.stderr
    assert records(convert_back(done.stdout)) == records(store)
    export(store, tmp_path / "fixed", fix=True)
    assert len(list(tmp_path.glob("fixed/images/*/*.jpg.png"))) == 12


def check_names(folder, names):
    """Whatever the keys, each image is found again through the list, and none lies outside."""
    items = [(b"%08d_%b" % (n, name), raw_datum(photo(n, 3, 2), n)) for n, name in enumerate(names)]
    out = folder / "deep/down/files"
    export(write_lmdb(folder / "db", items), out)
    written = {f for f in folder.rglob("*") if f.is_file() and f.suffix != ".mdb"}
    assert {f for f in written if not f.is_relative_to(out / "images")} == {out / "list.txt"}
    entries, root = load(Job(out / "images", out / "list.txt", "unused"))
    rows = entries.rows(np.arange(len(entries), dtype=np.uint32), 0)
    assert [row.label for row in rows] == list(range(len(names)))
    for row, (_, value) in zip(rows, items, strict=True):
        assert same(cv2.imdecode(np.frombuffer(root.read(row), "u1"), 1), pixels(value))
    return [row.name for row in rows]


def test_no_key_writes_outside_or_over_another(tmp_path):
    kept = [b"/a/b.png", b"sp ace.png", b"caf\xe9.png", b"#1.png", b"00000007.png", b"plain"]
    kept.append(bytes(tmp_path / "absolute.png"))
    unfit = [b"../up.png", b"a/../../../up.png", b"..", b"", b"a/", b"a//b.png", b"new\nline.png"]
    unfit += [b"nul\0.png", b"x" * 300, b"plain", b" lead.png"]
    found = check_names(tmp_path, kept + unfit)
    assert found[: len(kept)] == kept
    assert not set(found[len(kept) :]) & set(unfit)


PIECES = [b"a", b"/", b".", b"..", b" ", b"1", b".png", b",", b'"', b"\\", b"#", b"\xff", b"\t"]


@settings(max_examples=80)
@given(
    st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map(b"".join), min_size=1, max_size=5)
)
def test_any_keys(tmp_path_factory, names):
    check_names(tmp_path_factory.mktemp("keys"), names)


def test_a_repeated_line_keeps_its_name(tmp_path):
    value = raw_datum(photo(0), 1)
    export(
        write_lmdb(tmp_path / "db", [(b"%08d_a.png" % n, value) for n in (0, 1)]), tmp_path / "x"
    )
    assert (tmp_path / "x/list.txt").read_text() == "a.png 1\na.png 1\n"


def test_nothing_is_written_over_and_a_failure_leaves_nothing(tmp_path):
    store = write_lmdb(tmp_path / "db", [(b"a", raw_datum(photo(0), 1)), (b"b", b"junk")])
    with pytest.raises(ConvertError, match="already exists"):
        export(store, store)
    with pytest.raises(ConvertError, match="record 1: it is not a Datum"):
        export(store, tmp_path / "files")
    assert not list(tmp_path.glob("files/*"))


def test_class_names_that_look_like_syntax_come_back(made, tmp_path):
    store = shutil.copytree(made.dataset("shards"), tmp_path / "db")
    content = manifest(store) | {"classes": ["two\nlines", '"b"', "c;"]}
    (store / "manifest.json").write_text(json.dumps(content))
    (command,) = export(store, tmp_path / "files")
    assert manifest(convert_back(command))["classes"] == ["two lines", '"b"', "c;"]
