"""Saving and removing the files that --report names: JSON, or a page."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from convert.paths import PathLike
from convert.report.result import Forecast, Result
from convert.system import disk

_VERSION = 1
_REPORT_START = re.compile(
    rb'{\n "format_version": \d+,\n "(out|images)": '
    rb"|<!doctype html>\n<html .*default-src &#x27;none&#x27;; img-src data:; style-src"
)


def is_html(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith((".html", ".htm"))


def save_report(path: Path, result: Result | Forecast) -> None:
    if is_html(path) and isinstance(result, Result):
        from convert.report.html_report import render

        content = render(result)
    else:
        content = _as_json(result)
    write_in_place(path, content.encode())


def print_report(result: Result | Forecast) -> None:
    """For `--report -`."""
    print(_as_json(result), end="", flush=True)


def _as_json(result: Result | Forecast) -> str:
    public = {k: v for k, v in dataclasses.asdict(result).items() if not k.startswith("_")}
    return json.dumps({"format_version": _VERSION, **public}, indent=1) + "\n"


def remove_reports(paths: Iterable[PathLike]) -> None:
    """Before a run, so that a script never takes an earlier run's report for that of a failed one.

    Nothing has checked the paths yet, so a file that is not a report stays.
    """
    streams = {os.path.realpath(f"/dev/fd/{descriptor}") for descriptor in (1, 2)}
    for path in {os.path.realpath(path) for path in paths} - streams:
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                with open(path, "r+b") as file:
                    if _REPORT_START.match(file.read(512)):
                        file.truncate(0)  # Its folder may be one in which we cannot delete.
                        os.unlink(path)


def write_in_place(path: Path, content: bytes) -> None:
    """Not by a rename, since the path may be a link or /dev/stdout."""
    with disk.writing(path):
        disk.make_folder(path.absolute().parent)
        path.write_bytes(content)
