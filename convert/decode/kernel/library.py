"""Loading the compiled kernel, and calling it. kernel.h describes the structures."""

import ctypes
import os
import threading
from collections.abc import Iterable
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_size_t, c_ssize_t, c_void_p
from functools import cache
from pathlib import Path
from typing import TypeAlias

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from convert.decode.filetypes import jpeg
from convert.decode.geometry import Region, Size
from convert.decode.header import Header
from convert.decode.kernel import build
from convert.picture import Pixels

_REINSTALL = "Install a C compiler (Debian: apt install gcc), then reinstall convert"

Memory: TypeAlias = "ctypes.Array[ctypes.c_char]"


class _Summary(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int32)
        for name in ("width", "height", "components", "is_progressive", "has_exif", "has_metadata")
    )


class _Image(ctypes.Structure):
    _fields_ = (
        ("pixels", c_void_p),
        *((f"{axis}_stride", c_ssize_t) for axis in ("row", "pixel", "channel")),
        *((name, c_int32) for name in ("height", "width", "channels")),
    )


class Request(ctypes.Structure):
    """It does not keep the pixels' memory alive."""

    _fields_ = (
        ("into", _Image),
        *((name, c_int32) for name in (*Region._fields, "orientation", "reduction", "antialias")),
    )


_FUNCTIONS = {  # What each returns, and then what it takes.
    "vector_bits": (c_int32,),
    "summarize": (c_bool, c_char_p, c_size_t, POINTER(_Summary)),
    "decoder_size": (c_size_t,),
    "decode": (c_size_t, c_void_p, c_char_p, c_size_t, POINTER(Request)),
    "resize": (c_bool, POINTER(_Image), POINTER(Request)),
    "encoder_size": (c_size_t,),
    "prepare_encoder": (c_bool, c_void_p, c_char_p, c_size_t),
    "encode": (c_size_t, c_void_p, POINTER(_Image), c_void_p, c_size_t),
    "recolour": (None, POINTER(_Image), c_void_p, c_void_p),
}


def image(pixels: Pixels) -> _Image:
    return _Image(pixels.ctypes.data, *pixels.strides, *pixels.shape)


class Kernel:
    """The loaded library, which threads may share. Pixels may have any strides."""

    def __init__(self, path: Path, instructions: str) -> None:
        self.instructions = instructions
        self._library, self._threads = ctypes.CDLL(str(path)), threading.local()
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = getattr(self._library, f"kernel_{name}")
            function.restype, function.argtypes = result, arguments
        self.processors_bits: int = self._library.kernel_vector_bits()

    def read_header(self, data: bytes) -> Header | None:
        """None for a file that it does not take."""
        if not self._library.kernel_summarize(data, len(data), found := _Summary()):
            return None
        return Header(
            "JPEG",
            (found.width, found.height),
            "L" if found.components == 1 else "RGB",
            jpeg.orientation(data) if found.has_exif else 1,
            by_kernel=True,
            baseline=not found.is_progressive,
            bare=not found.has_metadata,
        )

    def run(self, files: Iterable[tuple[bytes, Request | None]]) -> list[int]:
        """Decodes each file, or without a request checks it.

        Returns its size through its end marker, or 0 unless it is plainly valid.
        """
        if not hasattr(own := self._threads, "decoder"):
            own.decoder = ctypes.create_string_buffer(self._library.kernel_decoder_size())
        decode, decoder = self._library.kernel_decode, own.decoder
        return [decode(decoder, data, len(data), request) for data, request in files]

    def antialiased(self, pixels: Pixels, size: Size) -> Pixels:
        height, width, channels = pixels.shape
        result = np.empty((size[1], size[0], channels), np.uint8)
        request = Request(image(result), 0, 0, width, height, 1, 1, True)
        if not self._library.kernel_resize(image(pixels), request):
            raise MemoryError
        return result

    def recolour(self, bgr: Pixels, shares: NDArray[np.int32], levels: NDArray[np.uint8]) -> None:
        """In place."""
        self._library.kernel_recolour(image(bgr), shares.ctypes.data, levels.ctypes.data)

    def encoding_tables(self, model: bytes) -> "Memory | None":
        """Those of a JPEG, if it is of the kind that the kernel encodes."""
        tables = ctypes.create_string_buffer(self._library.kernel_encoder_size())
        return tables if self._library.kernel_prepare_encoder(tables, model, len(model)) else None

    def encode(self, tables: Memory, planar: Pixels, scan: NDArray[np.uint8]) -> int:
        """The size of the scan, or 0 if it has too little room."""
        return int(self._library.kernel_encode(tables, image(planar), scan.ctypes.data, len(scan)))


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
    # The tests name a build with sanitizers here.
    path = Path(os.environ.get("CONVERT_KERNEL_LIBRARY") or build.library_path())
    try:
        kernel = Kernel(path, "AVX2")
        if kernel.processors_bits == 512 and os.environ.get("CONVERT_KERNEL") != "avx2":
            kernel = Kernel(build.for_avx512(path), "AVX-512")
    except OSError:
        return None, "it was not built when convert was installed", _REINSTALL
    if not kernel.processors_bits:
        return None, "this processor lacks AVX2", None
    if not _agrees_with_the_libraries(kernel):
        return None, "this build of OpenCV or libjpeg-turbo gives other pixels", None
    return kernel, "", None


def noise() -> Pixels:
    """A small image with which to compare the kernel and the libraries."""
    return (np.arange(37 * 45 * 3) ** 2 % 251).astype(np.uint8).reshape(37, 45, 3)


def _agrees_with_the_libraries(kernel: Kernel) -> bool:
    """The choice of decoder must never show in the output, whichever builds are installed."""
    data = simplejpeg.encode_jpeg(noise(), 90, colorsubsampling="420")
    for reduction, width, height in (1, 45, 37), (4, 12, 10):
        ours = np.empty((23, 50, 3), np.uint8)
        theirs = simplejpeg.decode_jpeg(data, "BGR", min_width=width, min_height=height)
        (end,) = kernel.run([(data, Request(image(ours), 0, 0, width, height, 1, reduction))])
        if not (end and np.array_equal(ours, cv2.resize(theirs, (50, 23)))):
            return False
    return True
