"""The validated settings of a conversion. The command line and Python build the same Job."""

import math
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from convert import text
from convert.errors import UsageError

PathLike: TypeAlias = str | os.PathLike[str]

MAX_PIXELS = 500_000_000  # Pixel-shift cameras reach 400 million.
MAX_SHARDS = 100_000  # Their names have five digits.
ENCODE_TYPES = ("jpg", "jpeg", "jpe", "png", "bmp", "tif", "tiff", "webp", "ppm", "pgm", "pnm")
CHOICES = {
    "to": ("lmdb", "leveldb"),
    "fit": ("squash", "crop", "pad", "shorter"),
    "resample": ("linear", "antialias", "fast"),
    "on_error": ("skip", "stop"),
}
_WHOLE_NUMBERS = {
    "seed": (0, 2**32 - 1),
    "quality": (1, 100),
    "shards": (1, MAX_SHARDS),
    "workers": (1, 4096),
    "max_skipped": (0, 2**63),
}
_SECONDS = ("checkpoint_seconds", "image_timeout", "retry_seconds")
_SHAPE_THE_OUTPUT = (
    *("to", "fit", "resample", "gray", "shuffle", "seed"),
    *("encoded", "encode_type", "quality", "shards", "shard_size"),
)


@dataclass(frozen=True)
class Job:
    """What to convert, and how. Each field is the `convert imageset` option of the same name."""

    root: PathLike
    list_file: PathLike
    out: PathLike
    _: KW_ONLY
    to: str = "lmdb"
    resize: int | tuple[int, int] | None = None
    """One side of a square, or (width, height)."""
    fit: str = "squash"
    resample: str = "linear"
    gray: bool = False
    shuffle: bool = False
    seed: int = 0
    encoded: bool = False
    encode_type: str = ""
    quality: int | None = None
    check_size: bool = False
    mean: PathLike | None = None
    shards: int | None = None
    shard_size: int | str | None = None
    """Records, or bytes with a unit, such as "2GB"."""
    workers: int | None = None
    on_error: str = "skip"
    max_skipped: int | None = None
    overwrite: bool = False
    resume: bool = False
    report: PathLike | None = None
    check_space: bool = True
    checkpoint_seconds: float = 10
    image_timeout: float = 60
    retry_seconds: float = 30

    def __post_init__(self) -> None:
        _check_ranges(self)
        _check_combinations(self)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def target_size(job: Job) -> tuple[int, int] | None:
    if job.resize is None:
        return None
    if isinstance(job.resize, int):
        return job.resize, job.resize
    return job.resize[0], job.resize[1]


def fixed_shape(job: Job) -> tuple[int, int, int] | None:
    """Channels, height and width, where the settings make them the same for every record."""
    size = target_size(job)
    if size is None or job.fit == "shorter":
        return None
    return 1 if job.gray else 3, size[1], size[0]


def stores_encoded(job: Job) -> bool:
    return job.encoded or bool(job.encode_type)


def settings(job: Job) -> dict[str, Any]:
    """All that decides the output, as JSON values. A resume must match it; the rest may change."""
    root = os.fsdecode(job.root)
    size = target_size(job)
    return {
        "root": root and os.path.abspath(root),
        "resize": size and list(size),
        "mean": job.mean is not None,
        **{name: getattr(job, name) for name in _SHAPE_THE_OUTPUT},
    }


def _is_whole(value: object, low: int, high: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and low <= value <= high


def _check_ranges(job: Job) -> None:
    if not os.fspath(job.out):
        raise UsageError("OUT is empty. Name the folder to create.")
    for name, choices in CHOICES.items():
        if (value := getattr(job, name)) not in choices:
            raise UsageError(f"{flag(name)} is {value!r}. Choose from {', '.join(choices)}.")
    for name, (low, high) in _WHOLE_NUMBERS.items():
        value = getattr(job, name)
        if (value is not None or name == "seed") and not _is_whole(value, low, high):
            raise UsageError(f"{flag(name)} is {value!r}. Give a whole number, {low} to {high:,}.")
    for name in _SECONDS:
        if not isinstance(value := getattr(job, name), int | float) or not value > 0:
            raise UsageError(f"{flag(name)} is {value!r}. Give a number of seconds above 0.")
    if job.resize is not None:
        sides = job.resize if isinstance(job.resize, tuple | list) else (job.resize, job.resize)
        if len(sides) != 2 or not all(_is_whole(side, 1, MAX_PIXELS) for side in sides):
            raise UsageError(f"--resize is {job.resize!r}. Give one or two sizes above 0.")
        if math.prod(sides) > MAX_PIXELS:
            raise UsageError(f"--resize is past the limit of {MAX_PIXELS:,} pixels.")
    if job.encode_type and job.encode_type.lower().removeprefix(".") not in ENCODE_TYPES:
        raise UsageError(
            f"--encode-type is {job.encode_type!r}. Choose from {', '.join(ENCODE_TYPES)}."
        )
    shard = job.shard_size
    if shard is not None and not _is_whole(
        text.parse_size(shard) if isinstance(shard, str) else shard, 1, 2**63
    ):
        raise UsageError(f"--shard-size is {shard!r}. Give records (50000) or bytes (2GB).")


def _check_combinations(job: Job) -> None:
    for name, default in (("fit", "squash"), ("resample", "linear")):
        if job.resize is None and getattr(job, name) != default:
            raise UsageError(f"{flag(name)} {getattr(job, name)} needs a size. Add --resize.")
    if job.mean is not None and job.fit == "shorter":
        raise UsageError("--mean needs one shape, and --fit shorter gives many. Use --fit crop.")
    if job.quality is not None and not stores_encoded(job):
        raise UsageError("--quality is for encoded records. Add --encoded or --encode-type jpg.")
    if job.shards is not None and job.shard_size is not None:
        raise UsageError("--shards and --shard-size both set the shards. Give one of them.")
