"""A dataset as one sequence of images and labels, whatever its format and its shards."""

import operator
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.dataset.find import CAFFE, Layout, Store, find, unreadable
from convert.errors import BadImageError, ConvertError, explained
from convert.formats import manifest
from convert.formats.base import Image, Labels, Part
from convert.formats.caffe.reader import CaffePart
from convert.formats.sframe.reader import SFrameReader
from convert.formats.sframe.records import SFramePart
from convert.job import PathLike
from convert.system import disk

T = TypeVar("T")
_MOST_OPEN = 96  # Each holds up to eight descriptors, and a process often has only 1,024.


class RecordError(ConvertError):
    """One record cannot be read. The others may be sound."""

    cause: str


class Records:
    """Every record by its position, as it is stored. Stores are opened as they are needed."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._parts: dict[int, Part] = {}
        self._frames: dict[Path, SFrameReader] = {}
        self._open: dict[int, Part] = {}
        self._opened: deque[int] = deque()
        counts = [
            len(self._part(number)) if store.written is None else store.written
            for number, store in enumerate(layout.stores)
        ]
        self._starts = [0, *accumulate(counts)]

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def classes(self) -> Sequence[str] | None:
        return self.layout.classes if self.layout.manifest else self._part(0).classes

    @property
    def splits(self) -> dict[str, range]:
        found: dict[str, range] = {}
        for number, store in enumerate(self.layout.stores):
            if store.split:
                start = found[store.split].start if store.split in found else self._starts[number]
                found[store.split] = range(start, self._starts[number + 1])
        return found

    def prepare(self) -> "Records":
        for number in range(len(self.layout.stores)):
            self._part(number)
        if self.layout.manifest and manifest.read(self.layout.folder) != self.layout.manifest:
            raise disk.replaced(self.layout.path)
        return self

    def release(self) -> None:
        """Let go of the mapped pages, whose tables alone would take gigabytes in a large set."""
        for part in list(self._open.values()):
            part.release()

    def close(self) -> None:
        for part in list(self._open.values()):
            part.close()

    def labels(self, index: int) -> Labels:
        return self.read(index, lambda part, at: part.labels(at))

    def image(self, index: int) -> Image:
        return self.read(index, lambda part, at: part.image(at))

    def rgb(self, index: int) -> NDArray[Any]:
        return self.read(index, lambda part, at: part.image(at).rgb())

    def read(self, index: int, how: Callable[[Part, int], T]) -> T:
        number = bisect_right(self._starts, index) - 1
        if (part := self._open.get(number)) is None:
            part = self._part(number)
        try:
            return how(part, index - self._starts[number])
        except (ValueError, BadImageError) as error:
            raise self.fault(index, str(error)) from None
        except OSError as error:
            raise unreadable(self.layout.stores[number].path, error) from None

    def fault(self, index: int, cause: str) -> RecordError:
        number = bisect_right(self._starts, index) - 1
        where = text.show(self.layout.stores[number].path)
        error = RecordError(f"{where}: record {index - self._starts[number]:,}: {cause}.")
        error.cause = cause
        return error

    def _part(self, number: int) -> Part:
        if (part := self._parts.get(number)) is None:
            store = self.layout.stores[number]
            try:
                part = self._make_part(store)
                part.prepare()
                if store.written not in (None, len(part)):
                    raise ValueError(f"it holds {len(part):,} of {store.written:,} records")
            except (ValueError, OSError) as error:
                raise unreadable(store.path, error) from None
            self._parts[number] = part
        if number not in self._open:
            self._open[number] = part
            self._opened.append(number)
            if len(self._opened) > _MOST_OPEN:
                oldest = self._opened.popleft()
                self._open.pop(oldest, None)
                self._parts[oldest].close()
        return part

    def _make_part(self, store: Store) -> Part:
        layout = self.layout
        if layout.format in CAFFE:
            return CaffePart(store.path, layout.format, layout.classes, store.labels)
        if layout.format == "nntrainer":
            from convert.formats.nntrainer_reader import NNTrainerPart  # It brings OpenCV with it.

            return NNTrainerPart(store.path, layout.manifest or {})
        folder = store.path.parent if store.shard else store.path
        if (frame := self._frames.get(folder)) is None:
            frame = self._frames[folder] = SFrameReader(folder)
        count = len(frame) if store.written is None else store.written
        return SFramePart(frame, range(store.first_row, store.first_row + count), layout.classes)


class Dataset:
    """Pairs of an image and its label. It can go to a PyTorch DataLoader as it is."""

    def __init__(
        self,
        records: Records,
        force_color: bool,
        transform: Callable[[NDArray[Any]], Any] | None,
    ) -> None:
        self._records, self._force_color, self._transform = records, force_color, transform
        self._length = len(records)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each label, where the dataset has names."""
        return tuple(classes) if (classes := self._records.classes) else None

    @property
    def splits(self) -> dict[str, range]:
        """The positions of each split's records. Empty if the dataset has no splits."""
        return self._records.splits

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: SupportsIndex) -> tuple[Any, Any]:
        at = operator.index(index)
        if not -self._length <= at < self._length:
            raise IndexError(f"there is no record {at:,} among {self._length:,}")
        image, label = self._records.read(at % self._length, _decoded)
        if self._force_color and image.shape[2] == 1:
            image = np.repeat(image, 3, axis=2)
        return image if self._transform is None else self._transform(image), label

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        layout = self._records.layout
        return f"<Dataset {text.show(layout.path)}: {text.count(len(self), 'record')}>"


@explained()
def open_dataset(
    path: PathLike,
    *,
    force_color: bool = False,
    transform: Callable[[NDArray[Any]], Any] | None = None,
) -> Dataset:
    """Open a dataset, or one of its splits or shards. Raises ConvertError.

    Images are arrays of height, width and channels: R, G, B, or gray alone unless `force_color`
    is set. Each goes through `transform`, if there is one.
    """
    return Dataset(open_records(path).prepare(), force_color, transform)


def open_records(path: PathLike) -> Records:
    return Records(find(path))


def _decoded(part: Part, index: int) -> tuple[NDArray[Any], Any]:
    image, label = part.sample(index)
    return image.rgb(), label
