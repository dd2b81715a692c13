"""What only shows in a long run: a list of Places2's length, a million records, checkpoints."""

import json
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import CONVERT, Bench, memory, timed

_PLACES2, _TINY = 8_097_967, 1_000_000
_OFTEN = 20


def run(bench: Bench) -> None:
    _places2(bench)
    _tiny_images(bench)
    _checkpoints(bench)


def _places2(bench: Bench) -> None:
    """The lines are as long as Places2's, and name 365 files over and over."""
    root, list_file = bench.folder / "places", bench.folder / "places.txt"
    names = [f"/{chr(97 + n % 26)}/category_{n:04d}/00000001.jpg" for n in range(365)]
    for number, name in enumerate(names):
        (path := Path(f"{root}{name}")).parent.mkdir(parents=True)
        path.write_bytes(bench.photos[number % len(bench.photos)].read_bytes())
    with open(list_file, "w") as file:
        for label, name in enumerate(names):
            file.write(f"{name} {label}\n" * len(range(label, _PLACES2, 365)))
    store, peak = Path(f"{bench.out}.partial/work/00000/0/store/data.mdb"), 0

    def watch(process: psutil.Process) -> bool:
        nonlocal peak
        peak = max(peak, memory(process), _high_water(process))
        return not store.exists() or store.stat().st_size < 200_000

    flags = ("--resize=256", "--shuffle", "--nocheck-space", "--device=cpu")
    bench.prepare([list_file])
    seconds = timed((*CONVERT, "imageset", *flags, root, list_file, bench.out), watch)
    bench.clear()
    bench.target(f"First record of {_PLACES2:,}, shuffled", seconds, 15, " s", at_most=True)
    bench.target("Peak memory until then", peak / 1e6, 1000, " MB", at_most=True)


def _high_water(process: psutil.Process) -> int:
    """A peak between two looks would otherwise be missed."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def _tiny_images(bench: Bench) -> None:
    root, list_file = bench.tiny_images(), bench.folder / "tiny.txt"
    report = bench.folder / "tiny.json"
    list_file.write_text("".join(f"{n % 1000}.jpg {n % 10}\n" for n in range(_TINY)))
    flags = ("--resize=8", "--shuffle", "--device=cpu", f"--report={report}")
    bench.prepare([root])
    timed((*CONVERT, "imageset", *flags, root, list_file, bench.out))
    bench.clear()
    points = json.loads(report.read_text())["throughput"]
    ends = np.array([0, *(point["seconds"] for point in points)])
    done = np.cumsum([0, *(np.diff(ends) * [point["images_per_second"] for point in points])])
    # From the first point with records on, or the workers' start would slow the first tenth.
    start = done[done > 0][0]
    marks = np.interp([start, start + _TINY / 10, done[-1] - _TINY / 10, done[-1]], done, ends)
    first, last = _TINY / 10 / np.diff(marks)[::2]
    print(f"\n{_TINY:,} tiny images: {first:,.0f}/s in the first tenth, {last:,.0f}/s in the last")
    bench.target("The last tenth of a million images, of the first", last / first, 0.9, "%")


def _checkpoints(bench: Bench) -> None:
    """Their cost is far below the noise, so this takes many more of them, and divides."""
    images = bench.image_set()
    contenders = {
        "No checkpoints by the clock": bench.ours(images, "--checkpoint-seconds=1e9"),
        f"{_OFTEN} times the usual": bench.ours(images, f"--checkpoint-seconds={10 / _OFTEN}"),
    }
    without, often = bench.race("Checkpoints", contenders, [images.root]).values()
    cost = (without / often - 1) / _OFTEN
    bench.target("The cost of checkpoints at the usual rate", cost, 0.03, "%", at_most=True)
