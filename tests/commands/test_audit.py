"""convert audit, on datasets and folders with copies planted in them."""

import dataclasses
import io
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import cv2
import lmdb
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow
from support import TOP, Datum, cli, needs_module, photo, records
from whole import write

import convert
from convert import ConvertError, Job
from convert.catalog import FORMATS
from convert.cli.datasets import audit
from convert.commands.audit import search, signature
from convert.formats.record import Image

HOSTILE = "<b>&'x.jpg"


def picture(seed):
    """Shapes on smooth colour: a copy is known by its edges."""
    image, random = photo(seed, 160, 120) // 4 * 3, np.random.RandomState(seed)
    for x, y, radius, *colour in random.randint(5, [160, 120, 25, 220, 220, 220], (12, 6)).tolist():
        cv2.circle(image, (x, y), radius, colour, -1)
    return image


def jpeg(image, quality=95):
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def run(*words):
    words = [*map(str, words), "--workers=2"]
    return CliRunner().invoke(audit, words, standalone_mode=False, catch_exceptions=False).stdout


def found(*datasets):
    return json.loads(run("--json", *datasets))


def groups(report):
    return [[record["name"] for record in group["records"]] for group in report["groups"]]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder, marked = tmp_path_factory.mktemp("audit"), np.full((600, 600, 3), 255, np.uint8)
    marked[300:302, 300:302] = 0
    files = {f"{n}.jpg": (jpeg(picture(n)), n % 2, "train") for n in range(12)} | {
        "exact.jpg": (jpeg(picture(0)), 0, "train"),
        "rough.jpg": (jpeg(picture(1), 50), 1, "val"),
        "half.jpg": (jpeg(cv2.resize(picture(1), (80, 60))), 1, "train"),
        HOSTILE: (jpeg(cv2.convertScaleAbs(picture(2), alpha=1.1), 85), 1, "train"),
        "alone.jpg": (jpeg(picture(99)), 0, "val"),
        "black.jpg": (jpeg(picture(0) * 0), 0, "train"),
        "black-too.jpg": (jpeg(picture(0) * 0), 1, "val"),
        "marked.jpg": (jpeg(marked), 0, "val"),
    }
    for name, (content, _, _) in files.items():
        (folder / name).write_bytes(content)
    for part in ("train", "val", "all"):
        lines = (f"{name} {row[1]}\n" for name, row in files.items() if part in (row[2], "all"))
        (folder / f"{part}.txt").write_text("".join(lines))
    for part in ("train", "val"):
        convert.convert_imageset(job(folder, part, folder / "both" / part, encoded=True))
    return folder


def job(source, part, out, **options):
    return Job(source, source / f"{part}.txt", out, workers=1, device="cpu", **options)


def test_it_finds_copies_leaks_conflicts_and_blanks_worst_first(source):
    report = found(source / "both")
    assert groups(report) == [
        ["black-too.jpg", "black.jpg"],
        ["rough.jpg", "1.jpg", "half.jpg"],
        ["2.jpg", HOSTILE],
        ["0.jpg", "exact.jpg"],
    ]
    kinds = [[key for key in ("exact", "leaks", "conflicts") if g[key]] for g in report["groups"]]
    assert kinds == [["exact", "leaks", "conflicts"], ["leaks"], ["conflicts"], ["exact"]]
    assert [record["name"] for record in report["blank"]] == ["black.jpg", "black-too.jpg"]
    assert (report["format_version"], report["exact_copies"], report["near_copies"]) == (1, 2, 3)
    assert report == found(source / "both/train", source / "both/val")
    assert groups(report) == groups(found(source / "both/train", source / "both/val/data.mdb"))


def test_the_command_prints_a_summary_and_its_list_cures_the_source(source, tmp_path):
    before = records(source / "both/train")
    words = "audit", "train", "val", "--list", tmp_path / "drop", "--report", tmp_path / "a.html"
    assert cli(*words, cwd=source / "both", status=1).stdout.splitlines() == [
        "Audited 20 records: 16 in train, 4 in val.",
        "  Copies     2 exact and 3 near, of 4 images",
        "  Leaks      2 of the 4 images in val (50.0%) have a copy in train",
        "  Conflicts  the copies of 2 images have different labels",
        "  Blank      2 images",
    ]
    assert records(source / "both/train") == before
    page = (tmp_path / "a.html").read_text()
    assert page.count("<img") == 11
    assert HOSTILE not in page
    assert page.index("rough.jpg") < page.index("&lt;b&gt;&amp;") < page.index("exact.jpg")
    dropped = ["1.jpg", "black.jpg", "exact.jpg", "half.jpg", HOSTILE]
    assert sorted((tmp_path / "drop").read_text().split()) == sorted(dropped)
    cured = job(source, "all", tmp_path / "cured", exclude=tmp_path / "drop")
    assert convert.convert_imageset(cured).written == 15
    assert not found(tmp_path / "cured")["groups"]


@pytest.mark.exhaustive(after=3)
@pytest.mark.parametrize("to", FORMATS)
def test_it_covers_the_splits_of_any_format(source, tmp_path, to):
    if package := FORMATS[to].package:
        needs_module(package, f"pip install {package}")
    options = {"to": to, "resize": 64}
    names = [line.split()[0] for line in (source / "train.txt").read_text().splitlines()]
    rows = (f"{name},0,{'train' if at < 8 else 'test'}\n" for at, name in enumerate(names))
    (table := tmp_path / "table.csv").write_text("image,label,fold\n" + "".join(rows))
    options |= {"split_column": "fold", "workers": 1}
    convert.convert_imageset(Job(source, table, tmp_path / "out", **options))
    report = found(tmp_path / "out")
    assert [(part["split"], part["records"]) for part in report["parts"]] == [
        ("train", 8),
        ("test", 8),
    ]
    assert [len(names) for names in groups(report)] == [2, 2, 2]
    for group in report["groups"]:
        splits = [record["split"] for record in group["records"]]
        assert group["leaks"] == (splits == ["test", "train"])
    assert report["leaks"]


@pytest.mark.parametrize("ink", [0, 255])
def test_drawings_in_alpha_are_told_apart(tmp_path, ink):
    (tmp_path / "in/a").mkdir(parents=True)
    for name, seed, side in (
        ("one", 0, 160),
        ("same", 0, 160),
        ("small", 0, 80),
        ("other", 1, 160),
    ):
        alpha = cv2.resize(picture(seed)[..., 0], (side, side * 3 // 4))
        cv2.imwrite(str(tmp_path / f"in/a/{name}.png"), np.dstack([alpha * 0 + ink] * 3 + [alpha]))
    for out, options in (("files", {"to": "webdataset", "shuffle": False}), ("raw", {})):
        options |= {"workers": 1, "background": "none"}
        convert.convert_imageset(Job(tmp_path / "in", None, tmp_path / out, **options))
    for report in (found(tmp_path / "files"), found(tmp_path / "in")):
        assert groups(report) == [["a/one.png", "a/same.png", "a/small.png"]]
        assert (report["exact_copies"], report["blank_images"]) == (1, 0)
    report = found(tmp_path / "raw")  # These have lost their alpha.
    assert (report["groups"], report["blank_images"]) == ([], 4)


def test_raw_and_gray_records_are_copies_of_their_files(source, tmp_path):
    for name, options in (("raw", {"resize": 100}), ("gray", {"gray": True})):
        convert.convert_imageset(job(source, "val", tmp_path / name, **options))
    report = found(source / "both/val", tmp_path / "raw", tmp_path / "gray")
    assert groups(report)[:2] == [["rough.jpg"] * 3, ["alone.jpg"] * 3]


def test_the_list_never_drops_the_only_name_of_an_image(source, tmp_path, caplog):
    (source / "twice.txt").write_text("0.jpg 0\n0.jpg 0\nexact.jpg 0\n")
    convert.convert_imageset(job(source, "twice", tmp_path / "out"))
    run(tmp_path / "out", "--list", tmp_path / "drop")
    assert (tmp_path / "drop").read_text() == "exact.jpg\n"
    assert "is not listed, since a record that stays has the same name" in caplog.text


def test_the_largest_copy_in_a_split_is_kept_and_only_a_leak_fails(source, tmp_path):
    (source / "sizes.txt").write_text("half.jpg 1\n1.jpg 1\n")
    convert.convert_imageset(job(source, "sizes", tmp_path / "out", encoded=True))
    done = cli("audit", tmp_path / "out", "--list", tmp_path / "drop", "--report=-", "--quiet")
    assert (tmp_path / "drop").read_text() == "half.jpg\n"
    assert (done.stdout[:15], done.stderr) == ("<!doctype html>", "")


def test_a_damaged_record_is_named(source, tmp_path):
    store = shutil.copytree(source / "both/train", tmp_path / "store")
    key, value = records(store)[5]
    datum = Datum.FromString(value)
    datum.data = datum.data[:1500]
    with lmdb.open(str(store), map_size=1 << 24) as env, env.begin(write=True) as transaction:
        transaction.put(key, datum.SerializeToString())
    with pytest.raises(ConvertError, match="store: record 5: the JPEG is truncated"):
        run(store)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("val val", "given twice"),
        ("val missing", "missing is missing"),
        ("val --keep caption", "--keep is for image files"),
        (".. ../val.txt --list ../val.txt", "one of the audit's inputs"),
        (".. ../val.txt --list ../train.txt", "holds more than names"),
        (".. ../val.txt --list ../0.jpg", "holds more than names"),
        ("memory://bucket/photos?signed", "a URL without a query"),
        ("val --list val/data.mdb", "is inside the dataset"),
        ("val --list train", "cannot be a file"),
        ("val --report a.txt", "ends in .html"),
        ("val --report a.html --list a.html", "the same file"),
    ],
)
def test_slips_are_refused(source, monkeypatch, words, message):
    monkeypatch.chdir(source / "both")
    with pytest.raises(ConvertError, match=message):
        run(*words.split())


def png(image):
    return cv2.imencode(".png", image)[1].tobytes()


def turned(image):
    """A JPEG that lies on its side, and that EXIF puts upright."""
    exif, file = Pillow.Exif(), io.BytesIO()
    exif[0x112] = 6
    Pillow.fromarray(np.rot90(image[:, :, ::-1])).save(file, "JPEG", quality=70, exif=exif)
    return file.getvalue()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    files = {
        "cat/a-small.jpg": jpeg(cv2.resize(picture(0), (80, 60))),
        "cat/b.jpg": jpeg(picture(0)),
        "cat/c-turned.jpg": turned(picture(0)),
        "cat/cut.jpg": jpeg(picture(5))[:1500],
        "cat/d.jpg": jpeg(picture(1)),
        "dog/d.jpg": jpeg(picture(1)),
        "dog/e.jpg": jpeg(picture(2)),
        "dog/empty.jpg": b"",
        "dog/empty-too.jpg": b"",
    }
    return write(tmp_path_factory.mktemp("files") / "photos", files)


@pytest.mark.parametrize("packing", [None, "zip", "tar", "gztar"])
def test_a_folder_or_an_archive_is_audited_and_cured(photos, tmp_path, packing):
    root = shutil.make_archive(tmp_path / "photos", packing, photos) if packing else photos
    drop, page = tmp_path / "drop.txt", tmp_path / "a.html"
    report = found(root, "--list", drop, "--report", page)
    assert groups(report) == [
        ["cat/d.jpg", "dog/d.jpg"],
        ["cat/b.jpg", "cat/c-turned.jpg", "cat/a-small.jpg"],
    ]
    assert [record["class"] for record in report["groups"][0]["records"]] == ["cat", "dog"]
    assert (report["records"], report["conflicting_groups"], report["blank_images"]) == (9, 1, 0)
    assert {file["name"]: file["reason"] for file in report["unreadable"]} == {
        "cat/cut.jpg": "the JPEG is truncated",
        "dog/empty.jpg": "the file is empty",
        "dog/empty-too.jpg": "the file is empty",
    }
    assert "cat/cut.jpg" in page.read_text()
    assert "120x160" not in page.read_text()
    cured = Job(root, None, tmp_path / "out", exclude=drop, max_skipped=3, workers=1, device="cpu")
    assert convert.convert_imageset(cured).written == 3
    assert not found(root, "--exclude", drop)["groups"]
    assert found(root, "--list", drop) == report


def test_a_folder_needs_no_classes(photos):
    assert cli("audit", "cat", cwd=photos).stdout.splitlines() == [
        "Audited 5 images in cat.",
        "  Copies     0 exact and 2 near, of 1 image",
        "  Conflicts  none",
        "  Blank      none",
        "  Unreadable 1 file, such as cut.jpg: the JPEG is truncated",
    ]


def test_a_second_folder_of_images_is_no_list(photos, source):
    assert found(photos / "cat", photos / "dog")["leaking_groups"] == 1
    for paths in ([photos, source / "both/val"], [source / "both/val", photos]):
        assert groups(found(*paths))[0] == ["rough.jpg", "cat/d.jpg", "dog/d.jpg"]


def test_a_folder_of_annotations_is_a_list(photos, tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for stem, kind in (("b", "cat"), ("a-small", "lynx")):
        content = f"<filename>{stem}.jpg</filename><object><name>{kind}</name>{box}</object>"
        write(tmp_path, {f"boxes/{stem}.xml": f"<annotation>{content}</annotation>".encode()})
    (group,) = found(photos / "cat", tmp_path / "boxes", "--report", tmp_path / "a.html")["groups"]
    assert [record["label"] for record in group["records"]] == [["cat"], ["lynx"]]
    assert group["conflicts"]


def test_a_table_gives_the_splits_and_its_names_are_listed(source, tmp_path):
    rows = "half,a b,val\n1,a b,train\n0,a,train\nalone,b,val\nexact,b,train\n"
    (table := tmp_path / "table.csv").write_text("id,tags,fold\n" + rows)
    words = source, table, "--split-column=fold", "--tags= "
    report = json.loads(
        cli("audit", *words, "--json", "--list", tmp_path / "drop", status=1).stdout
    )
    assert [(p["split"], p["records"]) for p in report["parts"]] == [("train", 3), ("val", 2)]
    assert groups(report) == [["half.jpg", "1.jpg"], ["0.jpg", "exact.jpg"]]
    assert [group["conflicts"] for group in report["groups"]] == [False, True]
    cured = found(*words, "--exclude", tmp_path / "drop")
    assert (cured["records"], cured["groups"]) == (3, [])


def test_two_spellings_of_a_name_are_not_listed(source, tmp_path):
    (listed := tmp_path / "list.txt").write_text("0.jpg 0\n./0.jpg 0\ngone.jpg 0\n")
    report = found(source, listed, "--list", tmp_path / "drop")
    assert (report["exact_copies"], (tmp_path / "drop").read_text()) == (1, "")
    assert [file["reason"] for file in report["unreadable"]] == ["the file is missing"]
    assert found(source, listed, "--exclude", tmp_path / "drop") == report


def test_the_best_copy_has_most_pixels_then_is_lossless_then_larger(tmp_path):
    image = picture(0)
    files = {
        "a-small.png": png(cv2.resize(image, (80, 60))),
        "b-rough.jpg": jpeg(image, 60),
        "c-fine.jpg": jpeg(image) + bytes(100_000),
        "d.png": png(image),
        "e.png": png(image),
        "f-large.jpg": jpeg(cv2.resize(image, (320, 240)), 60),
    }
    best_first = ["f-large.jpg", "d.png", "e.png", "c-fine.jpg", "b-rough.jpg", "a-small.png"]
    assert groups(found(write(tmp_path, files))) == [best_first]


def test_white_drawings_in_the_same_black_frame_differ(tmp_path):
    for seed in range(2):
        bgra = np.dstack([np.full((120, 160, 3), 255, np.uint8), picture(seed)[..., 0]])
        cv2.rectangle(bgra, (9, 9), (150, 110), (0, 0, 0, 255), 6)
        write(tmp_path, {f"{seed}.png": png(bgra)})
    assert groups(found(tmp_path)) == []


def test_captions_are_shown_and_their_conflicts_counted_apart(source, tmp_path):
    rows = "0.jpg,a,<i>One & two\nexact.jpg,a,Three\n1.jpg,a,Same\nhalf.jpg,b,Same\nrough.jpg,a,\n"
    (table := tmp_path / "table.csv").write_text("image,label,caption\n" + rows)
    options = {"to": "webdataset", "keep": "caption", "workers": 1}
    convert.convert_imageset(Job(source, table, tmp_path / "out", **options))
    for words in ([source, table, "--keep=caption"], [tmp_path / "out"]):
        report = found(*words, "--report", tmp_path / "a.html")
        assert (report["caption_conflicts"], report["conflicting_groups"]) == (1, 1)
        kinds = [(group["conflicts"], group["captions_differ"]) for group in report["groups"]]
        assert kinds == [(True, False), (False, True)]
        page = (tmp_path / "a.html").read_text()
        assert "&lt;i&gt;One &amp; two" in page
        assert "the copies of 1 image have different captions" in page


def test_a_file_that_crashes_its_decoder_is_unreadable(tmp_path, monkeypatch):
    files = {f"{n:02}.jpg": jpeg(picture(n % 39)) for n in range(40)}
    fingerprint = signature.fingerprint

    def crash(image):
        if image.file == files["07.jpg"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return fingerprint(image)

    monkeypatch.setattr(signature, "fingerprint", crash)
    report = found(write(tmp_path, files))
    assert [file["name"] for file in report["unreadable"]] == ["07.jpg"]
    assert groups(report) == [["00.jpg", "39.jpg"]]


def test_python_gets_the_json_and_the_names_to_drop_beside_threads(source, tmp_path, caplog):
    (listed := tmp_path / "list.txt").write_text("0.jpg 0\n0.jpg 0\nexact.jpg 1\n")
    threads = cv2.getNumThreads()
    with ThreadPoolExecutor() as pool:
        one = pool.submit(convert.audit, source, listed, report=tmp_path / "a.html", workers=1)
        both = convert.audit([source / "both/train", source / "both/val"], workers=1)
    result, report = one.result(), found(source, listed)
    assert (result.drop, both.leaking_groups, both.leaks[0].images) == (("exact.jpg",), 2, 2)
    plain = json.dumps(dataclasses.asdict(result)).replace('"class_name"', '"class"')
    assert json.loads(plain) | {"format_version": 1} == report | {"drop": ["exact.jpg"]}
    assert "a record that stays has the same name" in caplog.text
    assert "exact.jpg" in (tmp_path / "a.html").read_text()
    assert cv2.getNumThreads() == threads
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.records = 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "missing"}, "missing is missing"),
        ({"path": []}, "Give one"),
        ({"path": ["a", "b"], "list_file": "c"}, "several without list_file"),
        ({"path": "a", "workers": 0}, "workers"),
        ({"path": "a", "resize": 8}, "no option resize"),
    ],
)
def test_python_slips_are_refused(arguments, message):
    with pytest.raises(ConvertError, match=message):
        convert.audit(**arguments)


def test_the_manuals_python_example_works(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").symlink_to(source)
    shutil.copy(source / "train.txt", tmp_path)
    exec((TOP / "docs/audit.md").read_text().partition("```python")[2].partition("```")[0], {})
    assert "['0.jpg', 'exact.jpg']" in capsys.readouterr().out


def test_a_changed_spot_or_colour_makes_another_image():
    def is_copy(image):
        pair = (signature.thumbnail(Image(jpeg(one))) for one in (picture(3), image))
        return signature.are_copies(*pair)

    spotted = picture(3)
    spotted[50:58, 50:58] = 255
    assert is_copy(cv2.convertScaleAbs(picture(3), alpha=0.9))
    assert not is_copy(spotted)
    assert not is_copy(picture(3)[:, :, ::-1])


@given(st.lists(st.integers(0, 30), max_size=80))
def test_matching_joins_close_fingerprints_and_no_others(kinds):
    random, kinds = np.random.RandomState(0), np.array(kinds, np.uint64)
    bits = (random.rand(31, 256) < 0.5)[kinds] ^ (random.rand(len(kinds), 256) < 0.02)
    pairs = search.close_pairs(np.packbits(bits, axis=1).view(np.uint64), np.arange(len(kinds)))
    firsts = [kinds.tolist().index(kind) for kind in kinds]
    assert search.components(len(kinds), pairs).tolist() == firsts


@pytest.mark.parametrize("packed", [None, "zip", "gztar"])
def test_files_are_audited_with_their_captions_and_without_their_masks(tmp_path, packed):
    (root := tmp_path / "in").mkdir()
    for number in range(3):
        (root / f"{number}.jpg").write_bytes(jpeg(picture(number % 2)))
        (root / f"{number}.txt").write_text(f"text {number}")
        cv2.imwrite(str(root / f"{number}_mask.png"), np.zeros((120, 160), np.uint8))
    root = shutil.make_archive(root, packed, root) if packed else root
    said = CliRunner().invoke(audit, ["--masks", "_mask.png", "--nolabel", str(root)]).output
    assert "Audited 3 images" in said
    assert "the copies of 1 image have different captions" in said
