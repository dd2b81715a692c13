"""A dataset as training code reads it: pairs of an image and its label."""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.dataset.classes import UNLABELLED, numbering_of
from convert.dataset.find import find, find_split
from convert.dataset.records import PROBED, Records
from convert.entries import NO_LABEL
from convert.errors import ConvertError, explained
from convert.fields import Image
from convert.formats.base import Reader
from convert.formats.record import Labels, target
from convert.paths import PathLike

_Transform = Callable[[Any], Any]


class Dataset:
    """Pairs of an image and its label. It can go to a PyTorch DataLoader as it is."""

    def __init__(
        self,
        records: Records,
        force_color: bool,
        transform: _Transform | None,
        target_transform: _Transform | None,
        pil: bool,
        fields: str | Sequence[str] | None = None,
    ) -> None:
        self._records, self._pil = records, pil
        self._gray = not (force_color or pil) and records.is_gray()
        self._transform, self._target_transform = transform, target_transform
        self._length = len(records)
        self._numbering = numbering_of(records)  # Here, so that a loader's workers share it.
        self._labels_as_stored, self._wanted = records.has_known_fields, fields
        for name in [fields] if isinstance(fields, str) else fields or ():
            if name not in self.fields:
                raise ConvertError(
                    f"{text.show(records.info.path)} has no field {name!r}. It has "
                    f"{', '.join(map(text.show, self.fields))}."
                )

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The names that `open_dataset` takes as `fields`."""
        records, others = self._records, dict[str, Any]()
        if records.info.manifest:
            others |= records.info.manifest.schema.others
        for own in () if records.info.manifest else records.split_ranges():
            for found in filter(None, map(records.sound_labels, own[:PROBED])):
                others |= found.cells
        return tuple(dict.fromkeys(("image", "label", "name", *others)))

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each label, where the dataset has names."""
        return self._numbering.names or None

    @property
    def splits(self) -> dict[str, range]:
        """The positions of each split's records. Empty if the dataset has no splits."""
        return self._records.splits

    @cached_property
    def targets(self) -> list[Any]:
        """Each record's label, before `target_transform`. No image is decoded for it."""
        return [self._target(at, found) for at, found in enumerate(self._records.all_labels())]

    @cached_property
    def names(self) -> list[str]:
        """Each record's name as it was listed, or "" if the format keeps none."""
        return [os.fsdecode(labels.name) for labels in self._records.all_labels()]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: SupportsIndex) -> Any:
        at = operator.index(index)
        if not -self._length <= at < self._length:
            raise IndexError(f"there is no record {at:,} among {self._length:,}")
        at %= self._length
        if isinstance(self._wanted, str):
            return self._field(at, self._wanted)
        if self._wanted is not None:
            return tuple(self._field(at, name) for name in self._wanted)
        if not self._labels_as_stored:
            return self._field(at, "image"), self._field(at, "label")
        image, label = self._records.read(at, _decoded)
        return _applied(self._transform, self._as_wanted(image)), _applied(
            self._target_transform, label
        )

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        info = self._records.info
        return f"<Dataset {text.show(info.path)}: {text.count(len(self), 'record')}>"

    def _field(self, index: int, name: str) -> Any:
        records = self._records
        if name == "image":
            return _applied(self._transform, self._as_wanted(records.rgb(index)))
        found = records.labels(index)
        if name == "label" and not self._label_is_image(found):
            return _applied(self._target_transform, self._target(index, found))
        if name == "name" and name not in found.cells:
            return os.fsdecode(found.name)
        if name in found.cells and not isinstance(found.cells[name], bytes):
            return found.cells[name]
        value = records.decoded(index, name, records.attachment(index, name))
        if not isinstance(value, np.ndarray):
            return value
        if value.ndim == 3 and value.shape[2] == 1 and not self._gray:
            value = np.repeat(value, 3, axis=2)
        return _as_pil(value) if self._pil else value

    def _label_is_image(self, found: Labels) -> bool:
        """Many of the Hub's segmentation sets call their mask so."""
        if not (content := self._records.info.manifest):
            return isinstance(found.cells.get("label"), bytes)
        return not content.schema.label and isinstance(content.schema.others.get("label"), Image)

    def _as_wanted(self, image: NDArray[Any]) -> Any:
        if self._gray and image.shape[2] == 3:  # WebP stores gray as colour.
            image = image[:, :, :1].copy()
        elif not self._gray and image.shape[2] == 1:
            image = np.repeat(image, 3, axis=2)
        return _as_pil(image) if self._pil else image

    def _target(self, index: int, found: Labels) -> Any:
        if self._labels_as_stored or found.values or found.rects is not None:
            return target(found)
        if (label := self._numbering.number(found.label, found.class_name)) is not None:
            return label
        # What a record without a label means depends on what the others have.
        examples = self._labelled_splits
        if examples and all(example.rects for example in examples.values()):
            return []
        if any(index in own for own in examples):
            raise self._records.fault(index, NO_LABEL)
        return UNLABELLED if examples else 0

    @cached_property
    def _labelled_splits(self) -> dict[range, Labels]:
        """With an example of each. A sample decides, or a large set of captions would be read."""
        records = self._records
        samples = ((own, own[:: len(own) // PROBED + 1]) for own in records.split_ranges())
        return {own: found for own, sample in samples if (found := records.first_label(sample))}


@explained()
def open_dataset(
    path: PathLike,
    *,
    split: str | None = None,
    fields: str | Sequence[str] | None = None,
    force_color: bool = False,
    pil: bool = False,
    transform: _Transform | None = None,
    target_transform: _Transform | None = None,
) -> Dataset:
    """Open a dataset, or one of its splits or shards. Raises ConvertError.

    Of several splits, `split` must name one, or be "all". Images are arrays of height, width and
    channels: R, G, B, or one channel if all are gray and `force_color` is not set. With `pil` they
    are Pillow's RGB images, as torchvision's transforms want them. An item is the image and its
    label, unless `fields` names others, such as ("image", "mask").
    """
    info = find(path) if split is None else find_split(path, split)
    if split is None and len(info.splits) > 1:
        raise ConvertError(
            f"{text.show(path)} has the splits {', '.join(info.splits)}. Give "
            f"split={info.splits[0]!r} for that one, or split='all' to read them as one."
        )
    return Dataset(Records(info).prepare(), force_color, transform, target_transform, pil, fields)


def _applied(transform: _Transform | None, value: Any) -> Any:
    return value if transform is None else transform(value)


def _as_pil(pixels: NDArray[Any]) -> Any:
    from PIL.Image import fromarray

    return fromarray(pixels)


def _decoded(reader: Reader, index: int) -> tuple[NDArray[Any], Any]:
    image, label = reader.sample(index)
    return image.rgb(), label
