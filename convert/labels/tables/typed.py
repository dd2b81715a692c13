"""Tables whose cells have types: JSON Lines, a JSON array of objects, and Parquet."""

import contextlib
import io
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, BinaryIO

from convert import text
from convert.columns import ScalarsBuilder
from convert.entries import MAX_IMAGES
from convert.errors import ConvertError, explain, require
from convert.fields import Integer, List, Scalar
from convert.labels.classes import class_name
from convert.labels.errors import too_long
from convert.labels.tables.arrow import arrow_values, declared_types
from convert.labels.tables.table import SAMPLE_ROWS, Cells, Chunk, Table
from convert.labels.textfile import parse_json, raw

_Record = dict[str, Any]
_CHUNK_ROWS = 16_384
_MAX_KEYS = 10_000


@dataclass(frozen=True)
class _Typed(Table):
    keys: list[str]

    def texts(self, values: list[Any]) -> Cells:
        return list(map(_as_cell, values))

    def collect(self, values: list[Any], builder: ScalarsBuilder) -> None:
        builder.extend(values)


def _as_cell(value: Any) -> bytes:
    if type(value) is int:
        return b"%d" % value
    if isinstance(value, str):
        try:
            return raw(value)
        except UnicodeEncodeError:
            return value.encode("utf-8", "backslashreplace")
    if isinstance(value, bytes):
        return value
    if value is None or value != value:  # pandas writes NaN for what is missing.
        return b""
    return _as_cell(
        json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, list | dict | bool)
        else str(value)
    )


@dataclass(frozen=True)
class _Json(_Typed):
    records: Iterable[tuple[int, _Record]]

    def chunks(self, columns: Collection[int] | None, image: int) -> Iterator[Chunk]:
        records, wanted = iter(self.records), columns or range(self.width)
        while some := list(islice(records, _CHUNK_ROWS)):
            yield Chunk(
                [line for line, _ in some],
                {at: [record.get(self.keys[at]) for _, record in some] for at in wanted},
            )


def json_table(records: Iterable[tuple[int, _Record]], origin: str, unit: str) -> Table:
    """A key may first appear in any record, so `records` is read twice."""
    found: _Record = {}
    for _, record in records:
        found |= record
        if len(found) > _MAX_KEYS:
            raise ConvertError(
                f"{origin}: its objects are past the limit of {_MAX_KEYS:,} different keys. Give "
                "each image an object of its own, with the same keys as the others."
            )
    keys = list(found)
    sample = [
        (line, [_as_cell(record.get(key)) for key in keys])
        for line, record in islice(records, SAMPLE_ROWS)
    ]
    return _Json(origin, unit, list(map(_as_cell, keys)), sample, keys, records)


class JsonLines:
    """The objects of a file that has one on each line."""

    def __init__(self, content: bytes, origin: str) -> None:
        if content.count(b"\n") > MAX_IMAGES:
            raise too_long(origin)
        self._content, self._origin = content, origin

    def __iter__(self) -> Iterator[tuple[int, _Record]]:
        for number, line in enumerate(io.BytesIO(self._content), 1):
            if line.isspace():
                continue
            if not isinstance(record := parse_json(line.rstrip(), self._origin, number), dict):
                raise ConvertError(f"{self._origin}:{number}: this line is not a JSON object.")
            yield number, record


@dataclass(frozen=True)
class _Parquet(_Typed):
    file: Any

    def chunks(self, columns: Collection[int] | None, image: int) -> Iterator[Chunk]:
        wanted, row = {at: self.keys[at] for at in columns or range(self.width)}, 1
        with _reading(self.origin):
            for batch in self.file.iter_batches(_CHUNK_ROWS, columns=list(wanted.values())):
                values = {at: arrow_values(batch.column(key)) for at, key in wanted.items()}
                yield Chunk(range(row, row := row + len(batch)), values)

    @cached_property
    def _types(self) -> dict[str, Scalar]:
        with contextlib.suppress(ValueError):
            return declared_types(self.file.schema_arrow)
        return {}

    def declared(self, column: int) -> Scalar | None:
        return self._types.get(self.keys[column])

    def class_names(self, column: int) -> list[str] | None:
        """Hugging Face's ClassLabel, or a list of them."""
        field = self.declared(column)
        field = field.item if isinstance(field, List) else field
        if not (isinstance(field, Integer) and field.classes):
            return None
        names = list(map(class_name, field.classes))
        _refuse_repeats(names, f"{self.origin}: several of its classes are named")
        return names

    def categories(self, column: int) -> list[str]:
        """Arrow's dictionary type, in which pandas saves a Categorical."""
        from pyarrow import types

        key, found = self.keys[column], set[bytes]()
        if not types.is_dictionary(self.file.schema_arrow.field(column).type):
            return []
        with _reading(self.origin):
            for group in range(self.file.num_row_groups):
                for chunk in self.file.read_row_group(group, [key]).column(key).chunks:
                    found.update(map(_as_cell, arrow_values(chunk.dictionary)))
        return list(filter(None, map(class_name, found)))


def parquet_table(file: BinaryIO, origin: str) -> Table:
    library = require("pyarrow.parquet", f"reading {origin}", "pyarrow", "parquet")
    with _reading(origin):
        opened = library.ParquetFile(file, pre_buffer=False)
        if opened.metadata.num_rows > MAX_IMAGES:
            raise too_long(origin, "row")
        keys, first = opened.schema_arrow.names, next(opened.iter_batches(SAMPLE_ROWS), None)
        rows = list(zip(*map(arrow_values, first.columns), strict=True)) if first else []
    for key, value in zip(keys, rows[0] if rows else (), strict=False):
        if isinstance(value, dict) and value.get("bytes"):
            raise ConvertError(
                f"{origin} holds the images themselves, in the column {text.show(key)}. Give it as "
                "ROOT, with no LIST."
            )
    _refuse_repeats(keys, f"{origin}: several of its columns are titled")
    sample = [(at, list(map(_as_cell, row))) for at, row in enumerate(rows, 1)]
    return _Parquet(origin, "row", list(map(_as_cell, keys)), sample, keys, opened)


def _refuse_repeats(names: list[str], problem: str) -> None:
    if len(set(names)) < len(names):
        raise ConvertError(f"{problem} '{text.show(Counter(names).most_common(1)[0][0])}'.")


@contextlib.contextmanager
def _reading(origin: str) -> Iterator[None]:
    """pyarrow's errors derive from these."""
    try:
        yield
    except (ValueError, OSError, NotImplementedError, LookupError, OverflowError) as error:
        raise ConvertError(
            f"{origin}: this Parquet file is damaged or cut short: {text.show(explain(error))}."
        ) from None
