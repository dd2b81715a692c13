"""Boxes in a table: one on each row, or an image's all in one cell, as Create ML has them."""

from array import array
from functools import cache, partial

from convert.entries import Entries, place
from convert.errors import doubt
from convert.labels.boxes.builder import TO_EDGES, BoxError, BoxesBuilder, json_object, number
from convert.labels.classes import class_name
from convert.labels.errors import LineError
from convert.labels.numbers import DecimalMarks, with_point
from convert.labels.rules import Rules
from convert.labels.tables.rows import Rows, categories
from convert.labels.tables.table import IN_ONE_CELL, Roles, Table
from convert.labels.textfile import as_text, parse_literal
from convert.names import plain_cell


def read_boxes(table: Table, roles: Roles, rules: Rules) -> Entries:
    in_one_cell = roles.box_format == IN_ONE_CELL
    class_of = cache(partial(_class_of, rules))
    builder = BoxesBuilder(table.origin, rules.classes, fractions=roles.box_format == "yolo")
    rows, marks = Rows(table, roles, rules), DecimalMarks(table.decimal_comma)
    owners, all_lines, backwards = array("I"), array("I"), array("I")
    for lines, columns in rows:
        all_lines.extend(lines)
        for index, line in enumerate(lines):
            row = {at: cells[index] for at, cells in columns.items()}
            where = place(table.origin, table.unit, line)
            marks.note([row[at] for at in roles.boxes + roles.frame], line)
            try:
                image = builder.image(row[roles.image], line, *(_text(row[a]) for a in roles.frame))
                owners.append(image)
                with builder.one_box(image, where):
                    if in_one_cell:
                        _add_create_ml(row[roles.boxes[0]], image, builder)
                    elif any(row[at] for at in roles.boxes):
                        edges = _edges(row, table, roles)
                        label = class_of(row[roles.labels[0]]) if roles.labels else "object"
                        builder.box(image, label, TO_EDGES[roles.box_format](*edges))
                        if edges[2] < edges[0] or edges[3] < edges[1]:
                            backwards.append(line)
            except LineError as error:
                raise error.at(table.origin, line, table.unit) from None
    marks.check(table.origin, table.unit)
    is_assumed = roles.box_format == "xyxy" and rules.box_format == "auto"
    # Turi Create's example has xMin, xMax, yMin, yMax. No size is written in that order.
    if is_assumed and roles.boxes[1] < roles.boxes[2] and len(backwards) > len(owners) / 10:
        doubt(
            f"{place(table.origin, table.unit, backwards[0])}: the box's second corner is left of "
            "its first or above it. If those columns are a size, add --box-columns "
            f"{table.typed(roles.boxes)} --box-format xywh. Otherwise add the same with xyxy."
        )
    entries = builder.entries(table.unit, categories(table, roles), keep_numbers=not in_one_cell)
    return rows.complete(entries, owners, all_lines)


def _edges(row: dict[int, bytes], table: Table, roles: Roles) -> list[float]:
    for at in roles.angle:
        if number(_text(row[at]) or 0, f"column {at + 1}"):
            raise BoxError(
                f"the column {table.shown([at])} rotates it. Give the upright box around it, and "
                "remove that column"
            )
    return [number(_text(row[at]), f"column {at + 1}") for at in roles.boxes]


def _class_of(rules: Rules, cell: bytes) -> str:
    """A number stands for its class, where the classes are known. A box cannot do without one."""
    name, plain = class_name(cell), plain_cell(cell)
    if not rules.classes or not name:
        return "" if plain == b"-1" else class_name(plain)
    number = rules.single(cell if name in rules.classes else plain)
    return "" if number < 0 else rules.classes.names[number]


def _text(cell: bytes) -> str:
    return with_point(cell).decode(errors="replace")


def _add_create_ml(cell: bytes, image: int, builder: BoxesBuilder) -> None:
    boxes = parse_literal(as_text(cell), default=cell)
    for box in boxes if isinstance(boxes, list) else [boxes] if boxes else []:
        item = json_object(box, "a box")
        sides = json_object(item.get("coordinates"), '"coordinates"')
        edges = (number(sides.get(key), f'"{key}"') for key in ("x", "y", "width", "height"))
        builder.box(image, item.get("label"), TO_EDGES["cxcywh"](*edges))
