"""Each DALI device beside a bare DALI pipeline on the same device, and beside the CPU path."""

import sys

from PIL import Image

from benchmarks.harness import CONVERT, PEERS, RESIZE, Bench, Contender, ImageSet
from convert.system import gpu, resources

_BARE = PEERS / "bare_dali.py"


def run(bench: Bench) -> None:
    driver, builds = gpu.driver(), gpu.dali_builds()
    if problem := gpu.dali_problem(builds):
        sys.exit(f"This suite cannot run: {problem}")
    devices = ["dali-cpu"]
    if problems := gpu.problems(driver, builds):
        print(f"\nThere are no gpu rows: {problems[0].cause}.")
    elif driver:
        print(f"\nGPU 0: {driver.gpus[0].name}, driver {driver.version}")
        devices.append("gpu")
    photos = bench.image_set()
    mixed = _with_gifs(bench, photos)

    def ours(device: str, images: ImageSet, *more: str) -> Contender:
        flags = ("--device", device, *RESIZE, *more)
        command = (*CONVERT, "imageset", *flags, *images.paths, bench.out)
        return Contender(command, images.images)

    contenders = {"cpu": ours("cpu", photos)}
    for device in devices:
        bare = (sys.executable, _BARE, device, str(resources.usable_cores()), *photos.paths)
        contenders[device] = ours(device, photos)
        contenders[f"{device}, --nocheck-jpegs"] = ours(device, photos, "--nocheck-jpegs")
        contenders[f"{device}, 1% GIFs"] = ours(device, mixed)
        contenders[f"bare DALI on {device}"] = Contender(bare, photos.images)
    title = f"{photos.images:,} photos to 256x256 raw records, DALI {builds[0].version}"
    rates = bench.race(title, contenders, [photos.root])
    for device in devices:
        of_bare = rates[device] / rates[f"bare DALI on {device}"]
        kept = rates[f"{device}, 1% GIFs"] / rates[device]
        bench.target(f"{device}, of a bare DALI pipeline", of_bare, 0.85, "%")
        unchecked = rates[f"{device}, --nocheck-jpegs"] / rates[f"bare DALI on {device}"]
        bench.target(f"{device} with --nocheck-jpegs, of the same", unchecked, 0.85, "%")
        bench.target(f"{device} with 1% that DALI cannot decode, of its own rate", kept, 0.7, "%")
    _nothing_for_dali(bench, devices[-1])


def _nothing_for_dali(bench: Bench, device: str) -> None:
    photos, root = bench.image_set(), bench.folder / "pngs"
    root.mkdir()
    for number, path in enumerate(some := bench.photos[:100]):
        with Image.open(path) as image:
            image.convert("RGB").save(root / f"{number}.png", compress_level=1)
    pngs = ImageSet(root, bench.folder / "pngs.txt", max(1, bench.count // 10))
    pngs.list_file.write_text("".join(f"{n % len(some)}.png 0\n" for n in range(pngs.images)))
    for title, images, flag in (
        ("PNGs", pngs, "--resize=256"),
        ("Kept files", photos, "--encoded"),
    ):
        words = flag, *images.paths, bench.out
        contenders = {
            name: Contender((*CONVERT, "imageset", f"--device={name}", *words), images.images)
            for name in (device, "cpu")
        }
        ours, cpu = bench.race(title, contenders, [images.root]).values()
        bench.target(f"{title} on {device}, of the CPU path", ours / cpu, 0.95, "%")


def _with_gifs(bench: Bench, photos: ImageSet) -> ImageSet:
    """The same list with every hundredth photo as a GIF, which DALI does not read."""
    lines = photos.list_file.read_text().splitlines()
    for index in range(0, len(lines), 100):
        name, label = lines[index].split()
        with Image.open(photos.root / name) as image:
            image.convert("RGB").save(photos.root / f"{name}.gif")
        lines[index] = f"{name}.gif {label}"
    list_file = bench.folder / "list-with-gifs.txt"
    list_file.write_text("\n".join(lines))
    return photos._replace(list_file=list_file)
