"""Stores that we lay out ourselves, before the real library and the programs built on it."""

import contextlib
import json
import mmap
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import lmdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Blob, Datum, needs_module, peer, program, records

from convert import ConvertError
from convert.formats.caffe import lmdb_builder
from convert.formats.caffe.lmdb_builder import LmdbWriter
from convert.formats.caffe.lmdb_tree import Tree
from convert.formats.caffe.writer import PagePacker
from convert.upgrade.lmdb import upgrade_tree
from convert.workers.ring import SlotFiller

# On both sides of what a leaf takes with a short key and a long one, and of a page's end.
SIZES = [0, 1, 50, 1519, 1520, 2021, 2022, 2023, 4080, 4081, 8176, 70_000]
# Records, their keys' length, their pixels, and the depth that this gives.
SHAPES = [(1, 9, 9, 1), (60, 20, 5000, 1), (400, 9, 1000, 2), (70, 511, 1400, 3), (2000, 511, 9, 5)]
SHAPES += [(500, 500, 2100, 4), (40, 30, 196_608, 1)]


def put(writer, pairs, in_slot=True):
    keys, values = [key for key, _ in pairs], [memoryview(value) for _, value in pairs]
    if not in_slot:
        return writer.put(keys, values)
    slot = memoryview(mmap.mmap(-1, sum(len(value) + 8192 for value in values) + 16384))
    slot[:] = b"\xff" * len(slot)
    filler, padded = SlotFiller(slot, packer := PagePacker()), []
    for value in values:
        filler.allocate(0, len(value))[:] = value
        before, after = packer.margins(len(value))
        padded.append(slot[filler.offsets[-1] - before : filler.offsets[-1] + len(value) + after])
    writer.put(keys, filler.values, padded)


def write(folder, pairs, state=None, in_slot=True):
    folder.mkdir(exist_ok=True)
    with contextlib.closing(LmdbWriter(folder, state)) as writer:
        put(writer, pairs, in_slot)
        writer.finish()
    return folder


def assert_the_library_takes(folder, pairs):
    """A compacting copy fails if a single page is unaccounted for."""
    assert records(folder) == pairs
    with lmdb.open(str(folder), 1 << 30, sync=False) as env, tempfile.TemporaryDirectory() as copy:
        env.copy(copy, compact=True)
        assert records(copy) == pairs
        chance, expected = random.Random(0), dict(pairs)
        for share in (0.3, 0.6, 1):
            with env.begin(write=True) as transaction:
                for key in [key for key in expected if chance.random() < share]:
                    assert transaction.pop(key) == expected.pop(key)
                for _ in range(20):
                    key, value = b"%08d" % chance.randrange(2500), bytes(chance.choice(SIZES))
                    assert transaction.put(key, expected.setdefault(key, value))
            with env.begin() as transaction:
                assert list(transaction.cursor()) == sorted(expected.items())
            Path(copy, "data.mdb").unlink()
            env.copy(copy, compact=True)


@settings(max_examples=60)
@given(st.integers(0, 130), st.sets(st.sampled_from(SIZES), min_size=1, max_size=3), st.randoms())
def test_any_records_and_checkpoints_give_the_same_sound_file(count, sizes, chance):
    lengths, sizes = chance.choice([[9], [9, 10, 511], [511]]), sorted(sizes)
    own = random.Random(count)
    pairs = [
        ((b"%08d" % i).ljust(own.choice(lengths), b"_"), own.randbytes(own.choice(sizes)))
        for i in range(count)
    ]
    cut = chance.randint(0, count)
    with tempfile.TemporaryDirectory() as place:
        (resumed := Path(place, "resumed")).mkdir()
        with contextlib.closing(LmdbWriter(resumed, None)) as writer:
            put(writer, pairs[:cut])
            state = json.loads(json.dumps(writer.checkpoint()))
        with open(resumed / "data.mdb", "r+b") as file:  # The worst that a power cut can do.
            file.write(own.randbytes(8192))
            file.seek(state["size"])
            file.write(own.randbytes(9999))
        assert list(LmdbWriter.saved_items(resumed, state)) == pairs[:cut]
        write(resumed, pairs[cut:], state)
        plain = write(Path(place, "plain"), pairs, in_slot=False)
        assert (resumed / "data.mdb").read_bytes() == (plain / "data.mdb").read_bytes()
        assert list(Tree(plain).items()) == pairs
        assert_the_library_takes(plain, pairs)


@pytest.mark.parametrize("count", [0, 1, 5, 900])
def test_a_store_that_the_library_began_is_finished_in_place(tmp_path, count):
    chance = random.Random(count)
    pairs = [(b"%08d" % i * 30, chance.randbytes(chance.choice(SIZES))) for i in range(count + 50)]
    with lmdb.open(str(tmp_path), 1 << 30, sync=False) as env, env.begin():  # It pins freed pages.
        for key, value in pairs[:count]:
            with env.begin(write=True) as transaction:
                transaction.put(key, value, append=True)
    content, size = (tmp_path / "data.mdb").read_bytes(), Tree(tmp_path).meta.page_size
    roots = [content[at : at + 152].hex() for at in (0, size)]
    state = upgrade_tree({"size": Tree(tmp_path).size, "page_size": size, "roots": roots}, tmp_path)
    with contextlib.closing(LmdbWriter(tmp_path, state)) as writer:
        put(writer, pairs[count:-9])
        state = json.loads(json.dumps(writer.checkpoint()))
    assert list(LmdbWriter.saved_items(tmp_path, state)) == pairs[:-9]
    write(tmp_path, pairs[-9:], state)
    assert (tmp_path / "data.mdb").read_bytes()[2 * size :].startswith(content[2 * size :])
    assert list(Tree(tmp_path).items()) == pairs
    assert_the_library_takes(tmp_path, pairs)


@pytest.mark.parametrize("keys", [[b""], [b"b", b"a"], [b"a", b"a"], [b"a" * 512]])
def test_a_key_that_lmdb_would_not_take_is_an_error(tmp_path, keys):
    with pytest.raises(ConvertError, match="a key is empty, too long or out of order"):
        write(tmp_path, [(key, b"value") for key in keys])


def test_the_library_has_the_last_word(tmp_path, monkeypatch):
    """The branch's keys are too high, as a mistake of ours might make them."""
    node = lmdb_builder.child_node
    monkeypatch.setattr(lmdb_builder, "child_node", lambda key, page: node(key + b"!", page))
    with pytest.raises(ConvertError, match="the LMDB library does not find"):
        write(tmp_path, [(b"%08d" % i, bytes(900)) for i in range(50)])


@pytest.fixture(params=SHAPES, ids=str)
def datums(request, tmp_path):
    count, key_size, width, depth = request.param
    pixels = np.random.RandomState(0).randint(0, 256, (count, width), np.uint8)
    shape = {"channels": 1, "height": 1, "width": width}
    pairs = [
        ((b"%08d" % i).ljust(key_size, b"_"), Datum(**shape, data=row.tobytes(), label=i))
        for i, row in enumerate(pixels)
    ]
    pairs = [(key, datum.SerializeToString()) for key, datum in pairs]
    return write(tmp_path / "db", pairs), pairs, pixels, depth


def test_the_lmdb_tools_read_it(datums, tmp_path):
    store, pairs, _, depth = datums
    (tmp_path / "copy").mkdir()
    subprocess.run([program("mdb_copy", "lmdb-utils"), "-c", store, tmp_path / "copy"], check=True)
    said = [subprocess.check_output(["mdb_stat", s], text=True) for s in (store, tmp_path / "copy")]
    assert said[0] == said[1]
    assert re.findall(r"(?:depth|Entries): (\d+)", said[0]) == [str(depth), str(len(pairs))]
    assert records(tmp_path / "copy") == pairs
    assert_the_library_takes(store, pairs)


def test_caffe_reads_it(datums, tmp_path):
    store, _, pixels, _ = datums
    command = [peer("caffe") / "compute_image_mean", store, tmp_path / "mean"]
    subprocess.run(command, check=True, capture_output=True)
    mean = Blob.FromString((tmp_path / "mean").read_bytes()).data
    assert np.allclose(mean, pixels.mean(axis=0), atol=1e-3)


DALI_READS = """
import sys
from nvidia import dali
pipeline = dali.Pipeline(int(sys.argv[2]), 1, None)
with pipeline:
    pipeline.set_outputs(*dali.fn.readers.caffe(path=sys.argv[1]))
sys.stdout.buffer.write(pipeline.run()[0].as_array().tobytes())
"""


def test_dali_reads_it(datums):
    needs_module("nvidia.dali", "pip install nvidia-dali-cuda120")
    store, _, pixels, _ = datums
    read = subprocess.check_output([sys.executable, "-c", DALI_READS, store, str(len(pixels))])
    assert read == pixels.tobytes()
