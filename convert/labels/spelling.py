"""Names as another system spelled them: backslashes, quotes, a code page, composed accents."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable
from itertools import islice

import numpy as np

from convert.entries import Entries, name_offsets
from convert.storage.root import Exists

Respelling = Callable[[bytes], bytes]
_WITNESSES = 8


def _normalized(names: bytes, composed: bool) -> bytes:
    decoded = names.decode("utf-8", "surrogateescape")
    decoded = unicodedata.normalize("NFC" if composed else "NFD", decoded)
    return decoded.encode("utf-8", "surrogateescape")


def _unquoted(names: bytes) -> bytes:
    return re.sub(rb'(?<![^\0])"([^\0]+)"(?![^\0])', lambda m: m[1].replace(b'""', b'"'), names)


def _slashed(names: bytes) -> bytes:
    return names.replace(b"\\", b"/")


# Each has the characters that it changes. A name may need several: those above it are applied
# first, and `_is_found` tries those below it.
_RESPELLINGS: list[tuple[bytes, Respelling]] = [
    (rb'"', _unquoted),
    (rb"\\", _slashed),
    (rb"[\x80-\xff]", lambda names: names.decode("cp1252", "replace").encode()),
    (rb"[\x80-\xff]", lambda names: _normalized(names, composed=True)),
    (rb"[\x80-\xff]", lambda names: _normalized(names, composed=False)),
]


def respell(entries: Entries, exists: Exists) -> Entries:
    """Spell the names as the files are spelled. A list whose names exist as they stand is kept."""
    names = entries.names
    if names.isascii() and b'"' not in names and b"\\" not in names:
        return entries
    for step, (characters, respelling) in enumerate(_RESPELLINGS):
        changed = [name for name in _having(characters, entries) if respelling(name) != name]
        if any(_is_found(name, step + 1, exists) for name in changed):
            continue
        if any(_is_found(respelling(name), step + 1, exists) for name in changed):
            names = respelling(bytes(entries.names))
            offsets = name_offsets(names, len(entries))
            entries = dataclasses.replace(entries, names=names, offsets=offsets)
    return entries


def _having(characters: bytes, entries: Entries) -> list[bytes]:
    matches = islice(re.finditer(characters + rb"[^\0]*", entries.names), _WITNESSES)
    indices = np.searchsorted(entries.offsets, [match.start() for match in matches], "right") - 1
    return [entries.name(index) for index in indices.tolist()]


def _is_found(name: bytes, step: int, exists: Exists) -> bool:
    """The name as it stands goes first, since asking an archive for another can cost a pass."""
    spellings = [name]
    for _, respelling in _RESPELLINGS[step:]:
        spellings += [respelling(spelling) for spelling in spellings]
    return any(map(exists, dict.fromkeys(spellings)))
