"""What the GPU path costs the host, with DALI's `run()` replaced. It is no figure for a GPU."""

import statistics
import subprocess

from benchmarks.harness import ONE_THREAD, PEERS, Bench


def run(bench: Bench) -> None:
    if bench.baseline is None:
        print("\nThe suite `host` needs --baseline: a checkout of 050e7b5.")
        return
    release, images = bench.cpu_time(bench.baseline)[1], bench.image_set()
    print(
        "\nThe host's own cost of the GPU path, with a stand-in for DALI's run(). No GPU is used."
    )
    print("\n| Path | CPU microseconds an image, all processes |\n|---|---|")
    print(f"| The baseline's CPU path | {release:,.0f} |")
    for name, check, wanted in (("with the check", "1", 0.30), ("--nocheck-jpegs", "", 0.12)):
        runs = []
        for _ in range(bench.repeats):
            bench.prepare([images.root])
            command = *ONE_THREAD, PEERS / "ready_pixels.py", *images.paths, bench.out, check
            runs.append(float(subprocess.check_output(command)) * 1e6 / images.images)
        cost = statistics.median(runs)
        print(f"| Host alone, {name}, without DALI's start | {cost:,.0f} |")
        title = f"The host's cost {name}, of the baseline's CPU path"
        bench.target(title, cost / release, wanted, "%", at_most=True)
    bench.clear()
