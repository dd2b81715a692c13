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

from convert import text
from convert.errors import ConvertError
from convert.output import checkpoint
from convert.system import disk

_HELD_ELSEWHERE = "held-elsewhere"
_FENCED = ".fenced"
_PIECE, _SMALL_FILE = 1 << 20, 16 << 20


class SupersededError(ConvertError):
    """Another task has taken this one's shard over."""


def current(home: Path) -> Path:
    """The folder of the shard's latest attempt."""
    names = os.listdir(home) if home.is_dir() else []
    attempts = [name for name in names if re.fullmatch(rf"\d+({re.escape(_FENCED)})?", name)]
    return home / max(attempts, key=lambda name: (_number(name), name), default="0")


def fenced(home: Path) -> Path:
    """The shard's folder, out of the reach of any task that still has it."""
    folder = current(home)
    may_be_held = folder.suffix == _FENCED or (folder / _HELD_ELSEWHERE).exists()
    if may_be_held and not checkpoint.load(folder).finished:
        with disk.writing(home):
            return _take_over(folder)
    return folder


@contextlib.contextmanager
def claimed(home: Path, remote: bool) -> Iterator[Path]:
    """The folder to work in. A `remote` task is one that the run's own lock does not cover."""
    with disk.writing(home):
        disk.make_folder(folder := current(home))
        if remote and not checkpoint.load(folder).finished:
            try:
                (folder / _HELD_ELSEWHERE).touch(exist_ok=False)
            except (FileExistsError, FileNotFoundError):
                raise _superseded(home) from None
    try:
        yield folder
    except ConvertError as error:
        if not folder.exists():
            raise _superseded(home) from error
        raise
    finally:
        (folder / _HELD_ELSEWHERE).unlink(missing_ok=True)


def _take_over(old: Path) -> Path:
    home, number = old.parent, _number(old.name)
    fenced, copy = home / f"{number}{_FENCED}", home / f"copy-{uuid.uuid4().hex}"
    try:
        old.rename(fenced)
        copy.mkdir()
        if (fenced / checkpoint.NAME).exists():
            for path in list(fenced.rglob("[!.]*")):
                if path.is_file() and path.name != _HELD_ELSEWHERE:
                    _move_content(path, copy / path.relative_to(fenced))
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


def _move_content(source: Path, target: Path) -> None:
    """Copy from the end backwards, cutting the source short, so that it never needs twice its room.

    A small file is left whole where there is room, so that its task can still say why it fails.
    """
    disk.make_folder(target.parent)
    with open(source, "r+b", buffering=0) as old, open(target, "xb") as new:
        size = old.seek(0, os.SEEK_END)
        shrink = size > _SMALL_FILE or disk.free_bytes(target) < 4 * size
        for start in reversed(range(0, size, _PIECE)):
            new.seek(start)
            new.write(os.pread(old.fileno(), _PIECE, start))
            if shrink:
                old.truncate(start)


def _number(name: str) -> int:
    return int(name.removesuffix(_FENCED))


def _superseded(home: Path) -> SupersededError:
    return SupersededError(f"another task has taken {text.show(home)} over.")
