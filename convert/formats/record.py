"""One record, whichever format held it, as it is read back."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from convert import fields
from convert.fields import Rect, Schema
from convert.picture import Content, Shape

_NEVER_TURNED = ("JPEG", "AVIF")


class Labels(NamedTuple):
    """Everything in a record except its image."""

    name: bytes
    """Its file's name, or empty if the format keeps none."""
    label: int | None = None
    class_name: str | None = None
    values: tuple[float, ...] = ()
    """All its labels, if it has several or they are fractions."""
    rects: tuple[Rect, ...] | None = None
    """None unless the dataset is one of boxes."""
    cells: Mapping[str, Any] = MappingProxyType({})
    """Whatever else it holds, such as a caption. Files come from `Reader.attachment`."""

    @classmethod
    def of(cls, name: bytes, schema: Schema, read: Callable[[str, Any], Any]) -> Self:
        """Of a record whose schema is known. `read` gives a value from a field's name and type."""
        own: dict[str, Any] = {"cells": {}}
        try:
            for title, field in islice(schema.items(), 1, None):
                if isinstance(field, fields.Image | fields.Bytes):
                    continue
                value = read(title, field)
                if isinstance(field, fields.Class):
                    own["label"], own["class_name"] = value, class_name(field.classes, value)
                elif isinstance(field, fields.Label):
                    own["rects" if isinstance(field, fields.Boxes) else "values"] = tuple(value)
                else:
                    own["cells"][title] = value
        except (LookupError, TypeError):
            raise ValueError("its values do not fit the schema in its manifest") from None
        return cls(name, **own)


class Image(NamedTuple):
    """Either an image file, or pixels. Both may point into the dataset's own files."""

    file: bytes | memoryview | None = None
    pixels: NDArray[Any] | None = None
    """Height, width, channels, with any strides. Three channels are R, G, B."""

    def shape(self) -> Shape:
        if self.pixels is not None:
            height, width, channels = self.pixels.shape
            return channels, height, width
        from convert.decode.header import read_header

        header = read_header(bytes(self.file or b""))
        width, height = header.size if header.kind in _NEVER_TURNED else header.upright
        return header.channels, height, width

    def rgb(self) -> NDArray[Any]:
        """A new array, in C order. As in Caffe and Turi Create, EXIF does not turn a JPEG."""
        import cv2  # Here, since a mean of raw records takes less time than this import.

        if (pixels := self.pixels) is not None:
            if pixels.shape[2] != 3 or pixels.strides[1] != 1:
                return np.array(pixels, order="C")
            planes = pixels[..., 0], pixels[..., 1], pixels[..., 2]
            return cv2.merge(planes)  # NumPy's strided copy is many times slower.
        from convert.decode.header import read_header
        from convert.decode.pixels import decode

        data = bytes(self.file or b"")
        if (header := read_header(data)).kind in _NEVER_TURNED:
            header = header._replace(orientation=1)
        decoded = decode(data, header, gray=header.channels == 1)
        # Not cvtColor, which starts a pool of threads that would not survive a fork.
        return decoded if header.channels == 1 else cv2.merge(cv2.split(decoded)[::-1])

    def content(self) -> Content:
        """A copy, as a decoder takes it. Raises ValueError for pixels that make no image."""
        if self.pixels is None:
            return bytes(self.file or b"")
        if self.pixels.dtype != np.uint8:
            raise ValueError("it holds floats, which no image file can")
        if (channels := self.pixels.shape[2]) not in (1, 3):
            raise ValueError(f"it has {channels} channels, and an image has 1 or 3")
        return self._replace(pixels=self.pixels[:, :, ::-1]).rgb()

    def check(self, library: str, must_be_upright: bool) -> None:
        """Raises ValueError or BadImageError if this library could not decode the file."""
        if self.file is not None:
            from convert.decode import loaders

            self.rgb()
            loaders.check(bytes(self.file), library, must_be_upright)


def class_name(classes: Sequence[str] | None, label: int) -> str | None:
    """Raises ValueError for a label that is neither one of them nor -1."""
    if classes and not -1 <= label < len(classes):
        raise ValueError(f"its label {label} is none of its {len(classes):,} classes")
    return classes[label] if classes and label >= 0 else None


def as_stored(field: fields.Field, value: Any) -> Any:
    """The part of a codec that has nothing to do."""
    return value


def to_objects(field: fields.Boxes, rects: Sequence[Rect]) -> dict[str, Any]:
    """Hugging Face's two parallel lists. A `bbox` is left, top, width, height."""
    numbers = [field.number_of[rect.label] for rect in rects]
    more = {name: [r.more[at][1] for r in rects] for at, (name, _) in enumerate(field.members)}
    return {"bbox": [rect.edges for rect in rects], "category": numbers, **more}


def from_objects(field: fields.Boxes, objects: Mapping[str, Any]) -> list[Rect]:
    names = [name for name, _ in field.members]
    boxes = enumerate(zip(objects["category"], objects["bbox"], strict=True))
    return [
        Rect._make((field.classes[category], *box, tuple((n, objects[n][at]) for n in names)))
        for at, (category, box) in boxes
    ]


def target(labels: Labels) -> Any:
    """The label as training code gets it."""
    if labels.rects is not None:
        return [dict((*zip(r._fields, r[:5], strict=False), *r.more)) for r in labels.rects]
    return np.array(labels.values, np.float32) if labels.values else labels.label or 0
