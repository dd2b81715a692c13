"""One store beside the disk's own speed, and what a record costs the main process."""

import subprocess
import sys

import numpy as np

from benchmarks.harness import CONVERT, PEERS, TOP, Bench, Contender, ImageSet
from convert.system import resources

_RECORD_BYTES, _RECORDS_A_WRITE = 49 * 4096, 40  # A raw 256x256 Datum takes 49 pages.
_ONE_THREAD = "env", "OPENBLAS_NUM_THREADS=1", sys.executable  # So that the workers are forked.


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
        "convert, decoding taken out, --workers 4": _without_decoding(bench, small.images, 4),
        "convert, decoding taken out, --workers 64": _without_decoding(bench, small.images, 64),
    }
    title = f"{small.images:,} small Places-like photos to one LMDB of raw 256x256 records"
    disk, decoder, ours, few, many = bench.race(title, contenders, [small.root]).values()
    bench.target(
        "Small photos, of the slower of dd and decoding", ours / min(disk, decoder), 0.75, "%"
    )
    bench.target("With decoding taken out, of dd", few / disk, 0.8, "%")
    bench.target("With decoding taken out, --workers 64, of 4", many / few, 0.95, "%")
    _all_at_work(bench, "to the disk", bench.repeats)
    # Each is timed for under a second, and costs the disk nothing.
    _all_at_work(bench, "writes discarded", 20 * bench.repeats, "discard")
    if bench.baseline is None:
        print("\nThe rest of the suite `writing` needs --baseline.")
        return
    ours, before = (bench.cpu_time(top)[0] for top in (TOP, bench.baseline.resolve()))
    print(f"\nThe main process takes {ours:.0f} µs a record, and the baseline's {before:.0f}")
    bench.target("The main process's CPU time, of the baseline's", ours / before, 0.25, "%", True)


def _all_at_work(bench: Bench, case: str, repeats: int, *options: str) -> None:
    """Few of 64 workers start on a small machine, so the race says little about a large one."""
    blank = _blank(bench, 4 * bench.count)
    program = *_ONE_THREAD, "-m", "benchmarks.peers.in_turn", *blank.paths, bench.out
    runs: dict[int, list[list[float]]] = {4: [], 64: []}
    for _ in range(repeats):
        for workers, figures in runs.items():
            bench.prepare()
            said = subprocess.check_output([*program, str(workers), *options], cwd=TOP)
            figures.append(list(map(float, said.split())))
    bench.clear()
    print(f"\nThe middle half of {blank.images:,} records, {case}, all workers taking turns\n")
    print(f"| Workers | Records/s, median of {repeats} | Range | Main process, µs a record |")
    print("|---|---|---|---|")
    rates = {}
    for workers, figures in runs.items():
        (rates[workers], main), each = np.median(figures, axis=0), [rate for rate, _ in figures]
        spread = f"{min(each):,.0f} to {max(each):,.0f}"
        print(f"| {workers} | {rates[workers]:,.0f} | {spread} | {main:.1f} |")
    bench.target(f"All of 64 workers at work, {case}, of 4", rates[64] / rates[4], 0.95, "%")


def _without_decoding(bench: Bench, records: int, workers: int) -> Contender:
    ours = bench.ours(_blank(bench, records), f"--workers={workers}", "--on-error=stop")
    words = ours.command[len(CONVERT) :]
    return Contender((*_ONE_THREAD, PEERS / "no_decoding.py", *words), records)


def _blank(bench: Bench, records: int) -> ImageSet:
    """The file is no image, so a run would fail if a worker had the real decoder."""
    blank = ImageSet(bench.folder, bench.folder / f"blank-{records}.txt", records)
    (bench.folder / "blank.jpg").write_text("blank")
    blank.list_file.write_text("blank.jpg 0\n" * records)
    return blank
