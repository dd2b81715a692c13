"""The main jobs beside the same jobs from another checkout, given with --baseline."""

from benchmarks.harness import AS_CAFFE, Bench, peak_memory


def run(bench: Bench) -> None:
    if bench.baseline is None:
        print("\nThe suite `regression` needs --baseline.")
        return
    photos, large = bench.image_set(), bench.large_photos(max(4, bench.count // 80))
    jpegs = "--resize=256", "--encode-type=jpg", *AS_CAFFE
    for title, images, flags in [
        ("Raw 256x256 records in an LMDB", photos, ("--resize=256",)),
        ("Kept JPEGs in an LMDB", photos, ("--encoded",)),
        ("256x256 JPEGs in a WebDataset", photos, ("--to=webdataset", *jpegs)),
        ("12 megapixels to raw 256x256", large, ("--resize=256",)),
    ]:
        contenders = {
            name: bench.checkout(top, images, *flags) for name, top in bench.checkouts.items()
        }
        ours, before = bench.race(title, contenders, [images.root]).values()
        bench.target(f"{title}, of the baseline's rate", ours / before, 0.97, "%")
        memory = peak_memory(contenders["This checkout"].command)
        bench.target(f"{title}: peak memory", memory, 500, " MB", at_most=True)
        bench.clear()
