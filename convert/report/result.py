"""What a finished run returns, and `--report`, which saves it."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convert.job import Job, prints_report
from convert.paths import PathLike
from convert.system import disk

if TYPE_CHECKING:
    from convert.formats.manifest import Manifest

_VERSION = 1
_REPORT_START = re.compile(
    rb'{\n "format_version": \d+,\n "(out|images)": '
    rb"|<!doctype html>\n<html .*default-src &#x27;none&#x27;; img-src data:; style-src"
)


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished run. Counts are of the whole dataset; times and rates are of this run alone."""

    out: str
    format: str
    written: int
    skipped: int
    dropped: int = 0
    """The images that are left out of a split because a later one has a copy."""
    shards: int
    record_bytes: int
    seconds: float
    images_per_second: float
    resumed: int = 0
    """The images that earlier runs had already dealt with."""
    bytes_read: int = 0
    workers: int = 0
    channel_mean: list[float] | None = None
    """With `mean`, B, G, R in every format."""
    channel_std: list[float] | None = None
    warnings: list[str] = field(default_factory=list)
    complete: bool = True
    """False after `only_shard`, when the counts are of that shard."""
    splits: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each, its `written` records and its `path`."""
    device: str | None = None
    cpu_decoded: int = 0
    """On a DALI device, the images that were decoded on the CPU instead."""
    dali_fell_back: int = 0
    """Of those, the ones that DALI was to decode on the GPU."""
    gpu_decoded: int = 0
    hardware_decoded: int = 0
    """Of the GPU's images, the ones that its hardware JPEG decoder took."""
    kernel_decoded: int = 0
    """The images that the JPEG kernel decoded or checked."""
    read_order: str | None = None
    bottleneck: str | None = None
    """read-latency, read-bandwidth, decode or write."""
    verdict: str | None = None
    gain: float | None = None
    """How many times as fast the verdict's advice would make the run."""
    capacities: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each stage, how busy it was and how fast it could go. Empty for a short run."""
    stages: dict[str, dict[str, float]] = field(default_factory=dict)
    read_latency_ms: dict[str, float] = field(default_factory=dict)
    throughput: list[dict[str, float]] = field(default_factory=list)
    _load_with: str | None = field(default=None, repr=False, compare=False)
    """A line of Python that loads the dataset, for the command's summary."""


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What a dry run predicts for the whole job on this machine."""

    images: int
    seconds: float
    output_bytes: int
    scratch_bytes: int
    cost: float | None
    device: str
    read_order: str
    bottleneck: str | None
    verdict: str | None
    warnings: list[str]


def make_result(
    out: PathLike,
    content: "Manifest",
    seconds: float,
    warnings: list[str],
    figures: Mapping[str, Any],
) -> Result:
    from convert import formats  # It imports NumPy, which would slow `--help`.

    copied = "format", "written", "skipped", "record_bytes", "device", "channel_mean", "channel_std"
    kind = formats.get(content.format)
    splits = {
        name: {"written": split["written"], "path": os.path.join(out, kind.path_of(name))}
        for name, split in (content.splits or {}).items()
    }
    done = content.written + content.skipped + (content.dropped or 0)
    return Result(
        dropped=content.dropped or 0,
        splits=splits,
        _load_with=kind.load_with(os.fspath(out), content),
        out=os.fspath(out),
        shards=len(content.shards),
        seconds=seconds,
        images_per_second=(done - figures.get("resumed", 0)) / seconds,
        warnings=warnings,
        **{name: getattr(content, name) for name in copied},
        **figures,
    )


def is_html(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith((".html", ".htm"))


def save_report(path: Path, result: Result | Forecast) -> None:
    if is_html(path) and isinstance(result, Result):
        from convert.report.html_page import render

        content = render(result)
    else:
        content = _as_json(result)
    write_in_place(path, content.encode())


def print_report(job: Job, result: Result | Forecast) -> None:
    """For `--report -`."""
    if prints_report(job):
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
