"""WebDataset output to MinIO on this machine, beside the same job to the disk."""

import contextlib
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import psutil

from benchmarks import local_minio
from benchmarks.harness import CONVERT, Bench, ImageSet, on_cpus, peer, timed
from benchmarks.local_ray import loopback_only
from convert.run.pools import choose_writers
from convert.run.space import SHARDS_KEPT
from convert.system import disk

_SHARDS = 32


def run(bench: Bench) -> None:
    """The target is for a server that has cores of its own. On two shared ones, the server itself
    takes about all that the target allows."""
    images = bench.relisted(bench.image_set(), 5 * bench.count)
    cpus = sorted(os.sched_getaffinity(0))
    print(f"\n| {images.images:,} photos | To the disk | To MinIO | Ratio | Server's CPU |")
    print("|---|---|---|---|---|")
    _race(bench, "The server shares the job's cores", images, cpus, cpus)
    if half := len(cpus) // 2:
        ratio, room = _race(bench, "Each has half of them", images, cpus[half:], cpus[:half])
        bench.target("To MinIO, of the rate to the disk", ratio, 0.85, "%")
        most = SHARDS_KEPT * choose_writers(len(cpus) - half, _SHARDS) + 1  # For the small files.
        bench.target("Local room, in shards", room, most, "", at_most=True)


def _race(
    bench: Bench, title: str, images: ImageSet, jobs_cpus: list[int], servers_cpus: list[int]
) -> tuple[float, float]:
    """The ratio of the rates, and the most shards' worth that lay on the local disk."""
    served, scratch = (Path(tempfile.mkdtemp(dir=bench.folder)) for _ in range(2))
    flags = "--device=cpu", "--to=webdataset", "--resize=256", f"--shards={_SHARDS}"
    job = *on_cpus(jobs_cpus), *CONVERT, "imageset", *flags, f"--scratch={scratch}", *images.paths
    to_disk, to_bucket, serving, held = [], [], [], [0]

    def watch(_: psutil.Process) -> bool:
        with contextlib.suppress(OSError):
            held.append(disk.used_bytes(scratch))
        return True

    with (
        loopback_only() as (network, _),
        local_minio.running(peer("minio"), [*network, *on_cpus(servers_cpus)], served) as server,
    ):
        upload = *network, *server.environment, *job, local_minio.OUT
        empty = *server.client, "rm", "--recursive", "--force", "local/bucket"
        for _repeat in range(bench.repeats):
            bench.prepare([images.root])
            to_disk.append(timed((*job, bench.out)))
            shard_bytes = disk.used_bytes(bench.out) / _SHARDS
            bench.prepare([images.root])
            before = _cpu_seconds(server.pid)
            to_bucket.append(timed(upload, watch))
            serving.append(_cpu_seconds(server.pid) - before)
            subprocess.run(empty, check=True, stdout=subprocess.DEVNULL)
    local, remote, busy = map(statistics.median, (to_disk, to_bucket, serving))
    rates = f"{images.images / local:,.0f} | {images.images / remote:,.0f}"
    print(f"| {title} | {rates} | {local / remote:.0%} | {busy:.1f} s in {remote:.1f} s |")
    return local / remote, max(held) / shard_bytes


def _cpu_seconds(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return float(times.user + times.system)
