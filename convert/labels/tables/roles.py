"""What each column of a table is for. This is all that a reader is told about them."""

from dataclasses import dataclass, field

from convert.labels.tables.table import Table

IN_ONE_CELL = "Create ML"
"""As a format of boxes: one column has all those of an image."""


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

    @property
    def used(self) -> set[int]:
        parts = self.labels or (), self.boxes, self.frame, self.keep, self.group, self.split
        return {self.image}.union(*parts, self.angle)

    def label_columns(self, table: Table) -> list[int]:
        return self.unused(table) if self.labels is None else self.labels

    def unused(self, table: Table) -> list[int]:
        """Empty columns without a title do not count."""
        used = self.used
        spare = (at for at in range(table.width) if at not in used)
        return [at for at in spare if table.titles[at] or table.cells(at)]
