"""The options that make a Job."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from convert.catalog import FORMATS
from convert.cli.command import section, switch, value
from convert.cli.gflags import Integer
from convert.errors import UsageError, log
from convert.job import LOSSY_TYPES, flag

_INT = Integer()
_FIRST, *_OTHERS, _LAST = FORMATS
_ENCODED = ", ".join(name for name, kind in FORMATS.items() if kind.encoded_by_default)
_SHARDED = ", ".join(name for name, kind in FORMATS.items() if kind.shard_bytes)
_rare = partial(section, rare=True)

OPTIONS = [
    *section(
        "Common options",
        value(
            "--to --backend", "FORMAT", f"{_FIRST} (the default), {', '.join(_OTHERS)} or {_LAST}."
        ),
        value("--resize", "WxH|N", "The size of the records. Default: each image's own."),
        value("--fit", "HOW", "crop, pad, shorter or squash. Default: crop, or for Caffe squash."),
        switch("--shuffle", "Store the images in a random order. The default, but for Caffe."),
        value("--split", "SHARES", "Splits, such as train=0.9,val=0.1."),
        value("--limit", "N", "Take only N images, chosen at random.", type=_INT),
        switch("--resume", "Continue from the last checkpoint, if there is one."),
        switch("--overwrite", "Replace existing output, once the new one is complete."),
    ),
    *_rare(
        "Output",
        value("--seed", "N", "Chooses the order, the splits and a subset. Default: 0.", type=_INT),
        value("--mean", "FILE", "Also write the mean image, as Caffe's BlobProto."),
        value(
            "--shards", "N", f"Write N shards. Default: 1, but several for {_SHARDED}.", type=_INT
        ),
        value("--shard-size", "SIZE", "Or shards of this many records (50000) or bytes (2GB)."),
        value(
            "--report",
            "FILE",
            "Save figures as FILE.json or FILE.html; - prints them.",
            multiple=True,
        ),
    ),
    *_rare(
        "Splits and subsets",
        switch("--split-stable", "An image never changes its split, unless --nosplit-stable."),
        value("--group-column", "COLUMN", "Keep rows with the same value here in one split."),
        value("--split-column", "COLUMN", "Take each image's split from this column."),
        value("--max-per-class", "N", "Take at most N of each class.", type=_INT),
        value("--exclude", "FILE", "Leave out the names in it, one on each line."),
    ),
    *_rare(
        "Pixels",
        value(
            "--resize-width", "N", "With --resize-height, Caffe's way to say --resize.", type=_INT
        ),
        value("--resize-height", "N", "0 for both means no resizing.", type=_INT),
        value("--resample", "HOW", "antialias (the default), linear (Caffe's default), or fast."),
        switch("--gray", "Store one channel."),
        switch("--srgb", "Convert pixels by their colour profile. The default, but for Caffe."),
        value("--range", "LO,HI", "The samples of deep or signed images that become 0 and 255."),
        value("--background", "COLOUR", "Behind transparency. Default: white; or none."),
        switch("--keep-metadata", "Leave EXIF and the like in files that are stored as they are."),
        switch("--encoded", f"Store image files, not pixels. The default for {_ENCODED}."),
        value("--encode-type", "TYPE", "Encode them again as jpg, png, webp, bmp or tiff."),
        value(
            "--quality",
            "N",
            "Encode again as JPEG or WebP at this quality, 1 to 100. Default: 95.",
            type=_INT,
        ),
    ),
    *_rare(
        "Labels",
        value(
            "--classes",
            "FILE",
            "Class names in order, one on each line, or a folder of class folders.",
        ),
        switch("--multi-label", "Take several labels, or fractions, for each image."),
        value("--image-column", "COLUMN", "LIST's column of images: a title, or a number from 1."),
        value("--label-column", "COLUMNS", "LIST's column of labels, or several."),
        value("--tags", "SEPARATOR", "The label is a list of tags, with this between them."),
        value("--keep", "COLUMNS", "Also store these columns, such as caption,id."),
        value("--box-columns", "A,B,C,D", "The four columns that give a box."),
        value("--box-format", "FORMAT", "Their layout: xyxy (the default), xywh, cxcywh or yolo."),
        value("--box-frame", "FRAME", "Boxes lie on the stored or on the upright image."),
    ),
    *_rare(
        "Checks",
        switch("--check-size", "Stop if the records differ in shape."),
        value("--on-error", "HOW", "At a bad image: skip (the default) or stop."),
        value(
            "--max-skipped",
            "N|N%",
            "How many images may be skipped. Default: 5%, but no whole split or class.",
        ),
        switch("--check-space", "Refuse output that will not fit, unless --nocheck-space."),
        value(
            "--image-timeout", "S", "Seconds that one image may decode. Default: 60.", type=float
        ),
        value("--retry-seconds", "S", "How long to retry a failing read. Default: 30.", type=float),
    ),
    *_rare(
        "Speed",
        value(
            "--workers", "N", "The most decoding processes. Default: the usable cores.", type=_INT
        ),
        value("--device", "DEVICE", "auto (the default: the faster), cpu, gpu or dali-cpu."),
        value("--gpus", "N,N", "The GPUs to use. Default: 0."),
        switch("--check-jpegs", "Check JPEGs on the CPU before DALI, unless --nocheck-jpegs."),
        value("--readers", "N", "Reads in flight. Default: tuned while running.", type=_INT),
        value("--read-order", "ORDER", "auto (the default), list, or disk where seeks are slow."),
        value("--scratch", "DIR", "Where a pass in disk order keeps its files. Default: near OUT."),
        value("--checkpoint-seconds", "S", "Time between checkpoints. Default: 10.", type=float),
    ),
    *_rare(
        "Many machines",
        value("--cluster", "ADDRESS", "Run the shards on a Ray cluster: auto, or its address."),
        value("--only-shard", "N", "Convert this shard alone, as in a job array.", type=_INT),
    ),
    *_rare(
        "For TFRecord",
        value("--label-offset", "N", "The first class's number: 0, or for boxes 1.", type=_INT),
    ),
    *_rare(
        "For NNTrainer",
        value("--scale", "X", "Multiply pixels by this, such as 1/255."),
        value("--pixel-mean", "X,X,X", "Then subtract this from each channel."),
        value("--pixel-std", "X,X,X", "Then divide each channel by this."),
        value("--channel-order", "ORDER", "rgb (the default) or bgr."),
        value("--num-classes", "N,N", "The length of each one-hot label."),
    ),
]

DRY_RUN_OPTIONS = section(
    "Before a long run",
    switch("--dry-run", "Predict time, size and bottleneck from a sample, and write nothing."),
    value("--price-per-hour", "X", "Predict the cost as well.", type=float),
)


def job_fields(typed: dict[str, Any], as_caffe: bool = False) -> dict[str, Any]:
    """The typed options as fields of a Job."""
    fields = dict(typed)
    width, height = fields.pop("resize_width", 0), fields.pop("resize_height", 0)
    if "resize" in fields:
        if width or height:
            raise UsageError("give either --resize, or --resize_width and --resize_height.")
        fields["resize"] = _parse_resize(fields["resize"])
    elif width > 0 and height > 0:
        fields["resize"] = width, height
    elif (width or height) and not as_caffe:
        raise UsageError(
            f"--resize-width is {width} and --resize-height is {height}. Give both above 0, or "
            f"for a square --resize {max(width, height, 0) or 256}."
        )
    elif width or height:
        log.warning(
            f"--resize_width is {width} and --resize_height is {height}, so, as in Caffe, nothing "
            "is resized. Give both, or use --resize."
        )
        kind = fields.get("encode_type", "").lower().removeprefix(".")
        if fields.get("encoded") and max(width, height) > 0 and kind in ("", *LOSSY_TYPES):
            fields.setdefault("quality", 95)  # Caffe encodes the files again in this case.
    if as_caffe and fields.get("encode_type"):
        fields.pop("encoded", None)  # There, a type wins over --encoded=false.
    _check_typed(fields)
    for name in ("shard_size", "max_skipped"):
        if re.fullmatch(r"[0-9]{1,18}", fields.get(name, "")):
            fields[name] = int(fields[name])
    for name, (parse, example) in _PARSERS.items():
        if name in fields:
            try:
                fields[name] = parse(fields[name])
            except (ValueError, ArithmeticError):
                raise UsageError(f"{flag(name)} is {fields[name]!r}. Give {example}.") from None
    return fields


def _check_typed(fields: dict[str, Any]) -> None:
    """Pairs of which one would be ignored. In a Job, that one may be a default."""
    if fields.get("on_error") == "stop" and "max_skipped" in fields:
        raise UsageError("--on-error stop skips no image. Drop it, or --max-skipped.")
    several = fields.get("tags") or "," in fields.get("label_column", "")
    if several and fields.get("multi_label") is False:
        raise UsageError("--tags and several columns give several labels. Drop --nomulti-label.")


def _number(word: str) -> float:
    numerator, slash, denominator = word.partition("/")
    return float(numerator) / float(denominator) if slash else float(word)


def _shares(word: str) -> dict[str, float]:
    pairs = [part.split("=") for part in word.split(",")]
    shares = {name.strip(): _number(share) for name, share in pairs}
    if len(shares) < len(pairs):
        raise ValueError("a name is repeated")
    return shares


def _several(parse: Callable[[str], object]) -> Callable[[str], object]:
    return lambda word: tuple(map(parse, word.split(",")))


_PARSERS: dict[str, tuple[Callable[[str], object], str]] = {
    "split": (_shares, "different names with shares, such as train=0.9,val=0.1"),
    "scale": (_number, "a number, such as 0.5 or 1/255"),
    "range": (_several(_number), "two numbers, such as 0,4095"),
    "pixel_mean": (_several(_number), "numbers, such as 0.485,0.456,0.406"),
    "pixel_std": (_several(_number), "numbers, such as 0.229,0.224,0.225"),
    "num_classes": (_several(int), "counts, such as 20,100"),
    **dict.fromkeys(("label_column", "box_columns", "keep"), (_several(str), "columns")),
    "gpus": (_several(int), "GPU numbers, such as 0,1"),
}


def _parse_resize(word: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,10})(?:[xX]([0-9]{1,10}))?", word)):
        raise UsageError(f"--resize is {word!r}. Give a side (256), or width x height (320x240).")
    return int(match[1]), int(match[2] or match[1])
