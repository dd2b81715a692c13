"""`--report`: a run's figures as a file."""

import dataclasses
import json
import os
from pathlib import Path

from convert.job import PathLike
from convert.report.result import Forecast, Result
from convert.system import disk

VERSION = 1


def is_page(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith((".html", ".htm"))


def save_report(path: Path, result: Result | Forecast) -> None:
    if is_page(path) and isinstance(result, Result):
        from convert.report.page import render

        content = render(result)
    else:
        fields = {"format_version": VERSION, **dataclasses.asdict(result)}
        content = json.dumps(fields, indent=1) + "\n"
    with disk.writing(path):
        disk.make_folder(path.parent)
        path.write_text(content, "utf-8")  # In place, as it may be a link or /dev/stdout.
