"""Our reader of LMDB's pages, beside the C library."""

import contextlib
import errno
import json
import mmap
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import lmdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from readback import flip, write_lmdb
from support import records

from convert.formats import checksum
from convert.formats.caffe.lmdb_tree import Tree

KEYS = st.one_of(st.binary(min_size=1, max_size=4), st.binary(min_size=400, max_size=511))
SIZES = st.sampled_from([0, 1, 50, 1500, 2030, 4080, 4081, 9000])


@settings(max_examples=40)
@given(st.lists(st.dictionaries(KEYS, st.none() | SIZES, max_size=40), max_size=4))
def test_any_history_of_puts_and_deletes_reads_as_the_library_reads_it(commits):
    with tempfile.TemporaryDirectory() as folder:
        with lmdb.open(folder, 1 << 26, sync=False, writemap=True) as env:
            for changes in commits:
                with env.begin(write=True) as transaction:
                    for key, size in changes.items():
                        if size is None:
                            transaction.delete(key)
                        else:
                            transaction.put(key, random.Random(key).randbytes(size))
        tree, expected = Tree(Path(folder)), records(folder)
        assert [tree.item(i) for i in range(len(tree))] == expected
        assert [item for leaf in tree.leaves() for item in tree.items_of(leaf)] == expected


def test_a_compacted_copy_reads_the_same(tmp_path):
    items = [(b"%05d" % i, bytes(i)) for i in range(300)]
    (tmp_path / "copy").mkdir()
    with lmdb.open(str(write_lmdb(tmp_path / "db", items))) as env:
        env.copy(str(tmp_path / "copy"), compact=True)
    tree = Tree(tmp_path / "copy")
    assert [tree.item(i) for i in range(len(tree))] == items


def test_a_file_may_end_before_pages_that_were_freed(tmp_path):
    items = [(b"%05d" % i, bytes(5000)) for i in range(20)]
    with lmdb.open(str(write_lmdb(tmp_path / "db", items)), 1 << 26) as env:
        for size in (5000, 5000, 5000, 500_000):  # The first ones leave free pages to reuse.
            with env.begin(write=True) as transaction:
                transaction.put(b"gone", bytes(size))
                transaction.delete(b"gone")
    tree, file = Tree(tmp_path / "db"), tmp_path / "db/data.mdb"
    assert file.stat().st_size < tree.size
    assert [tree.item(i) for i in range(len(tree))] == items
    for size in range(file.stat().st_size - 4096, 8191, -4096):
        os.truncate(file, size)
        with contextlib.suppress(ValueError):
            assert list(Tree(tmp_path / "db").items()) == items
    with pytest.raises(ValueError, match="truncated"):
        Tree(tmp_path / "db")


def test_a_mount_without_shared_maps_is_read(tmp_path, monkeypatch):
    def private_only(descriptor, size, flags=mmap.MAP_SHARED, *more, plain=mmap.mmap, **options):
        if flags & mmap.MAP_SHARED:
            raise OSError(errno.ENODEV, "No such device")
        return plain(descriptor, size, flags, *more, **options)

    monkeypatch.setattr(mmap, "mmap", private_only)
    assert Tree(write_lmdb(tmp_path / "db", [(b"a", b"b")])).item(0) == (b"a", b"b")


def test_another_version_of_the_format_is_refused(tmp_path):
    lmdb.open(str(tmp_path), lib_version=1).close()
    with pytest.raises(ValueError, match=r"of LMDB 1\.0, and convert reads LMDB 0\.9"):
        Tree(tmp_path)


LIBRARY_READS = """
import json, lmdb, sys
def read():
    with lmdb.open(sys.argv[1], readonly=True) as env, env.begin() as transaction:
        items = list(transaction.cursor())
        return items, [transaction.get(key) for key, _ in items], env.stat()["entries"]
sound = read()
with open(sys.argv[1] + "/data.mdb", "r+b", buffering=0) as file:
    content = file.read()
    for at, bits in json.load(sys.stdin):
        print(at, bits, flush=True)
        file.seek(at), file.write(bytes([content[at] ^ bits]))
        assert read() == sound
        file.seek(at), file.write(content[at : at + 1])
"""


@pytest.mark.exhaustive
def test_a_flipped_byte_is_either_found_or_nothing_to_the_library(tmp_path):
    chance = random.Random(1)
    items = [(b"%04d" % i * 100, chance.randbytes(5000 if i % 9 == 0 else 30)) for i in range(90)]
    store = write_lmdb(write_lmdb(tmp_path / "db", items[:80]), items[80:])
    page, size = Tree(store).meta.page_size, Tree(store).size
    assert Tree(store).meta.depth == 3

    def summary():
        tree = Tree(store)
        keys, values = zip(*(i for leaf in tree.leaves() for i in tree.items_of(leaf)), strict=True)
        return len(tree), len(keys), tree.meta.map_size, checksum.of_records(keys, values)

    places = [start + at for start in (0, page) for at in range(152)] * 4
    places += [start + at for start in range(2 * page, size, page) for at in range(20)]
    places += chance.sample(range(size), 1500)
    sound, missed = summary(), []
    for at in places:
        flip(store / "data.mdb", at, bits := chance.choice([1, 2, 4, 8, 16, 32, 64, 128, 255]))
        with contextlib.suppress(ValueError):
            missed += [(at, bits)] if summary() == sound else []
        flip(store / "data.mdb", at, bits)
    assert len(places) / 10 < len(missed) < len(places) * 0.7
    command = [sys.executable, "-c", LIBRARY_READS, store]
    done = subprocess.run(command, input=json.dumps(missed), capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout.splitlines()[-1:], done.stderr)
