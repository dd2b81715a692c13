"""Which device decodes a job's images, and how the workers share it."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from convert import text
from convert.errors import ConvertError
from convert.runtime import Runtime
from convert.system import gpu
from convert.system.gpu import Device, DeviceError, Gpu

# A shorter job cannot win back the time that starting DALI and timing it takes.
_FEWEST_IMAGES = 2000
_SHORTEST_SECONDS = 60
_SMALLEST_GAIN = 1.1  # Less is within the noise of so short a trial.
_BATCH_ROWS = 64
# Each worker needs a CUDA context, so a few share a GPU, and their threads fill the cores.
_WORKERS_PER_GPU = 4
_MEMORY_PER_WORKER = 2 << 30


class Pace(NamedTuple):
    """How fast a device converted a sample, with nothing written."""

    rate: float
    start_seconds: float = 0
    waits_for_source: bool = False


class Limits(NamedTuple):
    """The images a second that the storage allows, whatever decodes them."""

    output: float = math.inf
    first_pass: float = math.inf
    """Of a pass over the source that comes before any decoding."""


class Trial(Protocol):
    """Measures a job on a sample of its images."""

    def pace_on(self, device: str) -> Pace: ...

    def limits(self) -> Limits: ...


class Tasks(NamedTuple):
    """How many tasks like the timed one would run at once, on each kind of device."""

    cpu: float = 1
    gpu: float = 1


ONE_MACHINE = Tasks()


def check_device(device: str, gpus: Sequence[int] | None = None) -> None:
    """A device that was asked for works, or the job fails: nothing else stands in for it."""
    if device == "dali-cpu":
        if problem := gpu.dali_problem(gpu.dali_builds()):
            raise ConvertError(f"--device dali-cpu cannot work: {problem}")
    elif device == "gpu" or gpus is not None:
        asked = "--device gpu" if device == "gpu" else "--gpus"
        if problems := gpu.problems(gpu.driver(), gpu.dali_builds(), gpus):
            raise DeviceError(f"{asked} cannot work: " + "\nAlso, ".join(map(str, problems)))


def choose_device(
    runtime: Runtime, images: int, trial: Trial | None, tasks: Tasks = ONE_MACHINE
) -> tuple[str, str]:
    """The device and the reason for it, which is empty where there was nothing to choose.

    There is no `trial` if DALI would be given none of the images.
    """
    if runtime.device != "auto":
        return runtime.device, ""
    if not gpu.has_driver():
        return "cpu", ""
    if images < _FEWEST_IMAGES:
        return (
            "cpu",
            f"Using the CPU: starting a GPU would not pay for {text.count(images, 'image')}.",
        )
    if trial is None:
        return "cpu", "Using the CPU: a GPU decodes only JPEGs, and this job has none to decode."
    found = gpu.driver()
    if not found or not (found.gpus or found.error):
        return "cpu", ""
    if problems := gpu.problems(found, gpu.dali_builds(), runtime.gpus):
        return "cpu", f"Using the CPU: {problems[0]}"
    return race("gpu", images, trial, tasks)


def race(rival: str, images: int, trial: Trial, tasks: Tasks = ONE_MACHINE) -> tuple[str, str]:
    """The CPU, unless the whole job would clearly end sooner on `rival`."""
    title, cpu = "the GPU" if rival == "gpu" else rival, trial.pace_on("cpu")
    cpu_rate = cpu.rate * tasks.cpu
    if images < cpu_rate * _SHORTEST_SECONDS:
        return "cpu", (
            f"Using the CPU: at {cpu_rate:,.0f} images/s it needs "
            f"{text.duration(images / cpu_rate)}, so starting {title} would not pay."
        )
    limits = trial.limits()
    output = limits.output * tasks.gpu  # At best: they may share one disk.
    if output < cpu_rate * _SMALLEST_GAIN:
        return "cpu", (
            f"Using the CPU: it decodes {cpu_rate:,.0f} images/s, and the disk of OUT takes only "
            f"{output:,.0f}."
        )
    try:
        other = trial.pace_on(rival)
    except ConvertError as error:
        return "cpu", f"Using the CPU, since {title} failed: {' '.join(str(error).split())}"
    rival_rate, reading = other.rate * tasks.gpu, images / limits.first_pass
    on_cpu = reading + cpu.start_seconds + images / cpu_rate
    on_rival = reading + other.start_seconds + images / min(rival_rate, output)
    if on_cpu > on_rival * _SMALLEST_GAIN:
        return rival, (
            f"Using {title}: {rival_rate:,.0f} images/s on a sample, the CPU {cpu_rate:,.0f}. "
            f"The job should take {text.duration(on_rival)} instead of {text.duration(on_cpu)}."
        )
    if other.waits_for_source or reading > on_cpu / 2:
        return "cpu", f"Using the CPU: reading ROOT is the limit, so {title} would gain little."
    rates = f"{cpu_rate:,.0f} images/s on a sample, {title} {rival_rate:,.0f}"
    if rival_rate > cpu_rate:
        rates += ", which gains too little"
    return "cpu", f"Using the CPU: {rates}."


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
