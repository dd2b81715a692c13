"""What a run tells of the boxes that it changed, and of the files that it encoded again.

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
