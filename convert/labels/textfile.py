"""A text file, however it was saved: the one place where the user's bytes become text."""

import ast
import codecs
import contextlib
import json
import os
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

from convert import text
from convert.errors import ConvertError
from convert.paths import PathLike, is_url

Blocks = Iterator[tuple[int, bytes]]
"""Runs of whole lines that end in LF, each with the number of its first line."""
_MAX_WHOLE_BYTES = 2_000_000_000
MAX_LINE_BYTES = 65_536
_BLOCK_BYTES = 4 << 20
_ADVICE = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): " If it is a spreadsheet, save it as CSV.",
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ"): " It is compressed, so unpack it first.",
}


class TextFile:
    """A file's text as UTF-8, to be read once. A file's name may be any bytes, so those that are
    not UTF-8 are kept as they are."""

    def __init__(self, file: BinaryIO, origin: str, block_bytes: int = _BLOCK_BYTES) -> None:
        self._origin, self._size = origin, file.seek(0, os.SEEK_END) if file.seekable() else 0
        if self._size:
            file.seek(0)
        head = file.read(max(block_bytes, 64))
        self._encoding = json.detect_encoding(head)
        self._saved = chain([head], iter(partial(file.read, block_bytes), b""))
        self.start = head[:4096].decode(self._encoding, "replace").lstrip("\ufeff \t\r\n")

    def _blocks(self) -> Iterator[bytes]:
        if self._encoding == "utf-8":
            yield from self._saved
            return
        line = 1
        try:
            for decoded in codecs.iterdecode(self._saved, self._encoding, "surrogateescape"):
                yield raw(decoded)
                line += decoded.count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise ConvertError(
                f"{self._origin}:{line}: this is not valid {error.encoding} text ({error.reason})."
            ) from None

    def whole(self, limit: int = _MAX_WHOLE_BYTES, as_saved: bool = False) -> bytes:
        """For a document, whose lines may have any length. XML is wanted `as_saved`, since it
        declares its own encoding."""
        blocks, size = [], 0
        for block in self._saved if as_saved else self._blocks():
            blocks.append(block)
            if max(size := size + len(block), self._size) > limit:
                raise ConvertError(
                    f"{self._origin}: this is past the limit of {text.size(limit)}. Split it."
                )
        return b"".join(blocks).removeprefix(codecs.BOM_UTF8)

    def lines(self) -> Blocks:
        line, rest, after_cr = 1, b"", False
        for block in self._blocks():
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
    """For a class, a title, a cell or a document. Excel saves "CSV" in Windows-1252."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "backslashreplace")


def as_name(data: bytes) -> str:
    """For what may name a file. `raw` gives the same bytes back."""
    return data.decode("utf-8", "surrogateescape")


def raw(decoded: str) -> bytes:
    return decoded.encode("utf-8", "surrogateescape")


def parse_json(content: bytes, origin: str, line: int = 1, **settings: Any) -> Any:
    """`content` begins on this line of its file."""
    try:
        return json.loads(as_text(content).removeprefix("\ufeff"), **settings)
    except json.JSONDecodeError as error:
        raise ConvertError(
            f"{origin}:{line + error.lineno - 1}: this is not valid JSON: "
            f"{error.msg.removesuffix(' at')} at column {error.colno}."
        ) from None
    except (RecursionError, ValueError):
        raise ConvertError(
            f"{origin}: this JSON is nested too deeply, or has a number of thousands of digits."
        ) from None


def parse_literal(cell: str, default: object) -> object:
    """A value as JSON writes it, or as Python and pandas do."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return default


def from_line(blocks: Blocks, first: int) -> Blocks:
    for line, block in blocks:
        *above, rest = block.split(b"\n", first - line) if line < first else [block]
        if rest:
            yield line + len(above), rest


def without_query(location: PathLike) -> str:
    """A signed URL does not end in its file's name."""
    path = os.fsdecode(location)
    return path.partition("?")[0] if is_url(path) else path


def suffix_of(location: PathLike) -> str:
    return os.path.splitext(without_query(location))[1].lower()


def is_encodable(decoded: str) -> bool:
    """Whether `raw` takes it. An escape in JSON or YAML can spell half of a surrogate pair."""
    return not re.search(r"[\ud800-\udc7f\udd00-\udfff]", decoded)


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
