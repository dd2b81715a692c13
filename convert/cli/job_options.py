"""A Job's options on the command line, with Caffe's ways to give some of them."""

from typing import Any

from convert import job
from convert.catalog import LOSSY_TYPES, plain_type
from convert.cli.command import Option, section, switch, value
from convert.errors import UsageError, log
from convert.options import SWITCH, flag, whole

_SIDE = whole(-(2**63))


def _declare(name: str, option: job.Option) -> Option:
    if option.kind is SWITCH:
        declared = switch(flag(name), option.help)
    else:
        flags = "--to --backend" if name == "to" else flag(name)
        described = option.help + (
            f" Default: {option.default}." if type(option.default) is int else ""
        )
        declared = value(flags, option.kind.metavar, described, multiple=option.kind.repeats)
    declared.choices = option.kind.choices
    return section(option.section, declared, rare=option.section != job.COMMON)[0]


OPTIONS = [
    *(_declare(name, option) for name, option in job.OPTIONS.items()),
    *section(
        job.OPTIONS["resample"].section,
        value("--resize-width", "N", "With --resize-height, Caffe's way to say --resize."),
        value("--resize-height", "N", "0 for both means no resizing."),
        rare=True,
    ),
]
DRY_RUN_OPTIONS = section(
    "Before a long run",
    switch("--dry-run", "Predict time, size and bottleneck from a sample, and write nothing."),
    value("--price-per-hour", "X", "Predict the cost as well.", type=float),
)


def job_fields(typed: dict[str, Any], as_caffe: bool = False) -> dict[str, Any]:
    """The typed options as fields of a Job."""
    words = dict(typed)
    width, height = (_SIDE.parsed(s, words.pop(s, 0)) for s in ("resize_width", "resize_height"))
    fields = {name: job.OPTIONS[name].kind.parsed(name, word) for name, word in words.items()}
    if "resize" in fields and (width or height):
        raise UsageError("give either --resize, or --resize_width and --resize_height.")
    if width > 0 and height > 0:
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
        kind = plain_type(fields.get("encode_type", ""))
        if fields.get("encoded") and max(width, height) > 0 and kind in ("", *LOSSY_TYPES):
            fields.setdefault("quality", 95)  # Caffe encodes the files again in this case.
    if as_caffe and fields.get("encode_type"):
        fields.pop("encoded", None)  # There, a type wins over --encoded=false.
    if fields.get("on_error") == "stop" and "max_skipped" in fields:
        raise UsageError("--on-error stop skips no image. Drop it, or --max-skipped.")
    several = fields.get("tags") or len(fields.get("label_column", ())) > 1
    if several and fields.get("multi_label") is False:
        raise UsageError("--tags and several columns give several labels. Drop --nomulti-label.")
    return fields
