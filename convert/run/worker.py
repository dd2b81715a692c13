"""A worker process: it reads, decodes and serializes the batches that it is sent, in order."""

import os
import pickle
import queue
import resource
import threading
import traceback
from typing import Any

import cv2

from convert import machine
from convert.decode import cpu
from convert.errors import BadImageError, ConvertError
from convert.formats.records import serialize
from convert.job import Job
from convert.run.batch import Batch, Outcome
from convert.run.ring import Ring, SlotFiller
from convert.run.sums import BatchSums
from convert.sources.root import Root


def serve(connection: Any, ring_descriptor: int) -> None:
    cv2.setNumThreads(1)
    machine.keep_freed_memory()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crashing image is a result, not a dump.
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    try:
        job, files, layout, index = inbox.get()
        ring = Ring(ring_descriptor, layout)
        while True:
            outcome = Outcome()
            batch = inbox.get()
            outcome.meter.lap("idle")
            filler = SlotFiller(ring.slot(batch.slot))
            _convert(job, files, batch, outcome, filler, ring.status(index))
            connection.send_bytes(pickle.dumps(outcome))
            for piece in filler.spilled:
                connection.send_bytes(piece)
    except ConvertError as error:
        failure = error
    except MemoryError:
        failure = ConvertError("a worker ran out of memory. Use fewer --workers.")
    except Exception:
        failure = ConvertError(f"a worker failed, which is a bug:\n{traceback.format_exc()}")
    connection.send_bytes(pickle.dumps(failure))


def _listen(connection: Any, inbox: queue.SimpleQueue[Any]) -> None:
    """The pipe closes when the parent dies. Then leave, even from a hung read or decode."""
    try:
        while True:
            inbox.put(pickle.loads(connection.recv_bytes()))
    finally:
        os._exit(0)


def _convert(
    job: Job, files: Root, batch: Batch, outcome: Outcome, filler: SlotFiller, status: memoryview
) -> None:
    meter, sums = outcome.meter, BatchSums()
    status[0] = batch.serial
    for index, row in enumerate(batch.rows):
        try:
            if index in batch.condemned:
                raise BadImageError(batch.condemned[index])
            data = files.read(row)
            meter.counts["bytes_read"] += len(data)
            meter.lap("read")
            status[1] = index + 1
            picture = cpu.picture(job, row, data, meter)
        except BadImageError as error:
            outcome.skips[index] = str(error)
            meter.lap("decode" if status[1] else "read")
        else:
            serialize(job, row, picture, filler.allocate)
            outcome.shapes.append(picture.shape)
            if job.mean is not None and picture.pixels is not None:
                sums.add(picture.pixels)
            meter.lap("serialize")
        finally:
            status[1] = 0
        outcome.handled += 1
        if filler.spilled:
            break
    outcome.sums_shape, outcome.squares = sums.store(filler.allocate), sums.squares
    outcome.sizes, outcome.in_slot = filler.sizes, len(filler.sizes) - len(filler.spilled)
