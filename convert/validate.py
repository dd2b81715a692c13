"""Validators for stored JSON, so that the code that reads it may trust its shape."""

import re
from collections.abc import Callable
from typing import Any

Test = Callable[[Any], object]


def count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def positive(value: Any) -> bool:
    return count(value) and value > 0


def of_type(*kinds: type) -> Test:
    return lambda value: type(value) in kinds


def or_none(test: Test) -> Test:
    return lambda value: value is None or test(value)


def matching(pattern: str) -> Test:
    return lambda value: isinstance(value, str) and re.fullmatch(pattern, value)


def list_of(test: Test, *lengths: int) -> Test:
    return lambda value: (
        isinstance(value, list) and (not lengths or len(value) in lengths) and all(map(test, value))
    )


def map_of(key: Test, test: Test) -> Test:
    return lambda value: (
        isinstance(value, dict) and all(map(key, value)) and all(map(test, value.values()))
    )


def fields(required: dict[str, Test], optional: dict[str, Test] | None = None) -> Test:
    """A test of an object. It raises ValueError, to name the innermost field that is wrong."""
    tests = required | (optional or {})

    def test(value: object) -> bool:
        if not isinstance(value, dict):
            return False
        for name, fits in tests.items():
            if name in required and name not in value:
                raise ValueError(f"{name!r} is missing")
            if name in value and not fits(value[name]):
                raise ValueError(f"{name!r} cannot be {value[name]!r:.40}")
        return True

    return test


number, switch, string = of_type(int, float), of_type(bool), of_type(str)
name, checksum = matching(r"[^\0]+"), matching("[0-9a-f]{16}")
