"""The entry points, and the one place where errors and signals become messages and exit codes."""

import difflib
import gc
import logging
import os
import re
import shlex
import sys
from typing import NoReturn

import click

from convert import text
from convert.cli.command import complain
from convert.cli.datasets import audit, export, inspect, mean, merge, verify
from convert.cli.doctor import doctor
from convert.cli.imageset import imageset
from convert.cli.run import run
from convert.errors import ConvertError, UsageError, explained, log
from convert.system import resources, signals, streams
from convert.version import VERSION

_FAILED, _WRONG_USAGE = 1, 2
_HELP = ["--help", "-h"]
_OTHER_TOOLS_NAMES = {
    **dict.fromkeys(("--format", "--output-format"), "--to"),
    **dict.fromkeys(("--size", "--image-size"), "--resize"),
    **dict.fromkeys(("--jobs", "--num-workers"), "--workers"),
}
_MAGICK = re.compile(
    r"(?i).*\.(jpe?g|png|gif|bmp|tiff?|webp|pdf|svg|heic|ico|eps|p[bgpn]m)(\[.*\])?"
    r"|[-+](resize|density|size|crop|quality|strip|append|list|version|background|thumbnail)"
    r"|(xc|canvas|label|logo|rose):.*"
)


@click.group(commands=[imageset, run, merge, inspect, verify, audit, export, mean, doctor])
@click.version_option(VERSION, message="convert %(version)s")
def commands() -> None:
    """\b
    Turn images into training datasets. For example:
      convert imageset --resize 256 --shuffle images/ train.txt train_lmdb

    The exit status is 0 when done, 1 after a failure, 2 for a wrong command line, and 128 plus
    the signal's number when stopped by one.

    \b
    For completion with Tab, put this in ~/.bashrc (for zsh, zsh_source):
      eval "$(_CONVERT_COMPLETE=bash_source convert)"

    This is not ImageMagick, whose command of the same name is also called `magick`.
    """


def main() -> NoReturn:
    _run(commands, "convert", as_caffe=False)


def convert_imageset() -> NoReturn:
    _run(imageset, "convert_imageset", as_caffe=True)


def compute_image_mean() -> NoReturn:
    _run(mean, "compute_image_mean", as_caffe=True)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "convert: warning: " if record.levelno >= logging.WARNING else ""
        return prefix + record.getMessage()


def _run(command: click.Command, name: str, as_caffe: bool) -> NoReturn:
    streams.make_harmless()
    interrupts, usage_status = signals.Interrupts(), _FAILED if as_caffe else _WRONG_USAGE
    try:
        interrupts.install()
        _prepare_process()
        words = [] if as_caffe else sys.argv[1:]
        if words and words[0] not in commands.commands and any(map(_MAGICK.fullmatch, words)):
            raise UsageError("these arguments look meant for ImageMagick. Use `magick` for that.")
        if _lacks_a_command(words):
            meant = text.show(shlex.join(["convert", "imageset", *words]))
            raise UsageError(f"the command is missing. To convert images, run: {meant}")
        with explained():
            status = command.main(
                prog_name=name, standalone_mode=False, obj=as_caffe, help_option_names=_HELP
            )
    except click.exceptions.NoArgsIsHelpError as error:
        complain(error.format_message())
        status = usage_status
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else name
        complain(f"convert: error: {_reworded(error)} See {path} --help.")
        status = usage_status
    except BaseException as error:
        if caught := interrupts.caught:  # An interrupt inside an import can come out as any error.
            complain(f"convert: stopped by {caught.name}.")
            status = 128 + caught
        elif isinstance(error, ConvertError):
            complain(f"convert: error: {error}")
            status = usage_status if isinstance(error, UsageError) else _FAILED
        else:
            raise
        for note in getattr(error, "__notes__", ()):
            complain(note)
    interrupts.stop_raising()
    gc.freeze()  # Or Python would collect every module on its way out.
    sys.exit(status or 0)


def _lacks_a_command(words: list[str]) -> bool:
    """Whether they begin with a path or an option, and not with a command or a slip in one."""
    if len(words) < 2 or any(word in (*commands.commands, *_HELP, "--version") for word in words):
        return False
    return os.path.exists(words[0]) or not difflib.get_close_matches(words[0], commands.commands)


def _reworded(error: click.UsageError) -> str:
    """Click begins its own messages with a capital, and does not always end them."""
    if isinstance(error, click.NoSuchOption) and error.ctx:
        meant = _OTHER_TOOLS_NAMES.get(error.option_name)
        if any(meant in option.opts for option in error.ctx.command.params):
            return f"no such option '{error.option_name}'. Did you mean {meant}?"
    message = re.sub(
        r"^(Got|Invalid|Missing|No|Option) ", lambda word: word[0].lower(), error.format_message()
    )
    return message if message.endswith((".", "?", "?)")) else message + "."


def _prepare_process() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Its own holds on to 80 MB.
    resources.tune_memory()
    gc.set_threshold(resources.GC_THRESHOLD)
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.logger.addHandler(handler)
    log.logger.setLevel(logging.INFO)
    log.logger.propagate = False
