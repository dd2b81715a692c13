"""Names as another system spelled them: backslashes, quotes, a code page, composed accents."""

import re
import unicodedata
from collections.abc import Callable
from itertools import islice

import numpy as np

from convert.entries import Entries
from convert.labels.textfile import as_name, raw
from convert.storage.root import Exists

_Respelling = Callable[[bytes], bytes]
_NAMES_SAMPLED = 8


def _normalized(names: bytes, composed: bool) -> bytes:
    return raw(unicodedata.normalize("NFC" if composed else "NFD", as_name(names)))


def _unquoted(names: bytes) -> bytes:
    return re.sub(rb'(?<![^\0])"([^\0]+)"(?![^\0])', lambda m: m[1].replace(b'""', b'"'), names)


def _slashed(names: bytes) -> bytes:
    return names.replace(b"\\", b"/")


def from_windows(names: bytes) -> bytes:
    return names.decode("cp1252", "replace").encode()


# Each has the characters that it changes. A name may need several: those above it are applied
# first, and `_is_found` tries those below it.
_RESPELLINGS: list[tuple[bytes, _Respelling]] = [
    (rb'"', _unquoted),
    (rb"\\", _slashed),
    (rb"[\x80-\xff]", from_windows),
    (rb"[\x80-\xff]", lambda names: _normalized(names, composed=True)),
    (rb"\xcc", lambda names: _normalized(names, composed=True)),  # Accents far down a mixed list.
    (rb"[\x80-\xff]", lambda names: _normalized(names, composed=False)),
]


def respell(entries: Entries, exists: Exists, top: bytes = b"/") -> Entries:
    """Spell the names as the files are spelled. A list whose names exist as they stand is kept.

    `top` is ROOT's whole path, which a name may begin with.
    """
    entries = _under_root(entries, exists, top)
    names = entries.names
    if names.isascii() and b'"' not in names and b"\\" not in names:
        return entries
    for step, (characters, respelling) in enumerate(_RESPELLINGS):
        changed = [
            name for name in _sample_containing(characters, entries) if respelling(name) != name
        ]
        if any(_is_found(name, step + 1, exists) for name in changed):
            continue
        if any(_is_found(respelling(name), step + 1, exists) for name in changed):
            entries = entries.with_names(respelling(bytes(entries.names)))
    return entries


def _under_root(entries: Entries, exists: Exists, top: bytes) -> Entries:
    names = entries.names
    start = 0 if names.startswith(top) else names.find(b"\0" + top) + 1
    if top == b"/" or not names.startswith(top, start):
        return entries
    if exists(bytes(names[start : names.index(0, start)])):
        return entries
    return entries.with_names((b"\0" + names).replace(b"\0" + top, b"\0")[1:])


def _sample_containing(characters: bytes, entries: Entries) -> list[bytes]:
    matches = islice(re.finditer(characters + rb"[^\0]*", entries.names), _NAMES_SAMPLED)
    indices = np.searchsorted(entries.offsets, [match.start() for match in matches], "right") - 1
    return [entries.name(index) for index in indices.tolist()]


def _is_found(name: bytes, step: int, exists: Exists) -> bool:
    """The name as it stands goes first, since asking an archive for another can cost a pass."""
    spellings = [name]
    for _, respelling in _RESPELLINGS[step:]:
        spellings += [respelling(spelling) for spelling in spellings]
    return any(map(exists, dict.fromkeys(spellings)))
