"""Class names and their numbers."""

import difflib
import unicodedata
from collections.abc import Iterable

from convert import text
from convert.errors import log
from convert.labels.errors import LineError
from convert.labels.numbers import INTEGER
from convert.labels.textfile import as_text, raw

MAX_UNNAMED_CLASSES = 10_000
"""Boxes need a name for every number up to their highest."""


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
