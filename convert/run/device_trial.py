"""Timing a job's sample on each device, for --device auto."""

import contextlib
import math
import mmap
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from convert.decode.dali.request import takes_any
from convert.metrics import Metrics
from convert.paths import is_url
from convert.run.devices import ONE_MACHINE, Limits, Pace, Tasks, choose_device
from convert.run.sample import IMAGES, Sample
from convert.system import disk, gpu
from convert.system.appender import Appender

_WARM_UP_SECONDS, _TIMED_SECONDS = 0.7, 1.5
_TRIAL_IMAGES = 1_000_000  # More than a trial has time for.
_WRITE_SECONDS, _MOST_WRITTEN = 1, 1 << 30


def best_device(sample: Sample, images: int, tasks: Tasks = ONE_MACHINE) -> tuple[str, str]:
    """The device for a job of `images` images like the sample's, and the reason."""
    runtime, policy = sample.settings.runtime, sample.settings.schema.policy
    has_work = runtime.device == "auto" and gpu.has_driver() and takes_any(policy, sample.entries)
    return choose_device(runtime, images, DeviceTrial(sample) if has_work else None, tasks)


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
                    spent.add(batch.metrics)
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
