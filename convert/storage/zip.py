"""The members of a zip. zipfile only lists them, since it does not bound what they unpack to."""

import bz2
import contextlib
import lzma
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO
from zipfile import BadZipFile

from convert import text
from convert.errors import BadImageError, ConvertError
from convert.storage.members import Member, Span, clean, is_utf8, link_target
from convert.storage.root import check_file_size
from convert.storage.stream import RetryingFile

ZIP_STARTS = (b"PK\3\4", b"PK\5\6", b"PK\7\x08", b"PK00")
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_UTF8_NAME, _UNICODE_PATH = 0x800, 0x7075  # A flag, and an extra field.
_LOCKED = 0x61  # The flags of an encrypted member, and of a patch.
_HEAD = struct.Struct("<4s4xH16xHH")  # Its mark, the method, and the sizes of what follows.
# zipfile trusts its input, so damage comes out of it as almost any error.
_DAMAGE = (BadZipFile, NotImplementedError, struct.error, OSError, ValueError, OverflowError)


def walk_zip(
    file: RetryingFile, source: IO[bytes], cursor: int, folders: set[bytes]
) -> Iterator[Member]:
    try:
        with zipfile.ZipFile(source) as archive:
            infos = archive.infolist()
        _check_listed(infos, source)
    except _DAMAGE as error:
        raise ConvertError(
            f"{file.shown} is truncated or damaged: it ends at byte {file.size:,} without a whole "
            f"list of its files ({error})."
        ) from None

    def read_at(size: int, offset: int) -> bytes:
        source.seek(offset)
        return source.read(size)

    def read(name: bytes, span: Span | None) -> bytes:
        if span is None:
            raise ConvertError(
                f"cannot read {text.show(name)} in {file.shown}: it is encrypted, or compressed "
                "by a method other than deflate, bzip2 and LZMA. Unpack the zip first."
            )
        return read_member(read_at, span)

    for info in sorted(infos, key=lambda info: info.header_offset):
        spelled, alias = _names(info)
        name, offset, link, span = clean(spelled), info.header_offset, None, None
        if spelled.endswith(b"/"):
            folders.add(name)
        elif offset >= cursor and spelled:
            if info.compress_type in _METHODS and not info.flag_bits & _LOCKED:
                span = Span(min(offset, file.size), info.file_size, info.compress_size, info.CRC)
            if stat.S_ISLNK(info.external_attr >> 16) and info.file_size < 4096:
                with contextlib.suppress(BadImageError):  # Reading it will say so again.
                    link = link_target(name, read(name, span))
            yield Member(name, partial(read, name, span), offset, link, span, alias=alias)


def read_member(read_at: Callable[[int, int], bytes], span: Span) -> bytes:
    """`read_at` takes a size and an offset. Raises BadImageError if this member alone is bad."""
    check_file_size(max(span.size, span.stored_size))
    head = read_at(_HEAD.size, span.offset)
    if len(head) < _HEAD.size or not head.startswith(ZIP_STARTS[0]):
        raise _damaged("its header is not where the list of files says")
    _, method, name_size, extra_size = _HEAD.unpack(head)
    stored = read_at(span.stored_size, span.offset + _HEAD.size + name_size + extra_size)
    try:
        data = _unpacked(stored, method, span.size)
    except (zlib.error, lzma.LZMAError, OSError) as error:  # bz2 raises OSError.
        raise _damaged(error) from None
    if zlib.crc32(data) != span.crc:
        raise _damaged("its CRC-32 is wrong")
    return data


def _unpacked(stored: bytes, method: int, size: int) -> bytes:
    if method == zipfile.ZIP_DEFLATED:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, size + 1)  # 0 is no bound.
    if method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(stored, size)
    if method == zipfile.ZIP_LZMA:
        # Zip's header becomes that of an .lzma file, with a dictionary no larger than the member.
        head = stored[4:5] + struct.pack("<Iq", max(size, 4096), -1)
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(head + stored[9:], size)
    return stored


def _damaged(cause: object) -> BadImageError:
    return BadImageError(f"it is damaged in the archive: {cause}")


def _check_listed(infos: list[zipfile.ZipInfo], source: IO[bytes]) -> None:
    """zipfile takes the last list of files that it finds, and as much of it as makes sense."""
    count = zipfile._EndRecData(source)[zipfile._ECD_ENTRIES_TOTAL]  # type: ignore[attr-defined]
    if len(infos) < count and count != 0xFFFF:
        raise BadZipFile(f"it has {len(infos):,} of {count:,}")
    if any(info.header_offset < 0 for info in infos):
        raise BadZipFile("some of them lie before its start")
    source.seek(0)
    if source.read(4) == ZIP_STARTS[0] and all(info.header_offset > 0 for info in infos):
        raise BadZipFile("it lacks the first, as when zips are joined with cat")


def _names(info: zipfile.ZipInfo) -> tuple[bytes, bytes | None]:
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
