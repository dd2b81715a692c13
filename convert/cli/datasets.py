"""The commands that take finished datasets."""

import json
from pathlib import Path
from typing import Any

import click

import convert
from convert import catalog, text
from convert.cli.command import CaffeCommand, Command, complain, given, is_quiet, say, switch, value
from convert.cli.job_options import OPTIONS, job_fields
from convert.commands.audit import SOURCE_OPTIONS
from convert.errors import ConvertError, UsageError, log
from convert.job import MAX_WORKERS
from convert.paths import local_path
from convert.report.report_files import write_in_place
from convert.report.summary import summary
from convert.system import resources

_VERIFY_VERSION = 1
_WORKERS = value(
    "--workers",
    "N",
    "Reading processes. Default: the usable cores.",
    type=click.IntRange(1, MAX_WORKERS),
    default=resources.usable_cores,
)


@click.command(
    cls=Command,
    params=[
        value("--to", "FORMAT", "For Caffe's stores: lmdb (the default) or leveldb."),
        switch("--overwrite", "Replace existing output, once the new one is complete."),
    ],
    short_help="Join several datasets into one.",
)
@click.argument("inputs", nargs=-1, required=True, metavar="IN...")
@click.argument("out")
def merge(inputs: tuple[str, ...], out: str, to: str | None, overwrite: bool) -> None:
    """\b
    Examples:
      convert merge train_shards train_lmdb
      convert merge train_lmdb more_lmdb all_lmdb

    Records are copied without decoding, split by split. Classes are joined by name. The shards of
    an LMDB or a LevelDB become one store.
    """
    say(summary(convert.merge(inputs, out, to=to, overwrite=overwrite, progress=not is_quiet())))


@click.command(
    cls=Command,
    params=[
        switch("--json", "Print the same as JSON, with every class."),
        value("--sheet", "FILE.png", "Also draw a contact sheet, with labels and boxes."),
    ],
    short_help="Show what a dataset holds.",
)
@click.argument("dataset")
def inspect(dataset: str, sheet: str | None, **options: bool) -> None:
    """\b
    Examples:
      convert inspect train_lmdb
      convert inspect --sheet look.png photos.sframe

    DATASET may also be a recipe's output folder, or a URL. With a manifest the answer comes
    at once. Without one, every record's label and shape is read.
    """
    from convert.commands.inspect import as_text, gather_one
    from convert.dataset import named

    if sheet is not None and (path := Path(local_path("--sheet", sheet))).suffix.lower() != ".png":
        raise UsageError(f"--sheet is {sheet!r}. Give a name that ends in .png.")
    facts = {}
    for one in named.datasets(dataset):
        facts[one.split] = gather_one(one, show_progress=not is_quiet())
        if not options["json"]:
            heading = ("\n" if len(facts) > 1 else "") + f"{one.shown}\n" if one.split else ""
            click.echo(heading + as_text(facts[one.split]))
        if sheet is not None:
            from convert.report.contact_sheet import draw_sheet

            draw_sheet(one.info, path.with_stem(f"{path.stem}-{one.split}") if one.split else path)
    for line in named.unfinished_splits(dataset):
        log.warning(line)
    if options["json"]:
        click.echo(json.dumps(facts.get(None) or {"datasets": facts}, indent=1))


@click.command(
    cls=Command,
    params=[
        switch("--decode", "Decode every record even where there are checksums."),
        switch("--json", "Print the result as JSON."),
        _WORKERS,
    ],
    short_help="Check a dataset for damage.",
)
@click.argument("dataset")
def verify(dataset: str, decode: bool, workers: int, **options: bool) -> None:
    """\b
    Examples:
      convert verify train_lmdb
      convert verify train/shard-00003
      convert verify s3://bucket/imagenet

    Reads everything and checks it against the manifest's checksums. Without a manifest, checks
    that every record parses and decodes. Names each damaged shard, and then exits with 1. DATASET
    may also be a recipe's output folder.
    """
    from convert.commands.verify import verify_one
    from convert.dataset import named

    damaged, faults, total = [], list[str](), 0
    for one in named.datasets(dataset):
        found = verify_one(one, decode, workers, show_progress=not is_quiet())
        faults, total = faults + found.faults, total + found.records
        if found.faults:
            complain("\n".join(found.faults))
            damaged.append(f"{one.shown} is damaged.")
        elif not (options["json"] or is_quiet()):
            checks = ["the checksums match"] if one.info.manifest else []
            checks += ["every record decodes"] if decode or not one.info.manifest else []
            records = text.count(found.records, "record")
            click.echo(f"{one.shown} is sound: {records}, and {' and '.join(checks)}.")
    faults += (unfinished := named.unfinished_splits(dataset))
    if options["json"]:
        result = {"sound": not faults, "records": total, "faults": faults}
        click.echo(json.dumps({"format_version": _VERIFY_VERSION, **result}, indent=1))
    if faults:
        raise ConvertError(" ".join(damaged + unfinished))


@click.command(
    cls=Command,
    params=[
        switch(
            "--fix-extensions", "Add the right extension to names without it. Keys then change."
        ),
        _WORKERS,
    ],
    short_help="Write a dataset's images as files.",
)
@click.argument("dataset")
@click.argument("folder", metavar="DIR")
def export(dataset: str, folder: str, fix_extensions: bool, workers: int) -> None:
    """\b
    Examples:
      convert export train_lmdb train_files
      convert export --fix-extensions photos.sframe/val val_files

    Writes DIR/images and a list, and prints the command that converts them back to the same
    records. Encoded records are written untouched, and raw ones as PNG under their own names.
    """
    from convert.commands.export import export_dataset
    from convert.dataset.records import open_records

    path = Path(local_path("DIR", folder))
    records = open_records(dataset)
    commands = export_dataset(records, path, fix_extensions, workers, show_progress=not is_quiet())
    say(f"Wrote {text.count(len(records), 'record')} to {text.show(folder)}. To convert them back:")
    for command in commands:
        click.echo(command.encode("utf-8", "surrogateescape"))


@click.command(
    cls=CaffeCommand,
    params=[
        value(
            "--backend",
            "FORMAT",
            "Caffe's flag: lmdb or leveldb. The files tell the format anyway.",
            type=click.Choice([n for n, row in catalog.FORMATS.items() if row.store_files]),
        ),
        _WORKERS,
    ],
    short_help="Compute a dataset's mean image.",
)
@click.argument("dataset")
@click.argument("file", required=False)
def mean(dataset: str, file: str | None, backend: str | None, workers: int) -> None:
    """\b
    Examples:
      convert mean train_lmdb mean.binaryproto
      compute_image_mean --backend=leveldb train_leveldb mean.binaryproto

    Writes the mean as Caffe's BlobProto, and prints each channel's mean, in the order B, G, R.
    Without FILE it only prints. Of several splits, the first is used.
    """
    from convert.commands.mean import compute_mean
    from convert.dataset.records import open_records

    path = None if file is None else Path(local_path("FILE", file))
    planes, count = compute_mean(open_records(dataset), path, workers, show_progress=not is_quiet())
    # Scripts look for these lines in the log of Caffe's tool.
    show = say if path else complain  # Without FILE, they are the result.
    show(f"Processed {count} files.")
    show(f"Number of channels: {len(planes)}")
    for channel, plane in enumerate(planes):
        show(f"mean_value channel [{channel}]: {plane.mean():g}")


@click.command(
    cls=Command,
    params=[
        value("--report", "FILE.html", "Also show the copies side by side, worst first."),
        value("--list", "FILE", "Also write the names to drop, for --exclude."),
        switch("--json", "Print the summary as JSON, with every group of copies."),
        _WORKERS,
        *(option for option in OPTIONS if option.name in SOURCE_OPTIONS),
    ],
    short_help="Find duplicates, and leaks between splits.",
)
@click.argument("sources", nargs=-1, required=True, metavar="ROOT [LIST] | DATASET...")
@click.pass_context
def audit(context: click.Context, /, sources: tuple[str, ...], workers: int, **options: Any) -> int:
    """\b
    Examples:
      convert audit --report audit.html photos/
      convert audit --split-column fold images/ labels.csv
      convert audit --list drop.txt train_lmdb val_lmdb

    Finds exact and near copies, copies in different splits or datasets, copies with different
    labels or captions, and blank images. It takes datasets, folders of images, or a ROOT and a LIST
    as convert imageset does. Exits with 1 if it finds a leak. It changes no image and no dataset.
    """
    from convert.commands.audit import drop_list, findings, inputs, output, result

    if prints_page := options["report"] == "-":
        if options["json"]:
            raise UsageError("--report - and --json both need the standard output. Drop one.")
        options["report"] = None
    report = inputs.prepare_report(options["report"])
    names = None if options["list"] is None else Path(local_path("--list", options["list"]))
    fields = job_fields({k: v for k, v in given(context).items() if k in SOURCE_OPTIONS})
    with inputs.opened(*inputs.separate_list(sources), fields) as collection:
        inputs.check_outputs(collection, report, names)
        found = findings.examine(collection, workers, show_progress=not is_quiet())
        page = output.as_page(found) if report or prints_page else ""
    if prints_page:
        click.echo(page)
        say(output.as_text(found))
    elif options["json"]:
        click.echo(result.as_json(found))
    else:
        click.echo(output.as_text(found))
    if names:
        dropped = drop_list.names_to_drop(found)
        write_in_place(names, b"".join(name + b"\n" for name in dropped))
        advice = " To drop them, convert with --exclude and that file." if dropped else ""
        say(f"Wrote {text.count(len(dropped), 'name')} to {text.show(names)}.{advice}")
    if report:
        write_in_place(report, page.encode())
        say(f"Wrote the report to {text.show(report)}.")
    elif (found.groups or found.blanks) and not (names or options["json"] or prints_page):
        say("To see them, add --report audit.html. To list the copies, add --list drop.txt.")
    return int(any(group.leaks for group in found.groups))
