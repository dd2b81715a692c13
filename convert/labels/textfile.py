"""A text file, however it was saved: the one place where the user's bytes become text."""

import codecs
import io
import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

from convert import text
from convert.errors import ConvertError
from convert.paths import PathLike, is_url

_MAX_WHOLE_BYTES = 2_000_000_000
MAX_LINE_BYTES = 65_536
_BLOCK_BYTES = 4 << 20
_ADVICE = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): " If it is a spreadsheet, save it as CSV.",
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ"): " It is compressed, so unpack it first.",
}


class TextFile:
    """A file's text as UTF-8, to be read once. Bytes that are not UTF-8 are kept as they are."""

    def __init__(self, file: BinaryIO, origin: str, block_bytes: int = _BLOCK_BYTES) -> None:
        self._origin, self._size = origin, file.seek(0, os.SEEK_END) if file.seekable() else 0
        if self._size:
            file.seek(0)
        head = file.read(max(block_bytes, 64))
        blocks = self._decode(chain([head], iter(partial(file.read, block_bytes), b"")), head)
        first = next(blocks, b"")
        self._blocks = chain([first], blocks)
        self.start = first[:4096].decode(errors="replace").lstrip("\ufeff \t\r\n")

    def _decode(self, blocks: Iterator[bytes], head: bytes) -> Iterator[bytes]:
        if (encoding := json.detect_encoding(head)) == "utf-8":
            yield from blocks
            return
        line = 1
        try:
            for decoded in codecs.iterdecode(blocks, encoding, "surrogateescape"):
                yield raw(decoded)
                line += decoded.count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise ConvertError(
                f"{self._origin}:{line}: this is not valid {error.encoding} text ({error.reason})."
            ) from None

    def whole(self, limit: int = _MAX_WHOLE_BYTES) -> bytes:
        """For JSON or XML, whose lines may have any length."""
        blocks, size = [], 0
        for block in self._blocks:
            blocks.append(block)
            if max(size := size + len(block), self._size) > limit:
                raise ConvertError(
                    f"{self._origin}: this is past the limit of {text.size(limit)}. Split it."
                )
        return b"".join(blocks).removeprefix(codecs.BOM_UTF8)

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """Blocks of whole lines that end in LF, each with the number of its first."""
        line, rest, after_cr = 1, b"", False
        for block in self._blocks:
            skip_lf, after_cr = after_cr, block.endswith(b"\r")
            if skip_lf:
                block = block.removeprefix(b"\n")
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            whole, newline, rest = (rest + block).rpartition(b"\n")
            whole += newline
            _check_lines(whole + rest, self._origin, line)
            if whole:
                yield line, _without_boms(whole)
                line += whole.count(b"\n")
        if rest := rest.removesuffix(b"\x1a"):  # The mark with which Windows' `copy` ends a file.
            yield line, _without_boms(rest + b"\n")


def as_text(data: bytes) -> str:
    """For what is shown or parsed, and names no file. What is not UTF-8, and not XML that declares
    its encoding, most likely comes from Western Windows."""
    if data.isascii():
        return data.decode()
    from bs4.dammit import EncodingDetector, UnicodeDammit

    declared = EncodingDetector.find_declared_encoding(data) or "cp1252"
    return UnicodeDammit(data, ["utf-8", declared, "cp1252", "latin-1"]).unicode_markup or ""


def as_utf8(cells: list[bytes]) -> list[bytes]:
    """As `as_text` of each cell, in bulk."""
    joined = b"\n".join(cells)
    if joined.decode(errors="ignore").encode() == joined:
        return cells
    return [as_text(cell).strip().encode() for cell in cells]


def without_query(location: PathLike) -> str:
    """A signed URL does not end in its file's name."""
    path = os.fsdecode(location)
    return path.partition("?")[0] if is_url(path) else path


def suffix_of(location: PathLike) -> str:
    return os.path.splitext(without_query(location))[1].lower()


def decoded_lines(blocks: Iterable[tuple[int, bytes]]) -> Iterator[str]:
    """For the csv module, which reads no bytes. `raw` gives them back."""
    decoded = (block.decode("utf-8", "surrogateescape") for _, block in blocks)
    return chain.from_iterable(io.StringIO(block, newline="\n") for block in decoded)


def raw(decoded: str) -> bytes:
    return decoded.encode("utf-8", "surrogateescape")


def is_encodable(decoded: str) -> bool:
    """Whether `raw` takes it. An escape in JSON or YAML can spell half of a surrogate pair."""
    try:
        raw(decoded)
    except UnicodeEncodeError:
        return False
    return True


def _without_boms(block: bytes) -> bytes:
    """Lists that were joined with `cat` have a byte order mark on inner lines too."""
    if block.isascii():
        return block
    return block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")


def _check_lines(block: bytes, origin: str, line: int) -> None:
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
