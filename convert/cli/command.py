"""What all commands share: gflags' spellings, and help that has its options in groups."""

from typing import Any

import click
from click.core import ParameterSource

from convert import text
from convert.cli.gflags import normalize


class Option(click.Option):
    """An option that stands under a heading in the help."""

    def __init__(self, *arguments: Any, section: str = "Options", **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.section = section


def value(name: str, metavar: str, description: str, **settings: Any) -> Option:
    return Option(name.split(), metavar=metavar, help=description, **settings)


def switch(name: str, description: str) -> Option:
    return Option([f"{name}/--no{name[2:]}"], help=description)


def section(title: str, *options: Option) -> list[Option]:
    for option in options:
        option.section = title
    return list(options)


def given(context: click.Context) -> dict[str, Any]:
    """The arguments that the user typed. The others keep the defaults that Job has."""
    return {
        name: typed
        for name, typed in context.params.items()
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }


class Command(click.Command):
    """A command that takes gflags' spellings."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, normalize(args, self.get_params(ctx)))
        except click.UsageError as error:
            error.ctx = ctx
            raise

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for option in self.params:
            if isinstance(option, Option):
                term = f"{', '.join(option.opts)} {option.metavar or ''}".strip()
                sections.setdefault(option.section, []).append((term, option.help or ""))
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=24)


def say(message: str) -> None:
    """Like Caffe's tools, we tell of a run on standard error."""
    click.echo(text.without_secrets(message), err=True)
