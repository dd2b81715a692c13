"""Image files under a root folder. It tells a file that is missing from storage that is away."""

import errno
import os
import re
import stat
from collections.abc import Container, Iterator
from pathlib import Path
from typing import ClassVar

from convert import text
from convert.entries import Entries, Row
from convert.errors import BadImageError, ConvertError
from convert.formats import manifest
from convert.storage.retry import Backoff

_MAX_FILE_BYTES = 2_000_000_000  # A Datum holds less than 2 GiB.
_NO_ROOT = "ROOT must be a folder, a tar or a zip."


class Folder:
    probes = 200
    faults: ClassVar = {
        errno.ENOENT: "the file is missing",
        errno.ENOTDIR: "the file is missing",
        errno.ENAMETOOLONG: "the name is too long for the file system",
        errno.ELOOP: "it is a loop of links",
        errno.EACCES: "permission denied",
        errno.EPERM: "permission denied",
        errno.ENXIO: "it is a socket or a device, not a file",
    }
    """The errors that are a fault of the file, and so a reason to skip it."""

    def __init__(self, root: str, retry_seconds: float) -> None:
        # Caffe glues root and name together, so a root may also be "" or the start of a name.
        slash = os.path.isdir(root) and not root.endswith("/")
        self._prefix = os.fsencode(root + "/" if slash else root)
        self._retry_seconds = retry_seconds
        self._witnesses: dict[int, bytes] = {}
        """A file known to exist on each device. While it still does, the device is there."""

    def path(self, name: bytes) -> bytes:
        return self._prefix + name

    def exists(self, name: bytes) -> bool:
        try:
            return self._is_file(self.path(name))
        except OSError as error:
            return error.errno not in self.faults  # Reading it will retry.

    def names(self) -> Iterator[bytes]:
        """Of all files, but for those in folders that convert itself wrote."""
        waiting = [(b"", frozenset[tuple[int, int]]())]
        try:
            while waiting:
                folder, above = waiting.pop()
                status = os.stat(path := self.path(folder) or b".")
                if (identity := (status.st_dev, status.st_ino)) in above:
                    continue  # A link back to a folder above would never end.
                with os.scandir(path) as listing:
                    found = {entry.name: entry.is_dir() for entry in listing}
                if folder and _is_our_output(Path(os.fsdecode(path)), found):
                    continue
                for name, is_folder in found.items():
                    if is_folder:
                        waiting.append((folder + name + b"/", above | {identity}))
                    else:
                        yield folder + name
        except OSError as error:
            advice = f" {_NO_ROOT}" if os.path.isfile(self._prefix) else ""
            raise ConvertError(
                f"cannot list {text.show(error.filename)}: {error.strerror}.{advice}"
            ) from None

    def check(self, entries: Entries) -> None:
        probes = entries.spread(self.probes).tolist()
        if any(self.exists(entries.name(index)) for index in probes):
            return
        name, tried = entries.name(0), text.count(len(probes), "name")
        raise ConvertError(
            f"{entries.origin}:{entries.lines[0]}: there is no file {text.show(self.path(name))}, "
            f"and none was found among {tried} tried. {self._advice(name)}"
        )

    def _advice(self, name: bytes) -> str:
        if name.startswith(b"/") and os.path.isfile(name):
            return "The names are whole paths, so give / as ROOT."
        label, _, rest = name.partition(b" ")
        if label.isdigit() and self.exists(rest.lstrip()):
            return "Put each label after its name, or a comma between them."
        return _NO_ROOT if os.path.isfile(self._prefix) else "Is ROOT right?"

    def read(self, row: Row) -> bytes:
        path = self.path(row.name)
        backoff, confirming = None, False
        while True:
            try:
                return self._read_once(path)
            except OSError as error:
                reason = self.faults.get(error.errno or 0)
                lost = reason and self._lost_witness()
                if reason and not lost:
                    if confirming:
                        raise BadImageError(reason) from None
                    confirming = True  # The storage may have come back since the failure.
                    continue
                confirming = False
                backoff = backoff or Backoff(self._retry_seconds)
                if not backoff.wait():
                    raise self._outage(path, error, lost or None) from None

    def _is_file(self, path: bytes) -> bool:
        status = os.stat(path)
        if is_file := stat.S_ISREG(status.st_mode):
            self._witnesses[status.st_dev] = path
        return is_file

    def _read_once(self, path: bytes) -> bytes:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe would block.
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
                raise BadImageError(f"it is {kind}, not a file")
            check_file_size(status.st_size)
            data = os.read(descriptor, status.st_size)
            while len(data) < status.st_size and (
                more := os.read(descriptor, status.st_size - len(data))
            ):
                data += more
        finally:
            os.close(descriptor)
        self._witnesses.setdefault(status.st_dev, path)
        return data

    def _lost_witness(self) -> bytes | None:
        for witness in list(self._witnesses.values()):
            try:
                self._is_file(witness)
            except OSError:
                return witness
        return None

    def _outage(self, path: bytes, error: OSError, lost: bytes | None) -> ConvertError:
        failure = f"reading {text.show(path)} failed for {self._retry_seconds:g} s"
        if lost:
            return ConvertError(
                f"the source has gone away: {failure}, and {text.show(lost)}, which was there "
                "before, is gone too. Is its volume still mounted?"
            )
        return ConvertError(
            f"{failure}: {error.strerror}. Check the storage. If this file alone is damaged, "
            "move it away, and it will be skipped."
        )


def _is_our_output(folder: Path, names: Container[bytes]) -> bool:
    """A dataset, unfinished work, or scratch files."""
    if b"convert.lock" in names or re.fullmatch("convert-[0-9a-f]{16}", folder.name):
        return True
    return manifest.NAME.encode() in names and manifest.is_ours(folder)


def check_file_size(size: int) -> None:
    if size > _MAX_FILE_BYTES:
        raise BadImageError(
            f"the file has {text.size(size)}, past the limit of {text.size(_MAX_FILE_BYTES)}"
        )
