"""Reading a dataset card: the YAML at the top of a README.md, as the Hugging Face Hub has it."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from convert.errors import AccessError
from convert.paths import matching

NAME = "README.md"
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
"""What a card with an unexpected structure raises."""
_HEAD = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_SPLIT_NAME = re.compile(r"\w[\w.-]*")


class Config(NamedTuple):
    """One of the datasets in a repository."""

    name: str
    folder: Path
    """The card's."""
    patterns: list[tuple[str | None, str]]
    """Each with its split, if the card names one."""

    def files(self) -> Iterator[tuple[Path, str | None]]:
        for split, pattern in self.patterns:
            with contextlib.suppress(AccessError):  # A policy may allow only one of the splits.
                yield from ((file, split) for file in matching(self.folder, pattern))


def content(folder: Path) -> str:
    with contextlib.suppress(OSError):
        return text_of(folder / NAME)
    return ""


def text_of(file: Path) -> str:
    """Empty if it is not there, or lies above what a bucket's policy allows."""
    is_there = False
    with contextlib.suppress(AccessError):
        is_there = file.is_file()
    return file.read_text("utf-8-sig", "backslashreplace") if is_there else ""


def head(folder: Path) -> dict[str, Any]:
    """A README may hold anything, so one that is not a dataset card declares nothing."""
    found = _HEAD.match(content(folder))
    if not found or not re.search("configs|dataset_info", found[1]):
        return {}
    import yaml  # Late, as most runs need none.

    with contextlib.suppress(yaml.YAMLError, *MALFORMED):
        # This loader gives only strings. The others would take a class called "no" for False.
        return dict(yaml.load(found[1], getattr(yaml, "CBaseLoader", yaml.BaseLoader)))
    return {}


def configs(folder: Path) -> list[Config]:
    """Those that say where their files are."""
    with contextlib.suppress(*MALFORMED):
        return [
            Config(str(config.get("config_name", "default")), folder, patterns)
            for config in head(folder)["configs"]
            if (patterns := list(_patterns(config)))
        ]
    return []


def _patterns(config: dict[str, Any]) -> Iterator[tuple[str | None, str]]:
    listed = config.get("data_files", [])
    if isinstance(listed, dict):
        listed = [{"split": split, "path": paths} for split, paths in listed.items()]
    for item in _as_list(listed):
        split, paths = (None, item) if isinstance(item, str) else (item["split"], item["path"])
        for path in _as_list(paths):
            pattern = os.path.normpath(os.path.join(config.get("data_dir", ""), path))
            if pattern.startswith(("/", "..")) or not (
                split is None or _SPLIT_NAME.fullmatch(split)
            ):
                raise ValueError("the Hub would not take it either")
            yield split, pattern


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
