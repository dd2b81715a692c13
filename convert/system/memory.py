"""Where memory lies, which matters to I/O: it should be contiguous, and for a direct write aligned.

A disk's driver, and above all a virtual machine's host, pays for each scattered piece.
"""

import contextlib
import ctypes
import mmap
import sys

HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # Linux 6.1. It works where huge pages are off for shared memory, as is usual.


def address(memory: memoryview | mmap.mmap, at: int = 0) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory, at))


def read_in_huge_pages(mapped: mmap.mmap) -> None:
    """For a file that will be read through: Linux then fetches it 2 MB at a time, and ahead."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # It may be built without huge pages.
            mapped.madvise(mmap.MADV_HUGEPAGE)


def collapse(descriptor: int, page: int) -> None:
    """Ask Linux to back one stretch of `HUGE_PAGE` bytes with a huge page. Its content stays."""
    if sys.platform != "linux":
        return
    # Linux wants it mapped at an aligned address, which Python's mmap cannot choose.
    with contextlib.suppress(OSError), mmap.mmap(-1, 2 * HUGE_PAGE) as room:
        start = address(room)
        skip = -start % HUGE_PAGE
        ctypes.CDLL(None).mmap(
            ctypes.c_void_p(start + skip),
            ctypes.c_size_t(HUGE_PAGE),
            mmap.PROT_READ | mmap.PROT_WRITE,
            mmap.MAP_SHARED | _MAP_FIXED,
            descriptor,
            ctypes.c_int64(page * HUGE_PAGE),
        )
        room[skip]  # Linux declines a stretch that has no page yet.
        room.madvise(_MADV_COLLAPSE, skip, HUGE_PAGE)
