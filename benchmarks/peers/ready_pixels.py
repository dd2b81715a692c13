"""ready_pixels.py ROOT LIST OUT CHECK: the main job's CPU seconds if DALI's `run()` is free.

`dali-cpu` has a GPU's workers, threads and batches, so all else is as it would be there, but for
the driver's copy to pinned memory. Importing and starting DALI is left out, as other imports are.
"""

import importlib
import mmap
import os
import sys
import time
from functools import cache
from typing import Any

import numpy as np

from convert import Job, convert_imageset
from convert.decode.base import Decoder
from convert.settings import ImagePolicy
from convert.system.gpu import Device
from convert.workers import worker

_open_decoder = worker.open_decoder
_start_seconds = np.frombuffer(mmap.mmap(-1, 4096), np.float64)  # Shared with the workers.


def open_stand_in(policy: ImagePolicy, device: Device) -> Decoder:
    started = time.process_time()
    dali: Any = importlib.import_module("nvidia.dali")
    pixels = np.random.default_rng(0).integers(0, 256, (device.batch_rows or 1, 3, 256, 256), "u1")
    ready = cache(lambda count: (dali.tensors.TensorListCPU(pixels[:count]),))
    dali.Pipeline.run = lambda _, files, **inputs: ready(len(files))
    decoder = _open_decoder(policy, device)
    _start_seconds[os.getpid() % len(_start_seconds)] = time.process_time() - started
    return decoder


if __name__ == "__main__":
    root, list_file, out, check = sys.argv[1:]
    worker.open_decoder = open_stand_in  # The workers are forked, and keep this.
    job = Job(
        root, list_file, out, resize=256, shuffle=True, device="dali-cpu", check_jpegs=bool(check)
    )
    started = time.process_time()
    convert_imageset(job)
    if not _start_seconds.any():
        sys.exit("The workers were not forked, so they ran the real DALI.")
    workers = os.times().children_user + os.times().children_system - _start_seconds.sum()
    print(time.process_time() - started + workers)
