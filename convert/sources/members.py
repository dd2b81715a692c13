"""The files in a tar or a zip, in the order in which they lie. Nothing is ever unpacked."""

import bz2
import contextlib
import gzip
import lzma
import os
import posixpath
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import IO, Any, NamedTuple, cast

from convert import text
from convert.errors import BadImageError, ConvertError
from convert.sources.files import check_file_size
from convert.sources.stream import SteadyFile

ZIP_MAGIC = b"PK"
COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError, ValueError)


class Member(NamedTuple):
    name: bytes
    read: Callable[[], bytes]
    """Valid only until the next member. Raises BadImageError if this one alone is bad."""
    cursor: int
    """A walk from here finds this member again, and all after it."""
    link: bytes | None = None
    """The member whose content it shares."""


def clean(name: bytes) -> bytes:
    return posixpath.normpath(b"/" + name).lstrip(b"/")


def walk(file: SteadyFile, cursor: int = 0) -> Generator[Member]:
    source = file.buffered()
    magic = source.read(6)
    source.seek(0)
    if magic.startswith(ZIP_MAGIC):
        yield from _walk_zip(file, source, cursor)
    else:
        opener = next((o for start, o in COMPRESSIONS.items() if magic.startswith(start)), None)
        yield from _TarWalk(file).members(
            opener(source) if opener else source, cursor, bool(opener)
        )


class _LastBlock:
    """tarfile takes a cut or damaged header for the end. The true end is a block of zeros."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source, self.seek, self.tell = source, source.seek, source.tell
        self.last = b""

    def read(self, size: int) -> bytes:
        self.last = self._source.read(size)
        return self.last

    def seekable(self) -> bool:
        return True


class _TarWalk:
    def __init__(self, file: SteadyFile) -> None:
        self._file, self._place = file, "its start"

    def members(self, source: IO[bytes], cursor: int, compressed: bool) -> Iterator[Member]:
        with self._explained():
            source.seek(cursor)
            for tar, info in self._infos(source):
                name = clean(os.fsencode(info.name))
                if not (info.isreg() and name.lower().endswith(b".tar")) or b"/._" in b"/" + name:
                    yield from self._member(tar, info, b"", info.offset)
                    continue
                # ImageNet's n01440764.tar is flat, and stands for the folder n01440764.
                parent, folder = posixpath.split(name[:-4])
                for inner, entry in self._infos(cast(IO[bytes], tar.extractfile(info))):
                    has_folder = clean(os.fsencode(entry.name)).startswith(folder + b"/")
                    prefix = (parent if has_folder else name[:-4]) + b"/"
                    yield from self._member(inner, entry, prefix, info.offset)
            while compressed and source.read(1 << 20):  # Its checksum comes last.
                pass

    def _infos(self, source: IO[bytes]) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
        watched = _LastBlock(source)
        with tarfile.open(fileobj=cast(IO[bytes], watched), mode="r:") as tar:
            while info := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                yield tar, info
        if watched.last != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("the end marker is missing")

    def _member(
        self, tar: tarfile.TarFile, info: tarfile.TarInfo, prefix: bytes, cursor: int
    ) -> Iterator[Member]:
        name, link = clean(prefix + os.fsencode(info.name)), None
        self._place = text.show(name)
        if info.islnk() or info.issym():
            base = prefix if info.islnk() else posixpath.dirname(name) + b"/"
            link = clean(base + os.fsencode(info.linkname))
        if info.isreg() or link:
            yield Member(name, partial(self._read, tar, info), cursor, link)

    def _read(self, tar: tarfile.TarFile, info: tarfile.TarInfo) -> bytes:
        check_file_size(info.size)
        with self._explained():
            if info.issparse():
                return cast(IO[bytes], tar.extractfile(info)).read()
            tar.fileobj.seek(info.offset_data)
            if len(data := tar.fileobj.read(info.size)) < info.size:
                raise tarfile.ReadError("unexpected end of data")
            return data

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise ConvertError(
                f"{self._file.shown} is truncated or damaged: its {self._file.size:,} bytes can be "
                f"read no further than {self._place} ({error})."
            ) from None


def _walk_zip(file: SteadyFile, source: IO[bytes], cursor: int) -> Iterator[Member]:
    try:
        archive = zipfile.ZipFile(source)
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise ConvertError(
            f"{file.shown} is truncated or damaged: it ends at byte {file.size:,} without a whole "
            f"list of its files ({error})."
        ) from None

    def read(info: zipfile.ZipInfo) -> bytes:
        check_file_size(info.file_size)
        try:
            return archive.read(info)
        except (RuntimeError, NotImplementedError) as error:  # A password, or an unknown method.
            raise ConvertError(f"cannot read {file.shown}: {error}.") from None
        except (zipfile.BadZipFile, *_DAMAGE) as error:
            raise BadImageError(f"it is damaged in the archive: {error}") from None

    with archive:
        for info in sorted(archive.infolist(), key=lambda info: info.header_offset):
            if info.header_offset >= cursor and not info.is_dir():
                name = info.filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437")
                name, link = clean(name.replace(b"\\", b"/")), None
                if stat.S_ISLNK(info.external_attr >> 16) and info.file_size < 4096:
                    link = clean(posixpath.dirname(name) + b"/" + read(info))
                yield Member(name, partial(read, info), info.header_offset, link)
