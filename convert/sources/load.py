"""From a job's ROOT and LIST to its entries, and a reader for their bytes."""

import itertools
import os
from typing import BinaryIO

import numpy as np

from convert.entries import MAX_IMAGES, MAX_NAME_BYTES, Entries
from convert.errors import ConvertError, UsageError
from convert.job import Job
from convert.sources import skipped
from convert.sources.lines import Exists
from convert.sources.listfile import parse_list, too_long
from convert.sources.root import Root, open_input, open_root, shown
from convert.sources.spelling import respell
from convert.sources.textfile import line_blocks


def load(job: Job) -> tuple[Entries, Root]:
    root = open_root(job)
    if job.list_file is None:
        raise UsageError("give a LIST.")
    with open_input(job.list_file) as file:
        return read_entries(file, shown(job.list_file), root.exists), root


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
