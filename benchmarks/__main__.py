"""python -m benchmarks --images FOLDER [SUITE...]"""

import importlib
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.harness import Bench
from convert.system import resources

_HERE = Path(__file__).parent
SUITES = sorted(p.stem for p in _HERE.glob("[a-z]*.py") if "\ndef run(bench" in p.read_text())
Folder = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice([*SUITES, "all"]))
@click.option("--images", type=Folder, required=True, help="A folder of JPEG photographs.")
@click.option("--count", default=10_000, show_default=True, help="Repeat them to this many.")
@click.option("--repeats", default=3, show_default=True, help="Runs of each contender.")
@click.option("--work", type=Folder, help="Where to put copies and output. Default: temporary.")
@click.option("--baseline", type=Folder, help="Another checkout, to race against.")
def main(
    suites: tuple[str, ...],
    images: Path,
    count: int,
    repeats: int,
    work: Path | None,
    baseline: Path | None,
) -> None:
    """Run convert beside its peers, and print the ratios. The default suite is imageset."""
    photos = sorted(p for p in images.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        raise click.UsageError(f"{images} has no JPEG files.")
    # Some containers set this, and every contender would then compile its imports at each start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print(f"{_processor()}, {resources.usable_cores()} cores, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory(prefix="convert-benchmarks-", dir=work) as folder:
        bench = Bench(photos, Path(folder).resolve(), count, repeats, baseline)
        for suite in SUITES if "all" in suites else suites or ["imageset"]:
            importlib.import_module(f"benchmarks.{suite}").run(bench)
    bench.print_targets()
    sys.exit(0 if all(target.holds for target in bench.targets) else 1)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return model[1] if model else platform.machine()


if __name__ == "__main__":
    main()
