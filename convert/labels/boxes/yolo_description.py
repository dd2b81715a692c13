"""What a YOLO set says about itself, in a data.yaml or a plain file of names."""

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from convert import text
from convert.errors import ConvertError
from convert.labels.classes import class_name
from convert.labels.files.documents import MAX_DOCUMENT_BYTES
from convert.labels.textfile import TextFile, as_text, is_encodable, suffix_of
from convert.storage.locations import open_input

_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_KEYS = ("names", "nc", "task", "kpt_shape")
_NAME_FILES = ("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names")


@dataclass(frozen=True)
class Description:
    """Each part may be missing."""

    origin: str = ""
    names: list[str] | None = None
    splits: dict[str, list[str]] = field(default_factory=dict)
    top: str = ""
    task: str = ""
    """What the rows' further values are for, such as pose or segment."""
    class_count: int = 0


def is_description(location: str) -> bool:
    return suffix_of(location) in (".yaml", ".yml")


def may_name_classes(path: bytes) -> bool:
    return is_description(name := os.fsdecode(posixpath.basename(path))) or name in _NAME_FILES


def read_description(location: str) -> Description:
    with open_input(location) as file:
        content = TextFile(file, text.show(location)).whole(MAX_DOCUMENT_BYTES)
    return _parse_description(content, text.show(location))


def find_description(documents: dict[bytes, bytes], folder: str, above: bool) -> Description:
    """The topmost in the folder, or else one `above` it. If it has no names, another gives them."""

    def describes(path: bytes) -> bool:
        name = os.fsdecode(posixpath.basename(path))
        if not is_description(name):
            return name in _NAME_FILES
        keys = "|".join(_KEYS).encode() if name in _NAME_FILES else b"names"
        return bool(re.search(rb"(?m)^(?:%b) *:" % keys, documents[path]))

    paths = sorted(
        filter(describes, documents), key=lambda p: (p.count(b"/"), b".y" not in p[-5:], p)
    )
    shown = text.show(folder)
    found = chain(
        (_parse_description(documents[path], text.child_path(shown, path)) for path in paths),
        _descriptions_above(folder) if above else (),
    )
    first = next(found, Description())
    if not first.names and (named := next((one for one in found if one.names), None)):
        return replace(first, names=named.names, origin=named.origin)
    return first


def _descriptions_above(folder: str) -> Iterator[Description]:
    above = (os.path.join(folder, up, name) for up in ("..", "../..") for name in _NAME_FILES)
    return (read_description(os.path.normpath(path)) for path in filter(os.path.isfile, above))


def _parse_description(content: bytes, origin: str) -> Description:
    if not is_description(origin):
        return Description(origin, [class_name(line) for line in content.strip().splitlines()])
    import yaml

    try:  # With this loader all values stay text, so that a class called `no` is not False.
        top = yaml.load(as_text(content), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        where, cause = f":{mark.line + 1}" if mark else "", getattr(error, "problem", error)
        raise ConvertError(f"{origin}{where}: this is not valid YAML: {cause}.") from None
    if not isinstance(top, dict) or top.keys().isdisjoint(_KEYS + _SPLIT_KEYS):
        raise ConvertError(f"{origin}: this is not YOLO's data.yaml, which has names and train.")
    names = top.get("names")
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if names is not None and not _are_texts(names):
        raise ConvertError(f"{origin}: names must list the classes, or number them from 0 on.")
    given = {key: top[key] for key in _SPLIT_KEYS if top.get(key) not in (None, "", "null", "~")}
    splits = {key: paths if isinstance(paths, list) else [paths] for key, paths in given.items()}
    if wrong := [key for key, paths in splits.items() if not _are_texts(paths)]:
        raise ConvertError(f"{origin}: {wrong[0]} must be a path, or a list of paths.")
    path, task, nc = (top[key] if _is_text(top.get(key)) else "" for key in ("path", "task", "nc"))
    task = "pose" if "kpt_shape" in top else task
    count = int(nc) if re.fullmatch("[0-9]{1,9}", nc) else 0
    return Description(origin, names and list(map(class_name, names)), splits, path, task, count)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and is_encodable(value)


def _are_texts(values: object) -> bool:
    return isinstance(values, list) and all(map(_is_text, values))
