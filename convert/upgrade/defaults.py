"""A run that an older release began goes on with that release's defaults."""

from dataclasses import replace
from typing import Any

from convert.job import Job
from convert.upgrade import UNRECORDED

_DEFAULTS = {
    "fit": "squash",
    "resample": "linear",
    "shuffle": False,
    "srgb": False,
    "split_stable": False,
    "background": "none",
    "box_frame": "stored",
    "gray": False,
    "multi_label": False,
    "max_skipped": "100%",
}


def with_old_defaults(job: Job, stored: dict[str, Any]) -> Job:
    """`stored` is a job.json or a manifest. What the user has given stays as it is."""
    if stored.get("defaults_of") != UNRECORDED or "settings" not in stored:
        return job
    old: dict[str, Any] = {
        name: value for name, value in _DEFAULTS.items() if getattr(job, name) in (None, "auto")
    }
    if not job.encode_type and job.to in ("webdataset", "parquet", "tfrecord"):
        chosen = stored["settings"].get("encode_type")  # From the files' names.
        old["encode_type"] = chosen if chosen in ("jpg", "png") else ""
    return replace(job, **old, keep_metadata=True, label_offset=job.label_offset or None)
