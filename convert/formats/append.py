"""A file that only grows, with its checksum, and a way back to any checkpoint."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from convert import text
from convert.entries import Row
from convert.errors import ConvertError
from convert.formats import checksum
from convert.formats.base import Format, State, Writer
from convert.formats.checksum import PIECE
from convert.plan import Shard
from convert.system import disk


def check(path: Path, state: dict[str, Any]) -> None:
    """Raises ValueError unless the file begins with all that the checkpoint covers."""
    size = state["size"]
    if not 0 <= size <= path.stat().st_size:
        raise ValueError(f"{path.name} is shorter than its checkpoint says")
    expected = state["whole_pieces"] + (int(state["last_piece"], 16) if size % PIECE else 0)
    if checksum.of_file(path, 0, size) != expected:
        raise ValueError(f"{path.name} has changed since its checkpoint")


class AppendFormat(Format):
    """The base of the formats whose shard is one file, with the records end to end."""

    @abstractmethod
    def file_name(self, shard: Shard) -> str: ...

    def open_writer(self, shard: Shard, folder: Path, state: State | None) -> Writer:
        return AppendFile(folder / self.file_name(shard), state)

    def check_unfinished(self, shard: Shard, folder: Path, state: State) -> None:
        check(folder / self.file_name(shard), state)


class AppendFile(Writer):
    """Writes at the end, and hashes what it writes."""

    def __init__(self, path: Path, state: dict[str, Any] | None) -> None:
        self.path = path
        self.size: int = state["size"] if state else 0
        self._whole_pieces: int = state["whole_pieces"] if state else 0
        with disk.writing(path), contextlib.ExitStack() as stack:
            self._file = stack.enter_context(open(path, "a+b"))
            length, start = self._file.tell(), self.size - self.size % PIECE
            self._file.seek(start)
            self._piece = xxhash.xxh3_64(self._file.read(self.size - start), start)
            if state and (length < self.size or self._piece.hexdigest() != state["last_piece"]):
                raise ConvertError(
                    f"{text.show(path)} no longer holds what its checkpoint says. "
                    "Start again with --overwrite."
                )
            self._file.truncate(self.size)
            self._write_behind = disk.WriteBehind(self._file.fileno())
            stack.callback(self._write_behind.close)
            self._closing = stack.pop_all()

    def append(self, rows: Sequence[Row], values: Sequence[bytes | memoryview]) -> None:
        self.write(values)

    def write(self, values: Iterable[bytes | memoryview]) -> None:
        with disk.writing(self.path):
            views = [memoryview(value) for value in values]
            disk.write_all(self._file.fileno(), views)
            for view in views:
                self._count(view)
            self._write_behind.wrote_up_to(self.size)

    def checkpoint(self) -> dict[str, Any]:
        with disk.writing(self.path):
            self._write_behind.sync()
        last_piece = self._piece.hexdigest()
        return {"size": self.size, "whole_pieces": self._whole_pieces, "last_piece": last_piece}

    def finish(self) -> dict[str, Any]:
        self.checkpoint()
        total = self._whole_pieces + (self._piece.intdigest() if self.size % PIECE else 0)
        described = {"file": self.path.name, "file_bytes": self.size}
        return {**described, "checksum": checksum.to_text(total)}

    def close(self) -> None:
        self._closing.close()

    def _count(self, value: memoryview) -> None:
        while value:
            room = PIECE - self.size % PIECE
            self._piece.update(value[:room])
            self.size += min(room, len(value))
            if not self.size % PIECE:
                self._whole_pieces += self._piece.intdigest()
                self._piece = xxhash.xxh3_64(seed=self.size)
            value = value[room:]
