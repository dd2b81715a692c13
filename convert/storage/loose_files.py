"""Files that are read one by one, on a disk or behind a URL.

A missing file is skipped, but storage that has gone away must stop the run. This tells them apart.
"""

import errno
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

from convert import text
from convert.columns import BoxColumn
from convert.entries import Entries, Row
from convert.errors import BadImageError, ConvertError, StorageError
from convert.storage.retry import patience, retry
from convert.storage.root import Exists, FileRoot


class LooseFiles(FileRoot):
    """Its private methods raise OSError, whatever the storage is."""

    probes: ClassVar[int]
    """How many of the list's names are tried before ROOT is called wrong."""
    advice_on_failure: ClassVar[str]
    faults: ClassVar = {
        errno.ENOENT: "the file is missing",
        errno.EISDIR: "it is a folder, not a file",
    }
    """The errors that are a fault of the file, and so a reason to skip it."""

    def __init__(self, prefix: bytes) -> None:
        self._prefix, self._retry_seconds = prefix, patience.get()
        self._witnesses: dict[int, bytes] = {}
        """A file known to exist on each device. While it still does, the device is there."""
        self._has_listed = False
        """Whether the entries come from a listing, so that each of their files was there."""

    def path(self, name: bytes) -> bytes:
        return self._prefix + name

    @abstractmethod
    def exists(self, name: bytes) -> bool: ...

    def finder(self, exact: bool) -> Exists:
        return self.exists

    def folders_beside(self, path: bytes, depth: int) -> Iterator[bytes]:
        level = [b""]
        for _ in range(depth):
            level = [f + inner + b"/" for f in level for inner in self._subfolders(path + f)]
            yield from level

    def read(self, row: Row) -> bytes:
        """A trial also reads the rows that will be skipped anyway. It waits for none of those."""
        seconds = 0 if row.fault else self._retry_seconds
        try:
            return retry(partial(self._read_or_skip, row.name), seconds)
        except OSError as error:
            if row.fault:
                raise BadImageError(row.fault) from None
            if lost := self._lost(row.name, error):
                raise ConvertError(
                    f"the source has gone away, or a part of it: {text.show(lost)} was there when "
                    "the run began. Check that its storage can be reached, and put it back or "
                    "start again."
                ) from None
            raise StorageError(
                f"reading {text.show(self.path(row.name))} failed for {self._retry_seconds:g} s: "
                f"{error.strerror}. {self.advice_on_failure}"
            ) from None

    def _find_one(self, entries: Entries) -> bytes | None:
        """The name of an entry that is there."""
        self._has_listed &= not isinstance(entries.label, BoxColumn)  # YOLO has lists of its own.
        names = map(entries.name, entries.spread(self.probes).tolist())
        return next(filter(self.exists, names), None)

    def _none_found(self, entries: Entries, advice: str = "") -> ConvertError:
        tried = len(entries.spread(self.probes))
        others = f", and none of the {tried:,} names tried was found" if tried > 1 else ""
        return ConvertError(
            f"{entries.where(0)}: there is no file {text.show(self.path(entries.name(0)))}"
            f"{others}. {advice or 'Is ROOT right?'}"
        )

    def _read_or_skip(self, name: bytes) -> bytes:
        for _ in range(2):  # The storage may have come back between the failure and the check.
            try:
                return self._read_once(name)
            except OSError as error:
                if error.errno not in self.faults or self._lost(name, error):
                    raise
                reason = self.faults[error.errno]
        raise BadImageError(reason)

    def _lost(self, name: bytes, error: OSError) -> bytes | None:
        """A path that was there and has gone, which shows that the file is not at fault."""
        if error.errno not in self.faults:
            return None
        for witness in list(self._witnesses.values()):
            try:
                self._is_file(witness)
            except OSError:
                return witness
        return self._removed(name) if error.errno in (errno.ENOENT, errno.ENOTDIR) else None

    def _removed(self, name: bytes) -> bytes | None:
        """The missing file or its folder, if that is known to have been there."""
        return self.path(name) if self._has_listed else None

    @abstractmethod
    def _is_file(self, path: bytes) -> bool: ...

    @abstractmethod
    def _read_once(self, name: bytes) -> bytes: ...

    @abstractmethod
    def _subfolders(self, path: bytes) -> list[bytes]: ...
