"""What the numbers on a row of a YOLO file mean, when there are more than a box's four.

They may be an outline, or a box with keypoints, a confidence or a track's id. One row cannot tell,
so the set's rows are judged together.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from convert.labels.boxes.builder import BoxError, Edges, from_centre, from_corners
from convert.labels.errors import LineError

_Values = list[float]
_ROWS_SAMPLED = 2000
_SLACK = 0.02
_AMBIGUOUS = (
    "this row may be an outline, or a box with further values. Add a line to data.yaml: "
    "'task: segment' for outlines, or 'task: detect' for boxes"
)


def reader_for(contents: dict[str, bytes], task: str) -> Callable[[_Values], Edges]:
    """`contents` are the label files by their names, and `task` is what data.yaml says."""
    if task in ("detect", "pose"):
        return _box
    sample = list(islice(_long_rows(contents), _ROWS_SAMPLED))
    rows = [values for _, _, values in sample]
    tracked = all(row[-1].is_integer() for row in rows)
    has_ids = tracked and any(row[-1] > 1 for row in rows)
    if task in ("segment", "obb"):
        return partial(_outline, has_ids=has_ids)
    lengths, is_doubtful = set(map(len, rows)), False
    if len(lengths) == 1:
        if _have_visibility_flags(rows) or (has_ids and lengths == {6}):
            return _box
        test = _fits_in_image if tracked and lengths == {6} else _may_be_keypoints
        is_doubtful = sum(map(test, rows)) > 0.8 * len(rows)
    if has_ids or is_doubtful:
        raise LineError(_AMBIGUOUS).at(*sample[0][:2])
    return _plain_outline


def _long_rows(contents: dict[str, bytes]) -> Iterator[tuple[str, int, _Values]]:
    for name, content in contents.items():
        for line, row in enumerate(content.splitlines(), 1):
            if len(cells := row.split()) > 6:
                with contextlib.suppress(ValueError):  # It is reported when the row is read.
                    yield name, line, list(map(float, cells[1:]))


def _have_visibility_flags(rows: list[_Values]) -> bool:
    """After the box, each keypoint has x, y, and 0, 1 or 2. No coordinate can be 2."""
    length = len(rows[0])
    flags = {flag for row in rows for flag in row[6::3]}
    return (
        length % 3 == 1 and flags <= {0, 1, 2} and (2 in flags or (length % 2 == 1 and length > 7))
    )


def _fits_in_image(values: _Values) -> bool:
    left, top, width, height = from_centre(*values[:4])
    return min(left, top) >= -_SLACK and max(left + width, top + height) <= 1 + _SLACK


def _may_be_keypoints(values: _Values) -> bool:
    """Whether the first four make a box that holds the other points. A hidden point is at 0, 0."""
    x, y, width, height = values[:4]

    def are_inside(step: int) -> bool:
        points = zip(values[4::step], values[5::step], strict=False)
        return all(
            abs(a - x) <= width / 2 + _SLACK and abs(b - y) <= height / 2 + _SLACK
            for a, b in points
            if a or b
        )

    inside = are_inside(2) or (len(values) % 3 == 1 and are_inside(3))
    return inside and _fits_in_image(values) and not _is_rotated_box(values)


def _is_rotated_box(values: _Values) -> bool:
    """Its two diagonals have the same middle."""
    return len(values) == 8 and all(
        abs(values[at] + values[at + 4] - values[at + 2] - values[at + 6]) <= _SLACK
        for at in (0, 1)
    )


def _box(values: _Values) -> Edges:
    if len(values) < 4:
        raise BoxError("it needs a class and four numbers")
    return from_centre(*values[:4])


def _outline(values: _Values, has_ids: bool = False) -> Edges:
    """A number that is left over is a confidence. A row that is too short for one is a box."""
    if len(values) == 5:
        raise BoxError(
            "a fifth value follows the box, and may be an angle. If it is a confidence or an id, "
            "add a line to data.yaml: 'task: detect'"
        )
    points = values[: (len(values) - has_ids) // 2 * 2]
    if len(points) < 6:
        return _box(values)
    xs, ys = points[::2], points[1::2]
    return from_corners(min(xs), min(ys), max(xs), max(ys))


def _plain_outline(values: _Values) -> Edges:
    if len(values) > 6 and len(values) % 2:
        raise LineError(_AMBIGUOUS)
    return _outline(values)
