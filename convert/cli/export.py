from pathlib import Path

import click

from convert import text
from convert.cli.command import Command, say, switch
from convert.cli.workers import WORKERS
from convert.job import local_path

_OPTIONS = [
    switch("--fix-extensions", "Add the right extension to names without it. Keys then change."),
    WORKERS,
]


@click.command(cls=Command, params=list(_OPTIONS), short_help="Write a dataset's images as files.")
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
    commands = export_dataset(records, path, fix_extensions, workers, show_progress=True)
    say(f"Wrote {text.count(len(records), 'record')} to {text.show(folder)}. To convert them back:")
    for command in commands:
        click.echo(command.encode("utf-8", "surrogateescape"))
