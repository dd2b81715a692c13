"""What is wrong with a job's splits, or worth a warning."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.entries import Entries
from convert.errors import ConvertError, log
from convert.plan import FREE, Kept, Shard, assign_splits, first_mentions, split_numbers
from convert.settings import Sharding

_EXAMPLES = 5


def refuse_shared_names(sharding: Sharding, entries: Entries) -> None:
    """A column must not put one image in two splits."""
    if rows := _in_two_splits(sharding, entries):
        cell = "--group-column" if entries.groups else "--split-column"
        raise ConvertError(f"{rows} Give those rows the same {cell} cell, or remove one.")


def _in_two_splits(sharding: Sharding, entries: Entries) -> str | None:
    """A sentence on the first name that is."""
    if not sharding.split or (firsts := first_mentions(entries)) is None:
        return None
    splits, names = assign_splits(sharding, entries), list(sharding.split)
    if not (differs := splits != splits[firsts]).any():
        return None
    second = int(differs.argmax())
    first = int(firsts[second])
    return (
        f"{entries.describe(first)} is in the split {names[splits[first]]}, and "
        f"{entries.where(second)} puts it in {names[splits[second]]} too "
        f"({text.count(len(np.unique(firsts[differs])), 'such image')} in all)."
    )


def advise(sharding: Sharding, shards: Sequence[Shard], kept: Kept | None = None) -> None:
    """Before a fresh run."""
    if not sharding.split:
        return
    entries, numbers = shards[0].entries, split_numbers(shards)
    _warn_of_missing_classes(entries, list(sharding.split), numbers)
    has_paths = entries.unit != "record"  # Each split of a dataset may have its own 0.png.
    if (
        entries.folds and has_paths and (rows := _in_two_splits(sharding, entries))
    ):  # A YOLO set may mean that.
        log.warning(rows)
    if kept is not None and (moved := (kept != FREE) & (kept != numbers)).any():
        log.warning(
            f"{entries.describe(int(moved.argmax()))} changes its split, to join its group or to "
            f"fill an empty split ({text.count(int(moved.sum()), 'such image')} in all)."
        )


def _warn_of_missing_classes(
    entries: Entries, splits: list[str], numbers: NDArray[np.uint16]
) -> None:
    if not (entries.label and entries.label.has_classes):
        return
    every = entries.label.class_sizes().keys() - ({-1} if entries.classes else set())
    names = dict(enumerate(entries.classes))
    for number, split in enumerate(splits):
        if missing := sorted(every - entries.label.class_sizes(numbers == number).keys()):
            shown = [text.show(names.get(label, str(label))) for label in missing[:_EXAMPLES]]
            log.warning(
                f"the split {split} has no image of {len(missing):,} of the {len(every):,} "
                f"classes: {', '.join(shown)}{' and others' if missing[_EXAMPLES:] else ''}."
            )
