"""The samples of another program's WebDataset shard."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packing import Link, tar_of, zip_of

from convert import ConvertError
from convert.formats.webdataset.reader import WebDatasetReader, is_shard, samples

LABELLED = [(f"{n}.{end}", b"%d" % n) for n in range(3) for end in ("png", "cls", "txt")]


def opened(folder, files):
    (path := folder / "a.tar").write_bytes(tar_of(files))
    assert is_shard(path)
    return WebDatasetReader(path, samples(path), None)


def read(folder, files):
    """Each sample's name, image, label and other fields."""
    reader = opened(folder, files)
    found = map(reader.labels, range(len(reader)))
    return [(s.name.decode(), reader.image(n).file, s.label, s.cells) for n, s in enumerate(found)]


@given(st.permutations(LABELLED))
def test_a_samples_files_may_lie_anywhere(tmp_path_factory, files):
    expected = [(f"{n}.png", b"%d" % n, n, {"caption": str(n)}) for n in range(3)]
    assert sorted(read(tmp_path_factory.getbasetemp(), files)) == expected


@pytest.mark.parametrize("stems", [["a", "p.1", "p.2"], ["p", "p.1", "p.1.2"], ["v1.0 (x)"]])
def test_names_with_dots_that_have_their_own_labels_are_samples(tmp_path, stems):
    files = [(f"{stem}.{end}", stem.encode()) for stem in stems for end in ("png", "txt")]
    expected = [(f"{stem}.png", stem.encode(), None, {"caption": stem}) for stem in stems]
    assert read(tmp_path, files) == expected
    assert sorted(read(tmp_path, sorted(files, key=lambda file: file[0][-3:]))) == sorted(expected)


def test_second_images_and_other_files_are_fields(tmp_path):
    files = {"0.cls": b"4", "0.png": b"main", "0.mask.png": b"\0" * 999, "0.mask.json": b"{}"}
    others = {"mask.png": b"\0" * 512, "mask.json": b"{}", "notes": b"x" * 999}
    assert read(tmp_path, files | {"0.notes": b"x" * 999}) == [("0.png", b"main", 4, others)]
    reader = opened(tmp_path, {"0.cls": b"4", "0.right.jpg": b"r", "0.left.jpg": b"l"})
    assert (reader.image_column, reader.labels(0).cells) == ("left.jpg", {"right.jpg": b"r"})


def test_a_mask_does_not_stand_in_for_a_missing_image(tmp_path):
    reader = opened(
        tmp_path, dict.fromkeys(["0.cls", "0.jpg", "0.m.png", "1.cls", "1.m.png"], b"0")
    )
    with pytest.raises(ValueError, match="has no image"):
        reader.image(1)


def test_a_key_may_come_again_for_another_sample(tmp_path):
    files = [("0.png", b"a"), ("0.cls", b"0"), ("0.png", b"b"), ("0.cls", b"1")]
    files += [("1.png", b"c"), ("1.cls", b"2"), ("0.jpg", b"d"), ("0.cls", b"3")]
    assert [one[1:3] for one in read(tmp_path, files)] == [
        (b"a", 0),
        (b"b", 1),
        (b"c", 2),
        (b"d", 3),
    ]
    for updated in "1.cls", "1.png":
        with pytest.raises(ConvertError, match=f"holds {updated} twice"):
            read(tmp_path, [*files, (updated, b"9")])


def test_links_are_followed(tmp_path):
    files = {"0.png": b"a", "0.cls": b"7", "1.png": Link("2.png"), "1.cls": Link("0.cls", True)}
    files |= {"2.png": b"b", "2.cls": Link("1.cls")}
    assert [one[1:3] for one in read(tmp_path, files)] == [(b"a", 7), (b"b", 7), (b"b", 7)]
    reader = opened(tmp_path, files | {"2.cls": Link("../0.cls")})
    with pytest.raises(ValueError, match="a link to a file that is not in the shard"):
        reader.labels(2)


@pytest.mark.parametrize(
    ("files", "label", "class_name", "cells"),
    [
        ({"0.cls": b"\n"}, None, None, {}),
        ({"0.json": b'{"label": null}'}, None, None, {}),
        ({"0.json": b'{"label": ""}'}, None, None, {}),
        ({"0.cls": b"-1", "0.json": b'{"class_name": null}'}, -1, None, {}),
        ({"0.cls": b"3", "0.json": b'{"label": "cat"}'}, 3, "cat", {"label": "cat"}),
        ({"0.txt": "été".encode("utf-8-sig")}, None, None, {"caption": "été"}),
        ({"0.txt": "été".encode("utf-16")}, None, None, {"caption": "été"}),
        ({"0.txt": "狗".encode("gbk")}, None, None, {"caption": "狗".encode("gbk")}),
        ({"0.txt": b"b", "0.json": b'{"caption": "a"}'}, None, None, {"caption": "a", "txt": "b"}),
    ],
)
def test_labels_and_captions(tmp_path, files, label, class_name, cells):
    found = opened(tmp_path, {"0.png": b""} | files).labels(0)
    assert (found.label, found.class_name, found.cells) == (label, class_name, cells)


@pytest.mark.parametrize(
    ("name", "others", "expected"),
    [
        ("a.tar", "0.png 0.txt", True),
        ("a.tar", "0.png 1.png 1.cls", True),
        ("a.tar", "0.png 1.png README.txt", False),
        ("a.tar", "cat/0.png cat/0.txt", False),
        ("photos-2024.tar", "cat/0.png cat/0.txt", False),
        ("train-000000.tar", "part/0.png part/0.txt", True),
        ("train-000000.tar", "cat/0.png dog/1.png", False),
        ("a.tar.gz", "0.png 0.txt", True),
        ("0000.tar.gz", "0.png 0.txt", True),
    ],
)
def test_which_tars_are_shards(tmp_path, name, others, expected):
    mode = "w:gz" if name.endswith("gz") else "w"
    (tmp_path / name).write_bytes(tar_of(dict.fromkeys(others.split(), b"0"), mode))
    assert is_shard(tmp_path / name) == expected


@pytest.mark.parametrize("pack", [zip_of, lambda files: tar_of(files, "w:gz")])
@pytest.mark.parametrize("label", [{"0.cls": b"1"}, {"0.json": b'{"label": 1}'}])
def test_a_packed_shard_is_recognized_but_not_read_in_place(tmp_path, pack, label):
    (path := tmp_path / "set").write_bytes(pack({"0.png": b""} | label))
    assert is_shard(path)
    with pytest.raises(ConvertError, match="not a plain tar"):
        samples(path)
