"""What some records add up to. Tallies of batches, shards and machines add in any order."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from convert.picture import Shape
from convert.schema import (
    count,
    fields,
    list_of,
    map_of,
    of_type,
    or_none,
    positive,
    string,
)

_SHAPE = list_of(positive, 3)
STATS_SHAPE = fields(
    {
        "written": count,
        "record_bytes": count,
        "skipped_labels": list_of(lambda pair: list_of(of_type(int), 2)(pair) and pair[1] > 0),
        "shapes": list_of(lambda pair: list_of(bool, 2)(pair) and _SHAPE(pair[0])),
        "sums_shape": or_none(_SHAPE),
        "squares": list_of(of_type(int)),
        "counts": map_of(string, count),
    }
)


def sums_type(images: int) -> np.dtype[Any]:
    """The narrowest that holds the pixel sums of so many images."""
    return np.min_scalar_type(255 * images).newbyteorder("<")


@dataclass
class RecordStats:
    written: int = 0
    record_bytes: int = 0
    skipped_labels: Counter[int] = field(default_factory=Counter)
    shapes: dict[Shape, str] = field(default_factory=dict)
    """The smallest and largest along each axis, each with an image that has it."""
    sums: NDArray[np.unsignedinteger[Any]] | None = None
    squares: list[int] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """What befell boxes, such as "boxes_clipped"."""

    @property
    def skipped(self) -> int:
        return self.skipped_labels.total()

    def add(self, other: "RecordStats", pixels: bool = True) -> None:
        self.written += other.written
        self.record_bytes += other.record_bytes
        self.skipped_labels.update(other.skipped_labels)
        self.counts.update(other.counts)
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

    def channel_statistics(self) -> dict[str, list[float]]:
        if self.sums is None:
            return {}
        count = self.written * self.sums[0].size
        totals = [int(plane.sum()) for plane in self.sums]
        spreads = [count * q - total**2 for q, total in zip(self.squares, totals, strict=True)]
        return {
            "channel_mean": [total / count for total in totals],
            "channel_std": [spread**0.5 / count for spread in spreads],
        }

    def encode(self) -> tuple[dict[str, Any], bytes]:
        """As JSON values, and the pixel sums apart."""
        fields = {
            "written": self.written,
            "record_bytes": self.record_bytes,
            "skipped_labels": list(self.skipped_labels.items()),
            "shapes": list(self.shapes.items()),
            "sums_shape": None if self.sums is None else self.sums.shape,
            "squares": self.squares,
            "counts": self.counts,
        }
        return fields, b"" if self.sums is None else self.sums.astype(
            sums_type(self.written)
        ).tobytes()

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
        )


def extremes(shapes: dict[Shape, str]) -> dict[Shape, str]:
    if len(shapes) <= 2:
        return shapes
    kept: Sequence[Shape] = [
        pick(shapes, key=lambda shape: shape[axis]) for axis in range(3) for pick in (min, max)
    ]
    return {shape: shapes[shape] for shape in kept}
