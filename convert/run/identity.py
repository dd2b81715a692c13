"""What decides a job's output, and how that differs from a stored run's."""

import json
import os
import re
from typing import Any

import xxhash

from convert import text
from convert.errors import ConvertError
from convert.job import OPTIONS, foreign_options
from convert.options import flag
from convert.paths import stored_location
from convert.run.resolve import Conversion, Settings
from convert.upgrade.sources import revision

Identity = dict[str, Any]


class RevisedError(ConvertError):
    """The job is the same, but the release that stored it read its source in another way."""

    def __init__(self, shown: str, version: str, cause: str) -> None:
        self.cause = f"{shown} comes from convert {version}, and this release {cause}."
        super().__init__(f"{self.cause} To convert it again, add --overwrite.")


def identify(conversion: Conversion, defaults_of: str | None) -> Identity:
    settings, entries, _ = conversion
    return {
        "settings": stored_settings(settings),
        "defaults_of": defaults_of,
        "list": entries.fingerprint(),
        "columns": {title: field.type_name for title, field in settings.schema.others.items()},
    }


def stored_settings(settings: Settings) -> dict[str, Any]:
    """All that decides the output, as JSON values. A resume must match it; the rest may change."""
    options, raw_order = settings.options, settings.format.info.raw_order
    values = {name: options[name] for name, option in OPTIONS.items() if option.is_setting}
    order = "rgb" if options["encoded"] else raw_order or options["channel_order"] or "rgb"
    values |= {
        "root": stored_location(options["root"]),
        "mean": options["mean"] is not None,
        "split": options["split"] and [list(pair) for pair in options["split"].items()],
        "channel_order": order,
    }
    return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


def without_local_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """For the manifest, which is shared. A checksum of ROOT is all that a resume needs."""
    if not re.search(r"(^|::)(file://|local://|/)", root := settings["root"]):
        return settings
    return settings | {"root": f"checksum {xxhash.xxh3_64_hexdigest(os.fsencode(root))}"}


def has_same_root(before: dict[str, Any], root: str) -> bool:
    """Stored settings have ROOT itself, or in a manifest its checksum."""
    return before.get("root") in (root, without_local_paths({"root": root})["root"])


def check_same(conversion: Conversion, now: Identity, stored: Identity, shown: str) -> None:
    """Raises ConvertError with both values. `stored` is a job.json or a manifest."""
    if "list" not in stored:
        raise ConvertError(f"{shown} was made by convert merge. Add --overwrite to replace it.")
    settings, entries, _ = conversion
    changes = changed_settings(settings.runtime.device, stored, now["settings"])
    list_changes = _changed_list(stored, now)
    # An unfinished run must also be able to write the rest of its records as it wrote the first.
    doubtful = not changes and (list_changes or "written" not in stored)
    if doubtful and (cause := revision(stored, settings.options, entries, bool(list_changes))):
        raise RevisedError(shown, stored["convert_version"], cause)
    if changes or list_changes:
        raise ConvertError(
            f"cannot resume {shown}: {'; '.join(changes + list_changes)}. Change that back, or "
            "start again with --overwrite in place of --resume."
        )


def changed_settings(device: str, stored: Identity, now: dict[str, Any]) -> list[str]:
    before, ignored = stored["settings"], set()
    if "channel_order" in foreign_options(now["to"]):  # Then it follows from the others.
        ignored.add("channel_order")
    if has_same_root(before, now["root"]):
        ignored.add("root")
    if "cpu" in (device, stored.get("device")):  # Only DALI reads it.
        ignored.add("check_jpegs")
    changes = [
        _change(name, before.get(name), now.get(name))
        for name in now | before
        if before.get(name) != now.get(name) and name not in ignored
    ]
    if device not in ("auto", "cpu", stored.get("device")):  # Their pixels differ a little.
        changes.append(f"--device was {stored.get('device')} and is now {device}")
    return changes


def _change(name: str, before: object, now: object) -> str:
    if name == "root" and str(before).startswith("checksum "):
        return f"ROOT was another and is now {json.dumps(now)}"
    what = "ROOT" if name == "root" else flag(name)
    return f"{what} was {json.dumps(before)} and is now {json.dumps(now)}"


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
