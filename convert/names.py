"""When two names, or two cells, mean the same thing.

Stable splits follow from the hashes of these spellings, so no release may change them.
"""

import posixpath
import re
import unicodedata

_ODD_PARTS = (b"\\", b"//", b"/.", b"\0.", b"\0/", b"/\0", b"\0\0")
_WHOLE_NUMBER = re.compile(rb"(0|-?[1-9][0-9]*)(?:\.0+|,00?)")


def plain_name(name: bytes) -> bytes:
    """The one spelling of a path under ROOT: ./cat//0.png and /cat\\0.png are both cat/0.png."""
    if b"://" in name:
        return name
    path = _composed(name).replace(b"\\", b"/").lstrip(b"/")
    return path and posixpath.normpath(path)


def plain_names(names: list[bytes]) -> list[bytes]:
    """As `plain_name` of each, but many times faster on the usual lists."""
    joined = b"\0".join([b"", *names, b""])
    tidied = _composed(joined).replace(b"\0./", b"\0").replace(b"\0/", b"\0")
    if any(part in tidied for part in _ODD_PARTS) or joined.count(b"\0") != len(names) + 1:
        return list(map(plain_name, names))
    return names if tidied == joined else tidied.split(b"\0")[1:-1]


def plain_cell(cell: bytes) -> bytes:
    """The one spelling of a group or a split. 7.0 is 7, but 007 is an id of its own."""
    if not cell.isascii():
        decoded = _composed(cell).decode("utf-8", "surrogateescape")
        cell = decoded.strip().encode("utf-8", "surrogateescape")
    cell = cell.strip()
    whole = cell.endswith(b"0") and _WHOLE_NUMBER.fullmatch(cell)
    return whole[1] if whole else cell


def _composed(data: bytes) -> bytes:
    if data.isascii():
        return data
    decoded = data.decode("utf-8", "surrogateescape")
    return unicodedata.normalize("NFC", decoded).encode("utf-8", "surrogateescape")
