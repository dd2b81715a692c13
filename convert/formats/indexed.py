"""Shards of consecutive records, each with a text index in the form that DALI reads."""

import contextlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path, PurePath

from convert.entries import Row
from convert.fields import Schema
from convert.formats import append, checksum
from convert.formats.append import AppendFile
from convert.formats.base import Packed, State, TwoPartWriter, Writer
from convert.formats.image_files import ImageFileFormat
from convert.formats.manifest import Manifest, ShardEntry, Store
from convert.plan import Shard

INDEX_FOLDER = "index"  # Beside the shards, the indexes would match a glob such as train-*.
_LINES = "index.log"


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

    def shard_files(self, shard: Shard, folder: Path, finished: State | None) -> dict[str, bytes]:
        path, log = folder / self.file_name(shard), folder / _LINES
        index = self.whole_index(log.read_bytes() if log.is_file() else b"")
        if _checksum(index) != (finished or {}).get("index_checksum"):
            if not path.exists():  # It has moved on, and is scanned where it is now.
                return {}
            index = self.whole_index(self.scan(path))
        return {_index_path(path.name): index}

    def files_of(self, shard: ShardEntry) -> list[str]:
        return [*super().files_of(shard), _index_path(str(shard.file))]

    def whole_index(self, lines: bytes) -> bytes:
        return self.index_head(lines.count(b"\n")) + lines

    def add_index_checksums(self, manifest: Manifest) -> None:
        """So that `verify` checks them."""
        indexes = {_index_path(str(s.file)): str(s.index_checksum) for s in manifest.shards}
        manifest.index_files = indexes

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


class _IndexedWriter(TwoPartWriter[AppendFile]):
    """Logs the index as it writes, since scanning the shard would cost a seek per record."""

    def __init__(self, kind: IndexedFormat, path: Path, state: State | None) -> None:
        super().__init__(AppendFile, {"shard": path, "lines": path.with_name(_LINES)}, state)
        self._shard, self._lines = self._parts.values()
        self._kind = kind

    def append(self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed) -> None:
        offset, lines = self._shard.offset, []
        for value in values:
            lines.append(self._kind.index_line(value, offset))
            offset += len(value)
        self._shard.write(values)
        self._lines.write([b"".join(lines)])

    def finish(self) -> State:
        self._shard.write([self._kind.ending])
        described = self._shard.finish()
        self._lines.checkpoint()
        index = self._kind.whole_index(self._lines.path.read_bytes())
        return described | {"index_checksum": _checksum(index)}
