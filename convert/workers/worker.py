"""A worker process: it takes the batches that it is sent through the stages."""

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
from xxhash import xxh3_64_intdigest

from convert import fields, text
from convert.decode import memory
from convert.decode.base import Decoder
from convert.decode.cpu import CpuDecoder
from convert.decode.kernel import library
from convert.decode.kernel.decoder import KernelDecoder
from convert.entries import Row
from convert.errors import BadImageError, ConvertError, DroppedError, explain, memory_limit
from convert.metrics import WORKER_STAGES, Metrics
from convert.picture import Content, size_of
from convert.settings import ImagePolicy
from convert.stats import DROPPED_BY
from convert.storage.readahead import Read, ReadAhead
from convert.system.gpu import Device
from convert.system.process import reply
from convert.workers import stages
from convert.workers.batch import STARTING, WHOLE_BATCH, Batch, BucketError, Extent, Outcome, Setup
from convert.workers.held_out import HeldOut, file_hash
from convert.workers.ring import Ring, SlotFiller
from convert.workers.stages import File, Progress
from convert.workers.transform import Transformer

_SUMS = -1  # In place of a row's number.
Answer = tuple[Outcome, list[memoryview]]
"""With the records that did not fit in the slot."""


def serve(connection: Any, descriptor: int) -> None:
    cv2.setNumThreads(1)
    setup, device, size, numbers = pickle.loads(connection.recv_bytes())
    ring = Ring(descriptor, size)
    transformer = Transformer(setup) if setup.transform and not setup.only_hashes else None
    lanes = [_Lane(setup, device, ring, number, transformer) for number in numbers]
    threading.Thread(target=_listen, args=(connection, lanes), daemon=True).start()
    if transformer:
        transformer.load()
    status = ring.status(numbers[0])
    status[1] = STARTING if device.uses_dali else 0
    decoder = open_decoder(setup.schema.policy, device)
    status[1], computed = 0, time.process_time()
    answers = lanes[0].answers(decoder) if len(lanes) == 1 else _side_by_side(lanes, decoder)
    for outcome, spilled in answers:
        before, computed = computed, time.process_time()
        outcome.metrics.seconds.worker_cpu = computed - before
        reply(connection, outcome)
        for piece in spilled:
            connection.send_bytes(piece)


def open_decoder(policy: ImagePolicy, device: Device) -> Decoder:
    on_cpu = KernelDecoder(kernel) if (kernel := library.load()) else CpuDecoder()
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
                for stage in WORKER_STAGES:  # As shares of the worker's time, not of a lane's.
                    vars(outcome.metrics.seconds)[stage] /= len(lanes)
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

    def __init__(
        self, setup: Setup, device: Device, ring: Ring, number: int, transformer: Transformer | None
    ) -> None:
        self._setup, self._ring, self._uses_dali = setup, ring, device.uses_dali
        self._status, self._reads = ring.status(number), ReadAhead(setup.readers)
        self._inbox = queue.SimpleQueue[tuple[Batch, list[Read]] | Exception]()
        self._transformer, given = transformer, setup.schema.given
        attached = list(given.values())[len(given) - len(setup.root.parts) :]
        self._policies = [
            field.policy if isinstance(field, fields.Image) else None
            for field in (
                next(iter(setup.schema.values())),
                *([] if setup.only_hashes else attached),
            )
        ]
        """One for each of a row's files."""
        self._held_out = HeldOut(setup.hashes, setup.splits) if setup.hashes else None
        self._usual_size = 0
        """Of a record in the last batch."""
        self.given = self.done = 0

    def give(self, batch: Batch) -> None:
        self.given += 1
        try:
            self._inbox.put((batch, self._reads.add(self._fetches(batch))))
        except Exception as error:  # Such as no thread for a reader. Only `answers` can report it.
            self._inbox.put(error)

    def answers(self, decoder: Decoder) -> Iterator[Answer]:
        self._decoder = decoder
        while not isinstance(given := self._inbox.get(), Exception):
            batch, reads = given
            outcome, untaken = Outcome(batch.serial), iter(reads)
            files = self._files(batch, untaken, outcome.metrics)
            slot = SlotFiller(self._ring.slot(batch.slot), self._setup.format.packer, batch.offset)
            try:
                if self._setup.only_hashes:
                    self._hash(files, outcome)
                else:
                    self._convert(batch, files, outcome, slot)
            except (MemoryError, cv2.error) as error:
                if isinstance(error, cv2.error) and not memory.ran_out(error):
                    raise
                name = text.show(batch.rows[min(outcome.handled, len(batch.rows) - 1)].name)
                advice = "Raise it." if memory_limit() else "Use fewer --workers."
                raise ConvertError(
                    f"a worker ran out of memory at {name}{memory_limit()}. {advice}"
                ) from None
            self._reads.drop(untaken)
            taken = reads[: outcome.handled * len(self._policies)]
            self._reads.tune(taken, outcome.metrics.seconds.working / len(taken))
            self._usual_size = sum(outcome.sizes) // outcome.handled
            self.done += 1
            yield outcome, slot.spilled
        raise given

    def _attached(self, row: Row) -> list[Row]:
        return list(map(Row._make, row.values[len(row.values) - len(self._policies) + 1 :]))

    def _fetches(self, batch: Batch) -> Iterator[Callable[[], Content]]:
        """One for each file of each row."""
        root, has_more = self._setup.root, len(self._policies) > 1
        for index, row in enumerate(batch.rows):
            place = (
                row.fault
                or batch.given_up.get(index)
                or (batch.places[index] if batch.places else None)
            )
            first = place[0] if isinstance(place, list) else place
            yield partial(root.read, row) if first is None else partial(_fetch, first)
            for at, file in enumerate(self._attached(row)) if has_more else ():
                own = file.fault or (place[1 + at] if isinstance(place, list) else place)
                yield partial(root.parts[at].read, file) if own is None else partial(_fetch, own)

    def _files(self, batch: Batch, reads: Iterator[Read], metrics: Metrics) -> Iterator[File]:
        (policy, *others), from_root = self._policies, batch.places is None
        for row in batch.rows:
            content = stages.read(self._reads, next(reads), metrics, from_root)
            hashed = 0 if isinstance(content, BadImageError) else file_hash(content)
            yield File(policy, row.name, content, hashed)
            for own, file in zip(others, self._attached(row), strict=True) if others else ():
                yield File(
                    own, file.name, stages.read(self._reads, next(reads), metrics, from_root)
                )

    def _hash(self, files: Iterator[File], outcome: Outcome) -> None:
        for file in files:
            if isinstance(file.content, BadImageError):
                outcome.skips[outcome.handled] = str(file.content)
            else:
                outcome.hashes.append(file.hashed)
            outcome.handled += 1

    def _convert(
        self, batch: Batch, files: Iterator[File], outcome: Outcome, slot: SlotFiller
    ) -> None:
        """Stops after a record that does not fit in the slot."""
        setup, metrics, stats = self._setup, outcome.metrics, outcome.stats
        self._status[0] = batch.serial
        self._prepare_slot(batch, slot)
        for index, (file, sample) in enumerate(self._encoded(batch, files, outcome, slot)):
            try:
                if isinstance(sample, BadImageError):
                    raise sample
                # Bad files are often all alike, and each must count as a skip, not as a copy.
                if (original := self._original(file.hashed, batch.split)) is not None:
                    outcome.drops[index] = str(original)
                else:
                    outcome.shapes.append(stages.serialize(sample, setup, slot, stats))
                    outcome.hashes.append(file.hashed)
                    if setup.schema.late or self._transformer:
                        outcome.values[index] = sample.row.values
                    metrics.counts.cpu_decoded += batch.avoids_dali(index)
            except DroppedError as error:
                outcome.drops[index] = str(error.with_traceback(None))
                stats.counts[DROPPED_BY + error.option] += 1
            except BadImageError as error:
                outcome.skips[index] = str(error.with_traceback(None))
            metrics.seconds.serialize += metrics.lap()
            outcome.handled += 1
            if slot.spilled:
                break
        self._status[1] = 0
        stored = outcome.stored(batch.rows)
        outcome.checksum = setup.format.packer.checksum(stored, slot.values, batch.offset)
        if stats.sums is not None:  # They are as large as a record, and take the same way.
            slot.allocate(_SUMS, stats.sums.nbytes)[:] = stats.sums.data.cast("B")
            outcome.sums_shape, stats.sums = stats.sums.shape, None
        outcome.sizes, outcome.offsets = list(map(len, slot.values)), slot.offsets
        metrics.seconds.serialize += metrics.lap()

    def _encoded(
        self, batch: Batch, files: Iterator[File], outcome: Outcome, slot: SlotFiller
    ) -> Iterator[tuple[File, Progress]]:
        """Each row's main file, and what has become of the row.

        The status says what is being decoded, so that the parent knows what to blame.
        """
        start, per_row, schema, metrics = (
            0,
            len(self._policies),
            self._setup.schema,
            outcome.metrics,
        )
        at_once = 0 if batch.one_by_one else self._decoder.bytes_at_once
        while group := _next_group(files, at_once, per_row):
            rows = batch.rows[start : start + len(group) // per_row]
            self._status[1] = WHOLE_BATCH if at_once else start + 1
            # Only DALI's pixels differ from the CPU decoder's, so only it gets a second try.
            gives_way = batch.avoids_dali(start) or (batch.one_by_one and not self._uses_dali)
            decoder = CpuDecoder() if gives_way else self._decoder
            planned = stages.plan(group, decoder, metrics, per_row)
            if len(schema.images) == 1 and not (schema.policy.encoded or self._transformer):
                planned = stages.frame(planned, rows, self._setup, slot)
            samples = stages.assemble(rows, group, stages.decode(planned, decoder, metrics), schema)
            if self._transformer:
                samples = stages.transform(samples, self._transformer, outcome)
            yield from zip(group[::per_row], stages.encode(samples, metrics), strict=True)
            self._status[1] = 0
            start += len(rows)

    def _prepare_slot(self, batch: Batch, slot: SlotFiller) -> None:
        """Records of a known size go to the disk from where they lie."""
        if not (size := self._setup.record_size):
            return self._ring.make_contiguous(batch.slot, len(batch.rows) * self._usual_size)
        room = size + sum(self._setup.format.packer.margins(size))
        self._ring.make_contiguous(batch.slot, len(batch.rows) * room)
        if batch.offset is not None and not isinstance(self._setup.schema.label, fields.Boxes):
            for row in batch.rows:  # End to end, whichever decoder is done first.
                if slot.fits(row.number, size):
                    slot.reserve(row.number, size)

    def _original(self, hashed: int, split: str | None) -> int | None:
        return self._held_out.original(hashed, split) if self._held_out else None


def _next_group(files: Iterator[File], at_once: int, per_row: int) -> list[File]:
    """The files of whole rows, until they have `at_once` bytes."""
    group, size = [], 0
    for file in files:
        group.append(file)
        size += 0 if isinstance(file.content, BadImageError) else size_of(file.content)
        if size >= at_once and not len(group) % per_row:
            break
    return group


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
