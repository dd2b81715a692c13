"""Adding 5% to a dataset of ten times --count images, beside converting them all."""

import shutil

from benchmarks.harness import TOP, Bench, timed


def run(bench: Bench) -> None:
    """Links stand in for so many copies. Both runs read them from the page cache."""
    photos = bench.image_set(min(bench.count, 2000))
    lines, listed = photos.list_file.read_text().splitlines(), list[str]()
    (root := bench.folder / "linked").mkdir()
    while len(listed) < 10.5 * bench.count:
        (root / (own := str(len(listed)))).symlink_to(photos.root)
        listed += (f"{own}/{line}\n" for line in lines)
    images = photos._replace(root=root, list_file=bench.folder / "linked.txt")
    flags = "--device=cpu", "--to=webdataset", "--resize=256"
    seconds = []
    for count, more in (10 * bench.count, ()), (round(10.5 * bench.count), ("--append",)):
        images.list_file.write_text("".join(listed[:count]))
        seconds.append(timed(bench.checkout(TOP, images, *flags, *more).command))
    shutil.rmtree(root)
    bench.clear()
    print(f"\n{10 * bench.count:,} photos take {seconds[0]:.1f} s, and 5% more {seconds[1]:.1f} s.")
    bench.target("Adding 5%, of the first run's time", seconds[1] / seconds[0], 0.15, "%", True)
