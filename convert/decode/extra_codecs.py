"""HEIC and JPEG XL, whose decoders come with the extra `codecs`. Both give the upright image."""

import contextlib
import importlib
import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from convert.decode import memory
from convert.decode.geometry import Size
from convert.errors import BadImageError, install_hint
from convert.picture import Pixels

_HEIC, _JPEG_XL = KINDS = "HEIC", "JPEG XL"
_PACKAGES = {_HEIC: "pi-heif", _JPEG_XL: "pylibjxl"}
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx"}
_JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")


def kind_of(data: bytes) -> str | None:
    if data.startswith(b"ftyp", 4):
        brands = data[8 : min(int.from_bytes(data[:4]), 256)]
        found = {brands[at : at + 4] for at in range(0, len(brands), 4)}
        return _HEIC if found & _HEIC_BRANDS else None
    return _JPEG_XL if data.startswith(_JPEG_XL_SIGNATURES) else None


def layout(data: bytes, kind: str) -> tuple[Size, str]:
    """The size, and Pillow's name for the channels."""
    with _library(kind, (0, 0)) as library:
        if kind == _HEIC:
            image = library.open_heif(io.BytesIO(data))
            return image.size, "RGBA" if image.has_alpha else "RGB"
        found = library.probe(data)
        colours = "L" if found["color_channels"] == 1 else "RGB"
        return (found["width"], found["height"]), colours + "A" * found["has_alpha"]


def samples(data: bytes, kind: str, size: Size) -> Pixels:
    """Gray or R, G, B, and then alpha if it has any, in 8 bits."""
    with _library(kind, size) as library:
        if kind == _HEIC:
            return np.atleast_3d(np.array(library.open_heif(io.BytesIO(data))))
        return np.atleast_3d(library.decode(data))


@contextlib.contextmanager
def _library(kind: str, size: Size) -> Iterator[Any]:
    try:
        library = importlib.import_module(_PACKAGES[kind].replace("-", "_"))
    except ImportError:
        hint = install_hint("codecs", _PACKAGES[kind])
        raise BadImageError(f"it is a {kind} image, which needs a decoder. {hint}") from None
    try:
        yield library
    except (ValueError, EOFError, SyntaxError, RuntimeError, OSError) as error:
        memory.check_room(size)
        said = " ".join(str(error).split()).rstrip(".")
        raise BadImageError(f"the {kind} is truncated or damaged: {said}") from None
