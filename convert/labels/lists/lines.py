"""What one line of a Caffe list means.

A name may hold spaces, begin with # or have no extension. Only the files can settle such a line,
so each function here takes a test of whether a name is there.
"""

import re

from convert.entries import IMAGE_SUFFIX, MAX_NAME_BYTES
from convert.labels.files.names import ENDS_AS_IMAGE
from convert.labels.numbers import NUMBER
from convert.storage.root import Exists

SEPARATORS = b" \t,;"
_LAST_FIELD = re.compile(rb"(.*[^ \t,;])[ \t,;]+([^ \t,;]+)")
_AFTER_IMAGE = re.compile(rb"(.*" + IMAGE_SUFFIX + rb'"?)[ \t,;]+(.+)', re.IGNORECASE)


def is_comment(line: bytes, exists: Exists) -> bool:
    if not line.startswith(b"#"):
        return False
    return not exists(line) and not exists(split_label(line, exists)[0])


def is_total(name: bytes, exists: Exists) -> bool:
    """Whether this begins the row of sums that a spreadsheet puts below a table."""
    return name.lower().rstrip(b":") in (b"total", b"grand total", b"sum") and not exists(name)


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
