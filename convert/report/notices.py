"""Warnings about images and boxes that were stored, but perhaps not as the user meant.

The decoders count them. The counts go into each shard's checkpoint, so they survive a resume and
add up over machines, and they are reported once, at the end.
"""

from collections import Counter

from convert import text
from convert.entries import Entries
from convert.errors import log
from convert.job import Job
from convert.stats import Metrics, RecordStats

_BOX_OUTCOMES = {
    "clipped": "reached past the edge of the image or of its crop, and were clipped",
    "dropped": "had no area inside the image or its crop, and were dropped",
    "rescaled": "were drawn on a larger or smaller copy of the image, and were scaled to it",
    "misframed": "come with an image size that is not the image's, and were left as they are",
}
# What was done to the images, and then what the user can do.
_IMAGE_NOTICES = {
    "images_transparent": (
        "transparency was dropped from {images}",
        "The colours under it show, so a drawing may come out blank. "
        "To choose what shows, add --background white or another colour.",
    ),
    "images_dark": (
        "the 16-bit samples of {images} came out nearly black",
        "Only the high 8 bits are kept, and all values are below 4,096. "
        "Scale such images to the full range first.",
    ),
    "images_unscaled": (
        "the signed, 32-bit or floating-point samples of {images} were not scaled to their range",
        "Look at the records, and if they are wrong, save such images with 8 or 16 unsigned bits.",
    ),
}


def lasting_counts(metrics: Metrics) -> Counter[str]:
    """Those of a batch's counts that are about its records, and not about the run's speed."""
    return Counter({k: n for k, n in metrics.counts.items() if k.startswith(("boxes_", "images_"))})


def box_counts(total: RecordStats) -> dict[str, int]:
    return {outcome: total.counts[f"boxes_{outcome}"] for outcome in _BOX_OUTCOMES}


def warn(job: Job, entries: Entries, total: RecordStats) -> None:
    for outcome, count in box_counts(total).items():
        if count:
            log.warning(f"{entries.origin}: boxes that {_BOX_OUTCOMES[outcome]}: {count:,}.")
    if count := total.counts["images_encoded_again"]:
        example = "such as " * (count > 1) + total.examples["images_encoded_again"]
        log.info(
            f"Encoded {text.count(count, 'image')} again ({example}), "
            "since the format or the options do not take every file as it is."
        )
    for what, (fact, advice) in _IMAGE_NOTICES.items():
        if count := total.counts[what]:
            example = f" ({'such as ' * (count > 1)}{total.examples.get(what)})"
            log.warning(f"{fact.format(images=text.count(count, 'image') + example)}. {advice}")
