"""`convert run`: a recipe's options and the typed ones, as a job for each split."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import convert
from convert import Job, catalog, text
from convert.catalog import FORMATS, FormatInfo
from convert.cli.command import Command, given, say, section, value
from convert.cli.imageset import carry_out
from convert.cli.job_options import DRY_RUN_OPTIONS, OPTIONS, job_fields
from convert.errors import ConvertError, UsageError
from convert.job import expand_home, is_object_storage, is_url, local_path
from convert.report.result import Forecast
from convert.report.summary import forecast_summary

if TYPE_CHECKING:
    from convert.commands.recipes import Split

Fields = dict[str, Any]
_OWN = section(
    "Recipe",
    value("--root", "DIR", "The folder that holds the dataset's files.", required=True),
    value("--out", "DIR", "Each split goes into a folder of its name in here.", required=True),
    value("--only", "SPLITS", "Convert these splits alone, such as train,val."),
)
_BY_NAME = {option.name or "": option for option in OPTIONS}
# A flag also overrides the recipe's other way of saying the same.
_RIVALS = ({"resize", "resize_width", "resize_height"}, {"shards", "shard_size"})


@click.command(
    cls=Command,
    params=[*_OWN, *OPTIONS, *DRY_RUN_OPTIONS],
    short_help="Convert a known dataset, by a recipe.",
)
@click.argument("recipe")
@click.pass_context
def run(context: click.Context, /, recipe: str, root: str, out: str, **options: Any) -> None:
    """\b
    Examples:
      convert run imagenet --root downloads/ --out imagenet/
      convert run places365 --root downloads/ --out places/ --resize 128 --resume

    RECIPE is cifar100, coco, imagenet, places365, or a TOML file of your own. Flags override its
    options. Nothing is downloaded.
    """
    from convert.commands.numbering import one_numbering
    from convert.commands.recipes import read_recipe

    splits, root = read_recipe(expand_home(recipe), _BY_NAME), expand_home(root)
    typed = {name: word for name, word in given(context).items() if name in _BY_NAME}
    if is_url(root) or not os.path.isdir(root):
        raise ConvertError(f"--root {text.show(root)} is not a folder. {splits[0].source}".strip())
    out = out if is_object_storage(out) else os.fspath(local_path("--out", out))
    # A fault in the last split must not show only after a day's work on the first.
    with_mean = next((split for split in splits if "mean" in split.options), splits[0])
    chosen, jobs = [split.name for split in _chosen(splits, options["only"], Path(root))], {}
    for split in splits:
        # The others are needed too, since they decide how the classes are numbered.
        with (
            contextlib.nullcontext() if split.name in chosen else contextlib.suppress(ConvertError)
        ):
            jobs[split.name] = _job(split, recipe, Path(root), out, typed, split is with_mean)
    forecasts = []
    with one_numbering(jobs, chosen) as agreed:
        for name, job in agreed.items():
            inputs = (text.show(path) for path in (job.root, job.list_file) if path)
            say(f"{name}: {' with '.join(inputs)}")
            if options["dry_run"]:
                forecasts.append(convert.dry_run(job, price_per_hour=options["price_per_hour"]))
                say(forecast_summary(forecasts[-1]))
            else:
                carry_out(job, False, options["price_per_hour"])
    if len(forecasts) > 1:
        say(_total(forecasts))


def _total(forecasts: list[Forecast]) -> str:
    """The splits take turns, so they share the scratch space."""
    parts = [
        text.count(sum(each.images for each in forecasts), "image"),
        text.duration(sum(each.seconds for each in forecasts)),
        f"{text.size(sum(each.output_bytes for each in forecasts))} of output",
    ]
    if scratch := max(each.scratch_bytes for each in forecasts):
        parts.append(f"{text.size(scratch)} of scratch space")
    if forecasts[0].cost is not None:
        parts.append(f"a cost of {sum(each.cost or 0 for each in forecasts):,.2f}")
    return f"Total for all splits: {', '.join(parts)}."


def _chosen(splits: list["Split"], only: str | None, root: Path) -> list["Split"]:
    if only is not None:
        names, wanted = [split.name for split in splits], [w.strip() for w in only.split(",")]
        if unknown := [word for word in wanted if word not in names]:
            raise UsageError(f"--only is {unknown[0]!r}. Choose from {', '.join(names)}.")
        return [split for split in splits if split.name in wanted]
    present = [split for split in splits if not (split.optional and split.is_absent(root))]
    for split in splits:
        if present and split not in present:
            say(f"{split.name}: left out, as its images are not in {text.show(root)}.")
    return present or splits


def _job(split: "Split", recipe: str, root: Path, out: str, typed: Fields, mean: bool) -> Job:
    overridden = set(typed).union(*(names for names in _RIVALS if names & set(typed)))
    if typed.get("to") in FORMATS and typed["to"] != split.options.get("to", catalog.DEFAULT):
        overridden |= _unfit(split.options, FORMATS[typed["to"]])
    try:
        own = {k: _as_typed(k, v) for k, v in split.options.items() if k not in overridden}
        fields = job_fields(own)
    except UsageError as error:
        raise UsageError(f"{text.show(recipe)}: in {split.name}, {error}") from None
    beside = Path() if is_object_storage(out) else Path(out)
    if fields.get("mean"):
        fields["mean"] = beside / fields["mean"]
    fields["report"] = [beside / path for path in fields.get("report", ())]
    fields |= job_fields({k: v for k, v in typed.items() if k != "mean" or mean})
    fields["mean"] = fields.get("mean") or None
    fields["report"] = [_for_split(Path(path), split.name) for path in fields["report"]] or None
    kind = FORMATS.get(fields.get("to", ""))
    named = kind and kind.shard_is in ("split", "file") and not fields.get("split_column")
    if named and split.name != "train":
        fields.setdefault("split", {split.name: 1})  # Such a format's files carry that name.
    job = Job(root, None, os.path.join(out, split.name), **fields)
    inputs = split.locate(root)
    classes = job.classes or inputs.classes
    return dataclasses.replace(job, root=inputs.root, list_file=inputs.list_file, classes=classes)


def _unfit(options: Fields, to: FormatInfo) -> set[str]:
    """A recipe's options that give way to a format which it was not written for."""
    unfit = set(catalog.foreign_options(to.name))
    if to.shard_is == "file":
        unfit |= {"mean"} if options.get("encoded", True) else {"mean", "encoded"}
    if to.shard_is == "split":
        unfit |= {"shards", "shard_size"}
    if to.one_shape:
        unfit |= {"encoded", "encode_type", "quality"}
    if to.encodings is not None and options.get("encode_type") not in to.encodings:
        unfit.add("encode_type")
    return unfit


def _for_split(report: Path, split: str) -> Path:
    return report.parent / f"{report.stem}-{split}{report.suffix}"


def _as_typed(name: str, setting: object) -> object:
    """A recipe's value as the command line would have given it, so that both are read alike."""
    option = _BY_NAME[name]
    if option.is_flag != isinstance(setting, bool):
        raise UsageError(f"{name} {'must' if option.is_flag else 'cannot'} be true or false.")
    if option.is_flag:
        return setting
    if isinstance(setting, dict):
        setting = [f"{key}={share}" for key, share in setting.items()]
    words = [str(part) for part in (setting if isinstance(setting, list) else [setting])]
    if option.multiple:
        return tuple(words)
    try:
        return option.type.convert(("x" if name == "resize" else ",").join(words), None, None)
    except click.BadParameter as error:
        raise UsageError(f"{name}: {error.message}") from None
