import mmap
import random

import pytest

from convert.system import memory
from convert.workers import ring


def test_a_slot_keeps_its_bytes_and_stays_shared_when_it_is_made_contiguous():
    size = ring.RingSize(lanes=1, slots=2, slot_bytes=2 * memory.HUGE_PAGE + mmap.PAGESIZE)
    ours = ring.Ring(ring.create(size), size)
    theirs = ring.Ring(ours.descriptor, size)
    content = random.Random(0).randbytes(size.slot_bytes)
    for index in range(size.slots):
        theirs.slot(index)[:] = content
        ours.make_contiguous(index, size.slot_bytes)
        assert ours.slot(index) == content
        theirs.slot(index)[:] = content[::-1]
        assert ours.slot(index) == content[::-1]


def test_each_huge_page_in_use_is_asked_for_once_among_all_workers(monkeypatch):
    asked = []
    monkeypatch.setattr(memory, "collapse", lambda _, page: asked.append(page))
    size = ring.RingSize(lanes=2, slots=2, slot_bytes=4 * memory.HUGE_PAGE)
    first = ring.Ring(ring.create(size), size)
    second = ring.Ring(first.descriptor, size)
    first.status(1)[0] = first.status(1)[1] = -1
    first.make_contiguous(1, memory.HUGE_PAGE + 1)
    assert asked == [4, 5]
    second.make_contiguous(1, 10 * memory.HUGE_PAGE)
    first.make_contiguous(1, size.slot_bytes)
    second.make_contiguous(0, 1)
    assert asked == [4, 5, 6, 7, 0]


@pytest.mark.parametrize("size", [1, memory.HUGE_PAGE, 3 * memory.HUGE_PAGE + 5])
def test_an_aligned_map_is_the_file_itself(tmp_path, size):
    (tmp_path / "file").write_bytes(content := random.Random(size).randbytes(size))
    with open(tmp_path / "file", "r+b") as file:
        mapped = memory.map_aligned(file.fileno(), size)
    assert (memory.address(mapped) % memory.HUGE_PAGE, mapped) == (0, content)
    mapped[:] = content[::-1]
    assert (tmp_path / "file").read_bytes() == content[::-1]


def test_a_map_that_cannot_be_aligned_is_still_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_MAP_FIXED", 0)  # Linux then puts it elsewhere.
    (tmp_path / "file").write_bytes(b"old")
    with open(tmp_path / "file", "r+b") as file:
        memory.map_aligned(file.fileno(), 3)[:] = b"new"
    assert (tmp_path / "file").read_bytes() == b"new"
