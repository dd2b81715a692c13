"""Recipes: TOML files that say where a known dataset keeps its splits, and how to convert them."""

import difflib
import os
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from convert import text, validate
from convert.errors import ConvertError, UsageError
from convert.labels.textfile import TextFile, as_text
from convert.options import SPLIT_NAME

_VERSION = 1
_MAX_BYTES = 1_000_000
_PATHS = ("root", "list", "classes")
_TITLES = {"root": "images", "list": "labels", "classes": "class names"}
_ARCHIVE = re.compile(r"(?i).*?\.(tar|zip|tgz|tar\.\w+)(?=/)")
_LAYOUT_KEYS = (*_PATHS, "holds")
_SPLIT_KEYS = (*_LAYOUT_KEYS, "layouts", "optional", "source")
_IS_TABLE, _IS_PATH = validate.of_type(dict), validate.matching(r"[^\0]*")
_PATH_VALUE = (
    lambda value: value != [] and all(map(_IS_PATH, _as_list(value))),
    "a path, or an array of paths to try",
)
_VALUES: dict[str, tuple[validate.Test, str]] = {
    **dict.fromkeys(_PATHS, _PATH_VALUE),
    "source": (validate.string, "a string"),
    "optional": (validate.switch, "true or false"),
    "options": (_IS_TABLE, "a table"),
    "holds": (validate.matching(r"(?s)(?!\s*/|.*\*\*).*"), 'a pattern in the root, like "*/*.jpg"'),
    "layouts": (lambda value: value and validate.list_of(_IS_TABLE)(value), "an array of tables"),
    "splits": (
        lambda value: value and validate.map_of(validate.matching(SPLIT_NAME), _IS_TABLE)(value),
        "tables such as [splits.train], named with letters, digits, _ and -",
    ),
}
"""The test of each key's value, and what that must be."""


class _Inputs(NamedTuple):
    """A split's paths, as they were found."""

    root: str
    list_file: str | None
    classes: str | None


@dataclass(frozen=True)
class _Layout:
    """One way in which the dataset may be laid out under --root."""

    paths: dict[str, list[str]]
    """For root, list and classes, the paths to try. An empty one stands for none."""
    holds: str
    """A pattern that something in the root must match."""

    def find(self, part: str, folder: Path) -> str | None:
        for given in self.paths[part]:
            path, archive = folder / given, _ARCHIVE.match(given)
            needs_match = part == "root" and self.holds and path.is_dir()
            is_there = any(path.glob(self.holds)) if needs_match else path.exists()
            if not given or is_there or (archive and (folder / archive[0]).is_file()):
                return given and os.fspath(path)
        return None


@dataclass(frozen=True)
class Split:
    """One table under [splits]."""

    name: str
    layouts: list[_Layout]
    options: dict[str, Any]
    optional: bool
    source: str
    """Where its files come from."""

    def locate(self, folder: Path) -> _Inputs:
        """The first layout that is complete. The error names what the closest ones lack."""
        missing: dict[str, list[str]] = {}
        for layout in self.layouts:
            found = {part: layout.find(part, folder) for part in _PATHS}
            absent = [part for part in _PATHS if found[part] is None]
            if not absent:
                return _Inputs(found["root"] or "", found["list"] or None, found["classes"] or None)
            missing.setdefault(absent[0], []).extend(layout.paths[absent[0]])
        part = max(missing, key=_PATHS.index)
        tried = ", ".join(map(text.show, dict.fromkeys(missing[part])))
        raise ConvertError(
            f"the {_TITLES[part]} of {self.name} are not in {text.show(folder)}. "
            f"Looked for: {tried}. {self.source}".strip()
        )

    def is_absent(self, folder: Path) -> bool:
        return all(layout.find("root", folder) is None for layout in self.layouts)


def _shipped() -> dict[str, Path]:
    """A wheel has them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "pipelines"
    folder = folder if folder.is_dir() else package.parent / "pipelines"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_recipe(recipe: str, options: Collection[str]) -> list[Split]:
    """`recipe` is a shipped one's name, or a path. `options` are the keys that it may set."""
    path = _shipped().get(recipe, Path(recipe))
    if not path.exists() or path.is_dir():
        raise UsageError(
            f"there is no recipe {text.show(recipe)}.{_suggestion(recipe, _shipped())} "
            f"Give a TOML file, or one of {', '.join(_shipped())}."
        )
    with open(path, "rb") as file:
        content = as_text(TextFile(file, text.show(path)).whole(_MAX_BYTES))
    try:
        top = tomllib.loads(re.sub("\r\n?", "\n", content))
        return _splits(top, [option for option in options if option not in _PATHS])
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, UsageError) else f"this is not valid TOML: {error}."
        raise UsageError(f"{text.show(path)}: {cause}") from None


def _splits(top: dict[str, Any], options: list[str]) -> list[Split]:
    version = top.get("format_version", top.get("format-version", _VERSION))
    if version not in (_VERSION, str(_VERSION)):
        raise UsageError(f"format_version is {version!r}, and this convert reads {_VERSION}.")
    keys = ["format_version", "source", "options", "splits"]
    top = _checked({"splits": {}} | top, "outside a table", keys)
    shared, splits = _checked(top.get("options", {}), "in [options]", options), []
    for name, given in top["splits"].items():
        place = f"in [splits.{name}]"
        table = _checked(given, place, [*_SPLIT_KEYS, *options])
        layouts = [table | _checked(one, place, _LAYOUT_KEYS) for one in table.get("layouts", [{}])]
        own = {key: value for key, value in table.items() if key not in _SPLIT_KEYS}
        source = " ".join(f"{top.get('source', '')} {table.get('source', '')}".split())
        found = [_layout(layout, place) for layout in layouts]
        splits.append(Split(name, found, shared | own, table.get("optional", False), source))
    return splits


def _layout(table: dict[str, Any], place: str) -> _Layout:
    paths = {part: _as_list(table.get(part, "")) for part in _PATHS}
    if not all(paths["root"]):
        raise UsageError(f'{place}, a root is missing. For --root itself, write root = ".".')
    return _Layout(paths, " ".join(table.get("holds", "").split()))


def _checked(table: dict[str, Any], place: str, keys: Collection[str]) -> dict[str, Any]:
    """With underscores in its keys. An option's value is checked when its Job is made."""
    table = {key.replace("-", "_"): value for key, value in table.items()}
    for key, value in table.items():
        if key not in keys:
            raise UsageError(f"{place}, {text.show(key)} is not a key.{_suggestion(key, keys)}")
        if key in _VALUES and not _VALUES[key][0](value):
            raise UsageError(f"{place}, {key} must be {_VALUES[key][1]}.")
    return table


def _suggestion(word: str, known: Collection[str]) -> str:
    def similarity(other: str) -> float:
        matcher = difflib.SequenceMatcher(None, word[:100].lower(), other)
        return matcher.ratio() + matcher.quick_ratio()  # The second forgives swapped letters.

    near = max(known, key=similarity, default="")
    return f" Did you mean {near}?" if similarity(near) > 0.8 else ""


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
