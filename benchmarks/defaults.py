"""What stripping metadata, safe splits and --srgb cost, beside a --baseline without them."""

from pathlib import Path

from benchmarks.harness import TOP, Bench, Contender, ImageSet, peak_memory, program_of


def run(bench: Bench) -> None:
    if bench.baseline is None:
        print("\nThe suite `defaults` needs --baseline.")
        return
    listed = bench.image_set()
    folder = _distinct(bench, listed)
    split = "--split=train=0.9,val=0.1", "--split-stable"
    # Each has the same flags on both sides, then those of this checkout alone.
    for title, source, flags, own, wanted in [
        ("Kept JPEGs without their metadata", listed.paths, ("--to=webdataset",), (), 0.95),
        ("A folder split 90 to 10, raw 256x256", (folder,), ("--resize=256", *split), (), 0.9),
        ("A folder split 90 to 10, kept JPEGs", (folder,), ("--to=webdataset", *split), (), 0.9),
        ("Raw 256x256 with --srgb", listed.paths, ("--resize=256",), ("--srgb",), 0.95),
    ]:
        words = "imageset", "--device=cpu", "--shuffle", *flags, *source, bench.out
        contenders = {
            "This checkout": Contender((*program_of(TOP), *words, *own), listed.images),
            "The baseline": Contender((*program_of(bench.baseline), *words), listed.images),
        }
        cached = [Path(source[0])]
        ours, before = bench.race(title, contenders, cached).values()
        bench.target(f"{title}, of the baseline's rate", ours / before, wanted, "%")
        if split[0] in flags:
            print()
            for name, contender in contenders.items():
                bench.prepare(cached)
                print(f"{name}: a peak of {peak_memory(contender.command):,.0f} MB")
            bench.clear()


def _distinct(bench: Bench, images: ImageSet) -> Path:
    """Copies that differ by a comment, since identical files would be dropped from train."""
    root = bench.folder / "distinct"
    for number, path in enumerate(sorted(images.root.rglob("*.jpg"))):
        (copy := root / path.relative_to(images.root)).parent.mkdir(parents=True, exist_ok=True)
        data = path.read_bytes()
        copy.write_bytes(data[:2] + b"\xff\xfe\0\x0c%010d" % number + data[2:])
    return root
