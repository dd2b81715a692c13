"""What all annotation formats share: boxes gathered image by image, and turned into entries."""

import dataclasses
from array import array

import numpy as np

from convert import text
from convert.entries import Boxes, Entries
from convert.errors import ConvertError
from convert.labels.classes import Classes, class_name, sorted_classes
from convert.labels.lines import LineError
from convert.labels.rules import no_images

_FARTHEST = 1e9


def number(value: object, what: str) -> float:
    """Some tools write their numbers as strings."""
    if value is None or value == "":
        raise LineError(f"{what} is missing")
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        try:
            if abs(parsed := float(value)) <= _FARTHEST:
                return parsed
        except (ValueError, OverflowError):
            pass
    raise LineError(f"{what} is '{text.show(ascii(value).strip(chr(39))[:40])}', not a number")


def between(x1: float, y1: float, x2: float, y2: float) -> tuple[float, float, float, float]:
    """A box may have been drawn from any of its corners."""
    return min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1)


def around(x: float, y: float, width: float, height: float) -> tuple[float, float, float, float]:
    return x - width / 2, y - height / 2, width, height


class BoxesBuilder:
    """Takes images and boxes in any order."""

    def __init__(self, origin: str, classes: Classes | None) -> None:
        self._origin, self._classes = origin, classes
        self._images: dict[bytes, int] = {}
        self._places, self._frames = array("I"), array("i")
        self._spellings: dict[str, int] = {}
        self._owners, self._spelled, self._edges = array("i"), array("i"), array("d")

    def __contains__(self, name: bytes) -> bool:
        return name in self._images

    def image(self, name: bytes, place: int, width: object = None, height: object = None) -> int:
        """The image's index. Naming it again adds to its boxes."""
        if not name or b"\0" in name:
            raise LineError("the image has no name")
        if name not in self._images:
            self._frames.append(max(0, round(number(width or 0, "the image's width"))))
            self._frames.append(max(0, round(number(height or 0, "the image's height"))))
            self._places.append(place)
        return self._images.setdefault(name, len(self._images))

    def box(self, image: int, label: object, edges: tuple[float, ...]) -> None:
        """`edges` are left, top, width and height."""
        if not isinstance(label, str | bytes | int) or isinstance(label, bool):
            raise LineError("the box has no label")
        if not (name := class_name(str(label) if isinstance(label, int) else label)):
            raise LineError("the box has no label")
        if self._classes:
            self._classes.named(name)
        self._owners.append(image)
        self._spelled.append(self._spellings.setdefault(name, len(self._spellings)))
        self._edges.extend(edges)

    def entries(self) -> Entries:
        if not self._images:
            raise no_images(self._origin)
        classes = self._classes or sorted_classes(self._spellings, self._origin)
        numbers = np.array([classes.named(name) for name in self._spellings], np.int32)
        owners = np.array(self._owners, np.int32)
        order = np.argsort(owners, kind="stable")
        boxes = Boxes(
            np.searchsorted(owners[order], np.arange(len(self._images) + 1)).astype(np.int64),
            np.array(self._edges).reshape(-1, 4)[order],
            numbers[np.array(self._spelled, np.int32)[order]],
            np.array(self._frames, np.int32).reshape(-1, 2),
        )
        self._refuse_fractions(boxes)
        names = b"".join(name + b"\0" for name in self._images)
        places = np.array(self._places, np.uint32)
        entries = Entries.pack(self._origin, names, boxes.rarest_classes(), places)
        return dataclasses.replace(entries, classes=classes.names, boxes=boxes)

    def _refuse_fractions(self, boxes: Boxes) -> None:
        edges = boxes.coordinates
        if len(edges) and np.abs(edges).max() <= 1 and (edges % 1).any():
            raise ConvertError(
                f"{self._origin}: no coordinate is above 1, so they look like fractions of the "
                "image. Give them in pixels."
            )
