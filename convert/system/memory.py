"""Where memory lies, which matters to I/O: it should be contiguous, and for a direct write aligned.

A disk's driver, and above all a virtual machine's host, pays for each scattered piece.
"""

import contextlib
import ctypes
import mmap
import sys
from ctypes import c_int, c_int64, c_size_t, c_void_p

HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # Linux 6.1. It works where huge pages are off for shared memory, as is usual.
_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_int64
_libc.mmap.restype = c_void_p
_libc.madvise.argtypes = c_void_p, c_size_t, c_int


def address(memory: memoryview | mmap.mmap, at: int = 0) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory, at))


def read_in_huge_pages(mapped: mmap.mmap) -> None:
    """For a file that will be read through: Linux then fetches it 2 MB at a time, and ahead."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # It may be built without huge pages.
            mapped.madvise(mmap.MADV_HUGEPAGE)


def map_aligned(descriptor: int, size: int) -> memoryview:
    """Map a file, shared. Only at an aligned address does a huge page cost one fault, not 512."""
    if sys.platform == "linux":
        # Python's mmap cannot choose an address, so the file is laid over part of a larger map.
        with contextlib.suppress(OSError):  # Linux may refuse to promise so much.
            room = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
            skip = -address(room) % HUGE_PAGE
            start, access = address(room, skip), mmap.PROT_READ | mmap.PROT_WRITE
            mapped_at = _libc.mmap(start, size, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0)
            if mapped_at == start:
                return memoryview(room)[skip : skip + size]
    return memoryview(mmap.mmap(descriptor, size))


def collapse(memory: memoryview, page: int) -> None:
    """Ask Linux to back one stretch of an aligned map with a huge page. Its content stays."""
    if sys.platform == "linux":
        memory[page * HUGE_PAGE]  # Linux declines a stretch that has no page yet.
        _libc.madvise(address(memory, page * HUGE_PAGE), HUGE_PAGE, _MADV_COLLAPSE)
