"""Noticing that a dataset was replaced while it is being read."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from convert import text
from convert.errors import ConvertError


class PinnedFile:
    """A file that is opened by its path again and again, and must stay the one that it was."""

    def __init__(self, path: Path) -> None:
        self.path, status = path, path.stat()
        self.size, self._modified = status.st_size, status.st_mtime_ns

    def check(self, descriptor: int | None = None) -> None:
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(self.path if descriptor is None else descriptor)
            if (status.st_size, status.st_mtime_ns) == (self.size, self._modified):
                return
        raise replaced(self.path.parent)

    @contextlib.contextmanager
    def open(self, buffering: int = -1) -> Iterator[Any]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise replaced(self.path.parent) from None
        with open(descriptor, "rb", buffering) as file:
            self.check(descriptor)
            yield file


def replaced(dataset: Path) -> ConvertError:
    return ConvertError(
        f"{text.show(dataset)} was replaced, changed or removed after it was opened. Open it again."
    )
