"""Warnings about a dataset that converts well, but may not train as its maker expects."""

import numpy as np

from convert import text
from convert.catalog import FormatInfo
from convert.columns import ClassColumn
from convert.entries import Entries, distinct
from convert.errors import log
from convert.formats.base import Format
from convert.picture import Shape, shape_text
from convert.settings import MANY_SIZES, ImagePolicy
from convert.stats import ENCODED_AGAIN, RecordStats

_BOX_OUTCOMES = {
    "clipped": "reached past the edge of the image or of its crop, and were clipped",
    "dropped": "had no area inside the image or its crop, and were dropped",
    "rescaled": "were drawn on a larger or smaller copy of the image, and were scaled to it",
}


def before_run(kind: Format, entries: Entries, is_shuffled: bool, is_wanted: bool) -> None:
    """A lack of labels `is_wanted` under --nolabel."""
    kind.advise(entries, is_shuffled)
    if not (entries.label or entries.others or is_wanted):
        effect = "every record gets the label 0"
        if kind.info.tolerant_consumer:
            effect = "the images are stored without any"
        log.warning(f"{entries.origin} has no labels, so {effect}.")
    if kind.info.tolerant_consumer or not isinstance(entries.label, ClassColumn):
        return
    labels = entries.label.labels
    negative, classes = labels < 0, distinct(labels)
    if entries.faults:
        negative &= ~entries.faults.mask  # These are skipped.
    if negative.any():
        first = int(negative.argmax())
        log.warning(
            f"{entries.where(first)}: the label {labels[first]} is "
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


def box_counts(total: RecordStats) -> dict[str, int]:
    return {outcome: total.counts[f"boxes_{outcome}"] for outcome in _BOX_OUTCOMES}


def after_run(origin: str, total: RecordStats) -> None:
    for outcome, count in box_counts(total).items():
        if count:
            log.warning(f"{origin}: boxes that {_BOX_OUTCOMES[outcome]}: {count:,}.")
    if count := total.counts[ENCODED_AGAIN]:
        example = "such as " * (count > 1) + total.examples[ENCODED_AGAIN]
        log.info(
            f"Encoded {text.count(count, 'image')} again ({example}), "
            "to suit the format or the options."
        )


class ShapeWatch:
    """Warns once of mixed channels and once of mixed sizes, as soon as either appears."""

    def __init__(self, to: FormatInfo, policy: ImagePolicy) -> None:
        self._skip_channels = to.tolerant_consumer
        self._skip_sizes = to.tolerant_consumer or policy.fit in MANY_SIZES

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
