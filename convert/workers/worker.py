"""A worker process: it reads, decodes and serializes the batches that it is sent, in order."""

import mmap
import os
import pickle
import queue
import resource
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import cv2
from xxhash import xxh3_64_intdigest

from convert import text
from convert.decode import cpu, memory
from convert.decode.base import Device
from convert.entries import Row
from convert.errors import BadImageError, ConvertError, explain, explained, memory_limit
from convert.formats.records import serialize
from convert.job import Job
from convert.picture import Picture
from convert.stats import Metrics
from convert.storage.readahead import Read, ReadAhead
from convert.storage.root import Root
from convert.system import resources
from convert.workers.batch import WHOLE_BATCH, Batch, BucketError, Extent, Outcome
from convert.workers.ring import Ring, RingSize, SlotFiller
from convert.workers.sums import PixelSums

Inbox = queue.SimpleQueue[tuple[Batch, list[Read]]]
Result = Picture | BadImageError


def serve(connection: Any, ring_descriptor: int) -> None:
    cv2.setNumThreads(1)
    resources.tune_memory()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crashing image is a result, not a dump.
    try:
        setup = Setup(*pickle.loads(connection.recv_bytes()))
        with explained():
            _Worker(setup, connection, ring_descriptor).run()
    except EOFError:  # The parent went before it had any work for us.
        os._exit(0)
    except ConvertError as error:
        failure = error
    except Exception:
        failure = ConvertError(f"a worker failed, which is a bug:\n{traceback.format_exc()}")
    connection.send_bytes(pickle.dumps(failure))
    os._exit(1)


class Setup(NamedTuple):
    job: Job
    root: Root
    device: Device
    readers: int | None
    layout: RingSize
    worker: int


class _Worker:
    def __init__(self, setup: Setup, connection: Any, ring_descriptor: int) -> None:
        self._job, self._root, self._connection = setup.job, setup.root, connection
        self._ring = Ring(ring_descriptor, setup.layout)
        self._status = self._ring.status(setup.worker)
        self._reads = ReadAhead(setup.readers)
        self._inbox: Inbox = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        self._dali: Any = None
        if setup.device.name != "cpu":
            from convert.decode.dali.decoder import DaliDecoder

            self._dali = DaliDecoder(setup.job, setup.device)

    def run(self) -> None:
        while True:
            outcome = Outcome()
            batch, reads = self._inbox.get()
            outcome.metrics.lap("idle")
            filler = SlotFiller(self._ring.slot(batch.slot))
            try:
                self._convert(batch, reads, outcome, filler)
            except (MemoryError, cv2.error) as error:
                if isinstance(error, cv2.error) and not memory.ran_out(error):
                    raise
                name = text.show(batch.rows[min(outcome.handled, len(batch.rows) - 1)].name)
                advice = "Raise it." if memory_limit() else "Use fewer --workers."
                raise ConvertError(
                    f"a worker ran out of memory at {name}{memory_limit()}. {advice}"
                ) from None
            self._connection.send_bytes(pickle.dumps(outcome))
            for piece in filler.spilled:
                self._connection.send_bytes(piece)

    def _listen(self) -> None:
        """The pipe closes when the parent dies. Then leave, even from a hung read or decode."""
        try:
            while True:
                batch: Batch = pickle.loads(self._connection.recv_bytes())
                self._inbox.put((batch, self._reads.add(self._fetches(batch))))
        finally:
            os._exit(0)

    def _fetches(self, batch: Batch) -> Iterator[Callable[[], bytes]]:
        for index, row in enumerate(batch.rows):
            place = batch.given_up.get(index) or (batch.places[index] if batch.places else None)
            yield partial(self._root.read, row) if place is None else partial(_fetch, place)

    def _convert(
        self, batch: Batch, reads: list[Read], outcome: Outcome, filler: SlotFiller
    ) -> None:
        job, metrics, sums = self._job, outcome.metrics, PixelSums()
        self._status[0] = batch.serial
        untaken = iter(reads)
        files = (self._take(read, metrics, batch.places is None) for read in untaken)
        decode = self._together if self._dali and not batch.one_by_one else self._one_by_one
        for index, result in enumerate(decode(batch, files, metrics)):
            if isinstance(result, BadImageError):
                outcome.skips[index] = str(result)
                metrics.lap("decode")
            else:
                serialize(job, batch.rows[index], result, filler.allocate)
                outcome.shapes.append(result.shape)
                if job.mean is not None and result.pixels is not None:
                    sums.add(result.pixels)
                metrics.lap("serialize")
            outcome.handled += 1
            if filler.spilled:
                break
        self._status[1] = 0
        self._reads.drop(untaken)
        outcome.sums_shape, outcome.squares = sums.store(filler.allocate), sums.squares
        outcome.sizes, outcome.in_slot = filler.sizes, len(filler.sizes) - len(filler.spilled)
        latency = sum(read.seconds for read in reads[: outcome.handled])
        self._reads.tune(latency / outcome.handled, outcome.busy / outcome.handled)

    def _take(self, read: Read, metrics: Metrics, from_source: bool) -> bytes | BadImageError:
        self._status[1] = 0
        try:
            data = self._reads.take(read)
        except BadImageError as error:
            return error
        finally:
            metrics.lap("read")
        metrics.counts["bytes_decoded"] += len(data)
        if from_source:
            metrics.source_read(len(data), read.seconds)
        return data

    def _one_by_one(
        self, batch: Batch, files: Iterator[bytes | BadImageError], metrics: Metrics
    ) -> Iterator[Result]:
        for index, (row, data) in enumerate(zip(batch.rows, files, strict=True)):
            self._status[1] = index + 1
            if isinstance(data, BadImageError):
                yield data
            elif self._dali and index not in batch.on_cpu:
                yield from self._dali.pictures([(row, data)], metrics)
            else:
                yield _on_cpu(self._job, row, data, metrics)

    def _together(
        self, batch: Batch, files: Iterator[bytes | BadImageError], metrics: Metrics
    ) -> Iterator[Result]:
        items = list(zip(batch.rows, files, strict=True))
        self._status[1] = WHOLE_BATCH
        readable = [(row, data) for row, data in items if isinstance(data, bytes)]
        pictures = iter(self._dali.pictures(readable, metrics))
        for _, data in items:
            yield data if isinstance(data, BadImageError) else next(pictures)


def _on_cpu(job: Job, row: Row, data: bytes, metrics: Metrics) -> Result:
    try:
        return cpu.picture(job, row, data, metrics)
    except BadImageError as error:
        return error.with_traceback(None)  # Which would keep the image's memory.


def _fetch(place: Extent | bytes | str) -> bytes:
    if isinstance(place, str):
        raise BadImageError(place)
    return _from_bucket(place) if isinstance(place, Extent) else place


def _from_bucket(extent: Extent) -> bytes:
    """The parent has just read the whole bucket in order, so this maps it from the page cache."""
    if not extent.size:
        return b""
    skew = extent.offset % mmap.ALLOCATIONGRANULARITY
    try:
        with (
            open(extent.bucket, "rb", buffering=0) as file,
            mmap.mmap(
                file.fileno(), skew + extent.size, prot=mmap.PROT_READ, offset=extent.offset - skew
            ) as mapped,
        ):
            data = mapped[skew:]
        if xxh3_64_intdigest(data) != extent.checksum:
            raise ValueError("a checksum is wrong")
    except (OSError, ValueError) as error:
        raise BucketError(f"{text.show(extent.bucket)} is damaged: {explain(error)}.") from None
    return data
