"""One shard's working folder: writing it with checkpoints, and checking it against the last."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from convert import text
from convert.dataset.checks import check_store
from convert.dataset.find import describe_fault
from convert.entries import Row
from convert.errors import DamageError, log
from convert.fields import Schema
from convert.formats import manifest
from convert.formats.base import Format, Packed, State
from convert.formats.manifest import ShardEntry, Store
from convert.labels.lists.skipped import format_rows
from convert.output import checkpoint
from convert.output.checkpoint import STORE, Checkpoint
from convert.plan import Shard
from convert.stats import RecordStats
from convert.system import disk

DROP_MARK = "="
"""In a shard's list of skips, the reason of an image that was dropped begins with this."""
HASHES, _HASH = "hashes", np.dtype("<u8")
"""A shard's log of the hash of each image's file. It has 0 for an image that was left out."""
_LONG_READ = 1 << 30


class ShardWriter:
    """Goes on from the checkpoint in `folder`, with the store and the list of skipped images."""

    def __init__(
        self, kind: Format, schema: Schema, shard: Shard, folder: Path, saved: Checkpoint
    ) -> None:
        self._folder, self._label, self._state = folder, schema.label, saved
        self._first_number = shard.first_number
        self.stats, self.saved = saved.stats, saved.stats.done
        """What has been written, and how many images the last checkpoint covers."""
        if not saved.writer:
            checkpoint.discard(folder)
        (folder / STORE).mkdir(exist_ok=True)
        self._skipped = _Log(folder / manifest.SKIPPED, saved.skipped_bytes)
        self._hashes = _Log(folder / HASHES, _HASH.itemsize * self.saved)
        self._writer = kind.open_writer(schema, shard, folder / STORE, saved.writer)

    @property
    def offset(self) -> int | None:
        return self._writer.offset

    def append(
        self,
        rows: list[Row],
        values: list[memoryview],
        packed: Packed,
        skips: list[tuple[Row, str]],
        drops: list[tuple[Row, str]],
        hashes: list[int],
        stats: RecordStats,
    ) -> None:
        self._writer.append(rows, values, packed)
        noted, first = np.zeros(stats.done, _HASH), self._first_number + self.stats.done
        noted[[row.number - first for row in rows]] = hashes
        self._hashes.unsaved += noted.tobytes()
        dropped = [(row, DROP_MARK + reason) for row, reason in drops]
        self._skipped.unsaved += format_rows(skips + dropped, self._label)
        self.stats.add(stats)

    def save(self) -> None:
        """Where the writer declines, nothing is recorded."""
        if self.stats.done > self.saved and (state := self._writer.checkpoint()) is not None:
            self._record(state)

    def finish(self) -> None:
        self._state.finished = self._writer.finish()
        self.close()
        self._state.files = self._state.stamps(self._folder / STORE)
        self._record(None)

    def close(self) -> None:
        self._writer.close()

    def _record(self, writer: State | None) -> None:
        state = self._state
        state.writer = writer
        state.skipped_bytes += len(self._skipped.unsaved)
        state.skipped_checksum, state.hashes_checksum = self._skipped.save(), self._hashes.save()
        for path in (self._folder / STORE, self._folder):
            disk.sync(path)
        checkpoint.save(self._folder, state)
        self.saved = self.stats.done


class _Log:
    """A small file that grows at each checkpoint. It goes on from the `size` of the last."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self.unsaved = path, bytearray()
        with open(path, "a+b") as file:
            file.truncate(size)
            file.seek(0)
            self._digest = xxhash.xxh3_64(file.read())

    def save(self) -> str:
        """Returns the checksum of the whole."""
        with open(self._path, "ab") as file:
            file.write(self.unsaved)
        disk.sync(self._path)
        self._digest.update(self.unsaved)
        self.unsaved.clear()
        return self._digest.hexdigest()


def check_shard(kind: Format, shard: Shard, saved: Checkpoint, folder: Path, draft: Path) -> None:
    """Raises DamageError. It reads every record, unless the store is complete and untouched."""
    place, done = folder / STORE, saved.stats.done
    with _as_damage(folder / manifest.SKIPPED):
        listed = skipped_rows(folder, saved)
        changed = saved.skipped_checksum != xxhash.xxh3_64_hexdigest(listed)
        if changed or len(listed) < saved.skipped_bytes:
            raise ValueError("it has changed")
    with _as_damage(folder / HASHES):
        checksum = saved.hashes_checksum  # An older release noted none.
        if checksum and checksum != xxhash.xxh3_64_hexdigest(file_hashes(folder, saved).data):
            raise ValueError("it has changed")
    with _as_damage(place):
        if done > len(shard) or (saved.finished and done < len(shard)):
            raise ValueError(f"its checkpoint counts {done:,} of {len(shard):,} images")
        if not saved.finished:
            _announce(shard, saved)
            return kind.check_unfinished(shard, place, saved.writer or {})
    if saved.uploaded is not None:
        return None  # Its publisher checks the objects.
    target = draft / shard.path  # An earlier try may have moved some of the store there.
    if any((target / name).is_file() for name in saved.files or saved.own_files(target)):
        with _as_damage(place):
            saved.collect(folder, target)
        place = target
    if touched := not saved.files or saved.stamps(place, saved.files) != saved.files:
        _announce(shard, saved)
    entry = ShardEntry.of(shard.path, shard.split, saved.stats, saved.finished)
    check_store(kind.info, Store.of(place, entry), read_all=touched)
    if touched:
        saved.files = saved.stamps(place)
        checkpoint.save(folder, saved)


def skipped_rows(folder: Path, saved: Checkpoint) -> bytes:
    with open(folder / manifest.SKIPPED, "rb") as file:
        return file.read(saved.skipped_bytes)


def file_hashes(folder: Path, saved: Checkpoint) -> NDArray[np.uint64]:
    return np.fromfile(folder / HASHES, _HASH, saved.stats.done)


def _announce(shard: Shard, saved: Checkpoint) -> None:
    if (size := saved.stats.record_bytes) > _LONG_READ:
        log.info(f"Checking the {text.size(size)} that shard {shard.index} holds so far.")


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        raise DamageError(f"{text.show(path)} is damaged: {describe_fault(error)}.") from None
    except (LookupError, TypeError):
        raise DamageError(f"the checkpoint of {text.show(path)} does not describe it.") from None
