"""WebDataset output to MinIO on this machine, beside the same job to the disk."""

import contextlib
import statistics
import subprocess

import psutil

from benchmarks import local_minio
from benchmarks.harness import CONVERT, Bench, peer, timed
from benchmarks.local_ray import loopback_only
from convert.run.pools import choose_writers
from convert.system import disk, resources

_SHARDS = 32


def run(bench: Bench) -> None:
    """The server shares the cores and the disk, so this understates the rate to a real one."""
    images = bench.relisted(bench.image_set(), 5 * bench.count)
    (served := bench.folder / "minio").mkdir()
    (scratch := bench.folder / "scratch").mkdir()
    flags = "--device=cpu", "--to=webdataset", "--resize=256", f"--shards={_SHARDS}"
    job = *CONVERT, "imageset", *flags, f"--scratch={scratch}", *images.paths
    to_disk, to_bucket, held = [], [], [0]

    def watch(_: psutil.Process) -> bool:
        with contextlib.suppress(OSError):
            held.append(disk.used_bytes(scratch))
        return True

    with (
        loopback_only() as (network, _),
        local_minio.running(peer("minio"), network, served) as server,
    ):
        upload = *network, *server.environment, *job, local_minio.OUT
        empty = *server.client, "rm", "--recursive", "--force", "local/bucket"
        for _repeat in range(bench.repeats):
            bench.prepare([images.root])
            to_disk.append(images.images / timed((*job, bench.out)))
            shard_bytes = disk.used_bytes(bench.out) / _SHARDS
            bench.prepare([images.root])
            to_bucket.append(images.images / timed(upload, watch))
            subprocess.run(empty, check=True, stdout=subprocess.DEVNULL)
    local, remote = statistics.median(to_disk), statistics.median(to_bucket)
    print(f"\n{images.images:,} photos: {local:,.0f} a second to the disk, {remote:,.0f} to MinIO.")
    bench.target("To MinIO, of the rate to the disk", remote / local, 0.85, "%")
    # A writer builds one shard while another is uploaded. Each has some small files too.
    most = 2 * choose_writers(resources.usable_cores(), _SHARDS) + 1
    bench.target("Local room, in shards", max(held) / shard_bytes, most, "", at_most=True)
