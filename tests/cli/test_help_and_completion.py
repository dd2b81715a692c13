"""The short and the whole help, and what a real shell completes."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete
from click.testing import CliRunner
from support import cli, program

from convert.cli.job_options import OPTIONS
from convert.cli.main import commands


@pytest.mark.parametrize("command", ["imageset", "run"])
def test_the_short_help_names_every_flag_and_the_whole_describes_it(command):
    short, whole = (
        CliRunner().invoke(commands, [command, flag]).stdout for flag in ("--help", "--help-all")
    )
    for option in OPTIONS:
        assert set(option.opts) <= set(re.findall(r"--[a-z-]+", short))
        assert option.help in " ".join(whole.split())
        assert (option.help in " ".join(short.split())) != option.is_rare
    assert len(short.splitlines()) < len(whole.splitlines()) / 2


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("au", ["audit"]),
        ("imageset --resize_", ["--resize-width", "--resize-height"]),
        ("imageset -gray --resize_width 256 a --shu", ["--shuffle"]),
        ("imageset --nogr", ["--nogray"]),
        ("imageset --flagfile=gone --fit s", ["squash", "shorter"]),
        ("imageset --gray=true --exclude d", ["file"]),
        ("imageset --resize 256 ima", ["file"]),
        ("imageset --resize 2", []),
        ("run coco --root d", ["dir"]),
        ("audit train v", ["file"]),
    ],
)
def test_a_line_is_completed(line, expected):
    *words, last = line.split()
    items = ShellComplete(commands, {}, "convert", "").get_completions(words, last)
    assert [item.value if item.type == "plain" else item.type for item in items] == expected


def test_bash_takes_the_line_that_the_help_gives():
    (setup,) = re.findall(r"eval .*", CliRunner().invoke(commands, ["--help"]).stdout)
    typed = "COMP_WORDS=(convert imageset --to l) COMP_CWORD=3; _convert_completion convert"
    path = shlex.quote(f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    script = f"PATH={path}; {setup}; {typed}; echo ${{COMPREPLY[@]}}"
    assert subprocess.check_output([program("bash", "bash"), "-c", script]) == b"lmdb leveldb\n"


def test_every_choice_says_what_it_does():
    whole = " ".join(CliRunner().invoke(commands, ["imageset", "--help-all"]).stdout.split())
    for option in OPTIONS:
        for word, meaning in option.choices.items() if option.name != "encode_type" else ():
            assert meaning
            assert f" {word} {meaning}" in whole


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("photos out", "run: convert imageset photos out"),
        ("--to parquet photos out", "run: convert imageset --to parquet photos out"),
        ("imageset --format parquet photos out", "Did you mean --to?"),
        ("imageset --format=parquet photos out", "Did you mean --to?"),
        ("imagset photos out", "Did you mean 'imageset'?"),
    ],
)
def test_a_likely_slip_gets_a_hint(line, hint):
    assert hint in cli(*line.split(), status=2).stderr
