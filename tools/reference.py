"""tools/run python tools/reference.py: writes the options into docs/reference.md."""

import re
from pathlib import Path

from click.testing import CliRunner

from convert.cli.main import commands


def with_options(page: str) -> str:
    shown = CliRunner().invoke(commands, ["imageset", "--help-all"], terminal_width=100).stdout
    options = shown[shown.index("Common options") :]
    return re.sub(r"(?s)```text\n.*?```", lambda _: f"```text\n{options}```", page)


if __name__ == "__main__":
    path = Path(__file__).parents[1] / "docs/reference.md"
    path.write_text(with_options(path.read_text()))
