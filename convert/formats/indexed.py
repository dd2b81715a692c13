"""Shards of consecutive records, each with a text index in the form that DALI reads."""

import contextlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path, PurePath

from convert.entries import Row
from convert.fields import Schema
from convert.formats import append, checksum
from convert.formats.append import AppendFile
from convert.formats.base import UNPACKED, Packed, State, Writer
from convert.formats.image_files import ImageFileFormat
from convert.formats.manifest import Manifest, Store
from convert.plan import Shard
from convert.system import disk

INDEX_FOLDER = "index"  # Beside the shards, the indexes would match a glob such as train-*.
_LINES, _INDEX = "index.log", "index"
_CHECKSUM_BYTES = 16


class IndexedFormat(ImageFileFormat):
    """A format with an index file for each shard, which gives every record's position."""

    ending = b""
    """What follows a shard's last record."""

    @abstractmethod
    def index_line(self, record: memoryview, offset: int) -> bytes: ...

    @abstractmethod
    def scan(self, path: Path) -> bytes:
        """The lines of the index, from the shard itself."""

    def index_head(self, records: int) -> bytes:
        return b""

    def open_writer(
        self, schema: Schema, shard: Shard, folder: Path, state: State | None
    ) -> Writer:
        return _IndexedWriter(self, folder / self.file_name(shard), state)

    def check_unfinished(self, shard: Shard, folder: Path, state: State) -> None:
        append.check_unchanged(folder / self.file_name(shard), state["shard"])
        append.check_unchanged(folder / _LINES, state["lines"])

    def shard_files(self, shard: Shard, folder: Path) -> dict[str, bytes]:
        path, saved = folder / self.file_name(shard), b""
        if (folder / _INDEX).is_file():
            saved = (folder / _INDEX).read_bytes()
        index = saved[_CHECKSUM_BYTES:]
        if _checksum(index).encode() != saved[:_CHECKSUM_BYTES]:
            if not path.exists():  # It has moved on, and is scanned where it is now.
                return {}
            index = self.whole_index(self.scan(path))
        return {_index_path(path.name): index}

    def whole_index(self, lines: bytes) -> bytes:
        return self.index_head(lines.count(b"\n")) + lines

    def add_index_checksums(self, manifest: Manifest) -> None:
        """So that `verify` checks them."""
        indexes = {_index_path(str(s.file)): str(s.index_checksum) for s in manifest.shards}
        manifest.index_files = (manifest.index_files or {}) | indexes

    def stored_lines(self, store: Store) -> bytes | None:
        """The lines of a shard's index file, if it is intact. Raises ValueError for the shard."""
        if not store.shard:
            return None
        checksum.check_size(store.path, store.shard.file_bytes)
        with contextlib.suppress(FileNotFoundError):
            index = (store.path.parent / _index_path(store.path.name)).read_bytes()
            if _checksum(index) == store.shard.index_checksum:
                return index.removeprefix(self.index_head(store.shard.written))
        return None


def _index_path(shard_file: str) -> str:
    return f"{INDEX_FOLDER}/{PurePath(shard_file).stem}.idx"


def _checksum(content: bytes) -> str:
    return checksum.to_text(checksum.of_bytes(content))


class _IndexedWriter(Writer):
    """Logs the index as it writes, since scanning the shard would cost a seek per record."""

    def __init__(self, kind: IndexedFormat, path: Path, state: State | None) -> None:
        self._kind = kind
        with contextlib.ExitStack() as stack:
            self._shard = AppendFile(path, state and state["shard"])
            stack.callback(self._shard.close)
            self._lines = AppendFile(path.with_name(_LINES), state and state["lines"])
            stack.callback(self._lines.close)
            self._closing = stack.pop_all()

    def append(
        self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed = UNPACKED
    ) -> None:
        offset, lines = self._shard.size, []
        for value in values:
            lines.append(self._kind.index_line(value, offset))
            offset += len(value)
        self._shard.write(values)
        self._lines.write([b"".join(lines)])

    def checkpoint(self) -> State:
        return {"shard": self._shard.checkpoint(), "lines": self._lines.checkpoint()}

    def finish(self) -> State:
        self._shard.write([self._kind.ending])
        described = self._shard.finish()
        self._lines.checkpoint()
        with disk.writing(self._lines.path.parent):
            index = self._kind.whole_index(self._lines.path.read_bytes())
            self._lines.path.with_name(_INDEX).write_bytes(_checksum(index).encode() + index)
        return described | {"index_checksum": _checksum(index)}

    def close(self) -> None:
        self._closing.close()
