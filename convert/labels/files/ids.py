"""Ids: names that lack their file's extension. One listing finds them all."""

from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError, log
from convert.labels.files.names import ENDS_AS_IMAGE
from convert.storage.lookup import canonical
from convert.storage.root import Exists, FileRoot

_NAMES_SAMPLED, _PROBES = 200, 8


class _Index:
    """The extensions of each stem, by its hash: there may be millions."""

    def __init__(self, names: Iterable[bytes]) -> None:
        hashes, kinds = array("q"), array("I")
        known: dict[bytes, int] = {}
        self.extensions = [b""]
        for name in names:
            stem, dot, end = name.rpartition(b".")
            if (kind := known.get(end)) is None:
                if not (dot and ENDS_AS_IMAGE.fullmatch(dot + end)):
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


class Ids:
    """The images under a root, by their names without an extension."""

    def __init__(self, root: FileRoot) -> None:
        self._root = root
        self._indices: dict[frozenset[bytes], _Index] = {}

    def has(self, name: bytes) -> bool:
        return bool(self._index([name]).find([name])[0, 0])

    def complete(self, entries: Entries, exists: Exists) -> Entries:
        """An id that has no file stays as it is, and is skipped later as missing."""
        spread = map(entries.name, entries.spread(_NAMES_SAMPLED).tolist())
        bare = [name for name in spread if not ENDS_AS_IMAGE.search(name)][:_PROBES]
        if not bare or any(map(exists, bare)):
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

    def _index(self, names: Iterable[bytes]) -> _Index:
        if (folders := self._root.folders_to_list(names)) not in self._indices:
            if not folders:
                log.info("Listing ROOT, to find the file for each id.")
            self._indices[folders] = _Index(self._root.names_in(folders))
        return self._indices[folders]
