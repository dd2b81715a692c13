"""What one line of an image list means. `listfile` reads the plain lines in bulk instead."""

import re
from collections.abc import Callable

from convert import text

Exists = Callable[[bytes], bool]

SEPARATORS = b" \t,;"
IMAGE_SUFFIX = rb"\.(?:jpe?g|jpe|jfif|png|bmp|tiff?|webp|gif|p[bgpn]m|jp2|avif)"
_LAST_FIELD = re.compile(rb"(.*[^ \t,;])[ \t,;]+([^ \t,;]+)")
_AFTER_IMAGE = re.compile(rb"(.*" + IMAGE_SUFFIX + rb'"?)[ \t,;]+(.+)', re.IGNORECASE)
_HAS_IMAGE = re.compile(IMAGE_SUFFIX + rb"(?![a-z0-9])", re.IGNORECASE)
_ENDS_AS_IMAGE = re.compile(IMAGE_SUFFIX + rb'"?$', re.IGNORECASE)
_INTEGER = re.compile(rb"[+-]?[0-9]+")
_NUMBER = re.compile(rb"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


class LineError(Exception):
    """The cause alone: the caller knows the file and the line."""


def is_comment(line: bytes, exists: Exists) -> bool:
    if not line.startswith(b"#"):
        return False
    return not exists(line) and not exists(split_label(line, exists)[0])


def is_heading(line: bytes, exists: Exists) -> bool:
    """Whether a line above the first image is a title or the columns' names."""
    if _HAS_IMAGE.search(line):
        return False
    name, label = split_label(line, exists)
    return not (_INTEGER.fullmatch(label) or exists(name) or exists(line))


def split_label(line: bytes, exists: Exists) -> tuple[bytes, bytes]:
    """The name, and all that follows it. Names may hold spaces, so the files settle any doubt."""
    last = _LAST_FIELD.fullmatch(line)
    if not last or _ENDS_AS_IMAGE.search(line):
        return line, b""
    name, label = last.groups()
    if _ENDS_AS_IMAGE.search(name):
        return name, label
    if (longer := _AFTER_IMAGE.fullmatch(line)) and not exists(name):
        return longer[1], longer[2]
    if not _NUMBER.fullmatch(label):
        return (line, b"") if exists(line) else (name, label)
    shorter = name
    while (field := _LAST_FIELD.fullmatch(shorter)) and _NUMBER.fullmatch(field[2]):
        if exists(shorter):
            break
        shorter = field[1]
    if shorter != name and exists(shorter):
        return shorter, line[len(shorter) :].lstrip(SEPARATORS)
    return name, label


def integer_label(label: bytes) -> int:
    shown = text.show(label[:60])
    if _LAST_FIELD.fullmatch(label):
        raise LineError(f"there are several labels ({shown}), and a record holds one")
    if not _INTEGER.fullmatch(label):
        raise LineError(f"the label '{shown}' is not an integer")
    if len(label) > 60 or not -(2**31) <= int(label) < 2**31:
        raise LineError(f"the label {shown} does not fit in 32 bits")
    return int(label)
