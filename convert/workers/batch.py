"""What passes between the parent and a worker. The records themselves go through the ring."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from convert.entries import Row
from convert.errors import DamageError
from convert.fields import Field, Schema
from convert.formats.base import Format
from convert.metrics import Metrics
from convert.picture import Shape
from convert.plan import Shard
from convert.settings import Transform
from convert.stats import RecordStats
from convert.storage.root import Root

MAX_ROWS = 256  # So that a batch's pixel sums fit in 16 bits.
WHOLE_BATCH, STARTING = -1, -2  # In a status, in place of a row.


class Extent(NamedTuple):
    """Where a file lies in a bucket."""

    bucket: str
    offset: int
    size: int
    checksum: int


FilePlace = Extent | bytes | str
"""For a file that was read already: where it lies, its content, or why it is bad."""
Place = FilePlace | list[FilePlace] | None
"""Of a row's file, or of each if it has several."""


class BucketError(DamageError):
    """A bucket does not hold what was put in it."""


class Locator:
    """Says where a shard's files are. This one leaves them to be read from the root."""

    may_be_stale = False
    """A file that is bad here may have been repaired in the root since."""

    def places(self, shard: Shard, start: int, stop: int) -> list[Place] | None:
        return None

    def would_free(self, shard: Shard, done: int) -> bool:
        """Whether a checkpoint now would make room on the disk."""
        return False

    def free(self, shard: Shard, done: int) -> None:
        """So many of the shard's images are safely in the output."""


class Setup(NamedTuple):
    """All that a worker knows of the job."""

    root: Root
    format: Format
    schema: Schema
    readers: int | None
    image_timeout: float
    needs_dali: bool
    """False if DALI would be given none of the images."""
    splits: tuple[str, ...] = ()
    hashes: Path | None = None
    """Those of the held-out files, whose copies in earlier splits are dropped."""
    only_hashes: bool = False
    """The files are hashed, and no records are made."""
    transform: Transform | None = None
    only_types: bool = False
    """The transform is tried, and no records are made."""

    @property
    def record_size(self) -> int | None:
        return None if self.only_hashes else self.format.known_size(self.schema)


@dataclass
class Batch:
    """A run of a shard's rows, for one worker."""

    serial: int
    slot: int
    rows: list[Row]
    places: list[Place] | None = None
    offset: int | None = None
    """Where its records will lie in their file, unless an image before them is skipped."""
    split: str | None = None
    one_by_one: bool = False
    """A worker died on this batch, so find the row that is to blame."""
    lost_device: bool = False
    """A GPU failed while it had this batch, so all of it is decoded on the CPU."""
    on_cpu: set[int] = field(default_factory=set)
    """Rows that have crashed or hung DALI, by index."""
    given_up: dict[int, str] = field(default_factory=dict)
    """Rows that have brought workers down, by index, with the reason to skip them."""

    def avoids_dali(self, index: int) -> bool:
        return self.lost_device or index in self.on_cpu

    def __getstate__(self) -> dict[str, Any]:
        """Plain tuples pickle several times as fast, and the main process sends every row."""
        return vars(self) | {"rows": list(map(tuple, self.rows))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, rows=list(map(Row._make, state["rows"])))


@dataclass
class Outcome:
    """A worker's answer to a batch."""

    serial: int = 0
    handled: int = 0
    """How many of the rows. Fewer than all when their records filled the slot."""
    skips: dict[int, str] = field(default_factory=dict)
    drops: dict[int, str] = field(default_factory=dict)
    """For a copy, the reason is the number of the later split's entry that has the same file."""
    failure: str = ""
    """Of the user's function, at one of the skips. A trial goes on, and a run stops."""
    types: list[dict[str, Field]] = field(default_factory=list)
    """Where only that is asked: those of the fields of each sample that the function returned."""
    values: dict[int, Sequence[Any]] = field(default_factory=dict)
    """Those of the stored rows, where the schema has late fields."""
    hashes: list[int] = field(default_factory=list)
    """Of the files of the stored rows."""
    shapes: list[Shape] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """Of the records, and then of the pixel sums if there are any."""
    offsets: list[int] = field(default_factory=list)
    """Of those that lie in the slot. The others follow this message through the pipe."""
    checksum: int | None = None
    sums_shape: tuple[int, ...] | None = None
    stats: RecordStats = field(default_factory=RecordStats)
    """What only the worker knows of them. The parent adds the rest."""
    metrics: Metrics = field(default_factory=Metrics)

    def stored(self, rows: list[Row]) -> list[Row]:
        """Those of the batch's rows that have a record."""
        if self.values:
            return [rows[index]._replace(values=own) for index, own in self.values.items()]
        left_out = self.skips.keys() | self.drops.keys()
        return [row for index, row in enumerate(rows[: self.handled]) if index not in left_out]
