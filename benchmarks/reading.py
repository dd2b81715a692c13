"""Reading a store back: its mean, its checksums, and its records in a random order."""

import shutil
import sys

from benchmarks.harness import CONVERT, RESIZE, TOP, Bench, Contender, peer, timed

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

    reading = ["dd", f"if={store / 'data.mdb'}", "of=/dev/null", "bs=131072"]
    ours, theirs = bench.race(
        "Verifying them, from the page cache",
        {
            "convert verify": Contender([*CONVERT, "verify", store], count),
            "dd, only reading the file": Contender(reading, count),
        },
        cached,
    ).values()
    bench.target("convert verify, beside only reading", ours / theirs, 0.7, "%")

    script, reads = TOP / "benchmarks/peers/random_reads.py", _READS_OF_EACH * count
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
