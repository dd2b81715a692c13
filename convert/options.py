"""The kinds of value that an option takes: how each is typed, checked and printed."""

import math
import os
import re
import shlex
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from convert import text
from convert.catalog import ENCODE_TYPES, plain_type
from convert.errors import UsageError
from convert.paths import any_path, local_path

ColumnName: TypeAlias = str | int
"""A column's title, or its number from 1."""
MAX_PIXELS = 500_000_000  # Pixel-shift cameras reach 400 million.
SPLIT_NAME = r"[A-Za-z][A-Za-z0-9_-]{0,39}"
_FIELD_NAME = r"(?!(caption|mask|name)$)[a-z][a-z0-9_]{0,39}"
_PERCENT = re.compile(r"(100|[0-9]{1,2}(\.[0-9]{1,9})?)%")


class Kind(NamedTuple):
    """The values that an option takes."""

    metavar: str
    """Stands for the value in the help."""
    accepts: Callable[[Any], object]
    advice: str
    """Follows the refusal of any other."""
    parse: Callable[[str], Any] = str
    """From the command line's word. It may raise ValueError."""
    plain: Callable[[Any], Any] = lambda value: value
    """One form for all the ways to give the same value."""
    choices: Mapping[str, str] = {}
    """The words that it takes, each with what it does, unless that is plain."""
    locate: Callable[[str, Any], Any] | None = None
    """For a path: checks it, and expands `~`."""
    repeats: bool = False
    """Its flag may come several times, and `parse` then gets all the words."""

    def parsed(self, name: str, word: Any) -> Any:
        try:
            return self.parse(word) if isinstance(word, str) or self.repeats else word
        except (ValueError, ArithmeticError):
            raise UsageError(f"{flag(name)} is {word!r}. {self.advice}.") from None

    def checked(self, name: str, value: Any) -> Any:
        value = _without_numpy(value)
        if not self.accepts(value):
            raise UsageError(f"{flag(name)} is {_spelled(name, value, repr)}. {self.advice}.")
        return self.locate(flag(name), value) if self.locate else value


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(values: Mapping[str, Any]) -> str:
    """Options as a user would type them."""
    return " ".join(
        flag(name if value else f"no{name}")
        if isinstance(value, bool)
        else f"{flag(name)} {shlex.quote(text.show(_spelled(name, value, str)))}"
        for name, value in values.items()
    )


def _spelled(name: str, value: Any, show: Callable[[Any], str]) -> str:
    if name == "split" and isinstance(value, Mapping | list) and value:
        pairs = value.items() if isinstance(value, Mapping) else value
        return ",".join(_spelled("=", pair, str) for pair in pairs)
    if isinstance(value, tuple | list) and value:
        separator = {"resize": "x", "=": "="}.get(name, ",")
        return separator.join(_spelled("", part, show) for part in value)
    return f"{value:g}" if isinstance(value, float) else show(value)


def _without_numpy(value: Any) -> Any:
    """NumPy's numbers and arrays as Python's, which a manifest can hold."""
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(_without_numpy, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _parse_integer(word: str) -> int:
    """As gflags reads one, in hexadecimal too."""
    if not re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}|[+-]?[0-9]{1,20}", word := word.strip()):
        raise ValueError(f"{word!r} is not a whole number.")
    return int(word, 16 if word[:2] in ("0x", "0X") else 10)


def _parse_number(word: str) -> float:
    numerator, slash, denominator = word.partition("/")
    return float(numerator) / float(denominator) if slash else float(word)


def _parse_size(word: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,10})(?:[xX]([0-9]{1,10}))?", word)):
        raise ValueError(word)
    return int(match[1]), int(match[2] or match[1])


def _parse_shares(word: str) -> dict[str, float]:
    pairs = [part.split("=") for part in word.split(",")]
    shares = {name.strip(): _parse_number(share) for name, share in pairs}
    if len(shares) < len(pairs):
        raise ValueError("a name is repeated")
    return shares


def _parse_pairs(words: Sequence[str]) -> dict[str, str]:
    if len(pairs := dict(word.split("=", 1) for word in words)) < len(words):
        raise ValueError("a name is repeated")
    return pairs


def _are_pairs(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        re.fullmatch(_FIELD_NAME, str(name)) and SOURCE.accepts(own) for name, own in value.items()
    )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_size(value: Any) -> object:
    sides = SIZE.plain(value)
    return several(whole(1, MAX_PIXELS), "", (2,)).accepts(sides) and math.prod(sides) <= MAX_PIXELS


def _is_byte_count(word: str) -> bool:
    return 0 < (text.parse_size(word) or 0) < 2**63


def _is_file_type(value: object) -> bool:
    return plain_type(str(value)) in ENCODE_TYPES


def _is_column(value: object) -> object:
    return value if isinstance(value, str) else whole(1, 2**31).accepts(value)


def _local_paths(name: str, paths: Any) -> Any:
    if isinstance(paths, tuple | list):
        return type(paths)(local_path(name, path) for path in paths)
    return local_path(name, paths)


def _are_shares(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and all(isinstance(name, str) and re.fullmatch(SPLIT_NAME, name) for name in value)
        and all(map(POSITIVE.accepts, value.values()))
        and math.isclose(sum(value.values()), 1, abs_tol=1e-6)
    )


def _is_colour(value: Any) -> bool:
    if value in ("none", "white") or not isinstance(value, str):
        return isinstance(value, str)
    from PIL import ImageColor  # Too slow to import for every job.

    try:
        red, green, blue, *alpha = ImageColor.getrgb(value)
    except ValueError:
        return False
    return alpha in ([], [255]) and max(red, green, blue) <= 255


def choice(metavar: str, choices: Mapping[str, str]) -> Kind:
    advice = f"Choose from {', '.join(choices)}"
    return Kind(metavar, tuple(choices).__contains__, advice, choices=choices)


def whole(low: int, high: int = 2**63) -> Kind:
    advice = f"Give a whole number, {low} to {high:,}"
    return Kind("N", lambda v: type(v) is int and low <= v <= high, advice, _parse_integer)


def words(metavar: str, example: str) -> Kind:
    return Kind(metavar, lambda value: value and isinstance(value, str), f"Give {example}")


def several(each: Kind, example: str, lengths: Container[int] = range(1, 1025)) -> Kind:
    return Kind(
        f"{each.metavar},...",
        lambda v: isinstance(v, tuple | list) and len(v) in lengths and all(map(each.accepts, v)),
        f"Give {example}",
        lambda word: tuple(map(each.parse, word.split(","))),
        tuple,
    )


def _count_or(metavar: str, least: int, is_other: Callable[[str], object], example: str) -> Kind:
    """A whole number, or an amount with its unit."""
    return Kind(
        metavar,
        lambda value: is_other(value) if isinstance(value, str) else whole(least).accepts(value),
        f"Give {example}",
        lambda word: int(word) if re.fullmatch(r"[0-9]{1,18}", word) else word,
    )


SWITCH = Kind("", lambda value: value in (True, False, None), "Give True or False", plain=bool)
NUMBER = Kind("X", _is_number, "Give a number", _parse_number)
POSITIVE = NUMBER._replace(accepts=lambda value: _is_number(value) and value > 0)
RATIO = Kind("R", lambda v: _is_number(v) and v >= 1, "Give a number from 1 on", _parse_number)
FACTOR = Kind("X", lambda v: _is_number(v) and v, "Give a number other than 0", _parse_number)
SECONDS = Kind("S", lambda v: isinstance(v, int | float) and v > 0, "Give seconds above 0", float)
_PAIR = several(NUMBER, "LO,HI, such as 0,4095", (2,))
RANGE = _PAIR._replace(metavar="LO,HI", accepts=lambda v: _PAIR.accepts(v) and v[0] < v[1])
SIZE = Kind(
    "WxH|N",
    _is_size,
    f"Give a side (256), or width x height (320x240), of 1 to {MAX_PIXELS:,} pixels",
    _parse_size,
    lambda value: tuple(value) if isinstance(value, tuple | list) else (value, value),
)
SHARD_SIZE = _count_or("SIZE", 1, _is_byte_count, "records (50000) or bytes (2GB)")
COUNT_OR_SHARE = _count_or("N|N%", 0, _PERCENT.fullmatch, "a count (100) or a share (10%)")
SHARES = Kind(
    "SHARES",
    _are_shares,
    "Give different plain names with shares that add up to 1, such as train=0.9,val=0.1",
    _parse_shares,
)
COLOUR = Kind("COLOUR", _is_colour, "Give a solid colour, such as white or '#336699', or none")
FILE_TYPE = choice("TYPE", dict.fromkeys(ENCODE_TYPES, ""))._replace(accepts=_is_file_type)
COLUMN = Kind("COLUMN", _is_column, "Give a title, or a number from 1")
COLUMNS = Kind(
    "COLUMNS",
    lambda value: all(map(_is_column, _as_tuple(value))),
    COLUMN.advice,
    lambda word: tuple(word.split(",")),
    _as_tuple,
)
SOURCE = Kind(
    "SOURCE",
    lambda value: isinstance(value, os.PathLike) or _is_column(value),
    "Give a column's title, an ending such as .txt, or a folder",
    plain=lambda value: os.path.expanduser(value if isinstance(value, os.PathLike) else str(value)),
)
PAIRS = Kind(
    "NAME=SOURCE",
    _are_pairs,
    "Give each a name of its own in lower case, other than caption and mask, as in edges=edges/",
    _parse_pairs,
    lambda value: {name: SOURCE.plain(own) for name, own in value.items()},
    repeats=True,
)
FUNCTION = Kind(
    "MODULE:FUNCTION",
    lambda value: re.fullmatch(r".+:[\w.]+", value) if isinstance(value, str) else callable(value),
    "Give a module and a function in it, such as steps:prepare",
)
FILE = Kind("FILE", lambda _: True, "", locate=any_path)
LOCAL_FILE = FILE._replace(locate=local_path)
LOCAL_FILES = FILE._replace(plain=_as_tuple, locate=_local_paths, parse=tuple, repeats=True)
FOLDER = LOCAL_FILE._replace(metavar="DIR")
