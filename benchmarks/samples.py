"""What captions, masks, buckets and the user's function cost, each to a WebDataset."""

import sys
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import PEERS, TOP, Bench, Contender, ImageSet, peak_memory
from convert.system import resources

_CAPTION = "A photograph of something that stands in the middle of the picture, number {}.\n"


def run(bench: Bench) -> None:
    photos = bench.image_set()
    captions, masks = _captions(bench, photos), _masks(bench, photos)

    def ours(*flags: str, images: ImageSet = photos) -> Contender:
        return bench.checkout(TOP, images, "--device=cpu", "--to=webdataset", *flags)

    cores = str(resources.usable_cores())
    script = sys.executable, PEERS / "masks_pool.py", cores, *photos.paths, bench.out, masks, "256"
    more = f"--captions={captions}", f"--masks={masks}"
    contenders = {
        "Alone": ours("--resize=256"),
        "With captions": ours("--resize=256", more[0]),
        "With a function": ours("--resize=256", f"--transform={PEERS}/unchanged.py:unchanged"),
        "Buckets": ours("--resize=256", "--fit=bucket", "--bucket-step=16", "--upscale"),
        "With masks": ours("--resize=256", more[1]),
        "OpenCV in a pool, with masks": Contender(script, photos.images),
    }
    rates = bench.race("Photos to 256x256", contenders, [photos.root, captions, masks])
    alone, with_captions, with_function, buckets, with_masks, by_script = rates.values()
    bench.target("With captions, of the rate without", with_captions / alone, 0.9, "%")
    bench.target("With a function that does nothing", with_function / alone, 0.8, "%")
    bench.target("Buckets, of the rate of a crop", buckets / alone, 0.9, "%")
    bench.target("With masks, beside OpenCV in a pool", with_masks / by_script, 1.5)

    peaks = []
    for lines in photos.images // 2, photos.images * 5:
        peaks.append(
            peak_memory(ours("--resize=256", *more, images=bench.relisted(photos, lines)).command)
        )
        bench.clear()
        print(f"{lines:,} images with captions and masks peak at {peaks[-1]:.0f} MB.")
    bench.target("Memory at ten times the size", peaks[1] / peaks[0], 1.25, at_most=True)


def _beside(bench: Bench, images: ImageSet, name: str, ending: str) -> list[Path]:
    """A path for each image, in a folder of this name."""
    listed = (line.split()[0] for line in images.list_file.read_text().splitlines())
    paths = [(bench.folder / name / own).with_suffix(ending) for own in listed]
    for folder in {path.parent for path in paths}:
        folder.mkdir(parents=True)
    return paths


def _captions(bench: Bench, images: ImageSet) -> Path:
    for number, path in enumerate(_beside(bench, images, "captions", ".txt")):
        path.write_text(_CAPTION.format(number))
    return bench.folder / "captions"


def _masks(bench: Bench, images: ImageSet) -> Path:
    """Regions of eight classes, from each photo's blurred brightness."""
    files = []
    for photo in bench.photos:
        gray = cv2.imread(str(photo), cv2.IMREAD_GRAYSCALE)
        assert gray is not None, photo
        regions = np.asarray(cv2.GaussianBlur(gray, (0, 0), 12)) // 32
        files.append(cv2.imencode(".png", regions, [cv2.IMWRITE_PNG_COMPRESSION, 6])[1].tobytes())
    for number, path in enumerate(_beside(bench, images, "masks", ".png")):
        path.write_bytes(files[number % len(files)])
    return bench.folder / "masks"
