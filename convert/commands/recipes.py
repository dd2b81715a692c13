"""Recipes: a known dataset's splits as a TOML file gives them, and their shared class numbers."""

import contextlib
import difflib
import json
import os
import re
import tempfile
import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from convert import text, validate
from convert.dataset.classes import join
from convert.errors import ConvertError, StorageError, UsageError, log, silenced
from convert.job import Job
from convert.labels.known.cifar import is_cifar
from convert.labels.textfile import TextFile, as_text
from convert.options import SPLIT_NAME
from convert.run.source import class_names

_VERSION = 1
_MAX_BYTES = 1_000_000
_EXAMPLES = 5
_PATHS = {"root": "images", "list": "labels", "classes": "class names"}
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
    recipe: str
    """Its file, for messages."""
    layouts: list[_Layout]
    shared: dict[str, Any]
    """The table [options]."""
    options: dict[str, Any]
    """Those, and its own."""
    optional: bool
    source: str
    """Where its files come from."""

    def locate(self, folder: Path) -> dict[str, Any]:
        """The paths of the first complete layout. The error names what the closest ones lack."""
        missing: dict[str, list[str]] = {}
        for layout in self.layouts:
            found = {part: layout.find(part, folder) for part in _PATHS}
            absent = [part for part in _PATHS if found[part] is None]
            if not absent:
                return {part: path or None for part, path in found.items()}
            missing.setdefault(absent[0], []).extend(layout.paths[absent[0]])
        part = max(missing, key=list(_PATHS).index)
        tried = ", ".join(map(text.show, dict.fromkeys(missing[part])))
        raise ConvertError(
            f"{self.recipe}: in [splits.{self.name}], the {_PATHS[part]} are not in "
            f"{text.show(folder)}. Looked for: {tried}. {self.source}".strip()
        )

    def is_absent(self, folder: Path) -> bool:
        return all(layout.find("root", folder) is None for layout in self.layouts)


def read_recipe(recipe: str, options: Collection[str]) -> list[Split]:
    """`recipe` is a shipped one's name, or a path. `options` are the keys that it may set."""
    package = Path(__file__).parents[1]  # A wheel has the recipes in it, and a checkout beside it.
    files = [*package.glob("pipelines/*.toml")] or package.parent.glob("pipelines/*.toml")
    shipped = {path.stem: path for path in sorted(files)}
    path = shipped.get(recipe, Path(recipe))
    if not path.exists() or path.is_dir():
        raise UsageError(
            f"there is no recipe {text.show(recipe)}.{_suggestion(recipe, shipped)} "
            f"Give a TOML file, or one of {', '.join(shipped)}."
        )
    with open(path, "rb") as file:
        content = as_text(TextFile(file, text.show(path)).whole(_MAX_BYTES))
    try:
        top = tomllib.loads(re.sub("\r\n?", "\n", content))
        return _splits(top, text.show(path), [option for option in options if option not in _PATHS])
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, UsageError) else f"this is not valid TOML: {error}."
        raise UsageError(f"{text.show(path)}: {cause}") from None


def _splits(top: dict[str, Any], recipe: str, options: list[str]) -> list[Split]:
    version = top.get("format_version", top.get("format-version", _VERSION))
    if version not in (_VERSION, str(_VERSION)):
        raise UsageError(f"format_version is {version!r}, and this convert reads {_VERSION}.")
    keys = ["format_version", "source", "options", "splits"]
    top = _checked({"splits": {}} | top, "outside a table", keys)
    shared, splits = _checked(top.get("options", {}), "in [options]", options), []
    for name, given in top["splits"].items():
        table = _checked(given, f"in [splits.{name}]", [*_SPLIT_KEYS, *options])
        layouts = []
        for number, layout in enumerate(table.get("layouts", [{}]), 1):
            place = f"in layout {number} of [splits.{name}]" if layout else f"in [splits.{name}]"
            layouts.append(_layout(table | _checked(layout, place, _LAYOUT_KEYS), place))
        own = shared | {key: value for key, value in table.items() if key not in _SPLIT_KEYS}
        source = " ".join(f"{top.get('source', '')} {table.get('source', '')}".split())
        optional = table.get("optional", False)
        splits.append(Split(name, recipe, layouts, shared, own, optional, source))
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


@contextlib.contextmanager
def shared_numbering(jobs: Mapping[str, Job], chosen: Collection[str]) -> Iterator[dict[str, Job]]:
    """The chosen jobs. Any that would number its classes differently is given the shared list."""
    found: dict[str, tuple[str, ...]] = {}
    for split, job in jobs.items():
        try:
            if len(jobs) == 1 or (job.list_file is None and is_cifar(job.root)):
                continue
            with silenced():  # The conversion reads the labels again, and warns then.
                if names := class_names(job):
                    found[split] = names
        except ConvertError as error:
            if split in chosen or isinstance(error, StorageError):
                raise
    shared = join(list(found.values()))
    if fixed := [names for split, names in found.items() if jobs[split].classes]:
        shared = (*fixed[0], *sorted(set(shared) - set(fixed[0])))  # A file's order is kept.
    numbered = {split: jobs[split] for split in chosen}
    with tempfile.TemporaryDirectory(prefix="convert-") as folder:
        (path := Path(folder, "classes.json")).write_text(json.dumps(shared))
        # Neither a sibling folder nor an overwritten dataset may then decide the numbers.
        differ = any(names != shared for names in found.values())
        for split in (s for s in chosen if s in found and (differ or jobs[s].overwrite)):
            if not jobs[split].classes:
                numbered[split] = replace(jobs[split], classes=path)
                _warn_of_missing(split, found[split], shared)
            elif found[split] != shared:
                raise ConvertError(
                    f"the classes of {split} are not those of the other splits. Give all splits "
                    "the same file of classes, with every class in it."
                )
        yield numbered


def _warn_of_missing(split: str, own: tuple[str, ...], shared: tuple[str, ...]) -> None:
    if missing := sorted(set(shared) - set(own)):
        shown = ", ".join(map(text.show, missing[:_EXAMPLES]))
        log.warning(
            f"{split} has no image of {len(missing):,} of the {len(shared):,} classes: {shown}"
            f"{' and others' if missing[_EXAMPLES:] else ''}. All splits share one numbering."
        )
