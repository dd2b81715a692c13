"""Antialiasing, phone photos and files from the web, beside a good script and a --baseline.

The targets are for 0.1.0 as the baseline. Both sides get flags that give the same records.
"""

import statistics
import struct
import sys
from collections.abc import Callable
from pathlib import Path

import cv2

import convert
from benchmarks.harness import PEERS, TOP, Bench, Command, Contender, ImageSet, timed
from convert.decode.filetypes import exif, jpeg
from convert.system import resources

_SHORTER = "--to=webdataset", "--encode-type=jpg", "--fit=shorter"
_ANTIALIAS, _DRAFT = "--resample=antialias", "--resample=draft"


def run(bench: Bench) -> None:
    if bench.baseline is None:
        print("\nThe suite `jobs` needs --baseline.")
        return
    photos, mosaics = bench.image_set(), bench.large_photos(max(4, bench.count // 200))
    large, more = (bench.relisted(mosaics, mosaics.images * times) for times in (5, 10))
    progressive = bench.image_set(bench.count // 2, _changed(bench, "progressive", _progressive))
    turned = bench.image_set(bench.count, _changed(bench, "turned", _turned))

    flags = *_SHORTER, "--resize=256", _ANTIALIAS
    script = _script(bench, "pillow", photos, 256)
    _race(bench, "Photos to WebDataset, shorter side 256", photos, flags, 1.45, script)

    flags = *_SHORTER, "--resize=512", _ANTIALIAS
    draft = bench.checkout(TOP, large, "--device=cpu", "--nosrgb", *flags[:-1], _DRAFT)
    others = _script(bench, "pillow", large, 512) | {_DRAFT: draft}
    rates = _race(bench, "12 megapixels to WebDataset, shorter side 512", large, flags, 3.5, others)
    bench.target("The same with draft, beside Pillow's draft", rates[_DRAFT] / rates["pillow"], 2)

    script = _script(bench, "opencv", more, 512, 4)
    fast = "--resize=512", "--resample=fast"
    _race(bench, "12 megapixels to raw 512x512, fast", more, fast, 2.1, script)
    for title, images, wanted in [
        ("Progressive photos", progressive, 1.7),
        ("Photos with EXIF orientation 6", turned, 1.5),
        ("Photos", photos, 1.1),
    ]:
        script = _script(bench, "opencv", images, 256)
        _race(bench, f"{title} to raw 256x256", images, ("--resize=256",), wanted, script)

    plain = "--to=webdataset", "--resize=256"
    _race(bench, "Photos to WebDataset, each with its defaults", photos, plain, 1, {}, own=())
    print("\n| Draft beside antialias | Mean PSNR, dB | Least |\n|---|---|---|")
    _compare_draft(bench, "12 megapixels to 512", bench.relisted(mosaics, 10), 512)
    _compare_draft(bench, "Photos to 64", bench.relisted(photos, 200), 64)


def _race(
    bench: Bench,
    title: str,
    images: ImageSet,
    flags: tuple[str, ...],
    wanted: float,
    others: dict[str, Contender],
    own: tuple[str, ...] = ("--nosrgb",),
) -> dict[str, float]:
    """`own` has the flags of this checkout alone."""
    contenders = {
        name: bench.checkout(top, images, "--device=cpu", *flags, *(own if top == TOP else ()))
        for name, top in bench.checkouts.items()
    }
    rates = bench.race(title, contenders | others, [images.root])
    ours, before, *_ = rates.values()
    bench.target(f"{title}, beside the baseline", ours / before, wanted)
    return rates


def _script(bench: Bench, library: str, images: ImageSet, *numbers: int) -> dict[str, Contender]:
    """It is slower, so it gets a quarter of the images."""
    some, cores = bench.relisted(images, images.images // 4), str(resources.usable_cores())
    script: Command = sys.executable, PEERS / f"{library}_pool.py", cores, *some.paths, bench.out
    return {library: Contender((*script, *map(str, numbers)), some.images)}


def _changed(bench: Bench, name: str, change: Callable[[Path], bytes]) -> list[Path]:
    (folder := bench.folder / name).mkdir()
    for number, path in enumerate(bench.photos[:200]):
        (folder / f"{number}.jpg").write_bytes(change(path))
    return sorted(folder.iterdir())


def _progressive(path: Path) -> bytes:
    options = [cv2.IMWRITE_JPEG_QUALITY, 92, cv2.IMWRITE_JPEG_PROGRESSIVE, 1]
    pixels = cv2.imread(str(path))
    assert pixels is not None, path
    return cv2.imencode(".jpg", pixels, options)[1].tobytes()


def _turned(path: Path) -> bytes:
    content = jpeg.EXIF + exif.with_only(6)
    segment = struct.pack(">BBH", 0xFF, jpeg.APP1, len(content) + 2) + content
    return jpeg.START + segment + path.read_bytes()[len(jpeg.START) :]


def _compare_draft(bench: Bench, title: str, images: ImageSet, side: int) -> None:
    pixels = []
    for resample in _ANTIALIAS, _DRAFT:
        flags = "--device=cpu", f"--resize={side}", "--fit=shorter", "--seed=0", resample
        timed(bench.checkout(TOP, images, *flags).command)
        pixels.append([image.copy() for image, _ in convert.open_dataset(bench.out)])
        bench.clear()
    ratios = [cv2.PSNR(a, b) for a, b in zip(*pixels, strict=True) if (a != b).any()]
    print(f"| {title} | {statistics.fmean(ratios):.1f} | {min(ratios):.1f} |")
