"""A dataset's records by their positions, whatever its format and its shards."""

import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from convert import fields, formats, text
from convert.dataset import declared, layout, unpacked
from convert.dataset.find import DatasetInfo, find, unreadable
from convert.entries import NO_VALUE
from convert.errors import BadImageError, ConvertError, ignoring_damage
from convert.fields import Text
from convert.formats import cells, manifest
from convert.formats.base import Reader
from convert.formats.manifest import Store
from convert.formats.record import Image, Labels
from convert.paths import PathLike, is_url
from convert.storage.pinned import replaced
from convert.system import resources
from convert.system.threads import in_parallel

T = TypeVar("T")
RELEASE_EVERY = 512
PROBED = 256  # The records that are read where a sample is enough.
_MAX_OPEN = 96
_FILES_PER_READER = 8
_MAX_CACHING = 2  # Each holds a group of records in memory.
_locks: dict[int, threading.Lock] = {}
"""By process id, since a fork may copy a lock that another thread holds."""


class RecordError(ConvertError):
    """One record cannot be read. The others may be sound."""

    cause: str


class Records:
    """Every record by its position, as it is stored. Stores are opened as they are needed.

    Safe to pickle, to fork and to share between threads.
    """

    def __init__(self, info: DatasetInfo, skims: bool = False) -> None:
        self.info, self.skims = info, skims
        info.warn()
        self._readers: dict[int, Reader] = {}
        self._format = formats.get(info.format.name)
        self._open: dict[int, Reader] = {}
        """The readers that may hold files or memory, the oldest first."""
        self._most_open = _most_open(info)
        self._unlabelled = not info.is_labelled
        if is_url(info.folder) and not (info.manifest or info.in_order):
            self.prepare()  # Each must be opened to count its records.
        counts = [
            len(self.reader(number)) if store.written is None else store.written
            for number, store in enumerate(info.stores)
        ]
        self._starts = [0, *accumulate(counts)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_open": {}, "_most_open": _most_open(state["info"])}

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def has_known_fields(self) -> bool:
        """From the manifest, or because the format has no place for other fields."""
        return bool(self.info.manifest) or not self._format.holds(Text())

    @cached_property
    def declared_classes(self) -> dict[int, str]:
        """Those that another program has listed in a file beside its shards."""
        if self.info.manifest or not self.info.format.recognizer:
            return {}
        return declared.classes(layout.folders_above(self.info.stores[0].path))

    @property
    def splits(self) -> dict[str, range]:
        names = (name for name, _ in groupby(store.split for store in self.info.stores))
        return {name: own for name, own in zip(names, self.split_ranges(), strict=True) if name}

    def store_ranges(self) -> list[range]:
        return list(map(range, self._starts, self._starts[1:]))

    def split_ranges(self) -> list[range]:
        """The positions of each split's records, and of those that belong to none."""
        runs = groupby(enumerate(self.info.stores), lambda pair: pair[1].split)
        starts = [self._starts[next(run)[0]] for _, run in runs]
        return list(map(range, starts, [*starts[1:], len(self)]))

    def store_at(self, index: int) -> Store:
        return self.info.stores[bisect_right(self._starts, index) - 1]

    def stores_of(self, indices: NDArray[np.uint32]) -> list[Store]:
        numbers = np.unique(np.searchsorted(self._starts, indices, "right")) - 1
        return [self.info.stores[number] for number in numbers.tolist()]

    def prepare(self) -> "Records":
        """Open every store now, so that damage shows early and forks inherit the indexes."""
        first, *others = range(len(self.info.stores))
        self.reader(first)  # The others may share what it has read.
        list((in_parallel if is_url(self.info.folder) else map)(self.reader, others))
        if self.info.manifest and manifest.read(self.info.folder) != self.info.manifest:
            raise replaced(self.info.path)
        return self

    def release(self, close: bool = False) -> None:
        """Unmap the pages, whose page tables alone would take gigabytes in a large dataset."""
        for reader in list(self._open.values()):
            reader.release(close)

    def close(self) -> None:
        self.release(close=True)

    def labels(self, index: int) -> Labels:
        """Its label is its shard's own number. A `Numbering` gives that of the whole dataset."""
        found = self.read(index, lambda reader, at: reader.labels(at))
        if self._unlabelled:  # A Datum has a label even so.
            return found._replace(label=None)
        if found.rects and (names := self._box_names):
            rects = (rect._replace(label=names.get(rect.label, rect.label)) for rect in found.rects)
            return found._replace(rects=tuple(rects))
        return found

    def sound_labels(self, index: int) -> Labels | None:
        """For a pass over many records. None if this one is damaged."""
        if index % RELEASE_EVERY == 0:
            self.release()
        try:
            return self.labels(index)
        except RecordError:
            return None

    def all_labels(self) -> Iterator[Labels]:
        for index in range(len(self)):
            yield self.labels(index)
            if index % RELEASE_EVERY == 0:
                self.release()

    def first_label(self, positions: range) -> Labels | None:
        """The labels of the first of these records that has any."""
        for found in filter(None, map(self.sound_labels, positions)):
            if (found.label, found.class_name) != (None, None) or found.values or found.rects:
                return found
        return None

    def is_gray(self) -> bool:
        """Whether every image has one channel.

        Without a manifest, this reads up to the first that has more. Raw records are all of one
        kind, so a sample of those is enough.
        """
        if (content := self.info.manifest) and content.shape:
            return content.shape["channels"][1] == 1
        index, seen = 0, False
        while index < len(self):
            step = 1
            with ignoring_damage(ValueError, BadImageError):
                if (image := self.image(index)).shape()[0] != 1:
                    return False
                seen, step = True, 1 if image.pixels is None else len(self) // PROBED + 1
            if (index := index + step) % RELEASE_EVERY == 0:
                self.release()
        return seen

    def image(self, index: int) -> Image:
        return self.read(index, lambda reader, at: reader.image(at))

    def attachment(self, index: int, title: str) -> bytes | None:
        return self.read(index, lambda reader, at: reader.attachment(at, title))

    def files_of(self, index: int) -> dict[str, bytes | None]:
        """A record's other images and its binary fields."""
        if content := self.info.manifest:
            others = content.schema.others.items()
            titles = [t for t, own in others if isinstance(own, fields.Image | fields.Bytes)]
        else:
            titles = [t for t, own in self.labels(index).cells.items() if isinstance(own, bytes)]
        return {title: self.attachment(index, title) for title in titles}

    def decoded(self, index: int, title: str, content: bytes | None) -> Any:
        """One of those as training code gets it: a mask's values, a pair's R, G, B, or bytes."""
        from convert.decode import masks
        from convert.decode.header import read_header

        known = self.info.manifest.schema[title] if self.info.manifest else None
        try:
            if not (isinstance(known, fields.Image) if known else cells.is_image(content)):
                return content
            if content is None:
                raise ValueError(NO_VALUE)
            if isinstance(known or masks.image_type(title, content), fields.Pair):
                return Image(content).rgb()
            return masks.as_rgb_or_plane(masks.decode(content, read_header(content)))
        except (ValueError, BadImageError) as error:
            raise self.fault(index, f"its {text.show(title)}: {error}") from None

    def rgb(self, index: int) -> NDArray[Any]:
        return self.read(index, lambda reader, at: reader.image(at).rgb())

    def read(self, index: int, method: Callable[[Reader, int], T]) -> T:
        number = bisect_right(self._starts, index) - 1
        if (reader := self._open.get(number)) is None:
            reader = self.reader(number)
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

    def reader(self, number: int) -> Reader:
        if (reader := self._readers.get(number)) is None:
            store = self.info.stores[number]
            try:
                content = self.info.manifest
                if content and not all(map(self._format.holds, content.schema.values())):
                    raise ValueError("its manifest has a field that its format cannot hold")
                reader = unpacked.open_reader(self._format, store, content)
                reader.skims = self.skims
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

    @cached_property
    def _box_names(self) -> dict[str, str]:
        """For boxes that have only their class's number."""
        names = set(self.declared_classes.values())
        return {str(n): name for n, name in self.declared_classes.items() if str(n) not in names}


def _most_open(info: DatasetInfo) -> int:
    """How many readers may stay open. They take at most half of the files that are left."""
    if info.in_order:  # A compressed shard is unpacked before the one before it is freed.
        return _MAX_CACHING if info.format.in_order else 1
    if not info.format.store_files or len(info.stores) == 1:  # Few files stay open then.
        return _MAX_OPEN
    wanted, share = min(len(info.stores), _MAX_OPEN), 2 * _FILES_PER_READER
    return max(1, min(wanted, resources.spare_files(wanted * share) // share))


def open_records(path: PathLike) -> Records:
    return Records(find(path))
