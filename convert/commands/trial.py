"""A test decode on one device. It has a process of its own, which a bad driver may bring down."""

import json
import os
import signal
import subprocess
import sys
from typing import Any

from convert.errors import ConvertError

_PATIENCE = 120
_TOLERANCE = 1.0


def try_device(name: str, gpu: int | None = None) -> dict[str, Any]:
    """Whether it `works`, with its mean `difference` from OpenCV or its `error`."""
    # Without -P, a convert.py in the current folder would be imported in our place.
    command = [sys.executable, "-P", "-m", __name__, name, *([] if gpu is None else [str(gpu)])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = {"device": name, "gpu": gpu, "difference": None, "error": None}
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_PATIENCE, env=environment
        )
    except subprocess.TimeoutExpired:
        result["error"] = f"it gave no answer in {_PATIENCE} s"
    else:
        if done.returncode < 0:
            result["error"] = f"it crashed ({signal.strsignal(-done.returncode)})"
        elif done.returncode:
            result["error"] = done.stderr.strip().rpartition("\n")[2] or "it failed"
        else:
            result |= json.loads(done.stdout.splitlines()[-1])
    return {**result, "works": result["error"] is None}


def _decode(name: str, gpu: int | None) -> dict[str, Any]:
    import cv2
    import numpy as np

    from convert.decode import cpu
    from convert.decode.base import Device
    from convert.decode.dali.decoder import DaliDecoder
    from convert.entries import Row
    from convert.job import Job
    from convert.picture import Picture
    from convert.stats import Metrics

    colours = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    file = cv2.imencode(".jpg", cv2.resize(colours, (500, 375)))[1]
    job, row, metrics = Job("", None, "unused", resize=256), Row(0, b"test.jpg", 0, 1), Metrics()
    if name == "cpu":
        picture = cpu.picture(job, row, file.tobytes(), metrics)
    else:
        decoder = DaliDecoder(job, Device(name, gpu, 2))
        (answer,) = decoder.pictures([(row, file.tobytes())], metrics)
        if metrics.counts["cpu_decoded"] or not isinstance(answer, Picture):
            raise ConvertError("DALI refused a sound JPEG")
        picture = answer
    reference = cv2.imdecode(file, cv2.IMREAD_COLOR)
    assert reference is not None
    assert picture.pixels is not None
    difference = float(cv2.absdiff(picture.pixels, cv2.resize(reference, (256, 256))).mean())
    wrong = f"its pixels are {difference:.1f} levels from OpenCV's"
    return {
        "difference": round(difference, 2),
        "error": wrong if difference >= _TOLERANCE else None,
    }


if __name__ == "__main__":
    try:
        print(json.dumps(_decode(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else None)))
    except ConvertError as error:
        sys.exit(str(error).removesuffix(" See convert doctor.").rstrip("."))
