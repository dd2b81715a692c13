"""Where an archive ends, and what its members are called."""

import contextlib
import gzip
import os
import random
import subprocess
import sys
import tarfile
import unicodedata

import pytest
from packing import Link, contents_of, tar_of, windows_zip_of, zip_of
from support import write_list

from convert import ConvertError
from convert.storage.archive import Archive

FILES = {f"c{n % 2}/{n}.png": bytes([n + 1]) * 9000 for n in range(8)}
MEMBER_BYTES = 512 + 9216
ORDERS = ["list", "disk"]


def saved(tmp_path, content, name="a.tar"):
    (tmp_path / name).write_bytes(content)
    return tmp_path / name


def zeroed(start, size=None):
    whole = bytearray(tar_of(FILES))
    size = size or len(whole) - start
    whole[start : start + size] = bytes(size)
    return bytes(whole)


@pytest.mark.parametrize(
    "wrap", [bytes, gzip.compress, lambda tar: tar_of({"in.tar": tar, "z/z.png": b"z"})]
)
@pytest.mark.parametrize(
    ("tar", "cause"),
    [
        (zeroed(4 * MEMBER_BYTES, 512), "more data follows"),
        (zeroed(4 * MEMBER_BYTES, MEMBER_BYTES), "more data follows"),
        (zeroed(0, 4096), "more data follows"),
        (zeroed(4 * MEMBER_BYTES), "unfinished download"),
        (zeroed(3 * MEMBER_BYTES + 2000), "unfinished download"),
        (tar_of(FILES) + tar_of({"c2/8.png": b"8"}), "joined with cat"),
        (tar_of(FILES)[: 8 * MEMBER_BYTES], "end marker is missing"),
    ],
    ids=["header", "member", "start", "tail", "tail in a file", "cat", "no end"],
)
def test_zeros_end_a_tar_only_if_nothing_was_to_follow(tmp_path, wrap, tar, cause):
    with pytest.raises(ConvertError, match=rf"a\.tar is truncated or damaged.*{cause}"):
        contents_of(saved(tmp_path, wrap(tar)))


@pytest.mark.parametrize("blocks", [1, 20, 126, 128, 2048])
def test_the_padding_of_gnu_tar_is_no_damage(tmp_path, blocks):
    for name, data in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    words = ["tar", f"-b{blocks}", "-cf", "a.tar", "c0", "c1", "c0/0.png"]
    subprocess.run(words, cwd=tmp_path, check=True)
    assert contents_of(tmp_path / "a.tar") == FILES


def test_a_checksum_may_follow_a_tar(tmp_path):
    assert contents_of(saved(tmp_path, tar_of(FILES) + b"0123abcd  a.tar\n")) == FILES


def test_a_zip_whose_list_lacks_files_is_refused(tmp_path):
    with pytest.raises(ConvertError, match="joined with cat"):
        contents_of(saved(tmp_path, zip_of(FILES) + zip_of({"c2/8.png": b"8"})))
    damaged = bytearray(zip_of(FILES))
    with pytest.raises(ConvertError, match="before its start"):
        contents_of(saved(tmp_path, damaged[damaged.index(b"PK\3\4", 1) :]))
    damaged[damaged.index(b"PK\1\2") + 33] = 9  # The first file's comment swallows the others.
    with pytest.raises(ConvertError, match="it has 1 of 8"):
        contents_of(saved(tmp_path, damaged))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("at", "value"), [(8, 1), (10, 9)], ids=["encrypted", "deflate64"])
def test_a_zips_member_that_cannot_be_unpacked_stops_the_run(tmp_path, order, at, value):
    packed = bytearray(zip_of(FILES))
    packed[packed.index(b"PK\1\2") + at] = value
    with pytest.raises(ConvertError, match=r"cannot read c0/0\.png in .*it is encrypted, or"):
        contents_of(saved(tmp_path, packed), order=order)


@pytest.mark.parametrize(
    ("start", "named"), [(b"\x28\xb5\x2f\xfd", "zstd"), (b"7z\xbc\xaf\x27\x1c", "7z")]
)
def test_an_archive_of_another_kind_is_named(tmp_path, start, named):
    with pytest.raises(ConvertError, match=f"{named}.*cannot be read"):
        contents_of(saved(tmp_path, start + bytes(600), "set.tar.x"))


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("pack", [tar_of, zip_of])
@pytest.mark.parametrize("again", ["a/0.png", "./a/0.png", "../a//0.png"])
def test_a_replaced_member_is_skipped_with_that_reason(tmp_path, pack, order, again):
    path = saved(tmp_path, pack([("a/0.png", b"old"), ("b/1.png", b"1"), (again, b"new")]))
    assert contents_of(path, order=order) == {
        "a/0.png": b"new",
        "a/0.png.~1~": "a later file in the archive has the same name, and replaces it",
        "b/1.png": b"1",
    }
    listed = write_list(tmp_path / "L", ["a/0.png"], [0])
    assert contents_of(path, listed, order) == {"a/0.png": b"new"}


def test_a_list_in_a_tar_is_read_as_it_was_last_added(tmp_path):
    path = saved(tmp_path, tar_of([("L", b"old"), ("L", b"new")]))
    assert Archive.find(f"{path}/L").content() == b"new"


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "names",
    [
        [unicodedata.normalize(form, "a/é.png") for form in ("NFC", "NFD")],
        ["a/é.png", "a/\udce9.png"],
        ["a/b/c/0.png", "a/b/c\\0.png"],
    ],
)
def test_members_that_a_list_could_confuse_keep_their_own_content(tmp_path, names, order):
    for first, second in names, names[::-1]:
        files = {first: b"1", second: b"2"}
        assert contents_of(saved(tmp_path, tar_of(files)), order=order) == files


WINDOWS = [("gbk", "猫/狗.png"), ("cp866", "кот/пёс.png"), ("cp932", "表示/表.png")]


@pytest.mark.parametrize(("code_page", "name"), WINDOWS)
def test_a_zips_unicode_path_names_its_member(tmp_path, code_page, name):
    files = {name: b"1", "dog/2.png": b"2"}
    path = saved(tmp_path, windows_zip_of(files, code_page, unicode_path=True))
    assert contents_of(path) == files
    (tmp_path / "L").write_bytes(f"{name} 0\n".encode(code_page))
    assert list(contents_of(path, tmp_path / "L").values()) == [b"1"]


def test_half_of_a_character_in_shift_jis_is_no_backslash(tmp_path):
    files = {"cat/表.png": b"1", "dog/ソ1.png": b"2", "dog\\3.png": b"3"}
    path = saved(tmp_path, windows_zip_of(files, "cp932", unicode_path=False))
    found = contents_of(path)
    assert {n.encode(errors="surrogateescape").decode("cp932"): found[n] for n in found} == {
        "cat/表.png": b"1",
        "dog/ソ1.png": b"2",
        "dog/3.png": b"3",
    }


def test_a_list_finds_names_in_the_code_page_that_zip_specifies(tmp_path):
    path = saved(tmp_path, windows_zip_of({"café.png": b"1"}, "cp437", unicode_path=False))
    assert contents_of(path, write_list(tmp_path / "L", ["café.png"], [0])) == {"café.png": b"1"}


def test_names_do_not_follow_the_locale(tmp_path):
    files = {"猫/0.png": b"0", "кот/1.png": Link("../猫/0.png")}
    paths = [
        saved(tmp_path, tar_of(files, dialect=dialect), f"{dialect}.tar")
        for dialect in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)
    ]
    script = """if True:
        import sys
        from convert.storage.archive import Archive
        for path in sys.argv[1:]:
            print(sorted(Archive.find(path).documents(bool)))"""
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    said = subprocess.check_output(
        [sys.executable, "-c", script, *paths], env=ascii_only, text=True
    )
    assert said.splitlines() == [str(sorted((name.encode(), b"0") for name in files))] * 2


@pytest.mark.parametrize("kind", ["tar", "inner", "zip", "windows"])
def test_damage_anywhere_is_an_error_or_loses_no_member(tmp_path, kind):
    files = {"猫/0.png": b"0" * 700, "b/1.png": b"1", "b/2.png": Link("1.png"), "c": Link("b")}
    sound = {
        "tar": tar_of(files),
        "inner": tar_of({"in.tar": tar_of(files)}),
        "zip": zip_of(files),
        "windows": windows_zip_of({"猫/0.png": b"0", "b/1.png": b"1"}, "gbk", unicode_path=True),
    }[kind]
    count, chance, read = len(sound.rstrip(b"\0")), random.Random(0), 0
    for _ in range(150):
        damaged = bytearray(sound)
        damaged[chance.randrange(count)] = chance.choice([0, 1, 47, 128, 255])
        archive = Archive(str(saved(tmp_path, damaged)), b"")
        with contextlib.suppress(ConvertError):
            lost = (2 if kind == "windows" else 4) - len(list(archive.walk()))
            assert lost <= (kind in ("zip", "windows"))  # A zip's name may become a folder's.
            read += bool(contents_of(archive.location))
    assert 0 < read < 150
