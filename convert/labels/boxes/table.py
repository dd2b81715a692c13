"""Boxes in a table, one on each row."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from convert.entries import Entries
from convert.errors import ConvertError
from convert.labels.boxes.builder import BoxesBuilder, around, between, number
from convert.labels.classes import Classes
from convert.labels.lines import NUMBER, LineError
from convert.labels.tables import DecimalMarks, Table, is_aside, with_point
from convert.storage.root import Exists

ToEdges = Callable[[float, float, float, float], tuple[float, ...]]
_SIZE = ("(?:b?box)?w(?:idth)?", "(?:b?box)?h(?:eight)?")
_CONVENTIONS: list[tuple[tuple[str, ...], ToEdges | None]] = [
    (
        ("xmin|minx|x1|left", "ymin|miny|y1|top", "xmax|maxx|x2|right", "ymax|maxy|y2|bottom"),
        between,
    ),
    (("xmin|minx|x1|left|bboxx", "ymin|miny|y1|top|bboxy", *_SIZE), lambda *edges: edges),
    (
        ("cx|xc|xcent(?:er|re)|cent(?:er|re)x", "cy|yc|ycent(?:er|re)|cent(?:er|re)y", *_SIZE),
        around,
    ),
    (("x", "y", *_SIZE), None),
]
_LABELS = (
    "(?:label|class|category)name",
    "label|class|category|object",
    "name",
    ".*(label|class|categor).*",
)


class Columns(NamedTuple):
    """Where a table has each part of a box."""

    edges: list[int]
    to_edges: ToEdges | None
    """None where x and y may be the centre or a corner."""
    label: int | None
    frame: list[int]


def box_columns(table: Table) -> Columns | None:
    if not table.header:
        return _RETINANET if _is_retinanet(table) else None
    titles = {at: title for at, title in enumerate(table.titles) if at != table.name_column}

    def find(*patterns: str) -> list[int]:
        """Of each pattern that matches, the column with the fullest title."""
        matches = ([at for at in titles if re.fullmatch(p, titles[at])] for p in patterns)
        return [max(found, key=lambda at: len(titles[at])) for found in matches if found]

    for patterns, to_edges in _CONVENTIONS:
        if len(edges := find(*patterns)) == 4:
            titles = {at: title for at, title in titles.items() if at not in edges}
            frame = find("(?:image|img)?width", "(?:image|img)?height")
            return Columns(edges, to_edges, next(iter(find(*_LABELS)), None), frame)
    return None


_RETINANET = Columns([1, 2, 3, 4], between, 5, [])


def _is_retinanet(table: Table) -> bool:
    """keras-retinanet's rows have no header: path, x1, y1, x2, y2, class name."""
    cells = next((cells for _, cells in table.sample if any(cells[1:])), [])
    numeric = [bool(NUMBER.fullmatch(cell)) for cell in cells[1:] if cell]
    return table.name_column == 0 and numeric == [True, True, True, True, False]


def parse_box_table(
    blocks: Iterable[tuple[int, bytes]],
    table: Table,
    columns: Columns,
    origin: str,
    exists: Exists,
    classes: Classes | None,
) -> Entries:
    if columns.to_edges is None:
        raise ConvertError(
            f"{origin}:{table.header_line}: x and y may be a box's centre or its corner. "
            "Name these columns cx and cy, or left and top."
        )
    if columns.label is None:
        raise ConvertError(f"{origin}:{table.header_line}: the boxes need a column named label.")
    builder, marks = BoxesBuilder(origin, classes), DecimalMarks(table.separator)
    for line, cells in table.rows(blocks, origin):
        if is_aside(cells, table.name_column, exists):
            continue
        cells += [b""] * (columns.label + 1 - len(cells))
        marks.note([cells[at] for at in columns.edges + columns.frame], line)
        edges, frame = (
            [with_point(cells[at]).decode(errors="replace") for at in group]
            for group in (columns.edges, columns.frame if len(columns.frame) == 2 else [])
        )
        try:
            image = builder.image(cells[table.name_column], line, *frame)
            if any(edges):
                pairs = zip(edges, columns.edges, strict=True)
                numbers = (number(edge, f"column {at + 1}") for edge, at in pairs)
                builder.box(image, cells[columns.label], columns.to_edges(*numbers))
        except LineError as error:
            raise error.at(origin, line) from None
    marks.check(origin)
    return builder.entries()
