"""The class names that another program's dataset declares in a file beside its shards."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from convert import text
from convert.dataset import hub_card
from convert.errors import AccessError, ConvertError

_TFDS_FILES = ("label.labels.txt", "image.class.label.labels.txt")
_STRING = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
_MAP_TOKEN = re.compile(rf"#.*|([{{}}])|\b(id|name|display_name)\s*:\s*([0-9]{{1,9}}|{_STRING})")


def classes(folders: list[Path]) -> dict[int, str]:
    """Each number's name. `folders` go from that of the shards up to the top of the dataset."""
    for folder in folders:
        found = _from_label_map(folder) or _from_tfds(folder) or _from_card(folder, folders)
        if found:
            return found
    return {}


def _from_tfds(folder: Path) -> dict[int, str]:
    """TFDS strips each line, and passes over the empty ones."""
    content = next(filter(None, (hub_card.text_of(folder / name) for name in _TFDS_FILES)), "")
    return dict(enumerate(filter(None, map(str.strip, content.split("\n")))))


def _from_label_map(folder: Path) -> dict[int, str]:
    """That of TensorFlow's object detectors, in protobuf's text format."""
    files = []
    with contextlib.suppress(AccessError):  # It may lie above what a bucket's policy allows.
        files = list(folder.glob("*label*map*.pbtxt"))
    if len(files) != 1:
        return {}
    names, item, depth = {}, dict[str, str](), 0
    for brace, key, value in _MAP_TOKEN.findall(hub_card.text_of(files[0])):
        depth += {"{": 1, "}": -1}.get(brace, 0)
        if key and depth == 1:
            item[key] = value
        elif brace == "}" and depth == 0:
            name = item.get("display_name") or item.get("name")
            if not (name and item.get("id", "").isdigit()):
                raise ConvertError(f"{text.show(files[0])}: an item lacks its id or its name.")
            names[int(item["id"])], item = _unescaped(name[1:-1]), {}
    return dict(sorted(names.items()))


def _unescaped(literal: str) -> str:
    """The escapes are C's, and stand for bytes of UTF-8."""
    with contextlib.suppress(UnicodeError):
        return literal.encode().decode("unicode_escape").encode("latin-1").decode()
    return literal


def _from_card(folder: Path, folders: list[Path]) -> dict[int, str]:
    with contextlib.suppress(*hub_card.MALFORMED):
        info = hub_card.head(folder)["dataset_info"]
        configs = info if isinstance(info, list) else [info]
        if len(configs) > 1:
            named = {config["config_name"]: config for config in configs}
            configs = [named[name] for name in _config_names(folder, folders) if name in named]
        for names in _label_names(configs[0]["features"]):
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return dict(sorted((int(number), str(name)) for number, name in pairs))
    return {}


def _config_names(card_folder: Path, folders: list[Path]) -> list[str]:
    """What the shards' config may be called, the likeliest first."""
    here = [
        config.name
        for config in hub_card.configs(card_folder)
        if any(file.parent == folders[0] for file, _ in config.files())
    ]
    if len(here) == 1:
        return here
    names = ["default" if folder.name == "data" else folder.name for folder in folders]
    return [name for name in names if name in here or not here]


def _label_names(features: list[dict[str, Any]]) -> Iterator[Any]:
    """Of the fields in which our readers find a label: .cls, `label`, or `label` in the JSON."""
    named = {feature["name"]: feature for feature in features}
    inner = {feature["name"]: feature for feature in named.get("json", {}).get("struct", ())}
    for feature in filter(None, (named.get("cls"), named.get("label"), inner.get("label"))):
        if isinstance(kind := feature.get("dtype"), dict) and "class_label" in kind:
            yield kind["class_label"]["names"]
