"""Whether a table holds boxes, and in which columns, as its titles and first cells show."""

import contextlib
import re
from dataclasses import replace

from convert.errors import ConvertError, doubt, log
from convert.labels.boxes.builder import TO_EDGES
from convert.labels.guess.columns import label_candidates
from convert.labels.numbers import NUMBER, with_point
from convert.labels.rules import Rules
from convert.labels.tables.table import IN_ONE_CELL, Roles, Table

_LEFT, _TOP = "xmin|minx|x1|left", "ymin|miny|y1|top"
_SIZE = ("(?:b?box)?w(?:idth)?", "(?:b?box)?h(?:eight)?")
_TITLES = {
    "xyxy": (_LEFT, _TOP, "xmax|maxx|x2|right", "ymax|maxy|y2|bottom"),
    "xywh": (f"{_LEFT}|bboxx", f"{_TOP}|bboxy", *_SIZE),
    "cxcywh": ("cx|xc|xcent(er|re)|cent(er|re)x", "cy|yc|ycent(er|re)|cent(er|re)y", *_SIZE),
}
_ANY_SIZE = (".*width.*|(.*box)?w", ".*height.*|(.*box)?h")
_ANGLE = "(?:b?box)?(?:angle|rotation|theta)(?:angle|deg|degrees|rad|radians)?"
_LABELS = (
    "(?:label|class|category)name",
    "label|class|category|object",
    "name",
    ".*(label|class|categor).*",
)
_COORDINATE = re.compile(
    r".*?(?:(?:^|box|roi|rect)[xy]|[xy](?:[0-9]|min|max)|left|top|right|bottom)"
)
_FOUR_NUMBERS = re.compile(rb"[\[(]\s*(?:[-0-9.e]+[\s,]+){3}[-0-9.e]+\s*[\])]")
_CREATE_ML = re.compile(rb"""[\[{].*["']coordinates["']""")
_OBJECTS = re.compile(rb"""[\[{].*["']bbox["']\s*:""", re.DOTALL)
_FORMATS = (
    "--box-format xyxy (corners), xywh (top left corner and size) or cxcywh (centre and size)"
)


def box_roles(table: Table, roles: Roles, rules: Rules) -> Roles | None:
    """`roles` has the columns that the options name. None means that the table has no boxes."""
    if roles.boxes:
        if rules.multi_label:
            raise ConvertError("--box-columns cannot be combined with --tags or several labels.")
        if rules.box_format != "auto":
            return _around_boxes(table, replace(roles, box_format=rules.box_format), named=True)
        if len(_titled(table, roles.boxes[2:], *_ANY_SIZE)) == 2:
            doubt(
                f"{table.top}: by their titles, {table.shown(roles.boxes[2:])} are a size, and "
                f"would be read as a corner. Add {_FORMATS}."
            )
        return _around_boxes(table, replace(roles, box_format="xyxy"), named=True)
    if rules.multi_label or rules.box_format == "none":
        return None
    if not (found := _find_boxes(table, roles, rules)):
        _refuse_unread_boxes(table, roles)
        return None
    roles = replace(roles, boxes=found[0], box_format=found[1])
    if roles.box_format == IN_ONE_CELL:
        return replace(roles, labels=[])
    return _around_boxes(table, roles, named=False)


def objects_column(table: Table, labels: list[int] | None) -> list[int]:
    """Hugging Face's, unless the user has named another column for the label."""
    columns = range(table.width) if labels is None else labels
    return [at for at in columns if any(map(_OBJECTS.match, table.cells(at)))][:1]


def _find_boxes(table: Table, roles: Roles, rules: Rules) -> tuple[list[int], str] | None:
    """Their columns and their format."""
    if not table.header:  # keras-retinanet's rows are path, x1, y1, x2, y2 and class name.
        cells = next((cells for _, cells in table.sample if any(cells[1:])), [])
        numeric = [bool(NUMBER.fullmatch(cell)) for cell in cells[1:] if cell]
        is_retinanet = roles.image == 0 and numeric == [True, True, True, True, False]
        return ([1, 2, 3, 4], "xyxy") if is_retinanet else None
    free = roles.unused(table)
    numbered = [at for at, title in enumerate(table.titles) if re.fullmatch("[xy][0-9]", title)]
    for box_format, patterns in _TITLES.items():
        if len(edges := _titled(table, free, *patterns)) == 4:
            if edges[0] in numbered and {*numbered} - {*edges}:  # Such as x0, y0, x1, y1.
                raise _unclear(table, numbered)
            return edges, box_format
    if len(edges := _titled(table, free, "x", "y", *_SIZE)) == 4:  # A corner, or the centre?
        raise _unclear(table, edges)
    in_cells = [at for at in free if any(map(_CREATE_ML.match, table.cells(at)))]
    if table.unit == "item" and not rules.columns:  # Its first images may have no boxes.
        in_cells = _titled(table, free, "annotation", "annotations") or in_cells
    if len(in_cells) > 1:
        raise ConvertError(f"{table.top}: several columns hold boxes: {table.shown(in_cells)}.")
    return (in_cells, IN_ONE_CELL) if in_cells else None


def _titled(table: Table, columns: list[int], *patterns: str) -> list[int]:
    """For each pattern that matches, the column with the longest title."""
    titles = table.titles
    matches = ([at for at in columns if re.fullmatch(p, titles[at])] for p in patterns)
    return [max(found, key=lambda at: len(titles[at])) for found in matches if found]


def _refuse_unread_boxes(table: Table, roles: Roles) -> None:
    """Whoever names the labels of such a table is taken to want only those."""
    if roles.labels is not None:
        return
    free = roles.unused(table)
    numeric = [at for at in free if table.is_numeric(at)]
    coordinates = [at for at in numeric if _COORDINATE.fullmatch(table.titles[at])]
    sizes = _titled(table, numeric, ".*(w|width)", ".*(h|height)")
    if len(coordinates) >= 4 or len(coordinates) == len(sizes) == 2:
        doubt(_unclear(table, coordinates))
    for at in free:
        cells = [cell for cell in table.cells(at) if cell != b"[]"]
        if cells and all(map(_FOUR_NUMBERS.search, cells[:20])):
            doubt(
                f"{table.top}: the column {table.shown([at])} looks like boxes, but each needs a "
                "row, and four columns named by --box-columns. To store it as it is, add --keep "
                f"{table.typed([at])}. For labels alone, add --box-format none."
            )


def _unclear(table: Table, columns: list[int]) -> ConvertError:
    return ConvertError(
        f"{table.top}: the columns {table.shown(columns)} seem to give a box, but their titles do "
        f"not tell how. Name its four columns with --box-columns, x before y, and add {_FORMATS}. "
        "For labels alone, add --box-format none."
    )


def _around_boxes(table: Table, roles: Roles, named: bool) -> Roles:
    """With the columns of the image's size, the angle and the label."""
    frame = _titled(table, roles.unused(table), "(?:image|img)?width", "(?:image|img)?height")
    if len(frame) == 2 and roles.box_format != "yolo" and not _is_box_size(table, roles, frame):
        roles = replace(roles, frame=frame)
    roles = replace(roles, angle=_titled(table, roles.unused(table), _ANGLE))
    if roles.labels is not None:
        return roles
    labels = _titled(table, roles.unused(table) + roles.keep, *_LABELS)[:1]
    labels = labels or (label_candidates(table, roles)[1] if table.header else roles.unused(table))
    if len(labels) > 1 or not (named or labels):
        raise ConvertError(
            f"{table.top}: the boxes need a column of labels. Name it with --label-column. If "
            f"there is none, add --box-columns {table.typed(roles.boxes)} --box-format "
            f"{roles.box_format}. If the edges are labels to learn, add --multi-label."
        )
    if not labels:
        log.warning(f"{table.top}: no column is read as the label, so each box gets 'object'.")
    return replace(roles, labels=labels)


def _is_box_size(table: Table, roles: Roles, frame: list[int]) -> bool:
    """Whether columns titled width and height repeat the box's own, and are not the image's."""
    matches = []
    for _, row in table.sample:
        with contextlib.suppress(ValueError, IndexError):
            *edges, width, height = (float(with_point(row[at])) for at in roles.boxes + frame)
            size = TO_EDGES[roles.box_format](*edges)[2:]
            matches.append(abs(size[0] - width) <= 1 and abs(size[1] - height) <= 1)
    return any(matches) and all(matches)
