"""one_thread.py FOLDER: microseconds for each JPEG that the kernel takes, as JSON.

Both sides are the workers' own decoders, in batches as they get them, taking turns.
"""

import json
import statistics
import sys
import time
from collections import deque
from pathlib import Path

import cv2

from convert import formats
from convert.decode.base import Decoder
from convert.decode.cpu import CpuDecoder
from convert.decode.kernel import library
from convert.decode.kernel.decoder import KernelDecoder
from convert.entries import Row
from convert.job import Job
from convert.stats import Metrics
from convert.system import resources

_BATCH, _TURNS = 32, 7


def microseconds(decoder: Decoder, items: list[tuple[Row, bytes]]) -> float:
    started = time.perf_counter()
    for at in range(0, len(items), _BATCH):
        deque(decoder.pictures(items[at : at + _BATCH], Metrics()), maxlen=0)
    return (time.perf_counter() - started) / len(items) * 1e6


def main(folder: Path) -> None:
    cv2.setNumThreads(1)
    resources.tune_memory()
    if not (kernel := library.load()):
        sys.exit(f"The kernel is not in use: {library.why_not()}")
    files = [path.read_bytes() for path in sorted(folder.iterdir())]
    items = [(Row(0, b"a.jpg", 0, 1), data) for data in files if kernel.read_header(data)]
    found = {}
    jobs = {
        "decode": Job("", None, "out", resize=256, fit="squash", resample="linear"),
        "check": Job("", None, "out", encoded=True, keep_metadata=True),
    }
    for work, job in jobs.items():
        policy = formats.get(job.to).image_policy(job)
        sides: list[Decoder] = [KernelDecoder(policy, kernel), CpuDecoder(policy)]
        turns = [[microseconds(side, items) for side in sides] for _ in range(_TURNS)]
        found[work] = list(map(statistics.median, zip(*turns, strict=True)))
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
