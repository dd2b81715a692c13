"""Recipes: TOML files that say where a known dataset keeps its splits, and how to convert them."""

import difflib
import os
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from convert import text
from convert.errors import ConvertError, UsageError
from convert.labels.textfile import TextFile, as_text
from convert.options import SPLIT_NAME

_VERSION = 1
_MAX_BYTES = 1_000_000
_PATHS = ("root", "list", "classes")
_TITLES = {"root": "images", "list": "labels", "classes": "class names"}
_ARCHIVE = re.compile(r"(?i).*?\.(tar|zip|tgz|tar\.\w+)(?=/)")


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
        for path in self.paths.get(part, [""]):
            if not path:
                return ""
            archive = _ARCHIVE.match(path)
            packed = archive and (folder / archive[0]).is_file()
            if packed or ((folder / path).exists() and self._matches_holds(part, folder / path)):
                return os.fspath(folder / path)
        return None

    def _matches_holds(self, part: str, path: Path) -> bool:
        return part != "root" or not self.holds or path.is_file() or any(path.glob(self.holds))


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
    return _Parser(text.show(path), re.sub("\r\n?", "\n", content), options).splits()


def _suggestion(word: str, known: Collection[str]) -> str:
    def similarity(other: str) -> float:
        matcher = difflib.SequenceMatcher(None, word[:100].lower(), other)
        return matcher.ratio() + matcher.quick_ratio()  # The second forgives swapped letters.

    near = max(known, key=similarity, default="")
    return f" Did you mean {near}?" if similarity(near) > 0.8 else ""


class _Parser:
    def __init__(self, origin: str, content: str, options: Collection[str]) -> None:
        self._origin, self._content = origin, content
        self._options = [option for option in options if option not in _PATHS]

    def splits(self) -> list[Split]:
        try:
            top = tomllib.loads(self._content)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{self._origin}: this is not valid TOML: {error}.") from None
        for key in ("format_version", "format-version"):
            if (version := top.get(key, _VERSION)) not in (_VERSION, str(_VERSION)):
                raise self._error(
                    key, f"is {version!r}, and this convert reads version {_VERSION}."
                )
        top = self._table(top, "", ["format_version", "source", "options", "splits"])
        shared = self._table(top.get("options", {}), "options", self._options)
        source = self._string(top, "source")
        if not isinstance(splits := top.get("splits"), dict) or not splits:
            raise self._error("splits", "needs a table for each split, such as [splits.train].")
        return [self._split(name, table, shared, source) for name, table in splits.items()]

    def _split(self, name: str, given: object, shared: dict[str, Any], source: str) -> Split:
        if not re.fullmatch(SPLIT_NAME, name):
            raise self._error(name, "cannot name a split. Use letters, digits, _ and -.")
        own = [*_PATHS, "holds", "layouts", "optional", "source"]
        table = self._table(given, name, [*own, *self._options])
        if not isinstance(layouts := table.get("layouts", [{}]), list) or not layouts:
            raise self._error("layouts", f"must be tables, each under [[splits.{name}.layouts]].")
        if not isinstance(optional := table.get("optional", False), bool):
            raise self._error("optional", "must be true or false.")
        layouts = [table | self._table(one, "layouts", [*_PATHS, "holds"]) for one in layouts]
        return Split(
            name,
            [self._layout(name, layout) for layout in layouts],
            shared | {key: value for key, value in table.items() if key not in own},
            optional,
            f"{source} {self._string(table, 'source')}".strip(),
        )

    def _layout(self, name: str, table: dict[str, Any]) -> _Layout:
        paths = {part: table[part] for part in _PATHS if part in table}
        paths = {
            part: given if isinstance(given, list) else [given] for part, given in paths.items()
        }
        for part, given in paths.items():
            if not given or not all(isinstance(path, str) and "\0" not in path for path in given):
                raise self._error(part, "must be a path, or an array of paths to try.")
        if not all(paths.get("root", [""])):
            raise self._error(name, 'needs a root. For --root itself, write root = ".".')
        if (holds := self._string(table, "holds")).startswith("/") or "**" in holds:
            raise self._error("holds", 'must be a pattern inside the root, such as "*/*.jpg".')
        return _Layout(paths, holds)

    def _table(self, table: object, name: str, keys: list[str]) -> dict[str, Any]:
        if not isinstance(table, dict):
            raise self._error(name, "must be a table.")
        for key in table:
            if key.replace("-", "_") not in keys:
                if not name and key.replace("-", "_") in self._options:
                    raise self._error(key, "belongs under [options].")
                raise self._error(key, f"is not a key here.{_suggestion(key, keys)}")
        return {key.replace("-", "_"): value for key, value in table.items()}

    def _string(self, table: dict[str, Any], key: str) -> str:
        if not isinstance(value := table.get(key, ""), str):
            raise self._error(key, "must be a string.")
        return " ".join(value.split())

    def _error(self, key: str, cause: str) -> UsageError:
        """tomllib keeps no line numbers, so one is given only if the key occurs once."""
        pattern = rf"(?m)^[^#\n]*?(?<![\w-]){re.escape(key)}\"?[ \t]*[=\].]"
        found = [match.start() for match in re.finditer(pattern, self._content)]
        line = f":{self._content.count(chr(10), 0, found[0]) + 1}" if len(found) == 1 else ""
        return UsageError(f"{self._origin}{line}: {text.show(key)} {cause}")
