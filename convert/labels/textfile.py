"""A text file, however it was saved, as blocks of whole lines that end in LF."""

import codecs
import io
import os
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from convert import text
from convert.errors import ConvertError

_MAX_DOCUMENT_BYTES = 2_000_000_000
MAX_LINE_BYTES = 65_536
_BLOCK_BYTES = 4 << 20
_ADVICE = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): " If it is a spreadsheet, save it as CSV.",
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ"): " It is compressed, so unpack it first.",
}
_MARKS = (  # UTF-32's mark begins with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def line_blocks(
    file: BinaryIO, origin: str, block_bytes: int = _BLOCK_BYTES
) -> Iterator[tuple[int, bytes]]:
    """Each block with the number of its first line. UTF-16 becomes UTF-8; other bytes are kept."""
    line, rest, after_cr = 1, b"", False
    for block in _as_bytes(file, origin, block_bytes):
        if not block:
            continue
        skip_lf, after_cr = after_cr, block.endswith(b"\r")
        if skip_lf:
            block = block.removeprefix(b"\n")
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        whole, newline, rest = (rest + block).rpartition(b"\n")
        whole += newline
        _check(whole + rest, origin, line)
        if whole:
            yield line, _without_marks(whole)
            line += whole.count(b"\n")
    if rest := rest.removesuffix(b"\x1a"):  # The mark with which Windows' `copy` ends a file.
        yield line, _without_marks(rest + b"\n")


def decoded_lines(blocks: Iterable[tuple[int, bytes]]) -> Iterator[str]:
    """For the csv module, which reads no bytes. `raw` gives them back."""
    for _, block in blocks:
        yield from io.StringIO(block.decode("utf-8", "surrogateescape"), newline="\n")


def as_text(data: bytes) -> str:
    """What is not UTF-8 most likely comes from Western Windows."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "backslashreplace")


def raw(decoded: str) -> bytes:
    return decoded.encode("utf-8", "surrogateescape")


def read_document(file: BinaryIO, origin: str, limit: int = _MAX_DOCUMENT_BYTES) -> bytes:
    """All of a JSON or XML file, whose lines may have any length. UTF-16 becomes UTF-8."""
    too_large = ConvertError(f"{origin}: this is past the limit of {text.size(limit)}. Split it.")
    if file.seekable():
        if file.seek(0, os.SEEK_END) > limit:
            raise too_large
        file.seek(0)
    blocks, size = [], 0
    for block in _as_bytes(file, origin, _BLOCK_BYTES):
        blocks.append(block)
        if (size := size + len(block)) > limit:
            raise too_large
    return b"".join(blocks).removeprefix(codecs.BOM_UTF8)


def peek(file: BinaryIO) -> tuple[str, BinaryIO]:
    """How the text begins, and a file that still has all of it. A pipe cannot go back."""
    head = file.read(4096)
    if file.seekable():
        file.seek(0)
    else:
        file = io.BufferedReader(_Rejoined(head, file))
    return head.decode(_wide_encoding(head) or "utf-8", "replace").lstrip("\ufeff \t\r\n"), file


class _Rejoined(io.RawIOBase):
    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _as_bytes(file: BinaryIO, origin: str, block_bytes: int) -> Iterator[bytes]:
    block = file.read(max(block_bytes, 64))
    encoding = _wide_encoding(block)
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    line = 1
    while True:
        try:
            converted = decoder.decode(block, final=not block).encode() if decoder else block
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding).count("\n")
            raise ConvertError(
                f"{origin}:{line}: this is not valid {error.encoding} text ({error.reason})."
            ) from None
        yield converted
        if not block:
            return
        line += converted.count(b"\n") if decoder else 0
        block = file.read(block_bytes)


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[:256:2], start[1:256:2]
    for low, high, encoding in ((even, odd, "utf-16-le"), (odd, even, "utf-16-be")):
        if high.count(0) > max(len(high) / 4, 4 * low.count(0)):
            return encoding
    return None


def _without_marks(block: bytes) -> bytes:
    """Lists that were joined with `cat` have a byte order mark on inner lines too."""
    if block.isascii():
        return block
    return block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")


def _check(block: bytes, origin: str, line: int) -> None:
    if (at := block.find(b"\0")) >= 0:
        line += block.count(b"\n", 0, at)
        advice = next((said for starts, said in _ADVICE.items() if block.startswith(starts)), "")
        raise ConvertError(f"{origin}:{line}: this is binary data, not a line of text.{advice}")
    start = 0
    while len(block) - start > MAX_LINE_BYTES:
        newline = block.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)
        if newline < 0:
            line += block.count(b"\n", 0, start)
            raise ConvertError(
                f"{origin}:{line}: this line is past the limit of {MAX_LINE_BYTES:,} bytes."
            )
        start = newline + 1
