"""The files in a tar or a zip, in the order in which they lie. Nothing is ever unpacked."""

import bz2
import contextlib
import copy
import gzip
import lzma
import os
import posixpath
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import PurePath
from typing import IO, Any, NamedTuple, cast

from convert import text
from convert.errors import BadImageError, ConvertError, explain
from convert.storage.folder import check_file_size
from convert.storage.stream import RetryingFile

_ZIP_STARTS = (b"PK\3\4", b"PK\5\6", b"PK\7\x08", b"PK00")
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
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
_TAR_MARK_AT, _NAME_PREFIX_AT = 257, 345
_PLAIN_NAME = re.compile(rb"(?:\.?/)?((?:[^./\0][^/\0]*/)*[^./\0][^/\0]*)")
_ZIP_LOCKED = 0x61  # The flags of an encrypted member, and of a patch.
_ZIP_HEAD = struct.Struct("<4s4xH16xHH")  # Its mark, the method, and the sizes of what follows.
_PLAIN_HEADER = re.compile(rb"(.{100}).{24}([0-7]{11})[ \0].{12}([0-7]{6}\0 )0.{100}ustar", re.S)


class Span(NamedTuple):
    """Where a member lies, for `read_span`."""

    offset: int
    size: int
    stored_size: int = 0
    crc: int = -1
    """Only a zip has one. Its offset is that of the member's header."""


class Member(NamedTuple):
    """One file of an archive."""

    name: bytes
    read: Callable[[], bytes]
    """Valid only until the next member. Raises BadImageError if this one alone is bad."""
    cursor: int
    """A walk from here finds this member again, and all after it."""
    link: bytes | None = None
    """The member whose content it shares."""
    span: Span | None = None
    """None if it cannot be read by itself, as in a compressed tar."""


def clean(name: bytes) -> bytes:
    """The path from the archive's top, which no `..` can leave."""
    if plain := _PLAIN_NAME.fullmatch(name):
        return plain[1]
    return posixpath.normpath(b"/" + name.partition(b"\0")[0]).lstrip(b"/")


def is_archive(path: PurePath) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
    is_tar = start.startswith(b"ustar", _TAR_MARK_AT) or path.suffix.lower() == ".tar"
    return is_tar or start.startswith((*_ZIP_STARTS, *_COMPRESSIONS))


def is_macos_metadata(name: bytes) -> bool:
    """macOS packs a file's attributes as another file, `._NAME`."""
    return b"/._" in b"/" + name


def walk(file: RetryingFile, cursor: int = 0, skim: bool = False) -> Generator[Member]:
    """To `skim` is to seek from header to header, and not to read ahead."""
    if not file.seekable():
        raise ConvertError(f"cannot read {file.shown}: it is empty, or its size is unknown.")
    source = file.buffered(3 * tarfile.BLOCKSIZE) if skim else file.buffered()
    magic = source.read(tarfile.BLOCKSIZE)
    source.seek(0)
    with contextlib.suppress(*_DAMAGE):
        tarfile.TarInfo.frombuf(magic, "utf-8", "surrogateescape")
        magic = b""  # A plain tar begins with a name, which may look like another format's mark.
    if magic.startswith(_ZIP_STARTS):
        yield from _walk_zip(file, source, cursor)
    else:
        opener = next((o for start, o in _COMPRESSIONS.items() if magic.startswith(start)), None)
        tar = opener(source) if opener else source
        yield from _TarWalk(file, compressed=bool(opener)).members(tar, cursor)


def read_span(descriptor: int, span: Span) -> bytes:
    """Raises BadImageError if this member alone is bad."""
    check_file_size(max(span.size, span.stored_size))
    if span.crc < 0:
        return _read_at(descriptor, span.size, span.offset)
    try:
        head = _read_at(descriptor, _ZIP_HEAD.size, span.offset)
        mark, method, name_size, extra_size = _ZIP_HEAD.unpack(head)
        if mark != _ZIP_STARTS[0]:
            raise zipfile.BadZipFile("its header is not where the list of files says")
        start = span.offset + _ZIP_HEAD.size + name_size + extra_size
        data = _read_at(descriptor, span.stored_size, start)
        if method == zipfile.ZIP_DEFLATED:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, span.size + 1)
        if zlib.crc32(data) != span.crc:
            raise zipfile.BadZipFile("its CRC-32 is wrong")
    except (zipfile.BadZipFile, zlib.error, struct.error) as error:
        raise BadImageError(f"it is damaged in the archive: {error}") from None
    return data


def _read_at(descriptor: int, size: int, offset: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data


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
    """The members of a tar and of the tars in it. An error names the last one that was reached."""

    def __init__(self, file: RetryingFile, compressed: bool) -> None:
        self._file, self._compressed = file, compressed
        self._reached = b"its start"

    def members(self, source: IO[bytes], cursor: int) -> Iterator[Member]:
        with self._explained():
            source.seek(cursor)
            for tar, info in self._infos(source):
                name = clean(os.fsencode(info.name))
                if not (info.isreg() and name.lower().endswith(b".tar")) or is_macos_metadata(name):
                    yield from self._member(tar, info, name, b"", None)
                    continue
                # ImageNet's n01440764.tar is flat, and stands for the folder n01440764.
                parent, folder = posixpath.split(name[:-4])
                for inner, entry in self._infos(cast(IO[bytes], tar.extractfile(info))):
                    has_folder = clean(own := os.fsencode(entry.name)).startswith(folder + b"/")
                    prefix = (parent if has_folder else name[:-4]) + b"/"
                    yield from self._member(inner, entry, clean(prefix + own), prefix, info)
            while self._compressed and source.read(1 << 20):  # Its checksum comes last.
                pass

    def _infos(self, source: IO[bytes]) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
        watched = _LastBlock(source)
        with tarfile.open(fileobj=cast(IO[bytes], watched), mode="r:") as tar:
            while info := (not self._compressed and _plain_file(tar)) or tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                if info.size < 0 or tar.offset <= info.offset:
                    raise tarfile.ReadError("a member has a negative size")
                watched.in_header = False
                yield tar, info
                watched.in_header = True
        if watched.last != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("the end marker is missing")

    def _member(
        self,
        tar: tarfile.TarFile,
        info: tarfile.TarInfo,
        name: bytes,
        prefix: bytes,
        outer: tarfile.TarInfo | None,
    ) -> Iterator[Member]:
        """`outer` is the member that holds `tar`, if that is an inner one."""
        self._reached = name
        link = span = None
        if not (self._compressed or info.issparse() or (outer and outer.issparse())):
            span = Span(info.offset_data + (outer.offset_data if outer else 0), info.size)
        if info.islnk() or info.issym():
            base = prefix if info.islnk() else posixpath.dirname(name) + b"/"
            link = clean(base + os.fsencode(info.linkname))
        if info.isreg() or link:
            yield Member(name, partial(self._read, tar, info), (outer or info).offset, link, span)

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
            raise _too_large(self._file, text.show(self._reached), error) from None
        except _DAMAGE as error:
            raise ConvertError(
                f"{self._file.shown} is truncated or damaged: its {self._file.size:,} bytes can be "
                f"read no further than {text.show(self._reached)} ({error})."
            ) from None


def _plain_file(tar: Any) -> tarfile.TarInfo | None:
    """The next member, if it is an ordinary file with one header. tarfile is far slower.

    This steps back otherwise, which a compressed stream could only do by starting again.
    """
    if tar.firstmember or tar.pax_headers:
        return None
    tar.fileobj.seek(tar.offset)
    block = tar.fileobj.read(tarfile.BLOCKSIZE)
    fields = _PLAIN_HEADER.match(block) if len(block) == tarfile.BLOCKSIZE else None
    if not fields or block[_NAME_PREFIX_AT]:
        return None
    # The checksum is the bytes' sum, with spaces for its own. Adler-32 begins with 1 + that sum.
    if (zlib.adler32(block) & 0xFFFF) - 1 - sum(fields[3]) + 8 * 32 != int(fields[3][:6], 8):
        return None
    info = tarfile.TarInfo(os.fsdecode(fields[1].partition(b"\0")[0]))
    info.offset, info.offset_data = tar.offset, tar.offset + tarfile.BLOCKSIZE
    info.size = int(fields[2], 8)
    tar.offset = info.offset_data + info.size + -info.size % tarfile.BLOCKSIZE
    return info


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
                span = Span(info.header_offset, info.file_size, info.compress_size, info.CRC)
                usual = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                alone = usual and not info.flag_bits & _ZIP_LOCKED and 0 <= span.offset < file.size
                yield Member(name, partial(read, info), span.offset, link, span if alone else None)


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
