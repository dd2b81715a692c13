"""`--to sframe` beside Turi Create's load_images, resize and save."""

from benchmarks.harness import AS_CAFFE, CONVERT, PEERS, Bench, Contender, ImageSet, peer

_TURI = PEERS / "turi_sframe.py"


def run(bench: Bench) -> None:
    images = bench.image_set()
    contenders = {
        "Turi Create, decode=True": _turi(bench, images, "raw"),
        "The same with our filter, bilinear": _turi(bench, images, "raw", "bilinear"),
        "convert --noencoded": _ours(bench, images, "--noencoded"),
    }
    title = "SFrame of raw 256x256 pixels"
    nearest, bilinear, ours = bench.race(title, contenders, [images.root]).values()
    bench.target("SFrame, raw, against Turi", ours / nearest, 3)
    bench.target("SFrame, raw, both bilinear, against Turi", ours / bilinear, 3)

    images = bench.image_set(max(1, bench.count // 4))  # Turi's default is slow.
    contenders = {
        "Turi Create, default (PNG)": _turi(bench, images, "encoded"),
        "convert, default (JPEG)": _ours(bench, images),
        "convert --encode-type png": _ours(bench, images, "--encode-type", "png"),
    }
    title = "SFrame of encoded 256x256 images"
    turi, jpeg, png = bench.race(title, contenders, [images.root]).values()
    bench.target("SFrame, encoded, each by default, against Turi", jpeg / turi, 3)
    bench.target("SFrame, encoded, both as PNG, against Turi", png / turi, 3)


def _turi(bench: Bench, images: ImageSet, kind: str, resample: str = "nearest") -> Contender:
    """Its default resize is by nearest neighbour, which is cheaper than our linear one."""
    arguments = (images.root, bench.out, str(images.images), kind, resample)
    return Contender((peer("turi") / "python", "-I", _TURI, *arguments), images.images)


def _ours(bench: Bench, images: ImageSet, *options: str) -> Contender:
    words = ("--to", "sframe", "--resize", "256", "--device", "cpu", "--on-error", "stop", *options)
    words += ("--noshuffle", *AS_CAFFE)
    return Contender((*CONVERT, "imageset", *images.paths, bench.out, *words), images.images)
