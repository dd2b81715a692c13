"""What decides a job's output, and how that differs from a stored run's."""

import json
import os
import re
from typing import Any

import xxhash

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError
from convert.job import Job, foreign_options, settings
from convert.options import flag
from convert.upgrade.sources import revision

Identity = dict[str, Any]


class RevisedError(ConvertError):
    """The job is the same, but the release that stored it read its source in another way."""

    def __init__(self, shown: str, version: str, cause: str) -> None:
        self.cause = f"{shown} comes from convert {version}, and this release {cause}."
        super().__init__(f"{self.cause} To convert it again, add --overwrite.")


def identify(job: Job, entries: Entries, defaults_of: str | None) -> Identity:
    return {
        "settings": settings(job),
        "defaults_of": defaults_of,
        "list": entries.fingerprint(),
        "columns": {title: column.kind for title, column in entries.columns.items()},
    }


def without_local_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """For the manifest, which is shared. A checksum of ROOT is all that a resume needs."""
    if not re.search(r"(^|::)(file://|local://|/)", root := settings["root"]):
        return settings
    return settings | {"root": f"checksum {xxhash.xxh3_64_hexdigest(os.fsencode(root))}"}


def has_same_root(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Stored settings have ROOT itself, or in a manifest its checksum."""
    return before.get("root") in (now["root"], without_local_paths(now)["root"])


def check_same(job: Job, entries: Entries, now: Identity, stored: Identity, shown: str) -> None:
    """Raises ConvertError with both values. `stored` is a job.json or a manifest."""
    if "settings" not in stored:
        raise ConvertError(f"{shown} was made by convert merge. Add --overwrite to replace it.")
    changes = _changed_settings(job, stored, now["settings"])
    list_changes = _changed_list(stored, now)
    # An unfinished run must also be able to write the rest of its records as it wrote the first.
    doubtful = not changes and (list_changes or "written" not in stored)
    if doubtful and (cause := revision(stored, job, entries, bool(list_changes))):
        raise RevisedError(shown, stored["convert_version"], cause)
    if changes or list_changes:
        raise ConvertError(
            f"cannot resume {shown}: {'; '.join(changes + list_changes)}. Change that back, or "
            "start again with --overwrite in place of --resume."
        )


def _changed_settings(job: Job, stored: Identity, now: dict[str, Any]) -> list[str]:
    before, ignored = stored["settings"], set()
    if "channel_order" in foreign_options(job.to):  # Then it follows from the others.
        ignored.add("channel_order")
    if has_same_root(before, now):
        ignored.add("root")
    if "cpu" in (job.device, stored.get("device")):  # Only DALI reads it.
        ignored.add("check_jpegs")
    changes = [
        _change(name, before.get(name), now.get(name))
        for name in now | before
        if before.get(name) != now.get(name) and name not in ignored
    ]
    if job.device not in ("auto", "cpu", stored.get("device")):  # Their pixels differ a little.
        changes.append(f"--device was {stored.get('device')} and is now {job.device}")
    return changes


def _change(name: str, before: object, now: object) -> str:
    was = (
        "another" if name == "root" and str(before).startswith("checksum ") else json.dumps(before)
    )
    return f"{'ROOT' if name == 'root' else flag(name)} was {was} and is now {json.dumps(now)}"


def _changed_list(stored: Identity, now: Identity) -> list[str]:
    if stored.get("list") != now["list"]:
        lists = [
            f"{text.count(side['images'], 'image')} (checksum {side['checksum']})"
            for side in (stored.get("list", {"images": 0, "checksum": None}), now["list"])
        ]
        return [f"the list had {lists[0]} and now has {lists[1]}"]
    return [
        f"the column {text.show(title)} held {kind} and now holds {now['columns'][title]}"
        for title, kind in stored.get("columns", {}).items()
        if now["columns"].get(title, kind) != kind
    ]
