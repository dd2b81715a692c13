"""`convert run`: a recipe's options and the typed ones, as a job for each split."""

import contextlib
import dataclasses
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from convert import Job, catalog, text
from convert.catalog import FORMATS, LOSSY_TYPES, plain_type
from convert.cli.command import Command, given, say, section, value
from convert.cli.imageset import run_job
from convert.cli.job_options import DRY_RUN_OPTIONS, OPTIONS, job_fields
from convert.errors import ConvertError, UsageError
from convert.job import OPTIONS as JOB_OPTIONS
from convert.job import foreign_options
from convert.paths import STANDARD_OUTPUT, expand_home, is_object_storage, is_url, local_path
from convert.report.report_files import remove_reports
from convert.report.summary import total_summary

if TYPE_CHECKING:
    from convert.commands.recipes import Split

_Fields = dict[str, Any]
_RECIPE_OPTIONS = section(
    "Recipe",
    value("--root", "DIR", "The folder that holds the dataset's files.", required=True),
    value("--out", "DIR", "Each split goes into a folder of its name in here.", required=True),
    value("--only", "SPLITS", "Convert these splits alone, such as train,val."),
)
_BY_NAME = {option.name or "": option for option in OPTIONS}
# A flag also overrides the recipe's other way of saying the same.
_ALTERNATIVES = ({"resize", "resize_width", "resize_height"}, {"shards", "shard_size"})
_FORMAT_DEPENDENT = ("encoded", "encode_type", "quality", "shards", "shard_size")


@click.command(
    cls=Command,
    params=[*_RECIPE_OPTIONS, *OPTIONS, *DRY_RUN_OPTIONS],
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
    from convert.commands.recipes import read_recipe, shared_numbering

    splits, root = read_recipe(expand_home(recipe), _BY_NAME), expand_home(root)
    typed = {name: word for name, word in given(context).items() if name in _BY_NAME}
    only = None if options["only"] is None else [*map(str.strip, options["only"].split(","))]
    for split in (split for split in splits if only is None or split.name in only):
        remove_reports(set(_reports(split, typed, out)) - {STANDARD_OUTPUT})
    if is_url(root) or not os.path.isdir(root):
        raise ConvertError(f"--root {text.show(root)} is not a folder. {splits[0].source}".strip())
    out = out if is_object_storage(out) else os.fspath(local_path("--out", out))
    with_mean = next((split for split in splits if "mean" in split.options), splits[0])
    chosen = [split.name for split in _chosen(splits, only, Path(root))]
    # All jobs are built first, so that a fault in the last does not show after a day's work.
    # Splits that are not chosen are tried too, since they decide how the classes are numbered.
    jobs = {}
    for split in splits:
        flags = typed | {"mean": ""} if "mean" in typed and split is not with_mean else typed
        try:
            jobs[split.name] = _located_job(split, flags, Path(root), out)
        except ConvertError:
            if split.name in chosen:
                raise
    forecasts = []
    with shared_numbering(jobs, chosen) as numbered:
        for name, job in numbered.items():
            inputs = (text.show(path) for path in (job.root, job.list_file) if path)
            say(f"{name}: {' with '.join(inputs)}")
            if forecast := run_job(job, options["dry_run"], options["price_per_hour"]):
                forecasts.append(forecast)
    if len(forecasts) > 1:
        say(total_summary(forecasts))


def _chosen(splits: list["Split"], only: list[str] | None, root: Path) -> list["Split"]:
    if only is not None:
        names = [split.name for split in splits]
        if unknown := [word for word in only if word not in names]:
            raise UsageError(f"--only is {unknown[0]!r}. Choose from {', '.join(names)}.")
        return [split for split in splits if split.name in only]
    present = [split for split in splits if not (split.optional and split.is_absent(root))]
    for split in splits:
        if present and split not in present:
            say(f"{split.name}: left out, as its images are not in {text.show(root)}.")
    return present or splits


def _located_job(split: "Split", typed: _Fields, root: Path, out: str) -> Job:
    """A fault is blamed on the first of these that has it: the flags, [options], the split."""

    def fault_with(options: _Fields) -> str:
        try:
            _job(dataclasses.replace(split, options=options), typed, root, out)
        except UsageError as error:
            return str(error)
        return ""

    if (fault := fault_with(split.options)) and fault != fault_with({}):
        table = "options" if fault == fault_with(split.shared) else f"splits.{split.name}"
        raise UsageError(f"{split.recipe}: in [{table}], {fault}")
    job, paths = _job(split, typed, root, out), split.locate(root)
    classes = job.classes or paths["classes"]
    job = dataclasses.replace(job, root=paths["root"], list_file=paths["list"], classes=classes)
    located: _Fields = {n: _under(root, getattr(job, n)) for n in ("captions", "masks")}
    located["pair"] = job.pair and {name: _under(root, own) for name, own in job.pair.items()}
    return dataclasses.replace(job, **{n: own for n, own in located.items() if n not in typed})


def _under(root: Path, source: Any) -> Any:
    """A recipe's folders lie in --root. A column's title and an ending stay as they are."""
    is_there = isinstance(source, str) and "/" in source and (root / source.split("/*")[0]).exists()
    return os.path.join(root, source) if is_there else source


def _job(split: "Split", typed: _Fields, root: Path, out: str) -> Job:
    from_recipe = _recipe_fields(split, typed, Path() if is_object_storage(out) else Path(out))
    fields = from_recipe | job_fields(typed)
    fields["mean"] = fields.get("mean") or None
    fields["report"] = _reports(split, typed, out) or None
    info = FORMATS.get(fields.get("to", ""))
    files_name_the_split = info and not info.has_split_folders
    if files_name_the_split and split.name != "train" and not fields.get("split_column"):
        fields.setdefault("split", {split.name: 1})
    make = partial(Job, root, None, os.path.join(out, split.name))
    if _changes_format(split, typed):
        # Of the recipe's options that depend on the format, those stay that this one accepts.
        names = (*_FORMAT_DEPENDENT, *foreign_options(typed["to"]))
        doubtful = {name: fields.pop(name) for name in names if name in from_recipe}
        for name, setting in doubtful.items():
            tried = fields | {name: JOB_OPTIONS[name].checked(name, setting)}
            with contextlib.suppress(UsageError):
                make(**tried)
                fields = tried
    return make(**fields)


def _recipe_fields(split: "Split", typed: _Fields, folder: Path) -> _Fields:
    """The recipe's options that no flag overrides. Its mean goes into `folder`."""
    overridden = set(typed).union(*(names for names in _ALTERNATIVES if names & set(typed)))
    if _changes_format(split, typed) and not FORMATS[typed["to"]].holds_pixels:
        overridden.add("mean")
    if typed.get("encoded") is False:
        overridden |= {"encode_type", "quality"}
    if kind := plain_type(typed.get("encode_type", "")):
        overridden |= {"encoded"} if kind in LOSSY_TYPES else {"encoded", "quality"}
    fields = job_fields(
        {k: _option_value(k, v) for k, v in split.options.items() if k not in overridden}
    )
    if fields.get("mean"):
        fields["mean"] = folder / fields["mean"]
    return fields


def _changes_format(split: "Split", typed: _Fields) -> bool:
    return typed.get("to") in FORMATS and typed["to"] != split.options.get("to", catalog.DEFAULT)


def _reports(split: "Split", typed: _Fields, out: str) -> list[str]:
    """Each has the split's name in its own. A recipe's go into the output folder."""
    folder, given = "", typed.get("report")
    if given is None:
        folder, given = "" if is_object_storage(out) else out, split.options.get("report", [])
    reports = []
    for word in map(str, given if isinstance(given, tuple | list) else [given]):
        path = Path(expand_home(os.path.join(folder, word)))
        own = path.parent / f"{path.stem}-{split.name}{path.suffix}"
        reports.append(word if word == STANDARD_OUTPUT else os.fspath(own))
    return reports


def _option_value(name: str, setting: object) -> object:
    """A recipe's value as the command line would have given it, so that both are read alike."""
    option = _BY_NAME[name]
    if option.is_flag != isinstance(setting, bool):
        raise UsageError(f"{name} {'must' if option.is_flag else 'cannot'} be true or false.")
    if option.is_flag:
        return setting
    if isinstance(setting, dict):
        setting = [f"{key}={share}" for key, share in setting.items()]
    words = [str(part) for part in (setting if isinstance(setting, list) else [setting])]
    return tuple(words) if option.multiple else ("x" if name == "resize" else ",").join(words)
