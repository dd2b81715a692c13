"""From a job's ROOT and LIST to its entries, and a reader for their bytes."""

import itertools
import os
from typing import BinaryIO

import numpy as np

from convert import text
from convert.entries import MAX_IMAGES, MAX_NAME_BYTES, Entries
from convert.errors import ConvertError
from convert.job import Job
from convert.sources import skipped
from convert.sources.files import Files
from convert.sources.lines import Exists
from convert.sources.listfile import parse_list, too_long
from convert.sources.spelling import respell
from convert.sources.textfile import line_blocks

_PROBES = 200


def load(job: Job) -> tuple[Entries, Files]:
    files = Files(os.fsdecode(job.root), job.retry_seconds)
    origin = text.show(job.list_file)
    try:
        with open(job.list_file, "rb") as file:
            entries = read_entries(file, origin, files.exists)
    except OSError as error:
        raise ConvertError(f"cannot read the list {origin}: {error.strerror}.") from None
    return entries, files


def read_entries(file: BinaryIO, origin: str, exists: Exists) -> Entries:
    _refuse_long_list(file, origin)
    blocks = line_blocks(file, origin)
    first = next(blocks, (1, b"\n"))
    blocks = itertools.chain([first], blocks)
    if first[1].startswith(skipped.HEADER):
        entries = skipped.parse_skipped(blocks, origin)
    else:
        entries = respell(parse_list(blocks, origin, exists), exists)
    lengths = np.diff(entries.offsets)
    if lengths[longest := int(lengths.argmax())] - 1 > MAX_NAME_BYTES:
        raise ConvertError(
            f"{origin}:{entries.lines[longest]}: the name is past the limit of {MAX_NAME_BYTES} "
            "bytes that a key holds. Move its first folders into ROOT."
        )
    return entries


def check_root(entries: Entries, files: Files) -> None:
    """Fail now, and not after a million skipped images, if the names are not under the root."""
    probes = entries.spread(_PROBES).tolist()
    if any(files.exists(entries.name(index)) for index in probes):
        return
    name = entries.name(0)
    advice = "Is ROOT right?"
    if name.startswith(b"/") and os.path.isfile(name):
        advice = "The names are whole paths, so give / as ROOT."
    raise ConvertError(
        f"{entries.origin}:{entries.lines[0]}: there is no file {text.show(files.path(name))}, "
        f"and none was found among {text.count(len(probes), 'name')} tried. {advice}"
    )


def _refuse_long_list(file: BinaryIO, origin: str) -> None:
    """Counting lines is some twenty times quicker than parsing them, and needs no memory."""
    if not file.seekable():
        return
    if file.seek(0, os.SEEK_END) > 2 * MAX_IMAGES:
        file.seek(0)
        lines = 0
        while (block := file.read(1 << 20)) and b"\n" in block:
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            if lines > MAX_IMAGES:
                raise too_long(origin)
    file.seek(0)
