import mmap
import random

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
