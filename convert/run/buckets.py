"""Still-encoded files, scattered into buckets by their place in the output.

Files go in as the source gives them, and come out bucket by bucket in the output's order, so a
full shuffle needs only sequential reading and writing.
"""

import contextlib
import copy
import math
import os
import shutil
import struct
import threading
import time
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from convert import text
from convert.errors import ConvertError, explain
from convert.metrics import Metrics
from convert.output import state
from convert.plan import Shard
from convert.storage.root import Found
from convert.system import disk
from convert.workers.batch import BucketError, Extent, FilePlace, Locator, Place

_STATE = "buckets"
# Place, size, whether the content is the reason for a skip, and a checksum of all that.
_HEAD = struct.Struct("<IIBQ")
_SMALLEST, _LARGEST, _USUAL_COUNT = 32 << 20, 1 << 30, 256
_BUFFER_BYTES, _FLUSH_BYTES = 64 << 20, 1 << 20
_QUEUED_BYTES = 16 << 20


def bucket_bytes(total: float) -> float:
    return min(max(total / _USUAL_COUNT, _SMALLEST), _LARGEST)


class Buckets(Locator):
    """Places run on from one shard to the next, and `starts` has each shard's first row."""

    def __init__(
        self,
        folder: Path,
        wanted: NDArray[np.bool_],
        file_bytes: float,
        source: str,
        starts: dict[int, int],
        writers: int = 1,
        per_row: int = 1,
    ) -> None:
        """Go on from the last checkpoint in `folder`, if all that it counts on is still there.

        A row has a place for each of its `per_row` files.
        """
        self._per_row = per_row
        self.folder, self._wanted, self._source, self._starts = folder, wanted, source, starts
        self._done = dict.fromkeys(starts, 0)
        size = bucket_bytes(len(wanted) * file_bytes)
        self.rows = max(1, min(int(size / max(file_bytes, 1)), 1 << 18))
        self.have = np.zeros(len(wanted), np.bool_)
        self.progress: dict[str, Any] = {}
        """The reading pass's own notes, which each checkpoint keeps."""
        self._lengths = [0] * math.ceil(len(wanted) / self.rows)
        with disk.writing(folder):
            self._restore()
        self._buffers: dict[int, list[bytes]] = {}
        self._buffered = [0] * len(self._lengths)
        self._synced = list(self._lengths)
        self._flush_at = min(_FLUSH_BYTES, _BUFFER_BYTES // len(self._lengths))
        self._writer, self._saver = (ThreadPoolExecutor(1, "buckets") for _ in range(2))
        self._writes: deque[Future[int]] = deque()
        self._queued = 0
        self._saving: Future[None] | None = None
        self._scanner, self._lock = ThreadPoolExecutor(2), threading.Lock()
        # Each writer needs the index of its bucket, and that of the next.
        self._index = lru_cache(2 * writers + 2)(lambda b: self._scanner.submit(self._scan, b))

    def put(self, place: int, content: bytes | str) -> None:
        is_reason = isinstance(content, str)
        data = content.encode() if isinstance(content, str) else content
        bucket = place // self.rows
        checksum = xxh3_64_intdigest(data) ^ 2 * place ^ is_reason
        head = _HEAD.pack(place, len(data), is_reason, checksum)
        self._buffers.setdefault(bucket, []).extend((head, data))
        self._buffered[bucket] += _HEAD.size + len(data)
        self.have[place] = True
        if self._buffered[bucket] >= self._flush_at:
            self._flush(bucket)

    def checkpoint(self) -> None:
        """The syncs go on in the background, and only then is the state saved."""
        for bucket in list(self._buffers):
            self._flush(bucket)
        self._drain(0)
        if self._saving:
            self._saving.result()
        fields = {"source": self._source, "rows": self.rows, "places": len(self.have)}
        fields |= copy.deepcopy({"lengths": self._lengths, "progress": self.progress})
        grown = [b for b, length in enumerate(self._lengths) if length > self._synced[b]]
        self._synced = list(self._lengths)
        bits = np.packbits([self.have, self._wanted]).tobytes()
        self._saving = self._saver.submit(self._save, grown, fields, bits)

    def fill(self, found: Found, metrics: Metrics, interval: float) -> Generator[None]:
        """Take in a sweep, with a checkpoint every `interval`. Yields after each file."""
        due = time.monotonic() + interval
        try:
            for places, content in found:
                metrics.seconds.sweep_read += metrics.lap()
                for place in places:
                    self.put(place, content)
                metrics.counts.swept += len(places)
                if time.monotonic() >= due and (self._saving is None or self._saving.done()):
                    self.checkpoint()
                    due = time.monotonic() + interval
                metrics.seconds.sweep_write += metrics.lap()
                yield
            self.progress["complete"] = True
        finally:
            found.close()
            self.checkpoint()  # If a write has failed, this raises that again and saves nothing.

    def places(self, shard: Shard, start: int, stop: int) -> list[Place]:
        start, stop, step = self._place(shard, start), self._place(shard, stop), self._per_row
        found: list[FilePlace] = []
        for bucket in range(start // self.rows, (stop - 1) // self.rows + 1):
            with self._lock:
                index = self._index(bucket)
                if bucket + 1 < len(self._lengths):
                    self._index(bucket + 1)
            own = range(max(start, bucket * self.rows), min(stop, (bucket + 1) * self.rows))
            files = index.result()
            found += (files.get(place, "the file is missing") for place in own)
        return [
            found[at] if step == 1 else found[at : at + step] for at in range(0, len(found), step)
        ]

    def would_free(self, shard: Shard, done: int) -> bool:
        before = self._place(shard, self._done[shard.index])
        return self._place(shard, done) // self.rows > before // self.rows

    def free(self, shard: Shard, done: int) -> None:
        """Delete the buckets that nothing else needs."""
        start, stop = self._place(shard, self._done[shard.index]), self._place(shard, done)
        self._done[shard.index] = done
        self._wanted[start:stop] = False
        for bucket in range(start // self.rows, math.ceil(stop / self.rows)):
            if not self._is_wanted(bucket):
                self._path(bucket).unlink(missing_ok=True)

    def close(self) -> None:
        self._index.cache_clear()
        self._scanner.shutdown(cancel_futures=True)
        self._writer.shutdown(cancel_futures=True)
        self._saver.shutdown()

    def _place(self, shard: Shard, row: int) -> int:
        return (self._starts[shard.index] + row) * self._per_row

    def _path(self, bucket: int) -> Path:
        return self.folder / f"{bucket:06d}"

    def _is_wanted(self, bucket: int) -> bool:
        return bool(self._wanted[bucket * self.rows :][: self.rows].any())

    def _flush(self, bucket: int) -> None:
        """A thread writes, in order, so that the source is read meanwhile."""
        self._writes.append(self._writer.submit(self._append, bucket, self._buffers.pop(bucket)))
        self._queued += self._buffered[bucket]
        self._lengths[bucket] += self._buffered[bucket]
        self._buffered[bucket] = 0
        self._drain(_QUEUED_BYTES)

    def _append(self, bucket: int, pieces: list[bytes]) -> int:
        with disk.writing(self.folder), open(self._path(bucket), "ab", buffering=0) as file:
            return disk.write_all(file.fileno(), pieces)

    def _drain(self, most: int) -> None:
        """A failed write stays first in line, so that no later checkpoint can count on it."""
        while self._queued > most:
            self._queued -= self._writes[0].result()
            self._writes.popleft()

    def _save(self, grown: list[int], fields: dict[str, Any], bits: bytes) -> None:
        with disk.writing(self.folder):
            for bucket in grown:
                with contextlib.suppress(FileNotFoundError):  # Already converted and freed.
                    disk.sync(self._path(bucket))
            state.save(self.folder / _STATE, fields, bits)

    def _restore(self) -> None:
        fresh = self.rows, self._lengths
        try:
            saved, bits = state.load(self.folder / _STATE, bool, "")
            same = [saved["format_version"], saved["source"], saved["places"]]
            if same != [state.VERSION, self._source, len(self._wanted)]:
                raise ValueError("they belong to another source or version")
            self.rows, self._lengths = saved["rows"], saved["lengths"]
            for bucket, length in enumerate(self._lengths):
                if not (length and self._is_wanted(bucket)):
                    self._lengths[bucket] = 0
                    self._path(bucket).unlink(missing_ok=True)
                elif self._path(bucket).stat().st_size < length:
                    raise ValueError("a bucket is short")
                else:
                    os.truncate(self._path(bucket), length)
            flags = np.unpackbits(np.frombuffer(bits, np.uint8), count=2 * len(self.have)) > 0
            self.have, sought = np.split(flags, 2)
            self.progress = saved["progress"]
            empty = np.repeat(np.equal(self._lengths, 0), self.rows)[: len(self.have)]
            # A shard that is converted again needs files that were freed, or never read.
            if (self._wanted & (~sought | (self.have & empty))).any():
                raise ValueError("a freed bucket is needed again")
        except (OSError, ValueError, KeyError, ConvertError):
            # Scratch space often goes with its machine. The source still has everything.
            (self.rows, self._lengths), self.progress = fresh, {}
            self.have[:] = False
            shutil.rmtree(self.folder, ignore_errors=True)
            disk.make_folder(self.folder)

    def _scan(self, bucket: int) -> dict[int, FilePlace]:
        """Reading it through, in order, also brings it into the page cache for the workers."""
        found: dict[int, FilePlace] = {}
        if not (self._lengths[bucket] and self._is_wanted(bucket)):
            return found
        path, offset = os.fspath(self._path(bucket)), 0
        try:
            with open(path, "rb", buffering=_FLUSH_BYTES) as file:
                while offset < self._lengths[bucket]:
                    place, size, is_reason, checksum = _HEAD.unpack(file.read(_HEAD.size))
                    if (offset := offset + _HEAD.size + size) > self._lengths[bucket]:
                        raise ValueError("a file reaches past its end")
                    content, checksum = file.read(size), checksum ^ 2 * place ^ is_reason
                    if xxh3_64_intdigest(content) != checksum:
                        raise ValueError("a checksum is wrong")
                    extent = Extent(path, offset - size, size, checksum)
                    found[place] = content.decode() if is_reason else extent
        except (OSError, ValueError, struct.error) as error:
            raise BucketError(f"{text.show(path)} is damaged: {explain(error)}.") from None
        return found
