"""What a record's other fields hold: an image, other binary data, or values that can be kept."""

import re
from collections.abc import Iterator
from typing import Any

_IMAGE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|II[*+]\0|MM\0[*+]|GIF8[79]a|RIFF....WEBP|BM....\0{4}|P[56]\s+\d+\s+\d+\s"
    rb"|....ftyp(avi[fs]|hei[cx]|mif1)|\0\0\0\x0c(jP  |JXL )",
    re.DOTALL,
)
FILE = b"\0"
"""In a record's cells, this stands for a binary field that was not read."""


class NoImagesError(ValueError):
    """A sound table, none of whose columns holds images."""


def is_image(value: Any) -> bool:
    """Whether it is an image file, or a list or a struct with one inside."""
    return any(map(_IMAGE.match, _byte_strings(value)))


def text_or_bytes(value: bytes | memoryview) -> str | bytes:
    try:
        decoded = str(value, "utf-8")
    except UnicodeDecodeError:
        return bytes(value)
    return bytes(value) if "\0" in decoded else decoded


def _byte_strings(value: Any) -> Iterator[bytes | memoryview]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), bytes | memoryview):
            yield value
        elif isinstance(value, list | tuple):
            waiting += value
        elif isinstance(value, dict):
            waiting += value.values()
