"""`convert audit`."""

import json
import os
from pathlib import Path
from typing import Any

import click

from convert import text
from convert.cli.command import Command, is_quiet, say, switch, value
from convert.cli.datasets import WORKERS
from convert.errors import UsageError
from convert.paths import local_path
from convert.report.report_files import is_html, remove_reports, write_in_place


@click.command(
    cls=Command,
    params=[
        value("--report", "FILE.html", "Also show the copies side by side, worst first."),
        value("--list", "FILE", "Also write the names to drop, for --exclude."),
        switch("--json", "Print the summary as JSON, with every group of copies."),
        WORKERS,
    ],
    short_help="Find duplicates, and leaks between splits.",
)
@click.argument("datasets", nargs=-1, required=True, metavar="DATASET...")
def audit(datasets: tuple[str, ...], workers: int, **options: Any) -> int:
    """\b
    Examples:
      convert audit --report audit.html photos_lmdb
      convert audit --list drop.txt train_lmdb val_lmdb

    Finds exact and near copies, copies in different splits or datasets, copies with different
    labels, and blank images. Exits with 1 if it finds a leak. It changes no dataset.
    """
    from convert.commands.audit import findings, output, page
    from convert.commands.audit.search import Collection
    from convert.dataset.find import find_all

    if prints_page := options["report"] == "-":
        if options["json"]:
            raise UsageError("--report - and --json both need the standard output. Drop one.")
        options["report"] = None
    report, names = (
        None if options[name] is None else Path(local_path(f"--{name}", options[name]))
        for name in ("report", "list")
    )
    remove_reports([report] if report else [])
    if report and not is_html(report):
        raise UsageError(f"--report is {os.fspath(report)!r}. Give a name that ends in .html.")
    collection = Collection([info for dataset in datasets for info in find_all(dataset)])
    output.check_outputs(collection, report, names)
    found = findings.audit(collection, workers, show_progress=not is_quiet())
    if prints_page:
        click.echo(page.render(found))
        say(output.as_text(found))
    elif options["json"]:
        click.echo(json.dumps(output.as_json(found), indent=1))
    else:
        click.echo(output.as_text(found))
    if names:
        dropped = output.names_to_drop(found)
        write_in_place(names, b"".join(name + b"\n" for name in dropped))
        advice = " To drop them, convert again with --exclude and that file." if dropped else ""
        say(f"Wrote {text.count(len(dropped), 'name')} to {text.show(names)}.{advice}")
    if report:
        write_in_place(report, page.render(found).encode())
        say(f"Wrote the report to {text.show(report)}.")
    elif (found.groups or found.blanks) and not (names or options["json"] or prints_page):
        say("To see them, add --report audit.html. To list the copies, add --list drop.txt.")
    return int(any(group.leaks for group in found.groups))
