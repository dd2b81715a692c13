"""PGM, PPM and PAM, whose header says which value is white. OpenCV mostly ignores that."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert.decode.geometry import Size
from convert.errors import BadImageError
from convert.picture import Pixels

_NUMBER = rb"(?:\s|#[^\r\n]*[\r\n])+(\d{1,9})"
_PPM = re.compile(rb"P([2356])" + _NUMBER * 3 + rb"(?:#[^\r\n]*)?\s")
_BINARY_PPM = re.compile(rb"(?:P4%b|P[56]%b)\s" % (_NUMBER * 2, _NUMBER * 3))
_PLAIN_TEXT_PPM = re.compile(rb"P[123][\s\d]*")
_PAM_FIELD = re.compile(rb"(?m)^[ \t]*(WIDTH|HEIGHT|DEPTH|MAXVAL)\s+(\d{1,9})")
_PAM_END = re.compile(rb"(?m)^ENDHDR\r?\n")
_PAM_INKS = re.compile(rb"(?m)^TUPLTYPE\s+CMY")


class Layout(NamedTuple):
    """What the header says."""

    kind: str
    size: Size
    channels: int
    white: int
    is_text: bool
    start: int
    """Of the samples."""

    @property
    def is_misread(self) -> bool:
        """OpenCV scales only text of up to 8 bits, and leaves a PAM's channels out of order."""
        is_scaled = self.white in (255, 65535) or (self.is_text and self.white < 255)
        return self.kind == "PAM" or not is_scaled


def layout(data: bytes) -> Layout | None:
    """None for other files, and for a header that makes no sense."""
    if ppm := _PPM.match(data):
        variant, width, height, white = map(int, ppm.groups())
        channels, is_text = 3 if variant in (3, 6) else 1, variant < 5
        found = Layout("PPM", (width, height), channels, white, is_text, ppm.end())
    elif data.startswith(b"P7") and (end := _PAM_END.search(data, 0, 4096)):
        fields = {name: int(value) for name, value in _PAM_FIELD.findall(data, 0, end.start())}
        if len(fields) < 4 or _PAM_INKS.search(data, 0, end.start()):
            return None
        size = fields[b"WIDTH"], fields[b"HEIGHT"]
        found = Layout("PAM", size, fields[b"DEPTH"], fields[b"MAXVAL"], False, end.end())
    else:
        return None
    return (
        found if min(found.size) and 0 < found.channels <= 4 and 0 < found.white < 65536 else None
    )


def samples(data: bytes, found: Layout) -> Pixels:
    """Gray or R, G, B, and then alpha if it has any, in 8 bits."""
    levels, white = np.arange(found.white + 1), found.white
    levels = levels >> 8 if white == 65535 else (levels * 255 + white // 2) // white
    return levels.astype(np.uint8).take(stored(data, found))


def stored(data: bytes, found: Layout) -> NDArray[Any]:
    """The same, as the values that the file holds."""
    shape, white = (*found.size[::-1], found.channels), found.white
    count = shape[0] * shape[1] * shape[2]
    try:
        if found.is_text:  # A number at the very end may have been cut.
            words = re.sub(rb"#[^\r\n]*", b"", data[found.start :]).rstrip(b"0123456789").split()
            values = np.fromiter(map(int, words), np.int64, count)
        else:
            values = np.frombuffer(data, ">u2" if white > 255 else "u1", count, found.start)
    except (ValueError, OverflowError):
        raise BadImageError(f"the {found.kind} is truncated or damaged") from None
    if values.min() < 0 or values.max() > white:
        raise BadImageError(f"the {found.kind} is damaged: it has samples outside 0 to {white}")
    return values.reshape(shape)


def stripped(ppm: bytes) -> bytes | None:
    """None for text with more than numbers in it."""
    if not (found := _BINARY_PPM.match(ppm)):
        return ppm if _PLAIN_TEXT_PPM.fullmatch(ppm) else None
    width, height, *white = (int(number) for number in found.groups() if number)
    row = (width + 7) // 8
    if white:
        row = width * (3 if ppm.startswith(b"P6") else 1) * (2 if white[0] > 255 else 1)
    if (end := found.end() + row * height) > len(ppm):
        return None
    numbers = b"%d %d\n" % (width, height) + b"".join(b"%d\n" % level for level in white)
    head = ppm[:2] + b"\n" + numbers if b"#" in found[0] else found[0]
    return head + memoryview(ppm)[found.end() : end]
