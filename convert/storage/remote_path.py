"""A URL as a `Path`, so that one piece of code reads a dataset on a disk and in a bucket.

It has the methods that list, stat, read, put and delete. Functions such as `open` and `os.stat`
do not know it. A missing file is a FileNotFoundError, and any other fault a StorageError.
"""

import contextlib
import errno
import io
import os
import re
import stat
from collections import defaultdict
from collections.abc import Generator, Iterator
from fnmatch import fnmatchcase
from glob import has_magic
from pathlib import Path, PosixPath
from typing import Any, Self

from convert import text
from convert.errors import AccessError, UsageError
from convert.paths import PathLike, any_path, is_object_storage, is_url, local_path
from convert.storage.retry import patience
from convert.storage.s3 import Prefix
from convert.storage.url import Files, Listed

_PLAIN_URL = re.compile(r"(?!file:|local:)[a-z][a-z0-9+]+://[^/?#][^?#]*")
_Folder = dict[str, Listed | None]
"""What it holds by name. None is a folder."""
_listings: dict[str, dict[str, _Folder]] = {}
"""For the top folder of each listing, all the folders in it by their URLs."""


class RemotePath(PosixPath):
    """Such as s3://bucket/train. A bucket is its own parent."""

    def __str__(self) -> str:
        return re.sub(r"^([a-z0-9+]+):/(?!/)", r"\1://", super().__str__())

    @property
    def parent(self) -> Self:
        return super().parent if len(self.parts) > 2 else self

    @property
    def parents(self) -> tuple[Self, ...]:
        return tuple(super().parents)[:-2]

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def files(self) -> Files:
        """What makes the requests for those in this folder."""
        url = str(self)
        return (Prefix if is_object_storage(url) else Files)(url, patience.get())

    def list_all(self) -> None:
        """From now on, one listing answers for all below this folder, if its store gives one."""
        self.forget()
        folders = defaultdict[str, _Folder](dict, {str(self): {}})
        with contextlib.suppress(AccessError):  # Reading may be all that is allowed.
            if isinstance(files := self.files(), Prefix):
                for name, listed in files.objects():
                    folder, (*steps, own) = str(self), name.split("/")
                    for step in steps:
                        folders[folder].setdefault(step, None)
                        folder += f"/{step}"
                    folders[folder][own] = listed
                _listings[str(self)] = dict(folders)

    def forget(self) -> None:
        """Ask the store again about this path."""
        for top in (self, *self.parents):
            _listings.pop(str(top), None)

    def listed(self) -> Listed:
        """A file's size and version."""
        if (known := self.parent._known()) is not None:
            found = known.get(self.name)
        else:
            found = self.parent.files().stat(self.name) if self.parents else None
        if found is None:
            raise self._missing()
        return found

    def stat(self, **_: Any) -> os.stat_result:
        return os.stat_result((stat.S_IFREG, 0, 0, 1, 0, 0, self.listed().size, 0, 0, 0))

    def is_file(self, **_: Any) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self.listed())
        return False

    def is_dir(self, **_: Any) -> bool:
        if (known := self._known()) is not None:
            return bool(known)
        files = self.files()  # Some stores go on listing a folder that has been emptied.
        return any(files.objects() if isinstance(files, Prefix) else files.children())

    def exists(self, **_: Any) -> bool:
        return self.is_dir() or self.is_file()

    def iterdir(self) -> Generator[Self]:
        return self.glob("*")

    def glob(self, pattern: str, **_: Any) -> Generator[Self]:
        step, slash, rest = pattern.partition("/")
        if step == "**":
            yield from self.glob(rest or "*")
            inner = (self / name for name, listed in self.children() if not listed)
            yield from (path for folder in inner for path in folder.glob(pattern))
        elif not has_magic(step):
            path = self / step
            yield from path.glob(rest) if rest else filter(RemotePath.is_file, [path])
        else:
            for name, listed in self.children():
                if fnmatchcase(name, step) and not (listed and slash):
                    yield from (self / name).glob(rest) if rest else [self / name]

    def children(self) -> Iterator[tuple[str, Listed | None]]:
        """The names in this folder. None is a folder."""
        known = self._known()
        found = self.files().children() if known is None else known.items()
        return ((name, listed) for name, listed in found if name.strip("."))

    def read_bytes(self) -> bytes:
        if (content := self.parent.files().read(self.name)) is None:
            raise self._missing()
        return content

    def read_text(self, encoding: str | None = None, errors: str | None = None, *_: Any) -> str:
        return io.TextIOWrapper(io.BytesIO(self.read_bytes()), encoding, errors).read()

    def write_bytes(self, data: Any) -> int:
        self.parent._on_s3().write(self.name, data)
        return len(data)

    def unlink(self, missing_ok: bool = True) -> None:
        self.parent._on_s3().delete([self.name])

    def _on_s3(self) -> Prefix:
        files = self.files()
        assert isinstance(files, Prefix), "no other store is written to"
        return files

    def _known(self) -> _Folder | None:
        if any(part.endswith(".partial") for part in self.parts):
            return None  # Runs are at work there, perhaps beside their source.
        for top in (self, *self.parents):
            if (folders := _listings.get(str(top))) is not None:
                return folders.get(str(self), {})
        return None

    def _missing(self) -> FileNotFoundError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self)


def is_plain_url(location: PathLike) -> bool:
    """Whether a name can be added to its end."""
    return bool(_PLAIN_URL.fullmatch(os.fspath(location)))


def as_path(name: str, given: Any) -> Path:
    """The path or the URL that the argument `name` gives."""
    if not is_url(any_path(name, given)):
        return Path(local_path(name, given))
    if not is_plain_url(given):
        raise UsageError(
            f"{name} is {text.show(given)}. Give a path, or a URL without a query or a chain, such "
            "as s3://bucket/train."
        )
    return RemotePath(os.fspath(given))
