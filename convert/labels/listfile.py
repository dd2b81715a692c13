"""Caffe's image lists: a name and a label on each line.

A loop over eight million lines takes Python most of a minute, so NumPy reads the lines whose
meaning is plain, a block at a time. The others go through `lines`, one by one.
"""

import string
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.columns import ClassColumn
from convert.entries import HAS_IMAGE, MAX_IMAGES, Entries
from convert.errors import log
from convert.labels import lines
from convert.labels.lines import LineError
from convert.labels.rules import EntriesBuilder, Rules, no_images, too_long
from convert.storage.root import Exists

_Bytes = NDArray[np.uint8]
_Positions = NDArray[np.int64]
_MAX_HEADINGS = 5


def _byte_class(characters: bytes) -> NDArray[np.bool_]:
    return np.isin(np.arange(256), list(characters))


_SPACE, _SEPARATOR = _byte_class(b" \t"), _byte_class(lines.SEPARATORS)
_DIGIT, _LETTER = _byte_class(string.digits.encode()), _byte_class(string.ascii_letters.encode())


def parse_list(
    blocks: Iterable[tuple[int, bytes]], origin: str, exists: Exists, rules: Rules
) -> Entries:
    parser = _Parser(origin, exists, rules)
    entries = (_several_labels if rules.multi_label else _one_label)(blocks, parser)
    for number, heading in parser.headings:
        warn_of_heading(origin, number, heading)
    return entries


def warn_of_heading(origin: str, number: int, heading: bytes) -> None:
    log.warning(f"{origin}:{number}: read as a header, not an image: {text.show(heading[:80])}")


def _one_label(blocks: Iterable[tuple[int, bytes]], parser: "_Parser") -> Entries:
    origin, classes = parser.origin, parser.rules.classes
    names, labels, numbers, total = bytearray(), [], [], 0
    for first_line, block in blocks:
        packed, block_labels, block_numbers = parser.parse(block, first_line)
        names += packed.data
        labels.append(block_labels)
        numbers.append(block_numbers)
        if (total := total + len(block_labels)) > MAX_IMAGES:
            raise too_long(origin)
    if not total:
        raise no_images(origin)
    label = ClassColumn(np.concatenate(labels)) if parser.labelled else None
    entries = Entries.pack(origin, names, label, np.concatenate(numbers))
    return entries.with_classes(classes.names) if classes else entries


def _several_labels(blocks: Iterable[tuple[int, bytes]], parser: "_Parser") -> Entries:
    builder = EntriesBuilder(parser.origin, parser.rules)
    for first_line, block in blocks:
        for number, line in enumerate(block.split(b"\n"), first_line):
            line = line.lstrip(b" \t").rstrip(lines.SEPARATORS)
            if not (parser.first_image_line or parser.is_first_image(line, number, block)):
                continue
            if line and not lines.is_comment(line, parser.exists):
                name, labels = lines.split_labels(line, parser.exists)
                builder.add(name, [labels] if parser.rules.tags else lines.fields(labels), number)
    return builder.entries()


class _Parser:
    def __init__(self, origin: str, exists: Exists, rules: Rules) -> None:
        self.origin, self.exists, self.rules = origin, exists, rules
        self.headings: list[tuple[int, bytes]] = []
        self.first_image_line = 0
        self.labelled = True
        self.three_decimals = False
        """Whether the first label is written as 1.000 or so, which then is not a thousand."""

    def parse(
        self, block: bytes, first_line: int
    ) -> tuple[_Bytes, NDArray[np.int32], NDArray[np.uint32]]:
        data = np.frombuffer(block, np.uint8)
        ends = np.flatnonzero(data == ord("\n"))
        starts = np.concatenate(([0], ends[:-1] + 1))
        ends = _skip_back(_SPACE, data, ends, starts)
        keep = ends > starts
        indented = np.flatnonzero(keep)
        while (indented := indented[_SPACE[data[starts[indented]]]]).size:
            starts[indented] += 1

        for index in np.flatnonzero(keep):
            if self.first_image_line:
                break
            line = block[starts[index] : ends[index]]
            keep[index] = self.is_first_image(line, first_line + int(index), block)

        if self.labelled:
            name_ends, labels, plain = _trailing_integers(data, starts, ends)
            if classes := self.rules.classes:
                plain &= (labels >= -1) & (labels < len(classes.names)) & (not classes.numerals)
        else:
            name_ends, labels, plain = ends.copy(), np.zeros(len(ends), np.int32), keep.copy()
        plain &= _plain_names(data, starts, name_ends)
        plain[np.flatnonzero(keep)[-1:]] = False  # The last line may be a total.
        for odd in np.flatnonzero(keep & ~plain).tolist():
            line = block[starts[odd] : ends[odd]]
            if entry := self._entry(line, first_line + odd):
                name_ends[odd], labels[odd] = starts[odd] + len(entry[0]), entry[1]
            else:
                keep[odd] = False
        numbers = (np.flatnonzero(keep) + first_line).astype(np.uint32)
        return _cut_out(data, starts[keep], name_ends[keep]), labels[keep], numbers

    def is_first_image(self, line: bytes, number: int, block: bytes) -> bool:
        """Whether this is the first image, which settles whether the list has labels."""
        if not line.strip(lines.SEPARATORS) or lines.is_comment(line, self.exists):
            return False
        extensions = bool(HAS_IMAGE.search(block, 0, 4096))
        if len(self.headings) < _MAX_HEADINGS and lines.is_heading(line, self.exists, extensions):
            self.headings.append((number, line))
            return False
        self.first_image_line = number
        name, label = lines.split_label(line.rstrip(lines.SEPARATORS), self.exists)
        self.labelled = bool(label) and (not self.exists(line) or self.exists(name))
        self.three_decimals = label.endswith(b".000")
        return True

    def _entry(self, line: bytes, number: int) -> tuple[bytes, int] | None:
        line = line.rstrip(lines.SEPARATORS)
        if not line or lines.is_comment(line, self.exists):
            return None
        name, label = lines.split_label(line, self.exists)
        if lines.is_total(name, self.exists):
            return None
        try:
            if self.labelled:
                if not label:
                    raise LineError(f"there is no label, but line {self.first_image_line} has one")
                return name, self.rules.single(label.removesuffix(b".000" * self.three_decimals))
            if label and not self.exists(line):
                raise LineError(f"there is a label, but line {self.first_image_line} has none")
            return line, 0
        except LineError as error:
            raise error.at(self.origin, number) from None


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
