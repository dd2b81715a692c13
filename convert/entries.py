"""The images of a job and their labels, held in arrays: there may be a hundred million."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

MAX_IMAGES = 100_000_000  # Keys have eight digits.
MAX_NAME_BYTES = 502  # An LMDB key holds 511 bytes.
_SCAN_BYTES = 8 << 20


class Row(NamedTuple):
    """One image on its way to a store."""

    number: int
    """Its place in the output, with which its key begins. A skipped image leaves a gap."""
    name: bytes
    label: int
    line: int


@dataclass(frozen=True)
class Entries:
    origin: str
    """The list's name, for messages."""
    names: bytes | bytearray
    """End to end, each followed by a NUL."""
    offsets: NDArray[np.int64]
    """Where each name starts, and where the last one ends."""
    labels: NDArray[np.int32]
    lines: NDArray[np.uint32]
    labelled: bool = True

    @classmethod
    def pack(
        cls,
        origin: str,
        names: bytes | bytearray,
        labels: NDArray[np.int32],
        lines: NDArray[np.uint32],
        labelled: bool = True,
    ) -> Self:
        return cls(origin, names, name_offsets(names, len(labels)), labels, lines, labelled)

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> bytes:
        return bytes(self.names[self.offsets[index] : self.offsets[index + 1] - 1])

    def rows(self, indices: NDArray[np.uint32], first_number: int) -> list[Row]:
        starts, ends = self.offsets[indices].tolist(), self.offsets[indices + 1].tolist()
        names = [bytes(self.names[a : b - 1]) for a, b in zip(starts, ends, strict=True)]
        numbers = range(first_number, first_number + len(names))
        labels, lines = self.labels[indices].tolist(), self.lines[indices].tolist()
        return list(map(Row, numbers, names, labels, lines))

    def spread(self, most: int) -> NDArray[np.uint32]:
        """Indices from all over the list, the first among them, and the same on every call."""
        if len(self) <= most:
            return np.arange(len(self), dtype=np.uint32)
        # Steps of the golden ratio do not fall in with a period that the list may have.
        return np.unique((np.arange(most) * 0.6180339887 % 1 * len(self)).astype(np.uint32))

    def fingerprint(self) -> dict[str, int | str]:
        """The same for the same names and labels, however the list was saved."""
        digest = xxhash.xxh3_64(self.names)
        digest.update(self.labels.astype("<i4", copy=False).data)
        return {"images": len(self), "checksum": digest.hexdigest()}


def name_offsets(names: bytes | bytearray, count: int) -> NDArray[np.int64]:
    offsets = np.zeros(count + 1, np.int64)
    packed, found = np.frombuffer(names, np.uint8), 1
    for start in range(0, len(packed), _SCAN_BYTES):
        ends = np.flatnonzero(packed[start : start + _SCAN_BYTES] == 0)
        offsets[found : found + len(ends)] = ends + (start + 1)
        found += len(ends)
    return offsets
