"""One store beside the disk's own speed, and what a record costs the main process."""

import sys

from benchmarks.harness import CONVERT, PEERS, TOP, Bench, Contender, ImageSet
from convert.system import resources

_RECORD_BYTES, _RECORDS_A_WRITE = 49 * 4096, 40  # A raw 256x256 Datum takes 49 pages.


def run(bench: Bench) -> None:
    small = bench.image_set(2 * bench.count, bench.like_places(square=True))
    dd = (
        *("dd", "if=/dev/zero", f"of={bench.out}", "oflag=direct", "conv=fsync"),
        *(f"bs={_RECORD_BYTES * _RECORDS_A_WRITE}", f"count={small.images // _RECORDS_A_WRITE}"),
    )
    decoding = sys.executable, PEERS / "decode_only.py", str(resources.usable_cores())
    contenders = {
        "dd oflag=direct, as many bytes": Contender(dd, small.images),
        "libjpeg-turbo decoding only": Contender((*decoding, *small.paths), small.images),
        "convert": bench.ours(small),
        "convert, decoding taken out, 4 workers": _without_decoding(bench, small.images, 4),
        "convert, decoding taken out, 64 workers": _without_decoding(bench, small.images, 64),
    }
    title = f"{small.images:,} small Places-like photos to one LMDB of raw 256x256 records"
    disk, decoder, ours, few, many = bench.race(title, contenders, [small.root]).values()
    bench.target(
        "Small photos, of the slower of dd and decoding", ours / min(disk, decoder), 0.75, "%"
    )
    bench.target("With decoding taken out, of dd", few / disk, 0.8, "%")
    bench.target("With decoding taken out, 64 workers, of 4", many / few, 0.95, "%")
    if bench.baseline is None:
        print("\nThe rest of the suite `writing` needs --baseline.")
        return
    ours, before = (bench.cpu_time(top)[0] for top in (TOP, bench.baseline.resolve()))
    print(f"\nThe main process takes {ours:.0f} µs a record, and the baseline's {before:.0f}")
    bench.target("The main process's CPU time, of the baseline's", ours / before, 0.25, "%", True)


def _without_decoding(bench: Bench, records: int, workers: int) -> Contender:
    """The file is no image, so the run would fail if a worker had the real decoder."""
    blank = ImageSet(bench.folder, bench.folder / "blank.txt", records)
    (bench.folder / "blank.jpg").write_text("blank")
    blank.list_file.write_text("blank.jpg 0\n" * records)
    words = bench.ours(blank, f"--workers={workers}", "--on-error=stop").command[len(CONVERT) :]
    one_thread = "env", "OPENBLAS_NUM_THREADS=1", sys.executable  # So that the workers are forked.
    return Contender((*one_thread, PEERS / "no_decoding.py", *words), records)
