"""Append-only files, with a running checksum, that can be truncated to a checkpoint."""

import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

from convert import text
from convert.entries import Row
from convert.errors import ConvertError
from convert.fields import Schema
from convert.formats import checksum
from convert.formats.base import UNPACKED, Format, Packed, Packer, State, Writer
from convert.formats.checksum import PIECE, RunningSum
from convert.plan import Shard
from convert.system import disk
from convert.system.appender import Appender


def check_unchanged(path: Path, state: State) -> None:
    """Raises ValueError unless the file begins with all that the checkpoint covers."""
    size = state["size"]
    if not 0 <= size <= path.stat().st_size:
        raise ValueError(f"{path.name} is shorter than its checkpoint says")
    expected = state["whole_pieces"] + (int(state["last_piece"], 16) if size % PIECE else 0)
    if checksum.of_file(path, 0, size) != expected:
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


class AppendFormat(Format):
    """The base of the formats whose shard is one file, with the records end to end."""

    packer = FilePacker()

    @abstractmethod
    def file_name(self, shard: Shard) -> str: ...

    def open_writer(
        self, schema: Schema, shard: Shard, folder: Path, state: State | None
    ) -> Writer:
        return AppendFile(folder / self.file_name(shard), state)

    def check_unfinished(self, shard: Shard, folder: Path, state: State) -> None:
        check_unchanged(folder / self.file_name(shard), state)


class AppendFile(Writer):
    """Appends to one file, and hashes what it writes."""

    def __init__(self, path: Path, state: State | None) -> None:
        self.path, size = path, state["size"] if state else 0
        self._sum = RunningSum(size - size % PIECE, state["whole_pieces"] if state else 0)
        with disk.writing(path):
            if state:
                with open(path, "rb") as file:
                    file.seek(self.size)
                    self._sum.add([file.read(size % PIECE)])
                if path.stat().st_size < size or self._sum.piece.hexdigest() != state["last_piece"]:
                    raise ConvertError(
                        f"{text.show(path)} no longer holds what its checkpoint says. "
                        "Start again with --overwrite."
                    )
            self._file = Appender(path, size)

    @property
    def size(self) -> int:
        return self._sum.size

    @property
    def offset(self) -> int:
        return self.size

    def append(
        self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed = UNPACKED
    ) -> None:
        if packed.checksum is None or packed.offset != self.size:
            return self.write(values)
        start, stop = _inner_pieces(self.size, values)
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
        return {"size": self.size, "whole_pieces": whole_pieces, "last_piece": last_piece}

    def finish(self) -> State:
        self.checkpoint()
        described = {"file": self.path.name, "file_bytes": self.size}
        return {**described, "checksum": checksum.to_text(self._sum.total)}

    def close(self) -> None:
        self._file.close()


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
