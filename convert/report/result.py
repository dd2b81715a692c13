"""What a finished run returns, which is also what `--report` saves."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from convert.job import PathLike


@dataclass(frozen=True, kw_only=True)
class Result:
    """Counts are of the whole dataset. Times and rates are of this run alone."""

    out: str
    format: str
    written: int
    skipped: int
    shards: int
    record_bytes: int
    seconds: float
    images_per_second: float
    resumed: int = 0
    """The images that earlier runs had already dealt with."""
    bytes_read: int = 0
    workers: int = 0
    channel_mean: list[float] | None = None
    """With `mean`, in the order in which the channels are stored."""
    channel_std: list[float] | None = None
    warnings: list[str] = field(default_factory=list)


def make_result(
    out: PathLike,
    manifest: Mapping[str, Any],
    seconds: float,
    warnings: list[str],
    figures: Mapping[str, Any],
) -> Result:
    copied = ("format", "written", "skipped", "record_bytes", "channel_mean", "channel_std")
    images = manifest["written"] + manifest["skipped"] - figures.get("resumed", 0)
    return Result(
        out=os.fspath(out),
        shards=len(manifest["shards"]),
        seconds=seconds,
        images_per_second=images / seconds,
        warnings=warnings,
        **{name: manifest[name] for name in copied if name in manifest},
        **figures,
    )
