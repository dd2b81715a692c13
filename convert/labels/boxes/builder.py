"""What all annotation formats share: boxes gathered image by image, and turned into entries."""

import contextlib
import math
import re
from array import array
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from convert import text
from convert.columns import BoxColumn, ColumnsBuilder
from convert.entries import Entries, Faults
from convert.errors import ConvertError, log
from convert.labels.classes import MAX_UNNAMED_CLASSES, Classes, class_name, sorted_classes
from convert.labels.errors import LineError, no_images
from convert.names import plain_name

_MAX_COORDINATE = 1e9
_LARGEST_FRACTION = 1.5  # A box may reach past its image's edge.
Edges = tuple[float, float, float, float]
"""Left, top, width and height."""


class BoxError(LineError):
    """A box that cannot be read. Its image is skipped, or the object would pass for background."""


def number(value: object, what: str) -> float:
    """Some tools write their numbers as strings."""
    if value is None or value == "":
        raise BoxError(f"{what} is missing")
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        try:
            if abs(parsed := float(value)) <= _MAX_COORDINATE:
                return parsed
        except (ValueError, OverflowError):
            pass
    shown = text.show(ascii(value).strip("'")[:40])
    raise BoxError(f"{what} is '{shown}', not a number")


def json_object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BoxError(f"{what} is missing, or is not a JSON object")
    return value


def label_name(label: object) -> str:
    """The class that a word or an integer names. Anything else gives an empty name."""
    if type(label) is int:
        return str(label)
    return class_name(label) if isinstance(label, str) else ""


def from_corners(x1: float, y1: float, x2: float, y2: float) -> Edges:
    """A box may have been drawn from any of its corners."""
    return min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1)


def from_centre(x: float, y: float, width: float, height: float) -> Edges:
    return x - width / 2, y - height / 2, width, height


TO_EDGES: dict[str, Callable[[float, float, float, float], Edges]] = {
    "xyxy": from_corners,
    "xywh": lambda left, top, width, height: (left, top, width, height),
    "cxcywh": from_centre,
    "yolo": from_centre,
}


def _upright(edges: Edges, degrees: float) -> Edges:
    """The upright box around one that is rotated about its centre."""
    left, top, width, height = edges
    cos, sin = (abs(round(part(math.radians(degrees)), 12)) for part in (math.cos, math.sin))
    sides = width * cos + height * sin, width * sin + height * cos
    return from_centre(left + width / 2, top + height / 2, *sides)


def _by_number(names: Collection[str], origin: str) -> Classes | None:
    """Larger numbers are ids, such as a product's, and count as names."""
    if not names or not all(re.fullmatch("0|[1-9][0-9]{0,8}", name) for name in names):
        return None
    count = max(map(int, names)) + 1
    return Classes(map(str, range(count)), origin) if count <= MAX_UNNAMED_CLASSES else None


class BoxesBuilder:
    """Takes images and boxes in any order."""

    def __init__(self, origin: str, classes: Classes | None, fractions: bool = False) -> None:
        """With `fractions`, coordinates run from 0 to 1 across the image."""
        self._origin, self._classes, self._fractions = origin, classes, fractions
        self._faults: dict[int, str] = {}
        self._first_bad, self._rotated = "", 0
        self._images: dict[bytes, int] = {}
        """By their plain names. `_names` has each as it was first spelled."""
        self._names = bytearray()
        self._places, self._frames = array("I"), array("i")
        self._class_ids: dict[str, int] = {}
        self._owners, self._box_classes, self._edges = array("i"), array("i"), array("d")
        self._members = ColumnsBuilder()

    def __contains__(self, name: bytes) -> bool:
        return plain_name(name) in self._images

    def image(self, name: bytes, place: int, width: object = None, height: object = None) -> int:
        """The image's index. Naming it again adds to its boxes."""
        if not name or b"\0" in name:
            raise LineError("the image has no name")
        if (key := plain_name(name)) not in self._images:
            sides = number(width or 0, "the image's width"), number(height or 0, "its height")
            self._frames.extend(-1 if self._fractions else max(0, round(side)) for side in sides)
            self._places.append(place)
            self._names += name + b"\0"
        return self._images.setdefault(key, len(self._images))

    @contextlib.contextmanager
    def one_box(self, image: int, where: str) -> Iterator[None]:
        """Note a BoxError instead of raising it, so that only this image is lost."""
        try:
            yield
        except BoxError as error:
            self._first_bad = self._first_bad or f"{where}: {error}."
            without_folders = where.rpartition("/")[2]  # The reason is published.
            self.skip(image, f"one of its boxes cannot be read: {without_folders}: {error}")
        except LineError as error:
            raise error.at(where) from None

    def skip(self, image: int, reason: str) -> None:
        self._faults.setdefault(image, reason)

    def box(
        self,
        image: int,
        label: object,
        edges: Edges,
        degrees: float = 0,
        members: Mapping[str, Any] | None = None,
    ) -> None:
        if not (name := label_name(label)):
            raise BoxError("the box has no label")
        if self._fractions and max(map(abs, edges)) > 2:
            raise BoxError("its coordinates are not between 0 and 1")
        if min(edges[2:]) < 0:
            raise BoxError("its width or height is negative")
        if degrees % 180:
            edges, self._rotated = _upright(edges, degrees), self._rotated + 1
        if self._classes:
            self._classes.named(name)
        self._owners.append(image)
        self._box_classes.append(self._class_ids.setdefault(name, len(self._class_ids)))
        self._edges.extend(edges)
        self._members.add(members or {})

    def entries(
        self, unit: str = "", declared: Collection[str] = (), keep_numbers: bool = False
    ) -> Entries:
        """A class that is `declared` gets a number even if it has no box. With `keep_numbers`,
        labels that are all whole numbers are the classes' numbers."""
        if not self._images:
            raise no_images(self._origin)
        self._report()
        names = {*self._class_ids, *declared}
        classes = self._classes or (keep_numbers and _by_number(names, self._origin))
        inferred = not classes and not declared
        classes = classes or sorted_classes(names, self._origin)
        numbers = np.array([classes.named(name) for name in self._class_ids], np.int32)
        owners = np.array(self._owners, np.int32)
        order = np.argsort(owners, kind="stable")
        boxes = BoxColumn.of(
            np.searchsorted(owners[order], np.arange(len(self._images) + 1)),
            numbers[np.array(self._box_classes, np.int32)[order]],
            np.array(self._edges).reshape(-1, 4)[order],
            np.array(self._frames, np.int32).reshape(-1, 2),
        )
        members = {t: own.take(order.astype(np.uint32)) for t, own in self._members.build().items()}
        self._refuse_fractions(boxes := boxes.with_members(members))
        return Entries.pack(
            self._origin,
            self._names,
            boxes.named(classes.names),
            np.array(self._places, np.uint32),
            unit=unit,
            faults=Faults.of(len(self._places), self._faults),
            classes_inferred=inferred,
        )

    def _report(self) -> None:
        if self._first_bad and not self._owners:
            raise ConvertError(f"{self._first_bad} No box can be read.")
        if self._rotated:
            log.warning(
                f"{self._origin}: each rotated box ({self._rotated:,} in all) is stored as the "
                "upright box around it."
            )
        if not self._owners:
            log.warning(f"{self._origin} has no boxes, so no image gets a label.")

    def _refuse_fractions(self, boxes: BoxColumn) -> None:
        edges = boxes.coordinates
        small = (np.abs(edges) <= _LARGEST_FRACTION).all(axis=1) & (edges[:, 2:] > 0).all(axis=1)
        count = np.count_nonzero(small & (edges % 1).any(axis=1))
        # A large set in pixels may have a few stray clicks in a corner.
        if not self._fractions and count > min(len(edges) / 2, max(10, len(edges) / 100)):
            raise ConvertError(
                f"{self._origin}: {count:,} of the {len(edges):,} boxes look like fractions of the "
                "image. Give them in pixels, or in a table use --box-columns and --box-format yolo."
            )
