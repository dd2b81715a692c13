"""A shard's working folder, and taking it over from a machine that may not really be dead.

Locks cannot be trusted across machines, and a stalled task keeps its open files. So the successor
renames the folder, which makes the old task's next checkpoint fail, and goes on in a copy.
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from convert import disk, text
from convert.errors import ConvertError
from convert.run import checkpoint

_AWAY = "held-elsewhere"
_FENCED = ".fenced"


class SupersededError(ConvertError):
    """Another task has taken this one's shard over."""


def home(work: Path, shard: int) -> Path:
    return work / f"{shard:05d}"


def current(home: Path) -> Path:
    names = os.listdir(home) if home.is_dir() else []
    attempts = [name for name in names if re.fullmatch(rf"\d+({re.escape(_FENCED)})?", name)]
    return home / max(attempts, key=lambda name: (_number(name), name), default="0")


@contextlib.contextmanager
def claimed(home: Path, remote: bool) -> Iterator[Path]:
    """The folder to work in. A `remote` task is one that the run's own lock does not cover."""
    with disk.writing(home):
        folder = current(home)
        if not checkpoint.load(folder).finished:
            if folder.suffix == _FENCED or (folder / _AWAY).exists():
                folder = _take_over(folder)
            disk.make_folder(folder)
            if remote:
                _mark(folder)
    try:
        yield folder
    except ConvertError as error:
        if not folder.exists():
            raise _superseded(home) from error
        raise
    finally:
        (folder / _AWAY).unlink(missing_ok=True)


def _mark(folder: Path) -> None:
    try:
        (folder / _AWAY).touch(exist_ok=False)
    except (FileExistsError, FileNotFoundError):
        raise _superseded(folder.parent) from None


def _take_over(old: Path) -> Path:
    home, number = old.parent, _number(old.name)
    fenced, copy = home / f"{number}{_FENCED}", home / f"copy-{uuid.uuid4().hex}"
    try:
        old.rename(fenced)
        if (fenced / checkpoint.NAME).exists():
            shutil.copytree(fenced, copy, ignore=shutil.ignore_patterns(_AWAY, ".*"))
        copy.mkdir(exist_ok=True)
        for path in (*copy.rglob("*"), copy):
            disk.sync(path)
        folder = copy.rename(home / str(number + 1))
    except OSError as error:
        shutil.rmtree(copy, ignore_errors=True)
        if _number(current(home).name) > number or isinstance(error, FileNotFoundError):
            raise _superseded(home) from error
        raise
    disk.sync(home)
    for path in home.iterdir():
        if path.name.startswith("copy-") or path == fenced:
            shutil.rmtree(path, ignore_errors=True)
    return folder


def _number(name: str) -> int:
    return int(name.removesuffix(_FENCED))


def _superseded(home: Path) -> SupersededError:
    return SupersededError(f"another task has taken {text.show(home)} over.")
