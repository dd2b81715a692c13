"""Class names and their numbers, and each form of the file that --classes names."""

import csv
import difflib
import re
import unicodedata
from collections.abc import Iterable
from typing import BinaryIO

from convert import text, validate
from convert.errors import ConvertError, doubt, log
from convert.labels.errors import LineError
from convert.labels.numbers import INTEGER
from convert.labels.textfile import TextFile, as_text, is_encodable, parse_json, raw, suffix_of

MAX_UNNAMED_CLASSES = 10_000
"""Boxes need a name for every number up to their highest."""
_MAX_CLASSES = 1_000_000
_MAX_HEADING_LINES, _COLUMNS_TRIED = 12, 64
_NUMBER_LAST = re.compile(r"(?P<name>.*[^\s,;])[\s,;]+(?P<number>[0-9]{1,9})")
_NUMBER_FIRST = re.compile(r"(?P<number>[0-9]{1,9})[\s,;:]+(?P<name>.+)")
_WHOLE = re.compile(r"([0-9]{1,9})(?:\.0+)?")
_SYNSET = re.compile(r"(n[0-9]{8})\s.*")
_TITLE = re.compile(r"(?i)(?:class(?:es)?|labels?|categor(?:y|ies))?[ _]?(?:names?)?")


def class_name(spelled: bytes | str) -> str:
    """One spelling for a name, whichever system wrote it. It fits on a line of labels.txt."""
    if isinstance(spelled, bytes):
        spelled = as_text(spelled)
    name = spelled.encode(errors="backslashreplace").decode()
    name = " ".join(name.replace("\0", " ").splitlines()).strip()
    return unicodedata.normalize("NFC", name)


class Classes:
    """Names in the order of their numbers."""

    def __init__(self, names: Iterable[str], origin: str) -> None:
        self.names, self.origin = tuple(names), origin
        self._numbers = {_key(name): number for number, name in enumerate(self.names)}
        self._numbers |= {name: number for number, name in enumerate(self.names)}
        self.numerals = sum(map(_is_numeral, self.names))
        """How many of the names could be taken for numbers."""

    def __contains__(self, name: str) -> bool:
        number = self._numbers.get(name)
        return number is not None and self.names[number] == name

    def find(self, name: str) -> int | None:
        return self._numbers.get(name, self._numbers.get(_key(name)))

    def named(self, name: str) -> int:
        if (number := self.find(name)) is not None:
            return number
        near = difflib.get_close_matches(name[:200], self.names[:20_000], 1)
        advice = f"Did you mean '{text.show(near[0])}'?" if near else "Add it there."
        raise LineError(f"the class '{text.show(name[:200])}' is not in {self.origin}. {advice}")

    def numbered(self, number: int) -> int:
        """-1 stands for no class."""
        if not -1 <= number < len(self.names):
            raise LineError(
                f"the label {number} is out of range: {self.origin} has the classes 0 to "
                f"{len(self.names) - 1:,}"
            )
        return number


def in_order(names: Iterable[str]) -> list[str]:
    """Alphabetical, unless all are numerals."""
    ordered = sorted(set(names))
    return sorted(ordered, key=float) if all(map(_is_numeral, ordered)) else ordered


def sorted_classes(names: Iterable[str], origin: str) -> Classes:
    ordered = in_order(names)
    by_letters: dict[str, str] = {}
    for name in ordered:
        letters = unicodedata.normalize("NFKC", name).strip()
        letters = letters.casefold().rstrip(".") if len(letters) > 1 else letters
        if (other := by_letters.setdefault(letters, name)) != name:
            log.warning(
                f"{origin}: '{text.show(other)}' and '{text.show(name)}' count as two classes. "
                "If they are one, spell them alike."
            )
            break
    return Classes(ordered, origin)


def _is_numeral(name: str) -> bool:
    return bool(INTEGER.fullmatch(raw(name)))


def _key(name: str) -> str:
    return name.replace("\\", "/").strip("/")


class _NumberedFromOne(Classes):
    """From a table whose numbers begin at 1. A label that is a number is one of those."""

    def __init__(self, names: Iterable[str], origin: str) -> None:
        super().__init__(names, origin)
        self._numbers = {str(at + 1): at for at in range(len(self.names))} | self._numbers
        self.numerals = len(self.names)


class _PerhapsNumbered(Classes):
    """In the lines `1 star` and `1 001.Wren`, only the labels tell if 1 is part of the name."""

    def __init__(self, lines: Iterable[str], without_numbers: Iterable[str], origin: str) -> None:
        super().__init__(lines, origin)
        self._short = Classes(without_numbers, origin)

    def find(self, name: str) -> int | None:
        if self.names != self._short.names and (number := super().find(name)) is not None:
            return number
        if (number := self._short.find(name)) is not None:
            self.names = self._short.names
        return number


def read_classes(file: BinaryIO, origin: str) -> Classes:
    if suffix_of(origin) == ".json":
        return Classes(_from_json(file, origin), origin)
    lines = _lines(file, origin)
    if numbered := _table(list(lines.values())):
        return _from_table(numbered, origin)
    lines = _single_column(lines)
    numbered = _beside_numbers(list(lines.values()))
    if 0 in numbered:
        return Classes((numbered[number] for number in range(len(numbered))), origin)
    line, first = next(iter(lines.items()))
    names = _in_line_order(lines, origin)
    if _TITLE.fullmatch(first) or 0 < len(numbered) < len(names):
        doubt(
            f"{origin}:{line}: '{text.show(first)}' looks like a heading, and would be class 0. "
            "Remove the line. If it is a class, give the names as an array in a .json file."
        )
    if numbered:
        log.warning(
            f"{origin}:{line}: '{text.show(first)}' is read as the name of class 0. If the name is "
            "only what follows the number, write the labels without their numbers."
        )
        return _PerhapsNumbered(names, numbered.values(), origin)
    return Classes(names, origin)


def _from_table(numbered: dict[int, str], origin: str) -> Classes:
    numbers = sorted(numbered)
    names = [numbered[number] for number in numbers]
    if numbers == list(range(1, len(numbers) + 1)):
        log.warning(
            f"{origin} numbers its classes from 1. Labels begin at 0, so each class gets its "
            f"number minus one: '{text.show(names[0])}' gets 0."
        )
        return _NumberedFromOne(names, origin)
    if gaps := set(range(len(numbers))) - set(numbers):
        raise ConvertError(
            f"{origin}: no class has the number {min(gaps)}. Number them from 0 on without a gap, "
            "or give the names alone."
        )
    return Classes(names, origin)


def _from_json(file: BinaryIO, origin: str) -> list[str]:
    """An array of names, which are taken exactly as they stand."""
    names = parse_json(TextFile(file, origin).whole(), origin)
    if not validate.list_of(validate.string)(names) or not 0 < len(names) == len(set(names)):
        raise ConvertError(f'{origin}: give an array of different names, such as ["cat", "dog"].')
    if not all(map(is_encodable, names)):
        raise ConvertError(f"{origin}: one of the names is not valid Unicode.")
    return list(names)


def _lines(file: BinaryIO, origin: str) -> dict[int, str]:
    lines: dict[int, str] = {}
    for first, block in TextFile(file, origin).lines():
        for number, line in enumerate(block.split(b"\n"), first):
            if line.strip(b" \t,;") and not line.startswith(b"# "):
                lines[number] = as_text(line)
        if len(lines) > _MAX_CLASSES:
            raise ConvertError(f"{origin}: this is past the limit of {_MAX_CLASSES:,} classes.")
    if not lines:
        raise ConvertError(f"{origin}: it names no classes. Put one name on each line.")
    return lines


def _single_column(lines: dict[int, str]) -> dict[int, str]:
    """A spreadsheet quotes a name, and ends every line with its empty columns."""
    padding = ",;" if all(line.endswith((",", ";")) for line in lines.values()) else ""
    return {at: _unquoted(class_name(line.rstrip(padding))) for at, line in lines.items()}


def _in_line_order(lines: dict[int, str], origin: str) -> list[str]:
    seen: dict[str, int] = {}
    for number, name in lines.items():
        name = synset[1] if (synset := _SYNSET.fullmatch(name)) else name
        if seen.setdefault(name, number) != number:
            raise ConvertError(
                f"{origin}:{number}: the class '{text.show(name)}' is on line {seen[name]} too. "
                "Give each class a name of its own."
            )
    return list(seen)


def _table(lines: list[str]) -> dict[int, str]:
    """Each number's name, if the lines are a table with a column of each."""
    for separator in "\t,;":
        if separator not in lines[-1]:
            continue
        rows = [next(csv.reader([line], delimiter=separator)) for line in lines]
        for column, cell in enumerate(rows[-1][:_COLUMNS_TRIED]):
            if _WHOLE.fullmatch(cell.strip()) and (found := _numbered_by(column, rows)):
                return found
    return {}


def _numbered_by(column: int, rows: list[list[str]]) -> dict[int, str]:
    numbers = [_WHOLE.fullmatch("".join(row[column : column + 1]).strip()) for row in rows]
    above = max((at + 1 for at, number in enumerate(numbers) if not number), default=0)
    header, body = rows[above - 1] if above else [], rows[above:]
    if above > _MAX_HEADING_LINES or len(body) < 2 or len(header) == 1:
        return {}
    filled = {at for row in body for at, cell in enumerate(row) if cell.strip()} - {column}
    if len(filled) > 1:  # Without a title to tell, they are one name that holds the separator.
        filled &= {at for at, cell in enumerate(header) if cell and _TITLE.fullmatch(cell.strip())}
    if len(filled) != 1:
        return {}
    at = filled.pop()
    names = [class_name("".join(row[at : at + 1])).lstrip("/") for row in body]
    found = dict(zip((int(number[1]) for number in numbers[above:] if number), names, strict=True))
    return found if all(names) and len(set(found.values())) == len(body) else {}


def _beside_numbers(lines: list[str]) -> dict[int, str]:
    """Each number's name, if they count from 0 or 1, as in categories_places365.txt."""
    for pattern in (_NUMBER_LAST, _NUMBER_FIRST):
        matches = [pattern.fullmatch(line) for line in lines]
        if not matches[0] and len(matches) > 2:  # A header.
            del matches[0]
        names = {int(m["number"]): _unquoted(m["name"]).lstrip("/") for m in matches if m}
        count = max(names, default=-1) + (0 in names)
        if len(set(names.values())) == len(matches) == count:
            return names
    return {}


def _unquoted(name: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")+)"', name)
    return quoted[1].replace('""', '"') if quoted else name
