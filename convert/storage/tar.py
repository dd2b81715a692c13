"""The members of a tar. Unlike tarfile, it notices a tar that is cut short or damaged."""

import contextlib
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, cast

from convert import text
from convert.entries import HAS_IMAGE
from convert.errors import ConvertError
from convert.storage.members import Member, Span, clean, is_macos_metadata, link_target
from convert.storage.root import check_file_size
from convert.storage.stream import RetryingFile

_LARGEST_HEADER = 16 << 20
_END_MARKER = 2 * tarfile.BLOCKSIZE
# A tar is filled up with zeros to a whole record. These are the sizes that `tar -b` is given.
_RECORD_SIZES = (126 * tarfile.BLOCKSIZE, *(1 << bits for bits in range(14, 25)))
_NAME_PREFIX_AT = 345
_PLAIN_HEADER = re.compile(rb"(.{100}).{24}([0-7]{11})[ \0].{12}([0-7]{6}\0 )0.{100}ustar", re.S)


def is_header(block: bytes) -> bool:
    try:
        return bool(tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape"))
    except tarfile.HeaderError:
        return False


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


class TarWalk:
    """The members of a tar and of the tars in it. An error names the last one that was reached."""

    def __init__(self, file: RetryingFile, compressed: bool, folders: set[bytes]) -> None:
        self._file, self._compressed, self._folders = file, compressed, folders
        self._reached = b"its start"

    def members(self, source: IO[bytes], cursor: int) -> Iterator[Member]:
        with self._explained():
            source.seek(cursor)
            for tar, info in self._infos(source):
                name = clean(_raw(info.name))
                if info.isreg() and name.lower().endswith(b".tar") and not is_macos_metadata(name):
                    self._reached = name
                    self._folders.add(name[:-4])
                    for inner, entry in self._infos(cast(IO[bytes], tar.extractfile(info))):
                        yield from self._member(inner, entry, _inner_name(name, entry.name), info)
                else:
                    yield from self._member(tar, info, name, None)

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
        if info.isdir():
            if not outer:
                self._folders.add(name)
            return
        if info.issym():
            link = link_target(name, _raw(info.linkname))
        elif info.islnk():
            link = clean(_raw(info.linkname))
            link = _inner_name(clean(_raw(outer.name)), info.linkname) if outer else link
            if link == name:  # tar was given the same file twice.
                return
        elif info.isdev() or not (info.isreg() or HAS_IMAGE.search(name)):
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
        except (ConvertError, MemoryError):
            raise
        except Exception as error:  # tarfile trusts its input, so damage may raise almost anything.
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


def _raw(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")
