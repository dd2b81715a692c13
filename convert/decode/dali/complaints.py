"""Hearing a library that tells of damage only on standard error."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def overheard() -> Iterator[bytearray]:
    """Afterwards, all that any thread of this process wrote to descriptor 2 meanwhile."""
    said = bytearray()
    ours, theirs = os.pipe()
    for end in (ours, theirs):
        os.set_blocking(end, False)  # What does not fit in the pipe is dropped.
    before = os.dup(2)
    try:
        os.dup2(theirs, 2)
        yield said
        with contextlib.suppress(BlockingIOError):
            said += os.read(ours, 1 << 16)
    finally:
        os.dup2(before, 2)
        for descriptor in (before, ours, theirs):
            os.close(descriptor)
