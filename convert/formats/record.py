"""One record, whichever format held it, as it is read back."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convert.entries import Rect
from convert.picture import Shape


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
    """Whatever else it holds, such as a caption."""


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
        return header.channels, header.size[1], header.size[0]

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
        header = read_header(data)._replace(orientation=1)
        decoded = decode(data, header, gray=header.channels == 1)
        # Not cvtColor, which starts a pool of threads that would not survive a fork.
        return decoded if header.channels == 1 else cv2.merge(cv2.split(decoded)[::-1])

    def check(self, library: str, must_be_upright: bool) -> None:
        """Raises ValueError or BadImageError if this library could not decode the file."""
        if self.file is not None:
            from convert.decode import loaders

            self.rgb()
            loaders.check(bytes(self.file), library, must_be_upright)


def coco_rects(objects: Mapping[str, Any], classes: Sequence[str]) -> tuple[Rect, ...]:
    """`objects` has two parallel lists: `category`, and `bbox` as left, top, width, height."""
    pairs = zip(objects["category"], objects["bbox"], strict=True)
    return tuple(Rect(classes[category], *box) for category, box in pairs)


def target(labels: Labels) -> Any:
    """The label as training code gets it."""
    if labels.rects is not None:
        return [rect._asdict() for rect in labels.rects]
    return np.array(labels.values, np.float32) if labels.values else labels.label or 0
