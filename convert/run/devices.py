"""Which device decodes a job's images, and how the workers share it."""

from collections.abc import Callable, Sequence

from convert import text
from convert.errors import ConvertError
from convert.job import Job
from convert.system import gpu, resources
from convert.system.gpu import Device

# A shorter job cannot win back the time that starting DALI and timing it takes.
_FEWEST_IMAGES = 2000
_SHORTEST_SECONDS = 60
_BATCH_ROWS = {"gpu": 64, "dali-cpu": 16}
# Workers overlap one another's reading and serializing, but each needs a CUDA context.
_WORKERS_PER_GPU = 4
_MEMORY_PER_WORKER = 2 << 30


def check_device(device: str, gpus: Sequence[int] | None = None) -> None:
    """A device that was asked for works, or the job fails: nothing else stands in for it."""
    if device == "dali-cpu":
        if problem := gpu.dali_problem(gpu.driver(), gpu.dali_builds()):
            raise ConvertError(f"--device dali-cpu cannot work: {problem}")
    elif device == "gpu" or gpus is not None:
        asked = "--device gpu" if device == "gpu" else "--gpus"
        if problems := gpu.problems(gpu.driver(), gpu.dali_builds(), gpus):
            raise ConvertError(f"{asked} cannot work: " + "\nAlso, ".join(map(str, problems)))


def choose_device(job: Job, images: int, rate_of: Callable[[str], float]) -> tuple[str, str]:
    """The device and the reason for it, which is empty where there was nothing to choose."""
    if job.device != "auto":
        return job.device, ""
    found = gpu.driver() if images >= _FEWEST_IMAGES else None
    if found is None:
        small = f"Using the CPU: starting a GPU would not pay for {text.count(images, 'image')}."
        return "cpu", small if gpu.has_driver() else ""
    if not found.gpus and not found.error:
        return "cpu", ""
    if problems := gpu.problems(found, gpu.dali_builds(), job.gpus):
        return "cpu", f"Using the CPU: {problems[0]}"
    return race("gpu", images, rate_of)


def race(rival: str, images: int, rate_of: Callable[[str], float]) -> tuple[str, str]:
    """The CPU or `rival`, whichever converts a sample faster."""
    title = "the GPU" if rival == "gpu" else rival
    ours = rate_of("cpu")
    if images < ours * _SHORTEST_SECONDS:
        return "cpu", (
            f"Using the CPU: at {ours:,.0f} images/s it needs {text.duration(images / ours)}, "
            f"so starting {title} would not pay."
        )
    try:
        theirs = rate_of(rival)
    except ConvertError as error:
        return "cpu", f"Using the CPU, since {title} failed: {' '.join(str(error).split())}"
    if theirs > ours:
        return rival, f"Using {title}: {theirs:,.0f} images/s on a sample, the CPU {ours:,.0f}."
    return "cpu", f"Using the CPU: {ours:,.0f} images/s on a sample, {title} {theirs:,.0f}."


def devices_for(job: Job, name: str, workers: int) -> list[Device]:
    """One for each worker process. Every GPU gets a worker, and DALI's threads fill the cores."""
    if name == "cpu":
        return [Device(name)] * workers
    if name == "dali-cpu":
        return [Device(name, None, _BATCH_ROWS[name], warns=True)] * workers
    check_device(name, job.gpus)
    found = gpu.driver()
    assert found
    numbers = list(dict.fromkeys(job.gpus or (0,)))
    if job.workers is None:
        room = min(found.gpus[number].memory for number in numbers) // _MEMORY_PER_WORKER
        workers = min(workers, len(numbers) * min(room, _WORKERS_PER_GPU))
    workers = max(workers, len(numbers))
    threads = max(1, resources.usable_cores() // workers)
    return [
        Device(name, numbers[index % len(numbers)], _BATCH_ROWS[name], threads)
        for index in range(workers)
    ]
