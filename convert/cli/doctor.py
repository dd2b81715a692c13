"""`convert doctor`."""

import json

import click

from convert.cli.command import Command, is_quiet, switch


@click.command(
    cls=Command,
    params=[switch("--json", "Print the findings as JSON.")],
    short_help="Check this machine, and say how to fix what is wrong.",
)
def doctor(**options: bool) -> int:
    """\b
    Examples:
      convert doctor
      convert doctor --json

    Shows the usable cores and memory, the JPEG library, the driver, CUDA and DALI, and decodes a
    test image on each path. The exit status is 1 if there is a problem.
    """
    from convert.commands.doctor import describe, examine

    found = examine()
    if options["json"] or found["problems"] or not is_quiet():
        click.echo(json.dumps(found, indent=2) if options["json"] else describe(found))
    return 1 if found["problems"] else 0
