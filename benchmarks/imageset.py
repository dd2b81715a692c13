"""The main job beside Caffe, a good script, and the decoder alone."""

import statistics
import sys

import cv2
import numpy as np

from benchmarks.harness import CONVERT, PEERS, Bench, Contender, ImageSet, peak_memory, timed
from convert.system import resources


def run(bench: Bench) -> None:
    images, cores = bench.image_set(), str(resources.usable_cores())
    script = (sys.executable, PEERS / "opencv_pool.py", cores, *images.paths, bench.out)
    limit = (sys.executable, PEERS / "decode_only.py", cores, *images.paths)
    rivals = {
        "libjpeg-turbo decoding only": (Contender(limit, images.images), 0.65),
        "OpenCV in Pool.imap, one LMDB writer": (Contender(script, images.images), 1.3),
        "convert --workers 1": (bench.ours(images, "--workers=1"), 1.6),
        "Caffe's convert_imageset": (bench.caffe(images), 4),
    }
    contenders = {"convert": bench.ours(images)} | {name: c for name, (c, _) in rivals.items()}
    title = f"{images.images:,} photos to shuffled 256x256 raw records"
    rates = bench.race(title, contenders, [images.root])
    for name, (_, wanted) in rivals.items():
        bench.target(f"Beside {name}", rates["convert"] / rates[name], wanted, "x%"[wanted < 1])

    large = _large_photos(bench, max(4, bench.count // 80))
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
        peaks.append(peak_memory(bench.ours(some).command))
        bench.clear()
    bench.target("Peak memory of all processes", peaks[1], 500, " MB", at_most=True)
    bench.target(
        "Peak memory, of that for a fifth of the images", peaks[1] / peaks[0], 1.1, "x", True
    )
    answer = statistics.median(timed((*CONVERT, "--help")) for _ in range(9))
    bench.target("--help", answer, 0.3, " s", at_most=True)


def _large_photos(bench: Bench, count: int) -> ImageSet:
    """Mosaics of the photos, enlarged twice, which gives about a phone camera's bytes per pixel."""
    root, list_file = bench.folder / "large", bench.folder / "large.txt"
    root.mkdir()
    decoded = (cv2.imread(str(path)) for path in bench.photos[:200])
    tiles = [cv2.resize(image, (1000, 750)) for image in decoded if image is not None]
    for number in range(count):
        picks = [tiles[(number * 7 + place) % len(tiles)] for place in range(16)]
        mosaic = np.vstack([np.hstack(picks[row : row + 4]) for row in range(0, 16, 4)])
        cv2.imwrite(str(root / f"{number}.jpg"), mosaic, [cv2.IMWRITE_JPEG_QUALITY, 92])
    list_file.write_text("".join(f"{number}.jpg 0\n" for number in range(count)))
    return ImageSet(root, list_file, count)
