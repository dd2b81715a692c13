"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable

from convert.labels.errors import LineError

INTEGER = re.compile(rb"[+-]?[0-9]+")
NUMBER = re.compile(rb"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
MISSING = frozenset((b"NaN", b"nan", b"NAN", b"<NA>", b"#N/A"))
"""What pandas, NumPy and spreadsheets write for an empty cell."""
DECIMAL_COMMA = re.compile(rb"[+-]?[0-9]+,[0-9]+(?:[eE][+-]?[0-9]+)?")
_MARKED = re.compile(rb"[+-]?(?:(?P<either>[1-9][0-9]{0,2}[.,][0-9]{3})|[0-9]*[.,][0-9]+)")


def fields(labels: bytes) -> list[bytes]:
    return re.findall(rb"[^ \t,;]+", labels)


def with_point(cell: bytes) -> bytes:
    return cell.replace(b",", b".") if DECIMAL_COMMA.fullmatch(cell) else cell


def split_numbers(labels: list[bytes], decimal_comma: bool) -> list[bytes]:
    """A row's labels, each with a decimal point. One cell may hold them all."""
    if len(labels) == 1 and labels[0].startswith(b"[") and labels[0].endswith(b"]"):
        return [part.strip(b"\"'") for part in fields(labels[0][1:-1])]
    if len(labels) != 1 or decimal_comma:
        labels = [with_point(label) for label in labels]
    elif DECIMAL_COMMA.fullmatch(labels[0]):
        raise LineError(
            f"{labels[0][:60].decode()} may be one label or two. Replace the comma with a point, "
            "or with a space"
        )
    if len(labels) == 1 and all(map(NUMBER.fullmatch, parts := fields(labels[0]))):
        return parts
    return labels


def may_all_be_thousands(cells: Iterable[bytes]) -> bool:
    """Whether every cell that has a point is like 1.200."""
    matches = (_MARKED.fullmatch(cell) for cell in cells if b"." in cell)
    return all(match and match["either"] for match in matches)


class DecimalMarks:
    """1,200 may be twelve hundred. A table's other numbers tell what its decimal mark is."""

    def __init__(self, decimal_comma: bool) -> None:
        self._usual = {b"," if decimal_comma else b"."}
        self._decimal: set[bytes] = set()
        self._ambiguous: dict[bytes, tuple[int, bytes]] = {}

    @property
    def decimal(self) -> set[bytes]:
        """The marks that are known to be decimal, or else the usual one."""
        return self._decimal or self._usual

    def note(self, cells: list[bytes], line: int) -> None:
        for cell in cells:
            if match := _MARKED.fullmatch(cell):
                mark = b"," if b"," in cell else b"."
                if match["either"]:
                    self._ambiguous.setdefault(mark, (line, cell))
                else:
                    self._decimal.add(mark)

    def check(self, origin: str, unit: str) -> None:
        for mark, (line, cell) in self._ambiguous.items():
            if mark not in self.decimal:
                raise LineError(
                    f"{cell.decode()} may be a fraction or have a thousands separator. Save the "
                    "table with decimal points, no thousands separators, and commas between cells"
                ).at(origin, line, unit)
