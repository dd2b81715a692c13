"""--workers, for the commands that read a dataset."""

import click

from convert.cli.command import value
from convert.system import resources

WORKERS = value(
    "--workers",
    "N",
    "Reading processes. Default: the usable cores.",
    type=click.IntRange(1, 4096),
    default=resources.usable_cores,
)
