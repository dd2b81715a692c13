"""--workers, for the commands that read a dataset."""

import click

from convert import machine
from convert.cli.command import value

WORKERS = value(
    "--workers",
    "N",
    "Reading processes. Default: the usable cores.",
    type=click.IntRange(1, 4096),
    default=machine.usable_cores,
)
