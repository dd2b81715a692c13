"""The shared memory in which workers leave records for the writers.

It has no name, so a killed run leaves nothing behind, and a small /dev/shm does not limit it.
"""

import ctypes
import os
import resource
import tempfile
from typing import NamedTuple

from convert.formats.base import Packer
from convert.system import memory, resources
from convert.system.appender import BLOCK

_STATUS_BYTES = 64  # A cache line for each lane.
_CLOSE_ON_EXEC = 1


class RingSize(NamedTuple):
    """The slots, each of whole disk blocks, a status for each lane of each worker, and a byte for
    each slot that counts its huge pages."""

    lanes: int
    slots: int
    slot_bytes: int

    @property
    def total(self) -> int:
        return self.slots * self.slot_bytes + self.lanes * _STATUS_BYTES + self.slots

    def within_limits(self) -> "RingSize":
        """Every process maps all of it, and the kernel counts it as a file for `ulimit -f`."""
        room = min(resources.soft_limit(resource.RLIMIT_FSIZE), resources.address_space() // 8)
        room -= self._replace(slot_bytes=0).total
        slot_bytes = max(0, min(self.slot_bytes, room // self.slots))
        return self._replace(slot_bytes=slot_bytes - slot_bytes % BLOCK)


def create(size: RingSize) -> int:
    # From the C library, as conda's builds of Python lack os.memfd_create.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if not memfd_create or (descriptor := memfd_create(b"convert-ring", _CLOSE_ON_EXEC)) < 0:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size.total)
    return int(descriptor)


class Ring:
    """One process's map of the ring."""

    def __init__(self, descriptor: int, size: RingSize) -> None:
        self.descriptor, self.size = descriptor, size
        self._memory = memory.map_aligned(descriptor, size.total)
        self._huge_pages = self._memory[-size.slots :]

    def status(self, lane: int) -> memoryview:
        """Two numbers: the batch that a lane is on, and 1 + the row it is decoding, or 0."""
        start = self.size.slots * self.size.slot_bytes + lane * _STATUS_BYTES
        return self._memory[start : start + 16].cast("q")

    def slot(self, index: int) -> memoryview:
        start = index * self.size.slot_bytes
        return self._memory[start : start + self.size.slot_bytes]

    def make_contiguous(self, index: int, used: int) -> None:
        """Back the part of a slot that will be used with huge pages. It is cheapest while empty."""
        start = index * self.size.slot_bytes
        end = min(start + used + memory.HUGE_PAGE - 1, start + self.size.slot_bytes)
        pages = range(-(-start // memory.HUGE_PAGE), end // memory.HUGE_PAGE)
        for page in pages[self._huge_pages[index] :]:
            memory.collapse(self._memory, page)
            self._huge_pages[index] += 1


class SlotFiller:
    """Hands out a slot record by record. What does not fit gets memory of its own.

    Records that will lie at `offset` in their file are aligned here as they will be there.
    """

    def __init__(self, slot: memoryview, packer: Packer, offset: int | None = None) -> None:
        self._slot, self._packer, self._used = slot, packer, (offset or 0) % BLOCK
        self._reserved: dict[int, tuple[int, int]] = {}
        self.values: list[memoryview] = []
        self.offsets: list[int] = []
        """Of the values that lie in the slot, which come first."""

    @property
    def spilled(self) -> list[memoryview]:
        return self.values[len(self.offsets) :]

    def fits(self, key: int, size: int) -> bool:
        """Whether a record of about this size can be reserved."""
        has_room = self._used + size + 3 * BLOCK <= len(self._slot)
        return not self.spilled and (has_room or key in self._reserved)

    def allocate(self, key: int, size: int) -> memoryview:
        """For the next record."""
        if self._reserved.get(key, (0, size))[1] != size:
            del self._reserved[key]
        if self.fits(key, size):
            self.reserve(key, size)
            self.keep(key)
        else:
            self.values.append(memoryview(bytearray(size)))
        return self.values[-1]

    def reserve(self, key: int, size: int) -> memoryview:
        """For a later record, which must fit. It counts only if it is kept."""
        if key not in self._reserved:
            before, after = self._packer.margins(size)
            start = self._used + (before and -self._used % BLOCK + before)
            self._used = start + size + after
            self._slot[start + size : self._used] = bytes(after)
            self._reserved[key] = start, size
        start = self._reserved[key][0]
        return self._slot[start : start + size]

    def keep(self, key: int) -> None:
        start, size = self._reserved.pop(key)
        self.offsets.append(start)
        self.values.append(self._slot[start : start + size])
