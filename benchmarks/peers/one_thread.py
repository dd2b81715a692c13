"""one_thread.py FOLDER: microseconds for each JPEG that the kernel takes, as JSON.

Both sides are the workers' own decoders, in batches as they get them, taking turns.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import cv2

from convert import formats
from convert.decode.base import Decoder, Work
from convert.decode.cpu import CpuDecoder
from convert.decode.encode import picture_of
from convert.decode.kernel import library
from convert.decode.kernel.decoder import KernelDecoder
from convert.metrics import Metrics
from convert.settings import ImagePolicy
from convert.system import resources
from convert.workers import stages

_BATCH, _TURNS = 32, 7


def microseconds(decoder: Decoder, items: list[stages.File]) -> float:
    started = time.perf_counter()
    for at in range(0, len(items), _BATCH):
        metrics = Metrics()
        planned = stages.plan(items[at : at + _BATCH], decoder, metrics)
        for image in stages.decode(planned, decoder, metrics):
            assert isinstance(image, Work)
            picture_of(image)
    return (time.perf_counter() - started) / len(items) * 1e6


def main(folder: Path) -> None:
    cv2.setNumThreads(1)
    resources.tune_memory()
    if not (kernel := library.load()):
        sys.exit(f"The kernel is not in use: {library.why_not()}")
    files = [path.read_bytes() for path in sorted(folder.iterdir())]
    found = {}
    policies = {
        "decode": ImagePolicy(resize=(256, 256), fit="squash", resample="linear"),
        "check": ImagePolicy(encoded=True, keep_metadata=True),
    }
    sides: list[Decoder] = [KernelDecoder(kernel), CpuDecoder()]
    for work, asked in policies.items():
        policy = formats.get("lmdb").image_policy(asked)
        items = [stages.File(policy, b"a.jpg", data) for data in files if kernel.read_header(data)]
        turns = [[microseconds(side, items) for side in sides] for _ in range(_TURNS)]
        found[work] = list(map(statistics.median, zip(*turns, strict=True)))
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
