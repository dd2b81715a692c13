"""Reading a long CSV with its columns named, beside the checkout that --baseline gives."""

import sys
from pathlib import Path

from benchmarks.harness import TOP, Bench, Command, Contender, peak_memory

_READ = """
import sys
from convert import Job
from convert.run.source import load
job = Job(sys.argv[1], sys.argv[2], "out", image_column="file", label_column="label")
assert len(load(job)[0]) == int(sys.argv[3])
"""


def run(bench: Bench) -> None:
    """At the default --count, the race has 2 million rows, and the memory test 10 million."""
    rows = bench.count * 1000
    memory = peak_memory(_reading(TOP, _table(bench.folder, rows), rows))
    bench.target(f"Memory for a table of {rows:,} rows", memory, 1000, " MB", at_most=True)
    table = _table(bench.folder, rows := rows // 5)
    contenders = {
        name: Contender(_reading(top, table, rows), rows) for name, top in bench.checkouts.items()
    }
    ours, *others = bench.race(f"Reading a table of {rows:,} rows", contenders, [table]).values()
    for before in others:
        bench.target("Reading a table, of the baseline's rate", ours / before, 0.97, "%")


def _table(folder: Path, rows: int) -> Path:
    with open(path := folder / "table.csv", "w") as file:
        file.write("id,file,label,source\n")
        file.writelines(
            f"{n},train/{n % 997:03d}/{n:010d}.jpg,class {n % 997},web\n" for n in range(rows)
        )
    return path


def _reading(checkout: Path, table: Path, rows: int) -> Command:
    python = "env", f"PYTHONPATH={checkout}", sys.executable, "-P", "-c"
    return (*python, _READ, table.parent, table, str(rows))
