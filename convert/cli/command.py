"""What all commands share: help with options in groups, and completion."""

import logging
import textwrap
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from convert import text
from convert.cli.gflags import normalize
from convert.errors import log

_HELP_ALL, _QUIET = "convert.help_all", "convert.quiet"


class Option(click.Option):
    """An option that is listed under a heading in the help."""

    section = "Options"
    choices: Mapping[str, str] = MappingProxyType({})
    is_rare = False
    """If so, --help only names it."""

    def rows(self) -> list[tuple[str, str]]:
        """Its lines in the help: its own, and one for each choice."""
        own = f"{', '.join(self.opts)} {self.metavar or ''}".strip(), self.help or ""
        return [own, *((f"    {word}", does) for word, does in self.choices.items() if does)]

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if (self.metavar or "").startswith(("FILE", "DIR")):
            return [CompletionItem(incomplete, "dir" if self.metavar == "DIR" else "file")]
        choices = [word for word in self.choices if word.startswith(incomplete)]
        return [*map(CompletionItem, choices)] or super().shell_complete(ctx, incomplete)


def value(name: str, metavar: str, description: str, **settings: Any) -> Option:
    return Option(name.split(), metavar=metavar, help=description, **settings)


def switch(name: str, description: str) -> Option:
    return Option([f"{name}/--no{name[2:]}"], help=description)


def section(title: str, *options: Option, rare: bool = False) -> list[Option]:
    for option in options:
        option.section, option.is_rare = title, rare
    return list(options)


def given(context: click.Context) -> dict[str, Any]:
    """The arguments that the user typed. The others keep the defaults that Job has."""
    return {
        name: typed
        for name, typed in context.params.items()
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }


class Command(click.Command):
    """A command whose help names its rare options, and whose --help-all describes them."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        for param in self.params:
            if isinstance(param, click.Argument) and param.type is click.STRING:
                param.type = click.Path(readable=False)  # Any text, completed as a file's name.
        quiet = switch("--quiet", "Show no progress and no summary. Warnings and errors stay.")
        help_all = click.Option(["--help-all", "--helpfull"], is_flag=True, is_eager=True)
        for option, callback in ((quiet, _set_quiet), (help_all, _show_all_help)):
            option.callback, option.expose_value = callback, False
            self.params.append(option)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Each switch has an opposite, which would crowd the list."""
        items = super().shell_complete(ctx, incomplete.replace("_", "-"))
        opposites = {name for param in self.params for name in param.secondary_opts}
        return [i for i in items if incomplete.startswith("--no") or i.value not in opposites]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        described: dict[str, list[tuple[str, str]]] = {}
        named: dict[str, list[str]] = {}
        for option in (param for param in self.params if isinstance(param, Option)):
            if option.is_rare and not ctx.meta.get(_HELP_ALL):
                named.setdefault(option.section, []).extend(option.opts)
            else:
                described.setdefault(option.section, []).extend(option.rows())
        for title, rows in described.items():
            with formatter.section(title):
                _write_rows(formatter, rows)
        if named:
            with formatter.section("More options, which --help-all describes"):
                _write_rows(formatter, [(title, " ".join(flags)) for title, flags in named.items()])


class CaffeCommand(Command):
    """A command that Caffe has too, and that takes gflags' spellings."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # A line that the shell is completing may end anywhere.
            return super().parse_args(ctx, args)
        try:
            return super().parse_args(ctx, normalize(args, self.get_params(ctx)))
        except click.UsageError as error:
            error.ctx = ctx
            raise


def _write_rows(formatter: click.HelpFormatter, rows: list[tuple[str, str]]) -> None:
    """Click's own lists would break a flag at its hyphen."""
    column = max(len(term) for term, _ in rows) + 4
    for term, description in rows:
        lines = textwrap.fill(
            description,
            formatter.width,
            initial_indent=f"  {term}".ljust(column),
            subsequent_indent=" " * column,
            break_on_hyphens=False,
            break_long_words=False,
        )
        formatter.write(lines + "\n")


def _show_all_help(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted and not ctx.resilient_parsing:
        ctx.meta[_HELP_ALL] = True
        click.echo(ctx.get_help())
        ctx.exit()


def _set_quiet(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    ctx.meta[_QUIET] = wanted
    if wanted:
        log.logger.setLevel(logging.WARNING)


def is_quiet() -> bool:
    return bool(click.get_current_context().meta[_QUIET])


def say(message: str) -> None:
    """A summary or a hint, which --quiet drops."""
    if not is_quiet():
        complain(message)


def complain(message: str) -> None:
    """Messages go to standard error, as those of Caffe's tools do."""
    click.echo(text.without_secrets(message), err=True)
