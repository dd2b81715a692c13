"""The pool of workers for a conversion: how many it has, and on which devices."""

import math
from collections.abc import Sequence
from pathlib import Path

from convert.decode.dali.request import takes_any
from convert.errors import ConvertError, log
from convert.run.resolve import Conversion
from convert.system import gpu, resources
from convert.system.gpu import Device, DeviceError, Gpu
from convert.workers.batch import Locator, Setup
from convert.workers.pool import Pool

_WORKERS_PER_WRITER = 4  # More writers hide the pauses at a checkpoint and at a shard's end.
_MOST_WRITERS = 32
_FILES_PER_WORKER, _FILES_PER_WRITER, _FILES_SPARE = 3, 11, 12
_BATCH_ROWS = 64
# Each worker needs a CUDA context, so a few share a GPU, and their threads fill the cores.
_WORKERS_PER_GPU = 4
_MEMORY_PER_WORKER = 2 << 30


def open_pool(
    conversion: Conversion,
    device: str,
    locator: Locator,
    shards: int = 1,
    hashes: Path | None = None,
    only_hashes: bool = False,
    only_types: bool = False,
) -> Pool:
    settings, entries, root = conversion
    runtime, workers = settings.runtime, choose_workers(settings.runtime.workers)
    sharding = settings.sharding  # Only the splits that we draw give up copies to later ones.
    setup = Setup(
        root=root,
        format=settings.format,
        schema=settings.schema,
        readers=runtime.readers,
        image_timeout=runtime.image_timeout,
        needs_dali=device != "cpu" and takes_any(settings.schema.policy, entries),
        splits=tuple(sharding.split or ())[
            : len(sharding.divides_train or sharding.split or ()) + 1
        ],
        hashes=hashes,
        only_hashes=only_hashes,
        transform=settings.transform,
        only_types=only_types,
    )
    devices = devices_for(device, runtime.gpus, workers)
    return Pool(setup, devices, locator, choose_writers(workers, shards))


def choose_workers(asked: int | None) -> int:
    wanted = asked or resources.usable_cores()
    needed = wanted * _FILES_PER_WORKER + choose_writers(wanted) * _FILES_PER_WRITER + _FILES_SPARE
    spare = resources.spare_files(needed + 4096)
    if spare >= needed:
        return wanted
    workers = max(1, (spare - _FILES_SPARE - 2 * _FILES_PER_WRITER) // (_FILES_PER_WORKER + 2))
    if workers < wanted:
        log.warning(f"the open-file limit (ulimit -n) allows {workers} of {wanted} workers.")
    return min(workers, wanted)


def choose_writers(workers: int | None, shards: int = _MOST_WRITERS) -> int:
    workers = workers or resources.usable_cores()
    wanted = max(2, math.ceil(workers / _WORKERS_PER_WRITER))
    return max(1, min(wanted, workers, shards, _MOST_WRITERS))


def cores_per_task(cores: int, shards_per_node: int) -> int:
    """A task has one writer, so a large node runs several, if there are shards enough."""
    return cores // max(1, min(shards_per_node, cores // _WORKERS_PER_WRITER))


def check_device(device: str, gpus: Sequence[int] | None = None) -> None:
    """A device that was asked for works, or the job fails: nothing else stands in for it."""
    if device == "dali-cpu":
        if problem := gpu.dali_problem(gpu.dali_builds()):
            raise ConvertError(f"--device dali-cpu cannot work: {problem}")
    elif device == "gpu" or gpus is not None:
        asked = "--device gpu" if device == "gpu" else "--gpus"
        if problems := gpu.problems(gpu.driver(), gpu.dali_builds(), gpus):
            raise DeviceError(f"{asked} cannot work: " + "\nAlso, ".join(map(str, problems)))


def devices_for(name: str, gpus: Sequence[int] | None, cores: int) -> list[Device]:
    """One for each worker process. Every GPU gets a worker, and their threads fill the cores."""
    if name == "cpu":
        return [Device(name)] * cores
    places: Sequence[int | None] = [None] * min(cores, _WORKERS_PER_GPU)
    if name == "gpu":
        check_device(name, gpus)
        found = gpu.driver()
        assert found
        room = {number: _workers_that_fit(found.gpus[number]) for number in gpus or (0,)}
        in_turn = [n for turn in range(_WORKERS_PER_GPU) for n in room if turn < room[n]]
        places = in_turn[: max(cores, len(room))]
    return [
        Device(name, place, _BATCH_ROWS, max(1, (cores + index) // len(places)))
        for index, place in enumerate(places)
    ]


def _workers_that_fit(card: Gpu) -> int:
    """Another program may hold most of its memory."""
    return 1 if card.exclusive else max(1, card.free // _MEMORY_PER_WORKER)
