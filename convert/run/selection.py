"""Which of a source's images a job takes, and what the user should know of their splits."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from convert import text
from convert.entries import Entries, Tags
from convert.errors import ConvertError, log
from convert.job import Job
from convert.labels.textfile import TextFile, as_text
from convert.names import plain_name
from convert.paths import PathLike
from convert.plan import FREE, Kept, Shard, assign_splits, listed_splits, name_hashes, split_numbers
from convert.storage.locations import open_input

Indices = NDArray[np.uint32]
_SUBSET_SEEDS = 1 << 32  # Past any --seed. With the splits' own, a subset would fill one split.
_EXAMPLES = 5


def select(job: Job, entries: Entries) -> tuple[Job, Entries]:
    """The entries that the job takes. If the source names their splits, the job gets those."""
    if job.exclude is not None or job.limit or job.max_per_class:
        kept = np.arange(len(entries), dtype=np.uint32)
        if job.exclude is not None:
            kept = kept[~_excluded(entries, job.exclude, job.root)]
        if job.limit or job.max_per_class:
            kept = _subset(job, entries, kept)
        if len(kept) < len(entries):
            log.info(f"Taking {len(kept):,} of the {len(entries):,} images.")
            entries = entries.take(kept)
    if not entries.folds:
        return job, entries
    names, assigned = listed_splits(entries, entries.folds)
    if not job.split:
        shares = dict(zip(names, (np.bincount(assigned) / len(entries)).tolist(), strict=True))
        return replace(job, split=shares, split_column=None), entries
    if len(names) > 1:
        raise ConvertError(
            f"{entries.origin} has splits of its own ({', '.join(names)}). Drop --split."
        )
    return job, replace(entries, folds=None)


def _excluded(entries: Entries, path: PathLike, root: PathLike) -> NDArray[np.bool_]:
    origin = text.show(path)
    with open_input(path) as file:
        lines = {
            name: line
            for first, block in TextFile(file, origin).lines()
            for line, name in enumerate(block.split(b"\n"), first)
            if name.strip()
        }
    names, own = list(lines), name_hashes(entries)
    listed = np.fromiter(map(_name_hash, names), np.uint64, len(names))
    # A name that does not match as it stands may be padded, in a code page, or begin with ROOT.
    tops = [plain_name(os.fsencode(top)) + b"/" for top in (os.path.abspath(root), root)]
    for top in (b"", *tops):
        for at in np.flatnonzero(~np.isin(listed, own)).tolist():
            name = plain_name(as_text(names[at]).strip().encode())
            listed[at] = _name_hash(name.removeprefix(top))
    if (unknown := ~np.isin(listed, own)).any():
        name = names[unknown.argmax()]
        problem = f"{origin}:{lines[name]}: {text.show(name)} is not in {entries.origin}"
        if unknown.all():
            raise ConvertError(
                f"{problem}, nor is any other name in that file. Give one name on each line, "
                f"spelled like {text.show(entries.name(0))}."
            )
        log.warning(f"{problem} ({text.count(int(unknown.sum()), 'such name')} in all).")
    if (excluded := np.isin(own, listed)).all():
        raise ConvertError(f"--exclude {origin} leaves none of the images of {entries.origin}.")
    return excluded


def _name_hash(name: bytes) -> int:
    return xxh3_64_intdigest(plain_name(name))


def _subset(job: Job, entries: Entries, among: Indices) -> Indices:
    """Those whose names have the lowest hashes, so that a larger subset holds a smaller one."""
    hashes = name_hashes(entries, _SUBSET_SEEDS + job.seed)
    ranked = among[np.argsort(hashes[among], kind="stable")]
    if job.max_per_class and entries.tags:
        ranked = _within_tag_limit(ranked, entries, entries.tags, job.max_per_class)
    elif job.max_per_class:
        if not _has_classes(entries):
            raise ConvertError(f"--max-per-class needs classes, and {entries.origin} has none.")
        by_class = np.argsort(entries.labels[ranked], kind="stable")
        labels = entries.labels[ranked[by_class]]
        place_in_class = np.arange(len(labels)) - np.searchsorted(labels, labels)
        ranked = ranked[np.sort(by_class[place_in_class < job.max_per_class])]
    return np.sort(ranked[: job.limit])


def _within_tag_limit(ranked: Indices, entries: Entries, tags: Tags, limit: int) -> Indices:
    """An image is taken while all its tags have room. Those with a rare tag choose first."""
    rarest = entries.main_classes()[ranked]
    # The last place, -1, is for the images without a tag.
    uses = np.bincount(tags.labels, minlength=entries.label_values + 1)
    taken, counts = np.zeros(len(ranked), np.bool_), [0] * len(uses)
    offsets, labels = tags.offsets.data, tags.labels.data
    for place in np.argsort(uses[rarest], kind="stable").tolist():
        index = ranked.item(place)
        own = labels[offsets[index] : offsets[index + 1]].tolist() or [-1]
        if all(counts[tag] < limit for tag in own):
            taken[place] = True
            for tag in own:
                counts[tag] += 1
    return ranked[taken]


def _has_classes(entries: Entries) -> bool:
    values = entries.values
    return entries.labelled and (values is None or np.array_equal(values[:, 0], entries.labels))


def refuse_shared_names(job: Job, entries: Entries) -> None:
    """A column must not put one image in two splits."""
    if rows := _in_two_splits(job, entries):
        cell = "--group-column" if entries.groups else "--split-column"
        raise ConvertError(f"{rows} Give those rows the same {cell} cell, or remove one.")


def _in_two_splits(job: Job, entries: Entries) -> str | None:
    """A sentence on the first name that is."""
    hashes = name_hashes(entries)
    if not job.split or np.diff(np.sort(hashes)).all():
        return None
    splits, names = assign_splits(job, entries), list(job.split)
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    if not (differs := splits != splits[firsts[inverse]]).any():
        return None
    second = int(differs.argmax())
    first = int(firsts[inverse[second]])
    return (
        f"{entries.describe(first)} is in the split {names[splits[first]]}, and "
        f"{entries.where(second)} puts it in {names[splits[second]]} too "
        f"({text.count(len(np.unique(hashes[differs])), 'such image')} in all)."
    )


def advise(job: Job, shards: Sequence[Shard], kept: Kept | None = None) -> None:
    """Before a fresh run."""
    if not job.split:
        return
    entries, numbers = shards[0].entries, split_numbers(shards)
    _warn_of_missing_classes(entries, list(job.split), numbers)
    if entries.folds and (rows := _in_two_splits(job, entries)):  # A YOLO set may mean that.
        log.warning(rows)
    if kept is not None and (moved := (kept != FREE) & (kept != numbers)).any():
        log.warning(
            f"{entries.describe(int(moved.argmax()))} changes its split, to join its group or to "
            f"fill an empty split ({text.count(int(moved.sum()), 'such image')} in all)."
        )


def _warn_of_missing_classes(
    entries: Entries, splits: list[str], numbers: NDArray[np.uint16]
) -> None:
    if not _has_classes(entries):
        return
    several = entries.boxes or entries.tags
    labels = several.labels if several else entries.labels
    every = np.unique(labels[labels >= 0] if entries.classes else labels)
    for number, split in enumerate(splits):
        inside = numbers == number
        present = labels[np.repeat(inside, np.diff(several.offsets)) if several else inside]
        if missing := np.setdiff1d(every, present).tolist():
            names = dict(enumerate(entries.classes or ()))
            shown = [text.show(names.get(label, str(label))) for label in missing[:_EXAMPLES]]
            log.warning(
                f"the split {split} has no image of {len(missing):,} of the {len(every):,} "
                f"classes: {', '.join(shown)}{' and others' if missing[_EXAMPLES:] else ''}."
            )
