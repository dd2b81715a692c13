"""A LIST that has columns, whichever kind of file holds them, and what each column is for."""

import re
import shlex
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from convert import text
from convert.columns import ScalarsBuilder
from convert.errors import ConvertError
from convert.fields import Scalar
from convert.labels.numbers import NUMBER, with_point
from convert.labels.textfile import as_text, raw
from convert.options import ColumnName

Cells = list[bytes]
SAMPLE_ROWS = 1000
_MAX_SHOWN = 12
IN_ONE_CELL = "Create ML"
"""As a format of boxes: one column has all those of an image."""


class Chunk(NamedTuple):
    """Some rows, column by column, so that no Python code need run for each of them."""

    lines: Sequence[int]
    columns: dict[int, list[Any]]


@dataclass(frozen=True)
class Table(ABC):
    """Its first rows tell what the columns are, and `chunks` then brings all rows, once."""

    origin: str
    unit: str
    """What the numbers of its rows count."""
    header: Cells
    """Empty if the table has none."""
    sample: list[tuple[int, Cells]]
    """The first rows of data, with their lines."""

    @abstractmethod
    def chunks(self, columns: Collection[int] | None, image: int) -> Iterator[Chunk]:
        """With these columns, or with all. The column `image` tells which rows are data."""

    def texts(self, values: list[Any]) -> Cells:
        """One column of a chunk, as a CSV would spell it."""
        return values

    @abstractmethod
    def collect(self, values: list[Any], builder: ScalarsBuilder) -> None:
        """Add one column of a chunk, with its types."""

    def declared(self, column: int) -> Scalar | None:
        """Its type, if the file stores that."""
        return None

    def class_names(self, column: int) -> list[str] | None:
        """The class of each number in a column, if the file stores that."""
        return None

    def categories(self, column: int) -> list[str]:
        """All the names that a column of names may hold, if the file stores that."""
        return []

    def point_may_group_thousands(self) -> bool:
        return False

    @property
    def decimal_comma(self) -> bool:
        """Whether a file of its kind usually has one."""
        return False

    @property
    def top(self) -> str:
        """The place to name in a message about its columns."""
        return self.origin

    @cached_property
    def width(self) -> int:
        return len(self.header) or max((len(cells) for _, cells in self.sample), default=0)

    @cached_property
    def titles(self) -> list[str]:
        return [title(cell) for cell in self.header] or [""] * self.width

    @cached_property
    def _by_title(self) -> "Titles":
        return Titles(self.header)

    def cells(self, column: int) -> Cells:
        """The column's cells in the sample, without the empty ones."""
        return [row[column] for _, row in self.sample if len(row) > column and row[column]]

    def is_numeric(self, column: int) -> bool:
        return any(NUMBER.fullmatch(with_point(cell)) for cell in self.cells(column))

    def name(self, column: int) -> str:
        """The column's title, or its number if the title is missing or repeated."""
        cell = self.header[column] if self.header else b""
        return as_text(cell) if cell and len(self._by_title.exact[cell]) == 1 else str(column + 1)

    def shown(self, columns: Sequence[int]) -> str:
        names = ", ".join(text.show(self.name(column)[:40]) for column in columns[:_MAX_SHOWN])
        more = len(columns) - _MAX_SHOWN
        return f"{names} and {more:,} more" if more > 0 else names

    def option_value(self, columns: Iterable[int]) -> tuple[str, ...]:
        """By their titles, where the command line can spell those, or else by their numbers."""
        names = ((self.name(at), str(at + 1)) for at in columns)
        return tuple(name if name.isprintable() and "," not in name else at for name, at in names)

    def typed(self, columns: Iterable[int]) -> str:
        """As the user would type them after an option."""
        return shlex.quote(",".join(self.option_value(columns)))

    def has(self, name: str) -> bool:
        return bool(self._by_title.columns(name)) or (
            is_number(name) and 0 < int(name) <= self.width
        )

    def find(self, name: ColumnName, option: str) -> int:
        """A title wins over a number that is spelled alike."""
        found = self._by_title.columns(name) if isinstance(name, str) else []
        name = str(name)
        if len(found) > 1:
            numbers = " or ".join(str(column + 1) for column in found)
            raise ConvertError(
                f"{self.top}: several columns are titled {text.show(name)}. Give {option} "
                f"a number: {numbers}."
            )
        if found:
            return found[0]
        if is_number(name) and 1 <= int(name) <= self.width:
            return int(name) - 1
        known = f"It has no header, so give a number from 1 to {self.width}."
        if self.header:
            known = f"Its columns are {self.shown(range(self.width))}."
        raise ConvertError(f"{option}: {self.origin} has no column '{text.show(name)}'. {known}")


def title(cell: bytes) -> str:
    """A header's cell in lower case, and with only its letters and digits."""
    return re.sub(r"[\W_]", "", as_text(cell).lower())


def is_number(name: ColumnName) -> bool:
    return bool(re.fullmatch("[0-9]{1,10}", str(name)))


class Titles:
    """Finds a header's columns. There may be thousands."""

    def __init__(self, header: Cells) -> None:
        self.exact = defaultdict[bytes, list[int]](list)
        self._loose = defaultdict[str, list[int]](list)
        for at, cell in enumerate(header):
            self.exact[cell].append(at)
            self._loose[as_text(cell).casefold()].append(at)

    def columns(self, name: str) -> list[int]:
        """Those with exactly this title, or else those that differ only in case or encoding."""
        return self.exact.get(raw(name)) or self._loose.get(name.strip().casefold(), [])


@dataclass(frozen=True)
class Roles:
    """Which columns hold what, by index from 0."""

    image: int
    labels: list[int] | None = None
    """None for all the others in a row, however many it has."""
    boxes: list[int] = field(default_factory=list)
    box_format: str = ""
    frame: list[int] = field(default_factory=list)
    """The image's width and height, beside boxes."""
    angle: list[int] = field(default_factory=list)
    """By which a box is rotated."""
    keep: list[int] = field(default_factory=list)
    group: list[int] = field(default_factory=list)
    split: list[int] = field(default_factory=list)
    sources: dict[str, int] = field(default_factory=dict)
    """Those that become captions, masks, pairs or boxes, by the names that they were given."""

    @property
    def used(self) -> set[int]:
        parts = self.labels or (), self.boxes, self.frame, self.keep, self.group, self.split
        return {self.image}.union(*parts, self.angle, self.sources.values())

    def label_columns(self, table: Table) -> list[int]:
        return self.unused(table) if self.labels is None else self.labels

    def unused(self, table: Table) -> list[int]:
        """Empty columns without a title do not count."""
        used = self.used
        spare = (at for at in range(table.width) if at not in used)
        return [at for at in spare if table.titles[at] or table.cells(at)]
