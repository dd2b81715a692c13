"""Files that are read one by one, on a disk or behind a URL.

A missing file is skipped, but storage that has gone away must stop the run. This tells them apart.
"""

import errno
import os
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

from convert import text
from convert.columns import BoxColumn
from convert.entries import Entries, Row
from convert.errors import BadImageError, ConvertError
from convert.storage.retry import retry
from convert.storage.root import Exists, FileRoot


class LooseFiles(FileRoot):
    """Its private methods raise OSError, whatever the storage is."""

    probes: ClassVar[int]
    """How many of the list's names are tried before ROOT is called wrong."""
    faults: ClassVar = {errno.ENOENT: "the file is missing"}
    """The errors that are a fault of the file, and so a reason to skip it."""

    def __init__(self, prefix: bytes, retry_seconds: float) -> None:
        self._prefix, self._retry_seconds = prefix, retry_seconds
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

    def check(self, entries: Entries) -> None:
        self._find_one(entries)

    def read(self, row: Row) -> bytes:
        try:
            return retry(partial(self._read_or_skip, row.name), self._retry_seconds)
        except OSError as error:
            if lost := self._lost(row.name, error):
                raise ConvertError(
                    f"the source has gone away, or a part of it: {text.show(lost)} was there when "
                    "the run began. Check that its storage can be reached, and put it back or "
                    "start again."
                ) from None
            raise ConvertError(
                f"reading {text.show(self.path(row.name))} failed for {self._retry_seconds:g} s: "
                f"{error.strerror}. {self._advice_on_failure(error)}"
            ) from None

    def _find_one(self, entries: Entries) -> bytes:
        """The name of an entry that is there."""
        probes = entries.spread(self.probes).tolist()
        self._has_listed &= not isinstance(entries.label, BoxColumn)  # YOLO has lists of its own.
        if found := next(filter(self.exists, map(entries.name, probes)), None):
            return found
        name = entries.name(0)
        self._check_root(name)
        others = f", and none of the {len(probes):,} names tried was found" if probes[1:] else ""
        raise ConvertError(
            f"{entries.where(0)}: there is no file {text.show(self.path(name))}{others}. "
            + self._advice_on_name(name)
        )

    def _advice_on_name(self, name: bytes) -> str:
        if name.startswith(b"~"):
            return "A ~ in a list is not expanded. Remove it, and give ~ as ROOT."
        if name.startswith(b"/") and os.path.isfile(name):
            return "The names are whole paths, so give / as ROOT."
        label, _, rest = name.partition(b" ")
        if label.isdigit() and self.exists(rest.lstrip()):
            return "Put each label after its name, or a comma between them."
        return self._near_miss(name) or "Is ROOT right?"

    def _near_miss(self, name: bytes) -> str:
        return ""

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

    @abstractmethod
    def _removed(self, name: bytes) -> bytes | None:
        """The missing file or its folder, if that is known to have been there."""

    @abstractmethod
    def _is_file(self, path: bytes) -> bool: ...

    @abstractmethod
    def _read_once(self, name: bytes) -> bytes: ...

    @abstractmethod
    def _subfolders(self, path: bytes) -> list[bytes]: ...

    @abstractmethod
    def _check_root(self, name: bytes) -> None:
        """After no name was found: raise if ROOT itself is the cause."""

    @abstractmethod
    def _advice_on_failure(self, error: OSError) -> str: ...
