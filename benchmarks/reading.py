"""Reading a store back: its mean, its checksums, and its records in a random order."""

import shutil
import sys
from pathlib import Path

from benchmarks.harness import CONVERT, PEERS, RESIZE, Bench, Contender, peer, timed

_READS_OF_EACH = 20  # So that starting Python is a small part of the time.


def run(bench: Bench) -> None:
    caffe, images, store = peer("caffe"), bench.image_set(), bench.folder / "read-back"
    timed([*CONVERT, "imageset", *RESIZE, "--overwrite", *images.paths, store])
    count, cached = images.images, [store]

    ours, theirs = bench.race(
        f"The mean of {count:,} raw 256x256 records",
        {
            "convert mean": Contender([*CONVERT, "mean", store, bench.out], count),
            "Caffe's compute_image_mean": Contender(
                [caffe / "compute_image_mean", store, bench.out], count
            ),
        },
        cached,
    ).values()
    bench.target("convert mean, beside Caffe", ours / theirs, 2)

    _verify(bench, store, count)

    script, reads = PEERS / "random_reads.py", _READS_OF_EACH * count
    ways = {
        "convert": "convert.open_dataset, to RGB images",
        "rgb": "py-lmdb and protobuf, to RGB images",
        "planes": "py-lmdb and protobuf, stopping at planes",
    }
    ours, *others = bench.race(
        f"{reads:,} random reads of them, in one process",
        {
            title: Contender([sys.executable, script, way, store, str(reads)], reads)
            for way, title in ways.items()
        },
        cached,
    ).values()
    bench.target("open_dataset, beside the faster py-lmdb reader", ours / max(others), 1)
    shutil.rmtree(store)


def _verify(bench: Bench, store: Path, count: int) -> None:
    """On four copies: one is read from memory in the time that Python takes to start."""
    large = bench.folder / "read-back-large"
    timed([*CONVERT, "merge", *[store] * 4, large])
    source = f"if={large / 'data.mdb'}"
    evict = ["sh", "-c", 'dd "$0" iflag=nocache count=0 && exec "$@"', source]
    for place, prefix, cached in (("the disk", evict, []), ("the page cache", [], [large])):
        reading = [*prefix, "dd", source, "of=/dev/null", "bs=131072"]
        contenders = {
            "convert verify": Contender([*prefix, *CONVERT, "verify", large], 4 * count),
            "dd, only reading the file": Contender(reading, 4 * count),
        }
        title = f"Verifying {4 * count:,} of them from {place}"
        ours, theirs = bench.race(title, contenders, cached).values()
        bench.target(f"convert verify from {place}, of only reading", ours / theirs, 0.7, "%")
    shutil.rmtree(large)
