"""Reading a long CSV with its columns named, beside the checkout that --baseline gives."""

import sys
from pathlib import Path

from benchmarks.harness import TOP, Bench, Command, Contender, peak_memory

_NAMED = "image_column='file', label_column='label'"
_READ = """
import sys
from convert import Job
try:
    from convert.run.source import load
except ImportError:
    from convert.sources.load import load
assert len(load(Job(sys.argv[1], sys.argv[2], "out", {}))[0]) == int(sys.argv[3])
"""


def run(bench: Bench) -> None:
    """At the default --count, the race has 2 million rows, and the memory test 10 million."""
    rows = bench.count * 1000
    memory = peak_memory(_reading(TOP, _table(bench.folder, rows), rows, _NAMED))
    bench.target(f"Memory for a table of {rows:,} rows", memory, 1000, " MB", at_most=True)
    if bench.baseline is None:
        print("\nThe race of the suite `tables` needs --baseline.")
        return
    table = _table(bench.folder, rows := rows // 5)
    contenders = {
        "This checkout": Contender(_reading(TOP, table, rows, _NAMED), rows),
        "The baseline": Contender(_reading(bench.baseline.resolve(), table, rows, ""), rows),
    }
    ours, before = bench.race(f"Reading a table of {rows:,} rows", contenders, [table]).values()
    bench.target("Reading a table, of the baseline's rate", ours / before, 3)


def _table(folder: Path, rows: int) -> Path:
    with open(path := folder / "table.csv", "w") as file:
        file.write("id,file,label,source\n")
        file.writelines(
            f"{n},train/{n % 997:03d}/{n:010d}.jpg,class {n % 997},web\n" for n in range(rows)
        )
    return path


def _reading(checkout: Path, table: Path, rows: int, options: str) -> Command:
    python = "env", f"PYTHONPATH={checkout}", sys.executable, "-P", "-c"
    return (*python, _READ.format(options), table.parent, table, str(rows))
