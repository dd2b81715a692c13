"""Appending with direct I/O, and without it."""

import contextlib
import mmap
import random
import re
import tempfile
from pathlib import Path

import pytest
from faults import content, own_mounts, preloaded, shell
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli, make_set, program

from convert.system.appender import BLOCK, Appender

pytestmark = pytest.mark.on_disk
SIZES = st.sampled_from([0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 300_000, 80 * BLOCK, 2_500_000])
PIECES = st.lists(st.tuples(SIZES, st.booleans()), max_size=3)
DATA = random.Random(0).randbytes(2_600_000)
FORMATS = [["--to=lmdb"], ["--to=sframe", "--noencoded"], ["--to=nntrainer"]]


@settings(max_examples=40)
@given(st.lists(st.tuples(PIECES, st.sampled_from(["", "", "sync", "reopen"])), max_size=5))
def test_pieces_arrive_whole_though_their_memory_is_reused(steps):
    with tempfile.TemporaryDirectory() as folder:
        path, expected, lent = Path(folder, "file"), bytearray(), []
        file = Appender(path, 0)
        for pieces, then in steps:
            views = []
            for size, aligned in pieces:
                skew = (len(expected) + (not aligned)) % BLOCK
                views.append(memoryview(mmap.mmap(-1, size + BLOCK))[skew : skew + size])
                views[-1][:] = DATA[skew : skew + size]
                expected += views[-1]
            file.write(views)
            for view in lent:
                view[:] = bytes(len(view))
            lent = views
            if then:
                file.sync()
                assert path.read_bytes() == expected
            if then == "reopen":
                file.write([DATA])
                file.close()
                file = Appender(path, len(expected))
        with contextlib.closing(file):
            file.sync()
        assert path.read_bytes() == expected


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    images = make_set(tmp_path_factory.mktemp("direct"), 150)
    (images.root / images.names[2]).unlink()  # So the first batches are not where they expected.
    return images


def words(images, flags, out):
    common = "--resize=255", "--noshuffle", "--workers=1"
    return ["imageset", *common, *flags, images.root, images.list, out]


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize("flags", FORMATS, ids=str)
def test_records_go_from_the_ring_to_the_file(images, tmp_path, flags):
    calls = "-e", "trace=writev,fcntl", "-e", "abbrev=none", "-s", "1"
    trace = [program("strace", "strace"), "-ff", "-y", "-o", tmp_path / "log", *calls]
    cli(*words(images, flags, tmp_path / "out"), prefix=trace)
    log = "".join(path.read_text() for path in tmp_path.glob("log.*"))
    assert re.search(r"store/(data|train).*F_SETFL, .*O_DIRECT", log)
    sizes = [int(size) for size in re.findall(r"iov_len=(\d+)", log)]
    assert not any(size % BLOCK for size in sizes)
    record = 3 * 255 * 255 * (4 if "--to=nntrainer" in flags else 1)
    assert sum(abs(size - record) < 2 * BLOCK for size in sizes) > 120


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize("flags", FORMATS, ids=str)
def test_plain_writes_give_the_same_files(images, tmp_path, flags):
    """ramfs refuses direct I/O at once, and a disk with larger blocks at the first write."""
    cli(*words(images, flags, tmp_path / "direct"))
    refusing = ["env", f"LD_PRELOAD={preloaded(tmp_path, 'large_blocks')}"]
    cli(*words(images, flags, tmp_path / "refused"), prefix=refusing)
    (tmp_path / "ram").mkdir()
    with own_mounts() as (inside, _):
        shell(inside, f"mount -t ramfs none {tmp_path}/ram")
        cli(*words(images, flags, tmp_path / "ram/out"), "--nocheck-space", prefix=inside)
        shell(inside, f"cp -r {tmp_path}/ram/out {tmp_path}/plain")
    assert (
        content(tmp_path / "plain") == content(tmp_path / "refused") == content(tmp_path / "direct")
    )
