"""Warnings about a dataset that converts well but would train badly."""

import numpy as np

from convert import formats, text
from convert.catalog import FORMATS
from convert.entries import Entries
from convert.errors import log
from convert.job import Job
from convert.picture import Shape, shape_text


def before_run(job: Job, entries: Entries) -> None:
    formats.get(job.to).advise(job, entries)
    if FORMATS[job.to].tolerant_consumer and not entries.labelled and not entries.columns:
        log.warning(f"{entries.origin} has no labels, so the images are stored without any.")
    if FORMATS[job.to].tolerant_consumer or entries.values is not None:
        return  # Several labels need not be classes.
    if not entries.labelled:
        log.warning(f"{entries.origin} has no labels, so every record gets the label 0.")
        return
    negative = entries.labels < 0
    classes = np.unique(entries.labels)
    if entries.faults:
        negative &= ~entries.faults.mask  # These are skipped.
    if negative.any():
        first = int(negative.argmax())
        log.warning(
            f"{entries.where(first)}: the label {entries.labels[first]} is "
            f"negative ({text.count(int(negative.sum()), 'such label')} in all). "
            "A loss layer needs ignore_label for those."
            + (f" The net needs num_output: {int(classes[-1]) + 1}." if classes[-1] >= 0 else "")
        )
    used = classes[classes >= 0]
    if len(used) and used[-1] >= len(used):
        unused = int(np.argmax(used != np.arange(len(used))))
        log.warning(
            f"the labels have gaps: they go up to {used[-1]}, but only {len(used):,} of them "
            f"occur. No image has the label {unused}. "
            f"The net needs num_output: {int(used[-1]) + 1}."
        )


class ShapeWatch:
    """Warns once of mixed channels and once of mixed sizes, as soon as either appears."""

    def __init__(self, job: Job | None) -> None:
        self._skip_channels = job is not None and FORMATS[job.to].tolerant_consumer
        self._skip_sizes = self._skip_channels or (job is not None and job.fit == "shorter")

    def check(self, shapes: dict[Shape, str]) -> None:
        if not self._skip_channels and (pair := _differing(shapes, slice(0, 1))):
            self._skip_channels = True
            log.warning(
                f"the records have mixed channels: {pair}. Caffe aborts on that unless its Data "
                "layer sets force_color. Encoding again with --encode-type jpg fixes it."
            )
        if not self._skip_sizes and (pair := _differing(shapes, slice(1, 3))):
            self._skip_sizes = True
            log.warning(
                f"the records have mixed shapes: {pair}. Caffe aborts on that unless its crop_size "
                "fits them all. Add --resize for one shape."
            )


def _differing(shapes: dict[Shape, str], axes: slice) -> str | None:
    if len({shape[axes] for shape in shapes}) < 2:
        return None
    pair = (pick(shapes, key=lambda shape: shape[axes]) for pick in (min, max))
    return ", but ".join(f"{shapes[shape]} is {shape_text(shape)}" for shape in pair)
