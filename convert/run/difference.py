"""How a source differs from the dataset that was made of it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert.columns import Indices
from convert.entries import Entries
from convert.formats.manifest import Manifest
from convert.output.publisher import Publisher
from convert.plan import FREE, assign_splits, listed_splits
from convert.run import index
from convert.run.hashing import hash_entries
from convert.run.index import Hashes, Rows
from convert.run.resolve import Conversion

NONE = -1
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_WHOLE, _ALONE = 0, 2  # Among a name's keys.
_Places = NDArray[np.int64]


class Difference(NamedTuple):
    """Each array has an item for each of the source's entries, unless it says otherwise."""

    stored: Rows
    """Of the dataset's records, in order."""
    split_names: list[str | None]
    """The dataset's, and then any new ones."""
    splits: NDArray[np.uint16]
    records: _Places
    """The position of its record, or NONE."""
    changed: Indices
    """The entries whose record has another label."""
    copies: dict[int, int]
    """The new entries whose file another split has, each with that split."""

    @property
    def gone(self) -> NDArray[np.intp]:
        """The positions of the records whose images have left the source."""
        return _unmatched(self.records, len(self.stored))


def compare(conversion: Conversion, out: Publisher, has_folders: bool) -> Difference:
    """Where a source `has_folders` for its classes, a new label is also a new name."""
    (settings, entries, _), old = conversion, out.published
    every = [*(old.splits or ()), *(settings.sharding.split or ())]
    names: list[str | None] = [*dict.fromkeys(every)] or [None]
    saved, keys = index.saved(out), index.keys_of(entries)
    stored = index.of_records(out) if saved is None else saved[: old.written].copy()
    ours, theirs = keys[:, _WHOLE], stored["keys"][:, _WHOLE]
    if entries.unit == "record" and entries.folds:  # Each split of a dataset may have its 0.png.
        own, listed = listed_splits(entries, entries.folds)
        ours = ours + np.array(list(map(names.index, own)), np.uint64)[listed]
        theirs = theirs + stored["split"]
    labels = index.labels_of(entries, np.arange(len(entries), dtype=np.uint32))
    # A list may give one image several labels, so a record with the same one is taken first.
    records = _places(ours + labels.view(np.uint64), theirs + stored["label"].view(np.uint64))
    rest, free = np.flatnonzero(records == NONE), _unmatched(records, len(stored))
    found = _places(ours[rest], theirs[free])
    records[rest[found != NONE]] = free[found[found != NONE]]
    hashes, alike = np.zeros(len(entries), np.uint64), records
    if len(names) > 1 and (records == NONE).any():
        _hash_for_splits(conversion, stored, records, hashes)
    if has_folders:
        alike = _find_moved(conversion, stored, keys[:, _ALONE], records, hashes)
    splits = _splits(conversion, names, stored, alike)
    changed = _changed(entries, labels, old, stored, alike)
    # If only its name says that it has moved, it is converted, unless its label must change.
    records[changed] = alike[changed]
    copies = _copies(hashes, splits, records, stored)
    return Difference(stored, names, splits, records, changed, copies)


def _places(wanted: Hashes, among: Hashes) -> _Places:
    """A list may name an image twice, and then needs two records of it."""
    if not len(among):
        return np.full(len(wanted), NONE)
    wanted, among = _with_repeats_apart(wanted), _with_repeats_apart(among)
    order = np.argsort(among)
    found = order[np.searchsorted(among[order], wanted).clip(max=len(among) - 1)]
    return np.where(among[found] == wanted, found, NONE)


def _with_repeats_apart(hashes: Hashes) -> Hashes:
    order = np.argsort(hashes, kind="stable")
    repeats = np.empty(len(hashes), np.uint64)
    repeats[order] = np.arange(len(hashes)) - np.searchsorted(hashes[order], hashes[order])
    return hashes + _MIXER * repeats


def _hash_for_splits(
    conversion: Conversion, stored: Rows, records: _Places, hashes: Hashes
) -> None:
    """Fill in those of the new files, and of the stored ones that the dataset has not noted."""
    is_unknown = (records != NONE) & (stored["file"][records] == 0)
    asked = np.flatnonzero((records == NONE) | is_unknown).astype(np.uint32)
    hashes[asked] = hash_entries(conversion, asked)
    stored["file"][records[is_unknown]] = hashes[is_unknown]


def _find_moved(
    conversion: Conversion, stored: Rows, ours: Hashes, records: _Places, hashes: Hashes
) -> _Places:
    """Give a new file the record that has gone, if they have the same name and the same bytes.

    The result also has the guesses: records whose bytes are unknown, where no other has the name.
    """
    theirs, files = stored["keys"][:, _ALONE], stored["file"]
    gone = _unmatched(records, len(stored))
    known, unknown = gone[files[gone] != 0], gone[files[gone] == 0]
    new = np.flatnonzero((records == NONE) & np.isin(ours, theirs[known]))
    if len(asked := new[hashes[new] == 0].astype(np.uint32)):
        hashes[asked] = hash_entries(conversion, asked)
    found = _places(ours[new] + hashes[new], theirs[known] + files[known])
    records[new[found != NONE]] = known[found[found != NONE]]
    new, unknown = _alone(np.flatnonzero(records == NONE), ours), _alone(unknown, theirs)
    found, alike = _places(ours[new], theirs[unknown]), records.copy()
    alike[new[found != NONE]] = unknown[found[found != NONE]]
    return alike


def _unmatched(records: _Places, count: int) -> NDArray[np.intp]:
    has_entry = np.zeros(count, np.bool_)
    has_entry[records[records != NONE]] = True
    return np.flatnonzero(~has_entry)


def _alone(indices: NDArray[np.intp], keys: Hashes) -> NDArray[np.intp]:
    _, firsts, counts = np.unique(keys[indices], return_index=True, return_counts=True)
    return np.array(indices[firsts[counts == 1]])


def _splits(
    conversion: Conversion, names: list[str | None], stored: Rows, records: _Places
) -> NDArray[np.uint16]:
    (settings, entries, _), has_record = conversion, records != NONE
    sharding = settings.sharding
    if not sharding.split:
        return np.zeros(len(entries), np.uint16)
    own = list(sharding.split)
    kept = np.array([own.index(name) if name in own else FREE for name in names], np.int16)
    kept = np.where(has_record, kept[stored["split"][records]], FREE).astype(np.int16)
    numbers = np.array(list(map(names.index, own)), np.uint16)
    splits = numbers[assign_splits(sharding, entries, kept)]
    return np.where(has_record, stored["split"][records], splits)


def _changed(
    entries: Entries, labels: NDArray[np.int64], old: Manifest, stored: Rows, records: _Places
) -> Indices:
    """A transform may have changed any label, and a crop may have dropped boxes."""
    is_vague = (old.settings or {}).get("transform") or (old.boxes or {}).get("dropped")
    is_sound = ~entries.faults.mask if entries.faults else True
    known = np.flatnonzero((records != NONE) & is_sound).astype(np.uint32)
    if not entries.label or is_vague:
        return known[:0]
    return known.compress(labels[known] != stored["label"][records[known]])


def _copies(
    hashes: Hashes, splits: NDArray[np.uint16], records: _Places, stored: Rows
) -> dict[int, int]:
    """A stored file stays in its split. Of new ones that are alike, the last split's stay."""
    new = np.flatnonzero((records == NONE) & (hashes != 0))
    by_split = new[np.argsort(splits[new], kind="stable")]
    homes = dict(zip(hashes[by_split].tolist(), splits[by_split].tolist(), strict=True))
    homes |= index.splits_of_files(stored, hashes[new])
    return {at: home for at in new.tolist() if (home := homes[hashes.item(at)]) != splits[at]}
