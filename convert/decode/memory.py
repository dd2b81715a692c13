"""Telling a lack of memory from a damaged image. Most codecs report the two alike."""

import mmap

_BASE_BYTES = 64 << 20
_BYTES_PER_PIXEL = 32  # JPEG 2000 with alpha holds two 32-bit copies of each sample.
_OPENCV_NO_MEMORY = -4  # cv2.Error.StsNoMem. Reading a header must not load OpenCV.
_NO_RESERVE = 0x4000  # MAP_NORESERVE, so that only a limit refuses it.


def check_room(size: tuple[int, int]) -> None:
    """After a codec has failed: raise MemoryError if an image of this size may not have fitted."""
    wanted = _BASE_BYTES + _BYTES_PER_PIXEL * size[0] * size[1]
    try:
        mmap.mmap(-1, wanted, mmap.MAP_PRIVATE | _NO_RESERVE).close()
    except OSError:
        raise MemoryError from None


def ran_out(error: Exception) -> bool:
    """Whether an error of OpenCV's is a lack of memory."""
    return getattr(error, "code", None) == _OPENCV_NO_MEMORY or "bad_alloc" in str(error)
