"""Makes shared memory contiguous, so that a direct write from it is a few pieces, not thousands.

A disk's driver, and above all a virtual machine's host, pays for each piece.
"""

import contextlib
import ctypes
import mmap
import sys

SIZE = 2 << 20
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25  # Linux 6.1. It works where huge pages are off for shared memory, as is usual.


def collapse(descriptor: int, page: int) -> None:
    """Ask Linux to back one stretch of `SIZE` bytes with a huge page. Its content stays."""
    if sys.platform != "linux":
        return
    # Linux wants it mapped at an aligned address, which Python's mmap cannot choose.
    with contextlib.suppress(OSError), mmap.mmap(-1, 2 * SIZE) as room:
        address = ctypes.addressof(ctypes.c_char.from_buffer(room))
        skip = -address % SIZE
        ctypes.CDLL(None).mmap(
            ctypes.c_void_p(address + skip),
            ctypes.c_size_t(SIZE),
            mmap.PROT_READ | mmap.PROT_WRITE,
            mmap.MAP_SHARED | _MAP_FIXED,
            descriptor,
            ctypes.c_int64(page * SIZE),
        )
        room.madvise(_MADV_COLLAPSE, skip, SIZE)
