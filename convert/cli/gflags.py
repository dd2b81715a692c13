"""Caffe's command line is gflags'. This rewrites each of its spellings as one that Click reads."""

import os
from collections.abc import Iterable, Iterator

import click

from convert import text

_TRUE, _FALSE = ("1", "t", "true", "y", "yes"), ("0", "f", "false", "n", "no")
# Caffe's tools also take the flags of its logging library. They are accepted and do nothing.
_LOG_SWITCHES = ("logtostderr", "alsologtostderr", "colorlogtostderr", "log-prefix")
_LOG_VALUES = ("v", "vmodule", "minloglevel", "stderrthreshold", "log-dir", "logbuflevel")
_GFLAGS_VALUES = ("flagfile", "undefok", "fromenv", "tryfromenv")
_MAX_DEPTH = 16


def normalize(words: list[str], options: Iterable[click.Parameter]) -> list[str]:
    ours = [option for option in options if isinstance(option, click.Option)]
    switches = {name.lstrip("-") for option in ours if option.is_flag for name in option.opts}
    valued = {name.lstrip("-") for option in ours if not option.is_flag for name in option.opts}
    flags, positionals, unknown, tolerated = [], [], [], set(_LOG_SWITCHES + _LOG_VALUES)
    for name, value in _read(iter(words), valued.union(_LOG_VALUES, _GFLAGS_VALUES), 0):
        if name is None:
            positionals.append(value or "")
        elif name == "undefok":
            tolerated |= set((value or "").replace("_", "-").split(","))
        elif name in valued:
            flags.append(f"--{name}={value}")
        elif name in switches:
            on = value is None or _parse_bool(name, value)
            if on or name not in ("help", "h", "help-all", "helpfull"):
                flags.append("--help" if name == "h" else f"--{'' if on else 'no'}{name}")
        elif name.startswith("no") and name[2:] in switches:
            flags.append(f"--{name}")
        else:
            unknown.append(name)
    flags += [f"--{name}" for name in unknown if not {name, name.removeprefix("no")} & tolerated]
    return [*flags, "--", *positionals]


def _read(
    words: Iterator[str], valued: set[str], depth: int
) -> Iterator[tuple[str | None, str | None]]:
    """Each flag's name and value, or None and a positional argument."""
    for word in words:
        if word == "--":
            yield from ((None, rest) for rest in words)
        elif not word.startswith("-") or word == "-":
            yield None, word
        else:
            name, equals, given = word.removeprefix("-").removeprefix("-").partition("=")
            name, value = name.replace("_", "-"), given if equals else None
            if name in valued and value is None and (value := next(words, None)) is None:
                raise click.UsageError(f"--{name} needs a value.")
            if name in ("flagfile", "fromenv", "tryfromenv"):
                if depth >= _MAX_DEPTH:
                    raise click.UsageError(f"--{name}={text.show(value or '')} includes itself.")
                for source in filter(None, (value or "").split(",")):
                    more = _from_file(source) if name == "flagfile" else _from_env(source, name)
                    yield from _read(iter(more), valued, depth + 1)
            else:
                yield name, value


def _from_file(path: str) -> list[str]:
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = [line.strip() for line in file]
    except OSError as error:
        raise click.UsageError(f"cannot read {text.show(path)}: {error.strerror}.") from None
    for number, line in enumerate(lines, 1):
        if line and not line.startswith(("-", "#")):
            raise click.UsageError(f"{text.show(path)}:{number}: this is not a flag.")
    return [line for line in lines if line.startswith("-")]


def _from_env(name: str, how: str) -> list[str]:
    value = os.environ.get(f"FLAGS_{name}")
    if value is None and how == "fromenv":
        raise click.UsageError(f"FLAGS_{name} is not in the environment.")
    return [] if value is None else [f"--{name}={value}"]


def _parse_bool(name: str, value: str) -> bool:
    if value.lower() not in _TRUE + _FALSE:
        raise click.UsageError(f"--{name} is {value!r}. Give true or false.")
    return value.lower() in _TRUE
