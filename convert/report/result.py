"""What a finished run or a dry run returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from convert.paths import PathLike

if TYPE_CHECKING:
    from convert.formats.manifest import Manifest


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished run. Counts are of the whole dataset; times and rates are of this run alone."""

    out: str
    format: str
    written: int
    skipped: int
    dropped: int = 0
    """The images that are left out for no fault."""
    dropped_by: dict[str, int] = field(default_factory=dict)
    """Their number by the option that drops them, or as a `copy` of a later split's file."""
    enlarged: int = 0
    added: int | None = None
    """With `append`, the new records."""
    relabelled: int = 0
    gone: int = 0
    """With `append`, the records whose images have left the source."""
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
    stored_before = content.written - figures.get("added", content.written)
    return Result(
        dropped=content.dropped or 0,
        dropped_by=content.dropped_by or {},
        enlarged=content.enlarged or 0,
        splits=splits,
        _load_with=kind.load_with(os.fspath(out), content),
        out=os.fspath(out),
        shards=len(content.shards),
        seconds=seconds,
        images_per_second=max(0, done - stored_before - figures.get("resumed", 0)) / seconds,
        warnings=warnings,
        **{name: getattr(content, name) for name in copied},
        **figures,
    )
