"""A file in a tar or a zip, and what the readers of both share."""

import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple

_PLAIN_NAME = re.compile(rb"(?:\.?/)?((?:[^./\0][^/\0]*/)*[^./\0][^/\0]*)")


class Span(NamedTuple):
    """Where a member lies, so that it can be read by itself."""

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


def is_utf8(name: bytes) -> bool:
    return name.decode(errors="ignore").encode() == name


def is_macos_metadata(name: bytes) -> bool:
    """macOS packs a file's attributes as another file, `._NAME`."""
    return b"/._" in b"/" + name


def link_target(name: bytes, written: bytes) -> bytes:
    """Of a symbolic link. A whole path starts at the top, as it does in a member's name."""
    if written.startswith(b"/"):
        return clean(written)
    target = posixpath.normpath(posixpath.join(posixpath.dirname(name), written))
    return b"" if target == b"." else target
