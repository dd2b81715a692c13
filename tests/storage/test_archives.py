"""An archive as ROOT gives the records of its unpacked tree."""

import io
import json
import os
import tarfile
import unicodedata
import zipfile

import numpy as np
import pytest
from faults import slowdisk, started, until
from hypothesis import given
from hypothesis import strategies as st
from listing import pairs
from packing import tar_of, zip_of
from readback import flip
from support import all_records, cli, make_set, needs_module, records, skipped_rows, write_list

from convert import ConvertError, Job, convert_imageset
from convert.run.source import load
from convert.storage.locations import open_input
from convert.storage.stream import RetryingFile
from convert.storage.walk import walk_archive

FIELDS = {"resize": 16, "shuffle": True, "workers": 1}


def tar_of_tars(files):
    def inner(folder):
        return tar_of({n[3:]: data for n, data in files.items() if n.startswith(f"{folder}/")})

    return tar_of({f"{folder}.tar": inner(folder) for folder in ("c2", "c0", "c1")})


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    images = make_set(tmp_path_factory.mktemp("tree"), 30)
    (images.root / images.names[4]).write_bytes(b"")
    (images.root / "c0/é 1.jpg").write_bytes((images.root / images.names[0]).read_bytes())
    names = [*images.names, "c0/é 1.jpg", "c1/gone.jpg", "/" + images.names[7], images.names[7]]
    write_list(images.list, names, range(len(names)))
    convert_imageset(Job(images.root, images.list, images.list.parent / "db", **FIELDS))
    files = {str(p.relative_to(images.root)): p.read_bytes() for p in images.root.rglob("*.jpg")}
    return images.list, files, images.list.parent / "db"


@pytest.mark.exhaustive(after=4)
@pytest.mark.parametrize(
    ("root", "pack"),
    [
        ("a.tar", tar_of),
        ("a.tar.gz", lambda files: tar_of({f"./{n}": d for n, d in files.items()}, "w:gz")),
        ("no-extension", lambda files: tar_of(files, "w:xz")),
        ("a.zip", zip_of),
        ("a.tar", tar_of_tars),
        ("a.zip/top/data", lambda files: zip_of({f"top/data/{n}": d for n, d in files.items()})),
    ],
)
@pytest.mark.parametrize("order", ["auto", "disk"])
def test_records_equal_the_unpacked_trees(tree, tmp_path, root, pack, order):
    listed, files, expected = tree
    (tmp_path / root.split("/")[0]).write_bytes(pack(files))
    job = Job(tmp_path / root, listed, tmp_path / "db", **FIELDS, shards=2, read_order=order)
    result = convert_imageset(job)
    assert all_records(tmp_path / "db") == records(expected)
    assert skipped_rows(tmp_path / "db") == skipped_rows(expected)
    in_place = order == "auto" and root not in ("a.tar.gz", "no-extension")
    assert result.read_order == ("list" if in_place else "archive")
    assert in_place or result.bytes_read == sum(map(len, files.values()))


def test_reading_in_place_needs_no_scratch_space_and_slow_seeks_get_a_pass(tree, tmp_path):
    (tmp_path / "in").mkdir()
    (root := tmp_path / "in/a.tar").write_bytes(tar_of(tree[1] | {"filler": bytes(60 << 20)}))
    words = ["imageset", "--overwrite", "--report=r.json", root, tree[0], "db"]
    cli(*words, "--scratch=/proc/nowhere", cwd=tmp_path)
    cli(*words, prefix=slowdisk("spinning", root.parent), cwd=tmp_path)
    assert json.loads((tmp_path / "r.json").read_text())["read_order"] == "archive"


def test_an_archive_that_changes_while_it_is_read_in_place_stops_the_run(tree, tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_of(tree[1]))
    entries, root = load(Job(tmp_path / "a.tar", tree[0], "out"))
    (row,) = root.locate(entries, "auto").rows(np.zeros(1, np.uint32), 0)
    assert root.read(row) == tree[1][row.name.decode()]
    (tmp_path / "a.tar").write_bytes(tar_of({"first": b"x"} | tree[1]))
    with pytest.raises(ConvertError, match=r"a\.tar has changed during the run"):
        root.read(row)


@pytest.mark.parametrize("order", ["auto", "disk"])
@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_a_damaged_member_of_a_zip_costs_that_image(tree, tmp_path, order, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        for name in ("x/a.jpg", "x/b.jpg"):
            archive.writestr(name, tree[1]["c0/00000.jpg"])
    flip(tmp_path / "a.zip", 900)
    convert_imageset(Job(tmp_path / "a.zip", None, tmp_path / "db", read_order=order))
    ((name, *_, reason),) = skipped_rows(tmp_path / "db")
    assert (name, reason.startswith("it is damaged in the archive")) == ("x/a.jpg", True)


NAMES = st.text("ab./é ", min_size=1, max_size=8) | st.text("ab/", min_size=99, max_size=160)


@given(
    st.dictionaries(NAMES, st.sampled_from([0, 1, 511, 512, 513]), max_size=6),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_a_tars_headers_are_read_as_tarfile_reads_them(tree, sizes, dialect):
    with tarfile.open(path := tree[0].parent / "any.tar", "w", format=dialect) as tar:
        for name, size in sizes.items():
            (info := tarfile.TarInfo(name)).size = size
            tar.addfile(info, io.BytesIO(bytes(size)))
    with tarfile.open(path) as tar, RetryingFile(str(path), 1) as file:
        names = [os.path.normpath("/" + info.name).lstrip("/").encode() for info in tar]
        expected = [(name, (i.offset_data, i.size)) for name, i in zip(names, tar, strict=True)]
        assert [(m.name, m.span[:2]) for m in walk_archive(file, skim=True)] == expected


VOC = "<annotation><filename>a</filename><object><name>cat</name><bndbox><xmin>1</xmin>"
VOC += "<ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></object></annotation>"


@pytest.mark.parametrize(
    ("name", "saved", "wanted"),
    [
        *(
            ("L", f"7{gap}a.jpg\n3{gap}b.jpg\n", [("a.jpg", 7), ("b.jpg", 3)])
            for gap in (",", ", ", ";", "\t", "|")
        ),
        ("L", "dog,a.jpg\ncat,b.jpg\n", [("a.jpg", 1), ("b.jpg", 0)]),
        ("L", "7,a.jpg\n3,b.jpg\n", [("7,a.jpg", 0), ("3,b.jpg", 0)]),
        ("L", "#a.jpg 1\n#b.jpg 2\nc.jpg 3\n", [("#b.jpg", 2), ("c.jpg", 3)]),
        ("L", "url,file,label\nhttp://host/1.jpg,a.jpg,4\n", [("a.jpg", 4)]),
        ("L", "id,kind\nx1,dog\nx2,cat\n", [("x1", 1), ("x2", 0)]),
        ("L", "œuf.jpg 2\n", [("œuf.jpg", 2)]),
        ("L.xml", VOC, [("JPEGImages/a.png", 0)]),
        ("L/a.xml", VOC, [("JPEGImages/a.png", 0)]),
    ],
)
def test_a_list_in_doubt_is_settled_by_the_archives_files(tmp_path, name, saved, wanted):
    (tmp_path / "a.tar").write_bytes(tar_of({file: b"" for file, _ in wanted}))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(saved.encode("cp1252"))
    job = Job(tmp_path / "a.tar", tmp_path / name.split("/")[0], "out", to="sframe")
    assert pairs(load(job)[0]) == wanted


FORMS = "NFC NFC", "NFD NFD", "NFC NFD", "NFD NFC"


@pytest.mark.parametrize(
    ("listed", "stored"), [(a, b) for a in FORMS for b in FORMS if b in (a, *FORMS[:2])]
)
def test_accents_are_spelled_as_over_the_unpacked_tree(tmp_path, listed, stored):
    def spelled(forms):
        return ["a.jpg", *map(unicodedata.normalize, forms.split(), ["bär.jpg", "été.jpg"])]

    (tmp_path / "a.tar").write_bytes(tar_of(dict.fromkeys(spelled(stored), b"")))
    (tmp_path / "tree").mkdir()
    for name in spelled(stored):
        (tmp_path / "tree" / name).touch()
    write_list(tmp_path / "L", spelled(listed), range(3))
    packed, unpacked = (
        pairs(load(Job(tmp_path / root, tmp_path / "L", "out"))[0]) for root in ("a.tar", "tree")
    )
    assert packed == unpacked


@pytest.mark.parametrize("name", ["a.jpg", "b\u00e4r.jpg", "ba\u0308r.jpg", "猫.jpg"])
@pytest.mark.parametrize("saved", ["{} 1\n", "Export\nfile,label\n{},1\nTotal,1\n"])
def test_an_ordinary_list_costs_no_pass_over_the_archive(tmp_path, saved, name):
    """A pass would come upon the cut."""
    (tmp_path / "a.tar").write_bytes(tar_of({name: b"", "b.jpg": bytes(9000)})[:5000])
    (tmp_path / "L").write_text(saved.format(name))
    assert pairs(load(Job(tmp_path / "a.tar", tmp_path / "L", "out"))[0]) == [(name, 1)]


def test_links_and_names_that_lead_outside(tree, tmp_path):
    data, folder = tree[1]["c0/00000.jpg"], tmp_path / "deep/er"
    folder.mkdir(parents=True)
    (folder / "a.tar").write_bytes(tar_of({"x/a.jpg": data, "../../up.jpg": data}))
    with tarfile.open(folder / "a.tar", "a") as tar:
        links = [
            ("hard.jpg", tarfile.LNKTYPE, "x/a.jpg"),
            ("x/soft.jpg", tarfile.SYMTYPE, "../hard.jpg"),
        ]
        for name, kind, target in [*links, ("out.jpg", tarfile.SYMTYPE, os.devnull)]:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            tar.addfile(info)
    listed = write_list(folder / "list", ["x/soft.jpg", "up.jpg", "out.jpg"], [0, 0, 0])
    convert_imageset(Job(folder / "a.tar", listed, folder / "db", workers=1))
    assert len({value for _, value in records(folder / "db")}) == 1
    assert [row[0] for row in skipped_rows(folder / "db")] == ["out.jpg"]
    assert not list(tmp_path.rglob("*.jpg"))


def test_a_folder_left_out_of_root_is_pointed_out(tree, tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_of({f"top/{n}": d for n, d in tree[1].items()}))
    with pytest.raises(ConvertError, match=r"fit if ROOT is .*a.tar/top"):
        convert_imageset(Job(tmp_path / "a.tar", tree[0], tmp_path / "db"))
    assert os.listdir(tmp_path) == ["a.tar"]


@given(st.floats(0, 1), st.sampled_from(["tar", "gz", "zip", "tars"]), st.booleans())
def test_an_archive_cut_anywhere_is_an_error_that_says_where(tree, share, kind, at_block):
    files = dict(sorted(tree[1].items())[::6])
    packers = {"tar": tar_of, "gz": lambda f: tar_of(f, "w:gz"), "zip": zip_of, "tars": tar_of_tars}
    whole = packers[kind](files)
    size = max(8, int(share * (len(whole.rstrip(b"\0")) - 1)))
    size = max(512, size - size % 512) if at_block else size
    (path := tree[0].parent / "cut").write_bytes(whole[:size])
    with (
        RetryingFile(str(path), 1) as file,
        pytest.raises(ConvertError, match=f"truncated.*{size:,}"),
    ):
        [member.read() for member in walk_archive(file)]


def test_a_truncated_archive_names_its_last_file_and_resumes_once_repaired(tree, tmp_path):
    whole, files = tar_of(tree[1]), list(tree[1].items())
    name, data = next(pair for pair in files[20:] if whole.count(pair[1]) == 1)
    (tmp_path / "a.tar").write_bytes(whole[: whole.index(data) + 10])
    job = Job(tmp_path / "a.tar", tree[0], tmp_path / "db", **FIELDS, resume=True)
    with pytest.raises(ConvertError, match=f"no further than {name}"):
        convert_imageset(job)
    (tmp_path / "a.tar").write_bytes(whole)
    convert_imageset(job)
    assert records(tmp_path / "db") == records(tree[2])


@pytest.mark.exhaustive
def test_a_killed_pass_goes_on_from_where_it_was(tree, tmp_path):
    """Bytes after a JPEG's end make the files large enough for the pass to take some seconds."""
    listed, files, expected = tree
    padded = {name: data and data + bytes(6_000_000) for name, data in files.items()}
    (tmp_path / "slow").mkdir()
    (root := tmp_path / "slow/a.tar").write_bytes(tar_of(padded))
    words = ["imageset", "--resize=16", "--shuffle", "--checkpoint-seconds=0.5", "--resume"]
    words += ["--read-order=disk", "--report=r.json", root, listed, "db"]
    with started(*words, prefix=slowdisk("spinning", root.parent), cwd=tmp_path):
        until((tmp_path / "db.partial/scratch/buckets/buckets").exists)
    cli(*words, cwd=tmp_path)
    assert records(tmp_path / "db") == records(expected)
    assert json.loads((tmp_path / "r.json").read_text())["bytes_read"] < 29 * 6_000_000


def test_an_archive_with_no_sound_image_leaves_nothing_to_resume(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_of({"cat/1.jpg": b"no", "dog/1.jpg": b"nor this"}))
    said = cli("imageset", tmp_path / "a.tar", tmp_path / "db", status=1).stderr
    assert ("none of the 2 images" in said, "--resume" in said) == (True, False)
    assert os.listdir(tmp_path) == ["a.tar"]


def test_an_empty_archive_is_named(tmp_path):
    (tmp_path / "empty.tar").touch()
    with pytest.raises(ConvertError, match=r"cannot read .*empty\.tar: it is empty"):
        convert_imageset(Job(tmp_path / "empty.tar", None, tmp_path / "db"))


@pytest.mark.parametrize("given_as", ["ROOT", "LIST"])
def test_a_url_of_a_folder_where_a_file_is_needed(tmp_path, given_as):
    needs_module("fsspec", "pip install fsspec")
    (folder := tmp_path / "set.tar").mkdir()
    source = (folder.as_uri(), None) if given_as == "ROOT" else (tmp_path, folder.as_uri())
    with pytest.raises(ConvertError, match=r"cannot read .*set\.tar: it is a folder"):
        convert_imageset(Job(*source, tmp_path / "db"))


def test_a_list_in_an_archive_may_be_a_link(tmp_path):
    (path := tmp_path / "lists.tar").write_bytes(tar_of({"v2/train.txt": b"a.jpg 0\n"}))
    with tarfile.open(path, "a") as tar:
        for name, target in {"train.txt": "v2/train.txt", "loop.txt": "loop.txt"}.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
    with open_input(path / "train.txt") as file:
        assert file.read() == b"a.jpg 0\n"
    with pytest.raises(ConvertError, match="no such file"), open_input(path / "loop.txt"):
        pass
