"""HEIC and JPEG XL, whose decoders come with the extra `codecs`. Both give the upright image."""

import contextlib
import importlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convert.decode import memory
from convert.decode.filetypes import heif, jpeg_xl
from convert.decode.geometry import Size
from convert.errors import BadImageError, install_hint
from convert.picture import Pixels

_HEIC, _JPEG_XL = KINDS = "HEIC", "JPEG XL"
_MODULES = {_HEIC: ("pillow_heif", "pi_heif"), _JPEG_XL: ("pylibjxl",)}  # The extra has the last.
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx"}
_FROM_VIDEO_RANGE = np.interp(range(256), (16, 235), (0, 255)).round().astype(np.uint8)
_JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")


def kind_of(data: bytes) -> str | None:
    if data.startswith(b"ftyp", 4):
        brands = data[8 : min(int.from_bytes(data[:4]), 256)]
        found = {brands[at : at + 4] for at in range(0, len(brands), 4)}
        return _HEIC if found & _HEIC_BRANDS else None
    return _JPEG_XL if data.startswith(_JPEG_XL_SIGNATURES) else None


def layout(data: bytes, kind: str) -> tuple[Size, str, int, int | None]:
    """The size, Pillow's name for the channels, the bits, and the number of the transfer curve."""
    with _library(kind, (0, 0)) as library:
        if kind == _HEIC:
            image, colours = library.open_heif(io.BytesIO(data)), heif.colours(data)
            return image.size, "RGBA" if image.has_alpha else "RGB", colours.bits, colours.transfer
        found = library.probe(data)
        mode = ("L" if found["color_channels"] == 1 else "RGB") + "A" * found["has_alpha"]
        # Its floats have a black and a white, so they are as good as levels.
        bits = 8 if found["exponent_bits_per_sample"] else min(max(8, found["bits_per_sample"]), 16)
        return (found["width"], found["height"]), mode, bits, jpeg_xl.transfer(library, data)


def jpeg_xl_profile(data: bytes) -> bytes:
    with _library(_JPEG_XL, (0, 0)) as library:
        return jpeg_xl.profile(library, data)


def stored(data: bytes, kind: str, size: Size, bits: int) -> NDArray[Any]:
    """Like `samples`, but the values that a file of more than 8 bits holds."""
    with _library(kind, size) as library:
        if kind == _HEIC:
            image = library.open_heif(io.BytesIO(data), False, hdr_to_16bit=False)
            return np.atleast_3d(np.array(image))
        found = jpeg_xl.first_frame(library, data, deep=True)
    return np.asarray(np.rint(found * np.float32(((1 << bits) - 1) / 65535)), np.uint16)


def samples(data: bytes, kind: str, size: Size) -> Pixels:
    """Gray or R, G, B, and then alpha if it has any, in 8 bits."""
    with _library(kind, size) as library:
        if kind == _JPEG_XL:
            return jpeg_xl.first_frame(library, data)
        found: Pixels = np.atleast_3d(np.array(library.open_heif(io.BytesIO(data))))
    # libheif hands gray over as it is coded: with all its bits, and in its own range.
    if found.itemsize > 1:
        found = (found >> 8).astype(np.uint8)
    if (colours := heif.colours(data)).is_gray and colours.is_video_range:
        gray = found[:, :, : 1 if found.shape[2] < 3 else 3]
        gray[...] = _FROM_VIDEO_RANGE[gray]
    return found


@contextlib.contextmanager
def _library(kind: str, size: Size) -> Iterator[Any]:
    for module in _MODULES[kind]:
        with contextlib.suppress(ImportError):
            library = importlib.import_module(module)
            break
    else:
        hint = install_hint("codecs", module.replace("_", "-"))
        raise BadImageError(f"it is a {kind} image, which needs a decoder. {hint}")
    try:
        yield library
    except (ValueError, EOFError, SyntaxError, RuntimeError, OSError) as error:
        memory.check_room(size)
        said = " ".join(str(error).split()).rstrip(".")
        raise BadImageError(f"the {kind} is truncated or damaged: {said}") from None
