"""The images of an audit by their positions, whether they are records or files."""

import functools
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from numpy.typing import NDArray

from convert import text
from convert.commands.audit import signature
from convert.dataset.classes import Numbering, numbering_of
from convert.dataset.find import DatasetInfo
from convert.dataset.records import Records
from convert.errors import ConvertError
from convert.formats.record import Image, Labels
from convert.system import resources

T = TypeVar("T")
CAPTION = "caption"
_ASSUMED_FILE_BYTES = 1 << 20


class BadFileError(ConvertError):
    """A file that a conversion would skip."""

    reason: str


class Images(ABC):
    """One dataset, or one ROOT. The images of each split follow one another."""

    noun: ClassVar[str]
    may_be_unreadable: ClassVar[bool]
    """Whether a bad image is a finding. Otherwise it is damage, and an error."""
    boxes_fit_pixels: ClassVar[bool]
    """Whether the boxes can be drawn as they are on what `shown` gives."""
    path: Path
    splits: dict[str, range]
    size: int = 0
    """In bytes, where that is known without reading."""

    @property
    def title(self) -> str:
        return text.show(self.path)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> bytes: ...

    @abstractmethod
    def labels(self, index: int) -> Labels: ...

    @abstractmethod
    def read(self, index: int, how: Callable[[Image], T]) -> T:
        """What `how` makes of an image. If either fails, the error names the image."""

    @abstractmethod
    def shown(self, index: int) -> NDArray[Any]:
        """R, G and B for the page."""

    @abstractmethod
    def why_not_write(self, path: Path) -> str | None:
        """The words that follow a path, if writing there would harm this input."""

    def check_list(self, path: Path) -> None:  # noqa: B027
        """Raises if the names to drop should not be written there."""

    def release(self) -> None:  # noqa: B027
        """Give back the memory that reading has taken."""

    @abstractmethod
    def close(self) -> None: ...


class DatasetImages(Images):
    """A dataset's records."""

    noun, may_be_unreadable, boxes_fit_pixels = "record", False, True

    def __init__(self, info: DatasetInfo) -> None:
        self._records = Records(info).prepare()
        self.path, self.splits, self.size = info.path, self._records.splits, info.size()

    def __len__(self) -> int:
        return len(self._records)

    def name(self, index: int) -> bytes:
        return self._records.labels(index).name

    def labels(self, index: int) -> Labels:
        """With the class's name, even where only a side file has it."""
        labels, names = self._records.labels(index), self._numbering.names
        if labels.class_name is None and labels.label in range(len(names)) and not labels.values:
            return labels._replace(class_name=names[labels.label or 0])
        return labels

    def read(self, index: int, how: Callable[[Image], T]) -> T:
        return self._records.read(index, lambda reader, at: how(reader.image(at)))

    def shown(self, index: int) -> NDArray[Any]:
        return self.read(index, signature.as_shown)

    def why_not_write(self, path: Path) -> str | None:
        is_inside = path.resolve().is_relative_to(self._records.info.folder)
        return "is inside the dataset" if is_inside else None

    def check_list(self, path: Path) -> None:
        if len(self) and not self.name(0):
            raise ConvertError(
                f"{self.title} keeps no names, so --list has none to write. "
                "Audit the same images in another format."
            )

    def release(self) -> None:
        self._records.release()

    def close(self) -> None:
        self._records.close()

    @functools.cached_property
    def _numbering(self) -> Numbering:
        return numbering_of(self._records)


class Collection:
    """The images of several inputs, numbered consecutively."""

    def __init__(self, inputs: Sequence[Images]) -> None:
        self.inputs = inputs
        self.starts = [0, *accumulate(map(len, inputs))]
        self.size = sum(images.size for images in inputs)

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, number: int) -> tuple[Images, int]:
        at = bisect_right(self.starts, number) - 1
        return self.inputs[at], number - self.starts[at]

    def pieces(self, workers: int) -> list[range]:
        """Runs of all numbers for the workers, each within one input."""
        pieces = []
        for images, start in zip(self.inputs, self.starts, strict=False):
            size = images.size or len(images) * _ASSUMED_FILE_BYTES
            own = resources.cut_work(len(images), size, workers)
            pieces += [range(start + piece.start, start + piece.stop) for piece in own]
        return pieces

    def read(self, number: int, how: Callable[[Image], T]) -> T:
        images, index = self.locate(number)
        return images.read(index, how)

    def labels(self, number: int) -> Labels:
        images, index = self.locate(number)
        return images.labels(index)

    def release(self) -> None:
        for images in self.inputs:
            images.release()


def caption_of(labels: Labels) -> str | None:
    """None if it has none, or an empty one."""
    caption = labels.cells.get(CAPTION)
    return None if caption is None else str(caption).strip() or None
