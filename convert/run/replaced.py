"""What --overwrite keeps of the dataset that it replaces: class numbers, and images' splits."""

import base64
import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from convert import formats, validate
from convert.columns import VectorColumn
from convert.dataset import remote
from convert.dataset.find import DatasetInfo, find
from convert.dataset.records import Records
from convert.entries import Entries
from convert.errors import ConvertError, log
from convert.formats import manifest
from convert.formats.manifest import Store
from convert.job import Job
from convert.names import plain_names
from convert.options import flag
from convert.output import state
from convert.output.remote_workspace import RemoteWorkspace
from convert.output.workspace import Workspace
from convert.paths import stored_location
from convert.plan import FREE, Kept, assign_splits, draws_splits
from convert.run.hashing import hash_entries
from convert.run.identity import has_same_root, stored_settings
from convert.run.resolve import Conversion, Settings

_SPLIT_OPTIONS = ("split", "seed", "group_column", "split_stable")
_NAMES_AT_ONCE = 1 << 16
_UNCLEAR = -2
_RECORD_SHAPE = validate.fields({"splits_version": lambda v: v == 1, "images": validate.count})


class SplitRecord(NamedTuple):
    """splits.bin: the split that each image was given, by its place among the dataset's.

    It has hashes only, and serves formats that keep no names, and datasets that are slow to read.
    """

    keys: NDArray[np.uint64]
    """As `name_keys` gives them."""
    splits: NDArray[np.uint16]
    files: NDArray[np.uint64] | None = None
    """Two rows: the sorted hashes of the records' files, and the last split that has each. A
    hash of 0 says that some are not known."""

    def encode(self) -> list[bytes]:
        assert self.files is not None
        arrays = (self.keys, "<u8"), (self.splits, "<u2"), (self.files, "<u8")
        tail = b"".join(np.ascontiguousarray(array, kind).ravel().data for array, kind in arrays)
        return [state.head({"splits_version": 1, "images": len(self.splits)}, tail), tail]

    @classmethod
    def decode(cls, content: bytes) -> Self:
        """Raises ConvertError."""
        fields, tail = state.parse(content, Path(manifest.SPLITS), _RECORD_SHAPE, "")
        images = fields["images"]
        return cls(
            np.frombuffer(tail, "<u8", 3 * images).reshape(3, -1),
            np.frombuffer(tail, "<u2", images, 24 * images),
            np.frombuffer(tail[26 * images :], "<u8").reshape(2, -1),
        )


class Replaced:
    """The dataset at OUT. Nothing is kept of it unless it holds images of the job's source."""

    def __init__(self, job: Job, workspace: Workspace) -> None:
        self._workspace, self._content = workspace, workspace.published
        self._settings = self._content.settings or {}
        self._same_root = has_same_root(self._settings, stored_location(job.root))
        self._has_list = job.list_file is not None

    @classmethod
    def find(cls, job: Job, workspace: Workspace) -> Self | None:
        if job.overwrite and workspace.has_dataset():
            with contextlib.suppress(ConvertError):  # Damaged output may be overwritten too.
                return cls(job, workspace)
        return None

    def numbered(self, entries: Entries) -> Entries:
        """With the old classes' numbers, even those of classes that have gone."""
        old = self._content.classes
        if (new := renumbered(entries, old)) is entries:
            return entries
        if new.fingerprint() != self._content.source:
            shared = len(set(old) & set(entries.classes))
            # A bucket's shards are not downloaded only for this.
            is_remote = isinstance(self._workspace, RemoteWorkspace)
            if shared and (record := self._saved or (None if is_remote else self._from_records)):
                is_same = self._is_of_source(record, keys_of(entries))
            else:
                is_same = self._same_root and 2 * shared > len(old)
            if not is_same:
                return entries
        log.info(f"The classes keep the numbers that they have in {self._workspace.shown}.")
        return new

    def splits(self, conversion: Conversion) -> Kept | None:
        """The split that each entry has in the old dataset."""
        settings, entries, _ = conversion
        if not (draws_splits(settings.sharding, entries) and self._content.splits):
            return None
        shown, same_list = self._workspace.shown, entries.fingerprint() == self._content.source
        if changed := self._changed_option(settings):
            if self._same_root or same_list:
                log.warning(
                    f"{flag(changed)} has changed, so the splits of {shown} are drawn again. A "
                    "model that was trained on the old splits cannot be judged on the new ones."
                )
            return None
        if self._content.defaults_of and same_list:  # Then they followed from the list alone.
            as_then = settings.sharding._replace(split_stable=self._settings["split_stable"])
            if not (record := self._from_records):
                return assign_splits(as_then, entries).astype(np.int16)
        elif not (record := self._saved or self._from_records):
            by_listed_name = self._settings["split_stable"] and self._has_list
            if self._same_root and not (entries.groups or by_listed_name):
                raise self._unknown(settings, f"{shown} does not say which images its splits hold")
            return None
        kept = self._matched(record, conversion)
        if kept is not None:
            log.info(f"{(kept != FREE).sum():,} of the images keep their splits in {shown}.")
        return kept

    def _matched(self, record: SplitRecord, conversion: Conversion) -> Kept | None:
        settings, entries, _ = conversion
        keys = keys_of(entries)
        kept, is_same = _by_name(record, keys), self._is_of_source(record, keys)
        # If all class folders have new names, then no whole name is left.
        may_be_renamed = self._same_root and not self._has_list
        if not (is_same or (may_be_renamed and 2 * (kept != FREE).sum() > len(record.splits))):
            return None
        unclear = kept == _UNCLEAR
        if record.files is None:
            if is_same and unclear.any():
                name = entries.describe(int(unclear.argmax()))
                raise self._unknown(settings, f"{name} may be any of several images that have gone")
            return None if unclear.any() else kept
        # Where names do not settle it, the held-out files are known by their bytes.
        asked = np.flatnonzero(unclear if is_same else kept != FREE).astype(np.uint32)
        if len(asked):
            hashes = hash_entries(conversion, asked)
            known = np.isin(hashes, record.files[0])
            if not (is_same or known.any()):
                return None
            kept[unclear] = 0
            kept[asked[known]] = record.files[1, np.searchsorted(record.files[0], hashes[known])]
        return kept

    def _is_of_source(self, record: SplitRecord, keys: NDArray[np.uint64]) -> bool:
        """Under another ROOT, a few names such as cat/0.jpg may be alike by chance."""
        shared = int(np.isin(record.keys[0], keys[0]).sum())
        return shared > (0 if self._same_root else min(len(record.splits), keys.shape[1]) / 2)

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
            f"{self._workspace.shown}."
        )

    @cached_property
    def _saved(self) -> SplitRecord | None:
        return saved_splits(self._workspace)

    @cached_property
    def _from_records(self) -> SplitRecord | None:
        """None if the records have no names, or cannot be read."""
        if not formats.get(self._content.format).keeps_names:
            return None
        names, keys, splits = list(self._content.splits or ()), [], []
        try:
            for info in published_parts(self._workspace):
                with contextlib.closing(Records(info)) as records:
                    if len(records) and not records.labels(0).name:
                        return None
                    keys.append(name_keys(_name_batches(records)))
                    splits.append(np.zeros(len(records), np.uint16))
                    for split, own in records.splits.items():
                        splits[-1][own.start : own.stop] = names.index(split)
        except ConvertError:
            return None
        return SplitRecord(np.concatenate(keys, axis=1), np.concatenate(splits))


def saved_splits(workspace: Workspace) -> SplitRecord | None:
    with contextlib.suppress(ConvertError, OSError):
        if manifest.SPLITS in workspace.published.side_files:
            return SplitRecord.decode(workspace.read_published(manifest.SPLITS))
    return None


def published_parts(
    workspace: Workspace, is_wanted: Callable[[Store], bool] = lambda _: True
) -> Iterator[DatasetInfo]:
    """The stores at OUT, in order. A bucket's are downloaded a few at a time."""
    if not isinstance(workspace, RemoteWorkspace):
        info = find(workspace.out)
        yield replace(info, stores=list(filter(is_wanted, info.stores)))
        return
    with remote.opened(workspace.target) as dataset:
        dataset.info = replace(dataset.info, stores=list(filter(is_wanted, dataset.info.stores)))
        dataset.fetch_side_files(every=True)
        yield from dataset.parts(readable=True)


def renumbered(entries: Entries, first: Sequence[str]) -> Entries:
    """These classes come first, and then its others. Declared classes stay as they are."""
    label, own = entries.label, entries.classes
    numbers = {name: number for number, name in enumerate(dict.fromkeys((*first, *own)))}
    is_declared = not entries.classes_inferred or isinstance(label, VectorColumn)
    if not label or is_declared or tuple(numbers) == own:
        return entries
    table = np.array([*map(numbers.get, own), -1], np.int32)
    return replace(entries, label=label.renumbered(table, list(numbers)))


def kept_as_text(kept: Kept) -> str:
    """For job.json, since the old dataset may have gone by the time of a resume."""
    return base64.b64encode(zlib.compress(kept.astype("<i2").data)).decode()


def kept_from_text(stored: str) -> Kept:
    return np.frombuffer(zlib.decompress(base64.b64decode(stored)), "<i2")


def keys_of(entries: Entries) -> NDArray[np.uint64]:
    return name_keys(names for _, names in entries.name_batches())


def name_keys(batches: Iterable[list[bytes]]) -> NDArray[np.uint64]:
    """Three rows of hashes: of each name, of it without its top folder, and without any folder."""
    parts = [np.empty((3, 0), np.uint64)]
    for names in map(plain_names, batches):
        below = [name[name.find(b"/") + 1 :] for name in names]
        alone = [name[name.rfind(b"/") + 1 :] for name in names]
        rows = (map(xxh3_64_intdigest, row) for row in (names, below, alone))
        parts.append(np.array([np.fromiter(row, np.uint64) for row in rows]))
    return np.concatenate(parts, axis=1)


def _name_batches(records: Records) -> Iterator[list[bytes]]:
    names = (labels.name for labels in records.all_labels())
    while batch := list(islice(names, _NAMES_AT_ONCE)):
        yield batch


def _by_name(record: SplitRecord, keys: NDArray[np.uint64]) -> Kept:
    """A new name takes the split of an old one that has gone, and differs only in its folders."""
    kept, left = np.full(keys.shape[1], FREE, np.int16), np.arange(len(record.splits))
    for level, (old, new) in enumerate(zip(record.keys, keys, strict=True)):
        left, asked = left[np.lexsort((record.splits[left], old[left]))], np.flatnonzero(kept < 0)
        start, stop = (np.searchsorted(old[left], new[asked], side) for side in ("left", "right"))
        found = start < stop
        first, last = (record.splits[left[at[found]]].astype(np.int16) for at in (start, stop - 1))
        kept[asked[found]] = np.where((first == last) | (level == 0), last, _UNCLEAR)
        left = left[~np.isin(old[left], new[asked])]
    return kept
