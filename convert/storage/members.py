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
from convert.entries import HAS_IMAGE
from convert.errors import BadImageError, ConvertError, explain
from convert.storage.root import check_file_size
from convert.storage.stream import RetryingFile

_ZIP_STARTS = (b"PK\3\4", b"PK\5\6", b"PK\7\x08", b"PK00")
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_UNSUPPORTED = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x04\x22\x4d\x18": "compressed with lz4",
    b"7z\xbc\xaf\x27\x1c": "a 7z archive",
    b"Rar!\x1a\x07": "a RAR archive",
}
# tarfile and zipfile trust their input, so damage comes out of them as almost any error.
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, OSError, ValueError, IndexError, OverflowError, RecursionError),
)
_LARGEST_HEADER = 16 << 20
_END_MARKER = 2 * tarfile.BLOCKSIZE
# A tar is filled up with zeros to a whole record. These are the sizes that `tar -b` is given.
_RECORD_SIZES = (126 * tarfile.BLOCKSIZE, *(1 << bits for bits in range(14, 25)))
_UTF8_NAME, _UNICODE_PATH = 0x800, 0x7075  # A zip's flag, and one of its extra fields.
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
    """The file or folder that it leads to. It starts with `..` if that is outside the archive."""
    span: Span | None = None
    """None if it cannot be read by itself, as in a compressed tar."""
    is_hard_link: bool = False
    alias: bytes | None = None
    """Another spelling of its name, where a zip holds that in a code page."""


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
    return is_tar or start.startswith((*_ZIP_STARTS, *_COMPRESSIONS, *_UNSUPPORTED))


def is_utf8(name: bytes) -> bool:
    return name.decode(errors="ignore").encode() == name


def is_macos_metadata(name: bytes) -> bool:
    """macOS packs a file's attributes as another file, `._NAME`."""
    return b"/._" in b"/" + name


def walk(
    file: RetryingFile, cursor: int = 0, skim: bool = False, folders: set[bytes] | None = None
) -> Generator[Member]:
    """To `skim` is to seek from header to header, and not to read ahead. `folders` gains those
    that have an entry of their own."""
    folders = set() if folders is None else folders
    if not file.seekable():
        raise ConvertError(f"cannot read {file.shown}: it is empty, or its size is unknown.")
    source = file.buffered(3 * tarfile.BLOCKSIZE) if skim else file.buffered()
    magic = source.read(tarfile.BLOCKSIZE)
    source.seek(0)
    with contextlib.suppress(*_DAMAGE):
        tarfile.TarInfo.frombuf(magic, "utf-8", "surrogateescape")
        magic = b""  # A plain tar begins with a name, which may look like another format's mark.
    if kind := next((k for start, k in _UNSUPPORTED.items() if magic.startswith(start)), None):
        raise ConvertError(
            f"{file.shown} is {kind}, which cannot be read. Unpack it, or make it a zip or a tar "
            "(plain, gzip, bzip2 or xz)."
        )
    if magic.startswith(_ZIP_STARTS):
        yield from _walk_zip(file, source, cursor, folders)
    else:
        opener = next((o for start, o in _COMPRESSIONS.items() if magic.startswith(start)), None)
        tar = opener(source) if opener else source
        yield from _TarWalk(file, bool(opener), folders).members(tar, cursor)


def _link_target(name: bytes, written: bytes) -> bytes:
    """Of a symbolic link. A whole path starts at the top, as it does in a member's name."""
    if written.startswith(b"/"):
        return clean(written)
    target = posixpath.normpath(posixpath.join(posixpath.dirname(name), written))
    return b"" if target == b"." else target


def _raw(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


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

    def __init__(self, file: RetryingFile, compressed: bool, folders: set[bytes]) -> None:
        self._file, self._compressed, self._folders = file, compressed, folders
        self._reached = b"its start"

    def members(self, source: IO[bytes], cursor: int) -> Iterator[Member]:
        with self._explained():
            source.seek(cursor)
            for tar, info in self._infos(source):
                name = clean(_raw(info.name))
                if not name.lower().endswith(b".tar") or is_macos_metadata(name):
                    yield from self._member(tar, info, name, None)
                elif info.isreg():
                    self._reached = name
                    self._folders.add(name[:-4])
                    for inner, entry in self._infos(cast(IO[bytes], tar.extractfile(info))):
                        yield from self._member(inner, entry, _inner_name(name, entry.name), info)
                else:  # A link to an inner tar leads to the folder that it stands for.
                    for member in self._member(tar, info, name, None):
                        if member.link and member.link.lower().endswith(b".tar"):
                            yield Member(
                                name[:-4], member.read, member.cursor, member.link[:-4], member.span
                            )
                        else:
                            yield member

    def _infos(self, source: IO[bytes]) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
        watched = _LastBlock(source)
        with tarfile.open(fileobj=cast(IO[bytes], watched), mode="r:", encoding="utf-8") as tar:
            while info := (not self._compressed and _plain_file(tar)) or tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                if info.size < 0 or tar.offset <= info.offset:
                    raise tarfile.ReadError("a member has a negative size")
                watched.in_header = False
                yield tar, info
                watched.in_header = True
        if not watched.last:
            raise tarfile.ReadError("the end marker is missing, so more files may have followed")
        if watched.last != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("the next header is cut short or wrong")
        _check_padding(source)

    def _member(
        self,
        tar: tarfile.TarFile,
        info: tarfile.TarInfo,
        name: bytes,
        outer: tarfile.TarInfo | None,
    ) -> Iterator[Member]:
        """`outer` is the member that holds `tar`, if that is an inner one."""
        self._reached = name
        link = span = None
        if not (self._compressed or info.issparse() or (outer and outer.issparse())):
            span = Span(info.offset_data + (outer.offset_data if outer else 0), info.size)
        if info.isreg():
            pass
        elif info.isdir():
            if not outer:
                self._folders.add(name)
            return
        elif info.issym():
            link = _link_target(name, _raw(info.linkname))
        elif info.islnk():
            link = clean(_raw(info.linkname))
            link = _inner_name(clean(_raw(outer.name)), info.linkname) if outer else link
            if link == name:  # tar was given the same file twice.
                return
        elif info.type in tarfile.SUPPORTED_TYPES or not HAS_IMAGE.search(name):
            return  # A device or a tar's own notes. tar unpacks other types as files.
        read = partial(self._read, tar, info)
        yield Member(name, read, (outer or info).offset, link, span, info.islnk())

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


def _inner_name(tar: bytes, written: str) -> bytes:
    """ImageNet's n01440764.tar is flat, and stands for the folder n01440764."""
    parent, folder = posixpath.split(tar[:-4])
    name = clean(_raw(written))
    return posixpath.join(parent if name.startswith(folder + b"/") else tar[:-4], name)


def _check_padding(source: IO[bytes]) -> None:
    """Read on from a tar's first block of zeros, which is its end only if no more was meant to
    follow. That also brings a compressed stream to its checksum."""
    zeros = tarfile.BLOCKSIZE
    while zeros < _END_MARKER + max(_RECORD_SIZES) and (piece := source.read(1 << 20)):
        rest = piece.lstrip(b"\0")
        zeros += len(piece) - len(rest)
        if rest:
            end = source.tell() - len(rest)
            if zeros < _END_MARKER or len(rest + source.read(_END_MARKER)) >= _END_MARKER:
                raise tarfile.ReadError(
                    f"more data follows {zeros:,} bytes of zeros. If it is several tars joined "
                    "with cat, unpack it with tar --ignore-zeros"
                )
            break  # Too little to be a file: a checksum or a signature.
    else:
        end = source.tell()
    record = max([tarfile.RECORDSIZE, *(size for size in _RECORD_SIZES if end % size == 0)])
    if zeros >= _END_MARKER + record:
        raise tarfile.ReadError(
            "more zeros follow than a tar ends with, as after an unfinished download"
        )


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
    info = tarfile.TarInfo(fields[1].partition(b"\0")[0].decode("utf-8", "surrogateescape"))
    info.offset, info.offset_data = tar.offset, tar.offset + tarfile.BLOCKSIZE
    info.size = int(fields[2], 8)
    tar.offset = info.offset_data + info.size + -info.size % tarfile.BLOCKSIZE
    return info


def _walk_zip(
    file: RetryingFile, source: IO[bytes], cursor: int, folders: set[bytes]
) -> Iterator[Member]:
    try:
        archive = zipfile.ZipFile(source)
        _check_listed(archive, source)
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
            spelled, alias = _zip_names(info)
            if spelled.endswith(b"/"):
                folders.add(clean(spelled))
            elif info.header_offset >= cursor and spelled:
                name, link = clean(spelled), None
                if stat.S_ISLNK(info.external_attr >> 16) and info.file_size < 4096:
                    with contextlib.suppress(BadImageError):  # Reading it will say so again.
                        link = _link_target(name, read(info))
                span = Span(info.header_offset, info.file_size, info.compress_size, info.CRC)
                usual = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
                alone = usual and not info.flag_bits & _ZIP_LOCKED and 0 <= span.offset < file.size
                place = span if alone else None
                yield Member(name, partial(read, info), span.offset, link, place, alias=alias)


def _check_listed(archive: zipfile.ZipFile, source: IO[bytes]) -> None:
    """zipfile takes the last list of files that it finds, and as much of it as makes sense."""
    infos = archive.infolist()
    count = zipfile._EndRecData(source)[zipfile._ECD_ENTRIES_TOTAL]  # type: ignore[attr-defined]
    if len(infos) < count and count != 0xFFFF:
        raise zipfile.BadZipFile(f"it has {len(infos):,} of {count:,}")
    source.seek(0)
    if source.read(4) == _ZIP_STARTS[0] and all(info.header_offset > 0 for info in infos):
        raise zipfile.BadZipFile("it lacks the first, as when zips are joined with cat")


def _zip_names(info: zipfile.ZipInfo) -> tuple[bytes, bytes | None]:
    """A member's name, and its alias. Not `filename`, which differs from one Python to the next."""
    written = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")
    if unicode := _unicode_path(info.extra, written):
        return unicode.replace(b"\\", b"/"), clean(written)
    if info.flag_bits & _UTF8_NAME or is_utf8(written):
        return written.replace(b"\\", b"/"), None
    # The code page is unknown. In Shift JIS and GBK, a backslash may be half of a character.
    name = written if b"/" in written else re.sub(rb"\\(?!\.\w+$)", b"/", written)
    return name, clean(name.decode("cp437").encode())


def _unicode_path(extra: bytes, written: bytes) -> bytes | None:
    """The field counts only if its checksum is that of the name, which may have been changed."""
    at, head = 0, struct.pack("<BI", 1, zlib.crc32(written))
    while at + 4 <= len(extra):
        kind, size = struct.unpack_from("<HH", extra, at)
        if kind == _UNICODE_PATH and extra.startswith(head, at + 4):
            return extra[at + 4 + len(head) : at + 4 + size]
        at += 4 + size
    return None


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
