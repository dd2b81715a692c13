"""Boxes in a table: one on each row, or an image's all in one cell."""

import ast
import contextlib
import json
import re
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from convert import text
from convert.entries import Entries, place
from convert.errors import ConvertError, doubt, log
from convert.labels.boxes.builder import (
    BoxError,
    BoxesBuilder,
    Edges,
    from_centre,
    from_corners,
    number,
)
from convert.labels.boxes.coco import add_create_ml
from convert.labels.classes import class_name
from convert.labels.lines import NUMBER, LineError
from convert.labels.numbers import DecimalMarks, with_point
from convert.labels.roles import Roles, keep_advice, label_candidates, option_value
from convert.labels.rows import Owners, Rows, categories, with_stored_classes, without_missing
from convert.labels.rules import Rules
from convert.labels.tables import Table
from convert.labels.textfile import as_text
from convert.names import plain_cell

_TO_EDGES: dict[str, Callable[[float, float, float, float], Edges]] = {
    "xyxy": from_corners,
    "xywh": lambda left, top, width, height: (left, top, width, height),
    "cxcywh": from_centre,
    "yolo": from_centre,
}
_IN_ONE_CELL, _UNKNOWN = "Create ML", "unknown"
_SIZE = ("(?:b?box)?w(?:idth)?", "(?:b?box)?h(?:eight)?")
_CONVENTIONS = [
    (
        ("xmin|minx|x1|left", "ymin|miny|y1|top", "xmax|maxx|x2|right", "ymax|maxy|y2|bottom"),
        "xyxy",
    ),
    (("xmin|minx|x1|left|bboxx", "ymin|miny|y1|top|bboxy", *_SIZE), "xywh"),
    (
        ("cx|xc|xcent(?:er|re)|cent(?:er|re)x", "cy|yc|ycent(?:er|re)|cent(?:er|re)y", *_SIZE),
        "cxcywh",
    ),
    (("x", "y", *_SIZE), _UNKNOWN),
]
_ANGLE = "(?:b?box)?(?:angle|rotation|theta)(?:angle|deg|degrees|rad|radians)?"
_NUMBERED = re.compile("[xy][0-9]")
_COORDINATE = re.compile(
    r".*?(?:(?:^|box|roi|rect)[xy]|[xy](?:[0-9]|min|max)|left|top|right|bottom)"
)
_FOUR_NUMBERS = re.compile(rb"[\[(]\s*(?:[-0-9.e]+[\s,]+){3}[-0-9.e]+\s*[\])]")
_FORMAT_ADVICE = (
    "--box-format xyxy (corners), xywh (top left corner and size) or cxcywh (centre and size)"
)
_LABEL_TITLES = (
    "(?:label|class|category)name",
    "label|class|category|object",
    "name",
    ".*(label|class|categor).*",
)


class BoxColumns(NamedTuple):
    """Where a table has its boxes, and what their numbers mean."""

    columns: list[int]
    convention: str


def find_boxes(table: Table, roles: Roles, rules: Rules) -> BoxColumns | None:
    if roles.boxes:
        return BoxColumns(roles.boxes, rules.box_format)
    if rules.multi_label:
        return None
    free = roles.unused(table)
    if not table.header:
        return BoxColumns([1, 2, 3, 4], "xyxy") if _is_retinanet(table, roles) else None
    for patterns, convention in _CONVENTIONS:
        if len(edges := _titled(table, free, *patterns)) == 4:
            return BoxColumns(edges, convention)
    for at in free:
        if any(re.match(rb"""[\[{].*["']coordinates["']""", cell) for cell in table.cells(at)):
            return BoxColumns([at], _IN_ONE_CELL)
    return None


def _titled(table: Table, columns: list[int], *patterns: str) -> list[int]:
    """For each pattern that matches, the column with the longest title."""
    titles = table.titles
    matches = ([at for at in columns if re.fullmatch(p, titles[at])] for p in patterns)
    return [max(found, key=lambda at: len(titles[at])) for found in matches if found]


def _is_retinanet(table: Table, roles: Roles) -> bool:
    """keras-retinanet's rows have no header: path, x1, y1, x2, y2, class name."""
    cells = next((cells for _, cells in table.sample if any(cells[1:])), [])
    numeric = [bool(NUMBER.fullmatch(cell)) for cell in cells[1:] if cell]
    return roles.image == 0 and numeric == [True, True, True, True, False]


def check_for_lost_boxes(table: Table, roles: Roles, could_hold: bool) -> None:
    """Refuse or warn if a table that is read for its labels seems to have boxes too."""
    free, titles = roles.unused(table), table.titles
    numeric = [at for at in free if table.is_numeric(at)]
    coordinates = [at for at in numeric if _COORDINATE.fullmatch(titles[at])]
    sizes = _titled(table, numeric, ".*(w|width)", ".*(h|height)")
    if len(coordinates) >= 4 or len(coordinates) == len(sizes) == 2:
        problem = (
            f"the columns {table.shown(coordinates)} look like a box's coordinates. "
            + _advice(table, numeric)
        )
    elif cells := [at for at in free if _holds_boxes(table, at)]:
        problem = (
            f"the column {table.shown(cells[:1])} looks like boxes, which are not read from one "
            "cell. Give each box a row, and name its four columns with --box-columns. "
            + keep_advice(option_value(table, cells[:1]))
        )
    else:
        return
    if could_hold:
        raise ConvertError(f"{table.top}: {problem} For labels alone, add --label-column.")
    log.warning(f"{table.top}: no boxes are read, though {problem}")


def _holds_boxes(table: Table, column: int) -> bool:
    cells = [cell for cell in table.cells(column) if cell != b"[]"]
    return bool(cells) and all(map(_FOUR_NUMBERS.search, cells[:20]))


def _advice(table: Table, columns: list[int]) -> str:
    """It names the columns, if their titles tell which is which."""
    titles, example = table.titles, "A,B,C,D"
    xs, ys = (
        [at for at in columns if re.search(f"{axis}([0-9]|min|max)$", titles[at])] for axis in "xy"
    )
    if len(xs) == len(ys) == 2:
        example = option_value(table, [xs[0], ys[0], xs[1], ys[1]])
    return f"Name the box's four columns with --box-columns {example}, and add {_FORMAT_ADVICE}."


def _box_roles(table: Table, roles: Roles, layout: BoxColumns, format_given: bool) -> Roles:
    guessed, titles = not roles.boxes, table.titles
    roles = replace(roles, boxes=layout.columns)
    if layout.convention == _IN_ONE_CELL:
        return replace(roles, labels=[])
    if layout.convention == _UNKNOWN:
        raise ConvertError(
            f"{table.top}: x and y may be a box's centre or its corner. Add --box-columns "
            f"{option_value(table, layout.columns)}, with --box-format xywh for the top left "
            "corner, or cxcywh for the centre."
        )
    numbered = [at for at, title in enumerate(titles) if _NUMBERED.fullmatch(title)]
    if guessed and layout.columns[0] in numbered and set(numbered) - set(layout.columns):
        raise ConvertError(
            f"{table.top}: the titles {table.shown(numbered)} do not tell which columns give the "
            f"box. {_advice(table, numbered)}"
        )
    frame = _titled(table, roles.unused(table), "(?:image|img)?width", "(?:image|img)?height")
    if len(frame) == 2 and layout.convention != "yolo" and not _is_box_size(table, layout, frame):
        roles = replace(roles, frame=frame)
    if layout.convention == "xyxy" and not format_given and _are_titled_as_size(table, layout):
        doubt(
            f"{table.top}: by their titles, {table.shown(layout.columns[2:])} are a size, and "
            f"would be read as a corner. Add {_FORMAT_ADVICE}."
        )
    roles = replace(roles, angle=_titled(table, roles.unused(table), _ANGLE))
    if roles.labels is not None:
        return roles
    labels = _titled(table, roles.unused(table) + roles.keep, *_LABEL_TITLES)[:1]
    labels = labels or (label_candidates(table, roles)[1] if table.header else roles.unused(table))
    if len(labels) > 1 or (guessed and not labels):
        advice = f"If all are of one class, add --box-columns {option_value(table, layout.columns)}"
        raise ConvertError(
            f"{table.top}: the boxes need a column of labels. Name it with --label-column."
            + ("" if labels else f" {advice} --box-format {layout.convention}.")
        )
    if not labels:
        log.warning(f"{table.top}: no column is read as the label, so each box gets 'object'.")
    return replace(roles, labels=labels)


def _are_titled_as_size(table: Table, layout: BoxColumns) -> bool:
    return (
        len(_titled(table, layout.columns[2:], r".*width.*|(.*box)?w", r".*height.*|(.*box)?h"))
        == 2
    )


def _is_box_size(table: Table, layout: BoxColumns, frame: list[int]) -> bool:
    """Whether columns titled width and height repeat the box's own, and are not the image's."""
    matches = []
    for _, row in table.sample:
        with contextlib.suppress(ValueError, IndexError):
            *edges, width, height = (float(with_point(row[at])) for at in layout.columns + frame)
            size = _TO_EDGES[layout.convention](*edges)[2:]
            matches.append(abs(size[0] - width) <= 1 and abs(size[1] - height) <= 1)
    return any(matches) and all(matches)


def read_boxes(table: Table, roles: Roles, layout: BoxColumns, rules: Rules) -> Entries:
    roles = _box_roles(table, roles, layout, rules.box_format_given)
    rules = with_stored_classes(table, roles, rules)
    class_of = cache(partial(_class_of, rules))
    builder = BoxesBuilder(table.origin, rules.classes, fractions=layout.convention == "yolo")
    rows, marks = Rows(table, roles, rules), DecimalMarks(table.decimal_comma)
    owners, all_lines, backwards = array("I"), array("I"), array("I")
    for lines, columns in rows:
        all_lines.extend(lines)
        for at in (*roles.boxes, *roles.frame, *roles.angle, *(roles.labels or ())):
            columns[at] = without_missing(columns[at], rules)
        for index, line in enumerate(lines):
            row = {at: cells[index] for at, cells in columns.items()}
            where = place(table.origin, table.unit, line)
            marks.note([row[at] for at in roles.boxes + roles.frame], line)
            try:
                image = builder.image(row[roles.image], line, *(_text(row[a]) for a in roles.frame))
                owners.append(image)
                with builder.one_box(image, where):
                    if layout.convention == _IN_ONE_CELL:
                        add_create_ml(_parse_cell(row[roles.boxes[0]]), image, builder, where)
                    elif any(row[at] for at in roles.boxes):
                        edges = [number(_text(row[at]), f"column {at + 1}") for at in roles.boxes]
                        for at in roles.angle:
                            if number(_text(row[at]) or 0, f"column {at + 1}"):
                                raise BoxError(
                                    f"the column {table.shown([at])} rotates it. Give the upright "
                                    "box around it, and remove that column"
                                )
                        label = class_of(row[roles.labels[0]]) if roles.labels else "object"
                        builder.box(image, label, _TO_EDGES[layout.convention](*edges))
                        if edges[2] < edges[0] or edges[3] < edges[1]:
                            backwards.append(line)
            except LineError as error:
                raise error.at(table.origin, line, table.unit) from None
    marks.check(table.origin, table.unit)
    is_assumed = layout.convention == "xyxy" and not rules.box_format_given
    # Turi Create's example has xMin, xMax, yMin, yMax. No size is written in that order.
    if is_assumed and layout.columns[1] < layout.columns[2] and len(backwards) > len(owners) / 10:
        doubt(
            LineError(
                f"the box's second corner is left of its first or above it, as in "
                f"{text.count(len(backwards), 'row')} of {len(owners):,}. If those columns are a "
                f"size, add --box-columns {option_value(table, layout.columns)} --box-format xywh. "
                "If they are a corner, add the same with xyxy"
            ).at(table.origin, backwards[0], table.unit)
        )
    entries = builder.entries(table.unit, "", categories(table, roles), keep_numbers=True)
    entries = rows.complete(entries, Owners(owners, all_lines))
    return replace(entries, reading=f"{entries.reading} Box format: {layout.convention}.")


def _class_of(rules: Rules, cell: bytes) -> str:
    """A number stands for its class, where the classes are known. A box cannot do without one."""
    name, plain = class_name(cell), plain_cell(cell)
    if not rules.classes or not name:
        return "" if plain == b"-1" else class_name(plain)
    number = rules.single(cell if name in rules.classes else plain)
    return "" if number < 0 else rules.classes.names[number]


def _text(cell: bytes) -> str:
    return with_point(cell).decode(errors="replace")


def _parse_cell(cell: bytes) -> object:
    """As JSON writes it, or as pandas does."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(as_text(cell) or "[]")
    raise BoxError("its boxes are not valid JSON")
