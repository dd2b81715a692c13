"""A dataset as one sequence of images and labels, whatever its format and its shards."""

import operator
import os
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import NDArray

from convert import formats, text
from convert.dataset.find import DatasetInfo, find, find_split, unreadable
from convert.errors import BadImageError, ConvertError, explained, log
from convert.formats import manifest
from convert.formats.base import Reader
from convert.formats.record import Image, Labels, target
from convert.job import PathLike
from convert.system import disk

T = TypeVar("T")
_Transform = Callable[[Any], Any]
RELEASE_EVERY = 512
_MAX_OPEN = 96  # Each holds up to eight descriptors, and a process often has only 1,024.
_MAX_CACHING = 2  # Each holds a group of records in memory.


class RecordError(ConvertError):
    """One record cannot be read. The others may be sound."""

    cause: str


class Records:
    """Every record by its position, as it is stored. Stores are opened as they are needed."""

    def __init__(self, info: DatasetInfo) -> None:
        self.info = info
        self._readers: dict[int, Reader] = {}
        self._format = formats.get(info.format.name)
        self._open: dict[int, Reader] = {}
        self._open_order: deque[int] = deque()
        counts = [
            len(self._reader(number)) if store.written is None else store.written
            for number, store in enumerate(info.stores)
        ]
        self._starts = [0, *accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def classes(self) -> Sequence[str] | None:
        return self.info.classes if self.info.manifest else self._reader(0).classes

    @property
    def splits(self) -> dict[str, range]:
        found: dict[str, range] = {}
        for number, store in enumerate(self.info.stores):
            if store.split:
                start = found[store.split].start if store.split in found else self._starts[number]
                found[store.split] = range(start, self._starts[number + 1])
        return found

    def prepare(self) -> "Records":
        """Open every store now, so that damage shows early and forks inherit the indexes."""
        for number in range(len(self.info.stores)):
            self._reader(number)
        if self.info.manifest and manifest.read(self.info.folder) != self.info.manifest:
            raise disk.replaced(self.info.path)
        return self

    def release(self) -> None:
        """Unmap the pages, whose page tables alone would take gigabytes in a large dataset."""
        for reader in list(self._open.values()):
            reader.release()

    def close(self) -> None:
        for reader in list(self._open.values()):
            reader.release(close=True)

    def labels(self, index: int) -> Labels:
        return self.read(index, lambda reader, at: reader.labels(at))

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

    def fault(self, index: int, cause: str) -> RecordError:
        number = bisect_right(self._starts, index) - 1
        where = text.show(self.info.stores[number].path)
        error = RecordError(f"{where}: record {index - self._starts[number]:,}: {cause}.")
        error.cause = cause
        return error

    def _reader(self, number: int) -> Reader:
        if (reader := self._readers.get(number)) is None:
            store = self.info.stores[number]
            try:
                reader = self._format.open_reader(store, self.info.manifest)
                if store.written not in (None, len(reader)):
                    raise ValueError(f"it holds {len(reader):,} of {store.written:,} records")
            except (ValueError, OSError) as error:
                raise unreadable(store.path, error) from None
            self._readers[number] = reader
        if number not in self._open:
            self._open[number] = reader
            self._open_order.append(number)
            if len(self._open_order) > (_MAX_CACHING if self.info.format.in_order else _MAX_OPEN):
                oldest = self._open_order.popleft()
                self._open.pop(oldest, None)
                self._readers[oldest].release(close=True)
        return reader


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
        self._records, self._force_color, self._pil = records, force_color, pil
        self._transform, self._target_transform = transform, target_transform
        self._length = len(records)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each label, where the dataset has names."""
        return tuple(classes) if (classes := self._records.classes) else None

    @property
    def splits(self) -> dict[str, range]:
        """The positions of each split's records. Empty if the dataset has no splits."""
        return self._records.splits

    @cached_property
    def targets(self) -> list[Any]:
        """Each record's label, before `target_transform`. No image is decoded for it."""
        return [target(labels) for labels in self._records.all_labels()]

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
        image, label = self._records.read(at % self._length, _decoded)
        if (self._force_color or self._pil) and image.shape[2] == 1:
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

    Images are arrays of height, width and channels: R, G, B, or gray alone unless `force_color`
    is set. With `pil` they are Pillow's RGB images, as torchvision's transforms want them.
    """
    info = find(path) if split is None else find_split(path, split)
    if len(info.splits) > 1:
        log.warning(
            f"{text.show(path)} has the splits {', '.join(info.splits)}, which are read as one. "
            f"To train on one, give split={info.splits[0]!r}."
        )
    return Dataset(Records(info).prepare(), force_color, transform, target_transform, pil)


def open_records(path: PathLike) -> Records:
    return Records(find(path))


def _decoded(reader: Reader, index: int) -> tuple[NDArray[Any], Any]:
    image, label = reader.sample(index)
    return image.rgb(), label
