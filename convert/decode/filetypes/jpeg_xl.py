"""JPEG XL, through the C interface of the libjxl that pylibjxl carries.

Its Python functions give an animation's last frame, and linear light for a lossy image whose colour
profile libjxl cannot describe. They also hide whether an image is HDR.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_double, c_int, c_size_t, c_void_p
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SUCCESS, _NEEDS_BUFFER, _COLOUR_ENCODING, _FULL_IMAGE = 0, 5, 0x100, 0x1000
_OF_THE_ORIGINAL, _OF_THE_PIXELS, _UINT8, _UINT16 = 0, 1, 2, 3


class _ColourEncoding(ctypes.Structure):
    _fields_ = (
        *(("space", c_int), ("white_point", c_int), ("white_xy", c_double * 2)),
        *(("primaries", c_int), ("primaries_xy", c_double * 6)),
        *(("transfer", c_int), ("gamma", c_double), ("intent", c_int)),
    )


class _PixelFormat(ctypes.Structure):
    _fields_ = (("channels", c_int), ("type", c_int), ("endianness", c_int), ("align", c_size_t))


def transfer(binding: ModuleType, data: bytes) -> int:
    """The number of its transfer curve in ITU-T H.273, or 0 if only a profile describes it."""
    with _started(library := _library(binding), data) as decoder:
        return _transfer(library, decoder)


def profile(binding: ModuleType, data: bytes) -> bytes:
    """The ICC profile of the pixels that `first_frame` gives."""
    with _started(library := _library(binding), data) as decoder:
        _prefer_srgb(library, decoder, binding.probe(data)["color_channels"] == 1)
        library.JxlDecoderGetICCProfileSize(decoder, _OF_THE_PIXELS, byref(size := c_size_t()))
        found = ctypes.create_string_buffer(size.value)
        library.JxlDecoderGetColorAsICCProfile(decoder, _OF_THE_PIXELS, found, size)
    return found.raw


def first_frame(binding: ModuleType, data: bytes, deep: bool = False) -> NDArray[Any]:
    """In 8 bits, or if `deep`, scaled to 16."""
    found = binding.probe(data)
    channels = found["color_channels"] + found["has_alpha"]
    pixels = np.empty((found["height"], found["width"], channels), np.uint16 if deep else np.uint8)
    with _started(library := _library(binding), data) as decoder:
        _prefer_srgb(library, decoder, channels < 3)
        _expect(_NEEDS_BUFFER, library.JxlDecoderProcessInput(decoder))
        layout = byref(_PixelFormat(channels, _UINT16 if deep else _UINT8))
        buffer = c_void_p(pixels.ctypes.data), c_size_t(pixels.nbytes)
        _expect(_SUCCESS, library.JxlDecoderSetImageOutBuffer(decoder, layout, *buffer))
        _expect(_FULL_IMAGE, library.JxlDecoderProcessInput(decoder))
    return pixels


@cache
def _library(binding: Any) -> ctypes.CDLL:
    library = ctypes.CDLL(binding._pylibjxl.__file__)
    library.JxlDecoderCreate.restype = c_void_p
    return library


@contextmanager
def _started(library: ctypes.CDLL, data: bytes) -> Iterator[c_void_p]:
    """A decoder that has read as far as the colour encoding."""
    if not (decoder := c_void_p(library.JxlDecoderCreate(None))):
        raise MemoryError
    try:
        library.JxlDecoderSubscribeEvents(decoder, _COLOUR_ENCODING | _FULL_IMAGE)
        library.JxlDecoderSetInput(decoder, c_char_p(data), c_size_t(len(data)))
        library.JxlDecoderCloseInput(decoder)
        _expect(_COLOUR_ENCODING, library.JxlDecoderProcessInput(decoder))
        yield decoder
    finally:
        library.JxlDecoderDestroy(decoder)


def _prefer_srgb(library: ctypes.CDLL, decoder: c_void_p, gray: bool) -> None:
    if not _transfer(library, decoder):  # A lossless image stays as it is.
        library.JxlColorEncodingSetToSRGB(byref(srgb := _ColourEncoding()), gray)
        library.JxlDecoderSetPreferredColorProfile(decoder, byref(srgb))


def _transfer(library: ctypes.CDLL, decoder: c_void_p) -> int:
    encoding = _ColourEncoding()
    library.JxlDecoderGetColorAsEncodedProfile(decoder, _OF_THE_ORIGINAL, byref(encoding))
    return int(encoding.transfer)


def _expect(wanted: int, status: int) -> None:
    if status != wanted:
        raise ValueError("libjxl cannot decode it")
