"""The JPEG kernel beside libjpeg-turbo on one thread."""

import json
import subprocess
import sys

from benchmarks.harness import PEERS, Bench


def run(bench: Bench) -> None:
    sources = {
        "ImageNet": bench.image_set(200).root / "0000",
        "Places-like, large": bench.like_places(square=False)[0].parent,
        "Places-like, small": bench.like_places(square=True)[0].parent,
    }
    print("\nOne thread\n\n| Source | Work | Kernel, µs | libjpeg-turbo and OpenCV, µs | Ratio |")
    print("|---|---|---|---|---|")
    for name, folder in sources.items():
        command = [sys.executable, str(PEERS / "one_thread.py"), str(folder)]
        for work, (ours, theirs) in json.loads(subprocess.check_output(command)).items():
            print(f"| {name} | {work} | {ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f}x |")
            if "small" not in name:
                wanted = {"decode": 1.6, "check": 2.3}[work]
                bench.target(f"{name}: {work}, one thread", theirs / ours, wanted)
