"""Standard output and error that cannot fail a run by being closed."""

import io
import sys
from typing import Any, TextIO

from convert.system import resources


class _Lossy(io.FileIO):
    """Drops what it cannot write, for the kinds of error that it is given.

    Another error is raised only once, or Python would meet it again as it flushes at its exit.
    """

    def __init__(self, descriptor: int, ignored: type[OSError]) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._ignored = ignored

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except self._ignored:
            return len(data)
        except OSError as error:
            self._ignored = OSError
            raise OSError(error.errno, error.strerror, "standard output") from None


def make_harmless() -> None:
    """A lost message changes no exit status. Lost results do, unless their reader has left."""
    resources.fill_standard_descriptors()
    sys.stdout = _reopened(sys.stdout, _Lossy(1, BrokenPipeError))
    sys.stderr = _reopened(sys.stderr, _Lossy(2, OSError))


def _reopened(stream: TextIO | None, raw: _Lossy) -> TextIO:
    encoding = stream.encoding if stream else "utf-8"
    return io.TextIOWrapper(
        io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True
    )
