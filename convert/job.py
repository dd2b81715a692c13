"""The validated settings of a conversion. The command line and Python build the same Job."""

import math
import os
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import Any, TypeAlias

from convert import catalog, text
from convert.catalog import FORMATS
from convert.errors import UsageError

PathLike: TypeAlias = str | os.PathLike[str]
ColumnName: TypeAlias = str | int
"""A column's title, or its number from 1."""

MAX_PIXELS = 500_000_000  # Pixel-shift cameras reach 400 million.
MAX_SHARDS = 100_000  # Their names have five digits.
MAX_WORKERS = 4096
STANDARD_OUTPUT = "-"
SPLIT_NAME = r"[A-Za-z][A-Za-z0-9_-]{0,39}"
ENCODE_TYPES = ("jpg", "jpeg", "jpe", "png", "bmp", "tif", "tiff", "webp", "ppm", "pgm", "pnm")
LOSSY_TYPES = ("jpg", "jpeg", "jpe", "webp")
CHOICES = {
    "to": tuple(FORMATS),
    "box_frame": ("auto", "stored", "upright"),
    "box_format": ("auto", "xyxy", "xywh", "cxcywh", "yolo"),
    "channel_order": ("rgb", "bgr"),
    "device": ("auto", "cpu", "gpu", "dali-cpu"),
    "read_order": ("auto", "list", "disk"),
    "fit": ("auto", "squash", "crop", "pad", "shorter"),
    "resample": ("auto", "linear", "antialias", "fast"),
    "on_error": ("skip", "stop"),
}
_WHOLE_NUMBERS = {
    "seed": (0, 2**32 - 1),
    "quality": (1, 100),
    "shards": (1, MAX_SHARDS),
    "workers": (1, MAX_WORKERS),
    "readers": (1, 4096),
    "only_shard": (0, MAX_SHARDS - 1),
    "limit": (1, 2**63),
    "max_per_class": (1, 2**63),
    "label_offset": (0, 2**31),
}
_SECONDS = ("checkpoint_seconds", "image_timeout", "retry_seconds")
_OUTPUT_SETTINGS = (
    *("to", "fit", "resample", "gray", "shuffle", "seed"),
    *("encode_type", "quality", "shards", "shard_size", "multi_label", "box_frame"),
    *("scale", "pixel_mean", "pixel_std", "channel_order", "num_classes", "check_jpegs"),
    *("srgb", "range", "keep_metadata", "background", "split_stable"),
)
# These are stored only when they are given.
_OUTPUT_SETTINGS_IF_GIVEN = (
    *("image_column", "label_column", "box_columns", "box_format", "tags", "keep"),
    *("group_column", "split_column", "limit", "max_per_class", "label_offset"),
)
_ONE_COLUMN = ("image_column", "group_column", "split_column")
_SEVERAL_COLUMNS = ("label_column", "box_columns", "keep")


@dataclass(frozen=True)
class Job:
    """What to convert, and how. Each field is the `convert imageset` option of the same name.

    None or "auto" leaves the choice to the format and the source.
    """

    root: PathLike
    list_file: PathLike | None
    """None if `root` has a folder for each class, or is a dataset."""
    out: PathLike
    _: KW_ONLY
    to: str = catalog.DEFAULT
    resize: int | tuple[int, int] | None = None
    """One side of a square, or (width, height)."""
    fit: str = "auto"
    resample: str = "auto"
    gray: bool | None = None
    srgb: bool | None = None
    range: Sequence[float] | None = None
    """The samples of deep, signed or floating-point images that become 0 and 255."""
    keep_metadata: bool = False
    shuffle: bool | None = None
    seed: int = 0
    encoded: bool | None = None
    """By default, all but Caffe's formats and NNTrainer hold encoded images."""
    encode_type: str = ""
    quality: int | None = None
    check_size: bool = False
    mean: PathLike | None = None
    shards: int | None = None
    shard_size: int | str | None = None
    """Records, or bytes with a unit, such as "2GB"."""
    split: Mapping[str, float] | None = None
    """Each split's name and share, such as {"train": 0.9, "val": 0.1}."""
    split_stable: bool | None = None
    group_column: ColumnName | None = None
    split_column: ColumnName | None = None
    limit: int | None = None
    max_per_class: int | None = None
    exclude: PathLike | None = None
    classes: PathLike | None = None
    multi_label: bool | None = None
    image_column: ColumnName | None = None
    label_column: ColumnName | Sequence[ColumnName] | None = None
    tags: str | None = None
    """What separates the tags in a label's cell."""
    box_columns: Sequence[ColumnName] | None = None
    box_format: str = "auto"
    """As "xyxy", unless the columns seem to hold a width and a height."""
    box_frame: str = "auto"
    keep: ColumnName | Sequence[ColumnName] | None = None
    label_offset: int | None = None
    background: str | None = None
    """A colour's name, #rrggbb, or "none" to drop alpha."""
    scale: float = 1
    pixel_mean: Sequence[float] | None = None
    pixel_std: Sequence[float] | None = None
    channel_order: str | None = None
    num_classes: Sequence[int] | None = None
    """One count for each of an image's labels."""
    device: str = "auto"
    gpus: Sequence[int] | None = None
    workers: int | None = None
    readers: int | None = None
    read_order: str = "auto"
    scratch: PathLike | None = None
    cluster: str | None = None
    only_shard: int | None = None
    on_error: str = "skip"
    max_skipped: int | str | None = None
    """A count, or a share such as "10%"."""
    overwrite: bool = False
    resume: bool = False
    report: PathLike | Sequence[PathLike] | None = None
    check_space: bool = True
    check_jpegs: bool = True
    checkpoint_seconds: float = 10
    image_timeout: float = 60
    retry_seconds: float = 30

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, _without_numpy(getattr(self, field.name)))
        _check_paths(self)
        for name in ("root", "list_file", "out", "classes", "exclude", "mean", "scratch", "report"):
            object.__setattr__(self, name, expand_home(getattr(self, name)))
        _check_types(self)
        _check_ranges(self)
        _check_lists(self)
        _check_columns(self)
        _check_combinations(self)
        _check_format(self)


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
    default = FORMATS[job.to].encoded_by_default
    return bool(job.encode_type) or (default if job.encoded is None else job.encoded)


def report_paths(job: Job) -> list[PathLike]:
    """The reports that are files."""
    return [path for path in _reports(job) if path != STANDARD_OUTPUT]


def prints_report(job: Job) -> bool:
    return STANDARD_OUTPUT in _reports(job)


def _reports(job: Job) -> list[PathLike]:
    return [job.report] if isinstance(job.report, str | os.PathLike) else list(job.report or ())


def is_url(location: PathLike) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+(://|::)", os.fspath(location)))


def is_object_storage(out: PathLike) -> bool:
    return isinstance(out, str) and out.startswith("s3://")


def column_names(job: Job, option: str) -> tuple[ColumnName, ...]:
    """The columns that an option names, as a tuple even if there is one or none."""
    given = getattr(job, option)
    if given is None:
        return ()
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def _stored_channel_order(job: Job) -> str:
    """Encoded images count as rgb."""
    raw_order = FORMATS[job.to].raw_order or job.channel_order or "rgb"
    return "rgb" if stores_encoded(job) else raw_order


def expand_home(path: Any) -> Any:
    """Expand `~` as a shell would."""
    if isinstance(path, tuple | list):
        return type(path)(map(expand_home, path))
    if not isinstance(path, str | os.PathLike):
        return path
    if (expanded := os.path.expanduser(path)) == os.fspath(path):
        return path
    return expanded if isinstance(path, str) else Path(expanded)


def local_path(name: str, path: PathLike) -> PathLike:
    """Check and expand a path that must be local. A URL would make a folder called `s3:`."""
    _check_path(name, path)
    if not os.fspath(path):
        raise UsageError(f"{name} is empty. Give a path.")
    if is_url(path):
        raise UsageError(f"{name} is the URL {text.show(path)}. Give a path on a disk or a mount.")
    expanded: PathLike = expand_home(path)
    return expanded


def settings(job: Job) -> dict[str, Any]:
    """All that decides the output, as JSON values. A resume must match it; the rest may change."""
    root = os.fsdecode(job.root)
    size = target_size(job)
    given = (name for name in _OUTPUT_SETTINGS_IF_GIVEN if getattr(job, name) != getattr(Job, name))
    values = {name: getattr(job, name) for name in (*_OUTPUT_SETTINGS, *given)}
    values |= {name: column_names(job, name) for name in _SEVERAL_COLUMNS if name in values}
    if job.box_format == "xyxy":
        del values["box_format"]
    if not job.label_offset:
        values.pop("label_offset", None)
    values["channel_order"] = _stored_channel_order(job)
    return {
        "root": text.without_secrets(root) if is_url(root) else root and os.path.abspath(root),
        "resize": size and list(size),
        "encoded": stores_encoded(job),
        "mean": job.mean is not None,
        "split": job.split and [list(pair) for pair in job.split.items()],
        **{name: list(v) if isinstance(v, tuple) else v for name, v in values.items()},
    }


def _option_text(value: object, separator: str = ",") -> str:
    """A value as it would be written on the command line."""
    if isinstance(value, Mapping) and value:
        return ",".join(f"{name}={_option_text(share)}" for name, share in value.items())
    if isinstance(value, tuple | list) and value:
        return separator.join(map(_option_text, value))
    return f"{value:g}" if isinstance(value, float) else repr(value)


def _is_whole(value: object, low: int, high: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and low <= value <= high


def _without_numpy(value: Any) -> Any:
    """NumPy's numbers and arrays as Python's, which a manifest can hold."""
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_without_numpy, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _check_path(name: str, path: object) -> None:
    spelled = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(spelled, str) or "\0" in spelled:
        raise UsageError(f"{name} is {path!r}. Give a path.")


def _check_paths(job: Job) -> None:
    _check_path("ROOT", job.root)
    if not is_object_storage(job.out):
        local_path("OUT", job.out)
    for name, path in (
        ("LIST", job.list_file),
        ("--classes", job.classes),
        ("--exclude", job.exclude),
    ):
        if path is not None:
            _check_path(name, path)
    for name, path in (("--mean", job.mean), ("--scratch", job.scratch)):
        if path is not None:
            local_path(name, path)
    if job.report is not None:
        reports: Any = job.report if isinstance(job.report, tuple | list) else [job.report]
        for report in reports:
            local_path("--report", report)


def _check_types(job: Job) -> None:
    for name in (field.name for field in fields(job) if field.type in (bool, bool | None)):
        if (value := getattr(job, name)) not in (True, False, None):
            raise UsageError(f"{flag(name)} is {value!r}. Give True or False.")
    if not isinstance(job.cluster, str | None):
        raise UsageError(f"--cluster is {job.cluster!r}. Give auto, or an address.")


def _check_ranges(job: Job) -> None:
    for name, choices in CHOICES.items():
        if (value := getattr(job, name)) not in (*choices, getattr(Job, name)):
            raise UsageError(f"{flag(name)} is {value!r}. Choose from {', '.join(choices)}.")
    for name, (low, high) in _WHOLE_NUMBERS.items():
        value = getattr(job, name)
        is_unset = value is None and getattr(Job, name) is None
        if not is_unset and not _is_whole(value, low, high):
            raise UsageError(f"{flag(name)} is {value!r}. Give a whole number, {low} to {high:,}.")
    for name in _SECONDS:
        if not isinstance(value := getattr(job, name), int | float) or not value > 0:
            raise UsageError(
                f"{flag(name)} is {_option_text(value)}. Give a number of seconds above 0."
            )
    if job.resize is not None:
        sides = job.resize if isinstance(job.resize, tuple | list) else (job.resize, job.resize)
        if len(sides) != 2 or not all(_is_whole(side, 1, MAX_PIXELS) for side in sides):
            raise UsageError(
                f"--resize is {_option_text(job.resize, 'x')}. Give one or two sizes above 0."
            )
        if math.prod(sides) > MAX_PIXELS:
            raise UsageError(f"--resize is past the limit of {MAX_PIXELS:,} pixels.")
    if job.encode_type != "" and str(job.encode_type).lower().removeprefix(".") not in ENCODE_TYPES:
        raise UsageError(
            f"--encode-type is {job.encode_type!r}. Choose from {', '.join(ENCODE_TYPES)}."
        )
    most = job.max_skipped
    is_share = isinstance(most, str) and re.fullmatch(r"(100|[0-9]{1,2}(\.[0-9]{1,9})?)%", most)
    if not (most is None or is_share or _is_whole(most, 0, 2**63)):
        raise UsageError(f"--max-skipped is {most!r}. Give a count (100) or a share (10%).")
    shard = job.shard_size
    if shard is not None and not _is_whole(
        text.parse_size(shard) if isinstance(shard, str) else shard, 1, 2**63
    ):
        raise UsageError(f"--shard-size is {shard!r}. Give records (50000) or bytes (2GB).")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _check_lists(job: Job) -> None:
    channels = (1,) if job.gray else (1, 3)
    wanted: dict[str, tuple[Callable[[Any], bool], Container[int], str]] = {
        "gpus": (lambda v: _is_whole(v, 0, 1023), range(1, 1025), "GPU numbers, such as 0,1"),
        "num_classes": (lambda v: _is_whole(v, 1, 10**7), range(1, 1025), "counts, such as 20,100"),
        "pixel_mean": (_is_number, channels, "one number, or one for each channel"),
        "pixel_std": (
            lambda v: _is_number(v) and v > 0,
            channels,
            "numbers above 0, like the mean",
        ),
    }
    for name, (is_valid, lengths, advice) in wanted.items():
        if (values := getattr(job, name)) is not None and not (
            isinstance(values, tuple | list)
            and len(values) in lengths
            and all(map(is_valid, values))
        ):
            raise UsageError(f"{flag(name)} is {_option_text(values)}. Give {advice}.")
    if job.range is not None and not (
        isinstance(job.range, tuple | list)
        and len(job.range) == 2
        and all(map(_is_number, job.range))
        and job.range[0] < job.range[1]
    ):
        raise UsageError(f"--range is {_option_text(job.range)}. Give LO,HI, such as 0,4095.")
    if not _is_number(job.scale) or not job.scale:
        raise UsageError(f"--scale is {_option_text(job.scale)}. Give a number other than 0.")
    if job.split is not None and not (
        isinstance(job.split, Mapping)
        and all(isinstance(name, str) and re.fullmatch(SPLIT_NAME, name) for name in job.split)
        and all(_is_number(share) and share > 0 for share in job.split.values())
        and math.isclose(sum(job.split.values()), 1, abs_tol=1e-6)
    ):
        raise UsageError(
            f"--split is {_option_text(job.split)}. Give plain names with shares that add up to 1, "
            "such as train=0.9,val=0.1."
        )


def _check_columns(job: Job) -> None:
    for option in (*_ONE_COLUMN, *_SEVERAL_COLUMNS):
        names, given = column_names(job, option), getattr(job, option)
        valid = all(_is_whole(name, 1, 2**31) or (name and isinstance(name, str)) for name in names)
        if not valid or (option in _ONE_COLUMN and isinstance(given, tuple | list)):
            raise UsageError(
                f"{flag(option)} is {_option_text(given)}. Give a title, or a number from 1."
            )
    if job.box_columns is not None and len(column_names(job, "box_columns")) != 4:
        raise UsageError(
            f"--box-columns is {_option_text(job.box_columns)}. Give four, such as x0,y0,x1,y1."
        )
    if job.box_columns is None and job.box_format not in ("auto", "xyxy"):
        raise UsageError("--box-format says how to read --box-columns. Add those.")
    for option, example in (("tags", "' ' or '|'"), ("background", "white or '#336699'")):
        if (given := getattr(job, option)) is not None and not (given and isinstance(given, str)):
            raise UsageError(f"{flag(option)} is {given!r}. Give some text, such as {example}.")
    if job.background not in (None, "none", "white"):
        from convert.picture import background_colour  # Too heavy for every job to import.

        background_colour(str(job.background))
    if job.split_column is not None and (job.split or job.split_stable or job.group_column):
        raise UsageError("--split-column sets the splits. Drop the other options for them.")
    if not job.split and (job.split_stable or job.group_column is not None):
        needs = "--split-stable" if job.split_stable else "--group-column"
        raise UsageError(f"{needs} needs the shares. Add --split train=0.9,val=0.1 or the like.")


def check_ending(out: PathLike, to: str) -> None:
    if (named := catalog.named_by(os.fspath(out))) and named.name != to:
        raise UsageError(
            f"{text.show(out)} is named like {named.title}, but the format is {to}. Give "
            f"--to {named.name}, or another name."
        )


def _check_format(job: Job) -> None:
    info, kind = FORMATS[job.to], job.encode_type.lower().removeprefix(".")
    if not (job.resume and any(os.path.exists(f"{job.out}{end}") for end in ("", ".partial"))):
        check_ending(job.out, job.to)
    # What the format does anyway may be asked for.
    anyway = {"label_offset": 0, "channel_order": info.raw_order or "rgb"}
    for name, owner in catalog.foreign_options(job.to).items():
        if getattr(job, name) not in (getattr(Job, name), anyway.get(name)):
            raise UsageError(f"{flag(name)} is for --to {owner}.")
    if job.keep is not None and not info.columns:
        raise UsageError(f"{info.title} has no place for --keep. Use --to {catalog.FOR_COLUMNS}.")
    if info.shard_is == "file" and not stores_encoded(job):
        raise UsageError(
            f"{info.title} holds image files. For exact pixels, add --encode-type png."
        )
    if info.shard_is == "split" and ((job.shards or 1) > 1 or job.shard_size is not None):
        raise UsageError(f"{info.title} reads one file for each set, so it cannot have shards.")
    if info.one_shape and (stores_encoded(job) or job.fit == "shorter"):
        raise UsageError(
            f"{info.title} reads raw samples of one shape. Drop --encoded, --encode-type and "
            "--fit shorter."
        )
    if kind and info.encodings is not None and kind not in info.encodings:
        raise UsageError(f"--to {job.to} cannot hold {kind} images. Use --encode-type jpg or png.")
    if kind and kind not in LOSSY_TYPES and job.quality is not None:
        raise UsageError(f"{kind} is lossless, and has no quality. Drop --quality.")


def _check_combinations(job: Job) -> None:
    if job.gpus is not None and job.device not in ("auto", "gpu"):
        raise UsageError(f"--gpus has no use with --device {job.device}.")
    if job.gpus is not None and job.cluster is not None:
        raise UsageError("Ray gives each task its GPU. Drop --gpus.")
    if job.encoded is False and job.encode_type:
        raise UsageError("--encode-type stores image files, and --noencoded pixels. Drop one.")
    if job.read_order == "disk" and is_url(job.root):
        raise UsageError("--read-order disk needs files on a disk, and ROOT is a URL.")
    if job.only_shard is not None and (job.cluster is not None or job.overwrite):
        raise UsageError("--only-shard cannot go with --cluster or --overwrite.")
    for name in ("fit", "resample"):
        if job.resize is None and getattr(job, name) not in ("auto", getattr(catalog.CAFFE, name)):
            raise UsageError(f"{flag(name)} {getattr(job, name)} needs a size. Add --resize.")
    if job.mean is not None and job.fit == "shorter":
        raise UsageError("--mean needs one shape, and --fit shorter gives many. Use --fit crop.")
    if job.quality is not None and not stores_encoded(job):
        raise UsageError("--quality is for encoded records. Add --encoded or --encode-type jpg.")
    if job.shards is not None and job.shard_size is not None:
        raise UsageError("--shards and --shard-size both set the shards. Give one of them.")
