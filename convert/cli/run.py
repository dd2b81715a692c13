"""`convert run`: a recipe's options and the typed ones, as a job for each split."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from convert import Job, catalog, text
from convert.catalog import FORMATS
from convert.cli.command import Command, given, say, section, value
from convert.cli.imageset import carry_out
from convert.cli.job_options import DRY_RUN_OPTIONS, OPTIONS, job_fields
from convert.errors import ConvertError, UsageError
from convert.job import expand_home, is_url, local_path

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
    from convert.commands.recipes import read_recipe

    splits, root = read_recipe(expand_home(recipe), _BY_NAME), expand_home(root)
    typed = {name: word for name, word in given(context).items() if name in _BY_NAME}
    if is_url(root) or not os.path.isdir(root):
        raise ConvertError(f"--root {text.show(root)} is not a folder. {splits[0].source}".strip())
    out = os.fspath(local_path("--out", out))
    # A fault in the last split must not show only after a day's work on the first.
    with_mean = next((split for split in splits if "mean" in split.options), splits[0])
    jobs = {
        split.name: _job(split, recipe, Path(root), Path(out), typed, split is with_mean)
        for split in _chosen(splits, options["only"], Path(root))
    }
    for name, job in jobs.items():
        inputs = (text.show(path) for path in (job.root, job.list_file) if path)
        say(f"{name}: {' with '.join(inputs)}")
        carry_out(job, options["dry_run"], options["price_per_hour"])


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


def _job(split: "Split", recipe: str, root: Path, out: Path, typed: Fields, mean: bool) -> Job:
    overridden = set(typed).union(*(names for names in _RIVALS if names & set(typed)))
    if "to" in typed:
        overridden |= set(catalog.foreign_options(typed["to"]))
    try:
        own = {k: _as_typed(k, v) for k, v in split.options.items() if k not in overridden}
        fields = job_fields(own)
    except UsageError as error:
        raise UsageError(f"{text.show(recipe)}: in {split.name}, {error}") from None
    if fields.get("mean"):
        fields["mean"] = out / fields["mean"]
    fields["report"] = [out / path for path in fields.get("report", ())]
    fields |= job_fields({k: v for k, v in typed.items() if k != "mean" or mean})
    fields["mean"] = fields.get("mean") or None
    fields["report"] = [_for_split(Path(path), split.name) for path in fields["report"]] or None
    kind = FORMATS.get(fields.get("to", ""))
    if kind and kind.shard_is == "split" and split.name != "train":
        fields.setdefault("split", {split.name: 1})  # That names its file, and its INI section.
    job = Job(root, None, out / split.name, **fields)
    inputs = split.locate(root)
    classes = job.classes or inputs.classes
    return dataclasses.replace(job, root=inputs.root, list_file=inputs.list_file, classes=classes)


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
