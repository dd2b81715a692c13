"""The type of a list or an object, as its values show it, and their text as JSON."""

import base64
import json
import math
import re
from collections.abc import Iterable
from functools import reduce
from typing import Any

from convert.fields import Boolean, Bytes, Float, Integer, List, Scalar, Struct, Text

_MOST_MEMBERS, _DEEPEST = 500, 16
_SURROGATE = re.compile("[\ud800-\udfff]")
_PLAIN: dict[type, Scalar] = {bool: Boolean(), int: Integer(), float: Float(), bytes: Bytes()}


class Unknown(Scalar):
    """The type of None, and of the items of an empty list."""


class NoTypeError(ValueError):
    """No one type holds the values, so a column has them as the text of their JSON."""


def type_of(value: Any, depth: int = 0) -> Scalar:
    """A date or the like is text. Raises NoTypeError."""
    if depth > _DEEPEST or (type(value) is int and not -(2**63) <= value < 2**63):
        raise NoTypeError
    if isinstance(value, dict):
        return Struct(tuple((str(key), type_of(own, depth + 1)) for key, own in value.items()))
    if not isinstance(value, list | tuple):
        return Unknown() if value is None else _PLAIN.get(type(value)) or Text()
    kinds = set(map(type, value))
    telling = value[:1] if kinds in ({float}, {str}) else value  # An embedding is long.
    items = dict.fromkeys(type_of(item, depth + 1) for item in telling)
    return List(common_to_all(items), type(None) in kinds)


def common_type(first: Scalar, second: Scalar) -> Scalar:
    """Raises NoTypeError."""
    match first, second:
        case (Unknown(), other) | (other, Unknown()):
            return other
        case (Integer(), Float()) | (Float(), Integer()):
            return Float()
        case List(), List():
            return List(common_type(first.item, second.item), first.has_nulls or second.has_nulls)
        case Struct(), Struct() if first != second:
            members = dict(first.members)
            for name, own in second.members:
                members[name] = common_type(members.get(name, own), own)
            if len(members) <= _MOST_MEMBERS:
                return Struct(tuple(members.items()))
        case _ if type(first) is type(second):
            return first
    raise NoTypeError


def common_to_all(fields: Iterable[Scalar]) -> Scalar:
    """Raises NoTypeError."""
    return reduce(common_type, [Unknown(), *fields])


def settled(field: Scalar) -> Scalar:
    """With text for what no value has shown. Raises NoTypeError."""
    if isinstance(field, List):
        return List(settled(field.item), field.has_nulls)
    if isinstance(field, Struct):
        if not field.members:  # Parquet has no place for that.
            raise NoTypeError
        return Struct(tuple((name, settled(member)) for name, member in field.members))
    return Text() if isinstance(field, Unknown) else field


def as_json(value: Any) -> str:
    """Half of a surrogate pair, which no file can hold, becomes its escape."""
    text = json.dumps(value, ensure_ascii=False, default=_spelled)
    return _SURROGATE.sub(lambda half: f"\\\\u{ord(half[0]):04x}", text)


def as_strict_json(value: Any) -> Any:
    """A value that any reader of JSON takes. That has no bytes, no NaN and no infinity."""
    if isinstance(value, list):
        return list(map(as_strict_json, value))
    if isinstance(value, dict):
        return {name: as_strict_json(own) for name, own in value.items()}
    if isinstance(value, bytes):
        return _spelled(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _spelled(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
