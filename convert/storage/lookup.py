"""Finding entries by the name of a file, without a dictionary of eight million strings."""

import unicodedata

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from convert.entries import Entries
from convert.storage.members import clean


def _canonical(name: bytes) -> bytes:
    """One spelling for all the ways in which a list or an archive may write a path."""
    if not name.isascii():
        try:
            name = unicodedata.normalize("NFC", name.decode()).encode()
        except UnicodeDecodeError:
            name = name.decode("latin-1").encode()
    if b"\\" in name or b"//" in name or b"./" in name:
        return clean(name.replace(b"\\", b"/"))
    return name.lstrip(b"/")


class Lookup:
    def __init__(self, entries: Entries, order: NDArray[np.uint32]) -> None:
        self._entries, self._order = entries, order
        names = (_canonical(entries.name(index)) for index in order.data)
        hashes = np.fromiter(map(xxh3_64_intdigest, names), np.uint64, len(order))
        self._places = np.argsort(hashes).astype(np.uint32)
        self._hashes = hashes[self._places]

    def places(self, name: bytes) -> list[int]:
        """Where in the order this file stands. A list may name it more than once."""
        name, found = _canonical(name), []
        wanted = np.uint64(xxh3_64_intdigest(name))
        at = int(self._hashes.searchsorted(wanted))
        while at < len(self._hashes) and self._hashes[at] == wanted:
            place = int(self._places[at])
            if _canonical(self._entries.name(self._order[place])) == name:
                found.append(place)
            at += 1
        return found
