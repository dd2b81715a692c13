"""A request for a conversion. Each option is declared here, for Python and the command line."""

# ruff: noqa: RUF009

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from convert import catalog, options, text
from convert.catalog import FORMATS, LOSSY_TYPES, MAX_SHARDS, plain_type
from convert.errors import UsageError
from convert.fields import CAPTION, MASK
from convert.options import (
    COLUMN,
    COLUMNS,
    SECONDS,
    SWITCH,
    ColumnName,
    Kind,
    choice,
    flag,
    several,
    whole,
)
from convert.paths import STANDARD_OUTPUT, PathLike, any_path, is_object_storage, is_url, local_path
from convert.settings import MANY_SIZES

Table: TypeAlias = Any
"""A DataFrame, an Arrow table, or a list of dicts."""
MAX_WORKERS = 4096
_ENCODED = ", ".join(name for name, kind in FORMATS.items() if kind.encoded_by_default)
_SHARDED = ", ".join(name for name, kind in FORMATS.items() if kind.shard_bytes)
_MEANS = several(options.NUMBER, "one number, or one for each channel", (1, 3))
_SPREADS = several(options.POSITIVE, "one number above 0, or one for each channel", (1, 3))
_CORNERS = several(COLUMN, "four columns, such as x0,y0,x1,y1", (4,))._replace(metavar="A,B,C,D")
_GPUS = several(whole(0, 1023), "GPU numbers, such as 0,1")
_SIDES = several(whole(1, 16_384), "the least and the greatest, such as 512,2048", (2,))._replace(
    metavar="LO,HI"
)
_COUNTS = several(whole(1, 10**7), "counts, such as 20,100")
_FITS = {
    "auto": "crop, but pad with boxes or masks, and squash for Caffe.",
    "squash": "Stretch it, whatever its proportions.",
    "crop": "Take the largest centred part.",
    "pad": "Centre all of it on black.",
    "shorter": "Keep its proportions, and cover the size.",
    "longer": "Keep its proportions, and fit inside the size.",
    "bucket": "Crop it to the nearest of a few shapes of that area.",
}
_FILTERS = {
    "auto": "antialias, but linear for Caffe.",
    "linear": "OpenCV's INTER_LINEAR. A strong reduction aliases.",
    "antialias": "A triangle as wide as the reduction, like Pillow's bilinear.",
    "draft": "Decode a large JPEG at a smaller scale, then antialias.",
    "fast": "The same smaller scale, then linear.",
}
_BOX_FORMATS = {
    "auto": "As their titles say, or else xyxy.",
    "xyxy": "Two corners, in pixels.",
    "xywh": "The top left corner and the size, in pixels.",
    "cxcywh": "The centre and the size, in pixels.",
    "yolo": "The centre and the size, from 0 to 1.",
    "none": "Read no boxes, only the labels.",
}
_BOX_FRAMES = {
    "auto": "As the annotation's size shows, or else skip the image.",
    "stored": "On the pixels as the file holds them.",
    "upright": "On the image as viewers show it.",
}
_READ_ORDERS = {
    "auto": "disk where seeks are slow, or else list.",
    "list": "That of the output.",
    "disk": "As they lie on the disk, by way of scratch files.",
}


class Option(NamedTuple):
    """The declaration of a Job's field."""

    section: str
    """Its heading in the help."""
    kind: Kind
    help: str
    default: Any
    is_setting: bool = True
    """It is stored with the output, and a resume must have the same value."""
    only_for: str | None = None
    """The one format that takes it."""

    def checked(self, name: str, value: Any) -> Any:
        is_default = type(value) is type(self.default) and value == self.default
        return value if is_default else self.kind.checked(name, value)


def _declare(section: str, kind: Kind, help: str, default: Any = None, **more: Any) -> Any:
    """A field of Job. If "auto" is among its choices, that is its default."""
    option = Option(section, kind, help, "auto" if "auto" in kind.choices else default, **more)
    return dataclasses.field(default=option.default, metadata={"option": option})


COMMON = "Common options"
_common = partial(_declare, COMMON)
_output = partial(_declare, "Output")
_subset = partial(_declare, "Splits and subsets")
_pixels = partial(_declare, "Pixels")
_labels = partial(_declare, "Labels")
_fields = partial(_declare, "More fields", is_setting=False)  # The list's checksum covers these.
_checks = partial(_declare, "Checks", is_setting=False)
_speed = partial(_declare, "Speed", is_setting=False)
_machines = partial(_declare, "Many machines", is_setting=False)
_tfrecord = partial(_declare, "For TFRecord", only_for="tfrecord")
_nntrainer = partial(_declare, "For NNTrainer", only_for="nntrainer")


@dataclasses.dataclass(frozen=True)
class Job:
    """What to convert, and how. Each field is the `convert imageset` option of the same name.

    None or "auto" leaves the choice to the format and the source.
    """

    root: PathLike
    list_file: PathLike | Table | None
    """None if `root` has a folder for each class, or is a dataset."""
    out: PathLike
    _: dataclasses.KW_ONLY

    to: str = _common(
        choice("FORMAT", {name: info.purpose for name, info in FORMATS.items()}),
        f"What to write. Default: {catalog.DEFAULT}.",
        catalog.DEFAULT,
    )
    resize: int | tuple[int, int] | None = _common(
        options.SIZE, "The size of the records. Default: each image's own."
    )
    fit: str = _common(choice("HOW", _FITS), "How an image gets that size.")
    shuffle: bool | None = _common(
        SWITCH, "Store the images in a random order. On, except for Caffe."
    )
    split: Mapping[str, float] | None = _common(
        options.SHARES, "Splits, such as train=0.9,val=0.1."
    )
    limit: int | None = _common(whole(1), "Take only N images, chosen at random.")
    resume: bool = _common(
        SWITCH, "Continue from the last checkpoint, if there is one.", False, is_setting=False
    )
    overwrite: bool = _common(
        SWITCH, "Replace existing output, once the new one is complete.", False, is_setting=False
    )
    append: bool = _common(
        SWITCH, "Add the images that existing output lacks.", False, is_setting=False
    )

    relabel: bool = _output(
        SWITCH, "With --append, give stored images their new labels.", False, is_setting=False
    )
    seed: int = _output(whole(0, 2**32 - 1), "Chooses the order, the splits and a subset.", 0)
    mean: PathLike | None = _output(
        options.LOCAL_FILE, "Also write the mean image, as Caffe's BlobProto."
    )
    shards: int | None = _output(
        whole(1, MAX_SHARDS), f"Write N shards. Default: 1, but several for {_SHARDED}."
    )
    shard_size: int | str | None = _output(
        options.SHARD_SIZE, "Write shards of this many records (50000) or bytes (2GB)."
    )
    report: PathLike | Sequence[PathLike] | None = _output(
        options.LOCAL_FILES,
        "Save figures as FILE.json or FILE.html; - prints them.",
        is_setting=False,
    )

    split_stable: bool | None = _subset(
        SWITCH, "An image never changes its split, unless --nosplit-stable."
    )
    group_column: ColumnName | None = _subset(
        COLUMN, "Keep rows with the same value here in one split."
    )
    split_column: ColumnName | None = _subset(COLUMN, "Take each image's split from this column.")
    join_splits: bool | None = _subset(SWITCH, "Forget the splits that the source has.")
    max_per_class: int | None = _subset(whole(1), "Take at most N of each class.")
    min_size: int | None = _subset(whole(1), "Drop the images whose short side is under N pixels.")
    max_aspect: float | None = _subset(
        options.RATIO, "Drop the images whose long side is over R times the short."
    )
    # The list's checksum covers what this file and that of --classes hold, wherever they lie.
    exclude: PathLike | None = _subset(
        options.FILE, "Leave out the images that it names, one on each line.", is_setting=False
    )

    resample: str = _pixels(choice("HOW", _FILTERS), "The filter for resizing.")
    upscale: bool | None = _pixels(
        SWITCH, "Enlarge small images. On, except for --fit longer and bucket."
    )
    bucket_step: int | None = _pixels(
        whole(1, 4096), "The sides of a bucket are multiples of this. Default: 64."
    )
    bucket_sides: Sequence[int] | None = _pixels(
        _SIDES, "A bucket's least and greatest side. Default: half and twice --resize."
    )
    transform: Callable[[dict[str, Any]], Any] | str | None = _pixels(
        options.FUNCTION, "Your own function, which may change or drop each sample."
    )
    gray: bool | None = _pixels(SWITCH, "Store one channel.")
    srgb: bool | None = _pixels(
        SWITCH, "Convert pixels by their colour profile. On, except for Caffe."
    )
    range: Sequence[float] | None = _pixels(
        options.RANGE, "The samples of deep or signed images that become 0 and 255."
    )
    background: str | None = _pixels(
        options.COLOUR, "The colour behind transparency. Default: white. none drops alpha."
    )
    keep_metadata: bool = _pixels(
        SWITCH, "Leave EXIF and the like in files that are stored as they are.", False
    )
    encoded: bool | None = _pixels(
        SWITCH, f"Store image files, not pixels. The default for {_ENCODED}."
    )
    encode_type: str = _pixels(
        options.FILE_TYPE, "Encode them again as jpg, png, webp, bmp or tiff.", ""
    )
    quality: int | None = _pixels(
        whole(1, 100), "Encode again as JPEG or WebP at this quality, 1 to 100. Default: 95."
    )

    classes: PathLike | None = _labels(
        options.FILE,
        "Class names in order, one on each line, or a folder of class folders.",
        is_setting=False,
    )
    multi_label: bool | None = _labels(SWITCH, "Take several labels, or fractions, for each image.")
    image_column: ColumnName | None = _labels(
        COLUMN, "LIST's column of images: a title, or a number from 1."
    )
    label_column: ColumnName | Sequence[ColumnName] | None = _labels(
        COLUMNS, "LIST's column of labels, or several."
    )
    tags: str | None = _labels(
        options.words("SEPARATOR", "some text, such as ' ' or '|'"),
        "The label is a list of tags, with this between them.",
    )
    label: bool | None = _labels(SWITCH, "With --nolabel, store none, whatever the source has.")
    box_columns: Sequence[ColumnName] | None = _labels(
        _CORNERS, "The four columns that give a box."
    )
    box_format: str = _labels(choice("FORMAT", _BOX_FORMATS), "What those four numbers are.")
    box_frame: str = _labels(
        choice("FRAME", _BOX_FRAMES), "Where the boxes were drawn, if EXIF turns the image."
    )

    captions: ColumnName | PathLike | None = _fields(
        options.SOURCE,
        "Store a text, from a column, an ending (.txt) or a folder. none stores none.",
    )
    masks: ColumnName | PathLike | None = _fields(
        options.SOURCE, "Store a class mask: from a column, an ending (_mask.png) or a folder."
    )
    mask_pad: int | None = _fields(
        whole(0, 65_535), "The value around a padded mask. Default: 255.", is_setting=True
    )
    pair: Mapping[str, ColumnName | PathLike] | None = _fields(
        options.PAIRS, "Store another image, with the same crop. May be repeated."
    )
    sizes: bool | None = _fields(
        SWITCH, "Store each image's width and height, and its original ones.", is_setting=True
    )
    keep: ColumnName | Sequence[ColumnName] | None = _fields(
        COLUMNS,
        "Also store these columns, or all, or none. A dataset keeps all by default.",
        is_setting=True,
    )

    check_size: bool = _checks(SWITCH, "Stop if the records differ in shape.", False)
    on_error: str = _checks(
        choice("HOW", {"skip": "List it in skipped.tsv, and go on.", "stop": "End the run."}),
        "What to do at a bad image. Default: skip.",
        "skip",
    )
    max_skipped: int | str | None = _checks(
        options.COUNT_OR_SHARE,
        "How many images may be skipped. Default: 5%, but no whole split or class.",
    )
    check_space: bool = _checks(
        SWITCH, "Refuse output that will not fit, unless --nocheck-space.", True
    )
    image_timeout: float = _checks(SECONDS, "Seconds that one image may decode.", 60)
    retry_seconds: float = _checks(SECONDS, "How long to retry a failing read or upload.", 30)

    workers: int | None = _speed(
        whole(1, MAX_WORKERS), "The most decoding processes. Default: the usable cores."
    )
    device: str = _speed(
        choice("DEVICE", {"auto": "The faster, as timed on a sample.", **catalog.DEVICES}),
        "What decodes the images.",
    )
    gpus: Sequence[int] | None = _speed(_GPUS, "The GPUs to use. Default: 0.")
    check_jpegs: bool = _speed(
        SWITCH, "Check JPEGs on the CPU before DALI, unless --nocheck-jpegs.", True, is_setting=True
    )
    readers: int | None = _speed(whole(1, 4096), "Reads in flight. Default: tuned while running.")
    read_order: str = _speed(choice("ORDER", _READ_ORDERS), "The order in which files are read.")
    scratch: PathLike | None = _speed(
        options.FOLDER, "Where a pass in disk order keeps its files. Default: near OUT."
    )
    checkpoint_seconds: float = _speed(SECONDS, "Time between checkpoints.", 10)

    cluster: str | None = _machines(
        options.words("ADDRESS", "auto, or an address"),
        "Run the shards on a Ray cluster: auto, or its address.",
    )
    only_shard: int | None = _machines(
        whole(0, MAX_SHARDS - 1), "Convert this shard alone, as in a job array."
    )

    label_offset: int | None = _tfrecord(
        whole(0, 2**31), "The first class's number: 0, or for boxes 1."
    )

    scale: float = _nntrainer(options.FACTOR, "Multiply pixels by this, such as 1/255.", 1)
    pixel_mean: Sequence[float] | None = _nntrainer(_MEANS, "Then subtract this from each channel.")
    pixel_std: Sequence[float] | None = _nntrainer(_SPREADS, "Then divide each channel by this.")
    channel_order: str | None = _nntrainer(
        choice("ORDER", {"rgb": "Red first.", "bgr": "Blue first."}),
        "The order of the planes. Default: rgb.",
    )
    num_classes: Sequence[int] | None = _nntrainer(_COUNTS, "The length of each one-hot label.")

    def __post_init__(self) -> None:
        checked = {
            "root": any_path("ROOT", self.root),
            "list_file": _checked_list(self.list_file),
            "out": self.out if is_object_storage(self.out) else local_path("OUT", self.out),
        }
        for name, option in OPTIONS.items():
            checked[name] = option.checked(name, getattr(self, name))
        vars(self).update(checked)
        _check_combinations(self)
        _check_format(self)


OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(Job) if field.metadata
}


def _checked_list(given: Any) -> Any:
    return given if given is None or is_table(given) else any_path("LIST", given)


def is_table(given: object) -> bool:
    """Whether a LIST is a table in memory."""
    ways_to_arrow = "__arrow_c_stream__", "to_parquet"
    return isinstance(given, list | tuple) or any(hasattr(given, way) for way in ways_to_arrow)


def foreign_options(to: str) -> list[str]:
    """The options that are for other formats."""
    return [name for name, option in OPTIONS.items() if option.only_for not in (None, to)]


def _check_combinations(job: Job) -> None:
    if job.append and (job.overwrite or job.only_shard is not None):
        raise UsageError("--append cannot go with --overwrite or --only-shard.")
    if job.relabel and not job.append:
        raise UsageError("--relabel needs --append.")
    if job.box_columns is not None and job.box_format == "none":
        raise UsageError("--box-format none reads no boxes. Drop it, or --box-columns.")
    if job.split_column is not None and job.join_splits:
        raise UsageError(
            "--split-column sets the splits, and --join-splits forgets them. Drop one."
        )
    for name in ("label_column", "tags", "multi_label", "classes", "box_columns", "max_per_class"):
        if job.label is False and getattr(job, name):
            raise UsageError(f"--nolabel stores no label. Drop it, or {flag(name)}.")
    if not job.split and (job.split_stable or job.group_column is not None):
        needs = "--split-stable" if job.split_stable else "--group-column"
        raise UsageError(f"{needs} needs the shares. Add --split train=0.9,val=0.1 or the like.")
    for name in ("pixel_mean", "pixel_std"):
        if job.gray and len(getattr(job, name) or ()) > 1:
            raise UsageError(f"{flag(name)} has three numbers, and --gray stores one channel.")
    if job.gpus is not None and job.device not in ("auto", "gpu"):
        raise UsageError(f"--gpus has no use with --device {job.device}.")
    if job.gpus is not None and job.cluster is not None:
        raise UsageError("Ray gives each task its GPU. Drop --gpus.")
    if job.encoded is False and job.encode_type:
        raise UsageError("--encode-type stores image files, and --noencoded pixels. Drop one.")
    if job.read_order == "disk" and is_url(job.root):
        raise UsageError("--read-order disk needs files on a disk, and ROOT is a URL.")
    root = re.sub(r"^(\w+::)*s3a?://", "s3://", os.fspath(job.root)).rstrip("/")
    lies_inside = is_object_storage(job.out) and str(job.out).rstrip("/").startswith(f"{root}/")
    if lies_inside and job.list_file is None:
        raise UsageError("OUT lies inside ROOT, where it would become a class. Choose another.")
    if job.only_shard is not None and (job.cluster is not None or job.overwrite):
        raise UsageError("--only-shard cannot go with --cluster or --overwrite.")
    for name, plain in (("fit", "squash"), ("resample", "linear")):
        if job.resize is None and getattr(job, name) not in ("auto", plain):
            raise UsageError(f"{flag(name)} {getattr(job, name)} needs a size. Add --resize.")
    if job.mean is not None and job.fit in MANY_SIZES:
        raise UsageError(f"--mean needs one shape, and --fit {job.fit} gives many. Use --fit crop.")
    if job.upscale and job.resize is None:
        raise UsageError("--upscale needs a size. Add --resize.")
    if job.upscale is not None and not job.upscale and job.fit not in MANY_SIZES:
        raise UsageError(
            f"--noupscale is for --fit {text.either(MANY_SIZES)}. To leave small images out, add "
            "--min-size."
        )
    for name in ("bucket_step", "bucket_sides"):
        if getattr(job, name) is not None and job.fit != "bucket":
            raise UsageError(f"{flag(name)} is for --fit bucket.")
    if job.quality is not None and not stores_encoded(job):
        raise UsageError("--quality is for encoded records. Add --encoded or --encode-type jpg.")
    if job.shards is not None and job.shard_size is not None:
        raise UsageError("--shards and --shard-size both set the shards. Give one of them.")


def _check_format(job: Job) -> None:
    info, kind = FORMATS[job.to], plain_type(job.encode_type)
    if not (job.resume and any(os.path.exists(f"{job.out}{end}") for end in ("", ".partial"))):
        catalog.check_ending(job.out, job.to)
    # What the format does anyway may be asked for.
    anyway = {"label_offset": 0, "channel_order": info.raw_order or "rgb"}
    for name in foreign_options(job.to):
        if getattr(job, name) not in (OPTIONS[name].default, anyway.get(name)):
            raise UsageError(f"{flag(name)} is for --to {OPTIONS[name].only_for}.")
    if job.append and not info.has_shards:
        raise UsageError(
            f"{info.title}'s files keep no names, so they cannot grow. Give --overwrite in place "
            "of --append: that keeps the classes' numbers and the images' splits."
        )
    if not info.holds_pixels and not stores_encoded(job):
        raise UsageError(
            f"{info.title} holds image files. For exact pixels, add --encode-type png."
        )
    if not info.has_shards and ((job.shards or 1) > 1 or job.shard_size is not None):
        raise UsageError(f"{info.title} reads one file for each set, so it cannot have shards.")
    if info.encodings == () and stores_encoded(job):
        raise UsageError(f"{info.title} reads raw samples. Drop --encoded and --encode-type.")
    if kind and info.encodings is not None and kind not in info.encodings:
        raise UsageError(f"--to {job.to} cannot hold {kind} images. Use --encode-type jpg or png.")
    if kind and kind not in LOSSY_TYPES and job.quality is not None:
        raise UsageError(f"{kind} is lossless, and has no quality. Drop --quality.")


def report_paths(job: Job) -> list[PathLike]:
    """The reports that are files."""
    return [path for path in values_of(job)["report"] or () if path != STANDARD_OUTPUT]


def prints_report(job: Job) -> bool:
    return STANDARD_OUTPUT in (values_of(job)["report"] or ())


def values_of(job: Job) -> dict[str, Any]:
    """All its fields, each in its plain form."""
    return {
        name: OPTIONS[name].kind.plain(value) if name in OPTIONS and value is not None else value
        for name, value in vars(job).items()
    }


def sources_of(job: Job) -> dict[str, str]:
    """The SOURCE of each field that an option asks for, by the field's name."""
    values = values_of(job)
    given = {CAPTION: values["captions"], MASK: values["masks"], **(values["pair"] or {})}
    return {name: own for name, own in given.items() if own and (name, own) != (CAPTION, "none")}


def resumes(job: Job) -> bool:
    return job.resume or job.only_shard is not None


def stores_encoded(job: Job) -> bool:
    default = FORMATS[job.to].encoded_by_default
    return bool(job.encode_type) or (default if job.encoded is None else job.encoded)
