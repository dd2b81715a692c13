"""What runs put in OUT.partial, and deleting it again."""

import contextlib
import hashlib
import re
import shutil
import uuid
from pathlib import Path

from convert import text
from convert.errors import BusyError, log

LOCK, RECORD, REPLACED, FINISHED = "convert.lock", "job.json", "replaced", "finished"
DRAFT, SHARDS, SCRATCH, HELD_OUT = "out", "work", "scratch", "hashes"
SEEN = "seen-"
"""Begins the name of a file that only tests whether it can be written or seen."""
APPENDS = "appends"
"""In the record of a run that adds to OUT: a checksum of what it adds, and to what."""
_OUR_NAMES = re.compile(
    rf"{DRAFT}|{SHARDS}|{SCRATCH}|{HELD_OUT}(\.old)?|{FINISHED}|\..*\.draft|{SEEN}\w+|.*\.lock"
)


def clear(folder: Path, keep_locks: bool = False) -> None:
    """Delete what runs have put in a local folder, but for its main lock."""
    (folder / RECORD).unlink(missing_ok=True)
    for path in list(folder.iterdir()):
        is_kept = path.name == LOCK or (keep_locks and path.suffix == ".lock")
        if is_kept or not _OUR_NAMES.fullmatch(path.name):
            continue
        if path.is_symlink() or not path.is_dir():
            path.unlink()
            continue
        with contextlib.suppress(RecursionError):
            shutil.rmtree(path, ignore_errors=True)
        set_aside(path, "some of earlier work could not be deleted")


def set_aside(path: Path, what: str) -> None:
    """What is left of a folder gets a name that no run clears."""
    if path.exists():
        left = path.rename(path.with_name(f"undeleted-{uuid.uuid4().hex[:8]}"))
        log.warning(f"{what}, and is in {text.show(left)}.")


def is_taken(path: Path) -> bool:
    return not path.is_dir() or any(path.iterdir())


def scratch_name(owner: bytes) -> str:
    """For a folder of ours among other people's."""
    return f"convert-{hashlib.sha256(owner).hexdigest()[:16]}"


def is_scratch_name(name: str) -> bool:
    return bool(re.fullmatch("convert-[0-9a-f]{16}", name))


def busy(shown: str) -> BusyError:
    return BusyError(f"another run is writing {shown}. Wait for it, or stop it.")
