"""convert audit: the copies that it finds, its rate, and how its matching grows."""

import itertools
import json
import math
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import CONVERT, PEERS, TOP, Bench, Contender, peer, timed
from convert.commands.audit import search, signature
from convert.formats.record import Image

_PHOTOS = 200
_KINDS = ("exact", "quality-50", "half-size", "brighter")
_LARGE_SET, _SIGNATURES_FOR_EACH_IMAGE = 8_000_000, 800
_TAIL = 20


def run(bench: Bench) -> None:
    cleanvision = peer("cleanvision") / "python", PEERS / "cleanvision_duplicates.py"
    photos = list({path.read_bytes(): path for path in bench.photos[:_PHOTOS]}.values())
    photos = photos[: max(10, bench.count // 5)]
    files, store = _plant(photos, bench.folder / "planted"), bench.folder / "planted-store"
    timed([*CONVERT, "imageset", "--encoded", files, store])

    audit = json.loads(subprocess.check_output([*CONVERT, "audit", "--json", store]))
    ours, wrong = _score([record["name"] for record in g["records"]] for g in audit["groups"])
    timed([*cleanvision, files, bench.out])
    theirs, their_wrong = _score(json.loads(bench.out.read_text()))
    print(f"\nCopies found, of {len(photos)} of each kind\n\n| Kind | convert | CleanVision |")
    print("|---|---|---|")
    for kind in _KINDS:
        print(f"| {kind} | {ours[kind]} | {theirs[kind]} |")
        wanted = 1 if kind == "exact" else 0.95
        bench.target(f"Planted copies found: {kind}", ours[kind] / len(photos), wanted, "%")
    print(f"| Distinct photographs paired | {wrong} | {their_wrong} |")
    bench.target("Distinct photographs paired", wrong, 0, "", at_most=True)
    bench.target("Copies found, beside CleanVision", sum(ours.values()) / sum(theirs.values()), 1)
    _estimate_false_pairs(photos)

    count = (1 + len(_KINDS)) * len(photos)
    our_rate, their_rate = bench.race(
        f"Finding the copies among those {count:,} images",
        {
            "convert audit, on their encoded records": Contender([*CONVERT, "audit", store], count),
            "CleanVision, on the files": Contender([*cleanvision, files, bench.out], count),
        },
        [files, store],
    ).values()
    bench.target("convert audit, beside CleanVision", our_rate / their_rate, 2)
    _beside_mean(bench)
    _matching(bench)


def _plant(photos: list[Path], root: Path) -> Path:
    """A folder for each kind, in which each photograph's copy has its number."""
    for kind in ("original", *_KINDS):
        (root / kind).mkdir(parents=True)
    for number, path in enumerate(photos):
        for kind in ("original", "exact"):
            shutil.copyfile(path, root / kind / f"{number}.jpg")
        image = np.asarray(cv2.imread(str(path)))
        for kind, copy, quality in (
            ("quality-50", image, 50),
            ("half-size", cv2.resize(image, None, fx=0.5, fy=0.5), 90),
            ("brighter", cv2.convertScaleAbs(image, alpha=1.1), 90),
        ):
            target = str(root / kind / f"{number}.jpg")
            cv2.imwrite(target, copy, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return root


def _score(groups: Iterable[list[str]]) -> tuple[dict[str, int], int]:
    """Of each kind, the copies in a group with their original; and the wrong pairs of photos."""
    found, wrong = set(), set()
    for paths in ([*map(Path, group)] for group in groups):
        originals = {path.stem for path in paths if path.parent.name == "original"}
        found |= {(path.parent.name, path.stem) for path in paths if path.stem in originals}
        wrong |= set(itertools.combinations(sorted({path.stem for path in paths}), 2))
    return {kind: sum(own == kind for own, _ in found) for kind in _KINDS}, len(wrong)


def _estimate_false_pairs(photos: list[Path]) -> None:
    """Fits an exponential tail to the most alike pairs. A pair must pass two more tests."""
    thumbnails = (signature.thumbnail(Image(path.read_bytes())).pixels for path in photos)
    grays = [cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY).astype(np.uint8) for pixels in thumbnails]
    alike = np.sort([signature.correlation(*pair) for pair in itertools.combinations(grays, 2)])
    start, *tail = np.arctanh(alike[-_TAIL - 1 :])
    beyond = (math.atanh(signature.LEAST_CORRELATION) - start) / (np.mean(tail) - start)
    expected = math.comb(_LARGE_SET, 2) * _TAIL / len(alike) * math.exp(-beyond)
    print(
        f"\nThe edges of distinct photographs correlate by {alike[-1]:.2f} at most, and a copy's "
        f"must by {signature.LEAST_CORRELATION}. Extrapolated, {expected:.2g} pairs among "
        f"{_LARGE_SET:,} would pass that test alone."
    )


def _beside_mean(bench: Bench) -> None:
    images, store = bench.image_set(), bench.folder / "audited"
    timed([*CONVERT, "imageset", "--resize=256", "--encode-type=jpg", *images.paths, store])
    audit, mean = bench.race(
        f"Reading {images.images:,} encoded 256x256 records",
        {
            f"convert {command}": Contender([*CONVERT, command, store], images.images)
            for command in ("audit", "mean")
        },
        [store],
    ).values()
    bench.target("convert audit, of convert mean's rate", audit / mean, 0.7, "%")
    shutil.rmtree(store)


def _matching(bench: Bench) -> None:
    large = min(_LARGE_SET, bench.count * _SIGNATURES_FOR_EACH_IMAGE)
    print("\nMatching\n\n| Signatures | Seconds | Peak memory, GB |\n|---|---|---|")
    seconds = []
    for count, repeats in ((large // 10, bench.repeats), (large, 1)):
        command = sys.executable, "-m", "benchmarks.audit", str(count), str(count // 80)
        runs = [json.loads(subprocess.check_output(command, cwd=TOP)) for _ in range(repeats)]
        seconds.append(statistics.median(taken for taken, _ in runs))
        peak = max(memory for _, memory in runs) / 1e9
        print(f"| {count:,} | {seconds[-1]:.2f} | {peak:.2f} |")
    bench.target(f"Memory to match {large:,} signatures", peak, 2, " GB", at_most=True)
    bench.target("Its time, beside a tenth as many", seconds[1] / seconds[0], 15, at_most=True)


def _match_random(count: int, equal: int) -> None:
    """Prints the CPU seconds and the peak memory. Equal fingerprints are the hard case, since
    equal digests are set aside before the matching."""
    random, signatures = np.random.default_rng(0), search.Signatures.zeros(count)
    for array in (signatures.names, signatures.digests, *signatures.fingerprints.T):
        array[:] = random.integers(0, 2**64, count, np.uint64)
    group = random.choice(count, equal, replace=False)
    signatures.fingerprints[group] = signatures.fingerprints[group[0]]
    started = time.process_time()
    originals, pairs = search.propose(signatures)
    firsts = search.components(count, pairs)[originals]
    seconds = time.process_time() - started
    if (firsts[group] != group.min()).any() or len(np.unique(pairs)) != equal:
        sys.exit("The matching did not find just the planted group.")
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]))


if __name__ == "__main__":
    _match_random(*map(int, sys.argv[1:]))
