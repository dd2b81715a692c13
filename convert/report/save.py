"""`--report`: a run's figures as a file."""

import dataclasses
import json
from pathlib import Path

from convert import disk
from convert.report.result import Result

VERSION = 1


def save_report(path: Path, result: Result) -> None:
    content = json.dumps({"format_version": VERSION, **dataclasses.asdict(result)}, indent=1) + "\n"
    with disk.writing(path):
        disk.make_folder(path.parent)
        path.write_text(content)  # In place, as it may be a link or /dev/stdout.
