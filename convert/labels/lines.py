"""What one line of an image list means. `listfile` reads the plain lines in bulk instead."""

import re

from convert.entries import HAS_IMAGE, IMAGE_SUFFIX, MAX_NAME_BYTES, place
from convert.errors import ConvertError
from convert.storage.root import Exists

SEPARATORS = b" \t,;"
USUAL_SUFFIXES = (b".jpg", b".JPEG", b".png", b".jpeg", b".JPG")
_LAST_FIELD = re.compile(rb"(.*[^ \t,;])[ \t,;]+([^ \t,;]+)")
_AFTER_IMAGE = re.compile(rb"(.*" + IMAGE_SUFFIX + rb'"?)[ \t,;]+(.+)', re.IGNORECASE)
ENDS_AS_IMAGE = re.compile(IMAGE_SUFFIX + rb'"?$', re.IGNORECASE)
INTEGER = re.compile(rb"[+-]?[0-9]+")
NUMBER = re.compile(rb"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


class LineError(Exception):
    """The cause alone: the caller knows the file and the line."""

    def at(self, origin: str, number: int | str, unit: str = "line") -> ConvertError:
        cause = str(self) if str(self).endswith((".", "?")) else f"{self}."
        return ConvertError(f"{place(origin, unit, number)}: {cause}")


def fields(labels: bytes) -> list[bytes]:
    return re.findall(rb"[^ \t,;]+", labels)


def is_comment(line: bytes, exists: Exists) -> bool:
    if not line.startswith(b"#"):
        return False
    return not exists(line) and not exists(split_label(line, exists)[0])


def is_total(name: bytes, exists: Exists) -> bool:
    """Whether this begins the row of sums that a spreadsheet puts below a table."""
    return name.lower().rstrip(b":") in (b"total", b"grand total", b"sum") and not exists(name)


def is_heading(line: bytes, exists: Exists, extensions: bool) -> bool:
    """Whether a line above the first image is a title or the columns' names. A title may end in
    a number, which gives it away only in a list whose names have `extensions`."""
    if HAS_IMAGE.search(line):
        return False
    name, label = split_label(line, exists)
    if NUMBER.fullmatch(label) and not (extensions and b" " in name and b"/" not in name):
        return False
    return not (exists(name) or exists(line))


def split_labels(line: bytes, exists: Exists) -> tuple[bytes, bytes]:
    """Where several labels are expected, an extension ends the name without a look at the files."""
    after = _AFTER_IMAGE.fullmatch(line)
    return (after[1], after[2]) if after else split_label(line, exists)


def split_label(line: bytes, exists: Exists) -> tuple[bytes, bytes]:
    """The name, and all that follows it. Names may hold spaces, so the files settle any doubt."""
    last = _LAST_FIELD.fullmatch(line)
    if not last or ENDS_AS_IMAGE.search(line):
        return line, b""
    name, label = last.groups()
    if ENDS_AS_IMAGE.search(name):
        return name, label
    if (longer := _AFTER_IMAGE.fullmatch(line)) and not exists(name):
        return longer[1], longer[2]
    if not NUMBER.fullmatch(label):
        return (line, b"") if exists(line) else (name, label)
    shorter = name
    if name[MAX_NAME_BYTES:] and (field := _LAST_FIELD.match(name, 0, MAX_NAME_BYTES + 2)):
        shorter = field[1]  # No name is longer, so thousands of labels need not each be tried.
    while (field := _LAST_FIELD.fullmatch(shorter)) and NUMBER.fullmatch(field[2]):
        if exists(shorter):
            break
        shorter = field[1]
    if shorter != name and exists(shorter):
        return shorter, line[len(shorter) :].lstrip(SEPARATORS)
    return name, label
