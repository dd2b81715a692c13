"""Totals over records. They add up across batches, workers and machines, in any order."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from convert import text
from convert.picture import Shape

# Among the `counts`, whose names checkpoints store.
ENCODED_AGAIN, ENLARGED = "images_encoded_again", "images_enlarged"
# Each of these is followed by what it counts: an option, a size, a class or a field.
DROPPED_BY, IN_BUCKET, WITHOUT = "dropped by ", "in bucket ", "without "
LEFT_CLASS, JOINED_CLASS = "left class ", "joined class "


def mask_kind(field: str, bits: int, channels: int) -> str:
    """The count of the masks that are stored so."""
    return f"{field} of {channels}x{bits} bits"


def _add_examples(examples: dict[str, str], more: dict[str, str]) -> None:
    """The first name in the alphabet is kept, so that timing does not choose it."""
    for what, name in more.items():
        examples[what] = min(name, examples.get(what, name))


def sums_type(images: int) -> np.dtype[Any]:
    """The narrowest integer type that holds the pixel sums of so many images."""
    return np.min_scalar_type(255 * images).newbyteorder("<")


@dataclass
class RecordStats:
    """Checkpoints store these, so a resumed run has the same."""

    written: int = 0
    record_bytes: int = 0
    skipped_labels: Counter[int] = field(default_factory=Counter)
    shapes: dict[Shape, str] = field(default_factory=dict)
    """The smallest and largest along each axis, each with an image that has it."""
    sums: NDArray[np.unsignedinteger[Any]] | None = None
    """The sum of each pixel over all images, for the mean."""
    squares: list[int] = field(default_factory=list)
    """Each channel's sum of squares, for the standard deviation."""
    counts: Counter[str] = field(default_factory=Counter)
    """What happened to images and boxes, such as "boxes_clipped"."""
    examples: dict[str, str] = field(default_factory=dict)
    """An image's name for some of the counts."""
    dropped_labels: Counter[int] = field(default_factory=Counter)
    """Of the images that the user does not want, or of which a later split has a copy."""

    @property
    def skipped(self) -> int:
        return self.skipped_labels.total()

    @property
    def dropped(self) -> int:
        return self.dropped_labels.total()

    @property
    def done(self) -> int:
        return self.written + self.skipped + self.dropped

    def note(self, what: str, name: bytes) -> None:
        """Count something about an image that the user will be told of."""
        self.counts[what] += 1
        _add_examples(self.examples, {what: text.show(name)})

    def counted(self, kind: str) -> dict[str, int]:
        """The counts whose names begin so, by the rest of their names."""
        own = sorted(item for item in self.counts.items() if item[0].startswith(kind))
        return {name.removeprefix(kind): count for name, count in own}

    def add(self, other: "RecordStats", pixels: bool = True) -> None:
        self.written += other.written
        self.record_bytes += other.record_bytes
        self.skipped_labels.update(other.skipped_labels)
        self.dropped_labels.update(other.dropped_labels)
        self.counts.update(other.counts)
        _add_examples(self.examples, other.examples)
        self.shapes = extremes(other.shapes | self.shapes)
        if other.sums is None or not pixels:
            return
        if self.sums is None:
            self.sums, self.squares = other.sums.astype(np.uint64), list(other.squares)
        else:
            self.sums += other.sums
            self.squares = [a + b for a, b in zip(self.squares, other.squares, strict=True)]

    def shape_ranges(self) -> dict[str, list[int]]:
        axes = zip(("channels", "height", "width"), zip(*self.shapes, strict=True), strict=False)
        return {axis: [min(sides), max(sides)] for axis, sides in axes}

    def channel_statistics(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and standard deviation."""
        assert self.sums is not None
        count = self.written * self.sums[0].size
        totals = [int(plane.sum()) for plane in self.sums]
        spreads = [count * q - total**2 for q, total in zip(self.squares, totals, strict=True)]
        return [total / count for total in totals], [spread**0.5 / count for spread in spreads]

    def encode(self) -> tuple[dict[str, Any], bytes]:
        """As JSON values, and the pixel sums apart."""
        fields = {name: value for name, value in vars(self).items() if name != "sums"}
        for name in ("skipped_labels", "dropped_labels", "shapes"):  # Their keys are not strings.
            fields[name] = list(fields[name].items())
        fields["sums_shape"] = None if self.sums is None else self.sums.shape
        if self.sums is None:
            return fields, b""
        return fields, self.sums.astype(sums_type(self.written)).tobytes()

    @classmethod
    def decode(cls, fields: dict[str, Any], sums: bytes) -> Self:
        """Raises ValueError or TypeError if the sums do not fit their shape."""
        pixels = None
        if shape := fields["sums_shape"]:
            width = len(sums) // math.prod(shape)
            pixels = np.frombuffer(sums, f"<u{width}").reshape(shape).astype(np.uint64)
        return cls(
            fields["written"],
            fields["record_bytes"],
            Counter(dict(fields["skipped_labels"])),
            {tuple(shape): example for shape, example in fields["shapes"]},
            pixels,
            fields["squares"],
            Counter(fields["counts"]),
            {what: str(name) for what, name in dict(fields.get("examples", {})).items()},
            Counter(dict(fields.get("dropped_labels", ()))),
        )


def extremes(shapes: dict[Shape, str]) -> dict[Shape, str]:
    """Only the shapes that are smallest or largest along some axis."""
    if len(shapes) <= 2:
        return shapes
    kept = [pick(shapes, key=lambda shape: shape[axis]) for axis in range(3) for pick in (min, max)]
    return {shape: shapes[shape] for shape in kept}
