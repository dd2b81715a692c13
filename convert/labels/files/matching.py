"""Which file a LIST's name means. It may lack its extension, or be spelled as on another system:
with backslashes, in quotes or a code page, or with its accents composed in another way."""

import os
import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.columns import BoxColumn
from convert.entries import Entries
from convert.errors import ConvertError, log
from convert.labels.files.names import ENDS_AS_IMAGE
from convert.labels.textfile import as_name, raw
from convert.names import plain_name
from convert.storage.lookup import canonical
from convert.storage.root import Exists, FileRoot

_NAMES_SAMPLED, _PROBES = 200, 8
_Respelling = Callable[[bytes], bytes]


class Index:
    """The extensions of each stem, by its hash: there may be millions."""

    def __init__(self, names: Iterable[bytes], wanted: re.Pattern[bytes] = ENDS_AS_IMAGE) -> None:
        hashes, kinds = array("q"), array("I")
        known: dict[bytes, int] = {}
        self.extensions = [b""]
        for name in names:
            stem, dot, end = name.rpartition(b".")
            if (kind := known.get(end)) is None:
                if not (dot and wanted.fullmatch(dot + end)):
                    continue
                kind = known[end] = len(self.extensions)
                self.extensions.append(dot + end)
            hashes.append(hash(canonical(stem)))
            kinds.append(kind)
        order = np.argsort(hashes)
        self._hashes, self._kinds = np.asarray(hashes)[order], np.asarray(kinds)[order]

    def find(self, stems: list[bytes]) -> NDArray[np.uint32]:
        """For each stem, two indices into `extensions`. Zero stands for no file."""
        wanted = np.fromiter(map(hash, map(canonical, stems)), np.int64, len(stems))
        places = np.searchsorted(self._hashes, wanted)[:, None] + np.arange(2)
        if not (count := len(self._hashes)):
            return np.zeros(places.shape, np.uint32)
        inside = places.clip(max=count - 1)
        found = (places < count) & (self._hashes[inside] == wanted[:, None])
        return np.where(found, self._kinds[inside], 0).astype(np.uint32)


class Files:
    """The files under a root, as a LIST may name them."""

    def __init__(self, root: FileRoot, top: str, exact: bool, folder: bytes = b"") -> None:
        """`top` is where the root lies. Unless `exact`, a likely name may be taken on trust. The
        names begin in `folder`."""
        self._root, self._folder, exists = root, folder, root.finder(exact)
        self.exists: Exists = (lambda name: exists(folder + name)) if folder else exists
        self._top = os.fsencode(os.path.join(os.path.abspath(top), "")) + folder
        self._indices: dict[frozenset[bytes], Index] = {}

    def has_id(self, name: bytes) -> bool:
        """Whether an image has this name before its extension."""
        return bool(self._index([name]).find([name])[0, 0])

    def match(self, listed: Entries) -> Entries:
        """With the names that the files have."""
        entries = self._with_extensions(respell(self._under_root(listed), self.exists))
        if isinstance(entries.label, BoxColumn) and entries is not listed:
            _refuse_two_spellings(entries, listed)
        return entries

    def _under_root(self, entries: Entries) -> Entries:
        """A name may begin with ROOT's whole path."""
        names, top = entries.names, self._top
        start = 0 if names.startswith(top) else names.find(b"\0" + top) + 1
        if top == b"/" or not names.startswith(top, start):
            return entries
        if self.exists(bytes(names[start : names.index(0, start)])):
            return entries
        return entries.with_names((b"\0" + names).replace(b"\0" + top, b"\0")[1:])

    def _with_extensions(self, entries: Entries) -> Entries:
        """An id that has no file stays as it is, and is skipped later as missing."""
        spread = map(entries.name, entries.spread(_NAMES_SAMPLED).tolist())
        bare = [name for name in spread if not ENDS_AS_IMAGE.search(name)][:_PROBES]
        if not bare or any(map(self.exists, bare)):
            return entries
        index = self._index(name for _, some in entries.name_batches() for name in some)
        names, added = bytearray(), 0
        for start, stems in entries.name_batches():
            found = index.find(stems)
            found[[bool(ENDS_AS_IMAGE.search(stem[-6:])) for stem in stems]] = 0
            if found[:, 1].any():
                at = int(found[:, 1].argmax())
                both = sorted(stems[at] + index.extensions[kind] for kind in found[at].tolist())
                raise ConvertError(
                    f"{entries.where(start + at)}: {text.show(stems[at])} may be "
                    f"{' or '.join(map(text.show, both))}. Write the extension, or move one away."
                )
            ends = map(index.extensions.__getitem__, found[:, 0].tolist())
            names += b"\0".join(map(bytes.__add__, stems, ends)) + b"\0"
            added += int(np.count_nonzero(found[:, 0]))
        return entries.with_names(names) if added else entries

    def _index(self, names: Iterable[bytes]) -> Index:
        folders = self._root.folders_to_list(self._folder + name for name in names)
        if folders not in self._indices:
            if not folders:
                log.info("Listing ROOT, to find the file for each id.")
            self._indices[folders] = Index(
                name.removeprefix(self._folder) for name in self._root.names_in(folders)
            )
        return self._indices[folders]


def _refuse_two_spellings(entries: Entries, listed: Entries) -> None:
    """Each of the two records would have only some of the image's boxes."""
    seen: dict[bytes, int] = {}
    for index in range(len(entries)):
        if (first := seen.setdefault(plain_name(entries.name(index)), index)) != index:
            raise ConvertError(
                f"{listed.describe(index)} is the same file as {text.show(listed.name(first))}. "
                "Spell them alike."
            )


def _normalized(names: bytes, composed: bool) -> bytes:
    return raw(unicodedata.normalize("NFC" if composed else "NFD", as_name(names)))


def _unquoted(names: bytes) -> bytes:
    return re.sub(rb'(?<![^\0])"([^\0]+)"(?![^\0])', lambda m: m[1].replace(b'""', b'"'), names)


def _slashed(names: bytes) -> bytes:
    return names.replace(b"\\", b"/")


def _from_windows(names: bytes) -> bytes:
    return names.decode("cp1252", "replace").encode()


# Each has the characters that it changes. A name may need several: those above it are applied
# first, and `_is_found` tries those below it.
_RESPELLINGS: list[tuple[bytes, _Respelling]] = [
    (rb'"', _unquoted),
    (rb"\\", _slashed),
    (rb"[\x80-\xff]", _from_windows),
    (rb"[\x80-\xff]", lambda names: _normalized(names, composed=True)),
    (rb"\xcc", lambda names: _normalized(names, composed=True)),  # Accents far down a mixed list.
    (rb"[\x80-\xff]", lambda names: _normalized(names, composed=False)),
]


def respell(entries: Entries, exists: Exists) -> Entries:
    """Spell the names as the files are spelled. A list whose names exist as they stand is kept."""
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


def _sample_containing(characters: bytes, entries: Entries) -> list[bytes]:
    matches = islice(re.finditer(characters + rb"[^\0]*", entries.names), _PROBES)
    indices = np.searchsorted(entries.offsets, [match.start() for match in matches], "right") - 1
    return [entries.name(index) for index in indices.tolist()]


def _is_found(name: bytes, step: int, exists: Exists) -> bool:
    """The name as it stands goes first, since asking an archive for another can cost a pass."""
    spellings = [name]
    for _, respelling in _RESPELLINGS[step:]:
        spellings += [respelling(spelling) for spelling in spellings]
    return any(map(exists, dict.fromkeys(spellings)))
