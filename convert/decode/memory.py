"""Telling a lack of memory from a damaged image. Most codecs report the two alike."""

import mmap
import struct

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


def canvas_of_webp(data: bytes) -> tuple[int, int]:
    """Pillow allocates a WebP's pixels before it tells their size. (0, 0) for other files."""
    chunk, head = data[8:16], data[20:30].ljust(10, b"\0")
    if chunk == b"WEBPVP8X":
        width, height = (int.from_bytes(head[at : at + 3], "little") for at in (4, 7))
    elif chunk == b"WEBPVP8L":
        (bits,) = struct.unpack_from("<I", head, 1)
        width, height = bits, bits >> 14
    else:
        width, height = struct.unpack_from("<HH", head, 6) if chunk == b"WEBPVP8 " else (0, 0)
    return width & 0x3FFF, height & 0x3FFF
