"""What --overwrite keeps of the dataset that it replaces: class numbers, and images' splits."""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from convert import formats
from convert.columns import VectorColumn
from convert.entries import Entries
from convert.errors import ConvertError, ignoring_damage, log
from convert.job import Job
from convert.options import flag
from convert.output.publisher import Publisher
from convert.paths import is_url, stored_location
from convert.plan import FREE, Kept, assign_splits, draws_splits
from convert.run import index
from convert.run.hashing import hash_entries
from convert.run.identity import has_same_root, stored_settings
from convert.run.index import Hashes, Rows
from convert.run.resolve import Conversion, Settings

_SPLIT_OPTIONS = ("split", "seed", "group_column", "split_stable")
_UNCLEAR = -2


class Replaced:
    """The dataset at OUT. Nothing is kept of it unless it holds images of the job's source."""

    def __init__(self, job: Job, out: Publisher) -> None:
        self._out, self._content = out, out.published
        self._settings = self._content.settings or {}
        self._same_root = has_same_root(self._settings, stored_location(job.root))
        self._has_list = job.list_file is not None

    @classmethod
    def find(cls, job: Job, out: Publisher) -> Self | None:
        if job.overwrite and out.has_dataset():
            with ignoring_damage():  # Damaged output may be overwritten too.
                return cls(job, out)
        return None

    def numbered(self, entries: Entries) -> Entries:
        """With the old classes' numbers, even those of classes that have gone."""
        old = self._content.classes
        if (new := renumbered(entries, old)) is entries:
            return entries
        if new.fingerprint() != self._content.source:
            shared = len(set(old) & set(entries.classes))
            # A bucket's shards are not downloaded only for this.
            is_remote = is_url(self._out.dataset)
            if shared and (rows := self._saved if is_remote else self._rows) is not None:
                is_same = self._is_of_source(rows, index.keys_of(entries))
            else:
                is_same = self._same_root and 2 * shared > len(old)
            if not is_same:
                return entries
        log.info(f"The classes keep the numbers that they have in {self._out.shown}.")
        return new

    def splits(self, conversion: Conversion) -> Kept | None:
        """The split that each entry has in the old dataset."""
        settings, entries, _ = conversion
        if not (draws_splits(settings.sharding, entries) and self._content.splits):
            return None
        shown, same_list = self._out.shown, entries.fingerprint() == self._content.source
        if changed := self._changed_option(settings):
            if self._same_root or same_list:
                log.warning(
                    f"{flag(changed)} has changed, so the splits of {shown} are drawn again. A "
                    "model that was trained on the old splits cannot be judged on the new ones."
                )
            return None
        if self._content.defaults_of and same_list:  # Then they followed from the list alone.
            as_then = settings.sharding._replace(split_stable=self._settings["split_stable"])
            if (rows := self._rows) is None:
                return assign_splits(as_then, entries).astype(np.int16)
        elif (rows := self._rows) is None:
            by_listed_name = self._settings["split_stable"] and self._has_list
            if self._same_root and not (entries.groups or by_listed_name):
                raise self._unknown(settings, f"{shown} does not say which images its splits hold")
            return None
        kept = self._matched(rows, conversion)
        if kept is not None:
            log.info(f"{(kept != FREE).sum():,} of the images keep their splits in {shown}.")
        return kept

    def _matched(self, rows: Rows, conversion: Conversion) -> Kept | None:
        settings, entries, _ = conversion
        keys = index.keys_of(entries)
        kept, is_same = _by_name(rows, keys), self._is_of_source(rows, keys)
        # If all class folders have new names, then no whole name is left.
        may_be_renamed = self._same_root and not self._has_list
        if not (is_same or (may_be_renamed and 2 * (kept != FREE).sum() > len(rows))):
            return None
        unclear = kept == _UNCLEAR
        if not rows["file"].any():
            if is_same and unclear.any():
                name = entries.describe(int(unclear.argmax()))
                raise self._unknown(settings, f"{name} may be any of several images that have gone")
            return None if unclear.any() else kept
        # Where names do not settle it, the held-out files are known by their bytes.
        asked = np.flatnonzero(unclear if is_same else kept != FREE).astype(np.uint32)
        if len(asked):
            hashes = hash_entries(conversion, asked)
            homes = index.splits_of_files(rows, hashes)
            if not (is_same or homes):
                return None
            kept[unclear] = 0
            known = np.isin(hashes, np.array(list(homes), np.uint64))
            kept[asked[known]] = [homes[own] for own in hashes[known].tolist()]
        return kept

    def _is_of_source(self, rows: Rows, keys: Hashes) -> bool:
        """Under another ROOT, a few names such as cat/0.jpg may be alike by chance."""
        shared = int(np.isin(rows["keys"][:, 0], keys[:, 0]).sum())
        return shared > (0 if self._same_root else min(len(rows), len(keys)) / 2)

    def _changed_option(self, settings: Settings) -> str | None:
        before, now = self._settings, stored_settings(settings)
        # An older release's plain --split was not stable, and groups always are.
        was_default = self._content.defaults_of and not before.get("split_stable")
        options = _SPLIT_OPTIONS[: -1 if was_default or now["group_column"] is not None else None]
        return next((name for name in options if before.get(name) != now.get(name)), None)

    def _unknown(self, settings: Settings, cause: str) -> ConvertError:
        return ConvertError(
            f"{cause}, so --overwrite could move images to another split. To draw the splits "
            f"again, add --seed {(settings.sharding.seed + 1) % 2**32}, or remove "
            f"{self._out.shown}."
        )

    @cached_property
    def _saved(self) -> Rows | None:
        return index.saved(self._out)

    @cached_property
    def _rows(self) -> Rows | None:
        """None if there is no index, and the records have no names or cannot be read."""
        if self._saved is not None or not formats.get(self._content.format).keeps_names:
            return self._saved
        with ignoring_damage():
            rows = index.of_records(self._out)
            return None if (rows["keys"] == index.name_keys([[b""]])).all() else rows
        return None


def renumbered(entries: Entries, first: Sequence[str]) -> Entries:
    """These classes come first, and then its others. Declared classes stay as they are."""
    label, classes = entries.label, tuple(dict.fromkeys((*first, *entries.classes)))
    is_declared = not entries.classes_inferred or isinstance(label, VectorColumn)
    if not label or is_declared or classes == entries.classes:
        return entries
    return replace(entries, label=label.numbered_as(classes))


def kept_as_text(kept: Kept) -> str:
    """For job.json, since the old dataset may have gone by the time of a resume."""
    return base64.b64encode(zlib.compress(kept.astype("<i2").data)).decode()


def kept_from_text(stored: str) -> Kept:
    return np.frombuffer(zlib.decompress(base64.b64decode(stored)), "<i2")


def _by_name(rows: Rows, keys: Hashes) -> Kept:
    """A new name takes the split of an old one that has gone, and differs only in its folders."""
    kept, left, splits = np.full(len(keys), FREE, np.int16), np.arange(len(rows)), rows["split"]
    for level, (old, new) in enumerate(zip(rows["keys"].T, keys.T, strict=True)):
        left, asked = left[np.lexsort((splits[left], old[left]))], np.flatnonzero(kept < 0)
        start, stop = (np.searchsorted(old[left], new[asked], side) for side in ("left", "right"))
        found = start < stop
        first, last = (splits[left[at[found]]].astype(np.int16) for at in (start, stop - 1))
        kept[asked[found]] = np.where((first == last) | (level == 0), last, _UNCLEAR)
        left = left[~np.isin(old[left], new[asked])]
    return kept
