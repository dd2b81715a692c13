"""Loading the compiled kernel, and calling it. kernel.h describes the structures."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_char_p, c_int32, c_size_t, c_ssize_t, c_void_p
from functools import cache

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from convert.decode.filetypes import jpeg
from convert.decode.geometry import Region
from convert.decode.header import Header
from convert.decode.kernel import build
from convert.picture import Pixels

_REINSTALL = "Install a C compiler (Debian: apt install gcc), then reinstall convert"


class _Summary(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int32) for name in ("width", "height", "components", "has_exif", "has_metadata")
    )


class Request(ctypes.Structure):
    """One file for the kernel. It does not keep the pixels' memory alive."""

    _fields_ = (
        *(("data", c_char_p), ("size", c_size_t), ("pixels", c_void_p)),
        *((f"{axis}_stride", c_ssize_t) for axis in ("row", "pixel", "channel")),
        *((name, c_int32) for name in ("channels", "orientation")),
        *((f"source_{name}", c_int32) for name in Region._fields),
        *((name, c_int32) for name in ("width", "height", "done")),
        ("used", c_size_t),
    )


def to_check(data: bytes) -> Request:
    return Request(data, len(data))


def to_decode(data: bytes, orientation: int, source: Region, into: Pixels) -> Request:
    """The `source` part of the upright image is scaled to fill `into`, whatever its strides."""
    height, width, channels = into.shape
    layout = into.ctypes.data, *into.strides, channels
    return Request(data, len(data), *layout, orientation, *source, width, height)


class Kernel:
    """The loaded library."""

    def __init__(self, path: str) -> None:
        self._library = library = ctypes.CDLL(path)
        library.kernel_supported.restype = library.kernel_summarize.restype = ctypes.c_bool
        library.kernel_summarize.argtypes = c_char_p, c_size_t, ctypes.POINTER(_Summary)
        library.kernel_decode.argtypes = ctypes.POINTER(Request), c_size_t
        library.kernel_decode.restype = None
        library.kernel_encode.argtypes = c_void_p, c_int32, c_int32, c_void_p, c_void_p, c_size_t
        library.kernel_encode.restype = c_size_t
        library.kernel_recolour.argtypes = ctypes.POINTER(Request), c_void_p, c_void_p
        library.kernel_recolour.restype = None
        self.is_supported = bool(library.kernel_supported())

    def read_header(self, data: bytes) -> Header | None:
        """None for a file that it does not take."""
        if not self._library.kernel_summarize(data, len(data), found := _Summary()):
            return None
        return Header(
            "JPEG",
            (found.width, found.height),
            "L" if found.components == 1 else "RGB",
            jpeg.orientation(data) if found.has_exif else 1,
            bare=not found.has_metadata,
            baseline=True,
        )

    def run(self, requests: Sequence[Request]) -> list[int]:
        """The size of each file through its end marker, or 0 if it was not done."""
        # The largest start first, so that the lanes end together.
        order = sorted(range(len(requests)), key=lambda at: -requests[at].size)
        batch = (Request * len(order))(*(requests[at] for at in order))
        self._library.kernel_decode(batch, len(order))
        used = {at: each.used * each.done for at, each in zip(order, batch, strict=True)}
        return [used[at] for at in range(len(order))]

    def recolour(self, bgr: Pixels, shares: NDArray[np.int32], levels: NDArray[np.uint8]) -> None:
        """In place, whatever its strides."""
        image = to_decode(b"", 1, Region(0, 0, 0, 0), bgr)
        self._library.kernel_recolour(image, shares.ctypes.data, levels.ctypes.data)

    def encode(
        self, planes: NDArray[np.uint8], tables: NDArray[np.void], scan: NDArray[np.uint8]
    ) -> int:
        """The size of the scan, or 0 if it has too little room."""
        _, height, width = planes.shape
        image = planes.ctypes.data, width, height
        return int(
            self._library.kernel_encode(*image, tables.ctypes.data, scan.ctypes.data, len(scan))
        )


def load() -> Kernel | None:
    return _load()[0]


def why_not() -> tuple[str, str | None] | None:
    """If the kernel is not in use: the reason, and how to get it if the user can."""
    kernel, reason, remedy = _load()
    return None if kernel else (reason, remedy)


def absence() -> str:
    """The same as sentences, or nothing."""
    if not (missing := why_not()):
        return ""
    return f"The faster JPEG kernel is not in use, as {'. '.join(filter(None, missing))}."


@cache
def _load() -> tuple[Kernel | None, str, str | None]:
    if os.environ.get("CONVERT_KERNEL") == "0":
        return None, "it is switched off", "Undo that with: unset CONVERT_KERNEL"
    if not build.is_for_this_machine():
        return None, "it needs Linux on x86-64", None
    try:
        # The tests name a build with sanitizers here.
        kernel = Kernel(os.environ.get("CONVERT_KERNEL_LIBRARY") or str(build.library_path()))
    except OSError:
        return None, "it was not built when convert was installed", _REINSTALL
    if not kernel.is_supported:
        return None, "this processor lacks AVX2", None
    if not _agrees_with_the_libraries(kernel):
        return None, "this build of OpenCV or libjpeg-turbo gives other pixels", None
    return kernel, "", None


def _agrees_with_the_libraries(kernel: Kernel) -> bool:
    """The choice of decoder must never show in the output, whichever builds are installed."""
    noise = (np.arange(37 * 45 * 3) ** 2 % 251).astype(np.uint8).reshape(37, 45, 3)
    data = simplejpeg.encode_jpeg(noise, 90, colorsubsampling="420")
    ours, theirs = np.empty((23, 50, 3), np.uint8), simplejpeg.decode_jpeg(data, "BGR")
    (done,) = kernel.run([to_decode(data, 1, Region(0, 0, 45, 37), ours)])
    return bool(done) and np.array_equal(ours, cv2.resize(theirs, (50, 23)))
