"""The main job beside Caffe, a good script, and the decoder alone."""

import statistics
import sys

from benchmarks.harness import CONVERT, PEERS, Bench, Contender, peak_memory, timed
from convert.system import resources


def run(bench: Bench) -> None:
    images, cores = bench.image_set(), str(resources.usable_cores())
    script = (sys.executable, PEERS / "opencv_pool.py", cores, *images.paths, bench.out)
    limit = (sys.executable, PEERS / "decode_only.py", cores, *images.paths)
    rivals = {
        "libjpeg-turbo decoding only": (Contender(limit, images.images), 1.1),
        "OpenCV in Pool.imap, one LMDB writer": (Contender(script, images.images), 2.2),
        "convert --workers 1": (bench.ours(images, "--workers=1"), 1.6),
        "Caffe's convert_imageset": (bench.caffe(images), 7),
    }
    contenders = {"convert": bench.ours(images)} | {name: c for name, (c, _) in rivals.items()}
    title = f"{images.images:,} photos to shuffled 256x256 raw records"
    rates = bench.race(title, contenders, [images.root])
    for name, (_, wanted) in rivals.items():
        bench.target(f"Beside {name}", rates["convert"] / rates[name], wanted, "x%"[wanted < 1.2])

    large = bench.large_photos(max(4, bench.count // 80))
    contenders = {
        "convert --resample fast": bench.ours(large, "--resample=fast"),
        "Caffe's convert_imageset": bench.caffe(large),
    }
    size = statistics.fmean(path.stat().st_size for path in large.root.iterdir()) / 1e6
    title = f"{large.images:,} photos of 12 megapixels ({size:.1f} MB each)"
    ours, caffe = bench.race(title, contenders, [large.root]).values()
    bench.target("12 megapixels with --resample fast, beside Caffe", ours / caffe, 8)

    peaks = []
    for some in (bench.relisted(images, images.images // 5), images):
        bench.prepare([images.root])  # From the disk, reading ahead would add its buffers.
        peaks.append(peak_memory(bench.ours(some).command))
        bench.clear()
    bench.target("Peak memory of all processes", peaks[1], 500, " MB", at_most=True)
    bench.target(
        "Peak memory, of that for a fifth of the images", peaks[1] / peaks[0], 1.1, "x", True
    )
    answer = statistics.median(timed((*CONVERT, "--help")) for _ in range(9))
    bench.target("--help", answer, 0.3, " s", at_most=True)
