"""Append-only files, with a running checksum, that can be truncated to a checkpoint."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from convert.entries import Row
from convert.formats import checksum
from convert.formats.base import Packed, Packer, State, Writer
from convert.formats.checksum import PIECE, RunningSum
from convert.system import disk
from convert.system.appender import Appender


def check_unchanged(path: Path, state: State) -> None:
    """Raises ValueError unless the file begins with all that the checkpoint covers."""
    if not 0 <= state["size"] <= path.stat().st_size:
        raise ValueError(f"{path.name} is shorter than its checkpoint says")
    if checksum.of_file(path, 0, state["size"]) != _total(state):
        raise ValueError(f"{path.name} has changed since its checkpoint")


class FilePacker(Packer):
    """Hashes the pieces of the file that lie wholly inside a batch."""

    def checksum(
        self, rows: Sequence[Row], values: Sequence[memoryview], offset: int | None
    ) -> int | None:
        if offset is None:
            return None
        start, stop = _inner_pieces(offset, values)
        running = RunningSum(offset + start)
        running.add(_between(values, start, stop))
        return running.whole_pieces


class AppendFile(Writer):
    """Appends to one file, and hashes what it writes."""

    def __init__(self, path: Path, state: State | None) -> None:
        self.path, size = path, state["size"] if state else 0
        self._sum = RunningSum(size - size % PIECE, state["whole_pieces"] if state else 0)
        with disk.writing(path, ValueError):
            if state:
                with open(path, "rb") as file:
                    file.seek(self.offset)
                    self._sum.add([file.read(size % PIECE)])
                if path.stat().st_size < size or self._sum.piece.hexdigest() != state["last_piece"]:
                    raise ValueError("it no longer holds what its checkpoint says")
            self._file = Appender(path, size)

    @property
    def offset(self) -> int:
        return self._sum.size

    def append(self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed) -> None:
        if packed.checksum is None or packed.offset != self.offset:
            return self.write(values)
        start, stop = _inner_pieces(self.offset, values)
        with disk.writing(self.path):
            self._file.write(values)
        self._sum.add(_between(values, 0, start))
        self._sum.skip(stop - start, packed.checksum)
        self._sum.add(_between(values, stop, sys.maxsize))

    def write(self, values: Sequence[bytes | memoryview]) -> None:
        with disk.writing(self.path):
            self._file.write(values)
        self._sum.add(values)

    def checkpoint(self) -> State:
        with disk.writing(self.path):
            self._file.sync()
        whole_pieces, last_piece = self._sum.whole_pieces, self._sum.piece.hexdigest()
        return {"size": self.offset, "whole_pieces": whole_pieces, "last_piece": last_piece}

    def finish(self) -> State:
        total = checksum.to_text(_total(self.checkpoint()))
        return {"file": self.path.name, "file_bytes": self.offset, "checksum": total}

    def close(self) -> None:
        self._file.close()


def _total(state: State) -> int:
    last_piece = int(state["last_piece"], 16) if state["size"] % PIECE else 0
    return int(state["whole_pieces"] + last_piece)


def _inner_pieces(offset: int, values: Sequence[memoryview]) -> tuple[int, int]:
    """The range of these bytes that covers whole pieces, if they go to `offset` in the file."""
    size = sum(map(len, values))
    start = min(size, -offset % PIECE)
    return start, start + (size - start) // PIECE * PIECE


def _between(values: Sequence[memoryview], start: int, stop: int) -> Iterator[memoryview]:
    """A slice of the values, as if they were joined."""
    for value in values:
        if start < len(value) and stop > 0:
            yield value[max(start, 0) : stop]
        start, stop = start - len(value), stop - len(value)
