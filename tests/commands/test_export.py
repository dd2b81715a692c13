import contextlib
import io
import json
import shlex
import shutil
import tarfile

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from listing import labels_of
from readback import CLASSES, KINDS, boxes, caffe_converts, raw_datum, same, write_lmdb
from readback import made as made
from samples import by_pillow
from support import (
    FOR_BOXES,
    FOR_COLUMNS,
    cli,
    make_set,
    manifest,
    needs_module,
    photo,
    pixels,
    records,
)

from convert import ConvertError, Job, convert_imageset
from convert.catalog import FORMATS
from convert.cli.main import commands
from convert.commands.export import export_dataset
from convert.dataset.records import open_records
from convert.run.source import load


def export(dataset, folder, fix=False):
    return export_dataset(open_records(dataset), folder, fix, workers=2, show_progress=False)


def convert_back(command):
    words = shlex.split(command)
    commands.main([*words[1:], "--workers=1"], standalone_mode=False)
    return words[-1]


def contents(*datasets):
    found = []
    for stored in map(open_records, datasets):
        for index in range(len(stored)):
            file, raw = stored.image(index)
            found.append((stored.labels(index), file and bytes(file), raw is None or raw.tolist()))
    return found


@pytest.mark.exhaustive(after=3)
@pytest.mark.parametrize("kind", KINDS)
def test_the_commands_give_the_same_records_back(made, tmp_path, kind):
    again = [convert_back(line) for line in export(made.dataset(kind), tmp_path / "it's $(here)")]
    assert contents(*again) == contents(made.dataset(kind))
    if kind == "nntrainer":
        for out, name in zip(again, ("train.dat", "val.dat"), strict=True):
            with open(f"{out}/{name}", "rb") as file:
                assert file.read() == (made.dataset(kind) / name).read_bytes()
    elif manifest(again[0])["format"] != "sframe":
        assert manifest(again[0])["checksum"] == manifest(made.dataset(kind))["checksum"]


def rows(**columns):
    return [{key: cell(at) for key, cell in columns.items()} for at in range(6)]


CELLS = {
    "caption": lambda at: ["007", 'a "b",\nc', None, "", " é ", "1"][at],
    "id": lambda at: 2**60 + at,
    "width": lambda at: [1.0, None, 2.5][at % 3],
    "a,b": lambda at: at % 2 == 0,
}
ONE, TAGS = {"label_column": "y"}, {"label_column": "y", "tags": ","}
KEEP = {"keep": tuple(CELLS)}
# Each source's rows, and the options that read them.
SOURCES = {
    "numbers": (rows(y=lambda at: at % 3), ONE),
    "no labels": (rows(), {}),
    "names and -1": (rows(y=lambda at: at % 3 - 1), ONE | {"classes": ["a b", "a\nb"]}),
    "numerals": (rows(y=lambda at: str(at % 3)), ONE | {"classes": ["2", "0", "1"]}),
    "fractions": (rows(y=lambda at: [at / 3, -1]), ONE | {"multi_label": True}),
    "tags": (rows(y=lambda at: ["7", "1"][: at % 3]), TAGS),
    "captions alone": (rows(**CELLS), KEEP),
    "columns and -1": (rows(y=lambda at: at % 3 - 1, **CELLS), ONE | KEEP | {"classes": CLASSES}),
    "columns and numerals": (
        rows(y=lambda at: str(at % 2), **CELLS),
        ONE | KEEP | {"classes": ["1", "0"]},
    ),
    "columns and tags": (rows(y=lambda at: ["7", "1"][: at % 3], **CELLS), TAGS | KEEP),
    "columns and words": (rows(y=lambda at: ["b", "a"][: at % 3], **CELLS), TAGS | KEEP),
    "boxes": (rows(id=lambda at: 9 - at), {}),
    "boxes cropped": (rows(), {"resize": (7, 23), "fit": "crop"}),
    "boxes without ids": (rows(), {}),
    "boxes and columns": (rows(id=lambda at: at, note=CELLS["caption"]), {"keep": "note"}),
}
OPTIONS = {
    "png from jpg": {"encode_type": "png", "resize": 16},
    "gray files": {"gray": True, "quality": 60, "encoded": True},
    "gray pixels": {"gray": True, "encoded": False},
    "raw": {"encoded": False, "resize": 9, "fit": "pad"},
    "splits": {"split": {"train": 0.5, "val": 0.5}, "shuffle": True},
    "offset": {"label_offset": 3},
    "scaled": {"scale": -0.1, "pixel_mean": (-3,), "channel_order": "bgr", "num_classes": (9,)},
}
QUICK = {
    "lmdb-names and -1",
    "lmdb-tags",
    "leveldb-gray pixels",
    "webdataset-png from jpg",
    "webdataset-columns and tags",
    "webdataset-boxes without ids",
    "parquet-gray files",
    "parquet-boxes and columns",
    "tfrecord-boxes",
    "tfrecord-offset",
    "sframe-columns and -1",
    "nntrainer-scaled",
}


def case(to, source, options, name):
    marks = () if name in QUICK else pytest.mark.exhaustive
    return pytest.param(to, source, options, id=name, marks=marks)


def cases():
    """Each source and each option, in every format that takes it."""
    for to in FORMATS:
        for source, (_, options) in SOURCES.items():
            refusals = (
                "boxes" in source and to not in FOR_BOXES,
                "keep" in options and to not in FOR_COLUMNS,
                "-1" in source and to == "nntrainer",
            )
            if not any(refusals):
                yield case(to, source, {}, f"{to}-{source}")
        for name, options in OPTIONS.items():
            with contextlib.suppress(ConvertError):
                Job("root", None, "out", to=to, **options)
                yield case(to, "numbers", options, f"{to}-{name}")


def write_source(folder, source):
    images, (cells, options) = make_set(folder, 6, size=(20, 14)), SOURCES[source]
    table = [{"file_name": name} | row for name, row in zip(images.names, cells, strict=True)]
    if "classes" in options:
        (folder / "classes.json").write_text(json.dumps(options["classes"]))
        options = options | {"classes": folder / "classes.json"}
    if "boxes" in source:
        table = [{"id": row["file_name"]} | row for row in table]
        coco = {
            "images": table,
            "categories": [{"id": n, "name": name} for n, name in enumerate(CLASSES)],
            "annotations": [
                {"image_id": row["id"], "category_id": n, "bbox": box}
                for at, row in enumerate(table)
                for n, box in enumerate(boxes(at))
            ],
        }
        table = [coco]
    listed = folder / ("coco.json" if "boxes" in source else "table.jsonl")
    listed.write_text("".join(json.dumps(row) + "\n" for row in table))
    return images.root, listed, options


def stored_bytes(*datasets):
    """Each shard's checksum, and the side files that declare its features."""
    sums = [shard["checksum"] for out in datasets for shard in manifest(out)["shards"]]
    first = manifest(datasets[0])
    return sums, [first.get(key) for key in ("classes", "columns", "sample")]


@pytest.mark.parametrize(("to", "source", "options"), list(cases()))
def test_every_format_and_option_comes_back_byte_for_byte(tmp_path, caplog, to, source, options):
    if package := FORMATS[to].package:
        needs_module(package, f"pip install {package}")
    root, listed, reading = write_source(tmp_path, source)
    first = tmp_path / f"files-{to}"  # Where the command would usually write.
    convert_imageset(Job(root, listed, first, to=to, workers=1, **reading, **options))
    again = [convert_back(command) for command in export(first, tmp_path / "files")]
    assert stored_bytes(*again) == stored_bytes(first)
    assert "differently" not in caplog.text


def test_another_programs_fields_are_kept_though_its_first_sample_lacks_them(tmp_path):
    image = cv2.imencode(".png", photo(0))[1].tobytes()
    files = {"0.png": image, "0.cls": b"1", "1.png": image, "1.cls": b"0"}
    files["1.json"] = b'{"note": "late", "exif": {"a": 1}}'
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    (command,) = export(tmp_path / "a.tar", tmp_path / "files")
    again = [labels for labels, *_ in contents(convert_back(command))]
    assert [(each.label, each.cells["note"]) for each in again] == [(1, None), (0, "late")]
    assert [each.cells["exif"] for each in again] == [None, {"a": 1}]


@pytest.mark.parametrize("to", ["lmdb", "parquet", "tfrecord"])
def test_mixed_types_with_metadata_and_alpha_come_back(tmp_path, caplog, to):
    if package := FORMATS[to].package:
        needs_module(package, f"pip install {package}")
    for at, kind in enumerate(("JPEG", "PNG", "WEBP", "JPEG")):
        (folder := tmp_path / "images" / "ab"[at // 2]).mkdir(parents=True, exist_ok=True)
        data = by_pillow(kind, photo(at), "RGBA" if kind == "PNG" else "RGB", xmp=b"private")
        (folder / f"{at}.{kind.lower()}").write_bytes(data)
    options = {"encoded": True, "keep_metadata": True, "background": "none", "workers": 1}
    convert_imageset(Job(tmp_path / "images", None, tmp_path / "first", to=to, **options))
    (command,) = export(tmp_path / "first", tmp_path / "files")
    assert stored_bytes(convert_back(command)) == stored_bytes(tmp_path / "first")
    assert "dataset mixes" not in caplog.text


def test_boxes_numbered_from_0_come_back(tmp_path):
    root, listed, _ = write_source(tmp_path, "boxes")
    first = tmp_path / "first"
    convert_imageset(Job(root, listed, first, to="tfrecord", label_offset=0, workers=1))
    (command,) = export(first, tmp_path / "files")
    assert stored_bytes(convert_back(command)) == stored_bytes(first)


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
    assert labels_of(entries) == list(range(len(names)))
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


@pytest.mark.exhaustive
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
    content = manifest(store)
    content["schema"]["label"]["classes"] = ["two\nlines", '"b"', "c;"]
    (store / "manifest.json").write_text(json.dumps(content))
    (command,) = export(store, tmp_path / "files")
    assert manifest(convert_back(command))["classes"] == ["two\nlines", '"b"', "c;"]
