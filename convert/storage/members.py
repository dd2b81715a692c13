"""The files in a tar or a zip, in the order in which they lie. Nothing is ever unpacked."""

import bz2
import contextlib
import copy
import gzip
import lzma
import os
import posixpath
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import IO, Any, NamedTuple, cast

from convert import text
from convert.errors import BadImageError, ConvertError, explain
from convert.storage.folder import check_file_size
from convert.storage.stream import RetryingFile

ZIP_STARTS = (b"PK\3\4", b"PK\5\6", b"PK\7\x08", b"PK00")
COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
# tarfile and zipfile trust their input, so damage comes out of them as almost any error.
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OSError, ValueError, IndexError, OverflowError, RecursionError),
)
_LARGEST_HEADER = 16 << 20


class Member(NamedTuple):
    """One file of an archive."""

    name: bytes
    read: Callable[[], bytes]
    """Valid only until the next member. Raises BadImageError if this one alone is bad."""
    cursor: int
    """A walk from here finds this member again, and all after it."""
    link: bytes | None = None
    """The member whose content it shares."""


def clean(name: bytes) -> bytes:
    return posixpath.normpath(b"/" + name.partition(b"\0")[0]).lstrip(b"/")


def walk(file: RetryingFile, cursor: int = 0) -> Generator[Member]:
    source = file.buffered()
    magic = source.read(tarfile.BLOCKSIZE)
    source.seek(0)
    with contextlib.suppress(*_DAMAGE):
        tarfile.TarInfo.frombuf(magic, "utf-8", "surrogateescape")
        magic = b""  # A plain tar begins with a name, which may look like another format's mark.
    if magic.startswith(ZIP_STARTS):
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
        self.last, self.in_header = b"", True

    def read(self, size: int) -> bytes:
        if size < 0 or (self.in_header and size > _LARGEST_HEADER):
            raise tarfile.ReadError(f"a header claims {size:,} bytes")
        self.last = self._source.read(size)
        return self.last

    def seekable(self) -> bool:
        return True


class _TarWalk:
    def __init__(self, file: RetryingFile) -> None:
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
                if info.size < 0 or tar.offset <= info.offset:
                    raise tarfile.ReadError("a member has a negative size")
                watched.in_header = False
                yield tar, info
                watched.in_header = True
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
        except MemoryError as error:
            raise _too_large(self._file, self._place, error) from None
        except _DAMAGE as error:
            raise ConvertError(
                f"{self._file.shown} is truncated or damaged: its {self._file.size:,} bytes can be "
                f"read no further than {self._place} ({error})."
            ) from None


def _walk_zip(file: RetryingFile, source: IO[bytes], cursor: int) -> Iterator[Member]:
    try:
        archive = zipfile.ZipFile(source)
    except (NotImplementedError, *_DAMAGE) as error:
        raise ConvertError(
            f"{file.shown} is truncated or damaged: it ends at byte {file.size:,} without a whole "
            f"list of its files ({error})."
        ) from None

    def read(info: zipfile.ZipInfo) -> bytes:
        check_file_size(info.file_size)
        try:
            return _inflated(archive, info)
        except RuntimeError as error:  # A password, or an unknown method.
            raise ConvertError(f"cannot read {file.shown}: {error}.") from None
        except MemoryError as error:
            raise _too_large(file, text.show(info.filename), error) from None
        except _DAMAGE as error:
            raise BadImageError(f"it is damaged in the archive: {error}") from None

    with archive:
        for info in sorted(archive.infolist(), key=lambda info: info.header_offset):
            # Not `filename`, which Python 3.12 takes from another field than 3.11 does.
            spelled = info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437")
            spelled = spelled.replace(b"\\", b"/")
            if info.header_offset >= cursor and spelled and not spelled.endswith(b"/"):
                name, link = clean(spelled), None
                if stat.S_ISLNK(info.external_attr >> 16) and info.file_size < 4096:
                    with contextlib.suppress(BadImageError):  # Reading it will say so again.
                        link = clean(posixpath.dirname(name) + b"/" + read(info))
                yield Member(name, partial(read, info), info.header_offset, link)


def _inflated(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    """No more than the stated size. zipfile bounds only deflate, and only if given a size."""
    if info.compress_type not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        with archive.open(info) as member:
            return member.read(info.file_size + 1)
    as_stored = copy.copy(info)
    as_stored.compress_type, as_stored.file_size = zipfile.ZIP_STORED, info.compress_size
    del as_stored.CRC
    with archive.open(as_stored) as member:
        packed = member.read()
    if info.compress_type == zipfile.ZIP_BZIP2:
        data = bz2.BZ2Decompressor().decompress(packed, info.file_size)
    else:  # Zip's head for LZMA, as that of an .lzma file whose dictionary is no larger than it.
        head = packed[4:5] + struct.pack("<Iq", max(info.file_size, 4096), -1)
        data = lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(
            head + packed[9:], info.file_size
        )
    if zlib.crc32(data) != info.CRC:
        raise zipfile.BadZipFile("its CRC-32 is wrong")
    return data


def _too_large(file: RetryingFile, name: str, error: MemoryError) -> ConvertError:
    return ConvertError(f"cannot read {name} in {file.shown}: {explain(error)}.")
