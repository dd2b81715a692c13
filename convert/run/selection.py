"""Which of a source's images a job takes, and what the user should know of their splits."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from convert import text
from convert.dataset.records import open_records
from convert.entries import Entries, Tags
from convert.errors import ConvertError, log
from convert.job import Job, PathLike
from convert.labels.textfile import TextFile, as_text
from convert.names import plain_name
from convert.plan import Shard, listed_splits, name_hashes
from convert.storage.locations import open_input

Indices = NDArray[np.uint32]
Hashes = NDArray[np.uint64]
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


def advise(job: Job, shards: Sequence[Shard], replaced: Path | None) -> None:
    """Before a fresh run. `replaced` is the dataset that it will overwrite, if there is one."""
    if not job.split:
        return
    entries = shards[0].entries
    splits = {
        name: np.concatenate([shard.order for shard in shards if shard.split == name])
        for name in job.split
    }
    if job.split_stable or entries.groups or entries.folds:
        _warn_of_missing_classes(entries, splits)
    elif len(splits) > 1:
        log.info(
            "These splits are drawn again whenever the source changes. "
            "With --split-stable, an image always stays in its split."
        )
    if entries.groups or entries.folds:
        _warn_of_shared_names(entries, splits)
    if replaced:
        with contextlib.suppress(ConvertError):  # Damaged output may be overwritten too.
            _warn_of_moves(entries, splits, _stored_splits(replaced), text.show(job.out))


def _warn_of_missing_classes(entries: Entries, splits: dict[str, Indices]) -> None:
    if not _has_classes(entries):
        return
    several = entries.boxes or entries.tags
    labels = several.labels if several else entries.labels
    every = np.unique(labels[labels >= 0] if entries.classes else labels)
    for split, own in splits.items():
        inside = np.zeros(len(entries), np.bool_)
        inside[own] = True
        present = labels[np.repeat(inside, np.diff(several.offsets)) if several else inside]
        if missing := np.setdiff1d(every, present).tolist():
            names = dict(enumerate(entries.classes or ()))
            shown = [text.show(names.get(label, str(label))) for label in missing[:_EXAMPLES]]
            log.warning(
                f"the split {split} has no image of {len(missing):,} of the {len(every):,} "
                f"classes: {', '.join(shown)}{' and others' if missing[_EXAMPLES:] else ''}."
            )


def _warn_of_shared_names(entries: Entries, splits: dict[str, Indices]) -> None:
    hashes = name_hashes(entries)
    distinct = np.sort(np.concatenate([np.unique(hashes[own]) for own in splits.values()]))
    if len(shared := np.unique(distinct[1:][np.diff(distinct) == 0])):
        first = int(np.isin(hashes, shared).argmax())
        log.warning(
            f"{entries.describe(first)} is listed again, and lands in another split too "
            f"({text.count(len(shared), 'such image')} in all)."
        )


def _warn_of_moves(
    entries: Entries, splits: dict[str, Indices], before: dict[str, Hashes], out: str
) -> None:
    if not before:
        return
    hashes, moved = name_hashes(entries), 0
    every = np.concatenate(list(before.values()))
    if (every == xxh3_64_intdigest(b"")).all():
        log.warning(
            f"{out} keeps no names, so there is no telling whether --overwrite "
            "moves images to another split."
        )
        return
    for split, own in splits.items():
        new = np.setdiff1d(hashes[own], before.get(split, every[:0]))
        moved += int(np.isin(new, every).sum())
    if moved:
        log.warning(
            f"--overwrite moves {text.count(moved, 'image')} of {out} to another "
            "split. A model that was trained on the old splits cannot be judged on the new ones."
        )


def _stored_splits(dataset: Path) -> dict[str, Hashes]:
    """The hashes of the names in each split of a finished dataset."""
    with contextlib.closing(open_records(dataset)) as records:
        names = (labels.name for labels in records.all_labels()) if records.splits else ()
        hashes = np.fromiter(map(_name_hash, names), np.uint64)
        return {split: hashes[own.start : own.stop] for split, own in records.splits.items()}
