"""Names and quantities, as people read and type them."""

import os
import re
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

# A URL's credentials, up to the last @ before the path. A password may have an unescaped / ? or #.
_USER_PART = re.compile(
    r"://((?:[^/:@\s[]*:(?!\d*(?:[/?#\s]|[:'.,]+\s|\W?$))[^@\n]*@)?(?:[^/\s]*@)?)"
)
# A URL and its query, unless that has already been replaced by `...`.
_QUERY = re.compile(
    r"(://[^?\n]*\S)\?(?!\.\.\.(?::\d+)?[.,:;)']*(?:\s|$))((?:\S+ +(?=\S*[=&]))*\S*[^\s'\".,:;)])"
)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def show(name: bytes | str | os.PathLike[str]) -> str:
    """A name that is safe to print: without a URL's secrets, and with control characters and
    bytes that are not UTF-8 escaped."""
    text = without_secrets(utf8(os.fspath(name)))
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def without_secrets(words: str) -> str:
    """The text, with the credentials and the query removed from any URL in it."""
    return _QUERY.sub(r"\1?...", _USER_PART.sub("://", words)) if "://" in words else words


def secrets_of(url: str) -> list[str]:
    """What `without_secrets` drops, piece by piece, since a client may quote one alone."""
    dropped = [*_USER_PART.findall(url), *(query for _, query in _QUERY.findall(url))]
    return re.findall(r"[^/:@&=?#]{4,}", "/".join([*dropped, *map(unquote, dropped)]))


def count(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{number:,} {noun}{ending}"


def either(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def size(number: float) -> str:
    for unit in ("TB", "GB", "MB", "kB"):
        if number >= (scale := _UNITS[unit[0].lower()]):
            return f"{number / scale:,.1f} {unit}"
    return f"{number:.0f} bytes"


def parse_size(text: str) -> int | None:
    """The bytes in `500MB`, `1.5G` or `2GiB`; None for anything else, a bare number too."""
    match = re.fullmatch(r"(\d{1,30}(?:\.\d+)?) ?(?:([kmgt]i?)b?|b)", text.strip().lower())
    return int(float(match[1]) * _UNITS[match[2] or ""]) if match else None


def child_path(folder: str, name: bytes) -> str:
    """A file's printable path, in a folder that `show` has made printable."""
    return f"{folder.rstrip('/')}/{show(name)}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {whole} s"


def utf8(name: str | bytes) -> str:
    """Loaders raise on bytes that are not UTF-8, so those become backslash escapes."""
    raw = name if isinstance(name, bytes) else name.encode("utf-8", "surrogateescape")
    return raw.decode("utf-8", "backslashreplace")


def unique_names(names: Sequence[str]) -> list[str]:
    """Loaders refuse two classes of one name, so the later one gets its number."""
    seen: dict[str, None] = {}
    for number, name in enumerate(names):
        while not name or name in seen:
            name = f"{name} ({number})".lstrip()
        seen[name] = None
    return list(seen)
