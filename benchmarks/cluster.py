"""A Ray cluster of two nodes on this machine, beside a local run on the same cores."""

import contextlib
import tempfile
from pathlib import Path

from benchmarks.harness import Bench
from benchmarks.local_ray import ADDRESS, LocalRay, loopback_only
from convert.system import resources


def run(bench: Bench) -> None:
    images, cores = bench.minute_long(), resources.usable_cores()
    with (
        loopback_only() as (network, _),
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(LocalRay(network, Path(folder))) as ray,
    ):
        for _node in range(2):
            ray.start_node(max(1, cores // 2))
        on_ray = bench.ours(images, "--shards=4", f"--cluster={ADDRESS}", prefix=ray.prefix)
        contenders = {"Local": bench.ours(images, "--shards=4"), "Ray, two nodes": on_ray}
        title = f"{images.images:,} photos to 4 shards, with the cluster up throughout"
        local, remote = bench.race(title, contenders, [images.root]).values()
    bench.target("Ray, of the local rate", remote / local, 0.85, "%")
