"""A job needs only what its data needs, and the checks before the run count all of it."""

import re
import shutil
import struct
import tracemalloc
import zipfile

import pytest
from faults import content, own_mounts, saved, shell, started, until
from support import cli, make_set, needs_leveldb, needs_module, skipped_rows, write_list

import convert
from convert.catalog import FORMATS

ONE_GB = ["prlimit", "--as=1000000000"]


@pytest.fixture
def repeated(tmp_path):
    images = make_set(tmp_path, 10)
    write_list(images.list, images.names * 40, images.labels * 40)
    return images.root, images.list


@pytest.mark.exhaustive
@pytest.mark.parametrize("to", list(FORMATS))
def test_a_small_job_fits_a_small_address_space(repeated, tmp_path, to):
    if to == "leveldb":
        needs_leveldb()
    out, flags = tmp_path / "out", [f"--to={to}", "--resize=64", "--checkpoint-seconds=0.01"]
    flags += ["--multi-label", "--split=a=0.5,b=0.3,c=0.2", "--workers=12", "--readers=200"]
    cli("imageset", *flags, *repeated, out, prefix=ONE_GB)
    for words in (["verify", "--decode", out], ["mean", out], ["export", out, tmp_path / "files"]):
        cli(*words, prefix=ONE_GB)


@pytest.mark.exhaustive
def test_an_lmdb_past_the_address_space_is_refused_with_advice_that_works(repeated, tmp_path):
    words = ["imageset", "--resize=1000", "--workers=1", *repeated, tmp_path / "out"]
    said = cli(*words, prefix=ONE_GB, status=1).stderr
    assert "ulimit -v" in said
    cli(*words, *re.search(r"add (--shard-size \w+)", said)[1].split(), prefix=ONE_GB)
    cli("merge", tmp_path / "out", tmp_path / "whole")
    said = cli("verify", tmp_path / "whole", prefix=ONE_GB, status=1).stderr
    assert ("ulimit -v" in said, "damaged" in said) == (True, False)
    for made in ("out", "whole"):
        shutil.rmtree(tmp_path / made)


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize(
    "flags",
    [
        "--resize=128 --shards=200 --mean=MEAN",
        "--resize=2 --shards=400",
        "--to=sframe --noencoded --resize=128 --read-order=disk",
    ],
)
def test_a_job_fits_the_room_that_its_refusal_asks_for(repeated, tmp_path, flags):
    for image in repeated[0].rglob("*.jpg"):
        image.write_bytes(image.read_bytes().ljust(50_000, b"\0"))
    (disk := tmp_path / "disk").mkdir()
    words = ["imageset", *flags.replace("MEAN", f"{disk}/mean").split(), *repeated, disk / "out"]
    with own_mounts() as (inside, _):
        shell(inside, f"mount -t tmpfs -o size=1m none {disk}")
        said = cli(*words, prefix=inside, status=1).stderr
        megabytes = float(re.search(r"about ([\d.]+) MB", said)[1])
        assert megabytes < 50
        shell(inside, f"mount -o remount,size={round(megabytes * 1e6) + 100_000} {disk}")
        cli(*words, prefix=inside)


def test_buckets_are_freed_as_the_output_grows(tmp_path):
    images = make_set(tmp_path, 10)
    for image in images.root.rglob("*.jpg"):
        image.write_bytes(image.read_bytes().ljust(200_000, b"\0"))
    write_list(images.list, images.names * 60, images.labels * 60)
    (disk := tmp_path / "disk").mkdir()
    flags = ["--resize=256", "--read-order=disk", "--workers=1", "--checkpoint-seconds=999"]
    with own_mounts() as (inside, _):
        shell(inside, f"mount -t tmpfs -o size=165m none {disk}")  # Each alone takes 120 MB.
        cli("imageset", *flags, images.root, images.list, disk / "out", prefix=inside)


@pytest.mark.exhaustive
def test_the_buckets_that_a_parquet_shard_cannot_free_are_counted(tmp_path):
    needs_module("pyarrow", "pip install pyarrow")
    images = make_set(tmp_path, 10)
    for image in images.root.rglob("*.jpg"):
        image.write_bytes(image.read_bytes().ljust(200_000, b"\0"))
    write_list(images.list, images.names * 60, images.labels * 60)
    (disk := tmp_path / "disk").mkdir()
    words = ["imageset", "--to=parquet", "--keep-metadata", "--read-order=disk", "--workers=1"]
    words += [images.root, images.list, disk / "out"]
    with own_mounts() as (inside, _):
        shell(inside, f"mount -t tmpfs -o size=175m none {disk}")  # Each alone takes 120 MB.
        assert "make smaller shards" in cli(*words, "--shards=1", prefix=inside, status=1).stderr
        cli(*words, "--shard-size=10MB", prefix=inside)


@pytest.mark.exhaustive
@pytest.mark.parametrize("to", ["lmdb", "sframe"])
def test_one_shard_resumes_in_the_room_that_it_needs(repeated, tmp_path, to):
    (disk := tmp_path / "disk").mkdir()
    flags = [
        f"--to={to}",
        "--noencoded",
        "--resize=256",
        "--workers=1",
        "--checkpoint-seconds=0.01",
    ]
    words = ["imageset", *flags, "--shards=1", *repeated]
    with own_mounts() as (inside, seen):
        shell(inside, f"mount -t tmpfs -o size=90m none {disk}")
        with started(*words, disk / "out", "--only-shard=0", prefix=inside):
            until(lambda: saved(f"{seen}{disk}/out") > 250)
        said = cli(*words, disk / "out", "--only-shard=0", prefix=inside).stderr
        assert "converted again" not in said
        cli(*words, disk / "out", "--resume", prefix=inside)
        shutil.copytree(f"{seen}{disk}/out", tmp_path / "out")
    cli(*words, tmp_path / "unbroken")
    assert content(tmp_path / "out") == content(tmp_path / "unbroken")


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_member_is_not_inflated_past_its_stated_size(photos, tmp_path, method):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", method, compresslevel=1) as archive:
        archive.write(photos.root / photos.names[0], "a/0.jpg")
        with archive.open("a/big.png", "w") as member:
            for _ in range(150):
                member.write(bytes(1 << 20))
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rfind(b"PK\1\2") + 24, 1000)
    path.write_bytes(data)
    tracemalloc.start()
    result = convert.convert_imageset(convert.Job(path, None, tmp_path / "out", workers=1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.written, peak < 75 << 20) == (1, True)
    assert "damaged in the archive" in skipped_rows(tmp_path / "out")[0][3]
