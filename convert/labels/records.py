"""Tables whose cells have types: JSON Lines, a JSON array of objects, and Parquet."""

import contextlib
import io
import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

from convert import text
from convert.catalog import FORMATS
from convert.column import ColumnBuilder
from convert.errors import ConvertError, explain, require
from convert.labels.classes import class_name
from convert.labels.tables import SAMPLE_ROWS, Cells, Chunk, Table
from convert.labels.textfile import as_text, raw

_Record = dict[str, Any]
PARQUET_MAGIC = b"PAR1"
_CHUNK_ROWS = 16_384


@dataclass(frozen=True)
class _Typed(Table):
    keys: list[str]

    def texts(self, values: list[Any]) -> Cells:
        return list(map(_as_cell, values))

    def collect(self, values: list[Any], builder: ColumnBuilder) -> None:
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
    row_unit: str

    @property
    def unit(self) -> str:
        return self.row_unit

    def chunks(self, columns: Collection[int] | None) -> Iterator[Chunk]:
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
    keys = list(found)
    sample = [
        (line, [_as_cell(record.get(key)) for key in keys])
        for line, record in islice(records, SAMPLE_ROWS)
    ]
    return _Json(origin, list(map(_as_cell, keys)), sample, None, keys, records, unit)


class JsonLines:
    """The objects of a file that has one on each line."""

    def __init__(self, content: bytes, origin: str) -> None:
        self._content, self._origin = content, origin

    def __iter__(self) -> Iterator[tuple[int, _Record]]:
        for number, line in enumerate(io.BytesIO(self._content), 1):
            if not line.isspace():
                yield number, self._parse(line, number)

    def _parse(self, line: bytes, number: int) -> _Record:
        try:
            try:
                record = json.loads(line)
            except UnicodeDecodeError:
                record = json.loads(as_text(line))
        except (ValueError, RecursionError) as error:
            cause = str(error).replace("line 1 ", "").partition(" (char")[0]
            raise ConvertError(
                f"{self._origin}:{number}: this line is not valid JSON: {cause}."
            ) from None
        if not isinstance(record, dict):
            raise ConvertError(f"{self._origin}:{number}: this line is not a JSON object.")
        return record


@dataclass(frozen=True)
class _Parquet(_Typed):
    file: Any

    @property
    def unit(self) -> str:
        return "row"

    def chunks(self, columns: Collection[int] | None) -> Iterator[Chunk]:
        wanted, row = {at: self.keys[at] for at in columns or range(self.width)}, 1
        with _reading(self.origin):
            for batch in self.file.iter_batches(_CHUNK_ROWS, columns=list(wanted.values())):
                values = {at: batch.column(key).to_pylist() for at, key in wanted.items()}
                yield Chunk(range(row, row := row + len(batch)), values)

    def class_names(self, column: int) -> list[str] | None:
        """Hugging Face's ClassLabel."""
        with contextlib.suppress(LookupError, TypeError, ValueError):
            features = json.loads(self.file.schema_arrow.metadata[b"huggingface"])["info"]
            names = features["features"][self.keys[column]]["names"]
            return [class_name(str(name)) for name in names]
        return None


def parquet_table(file: BinaryIO, origin: str) -> Table:
    extra = next(row.name for row in FORMATS.values() if row.package == "pyarrow")
    library = require("pyarrow.parquet", f"reading {origin}", "pyarrow", extra)
    with _reading(origin):
        opened = library.ParquetFile(file, pre_buffer=False)
        keys, first = opened.schema_arrow.names, next(opened.iter_batches(SAMPLE_ROWS), None)
        records = [] if first is None else first.to_pylist()
    for key, value in records[0].items() if records else ():
        if isinstance(value, dict) and value.get("bytes"):
            raise ConvertError(
                f"{origin} holds the images themselves, in the column {text.show(key)}. Give it as "
                "ROOT, with no LIST."
            )
    sample = [(at, [_as_cell(row[key]) for key in keys]) for at, row in enumerate(records, 1)]
    return _Parquet(origin, list(map(_as_cell, keys)), sample, None, keys, opened)


@contextlib.contextmanager
def _reading(origin: str) -> Iterator[None]:
    """pyarrow's errors derive from these."""
    try:
        yield
    except (ValueError, OSError, NotImplementedError, LookupError, OverflowError) as error:
        raise ConvertError(
            f"{origin}: this Parquet file is damaged or cut short: {text.show(explain(error))}."
        ) from None
