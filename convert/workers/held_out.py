"""The hashes of the files in all splits but the first, in one file that the workers share."""

import mmap
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from convert import validate
from convert.errors import DamageError
from convert.output import state
from convert.picture import Content
from convert.system import disk

_VERSION = 1
_SHAPE = validate.fields({"hashes_version": validate.count, "run": validate.string})
Table = NDArray[np.uint64]
"""Three rows: the distinct hashes in order, the last split that has each, and its entry there."""


def file_hash(data: Content) -> int:
    """Never 0, which stands for a file that could not be read."""
    if isinstance(data, bytes):
        return xxh3_64_intdigest(data) or 1
    return xxh3_64_intdigest(data.data, seed=data.shape[0] << 32 | data.shape[1]) or 1


def make_table(
    hashes: NDArray[np.uint64], splits: NDArray[np.uint16], entries: NDArray[np.uint32]
) -> Table:
    order = np.lexsort((~entries, splits, hashes))
    last = order[np.diff(hashes[order], append=np.zeros(1, np.uint64)) != 0]
    last = last[hashes[last] != 0]
    return np.array([hashes[last], splits[last], entries[last]], np.uint64)


def save(path: Path, run_id: str, table: Table) -> None:
    with disk.writing(path):
        state.save(path, {"hashes_version": _VERSION, "run": run_id}, table.tobytes())


def load(path: Path, run_id: str) -> Table | None:
    """None unless it is sound and this run's. The source can give it again."""
    try:
        fields, tail = state.load(path, _SHAPE, "")
    except (FileNotFoundError, DamageError):
        return None
    is_ours = (fields["hashes_version"], fields["run"]) == (_VERSION, run_id)
    return np.frombuffer(tail, np.uint64).reshape(3, -1) if is_ours else None


class HeldOut:
    """A worker's view of the table. It is mapped, so a machine holds it only once."""

    def __init__(self, path: Path, splits: Sequence[str]) -> None:
        try:
            with open(path, "rb") as file:
                start = len(file.readline())
                mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        except OSError as error:
            raise state.damaged(path, error.strerror, "A resume makes it again.") from None
        self._table = memoryview(mapped)[start:].cast("Q")
        self._count = len(self._table) // 3
        self._earlier: dict[str | None, int] = {name: at for at, name in enumerate(splits[:-1])}

    def original(self, wanted: int, split: str | None) -> int | None:
        """The entry of a later split whose file has this hash."""
        if (own := self._earlier.get(split)) is None:
            return None
        table, count = self._table, self._count
        at = bisect_left(table, wanted, 0, count)
        if at < count and table[at] == wanted and table[count + at] > own:
            return table[2 * count + at]
        return None
