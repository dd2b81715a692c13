"""What decides a job's output, and how that differs from a stored run's."""

import json
from typing import Any

from convert import text
from convert.catalog import FORMATS
from convert.entries import Entries
from convert.errors import ConvertError
from convert.job import Job, flag, settings
from convert.upgrade.sources import as_begun, revision

Identity = dict[str, Any]


class RevisedError(ConvertError):
    """The job is the same, but the release that stored it read its source in another way."""

    def __init__(self, shown: str, version: str, cause: str) -> None:
        self.cause = f"{shown} comes from convert {version}, and this release {cause}."
        super().__init__(f"{self.cause} To convert it again, add --overwrite.")


def identify(job: Job, entries: Entries) -> Identity:
    columns = {title: column.kind for title, column in entries.columns.items()}
    return {"settings": settings(job), "list": entries.fingerprint(), "columns": columns}


def entries_to_resume(job: Job, entries: Entries, stored: Identity) -> Entries:
    """Without what this release would add to the stored run's, if that is of the same job."""
    is_same = "settings" in stored and not _changed_settings(job, stored, settings(job))
    return as_begun(stored, entries) if is_same else entries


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
    if "channel_order" not in FORMATS[job.to].options:  # Then it follows from the others.
        ignored.add("channel_order")
    if "cpu" in (job.device, stored.get("device")):  # Only DALI reads it.
        ignored.add("check_jpegs")
    changes = [
        f"{'ROOT' if name == 'root' else flag(name)} was {json.dumps(before.get(name))} "
        f"and is now {json.dumps(now.get(name))}"
        for name in now | before
        if before.get(name) != now.get(name) and name not in ignored
    ]
    if job.device not in ("auto", "cpu", stored.get("device")):  # Their pixels differ a little.
        changes.append(f"--device was {stored.get('device')} and is now {job.device}")
    return changes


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
