"""The shared memory in which workers leave records for the writers.

It has no name, so a killed run leaves nothing behind, and a small /dev/shm does not limit it.
"""

import ctypes
import mmap
import os
import resource
import tempfile
from typing import NamedTuple

from convert.system import resources

_STATUS_BYTES = 64  # A cache line for each worker.
_CLOSE_ON_EXEC = 1


class RingSize(NamedTuple):
    """A status for each worker, and then the slots."""

    workers: int
    slots: int
    slot_bytes: int

    @property
    def total(self) -> int:
        return self.workers * _STATUS_BYTES + self.slots * self.slot_bytes

    def within_limits(self) -> "RingSize":
        """Every process maps all of it, and the kernel counts it as a file for `ulimit -f`."""
        room = min(resources.soft_limit(resource.RLIMIT_FSIZE), resources.address_space() // 8)
        room -= self.workers * _STATUS_BYTES
        return self._replace(slot_bytes=max(0, min(self.slot_bytes, room // self.slots)))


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
        self._memory = memoryview(mmap.mmap(descriptor, size.total))

    def status(self, worker: int) -> memoryview:
        """Two numbers: the batch that a worker is on, and 1 + the row it is decoding, or 0."""
        return self._memory[worker * _STATUS_BYTES :][:16].cast("q")

    def slot(self, index: int) -> memoryview:
        start = self.size.workers * _STATUS_BYTES + index * self.size.slot_bytes
        return self._memory[start : start + self.size.slot_bytes]


class SlotFiller:
    """Hands out a slot piece by piece. What does not fit gets memory of its own."""

    def __init__(self, slot: memoryview) -> None:
        self._slot, self._used = slot, 0
        self._reserved: dict[int, tuple[int, int]] = {}
        self.sizes: list[int] = []
        self.offsets: list[int] = []
        self.spilled: list[memoryview] = []

    def fits(self, size: int) -> bool:
        return not self.spilled and self._used + size <= len(self._slot)

    def allocate(self, size: int) -> memoryview:
        """For the next record."""
        if self.fits(size):
            piece = self.reserve(-1, size)
            self.keep(-1)
            return piece
        self.sizes.append(size)
        self.spilled.append(memoryview(bytearray(size)))
        return self.spilled[-1]

    def reserve(self, key: int, size: int) -> memoryview:
        """For a later record, which must fit. It counts only if it is kept."""
        self._reserved[key] = self._used, size
        self._used += size
        return self._slot[self._used - size : self._used]

    def keep(self, key: int) -> None:
        offset, size = self._reserved.pop(key)
        self.offsets.append(offset)
        self.sizes.append(size)
