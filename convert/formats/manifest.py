"""manifest.json: what a finished dataset holds, and how it was made."""

import json
import os
from pathlib import Path
from typing import Any

from convert import text
from convert.errors import ConvertError
from convert.formats import manifest_fields
from convert.system import disk

NAME = "manifest.json"
VERSION = 1
MEAN = "mean.binaryproto"
SKIPPED = "skipped.tsv"
LABELS = "labels.txt"

Manifest = dict[str, Any]


def write(folder: Path, content: Manifest) -> None:
    versioned = {"made_by": "convert", "format_version": VERSION, **content}
    disk.replace(folder / NAME, json.dumps(versioned, indent=1).encode() + b"\n")


def read(folder: Path) -> Manifest | None:
    """None if the folder has no manifest of ours."""
    if content := _load(folder / NAME):
        check_version(folder / NAME, content, VERSION)
    return content


def is_ours(folder: Path) -> bool:
    """Whether the folder has a manifest of ours, of any version."""
    try:
        return bool(_load(folder / NAME))
    except ConvertError:
        return False


def _load(path: Path) -> Manifest | None:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConvertError(f"cannot read {text.show(path)}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConvertError(f"{text.show(path)} is damaged: {error}.") from None
    return content if isinstance(content, dict) and content.get("made_by") == "convert" else None


def check_version(path: Path, content: dict[str, Any], newest: int) -> None:
    version = content.get("format_version")
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise ConvertError(
            f"{text.show(path)} has format version {version!r}, and this release reads up to "
            f"version {newest}. Upgrade convert."
        )


def shard_path(folder: Path, shard: dict[str, Any]) -> Path:
    """A Caffe store's folder, or the one file of any other shard."""
    return Path(folder, shard["path"], shard.get("file", ""))


def locate(path: Path) -> tuple[Path, Manifest, list[dict[str, Any]]] | None:
    """The dataset that `path` is, or is a part of: its folder, its manifest, and those shards."""
    place = Path(os.path.realpath(path))
    for folder in (place, *place.parents[:2]):
        try:
            content = _load(folder / NAME)
        except ConvertError:
            if folder == place:
                raise
            continue  # Some other program's, above a store that is not ours.
        if content:
            check_version(folder / NAME, content, VERSION)
            try:
                manifest_fields.check(content)
            except ValueError as error:
                cause = f"the manifest of {text.show(folder)} is damaged: {error}."
                raise ConvertError(cause) from None
            shards = [s for s in content["shards"] if shard_path(folder, s).is_relative_to(place)]
            return (folder, content, shards) if shards else None
    return None
