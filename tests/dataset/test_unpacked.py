"""Compressed shards are read as the plain ones are, or refused with a command that works."""

import bz2
import contextlib
import gzip
import lzma
import os
import pickle
import random
import resource
import shutil
import subprocess
import tarfile
import tempfile
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from foreign_shards import PNG, entries_of, write_examples, write_shard

from convert import ConvertError, Job, convert_imageset, open_dataset
from convert.dataset.find import find
from convert.dataset.records import open_records
from convert.errors import DamageError
from convert.formats.tfrecord import example
from convert.formats.webdataset.reader import WebDatasetReader

every_kind = pytest.mark.parametrize(
    ("suffix", "ending", "compress"),
    [
        (".tar", ".tar.gz", gzip.compress),
        (".tar", ".tgz", gzip.compress),
        (".tar", ".tar.bz2", bz2.compress),
        (".tar", ".tar.xz", lzma.compress),
        (".tfrecord", ".tfrecord.gz", gzip.compress),
        (".tfrecord", ".tfrecord", gzip.compress),
        (".tfrecord", ".tfrecord", zlib.compress),
    ],
)


def write_set(folder, count, suffix=".tar", ending=".tar.gz", compress=gzip.compress, **fields):
    for number in range(count):
        plain = write_shard(folder / f"{number}{suffix}", [2 * number, 2 * number + 1], **fields)
        content = plain.read_bytes()
        plain.unlink()
        (folder / f"{number}{ending}").write_bytes(compress(content))
    return folder


@every_kind
def test_compressed_shards_are_read(tmp_path, suffix, ending, compress):
    write_set(tmp_path, 3, suffix, ending, compress)
    assert find(tmp_path).in_order
    assert entries_of(tmp_path).main_classes.tolist() == list(range(6))
    assert [label for _, label in open_dataset(tmp_path / f"1{ending}")] == [2, 3]


def test_they_are_converted_in_any_order_beside_plain_ones(tmp_path):
    write_shard(write_set(tmp_path / "set", 3) / "3.tar", [6])
    convert_imageset(Job(tmp_path / "set", None, tmp_path / "out", shuffle=True, workers=1))
    assert sorted(open_dataset(tmp_path / "out").targets) == list(range(7))


@every_kind
@pytest.mark.parametrize("how", ["cut", "flipped"])
def test_a_damaged_stream_names_its_shard(tmp_path, suffix, ending, compress, how):
    shard = write_set(tmp_path, 2, suffix, ending, compress) / f"1{ending}"
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 0xFF * (how == "flipped")
    shard.write_bytes(content[:-3] if how == "cut" else content)
    with pytest.raises(DamageError, match=f"{shard} is damaged"):
        entries_of(tmp_path)


@pytest.mark.parametrize("suffix", [".tar", ".tfrecord"])
def test_damage_inside_the_stream_names_its_shard(tmp_path, suffix):
    plain = write_shard(tmp_path / f"0{suffix}", [0, 1, 2]).read_bytes().rstrip(b"\0")
    (shard := tmp_path / f"1{suffix}.gz").write_bytes(gzip.compress(plain[:-9]))
    with pytest.raises(ConvertError, match=str(shard)) as error:
        entries_of(tmp_path)
    assert "/dev/fd" not in str(error.value)


def test_a_zlib_stream_of_many_pieces(tmp_path):
    padding = random.Random(0).randbytes(1 << 20) + bytes(3 << 20)
    records = open_records(write_set(tmp_path, 1, ".tfrecord", ".tfrec", zlib.compress, x=padding))
    assert [records.labels(at).label for at in range(len(records))] == [0, 1]


def test_a_length_that_looks_like_zlib_is_a_length(tmp_path):
    def record(size):
        return {"image": example.strings(PNG), "x": example.strings(bytes(size))}

    size = 30_000 + 0x9C78 - len(example.build(record(30_000)))
    shard = write_examples(tmp_path / "0.tfrecord", record(size))
    assert shard.read_bytes().startswith(b"x\x9c")
    assert not find(shard).in_order
    assert len(open_dataset(shard)) == 1


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux's list of open files")
def test_two_are_unpacked_at_most(tmp_path, monkeypatch):
    def copies():
        links = []
        for entry in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                links.append(os.readlink(f"/proc/self/fd/{entry}"))
        return len({link for link in links if link.startswith(str(scratch))})

    def counted(make=tempfile.TemporaryFile):
        before.append(copies())
        return make(dir=scratch)

    (scratch := tmp_path / "scratch").mkdir()
    before = []
    monkeypatch.setattr(tempfile, "TemporaryFile", counted)
    records = open_records(write_set(tmp_path / "set", 5)).prepare()
    assert len(list(records.all_labels())) == 10
    assert (max(before), len(before)) == (1, 10)  # Once to count the records, and once to read.
    records.close()
    assert copies() == 0


def test_threads_forks_and_pickles_read_the_same(tmp_path):
    records = open_records(write_set(tmp_path, 4))
    places = random.Random(0).choices(range(8), k=200)
    with ThreadPoolExecutor(4) as pool:
        assert [found.label for found in pool.map(records.labels, places)] == places
    assert pickle.loads(pickle.dumps(records)).labels(3).label == 3
    if not (child := os.fork()):
        try:
            os._exit(int([found.label for found in records.all_labels()] != list(range(8))))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert records.labels(places[-1]).label == places[-1]


def test_whatever_a_reader_has_is_forwarded(tmp_path, monkeypatch):
    additions = {
        "twice": lambda self, index, by=2: by * self.labels(index).label,
        "last": property(lambda self: self.labels(1).label),
        "skims_now": lambda self: self.skims,
    }
    for name, value in additions.items():
        monkeypatch.setattr(WebDatasetReader, name, value, raising=False)
    reader = open_records(write_set(tmp_path, 1)).reader(0)
    reader.skims = True
    reader.release(close=True)
    assert (reader.image_column, reader.last, reader.twice(1, by=3)) == ("png", 1, 3)
    assert reader.skims_now()
    assert not hasattr(reader, "absent")


def test_a_shard_that_changes_is_noticed(tmp_path):
    records = open_records(write_set(tmp_path, 2))
    os.replace(tmp_path / "1.tar.gz", tmp_path / "0.tar.gz")
    os.utime(tmp_path / "0.tar.gz", (0, 0))
    with pytest.raises(ConvertError, match="was replaced"):
        records.labels(0)


def test_no_room_to_unpack_is_not_called_damage(tmp_path):
    write_set(tmp_path, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(ConvertError, match=r"cannot unpack .*0\.tar\.gz.* Set TMPDIR"):
            open_records(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("suffix", [".tar", ".tfrecord"])
@pytest.mark.parametrize(
    ("ending", "mark", "tool"), [(".zst", b"(\xb5/\xfd", "zstd"), (".lz4", b'\4"M\x18', "lz4")]
)
def test_other_compressions_are_refused_by_name(tmp_path, suffix, ending, mark, tool):
    (shard := tmp_path / f"0{suffix}{ending}").write_bytes(mark + bytes(600))
    for source in (tmp_path, shard):
        with pytest.raises(ConvertError, match=f"with {tool}.*: {tool} -dc {shard} > "):
            entries_of(source)


def test_the_command_for_a_zip_mends_it(tmp_path):
    for number in range(2):
        plain = write_shard(tmp_path / f"{number}.tar", [number, 5])
        with tarfile.open(plain) as tar, zipfile.ZipFile(plain.with_suffix(".zip"), "w") as packed:
            for member in tar:
                packed.writestr(member.name, tar.extractfile(member).read())
        plain.unlink()
    for number in range(2):
        with pytest.raises(ConvertError, match=rf"{number}\.zip is a zip") as error:
            entries_of(tmp_path)
        if not shutil.which("unzip"):
            return
        subprocess.run(str(error.value).partition("with: ")[2], shell=True, check=True)
    assert entries_of(tmp_path).main_classes.tolist() == [0, 5, 1, 5]
