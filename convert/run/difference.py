"""How a source differs from the dataset that was made of it."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from convert import text
from convert.columns import Indices
from convert.dataset.records import Records
from convert.entries import Entries
from convert.fields import Boxes, Class, Label
from convert.formats.manifest import Manifest
from convert.formats.record import Labels
from convert.output.workspace import Workspace
from convert.plan import FREE, assign_splits, listed_splits
from convert.run.hashing import hash_entries
from convert.run.replaced import name_keys, published_parts, saved_splits
from convert.run.resolve import Conversion

NONE = -1
_AT_ONCE = 1 << 14
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_Hashes = NDArray[np.uint64]


class Stored(NamedTuple):
    """The dataset's records, in order."""

    keys: _Hashes
    """Of their names, as `name_keys` gives them."""
    labels: NDArray[np.int64]
    """A class, or a hash of any other label."""
    splits: NDArray[np.uint16]


class Difference(NamedTuple):
    """Each array has an item for each of the source's entries, unless it says otherwise."""

    stored: Stored
    split_names: list[str | None]
    """The dataset's, and then any new ones."""
    splits: NDArray[np.uint16]
    records: NDArray[np.int64]
    """The position of its record, or NONE."""
    changed: Indices
    """The entries whose record has another label."""
    copies: dict[int, int]
    """The new entries whose file another split has, each with that split."""
    files: _Hashes
    """As `SplitRecord.files`, of the stored records."""

    @property
    def gone(self) -> NDArray[np.intp]:
        """The positions of the records whose images have left the source."""
        return _unmatched(self.records, len(self.stored.splits))


def compare(conversion: Conversion, workspace: Workspace, has_folders: bool) -> Difference:
    """Where a source `has_folders` for its classes, a new label is also a new name."""
    (settings, entries, _), old = conversion, workspace.published
    every = [*(old.splits or ()), *(settings.sharding.split or ())]
    names: list[str | None] = [*dict.fromkeys(every)] or [None]
    stored = _read(workspace, old, names)
    keys = name_keys(_as_text(batch) for _, batch in entries.name_batches())
    ours, theirs = keys[0], stored.keys[0]
    if entries.unit == "record" and entries.folds:  # Each split of a dataset may have its 0.png.
        own, listed = listed_splits(entries, entries.folds)
        ours = ours + np.array(list(map(names.index, own)), np.uint64)[listed]
        theirs = theirs + stored.splits
    records = _places(_with_repeats_apart(ours), _with_repeats_apart(theirs))
    files, hashes = _file_hashes(conversion, workspace, stored, records, len(names))
    alike = _with_moved(records, keys[2], stored.keys[2], hashes, files) if has_folders else records
    splits, changed = (
        _splits(conversion, names, stored, alike),
        _changed(entries, old, stored, alike),
    )
    if files[0].all():
        records = alike
    else:  # Only its name says that it has moved, so it is converted unless its label must change.
        records[changed] = alike[changed]
    return Difference(
        stored, names, splits, records, changed, _copies(hashes, splits, records, files), files
    )


def _read(workspace: Workspace, old: Manifest, names: list[str | None]) -> Stored:
    keys, labels, field = [np.empty((3, 0), np.uint64)], list[int](), old.schema.label
    for info in published_parts(workspace):
        with contextlib.closing(Records(info)) as records:
            found = records.all_labels()
            while some := list(islice(found, _AT_ONCE)):
                keys.append(name_keys([_as_text([own.name for own in some])]))
                labels += (_stored_label(field, own) for own in some)
    numbers = np.array([names.index(shard.split) for shard in old.shards], np.uint16)
    splits = np.repeat(numbers, [shard.written for shard in old.shards])
    return Stored(np.concatenate(keys, axis=1), np.array(labels, np.int64), splits)


def _as_text(names: list[bytes]) -> list[bytes]:
    """Most formats store a name in UTF-8."""
    return [name if name.isascii() else text.utf8(name).encode() for name in names]


def _stored_label(field: Label | None, found: Labels) -> int:
    if isinstance(field, Boxes):
        return _hash_of(sorted(field.number_of[rect.label] for rect in found.rects or ()))
    return _hash_of(found.values) if found.values else found.label or 0


def _hash_of(numbers: Sequence[float]) -> int:
    return xxh3_64_intdigest(np.array(numbers, np.float32).data) >> 1


def _with_repeats_apart(hashes: _Hashes) -> _Hashes:
    """A list may name an image twice, and then needs two records of it."""
    order = np.argsort(hashes, kind="stable")
    repeats = np.empty(len(hashes), np.uint64)
    repeats[order] = np.arange(len(hashes)) - np.searchsorted(hashes[order], hashes[order])
    return hashes + _MIXER * repeats


def _places(wanted: _Hashes, among: _Hashes) -> NDArray[np.int64]:
    if not len(among):
        return np.full(len(wanted), NONE)
    order = np.argsort(among)
    found = order[np.searchsorted(among[order], wanted).clip(max=len(among) - 1)]
    return np.where(among[found] == wanted, found, NONE)


def _file_hashes(
    conversion: Conversion,
    workspace: Workspace,
    stored: Stored,
    records: NDArray[np.int64],
    splits: int,
) -> tuple[_Hashes, _Hashes]:
    """The stored files' as a table, and those of the new entries. Only splits need them.

    If the dataset has not noted all of its own, the source's files are read for them.
    """
    saved, is_new = saved_splits(workspace), records == NONE
    files = np.zeros((2, 1), np.uint64) if saved is None or saved.files is None else saved.files
    hashes, is_complete = np.zeros(len(records), np.uint64), files[0].all()
    if splits < 2 or not is_new.any():
        return files, hashes
    asked = np.flatnonzero(is_new | (not is_complete)).astype(np.uint32)
    hashes[asked] = hash_entries(conversion, asked)
    if not is_complete:
        more = np.array([hashes[~is_new], stored.splits[records[~is_new]]], np.uint64)
        files = np.concatenate([files[:, files[0] != 0], more], axis=1)
        if np.count_nonzero(~is_new) < len(stored.splits):
            files = np.concatenate([files, np.zeros((2, 1), np.uint64)], axis=1)
    return files, hashes


def _with_moved(
    records: NDArray[np.int64], ours: _Hashes, theirs: _Hashes, hashes: _Hashes, files: _Hashes
) -> NDArray[np.int64]:
    """A new file is a record's that has gone if only the two have that name, and its bytes are
    not known to differ."""
    new = _alone(np.flatnonzero(records == NONE), ours)
    gone = _alone(_unmatched(records, len(theirs)), theirs)
    if files[0].all():
        new = new[np.isin(hashes[new], files[0])]
    found, alike = _places(ours[new], theirs[gone]), records.copy()
    alike[new[found != NONE]] = gone[found[found != NONE]]
    return alike


def _unmatched(records: NDArray[np.int64], count: int) -> NDArray[np.intp]:
    has_entry = np.zeros(count, np.bool_)
    has_entry[records[records != NONE]] = True
    return np.flatnonzero(~has_entry)


def _alone(indices: NDArray[np.intp], keys: _Hashes) -> NDArray[np.intp]:
    _, firsts, counts = np.unique(keys[indices], return_index=True, return_counts=True)
    return np.array(indices[firsts[counts == 1]])


def _splits(
    conversion: Conversion, names: list[str | None], stored: Stored, records: NDArray[np.int64]
) -> NDArray[np.uint16]:
    (settings, entries, _), has_record = conversion, records != NONE
    sharding = settings.sharding
    if not sharding.split:
        return np.zeros(len(entries), np.uint16)
    own = list(sharding.split)
    kept = np.array([own.index(name) if name in own else FREE for name in names], np.int16)
    kept = np.where(has_record, kept[stored.splits[records]], FREE).astype(np.int16)
    numbers = np.array(list(map(names.index, own)), np.uint16)
    splits = numbers[assign_splits(sharding, entries, kept)]
    return np.where(has_record, stored.splits[records], splits)


def _changed(
    entries: Entries, old: Manifest, stored: Stored, records: NDArray[np.int64]
) -> Indices:
    """A transform may have changed any label, and a crop may have dropped boxes."""
    is_vague = (old.settings or {}).get("transform") or (old.boxes or {}).get("dropped")
    is_sound = ~entries.faults.mask if entries.faults else True
    known = np.flatnonzero((records != NONE) & is_sound).astype(np.uint32)
    if not entries.label or is_vague:
        return known[:0]
    if isinstance(entries.label.field, Class):
        labels = entries.main_classes[known]
    else:
        labels = np.fromiter(_listed_labels(entries, known), np.int64)
    return known.compress(labels != stored.labels[records[known]])


def _listed_labels(entries: Entries, indices: Indices) -> Iterator[int]:
    assert entries.label
    field = entries.label.field
    for start in range(0, len(indices), _AT_ONCE):
        for value in entries.label.values(indices[start : start + _AT_ONCE]):
            if isinstance(field, Boxes):
                yield _stored_label(field, Labels(b"", rects=value.rects))
            else:
                yield _hash_of(field.numbers(value))


def _copies(
    hashes: _Hashes, splits: NDArray[np.uint16], records: NDArray[np.int64], files: _Hashes
) -> dict[int, int]:
    """A stored file stays in its split. Of new ones that are alike, the last split's stay."""
    new = np.flatnonzero((records == NONE) & (hashes != 0))
    by_split = new[np.argsort(splits[new], kind="stable")]
    homes = dict(zip(hashes[by_split].tolist(), splits[by_split].tolist(), strict=True))
    homes |= dict(files[:, np.isin(files[0], hashes[new])].T.tolist())
    return {at: home for at in new.tolist() if (home := homes[hashes.item(at)]) != splits[at]}
