"""A dataset as one sequence of images and labels, whatever its format and its shards."""

import contextlib
import operator
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import NDArray

from convert import formats, text
from convert.dataset import foreign
from convert.dataset.classes import UNLABELLED, ClassSurvey, Numbering
from convert.dataset.declared import declared_classes
from convert.dataset.find import DatasetInfo, find, find_split, unreadable
from convert.entries import NO_LABEL
from convert.errors import BadImageError, ConvertError, explained
from convert.fields import Scalar, Text
from convert.formats import manifest
from convert.formats.base import Reader
from convert.formats.manifest import Store
from convert.formats.record import Image, Labels, target
from convert.paths import PathLike
from convert.system import resources
from convert.system.pinned_file import replaced

T = TypeVar("T")
_Transform = Callable[[Any], Any]
RELEASE_EVERY = 512
_MAX_OPEN = 96
_FILES_PER_READER = 8
_MAX_CACHING = 2  # Each holds a group of records in memory.
_RECORDS_PROBED, _SHARDS_PROBED = 256, 2
_locks: dict[int, threading.Lock] = {}
"""By process id, since a fork may copy one that another thread holds."""


class RecordError(ConvertError):
    """One record cannot be read. The others may be sound."""

    cause: str


class Records:
    """Every record by its position, as it is stored. Stores are opened as they are needed.

    Safe to pickle, to fork and to share between threads.
    """

    def __init__(self, info: DatasetInfo, skims: bool = False) -> None:
        self.info, self._skims = info, skims
        self._readers: dict[int, Reader] = {}
        self._format = formats.get(info.format.name)
        self._open: dict[int, Reader] = {}
        """The readers that may hold files or memory, the oldest first."""
        self._most_open = _most_open(info)
        content = info.manifest
        self._unlabelled = not info.is_labelled
        self._numbering = Numbering.of(content.classes, True) if content else None
        counts = [
            len(self._reader(number)) if store.written is None else store.written
            for number, store in enumerate(info.stores)
        ]
        self._starts = [0, *accumulate(counts)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_open": {}, "_most_open": _most_open(state["info"])}

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def classes(self) -> Sequence[str] | None:
        return self.numbering.names or None

    @property
    def numbering(self) -> Numbering:
        """If only the records name their classes, this reads all their labels once."""
        if self._numbering is None:
            survey = self._survey()
            for number, store in enumerate(self.info.stores):
                own = range(self._starts[number], self._starts[number + 1])
                if not self._reader(number).classes:
                    survey.add(store.path, self._first_label(own[:_RECORDS_PROBED]) or Labels(b""))
            if survey.has_named_records:
                self._add_records(survey)
            self._numbering = self._complete(survey)
        return self._numbering

    @property
    def has_known_fields(self) -> bool:
        """From the manifest, or because all of the format's records have the same."""
        return bool(self.info.manifest) or not self._format.holds(Text())

    @property
    def scalars(self) -> Mapping[str, Scalar]:
        return self.info.manifest.schema.scalars if self.info.manifest else {}

    @property
    def image_column(self) -> str:
        return self._reader(0).image_column

    @property
    def splits(self) -> dict[str, range]:
        found: dict[str, range] = {}
        for number, store in enumerate(self.info.stores):
            if store.split:
                start = found[store.split].start if store.split in found else self._starts[number]
                found[store.split] = range(start, self._starts[number + 1])
        return found

    def is_gray(self) -> bool:
        """Whether every image has one channel. Without a manifest, this reads up to the first that
        has more. Raw records are of one kind, so a sample of those tells."""
        if (content := self.info.manifest) and content.shape:
            return content.shape["channels"][1] == 1
        index, seen = 0, False
        while index < len(self):
            step = 1
            with contextlib.suppress(ConvertError):
                channels, is_raw = self.read(index, _channels_and_raw)
                if channels != 1:
                    return False
                seen, step = True, len(self) // _RECORDS_PROBED + 1 if is_raw else 1
            if (index := index + step) % RELEASE_EVERY == 0:
                self.release()
        return seen

    def parts(self) -> list[range]:
        """The positions of each split's records, and of those that belong to none."""
        runs = groupby(enumerate(self.info.stores), lambda pair: pair[1].split)
        starts = [self._starts[next(run)[0]] for _, run in runs]
        return list(map(range, starts, [*starts[1:], len(self)]))

    def stores_of(self, indices: NDArray[np.uint32]) -> list[Store]:
        numbers = np.unique(np.searchsorted(self._starts, indices, "right")) - 1
        return [self.info.stores[number] for number in numbers.tolist()]

    def prepare(self) -> "Records":
        """Open every store now, so that damage shows early and forks inherit the indexes."""
        for number in range(len(self.info.stores)):
            self._reader(number)
        if self.info.manifest and manifest.read(self.info.folder) != self.info.manifest:
            raise replaced(self.info.path)
        return self

    def release(self) -> None:
        """Unmap the pages, whose page tables alone would take gigabytes in a large dataset."""
        for reader in list(self._open.values()):
            reader.release()

    def close(self) -> None:
        for reader in list(self._open.values()):
            reader.release(close=True)

    def labels(self, index: int) -> Labels:
        """Its label is its shard's own number. `numbering` gives that of the whole dataset."""
        found = self.read(index, lambda reader, at: reader.labels(at))
        if self._unlabelled:  # A Datum has a label even so.
            return found._replace(label=None)
        if found.rects and not self.info.manifest and (names := self._box_names):
            rects = (rect._replace(label=names.get(rect.label, rect.label)) for rect in found.rects)
            return found._replace(rects=tuple(rects))
        return found

    def scan(self, among: NDArray[np.uint32] | None = None) -> Iterator[Labels | None]:
        """The labels, with None for a damaged record. After all, `numbering` costs nothing."""
        if among is not None:
            yield from map(self._sound_labels, among.data)
            return
        survey = self._survey() if self._numbering is None else None
        for number, found in self._labels_by_store():
            if survey and found:
                survey.add(number, found)
            yield found
        if survey:
            self._numbering = self._complete(survey)

    def target(self, index: int) -> Any:
        """A record's label as training code gets it."""
        found = self.labels(index)
        if self.info.manifest or found.values or found.rects is not None:
            return target(found)
        if (label := self.numbering.number(found.label, found.class_name)) is not None:
            return label
        examples = self._labelled_parts
        if examples and all(example.rects for example in examples.values()):
            return []
        if any(index in own for own in examples):
            raise self.fault(index, NO_LABEL)
        return UNLABELLED if examples else 0

    def all_labels(self) -> Iterator[Labels]:
        for index in range(len(self)):
            yield self.labels(index)
            if index % RELEASE_EVERY == 0:
                self.release()

    def image(self, index: int) -> Image:
        return self.read(index, lambda reader, at: reader.image(at))

    def rgb(self, index: int) -> NDArray[Any]:
        return self.read(index, lambda reader, at: reader.image(at).rgb())

    def read(self, index: int, method: Callable[[Reader, int], T]) -> T:
        number = bisect_right(self._starts, index) - 1
        if (reader := self._open.get(number)) is None:
            reader = self._reader(number)
        try:
            return method(reader, index - self._starts[number])
        except (ValueError, BadImageError) as error:
            raise self.fault(index, str(error)) from None
        except OSError as error:
            raise unreadable(self.info.stores[number].path, error) from None
        finally:
            if number not in self._open:  # Another thread has closed it, and this read reopened it.
                reader.release(close=True)

    def fault(self, index: int, cause: str) -> RecordError:
        number = bisect_right(self._starts, index) - 1
        where = text.show(self.info.stores[number].path)
        error = RecordError(f"{where}: record {index - self._starts[number]:,}: {cause}.")
        error.cause = cause
        return error

    @cached_property
    def _declared(self) -> dict[int, str]:
        if not self.info.format.recognizer:
            return {}
        return declared_classes(foreign.folders_above(self.info.stores[0].path))

    @cached_property
    def _box_names(self) -> dict[str, str]:
        """For boxes that have only their class's number."""
        names = set(self._declared.values())
        return {str(n): name for n, name in self._declared.items() if str(n) not in names}

    @cached_property
    def _labelled_parts(self) -> dict[range, Labels]:
        """Judged by a sample, as a large set of captions would otherwise be read for nothing."""
        spread = ((own, own[:: len(own) // _RECORDS_PROBED + 1]) for own in self.parts())
        return {own: found for own, sample in spread if (found := self._first_label(sample))}

    def _first_label(self, indices: range) -> Labels | None:
        for index in indices:
            with contextlib.suppress(RecordError):
                found = self.labels(index)
                if (found.label, found.class_name) != (None, None) or found.values or found.rects:
                    return found
        return None

    def _labels_by_store(self) -> Iterator[tuple[int, Labels | None]]:
        for number, own in enumerate(map(range, self._starts, self._starts[1:])):
            for index in own:
                yield number, self._sound_labels(index)
        self.release()

    def _sound_labels(self, index: int) -> Labels | None:
        if index % RELEASE_EVERY == 0:
            self.release()
        try:
            return self.labels(index)
        except RecordError:
            return None

    def _survey(self) -> ClassSurvey:
        survey = ClassSurvey(text.show(self.info.path), self._declared)
        for number in range(len(self.info.stores)):
            survey.add_list(self._reader(number).classes)
        return survey

    def _add_records(self, survey: ClassSurvey) -> None:
        for number, found in self._labels_by_store():
            if found:
                survey.add(self.info.stores[number].path, found)

    def _complete(self, survey: ClassSurvey) -> Numbering:
        """A split is numbered together with the others, even if it is read alone."""
        if not self.info.format.recognizer or not (survey.has_lists or survey.has_named_records):
            return survey.numbering()
        others = foreign.other_splits(self.info.format, self.info.stores)
        splits = [list(own) for _, own in groupby(others, lambda store: store.split)]
        firsts = [store for own in splits for store in own[:_SHARDS_PROBED]]
        for place, store in enumerate(dict.fromkeys([*firsts, *others])):
            # If the first shards of each split agree on the numbers, the rest need not be read.
            if place == len(firsts) and not (survey.has_lists or survey.goes_by_name()):
                break
            try:
                other = Records(replace(self.info, stores=[store]), self._skims)
                other._declared = self._declared
                if classes := other._reader(0).classes:
                    survey.add_list(classes)
                else:
                    other._add_records(survey)
            except ConvertError as error:
                if survey.goes_by_name():
                    raise ConvertError(f"the splits are numbered together, but {error}") from None
        return survey.numbering()

    def _reader(self, number: int) -> Reader:
        if (reader := self._readers.get(number)) is None:
            store = self.info.stores[number]
            try:
                manifest = self.info.manifest
                if manifest and not all(map(self._format.holds, manifest.schema.values())):
                    raise ValueError("its manifest has a field that its format cannot hold")
                reader = self._format.open_reader(store, manifest)
                reader.skims = self._skims
                if store.written not in (None, len(reader)):
                    raise ValueError(f"it holds {len(reader):,} of {store.written:,} records")
            except (ValueError, OSError) as error:
                raise unreadable(store.path, error) from None
            reader = self._readers.setdefault(number, reader)
        with _locks.setdefault(os.getpid(), threading.Lock()):
            self._open[number] = reader
            if len(self._open) > self._most_open:
                self._open.pop(next(iter(self._open))).release(close=True)
        return reader


def _most_open(info: DatasetInfo) -> int:
    """How many readers may stay open. They take at most half of the files that are left."""
    if not info.format.store_files or len(info.stores) == 1:  # The others hold no file open.
        return _MAX_CACHING if info.format.in_order else _MAX_OPEN
    wanted, share = min(len(info.stores), _MAX_OPEN), 2 * _FILES_PER_READER
    return max(1, min(wanted, resources.spare_files(wanted * share) // share))


class Dataset:
    """Pairs of an image and its label. It can go to a PyTorch DataLoader as it is."""

    def __init__(
        self,
        records: Records,
        force_color: bool,
        transform: _Transform | None,
        target_transform: _Transform | None = None,
        pil: bool = False,
    ) -> None:
        self._records, self._pil = records, pil
        self._gray = not (force_color or pil) and records.is_gray()
        self._transform, self._target_transform = transform, target_transform
        self._length = len(records)
        self._classes = records.classes  # Now, so that a DataLoader's workers inherit the numbers.
        self._labels_as_stored = records.has_known_fields

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each label, where the dataset has names."""
        return tuple(self._classes) if self._classes else None

    @property
    def splits(self) -> dict[str, range]:
        """The positions of each split's records. Empty if the dataset has no splits."""
        return self._records.splits

    @cached_property
    def targets(self) -> list[Any]:
        """Each record's label, before `target_transform`. No image is decoded for it."""
        if self._labels_as_stored:
            return [target(labels) for labels in self._records.all_labels()]
        return list(map(self._records.target, range(self._length)))

    @cached_property
    def names(self) -> list[str]:
        """Each record's name as it was listed, or "" if the format keeps none."""
        return [os.fsdecode(labels.name) for labels in self._records.all_labels()]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: SupportsIndex) -> tuple[Any, Any]:
        at = operator.index(index)
        if not -self._length <= at < self._length:
            raise IndexError(f"there is no record {at:,} among {self._length:,}")
        image: Any
        if self._labels_as_stored:
            image, label = self._records.read(at % self._length, _decoded)
        else:
            image = self._records.rgb(at % self._length)
            label = self._records.target(at % self._length)
        if self._gray and image.shape[2] == 3:  # WebP stores gray as colour.
            image = image[:, :, :1].copy()
        elif not self._gray and image.shape[2] == 1:
            image = np.repeat(image, 3, axis=2)
        if self._pil:
            from PIL.Image import fromarray

            image = fromarray(image)
        return (
            image if self._transform is None else self._transform(image),
            label if self._target_transform is None else self._target_transform(label),
        )

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        info = self._records.info
        return f"<Dataset {text.show(info.path)}: {text.count(len(self), 'record')}>"


@explained()
def open_dataset(
    path: PathLike,
    *,
    split: str | None = None,
    force_color: bool = False,
    pil: bool = False,
    transform: _Transform | None = None,
    target_transform: _Transform | None = None,
) -> Dataset:
    """Open a dataset, or one of its splits or shards. Raises ConvertError.

    Of several splits, `split` must name one, or be "all". Images are arrays of height, width and
    channels: R, G, B, or one channel if all are gray and `force_color` is not set. With `pil` they
    are Pillow's RGB images, as torchvision's transforms want them.
    """
    info = find(path) if split is None else find_split(path, split)
    if split is None and len(info.splits) > 1:
        raise ConvertError(
            f"{text.show(path)} has the splits {', '.join(info.splits)}. Give "
            f"split={info.splits[0]!r} for that one, or split='all' to read them as one."
        )
    return Dataset(Records(info).prepare(), force_color, transform, target_transform, pil)


def open_records(path: PathLike) -> Records:
    return Records(find(path))


def _channels_and_raw(reader: Reader, index: int) -> tuple[int, bool]:
    image = reader.image(index)
    return image.shape()[0], image.pixels is not None


def _decoded(reader: Reader, index: int) -> tuple[NDArray[Any], Any]:
    image, label = reader.sample(index)
    return image.rgb(), label
