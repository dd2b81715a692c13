"""One store beside the disk's own speed, and what a record costs the main process."""

import sys

from benchmarks.harness import CONVERT, ONE_THREAD, PEERS, Bench, Contender, ImageSet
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
        "convert, decoding taken out": _without_decoding(bench, small.images),
    }
    title = f"{small.images:,} small Places-like photos to one LMDB of raw 256x256 records"
    disk, decoder, ours, undecoded = bench.race(title, contenders, [small.root]).values()
    bench.target(
        "Small photos, of the slower of dd and decoding", ours / min(disk, decoder), 0.75, "%"
    )
    bench.target("With decoding taken out, of dd", undecoded / disk, 0.8, "%")
    print()
    for name, top in bench.checkouts.items():
        print(f"{name}: the main process takes {bench.cpu_time(top)[0]:.0f} µs a record")


def _without_decoding(bench: Bench, records: int) -> Contender:
    """The file is no image, so the run would fail if a worker had the real decoder."""
    blank = ImageSet(bench.folder, bench.folder / "blank.txt", records)
    (bench.folder / "blank.jpg").write_text("blank")
    blank.list_file.write_text("blank.jpg 0\n" * records)
    words = bench.ours(blank, "--workers=4", "--on-error=stop").command[len(CONVERT) :]
    return Contender((*ONE_THREAD, PEERS / "no_decoding.py", *words), records)
