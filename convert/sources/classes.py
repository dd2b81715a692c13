"""Class names and their numbers: from --classes, or from the sorted names that a source uses."""

import difflib
import logging
import re
import unicodedata
from collections.abc import Iterable
from typing import BinaryIO

from convert import text
from convert.errors import ConvertError
from convert.sources.lines import INTEGER, LineError
from convert.sources.textfile import as_text, line_blocks

MAX_CLASSES = 1_000_000
_NUMBER_LAST = re.compile(r"(?P<name>.*[^\s,;])[\s,;]+(?P<number>[0-9]{1,9})")
_NUMBER_FIRST = re.compile(r"(?P<number>[0-9]{1,9})[\s,;:]+(?P<name>.+)")
_SYNSET = re.compile(r"(n[0-9]{8})\s.*")
log = logging.getLogger("convert")


def class_name(raw: bytes | str) -> str:
    """One spelling for a name, whichever system wrote it. It fits on a line of labels.txt."""
    if isinstance(raw, bytes):
        raw = as_text(raw)
    name = raw.encode(errors="backslashreplace").decode()
    name = " ".join(name.replace("\0", " ").splitlines()).strip()
    return unicodedata.normalize("NFC", name)


class Classes:
    def __init__(self, names: Iterable[str], origin: str) -> None:
        self.names, self.origin = tuple(names), origin
        self._numbers = {_key(name): number for number, name in enumerate(self.names)}
        self._numbers |= {name: number for number, name in enumerate(self.names)}
        self.numerals = sum(bool(INTEGER.fullmatch(name.encode())) for name in self.names)
        """How many of the names could be taken for numbers."""

    def find(self, name: str) -> int | None:
        return self._numbers.get(name, self._numbers.get(_key(name)))

    def named(self, name: str) -> int:
        if (number := self.find(name)) is not None:
            return number
        near = difflib.get_close_matches(name[:200], self.names[:20_000], 1)
        advice = f"Did you mean '{text.show(near[0])}'?" if near else "Add it there."
        raise LineError(f"the class '{text.show(name[:200])}' is not in {self.origin}. {advice}")

    def numbered(self, number: int) -> int:
        if not 0 <= number < len(self.names):
            raise LineError(
                f"the label {number} is out of range: {self.origin} has the classes 0 to "
                f"{len(self.names) - 1:,}"
            )
        return number


def sorted_classes(names: Iterable[str], origin: str) -> Classes:
    ordered = sorted(set(names))
    by_letters: dict[str, str] = {}
    for name in ordered:
        letters = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if len(letters) > 1 and (twin := by_letters.setdefault(letters, name)) != name:
            log.warning(
                f"{origin}: '{text.show(twin)}' and '{text.show(name)}' count as two classes. "
                "If they are one, spell them alike."
            )
            break
    return Classes(ordered, origin)


def read_classes(file: BinaryIO, origin: str) -> Classes:
    lines: dict[int, str] = {}
    for first, block in line_blocks(file, origin):
        for number, line in enumerate(block.split(b"\n"), first):
            if line.strip(b" \t,;"):
                lines[number] = _unquoted(class_name(line))
        if len(lines) > MAX_CLASSES:
            raise ConvertError(f"{origin}: this is past the limit of {MAX_CLASSES:,} classes.")
    if not lines:
        raise ConvertError(f"{origin}: it names no classes. Put one name on each line.")
    if names := _by_their_numbers(list(lines.values())):
        return Classes(names, origin)
    seen: dict[str, int] = {}
    for number, name in lines.items():
        name = synset[1] if (synset := _SYNSET.fullmatch(name)) else name
        if seen.setdefault(name, number) != number:
            raise ConvertError(
                f"{origin}:{number}: the class '{text.show(name)}' is on line {seen[name]} too. "
                "Give each class a name of its own."
            )
    return Classes(seen, origin)


def _by_their_numbers(lines: list[str]) -> list[str] | None:
    """The names, if each stands beside its number from 0 on, as in categories_places365.txt."""
    for pattern in (_NUMBER_LAST, _NUMBER_FIRST):
        matches = [pattern.fullmatch(line) for line in lines]
        if not matches[0] and len(matches) > 2:  # A header.
            del matches[0]
        names = {int(m["number"]): _unquoted(m["name"]).lstrip("/") for m in matches if m}
        if len(set(names.values())) == len(matches) == max(names, default=-1) + 1:
            return [names[number] for number in range(len(names))]
    return None


def _unquoted(name: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")+)"', name)
    return quoted[1].replace('""', '"') if quoted else name


def _key(name: str) -> str:
    return name.replace("\\", "/").strip("/")
