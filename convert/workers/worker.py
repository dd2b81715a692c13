"""A worker process: it reads, decodes and serializes the batches that it is sent."""

import math
import mmap
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from convert import text
from convert.decode import memory
from convert.decode.base import Decoder, ImagePolicy
from convert.decode.cpu import CpuDecoder
from convert.decode.kernel import library
from convert.decode.kernel.decoder import KernelDecoder
from convert.entries import Row
from convert.errors import BadImageError, ConvertError, explain, memory_limit
from convert.picture import Picture, Pixels, Shape, copy_planes, shape_of
from convert.stats import Metrics
from convert.storage.readahead import Read, ReadAhead
from convert.system.gpu import Device
from convert.system.process import reply
from convert.workers.batch import STARTING, WHOLE_BATCH, Batch, BucketError, Extent, Outcome, Setup
from convert.workers.held_out import HeldOut, file_hash
from convert.workers.ring import Ring, SlotFiller

_SUMS = -1  # In place of a row's number.
_STAGES = ("read", "decode", "resize", "serialize")
Answer = tuple[Outcome, list[memoryview]]
"""With the records that did not fit in the slot."""


def serve(connection: Any, descriptor: int) -> None:
    cv2.setNumThreads(1)
    setup, device, size, numbers = pickle.loads(connection.recv_bytes())
    ring = Ring(descriptor, size)
    lanes = [_Lane(setup, device, ring, number) for number in numbers]
    threading.Thread(target=_listen, args=(connection, lanes), daemon=True).start()
    status = ring.status(numbers[0])
    status[1] = STARTING if device.uses_dali else 0
    decoder = open_decoder(setup.policy, device)
    status[1], computed = 0, time.process_time()
    answers = lanes[0].answers(decoder) if len(lanes) == 1 else _side_by_side(lanes, decoder)
    for outcome, spilled in answers:
        before, computed = computed, time.process_time()
        outcome.metrics.seconds["worker_cpu"] = computed - before
        reply(connection, outcome)
        for piece in spilled:
            connection.send_bytes(piece)


def open_decoder(policy: ImagePolicy, device: Device) -> Decoder:
    on_cpu = KernelDecoder(policy, kernel) if (kernel := library.load()) else CpuDecoder(policy)
    if not device.uses_dali:
        return on_cpu
    from convert.decode.dali.decoder import DaliDecoder

    return DaliDecoder(policy, device, on_cpu)


def _listen(connection: Any, lanes: list["_Lane"]) -> None:
    """The pipe closes when the parent dies. Then leave, even from a hung read or decode."""
    try:
        while True:
            batch: Batch = pickle.loads(connection.recv_bytes())
            min(lanes, key=lambda lane: lane.given - lane.done).give(batch)
    finally:
        os._exit(0)


def _side_by_side(lanes: list["_Lane"], decoder: Decoder) -> Iterator[Answer]:
    """Each lane in a thread, so that one reads or serializes while another waits for DALI."""
    answers = queue.SimpleQueue[Answer | Exception]()

    def work(lane: _Lane) -> None:
        try:
            for outcome, spilled in lane.answers(decoder):
                for stage in _STAGES:  # As shares of the worker's time, not of a lane's.
                    outcome.metrics.seconds[stage] /= len(lanes)
                answers.put((outcome, spilled))
        except Exception as error:
            answers.put(error)

    for lane in lanes:
        threading.Thread(target=work, args=(lane,), daemon=True).start()
    while not isinstance(answer := answers.get(), Exception):
        yield answer
    raise answer


class _Lane:
    """Converts the batches that it is given, in order."""

    def __init__(self, setup: Setup, device: Device, ring: Ring, number: int) -> None:
        self._setup, self._ring, self._uses_dali = setup, ring, device.uses_dali
        self._status, self._reads = ring.status(number), ReadAhead(setup.readers)
        self._inbox = queue.SimpleQueue[tuple[Batch, list[Read]] | Exception]()
        self._fallback = CpuDecoder(setup.policy)
        self._held_out = HeldOut(setup.hashes, setup.splits) if setup.hashes else None
        self.given = self.done = 0

    def give(self, batch: Batch) -> None:
        self.given += 1
        try:
            self._inbox.put((batch, self._reads.add(self._fetches(batch))))
        except Exception as error:  # Such as no thread for a reader. Only `answers` can report it.
            self._inbox.put(error)

    def answers(self, decoder: Decoder) -> Iterator[Answer]:
        self._decoder = decoder
        while True:
            if isinstance(given := self._inbox.get(), Exception):
                raise given
            batch, reads = given
            outcome = Outcome(batch.serial)
            filler = SlotFiller(self._ring.slot(batch.slot), self._setup.packer, batch.offset)
            try:
                if self._setup.only_hashes:
                    self._hash(reads, outcome)
                else:
                    self._convert(batch, reads, outcome, filler)
            except (MemoryError, cv2.error) as error:
                if isinstance(error, cv2.error) and not memory.ran_out(error):
                    raise
                name = text.show(batch.rows[min(outcome.handled, len(batch.rows) - 1)].name)
                advice = "Raise it." if memory_limit() else "Use fewer --workers."
                raise ConvertError(
                    f"a worker ran out of memory at {name}{memory_limit()}. {advice}"
                ) from None
            self.done += 1
            yield outcome, filler.spilled

    def _fetches(self, batch: Batch) -> Iterator[Callable[[], bytes]]:
        for index, row in enumerate(batch.rows):
            place = batch.given_up.get(index) or (batch.places[index] if batch.places else None)
            place = row.fault or place
            yield partial(self._setup.root.read, row) if place is None else partial(_fetch, place)

    def _hash(self, reads: list[Read], outcome: Outcome) -> None:
        for index, read in enumerate(reads):
            if isinstance(file := self._take(read, outcome.metrics, False), bytes):
                outcome.hashes.append(file_hash(file))
            else:
                outcome.skips[index] = str(file)
            outcome.handled += 1
        self._reads.tune(reads, outcome.busy / outcome.handled)

    def _convert(
        self, batch: Batch, reads: list[Read], outcome: Outcome, filler: SlotFiller
    ) -> None:
        metrics, sums, untaken, rows = outcome.metrics, _PixelSums(), iter(reads), []
        self._status[0], size = batch.serial, self._setup.record_size
        if size:  # These go to the disk from where they lie.
            room = size + sum(self._setup.packer.margins(size))
            self._ring.make_contiguous(batch.slot, len(batch.rows) * room)
        if size and batch.offset is not None:  # End to end, whichever decoder is done first.
            for row in batch.rows:
                if not row.annotation and filler.fits(row.number, size):
                    filler.reserve(row.number, size)
        for index, result in enumerate(self._pictures(batch, untaken, metrics, filler)):
            if isinstance(result, BadImageError):
                outcome.skips[index] = str(result)
                metrics.lap("decode")
            elif isinstance(result, int):
                outcome.copies[index] = result
                metrics.lap("decode")
            else:
                rows.append(row := batch.rows[index])
                if result.in_place:
                    filler.keep(row.number)
                else:
                    self._setup.serialize(row, result, partial(filler.allocate, row.number))
                outcome.shapes.append(result.shape)
                if batch.avoids_dali(index):
                    metrics.counts["cpu_decoded"] += 1
                if self._setup.policy.for_mean and result.pixels is not None:
                    sums.add(result.pixels)
                metrics.lap("serialize")
            outcome.handled += 1
            if filler.spilled:
                break
        self._status[1] = 0
        self._reads.drop(untaken)
        outcome.checksum = self._setup.packer.checksum(rows, filler.values, batch.offset)
        outcome.sums_shape = sums.store(partial(filler.allocate, _SUMS))
        outcome.squares, outcome.offsets = sums.squares, filler.offsets
        outcome.sizes = list(map(len, filler.values))
        metrics.lap("serialize")
        self._reads.tune(reads[: outcome.handled], outcome.busy / outcome.handled)

    def _pictures(
        self, batch: Batch, reads: Iterator[Read], metrics: Metrics, filler: SlotFiller
    ) -> Iterator[Picture | BadImageError | int]:
        """A copy of a later split's file gives that file's entry.

        The status says what is being decoded, so that the parent knows what to blame.
        """
        start, at_once = 0, 0 if batch.one_by_one else self._decoder.bytes_at_once
        while start < len(batch.rows):
            self._status[1], files, size = 0, list[bytes | BadImageError](), 0
            for read in reads:
                files.append(file := self._take(read, metrics, batch.places is None))
                if (size := size + (len(file) if isinstance(file, bytes) else 0)) >= at_once:
                    break
            self._status[1] = WHOLE_BATCH if at_once else start + 1
            # Only DALI's pixels differ from the CPU decoder's, so only it gets a second try.
            gives_way = batch.avoids_dali(start) or (batch.one_by_one and not self._uses_dali)
            items = [
                (row, file, self._original(file, batch.split))
                for row, file in zip(batch.rows[start : start + len(files)], files, strict=True)
            ]
            pictures = (self._fallback if gives_way else self._decoder).pictures(
                [(row, file) for row, file, of in items if isinstance(file, bytes) and of is None],
                metrics,
                partial(self._room, filler),
            )
            for row, file, original in items:
                if not isinstance(file, bytes):
                    yield file
                elif original is None:
                    yield next(pictures)
                else:  # Bad files are often all alike, and each must count as a skip.
                    tried = next(self._fallback.pictures([(row, file)], Metrics()))
                    yield tried if isinstance(tried, BadImageError) else original
            start += len(files)

    def _original(self, file: bytes | BadImageError, split: str | None) -> int | None:
        if self._held_out and isinstance(file, bytes):
            return self._held_out.original(file, split)
        return None

    def _room(self, filler: SlotFiller, row: Row, shape: Shape) -> Pixels | None:
        if self._setup.frame and not row.annotation and filler.fits(row.number, math.prod(shape)):
            return self._setup.frame(row, shape, partial(filler.reserve, row.number))
        return None

    def _take(self, read: Read, metrics: Metrics, from_source: bool) -> bytes | BadImageError:
        try:
            data = self._reads.take(read)
        except BadImageError as error:
            return error
        finally:
            metrics.lap("decode")  # Copying a cached file is work for a core, like decoding it.
            metrics.seconds["decode"] -= read.stall
            metrics.seconds["read"] += read.stall
        metrics.counts["bytes_decoded"] += len(data)
        if from_source:
            metrics.source_read(len(data), read.seconds)
            metrics.seconds["read_asleep"] += read.asleep
        return data


class _PixelSums:
    """A batch's share of the mean image, in integers, so that any batching gives the same mean."""

    def __init__(self) -> None:
        self._sums: NDArray[np.uint16] | None = None
        self.squares: list[int] = []

    def add(self, pixels: Pixels) -> None:
        shape = shape_of(pixels)
        if self._sums is None:
            self._sums, self.squares = np.zeros(shape, np.uint16), [0] * shape[0]
        if shape != self._sums.shape:
            return  # The parent sees the shapes too, and stops the run.
        planes = np.empty(shape, np.uint8)
        copy_planes(pixels, planes.reshape(-1).data)
        self._sums += planes
        for channel, plane in enumerate(planes):
            self.squares[channel] += round(cv2.norm(plane, cv2.NORM_L2SQR))

    def store(self, allocate: Callable[[int], memoryview]) -> Shape | None:
        if self._sums is None:
            return None
        allocate(self._sums.nbytes)[:] = self._sums.data.cast("B")
        channels, height, width = self._sums.shape
        return channels, height, width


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
