"""Matching the members of an archive to the entries that name them."""

import os
import re
import unicodedata
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from convert import text
from convert.entries import Entries
from convert.errors import log
from convert.storage.members import Member, clean, is_utf8

_NEAR_MISSES_TO_WARN, _DEEPEST_HINT = 100, 32
_NEEDS_CLEANING = re.compile(rb"\\|[/.]/")


def canonical(name: bytes) -> bytes:
    """One spelling for all the ways in which a list or an archive may write a path."""
    if not name.isascii():
        try:
            name = unicodedata.normalize("NFC", name.decode()).encode()
        except UnicodeDecodeError:
            name = name.decode("latin-1").encode()
    if _NEEDS_CLEANING.search(name):
        return clean(name.replace(b"\\", b"/"))
    return name.lstrip(b"/")


class Lookup:
    """Finds entries by the name of a file, without a dictionary of eight million strings."""

    def __init__(
        self, entries: Entries, order: NDArray[np.uint32], have: NDArray[np.bool_]
    ) -> None:
        self._entries, self._order = entries, order.data
        self._is_exact = have.copy().data
        names = (canonical(entries.name(index)) for index in order.data)
        hashes = np.fromiter(map(xxh3_64_intdigest, names), np.uint64, len(order))
        places = np.argsort(hashes).astype(np.uint32)
        self._places, self._hashes = places.data, hashes[places].data  # Quicker to index.

    def name(self, place: int) -> bytes:
        return self._entries.name(self._order[place])

    def places(self, name: bytes) -> list[int]:
        """Where in the order this file stands. A list may name it more than once."""
        return [place for place, _ in self._spellings(name)]

    def claim(self, name: bytes, is_own: bool = True) -> list[int]:
        """Its places. Two members may differ only in how an accent is written, so a place
        stays with the one that is spelled exactly as in the list."""
        found = []
        for place, listed in self._spellings(name):
            if is_own and (listed == name or clean(listed) == name):
                self._is_exact[place] = True
            elif self._is_exact[place]:
                continue
            found.append(place)
        return found

    def _spellings(self, name: bytes) -> list[tuple[int, bytes]]:
        plain, found = canonical(name), []
        at = bisect_left(self._hashes, wanted := xxh3_64_intdigest(plain))
        while at < len(self._hashes) and self._hashes[at] == wanted:
            place = self._places[at]
            listed = self._entries.name(self._order[place])
            if listed == name or canonical(listed) == plain:
                found.append((place, listed))
            at += 1
        return found


class RootHint:
    """Notices that the list's files are in the archive, but under a folder that ROOT leaves out."""

    def __init__(self, place: str, lookup: Lookup) -> None:
        self._place, self._lookup = place, lookup
        self.advice, self._near_misses = "", 0

    def consider(self, member: Member) -> None:
        if not self.advice:
            encoding = "" if is_utf8(member.name) else ", a name whose encoding is not UTF-8"
            self.advice = f"Its first file is {text.show(member.name)}{encoding}."
        parts = member.name.split(b"/", _DEEPEST_HINT)
        for depth in range(len(parts)):
            if self._lookup.places(b"/".join(parts[depth:])):
                root = os.path.join(os.fsencode(self._place), *parts[:depth])
                self.advice = f"The list's names fit if ROOT is {text.show(root)}."
                self._near_misses += 1
                if self._near_misses == _NEAR_MISSES_TO_WARN:
                    log.warning(f"none of the list's files has been found so far. {self.advice}")
                return
