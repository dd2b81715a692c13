"""The JPEG kernel beside libjpeg-turbo on one thread, and whole jobs beside --baseline."""

import json
import subprocess
import sys

from benchmarks.harness import PEERS, TOP, Bench, peak_memory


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
    if bench.baseline is None:
        print("\nThe rest of the suite `kernel` needs --baseline.")
        return
    photos, large = bench.image_set(), bench.large_photos(max(4, bench.count // 40))
    for title, images, flag, wanted in [
        ("The main job", photos, "--resize=256", 1.4),
        ("--encoded, with no resize", photos, "--encoded", 1.7),
        ("12 megapixels to 256x256", large, "--resize=256", 1.5),
    ]:
        contenders = {
            "This checkout": bench.checkout(TOP, images, flag),
            "The baseline": bench.checkout(bench.baseline.resolve(), images, flag),
        }
        ours, before = bench.race(title, contenders, [images.root]).values()
        bench.target(f"{title}, beside the baseline", ours / before, wanted)
        memory = peak_memory(contenders["This checkout"].command)
        bench.target(f"{title}: peak memory", memory, 500, " MB", at_most=True)
        bench.clear()
