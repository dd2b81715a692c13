"""The CPU path on 2, 4, 8 and all cores. Give it a --work folder in memory, such as /dev/shm."""

import sys

from benchmarks.harness import CONVERT, PEERS, Bench, Contender, on_cores
from convert.system import resources


def run(bench: Bench) -> None:
    """Each run has --count images for every two cores, so all take about as long."""
    photos, every = bench.image_set(min(bench.count, 10_000)), resources.usable_cores()
    counts, contenders = sorted({*(n for n in (2, 4, 8) if n < every), every}), {}
    for cores in counts:
        images = bench.relisted(photos, bench.count * cores // 2)
        flags = "--device=cpu", "--to=webdataset", "--resize=256"
        ours = *CONVERT, "imageset", *flags, *images.paths, bench.out
        decoding = sys.executable, PEERS / "decode_only.py", str(cores), *images.paths
        for name, command in ("convert", ours), ("libjpeg-turbo decoding only", decoding):
            contenders[f"{name}, {cores} cores"] = Contender(
                (*on_cores(cores), *command), images.images
            )
    rates = bench.race("Photos to WebDataset, --resize 256", contenders, [photos.root])
    each = [rates[f"convert, {cores} cores"] / cores for cores in counts]
    if every > 2:
        bench.target(f"On {every} cores, of linear from 2", each[-1] / each[0], 0.85, "%")
