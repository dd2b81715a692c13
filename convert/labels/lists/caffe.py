"""Caffe's image lists: a name and a label on each line.

A loop over eight million lines takes Python most of a minute, so NumPy reads the lines whose
meaning is plain, a block at a time. The others are read one by one. A name may hold spaces,
begin with # or have no extension, and only the files can settle such a line.
"""

import re
import string
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert.columns import ClassColumn
from convert.entries import IMAGE_SUFFIX, MAX_IMAGES, MAX_NAME_BYTES, Entries
from convert.labels.builder import EntriesBuilder
from convert.labels.errors import LineError, no_images, too_long
from convert.labels.files.names import ENDS_AS_IMAGE
from convert.labels.numbers import NUMBER, fields
from convert.labels.rules import Rules
from convert.labels.textfile import Blocks
from convert.storage.root import Exists

_Bytes = NDArray[np.uint8]
_Positions = NDArray[np.int64]
SEPARATORS = b" \t,;"
_LAST_FIELD = re.compile(rb"(.*[^ \t,;])[ \t,;]+([^ \t,;]+)")
_AFTER_IMAGE = re.compile(rb"(.*" + IMAGE_SUFFIX + rb'"?)[ \t,;]+(.+)', re.IGNORECASE)


def _byte_class(characters: bytes) -> NDArray[np.bool_]:
    return np.isin(np.arange(256), list(characters))


_SPACE, _SEPARATOR = _byte_class(b" \t"), _byte_class(SEPARATORS)
_DIGIT, _LETTER = _byte_class(string.digits.encode()), _byte_class(string.ascii_letters.encode())


class CaffeList(NamedTuple):
    """A list from its first image on, and what that line tells about the others."""

    origin: str
    blocks: Blocks
    exists: Exists
    first_line: int
    labelled: bool
    three_decimals: bool
    """Whether the first label is written as 1.000 or so, which then is not a thousand."""


def read_caffe_list(listed: CaffeList, rules: Rules) -> Entries:
    if rules.multi_label:
        return _with_several_labels(listed, rules)
    names, labels, numbers, total = bytearray(), [], [], 0
    for first_line, block in listed.blocks:
        packed, block_labels, block_numbers = _parse_block(block, first_line, listed, rules)
        names += packed.data
        labels.append(block_labels)
        numbers.append(block_numbers)
        if (total := total + len(block_labels)) > MAX_IMAGES:
            raise too_long(listed.origin)
    if not total:
        raise no_images(listed.origin)
    label = ClassColumn(np.concatenate(labels)) if listed.labelled else None
    entries = Entries.pack(listed.origin, names, label, np.concatenate(numbers))
    return entries.with_classes(rules.classes.names) if rules.classes else entries


def _with_several_labels(listed: CaffeList, rules: Rules) -> Entries:
    builder = EntriesBuilder(listed.origin, rules)
    for first_line, block in listed.blocks:
        for number, line in enumerate(block.split(b"\n"), first_line):
            line = line.lstrip(b" \t").rstrip(SEPARATORS)
            if line and not is_comment(line, listed.exists):
                after = _AFTER_IMAGE.fullmatch(line)  # This needs no look at the files.
                name, labels = after.groups() if after else split_label(line, listed.exists)
                builder.add(name, [labels] if rules.tags else fields(labels), number)
    return builder.entries()


def _parse_block(
    block: bytes, first_line: int, listed: CaffeList, rules: Rules
) -> tuple[_Bytes, NDArray[np.int32], NDArray[np.uint32]]:
    """Its names, their labels and their lines."""
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    starts = np.concatenate(([0], ends[:-1] + 1))
    ends = _skip_back(_SPACE, data, ends, starts)
    keep = ends > starts
    indented = np.flatnonzero(keep)
    while (indented := indented[_SPACE[data[starts[indented]]]]).size:
        starts[indented] += 1

    if listed.labelled:
        name_ends, labels, plain = _trailing_integers(data, starts, ends)
        if classes := rules.classes:
            plain &= (labels >= -1) & (labels < len(classes.names)) & (not classes.numerals)
    else:
        name_ends, labels, plain = ends.copy(), np.zeros(len(ends), np.int32), keep.copy()
    plain &= _plain_names(data, starts, name_ends)
    plain[np.flatnonzero(keep)[-1:]] = False  # The last line may be a total.
    for odd in np.flatnonzero(keep & ~plain).tolist():
        try:
            entry = _parse_line(block[starts[odd] : ends[odd]], listed, rules)
        except LineError as error:
            raise error.at(listed.origin, first_line + odd) from None
        if entry:
            name_ends[odd], labels[odd] = starts[odd] + len(entry[0]), entry[1]
        else:
            keep[odd] = False
    numbers = (np.flatnonzero(keep) + first_line).astype(np.uint32)
    return _cut_out(data, starts[keep], name_ends[keep]), labels[keep], numbers


def _parse_line(line: bytes, listed: CaffeList, rules: Rules) -> tuple[bytes, int] | None:
    line = line.rstrip(SEPARATORS)
    if not line or is_comment(line, listed.exists):
        return None
    name, label = split_label(line, listed.exists)
    if is_total(name, listed.exists):
        return None
    if not listed.labelled:
        if label and not listed.exists(line):
            raise LineError(f"there is a label, but line {listed.first_line} has none")
        return line, 0
    if not label:
        raise LineError(f"there is no label, but line {listed.first_line} has one")
    return name, rules.single(label.removesuffix(b".000") if listed.three_decimals else label)


def _skip_back(
    kind: NDArray[np.bool_], data: _Bytes, at: _Positions, limit: _Positions
) -> _Positions:
    """Move each position left over the characters of one kind, but not past its limit."""
    at = at.copy()
    moving = np.flatnonzero((at > limit) & kind[data[at - 1]])
    while moving.size:
        at[moving] -= 1
        here = at[moving]
        moving = moving[(here > limit[moving]) & kind[data[here - 1]]]
    return at


def _trailing_integers(
    data: _Bytes, starts: _Positions, ends: _Positions
) -> tuple[_Positions, NDArray[np.int32], NDArray[np.bool_]]:
    """Where each name ends, the integer after it, and whether there is such an integer."""
    first_digit = _skip_back(_DIGIT, data, ends, np.maximum(starts, ends - 9))
    digits = ends - first_digit
    labels = np.zeros(len(ends), np.int32)
    for place in range(int(digits.max())):
        digit = data[np.maximum(ends - 1 - place, 0)].astype(np.int32) - ord("0")
        labels += np.where(place < digits, digit, 0) * 10**place
    negative = (first_digit > starts) & (data[first_digit - 1] == ord("-"))
    labels[negative] *= -1
    label_starts = first_digit - negative
    name_ends = _skip_back(_SEPARATOR, data, label_starts, starts)
    return name_ends, labels, (digits > 0) & (name_ends < label_starts) & (name_ends > starts)


def _plain_names(data: _Bytes, starts: _Positions, ends: _Positions) -> NDArray[np.bool_]:
    """Names that cannot hide a label: they end in an extension, or have no separator at all."""

    def back(steps: int) -> _Bytes:
        return data[np.maximum(ends - steps, starts)]

    dot = ord(".")
    plain = _LETTER[back(1)] & _LETTER[back(2)] & _LETTER[back(3)]
    plain &= (back(4) == dot) | (_LETTER[back(4)] & (back(5) == dot))
    if (~plain & (ends > starts)).any():
        separators = np.flatnonzero(_SEPARATOR[data])
        plain |= np.searchsorted(separators, starts) == np.searchsorted(separators, ends)
    plain &= data[starts] != ord("#")
    return plain


def _cut_out(data: _Bytes, starts: _Positions, ends: _Positions) -> _Bytes:
    """The ranges end to end, each followed by a NUL."""
    edges = np.concatenate(([0], np.column_stack((starts, ends + 1)).ravel(), [len(data)]))
    inside = np.arange(len(edges) - 1) % 2 == 1
    packed: _Bytes = data[np.repeat(inside, np.diff(edges))]
    packed[np.cumsum(ends + 1 - starts) - 1] = 0
    return packed


def is_comment(line: bytes, exists: Exists) -> bool:
    if not line.startswith(b"#"):
        return False
    return not exists(line) and not exists(split_label(line, exists)[0])


def is_total(name: bytes, exists: Exists) -> bool:
    """Whether this begins the row of sums that a spreadsheet puts below a table."""
    return name.lower().rstrip(b":") in (b"total", b"grand total", b"sum") and not exists(name)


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
