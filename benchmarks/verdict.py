"""Whether a run names the limit that was set for it, and its advice gains what it promises."""

import json
import os
import re
import shutil
import sys
from typing import Any

from benchmarks.harness import CONVERT, Bench, Command, ImageSet, slow_writes, slowdisk, timed
from convert.text import parse_size

Report = dict[str, Any]


def run(bench: Bench) -> None:
    images = bench.image_set(600)
    print("\n| Limit | Promised | Gained |\n|---|---|---|")

    network = slowdisk("network", images.root)
    before = _report(bench, images, network, "read-latency", "--workers=1", "--readers=1")
    _compare(bench, "One reader", before, _report(bench, images, network, None, "--workers=1"))

    spinning = slowdisk("spinning", images.root)
    before = _report(bench, images, spinning, "read-latency", "--read-order=list")
    after = _report(bench, images, spinning, None, "--read-order=disk")
    _compare(bench, "Slow seeks", before, after)

    large = _padded(bench)
    spinning = slowdisk("spinning", large.root)
    before = _report(bench, large, spinning, "read-bandwidth", "--read-order=disk")
    faster = *spinning, "env", f"SLOWDISK_MODEL=8 20000 0.1 {_advised_rate(before) / 1e6}"
    _compare(bench, "Bandwidth", before, _report(bench, large, faster, None, "--read-order=disk"))

    for disk, rate, order in (("OUT", 1.5e6, "list"), ("--scratch", 1e7, "disk")):
        flag = f"--read-order={order}"
        before = _report(bench, images, slow_writes(bench.folder, rate), "write", flag)
        after = _report(bench, images, slow_writes(bench.folder, _advised_rate(before)), None, flag)
        _compare(bench, f"A slow disk for {disk}", before, after)

    _cores(bench, bench.relisted(images, 4000))


def _cores(bench: Bench, images: ImageSet) -> None:
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))]
    one, two = (("taskset", "--cpu-list", ",".join(cores[:count])) for count in (1, 2))
    if len(cores) > 1:
        before = _report(bench, images, two, "decode", "--workers=1")
        _compare(bench, "One worker", before, _report(bench, images, two, None, "--workers=2"))
    # Waiting for a core must not be taken for slow storage.
    share = _report(bench, images, one, "decode", "--workers=12")["stages"]["read"]["share"]
    bench.target("Time put down to reading, with 12 workers on one core", share, 0.1, "%", True)


def _report(
    bench: Bench, images: ImageSet, prefix: Command, limit: str | None, *flags: str
) -> Report:
    """Ends the benchmarks if the run does not name `limit`."""
    path = bench.folder / "verdict.json"
    words = "imageset", "--device=cpu", "--resize=64", "--shuffle", f"--report={path}", *flags
    bench.prepare([images.root])
    timed((*prefix, *CONVERT, *words, *images.paths, bench.out))
    bench.clear()
    report: Report = json.loads(path.read_text())
    if limit not in (None, report["bottleneck"]):
        sys.exit(f"The limit was {limit}, but the verdict is: {report['verdict']}")
    return report


def _advised_rate(report: Report) -> int:
    sizes = re.findall(r"that (?:gives|takes) (.*?)/s", report["verdict"])
    return (parse_size(sizes[0]) if sizes else 0) or sys.exit(f"No rate in: {report['verdict']}")


def _compare(bench: Bench, limit: str, before: Report, after: Report) -> None:
    promised = before["gain"]
    gained = before["throughput"][-1]["seconds"] / after["throughput"][-1]["seconds"]
    print(f"| {limit} | {promised:.1f}x | {gained:.1f}x |", flush=True)
    error = max(promised / gained, gained / promised)
    bench.target(f"{limit}: the error of the promised gain", error, 2, at_most=True)
    bench.target(f"{limit}: the gain", gained, 1)


def _padded(bench: Bench) -> ImageSet:
    """Files of 1 to 4 MB that are quick to decode."""
    images = bench.image_set(100)
    root = shutil.copytree(images.root, bench.folder / "padded")
    for number, path in enumerate(sorted(root.rglob("*.jpg"))):
        os.truncate(path, max(path.stat().st_size, (1 + number % 4) * 1_000_000))
    return images._replace(root=root)
