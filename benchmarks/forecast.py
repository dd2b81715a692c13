"""What a run says of itself: a dry run's accuracy, and the cost of measuring."""

import json
import pickle
import timeit

from benchmarks.harness import Bench, timed
from convert.metrics import WORKER_STAGES, Metrics
from convert.system import disk, resources


def run(bench: Bench) -> None:
    images, report = bench.minute_long(), bench.folder / "forecast.json"
    tar = bench.tar(images)
    jobs = {
        "raw records from a tar": (images._replace(root=tar), ()),
        "raw records": (images, ()),
        "JPEG records": (images, ("--encode_type=jpg",)),
    }
    for name, (source, flags) in jobs.items():
        bench.prepare([source.root])
        timed(bench.ours(source, *flags, "--dry-run", f"--report={report}").command)
        said = json.loads(report.read_text())
        seconds, size = timed(bench.ours(source, *flags).command), disk.used_bytes(bench.out)
        print(f"\nA run to {name} took {seconds:.0f} s; {said['seconds']:.0f} s was predicted")
        errors = abs(said["seconds"] / seconds - 1), abs(said["output_bytes"] / size - 1)
        bench.target(f"A dry run's error in time, {name}", errors[0], 0.25, "%", True)
        bench.target(f"A dry run's error in size, {name}", errors[1], 0.05, "%", True)
    bench.clear()
    each = seconds * resources.usable_cores() / images.images
    metering = timeit.timeit(_meter_a_batch, number=1000) / 1000 / 16
    bench.target("The meters' calls, of an image's time", metering / each, 0.02, "%", at_most=True)


def _meter_a_batch() -> None:
    """The calls that 16 images cause. They cannot be switched off, so they are timed alone."""
    metrics, total = Metrics(), Metrics()
    for _ in range(16):
        for _ in WORKER_STAGES:
            metrics.seconds.decode += metrics.lap()
        metrics.counts.bytes_decoded += 1
        metrics.source_read(100_000, 1e-4)
    for _ in range(2):
        total.add(pickle.loads(pickle.dumps(metrics)))
