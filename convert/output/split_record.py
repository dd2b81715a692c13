"""splits.bin: the split that each image was given, so that --overwrite can keep it there.

It has hashes only, and serves formats that keep no names, and datasets that are slow to read.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from convert import validate
from convert.formats import manifest
from convert.names import plain_names
from convert.output import state

_VERSION = 1
_SHAPE = validate.fields(
    {"splits_version": lambda found: found == _VERSION, "images": validate.count}
)


class SplitRecord(NamedTuple):
    """A split is its place among the dataset's."""

    keys: NDArray[np.uint64]
    """As `name_keys` gives them."""
    splits: NDArray[np.uint16]
    files: NDArray[np.uint64] | None = None
    """Two rows: the sorted hashes of the files in all splits but the first, and their splits."""

    def encode(self) -> list[bytes]:
        assert self.files is not None
        arrays = (self.keys, "<u8"), (self.splits, "<u2"), (self.files, "<u8")
        tail = b"".join(np.ascontiguousarray(array, kind).ravel().data for array, kind in arrays)
        return [state.head({"splits_version": _VERSION, "images": len(self.splits)}, tail), tail]

    @classmethod
    def decode(cls, content: bytes) -> "SplitRecord":
        """Raises ConvertError."""
        fields, tail = state.parse(content, Path(manifest.SPLITS), _SHAPE, "")
        images = fields["images"]
        return cls(
            np.frombuffer(tail, "<u8", 3 * images).reshape(3, -1),
            np.frombuffer(tail, "<u2", images, 24 * images),
            np.frombuffer(tail[26 * images :], "<u8").reshape(2, -1),
        )


def name_keys(batches: Iterable[list[bytes]]) -> NDArray[np.uint64]:
    """Three rows of hashes: of each name, of it without its top folder, and without any folder."""
    parts = [np.empty((3, 0), np.uint64)]
    for names in map(plain_names, batches):
        below = [name[name.find(b"/") + 1 :] for name in names]
        alone = [name[name.rfind(b"/") + 1 :] for name in names]
        rows = (map(xxh3_64_intdigest, row) for row in (names, below, alone))
        parts.append(np.array([np.fromiter(row, np.uint64) for row in rows]))
    return np.concatenate(parts, axis=1)
