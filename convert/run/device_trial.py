"""Settling --device auto, by timing a job's sample on the CPU and on a GPU."""

import contextlib
import math
import mmap
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convert import text
from convert.decode.dali.request import takes_any
from convert.errors import ConvertError
from convert.metrics import Metrics
from convert.paths import is_url
from convert.run.sample import IMAGES, Sample
from convert.system import disk, gpu
from convert.system.appender import Appender

# A shorter job cannot win back the time that starting DALI and timing it takes.
_FEWEST_IMAGES = 2000
_SHORTEST_SECONDS = 60
_SMALLEST_GAIN = 1.1  # Less is within the noise of so short a trial.
_WARM_UP_SECONDS, _TIMED_SECONDS = 0.7, 1.5
_TRIAL_IMAGES = 1_000_000  # More than a trial has time for.
_WRITE_SECONDS, _MOST_WRITTEN = 1, 1 << 30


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


class Tasks(NamedTuple):
    """How many tasks like the timed one would run at once, on each kind of device."""

    cpu: float = 1
    gpu: float = 1


ONE_MACHINE = Tasks()


class DeviceTrial:
    """Measures the devices and the storage with a sample."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample

    def pace_on(self, device: str) -> Pace:
        """Timed after a warm-up. If the job will read its files at random, so does the trial."""
        sample = self._sample
        order = sample.entries.spread(IMAGES)
        if sample.read_order == "list" and not sample.stand_ins:
            # Unseeded, so that a trial does not find the last one's files in the page cache.
            order = np.random.default_rng().integers(
                len(sample.entries), size=_TRIAL_IMAGES, dtype=np.uint32
            )
        seen, timed, spent = 0, 0, Metrics()
        began = first_batch = timed_from = warm_at = time.monotonic()
        with contextlib.closing(sample.convert(device, np.resize(order, _TRIAL_IMAGES))) as run:
            for batch in run:
                now, images = time.monotonic(), len(batch.rows) + len(batch.skips)
                if not seen:
                    first_batch = now
                if seen < min(IMAGES, len(sample.entries)):  # The first round comes from the disk.
                    seen += images
                    timed_from, warm_at = now, now + _WARM_UP_SECONDS
                elif timed_from < warm_at:
                    timed_from = now
                else:
                    timed += images
                    spent.add(batch.outcome.metrics)
                    if now - timed_from >= _TIMED_SECONDS:
                        break
        return Pace(
            rate=max(1, timed) / max(now - timed_from, 1e-3),
            start_seconds=first_batch - began,
            waits_for_source=spent.seconds.read > spent.seconds.decode / 2,
        )

    def limits(self) -> Limits:
        sample, out = self._sample, self._sample.settings.options["out"]
        output = first_pass = math.inf
        if not is_url(out) and sample.bytes_each:
            beside = disk.nearest_existing(Path(os.path.realpath(out)).parent)
            output = _write_rate(beside) / sample.bytes_each
        if sample.read_order == "archive":
            first_pass = sample.archive_rate
        elif sample.read_order == "disk":
            first_pass = sample.profile.disk_rate or math.inf
        return Limits(output, first_pass)


def best_device(sample: Sample, images: int, tasks: Tasks = ONE_MACHINE) -> tuple[str, str]:
    """For a job of `images` images like the sample's, with the reason if there was a choice."""
    if not gpu.has_driver():
        return "cpu", ""
    if images < _FEWEST_IMAGES:
        count = text.count(images, "image")
        return "cpu", f"Using the CPU: starting a GPU would not pay for {count}."
    if not takes_any(sample.settings.schema.policy, sample.entries):
        return "cpu", "Using the CPU: a GPU decodes only JPEGs, and this job has none to decode."
    found = gpu.driver()
    if not found or not (found.gpus or found.error):
        return "cpu", ""
    if problems := gpu.problems(found, gpu.dali_builds(), sample.settings.runtime.gpus):
        return "cpu", f"Using the CPU: {problems[0]}"
    return race(images, DeviceTrial(sample), tasks)


def race(images: int, trial: DeviceTrial, tasks: Tasks = ONE_MACHINE) -> tuple[str, str]:
    """The CPU, unless the whole job would clearly end sooner on the GPU."""
    cpu = trial.pace_on("cpu")
    cpu_rate = cpu.rate * tasks.cpu
    if images < cpu_rate * _SHORTEST_SECONDS:
        return "cpu", (
            f"Using the CPU: at {cpu_rate:,.0f} images/s it needs "
            f"{text.duration(images / cpu_rate)}, so starting the GPU would not pay."
        )
    limits = trial.limits()
    output = limits.output * tasks.gpu  # At best: they may share one disk.
    if output < cpu_rate * _SMALLEST_GAIN:
        return "cpu", (
            f"Using the CPU: it decodes {cpu_rate:,.0f} images/s, and the disk of OUT takes only "
            f"{output:,.0f}."
        )
    try:
        other = trial.pace_on("gpu")
    except ConvertError as error:
        return "cpu", f"Using the CPU, since the GPU failed: {' '.join(str(error).split())}"
    gpu_rate, reading = other.rate * tasks.gpu, images / limits.first_pass
    on_cpu = reading + cpu.start_seconds + images / cpu_rate
    on_gpu = reading + other.start_seconds + images / min(gpu_rate, output)
    if on_cpu > on_gpu * _SMALLEST_GAIN:
        return "gpu", (
            f"Using the GPU: {gpu_rate:,.0f} images/s on a sample, the CPU {cpu_rate:,.0f}. "
            f"The job should take {text.duration(on_gpu)} instead of {text.duration(on_cpu)}."
        )
    if other.waits_for_source or reading > on_cpu / 2:
        return "cpu", "Using the CPU: reading ROOT is the limit, so the GPU would gain little."
    rates = f"{cpu_rate:,.0f} images/s on a sample, the GPU {gpu_rate:,.0f}"
    if gpu_rate > cpu_rate:
        rates += ", which gains too little"
    return "cpu", f"Using the CPU: {rates}."


def _write_rate(folder: Path) -> float:
    """The bytes a second that a store's file would take there."""
    piece = memoryview(mmap.mmap(-1, 8 << 20))
    piece[:] = os.urandom(len(piece))  # Some file systems compress.
    most = min(_MOST_WRITTEN, disk.free_bytes(folder) // 2)
    try:
        with (
            tempfile.TemporaryDirectory(prefix=".convert-trial-", dir=folder) as trial,
            contextlib.closing(Appender(Path(trial, "file"), 0)) as file,
        ):
            started = time.monotonic()
            while file.size < most and time.monotonic() - started < _WRITE_SECONDS:
                file.write([piece])
            file.sync()
            return file.size / (time.monotonic() - started) or math.inf
    except OSError:  # If the job meets this too, it will say so.
        return math.inf
