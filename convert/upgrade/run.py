"""An older run's job.json and checkpoints, as this release would have written them."""

import contextlib
from pathlib import Path
from typing import Any

import xxhash

from convert.formats.manifest import LABEL_STORE, SKIPPED
from convert.upgrade import OLD_RELEASE
from convert.upgrade.manifest import upgrade_settings


def predates_checksums(fields: dict[str, Any]) -> bool:
    return bool(fields["format_version"] == 1) and "checksum" not in fields


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    if "convert_version" in record:
        return record
    return {"id": "", **record, **OLD_RELEASE, **upgrade_settings(record["settings"])}


def upgrade_checkpoint(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Version 1 says nothing of its files, so a finished store is read through once."""
    if fields["format_version"] > 1:
        return fields
    skipped = b""
    with contextlib.suppress(FileNotFoundError):
        skipped = (folder / SKIPPED).read_bytes()[: fields["skipped_bytes"]]
    return fields | {
        "owner": f"/{int(folder.parent.name)}",
        "skipped_checksum": xxhash.xxh3_64_hexdigest(skipped),
        "files": None,
        "writer": _upgrade_writer(fields["writer"], folder / "store"),
    }


def _upgrade_writer(state: Any, store: Path) -> Any:
    """A state that does not fit its store stays as it is, and fails the shard's check."""
    match state:
        case {"images": images, "labels": labels}:
            return {
                "images": _upgrade_writer(images, store),
                "labels": _upgrade_writer(labels, store / LABEL_STORE),
            }
        case {"store": {"roots": _} as tree}:
            from convert.upgrade.lmdb import upgrade_tree

            with contextlib.suppress(ValueError, LookupError, TypeError, FileNotFoundError):
                return state | {"store": upgrade_tree(tree, store)}
    return state
