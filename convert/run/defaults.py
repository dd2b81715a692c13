"""The options that the user left open, as the format's conventions and the source decide them."""

from dataclasses import replace
from typing import Any

from convert.catalog import CAFFE, FORMATS
from convert.dataset.source import DatasetEntries
from convert.entries import Entries
from convert.errors import log
from convert.job import Job
from convert.options import flag


def with_defaults(job: Job, entries: Entries) -> Job:
    """The job with nothing left open. A line says which conventions were chosen."""
    info = FORMATS[job.to]
    # Without a size, the way to resize shapes nothing.
    usual, resizing = info.conventions, info.conventions if job.resize else CAFFE
    is_dataset = isinstance(entries, DatasetEntries)
    conventions = {
        "fit": resizing.fit_with_boxes if entries.boxes else resizing.fit,
        "resample": resizing.resample,
        "shuffle": usual.shuffle and entries.labelled and not is_dataset,
        "srgb": usual.srgb,
    }
    others = {
        "split_stable": bool(job.split and not entries.folds),
        "background": "white",
        "gray": False,
        "multi_label": False,
    }
    if isinstance(entries, DatasetEntries):
        for_colour = any(len(each or ()) == 3 for each in (job.pixel_mean, job.pixel_std))
        own = {"gray": entries.gray and not for_colour, "multi_label": entries.values is not None}
        conventions |= {name: True for name, holds in own.items() if holds}
    chosen = _left_open(job, conventions)
    shown = (name for name in chosen if job.resize or name not in ("fit", "resample"))
    if flags := " ".join(_as_flag(name, chosen[name]) for name in shown):
        log.info(f"Defaults for {info.title}: {flags}")
    return replace(job, **_left_open(job, others) | chosen)


def _left_open(job: Job, defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in defaults.items() if getattr(job, name) in (None, "auto")}


def _as_flag(name: str, value: str | bool) -> str:
    if isinstance(value, str):
        return f"{flag(name)} {value}"
    return flag(name if value else f"no{name}")
