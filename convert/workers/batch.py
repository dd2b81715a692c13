"""What passes between the parent and a worker. The records themselves go through the ring."""

from dataclasses import dataclass, field
from typing import NamedTuple

from convert.entries import Row
from convert.errors import DamageError
from convert.picture import Shape
from convert.stats import Metrics

MAX_ROWS = 256  # So that a batch's pixel sums fit in 16 bits.
WHOLE_BATCH = -1


class Extent(NamedTuple):
    bucket: str
    offset: int
    size: int
    checksum: int


Place = Extent | bytes | str | None
"""For a file that was read already: where it lies, its content, or why it is bad."""


class BucketError(DamageError):
    """A bucket does not hold what was put in it."""


@dataclass
class Batch:
    serial: int
    slot: int
    rows: list[Row]
    places: list[Place] | None = None
    one_by_one: bool = False
    """DALI died on this batch, so find the row that is to blame."""
    on_cpu: set[int] = field(default_factory=set)
    given_up: dict[int, str] = field(default_factory=dict)
    """Rows that have brought workers down, by index, with the reason to skip them."""


@dataclass
class Outcome:
    handled: int = 0
    """How many of the rows. Fewer than all when their records filled the slot."""
    skips: dict[int, str] = field(default_factory=dict)
    shapes: list[Shape] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """Of the records, and then of the pixel sums if there are any."""
    in_slot: int = 0
    """How many of those lie in the slot. The others follow this message through the pipe."""
    sums_shape: Shape | None = None
    squares: list[int] = field(default_factory=list)
    metrics: Metrics = field(default_factory=Metrics)

    @property
    def busy(self) -> float:
        return sum(self.metrics.seconds[stage] for stage in ("decode", "resize", "serialize"))
