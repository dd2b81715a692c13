"""Every record's split, shard and place, fixed from the job's seed before any image is read."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, repeat

import numpy as np
import xxhash
from numpy.typing import NDArray

from convert import text
from convert.catalog import MAX_SHARDS, FormatInfo
from convert.columns import Indices, ScalarColumn
from convert.entries import Entries, Row
from convert.errors import ConvertError
from convert.names import plain_cell, plain_names
from convert.options import SPLIT_NAME
from convert.settings import Sharding

_MAX_LISTED_SPLITS, _MAX_SPLITS = 100, 1000
Kept = NDArray[np.int16]
"""The split in which each entry must stay, or FREE."""
FREE = -1


@dataclass(frozen=True)
class Shard:
    """One output store: the unit of checkpoints and of resume."""

    index: int
    path: str
    """The folder inside OUT that holds it. Shards that are single files may share one."""
    first_number: int
    """Its first record's place in its split."""
    entries: Entries
    order: Indices
    """Which of the entries it holds, in the order in which they are written."""
    split: str | None = None
    number: int = 0
    count: int = 1
    """Which of its split's shards it is, and of how many."""

    def __len__(self) -> int:
        return len(self.order)

    def count_classes(self, rows: Iterable[Row]) -> Counter[int]:
        places = [row.number - self.first_number for row in rows]
        return Counter(self.entries.main_classes[self.order[places]].tolist())

    def rows(self, start: int, stop: int) -> list[Row]:
        return self.entries.rows(self.order[start:stop], self.first_number + start)


def make_plan(
    sharding: Sharding,
    to: FormatInfo,
    entries: Entries,
    records_per_shard: int | None,
    kept: Kept | None = None,
) -> list[Shard]:
    order = np.arange(len(entries), dtype=np.uint32)
    if sharding.shuffle:
        # NumPy promises that RandomState's stream never changes; Generator's may.
        np.random.RandomState(sharding.seed).shuffle(order)
    splits: dict[str | None, Indices] = {None: order}
    if sharding.split:
        assigned = assign_splits(sharding, entries, kept)[order]
        splits = {name: order[assigned == number] for number, name in enumerate(sharding.split)}
    elif (sharding.shards or 1) > len(order):
        raise ConvertError(
            f"--shards is {sharding.shards:,}, but there are only {len(order):,} images."
        )
    shards: list[Shard] = []
    for name, own in splits.items():
        if records_per_shard is None:
            count = min(sharding.shards or 1, len(own))
            starts = (len(own) * number // count for number in range(count))
        else:
            count = -(-len(own) // records_per_shard)
            starts = (records_per_shard * number for number in range(count))
        if len(shards) + count > MAX_SHARDS:
            raise ConvertError(
                f"that would make more than {MAX_SHARDS:,} shards. "
                + ("Raise --shard-size." if records_per_shard else "Lower --shards.")
            )
        sharded = (sharding.shards or 1) > 1 or records_per_shard is not None
        for number, (start, stop) in enumerate(pairwise([*starts, len(own)])):
            path = to.folder_of(name, number if sharded else None)
            part = own[start:stop]
            shards.append(Shard(len(shards), path, start, entries, part, name, number, count))
    return shards


def draws_splits(sharding: Sharding, entries: Entries) -> bool:
    """Whether we choose among several splits, and not the source."""
    return len((sharding.divides_train if entries.folds else sharding.split) or ()) > 1


def is_training(split: str) -> bool:
    return "train" in split.lower()


def assign_splits(
    sharding: Sharding, entries: Entries, kept: Kept | None = None
) -> NDArray[np.uint16]:
    """Each entry's split, as an index into `sharding.split`."""
    assert sharding.split
    if len(sharding.split) > _MAX_SPLITS:
        raise ConvertError(f"--split is past the limit of {_MAX_SPLITS:,} splits.")
    if entries.folds:
        listed = listed_splits(entries, entries.folds)[1]
        return (
            _with_train_divided(sharding, entries, listed, kept)
            if sharding.divides_train
            else listed
        )
    if sharding.split_stable or entries.groups:
        return _stable_splits(entries, sharding.split, sharding.seed, kept)
    return _stratified_splits(entries, sharding.split, sharding.seed, kept)


def _with_train_divided(
    sharding: Sharding, entries: Entries, listed: NDArray[np.uint16], kept: Kept | None
) -> NDArray[np.uint16]:
    shares, train = sharding.divides_train or {}, np.flatnonzero(listed == 0).astype(np.uint32)
    if kept is not None:
        kept = np.where(kept[train] < len(shares), kept[train], FREE).astype(np.int16)
    splits, alone = listed + np.uint16(len(shares) - 1), replace(entries, folds=None).take(train)
    splits[train] = assign_splits(sharding._replace(split=shares), alone, kept)
    return splits


def split_numbers(shards: Sequence[Shard]) -> NDArray[np.uint16]:
    """Each entry's split in a whole plan."""
    numbers, splits = dict[str | None, int](), np.zeros(len(shards[0].entries), np.uint16)
    for shard in shards:
        splits[shard.order] = numbers.setdefault(shard.split, len(numbers))
    return splits


def listed_splits(entries: Entries, folds: ScalarColumn) -> tuple[list[str], NDArray[np.uint16]]:
    """The splits that the source names, and each entry's by its place among them.

    They are in the source's order, but training comes first, since the mean is the first split's.
    """
    _, firsts, inverse = np.unique(_cell_hashes(folds), return_index=True, return_inverse=True)
    if len(firsts) > _MAX_LISTED_SPLITS:
        raise ConvertError(
            f"{entries.origin} names {len(firsts):,} different splits, and the limit is "
            f"{_MAX_LISTED_SPLITS}. To keep groups of rows together, use --group-column."
        )
    names = {first: _split_name(entries, folds, first) for first in sorted(firsts.tolist())}
    spellings: dict[str, str] = {}
    for first, name in names.items():
        if spellings.setdefault(name.lower(), name) != name:
            raise ConvertError(
                f"{entries.describe(first)} is in the split {name}, but an earlier image is in "
                f"{spellings[name.lower()]}. Spell them alike."
            )
    splits = sorted(
        spellings.values(), key=lambda n: (not n.lower().startswith("train"), not is_training(n))
    )
    return splits, np.array([splits.index(names[first]) for first in firsts], np.uint16)[inverse]


def _split_name(entries: Entries, folds: ScalarColumn, index: int) -> str:
    cell = "" if folds.missing[index] else text.show(plain_cell(folds.text(index)))
    if number := re.fullmatch(r"(-?[0-9]{1,9})(\.0)?", cell):
        return f"fold{number[1]}"
    if not cell:
        raise ConvertError(f"{entries.describe(index)} has no split. Fill in its cell.")
    if not re.fullmatch(SPLIT_NAME, cell):
        raise ConvertError(
            f"{entries.describe(index)} is in the split '{cell[:60]}', which cannot name a folder. "
            "Use a whole number, or up to 40 letters, digits, - and _ that begin with a letter."
        )
    return cell


def _stable_splits(
    entries: Entries, shares: Mapping[str, float], seed: int, kept: Kept | None
) -> NDArray[np.uint16]:
    """Each entry's split, by where the hash of its name or group falls among the shares."""
    sound = ~entries.faults.mask if entries.faults else np.ones(len(entries), np.bool_)
    if groups := entries.groups:
        hashes = _cell_hashes(groups, seed)
        empty = groups.missing | (hashes == xxhash.xxh3_64_intdigest(b"", seed))
        if (empty := empty & sound).any():
            where = entries.describe(int(empty.argmax()))
            raise ConvertError(f"{where} has no group. Fill in its cell.")
    else:
        hashes = name_hashes(entries, seed)
    ends = np.cumsum([0, *shares.values()])
    ends = ends / ends[-1]
    splits = np.searchsorted(ends[1:-1], hashes / 2.0**64, "right").astype(np.uint16)
    if kept is not None:
        kept = _kept_by_group(hashes, kept) if groups else kept
        splits[kept != FREE] = kept[kept != FREE]
    sizes = np.bincount(splits[sound], minlength=len(shares))
    for number in np.flatnonzero(sizes == 0).tolist():
        units, firsts = np.unique(hashes[sound], return_index=True)
        firsts = np.flatnonzero(sound)[firsts]
        if len(units) < len(shares):
            raise _too_few(shares, text.count(len(units), "group" if groups else "image"))
        places = units / 2.0**64
        distance = np.maximum(ends[number] - places, places - ends[number + 1])
        if kept is not None:  # A new image goes before any that has a split.
            distance[kept[firsts] != FREE] += 2
        distance[np.bincount(splits[firsts])[splits[firsts]] == 1] = np.inf
        splits[hashes == units[distance.argmin()]] = number
    return splits


def _kept_by_group(hashes: NDArray[np.uint64], kept: Kept) -> Kept:
    """A whole group stays where most of its images were."""
    groups, inverse = np.unique(hashes, return_inverse=True)
    pairs, votes = np.unique((inverse * _MAX_SPLITS + kept)[kept != FREE], return_counts=True)
    pairs = pairs[np.lexsort((-votes, pairs // _MAX_SPLITS))]
    voted, firsts = np.unique(pairs // _MAX_SPLITS, return_index=True)
    splits = np.full(len(groups), FREE, np.int16)
    splits[voted] = pairs[firsts] % _MAX_SPLITS
    return splits[inverse]


def _stratified_splits(
    entries: Entries, shares: Mapping[str, float], seed: int, kept: Kept | None
) -> NDArray[np.uint16]:
    """Each entry's split, as an index into `shares`.

    The images are sorted by class, and shuffled within a class. Each split in turn takes evenly
    spaced ones of those left, which gives it its share of each class and of the whole.
    """
    # People repeat lines to oversample a class, and such an image must not land in two splits.
    copies = first_mentions(entries)
    firsts = np.arange(len(entries), dtype=np.uint32) if copies is None else np.unique(copies)
    np.random.RandomState([seed, 1]).shuffle(firsts)  # A stream apart from that of --shuffle.
    classes = entries.main_classes[firsts]
    keyed = classes.astype(np.uint64) << 32 | np.arange(len(firsts), dtype=np.uint64)
    keyed.sort()  # Several times quicker than a stable argsort.
    left = firsts[keyed.astype(np.uint32)]
    splits = np.zeros(len(entries), np.uint16)
    sizes = _split_sizes(len(firsts), list(shares.values()))
    if len(firsts) < len(shares):
        raise _too_few(shares, text.count(len(firsts), "image"))
    if kept is not None:  # The new images make up what each split lacks.
        staying, left = left[kept[left] != FREE], left[kept[left] == FREE]
        splits[staying] = kept[staying]
        held = np.bincount(splits[staying], minlength=len(shares))
        lacking = np.maximum(np.array(sizes) - held, 0).tolist()
        sizes = _split_sizes(len(left), lacking) if len(left) else []
    for number, size in enumerate(sizes):
        taken = (2 * np.arange(size) + 1) * len(left) // (2 * size or 1)
        splits[left[taken]] = number
        left = np.delete(left, taken)
    while not (held := np.bincount(splits[firsts], minlength=len(shares))).all():
        splits[firsts[splits[firsts] == held.argmax()][0]] = held.argmin()
    return splits if copies is None else splits[copies]


def _too_few(shares: Mapping[str, float], among: str) -> ConvertError:
    return ConvertError(f"--split names {len(shares):,} splits, too many for {among}. Name fewer.")


def _split_sizes(images: int, shares: Sequence[float]) -> list[int]:
    ends = np.cumsum([0, *shares])
    return list(np.diff(np.round(ends / ends[-1] * images)).astype(int).tolist())


def first_mentions(entries: Entries) -> Indices | None:
    """For each entry, the first one with its name. None if no name is repeated."""
    hashes = name_hashes(entries)
    if np.diff(np.sort(hashes)).all():
        return None
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[inverse].astype(np.uint32)


def name_hashes(entries: Entries, seed: int = 0) -> NDArray[np.uint64]:
    """The same for each spelling of a name. Stable splits follow from these, so they must stay."""
    hashes = np.empty(len(entries), np.uint64)
    for start, names in entries.name_batches():
        hashes[start : start + len(names)] = np.fromiter(
            map(xxhash.xxh3_64_intdigest, plain_names(names), repeat(seed)), np.uint64
        )
    return hashes


def _cell_hashes(column: ScalarColumn, seed: int = 0) -> NDArray[np.uint64]:
    texts = bytes(column.texts)
    cells = (plain_cell(texts[start:end]) for start, end in pairwise(column.offsets.data))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, cells, repeat(seed)), np.uint64, len(column))
