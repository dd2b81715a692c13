"""The memory that 2,000 different tags take in each format, beside that of --baseline."""

import random
import subprocess
import sys

from benchmarks.harness import Bench, Command, ImageSet
from convert.catalog import FORMATS

_IMAGES, _TAGS, _TAGS_OF_EACH = 20_000, 2000, 5
# A child starts with the peak of the process that made it, so that must be a small one.
_MEASURE = """
import resource, subprocess, sys
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(done.stderr if done.returncode else 0)
"""


def run(bench: Bench) -> None:
    images = _tagged(bench)
    print(f"\n{_IMAGES:,} tiny images with {_TAGS:,} tags: the largest process's peak RSS\n")
    print(f"| Format | {' | '.join(f'{name}, MB' for name in bench.checkouts)} |")
    print("|---|" + "---|" * len(bench.checkouts))
    for to, info in FORMATS.items():
        peaks = []
        for top in bench.checkouts.values():
            peaks.append(_peak_rss(bench.checkout(top, images, f"--to={to}", "--tags= ").command))
            bench.clear()
        print(f"| {info.title} | {' | '.join(f'{peak:,.0f}' for peak in peaks)} |", flush=True)
        bench.target(f"{info.title} with {_TAGS:,} tags", peaks[0], 150, " MB", at_most=True)


def _tagged(bench: Bench) -> ImageSet:
    images = bench.image_set(_IMAGES, sorted(bench.tiny_images().iterdir()))
    chance, tags = random.Random(0), [f"t{number}" for number in range(_TAGS)]
    with open(table := bench.folder / "tags.csv", "w") as file:
        file.write("file,tags\n")
        for path in sorted(images.root.rglob("*.jpg")):
            chosen = " ".join(chance.sample(tags, _TAGS_OF_EACH))
            file.write(f"{path.relative_to(images.root)},{chosen}\n")
    return images._replace(list_file=table)


def _peak_rss(command: Command) -> float:
    """In MB."""
    kilobytes = subprocess.check_output([sys.executable, "-S", "-c", _MEASURE, *command])
    return int(kilobytes) * 1024 / 1e6
