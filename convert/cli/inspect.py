import json
import os
from pathlib import Path

import click

from convert.cli.command import Command, switch, value
from convert.errors import UsageError
from convert.job import local_path

_OPTIONS = [
    switch("--json", "Print the same as JSON, with every class."),
    value("--sheet", "FILE.png", "Also draw a contact sheet, with labels and boxes."),
]


@click.command(cls=Command, params=list(_OPTIONS), short_help="Show what a dataset holds.")
@click.argument("dataset")
def inspect(dataset: str, sheet: str | None, **options: bool) -> None:
    """\b
    Examples:
      convert inspect train_lmdb
      convert inspect --sheet look.png photos.sframe

    With a manifest the answer comes at once. Without one, every record's label and shape is read.
    """
    from convert.commands import inspect
    from convert.dataset.find import find

    if sheet is not None:
        sheet = os.fspath(local_path("--sheet", sheet))
        if not sheet.lower().endswith(".png"):
            raise UsageError(f"--sheet is {sheet!r}. Give a name that ends in .png.")
    info = find(dataset)
    found = inspect.gather(info, show_progress=True)
    click.echo(json.dumps(found, indent=1) if options["json"] else inspect.as_text(found))
    if sheet is not None:
        from convert.dataset.records import Records
        from convert.report.sheet import draw_sheet

        draw_sheet(Records(info), Path(sheet))
