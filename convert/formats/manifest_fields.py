"""The fields that readers take from a manifest, checked once so that each may trust them."""

import re
from collections.abc import Callable
from typing import Any

from convert.job import CHOICES

Test = Callable[[Any], object]


def _count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _side(value: Any) -> bool:
    return _count(value) and value > 0


def _number(value: object) -> bool:
    return type(value) in (int, float)


def _switch(value: object) -> bool:
    return isinstance(value, bool)


def _text(value: object) -> bool:
    return isinstance(value, str)


def _matching(pattern: str) -> Test:
    return lambda value: isinstance(value, str) and re.fullmatch(pattern, value)


def _list(test: Test, *lengths: int) -> Test:
    return lambda value: (
        isinstance(value, list) and (not lengths or len(value) in lengths) and all(map(test, value))
    )


def _map(key: Test, test: Test) -> Test:
    return lambda value: (
        isinstance(value, dict) and all(map(key, value)) and all(map(test, value.values()))
    )


def _fields(required: dict[str, Test], optional: dict[str, Test] | None = None) -> Test:
    """Its test raises ValueError, to name the innermost field that is wrong."""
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


_NAME, _CHECKSUM = _matching(r"[^\0]+"), _matching("[0-9a-f]{16}")
_FORMAT = _matching("|".join(CHOICES["to"]))
_CLASS_COUNTS = _map(_matching("-?[0-9]{1,10}"), _count)
_TOTALS: dict[str, Test] = {"written": _count, "skipped": _count}
_SHARD = _fields(
    {"path": _NAME, "checksum": _CHECKSUM, **_TOTALS},
    {"split": _NAME, "file": _NAME, "file_bytes": _count, "labels_checksum": _CHECKSUM},
)
_SAMPLE = _fields(
    {
        "input_shape": _list(_side, 3),
        "label_lengths": _list(_side),
        "one_hot": _switch,
        "channel_order": _matching("rgb|bgr"),
        "scale": lambda value: _number(value) and value,
        "pixel_mean": _list(_number, 1, 3),
        "pixel_std": _list(_number, 1, 3),
    }
)
_MANIFEST = _fields(
    {"format": _FORMAT, "checksum": _CHECKSUM, "shards": _list(_SHARD), **_TOTALS},
    {
        "shape": _fields(dict.fromkeys(("channels", "height", "width"), _list(_count, 2))),
        "classes": _list(_text),
        "class_counts": _CLASS_COUNTS,
        "channel_mean": _list(_number),
        "channel_std": _list(_number),
        "splits": _map(_NAME, _fields({"class_counts": _CLASS_COUNTS, **_TOTALS})),
        "label_values": _count,
        "sample": _SAMPLE,
        "index_files": _map(_NAME, _CHECKSUM),
        "settings": _fields({}, {"encoded": _switch}),
    },
)


def check(content: dict[str, Any]) -> None:
    """Raises ValueError with the cause."""
    _MANIFEST(content)
    shards = content["shards"]
    if content["format"] == "nntrainer":
        _fields({"sample": _SAMPLE})(content)
    if {s["split"] for s in shards if "split" in s} - set(content.get("splits", ())):
        raise ValueError("a shard belongs to none of its splits")
    if sum(shard["written"] for shard in shards) != content["written"]:
        raise ValueError("its shards' records do not add up to its total")
    if sum(int(shard["checksum"], 16) for shard in shards) % 2**64 != int(content["checksum"], 16):
        raise ValueError("its shards' checksums do not add up to its own")
