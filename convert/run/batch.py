"""What passes between the parent and a worker. The records themselves go through the ring."""

from dataclasses import dataclass, field

from convert.entries import Row
from convert.meter import Meter
from convert.picture import Shape

MAX_ROWS = 256  # So that a batch's pixel sums fit in 16 bits.


@dataclass
class Batch:
    serial: int
    slot: int
    rows: list[Row]
    condemned: dict[int, str] = field(default_factory=dict)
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
    meter: Meter = field(default_factory=Meter)
