"""An archive, or a folder inside one, as ROOT. Its files are read in one pass, not by name."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Self

from convert import text
from convert.entries import Entries, Row
from convert.errors import BadImageError, ConvertError
from convert.job import is_url
from convert.labels.lines import IMAGE_SUFFIX
from convert.storage import members, url
from convert.storage.members import Member
from convert.storage.stream import RetryingFile

_IN_URL = re.compile(r"(?i)([^?]+?\.(?:tar|tgz|tar\.gz|tar\.bz2|tar\.xz|zip))(?:/([^?]*))?(\?.*)?")
_IMAGE_NAME = re.compile(rb'(?i)(?!# )[^"\\]*' + IMAGE_SUFFIX)


class Archive:
    def __init__(self, location: str, inside: bytes, retry_seconds: float) -> None:
        self.location, self.inside, self._retry_seconds = location, inside, retry_seconds

    @classmethod
    def find(cls, location: str, retry_seconds: float) -> Self | None:
        """The archive that `location` is, or leads into, as `train.tar/data_256` does."""
        if is_url(location):
            match = _IN_URL.fullmatch(location)
            parts = match and (match[1] + (match[3] or ""), match[2] or "")
        else:
            path = PurePath(location)
            file = next((p for p in (path, *path.parents) if os.path.exists(p)), None)
            parts = (str(file), str(path.relative_to(file))) if file and _is_archive(file) else None
        return cls(parts[0], members.clean(os.fsencode(parts[1])), retry_seconds) if parts else None

    @property
    def place(self) -> str:
        """The location, to which a folder inside may be added for a message."""
        return self.location.partition("?")[0] if is_url(self.location) else self.location

    def version(self) -> str:
        """Changes when the archive is replaced, perhaps to repair a file in it."""
        if is_url(self.location):
            return url.version(self.location)
        status = os.stat(self.location)
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def open(self) -> RetryingFile:
        return RetryingFile(self.location, self._retry_seconds)

    @contextlib.contextmanager
    def walk(self) -> Iterator[Iterator[Member]]:
        with self.open() as file, contextlib.closing(members.walk(file)) as walk:
            yield walk

    def relative(self, member: Member) -> bytes | None:
        """Its name under ROOT, or None if it lies elsewhere in the archive."""
        if not self.inside:
            return member.name
        name = member.name.removeprefix(self.inside + b"/")
        return None if name == member.name else name

    def exists(self, name: bytes) -> bool:
        """It would take the whole pass to know, so this says whether the name is likely."""
        return bool(_IMAGE_NAME.fullmatch(name))

    def names(self) -> Iterator[bytes]:
        with self.walk() as walk:
            yield from dict.fromkeys(filter(None, map(self.relative, walk)))

    def check(self, entries: Entries) -> None:
        with self.open() as file, contextlib.closing(members.walk(file)) as walk:
            if next(walk, None) is None:
                raise ConvertError(f"{file.shown} holds no files.")

    def read(self, row: Row) -> bytes:
        raise TypeError("an archive's files reach the workers through buckets")

    def content(self) -> bytes:
        """Of the one file that the location names, such as a list."""
        with self.walk() as walk:
            for member in walk:
                if member.name == self.inside and not member.link:
                    return self.document(member)
        raise FileNotFoundError(2, "the archive has no such file")

    def document(self, member: Member) -> bytes:
        """The content of a member that is no image, so that it cannot be skipped."""
        try:
            return member.read()
        except BadImageError as error:
            where = f"{text.show(self.place)}/{text.show(member.name)}"
            raise ConvertError(f"cannot read {where}: {error}.") from None


def _is_archive(path: PurePath) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(262)
    marks = (*members.ZIP_STARTS, *members.COMPRESSIONS)
    return start.startswith(marks) or start[257:] == b"ustar" or path.suffix.lower() == ".tar"
