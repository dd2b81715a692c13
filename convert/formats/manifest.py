"""manifest.json: what a finished dataset holds, and how it was made."""

import json
from pathlib import Path
from typing import Any

from convert import disk, text
from convert.errors import ConvertError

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
    path = folder / NAME
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise ConvertError(f"cannot read {text.show(path)}: {error}.") from None
    if not isinstance(content, dict) or content.get("made_by") != "convert":
        return None
    check_version(path, content, VERSION)
    return content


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
    path = path.resolve()
    for folder in (path, *path.parents[:2]):
        try:
            manifest = read(folder)
        except ConvertError:
            if folder == path:
                raise
            continue  # Some other program's, above a store that is not ours.
        if manifest:
            shards = [s for s in manifest["shards"] if shard_path(folder, s).is_relative_to(path)]
            return (folder, manifest, shards) if shards else None
    return None
