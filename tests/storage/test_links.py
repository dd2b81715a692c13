"""Links in an archive lead where they do in its unpacked tree."""

import subprocess
from itertools import islice, tee

import pytest
from packing import Link, contents_of, sweep_of, take, tar_of, zip_of
from support import write_list

from convert import ConvertError, Job
from convert.metrics import Metrics
from convert.run.source import load
from convert.storage.archive import Archive

LINKED = [
    ("a/early.png", Link("../b/1.png")),
    ("b/1.png", b"1"),
    ("b/deep/2.png", b"2"),
    ("b/up", Link("..")),
    ("c", Link("b/deep")),
    ("d", Link("./c/")),
    ("a/through.png", Link("../d/2.png")),
    ("a/dangling.png", Link("none.png")),
    ("a/outside.png", Link("../../b/1.png")),
    *((f"a/chain{n}.png", Link(f"chain{n + 1}.png")) for n in range(9)),
    ("a/chain9.png", b"9"),
]
HARD = [("a/hard.png", Link("b/1.png", hard=True))]


def unpacked(archive):
    (tree := archive.parent / "tree").mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", tree], check=True)
    return tree


@pytest.mark.parametrize("order", ["list", "disk"])
@pytest.mark.parametrize("inside", ["", "c", "a"])
def test_a_tar_yields_what_its_unpacked_tree_does(tmp_path, order, inside):
    (path := tmp_path / "a.tar").write_bytes(tar_of(LINKED + HARD))
    expected = contents_of(unpacked(path) / inside)
    assert b"2" in expected.values()
    assert contents_of(path / inside, order=order) == expected


@pytest.mark.parametrize("pack", [zip_of, lambda files: tar_of(files, "w:gz")])
def test_so_do_a_zip_and_a_compressed_tar(tmp_path, pack):
    (tmp_path / "a.tar").write_bytes(tar_of(LINKED))
    (tmp_path / "other").write_bytes(pack(LINKED))
    assert contents_of(tmp_path / "other") == contents_of(unpacked(tmp_path / "a.tar"))


@pytest.mark.parametrize("order", ["list", "disk"])
def test_links_and_later_members_of_the_same_name(tmp_path, order):
    files = [("0.png", b"old"), ("hard.png", Link("0.png", True)), ("soft.png", Link("0.png"))]
    files += [("was file.png", b"x"), ("was link.png", Link("0.png")), ("0.png", b"new")]
    files += [("was file.png", Link("hard.png")), ("was link.png", b"own")]
    (path := tmp_path / "a.tar").write_bytes(tar_of(files))
    listed = write_list(tmp_path / "L", list(dict(files)), range(5))
    found = contents_of(path, listed, order)
    assert list(found.values()) == [b"new", b"old", b"new", b"old", b"own"]
    assert found == contents_of(unpacked(path), listed)


def test_a_pass_that_is_resumed_anywhere_follows_every_link(tmp_path):
    (path := tmp_path / "a.tar").write_bytes(tar_of(LINKED + HARD))
    entries, root = load(Job(path, None, "out"))
    expected = list(contents_of(path).values())
    for stop in range(2 * len(LINKED) + 4):
        sweep, contents = sweep_of(entries), {}
        take(islice(root.sweep(sweep, Metrics()), stop), sweep, contents)
        take(root.sweep(sweep, Metrics()), sweep, contents)
        assert [contents[place] for place in range(len(entries))] == expected


def test_links_in_an_inner_tar_are_followed_and_one_to_it_stops_the_run(tmp_path):
    inner = tar_of([("0.png", b"0"), ("1.png", Link("0.png", True)), ("2.png", Link("1.png"))])
    (path := tmp_path / "set.tar").write_bytes(tar_of({"a.tar": inner, "b.tar": inner}))
    assert contents_of(path) == {f"{c}/{n}.png": b"0" for c in "ab" for n in "012"}
    path.write_bytes(tar_of({"a.tar": inner, "b.tar": Link("a.tar", True)}))
    with pytest.raises(ConvertError, match=r"would be lost, such as b\.tar"):
        contents_of(path)


def test_a_class_that_is_a_link_to_nowhere_stops_the_run(tmp_path):
    files = {"cat/0.png": b"0", "dog": Link("/away/dog"), ".cache": Link("/away")}
    (path := tmp_path / "a.tar").write_bytes(tar_of(files))
    for root in path, unpacked(path):
        with pytest.raises(ConvertError, match=r"dog is a link to /?away/dog, which is missing"):
            contents_of(root)
        assert contents_of(root, write_list(tmp_path / "L", ["cat/0.png"], [0]))


def test_annotations_may_be_links(tmp_path):
    files = {"in/0.txt": b"0", "in/1.txt": Link("in/0.txt", True), "in/more": Link("../out")}
    (path := tmp_path / "a.tar").write_bytes(tar_of(files | {"out/2.txt": b"2"}))
    found = dict(Archive.find(f"{path}/in").documents(bool))
    assert found == {b"0.txt": b"0", b"1.txt": b"0", b"more/2.txt": b"2"}
    path.write_bytes(tar_of(files | {"in/3.txt": Link("gone.txt")}))
    with pytest.raises(ConvertError, match=r"in/3\.txt: it is a link to a file that is missing"):
        dict(Archive.find(f"{path}/in").documents(lambda name: name.endswith(b".txt")))


def test_any_number_of_links_cost_one_more_pass(tmp_path):
    chain = {f"{n}.png": Link(f"{n + 1}.png") for n in range(30)}
    (path := tmp_path / "a.tar").write_bytes(tar_of(chain | {"30.png": b"end"}, "w:gz"))
    entries, root = load(Job(path, None, "out"))
    sweep, contents = sweep_of(entries), {}
    found, again = tee(root.sweep(sweep, Metrics()))
    take(found, sweep, contents)
    assert list(contents.values()) == [b"end"] * 31
    assert len(list(again)) == 2 * 31


def test_links_that_multiply_folders_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("convert.storage.archive._FEW_PATHS", 0)
    files = {f"{n}/{side}": Link(f"../{n + 1}") for n in range(30) for side in "ab"}
    (tmp_path / "a.tar").write_bytes(tar_of(files | {"30/0.png": b"0"}))
    with pytest.raises(ConvertError, match="links to folders that make over"):
        contents_of(tmp_path / "a.tar")
