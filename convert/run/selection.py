"""Which of a source's images a job takes."""

import os

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from convert import text
from convert.columns import Indices, TagColumn
from convert.entries import Entries
from convert.errors import ConvertError, log
from convert.job import Job
from convert.labels.textfile import TextFile, as_text
from convert.names import plain_name
from convert.paths import PathLike
from convert.plan import name_hashes
from convert.storage.locations import open_input

_SUBSET_SEEDS = 1 << 32  # Past any --seed. With the splits' own, a subset would fill one split.


def select(job: Job, entries: Entries) -> Indices | None:
    """The indices of the entries that the job takes, or None for all."""
    if not (job.exclude is not None or job.limit or job.max_per_class):
        return None
    kept = np.arange(len(entries), dtype=np.uint32)
    if job.exclude is not None:
        kept = kept[~_excluded(entries, job.exclude, job.root)]
    if job.limit or job.max_per_class:
        kept = _subset(job, entries, kept)
    if len(kept) == len(entries):
        return None
    log.info(f"Taking {len(kept):,} of the {len(entries):,} images.")
    return kept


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
    if job.max_per_class and isinstance(entries.label, TagColumn):
        ranked = _within_tag_limit(ranked, entries.label, job.max_per_class)
    elif job.max_per_class:
        if not (entries.label and entries.label.has_classes):
            raise ConvertError(f"--max-per-class needs classes, and {entries.origin} has none.")
        by_class = np.argsort(entries.main_classes[ranked], kind="stable")
        labels = entries.main_classes[ranked[by_class]]
        place_in_class = np.arange(len(labels)) - np.searchsorted(labels, labels)
        ranked = ranked[np.sort(by_class[place_in_class < job.max_per_class])]
    return np.sort(ranked[: job.limit])


def _within_tag_limit(ranked: Indices, tags: TagColumn, limit: int) -> Indices:
    """An image is taken while all its tags have room. Those with a rare tag choose first."""
    rarest = tags.main_classes[ranked]
    # The last place, -1, is for the images without a tag.
    uses = np.bincount(tags.labels, minlength=tags.field.length + 1)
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
