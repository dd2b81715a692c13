"""Writing one Parquet file. `datasets` ignores a feature unless its Arrow type matches exactly."""

import contextlib
import io
import json
from array import array
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from convert import fields
from convert.entries import Row
from convert.fields import Schema
from convert.formats.append import AppendFile
from convert.formats.base import Packed, Sample, State, Writer
from convert.formats.parquet import transfer
from convert.formats.parquet.codecs import CODECS, Feature
from convert.text import utf8

_GROUP_BYTES = 8 << 20  # Reading one record means reading its group.
_BYTES_PER_NUMBER = 96  # Of a label: about what it takes in memory while its group is written.
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


class _Sink(io.RawIOBase):
    def __init__(self, file: AppendFile) -> None:
        self.file: AppendFile | None = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if self.file:
            self.file.write([bytes(data)])
        return len(data)


class ParquetWriter(Writer):
    """Gathers a row group, and then has pyarrow write it."""

    def __init__(self, path: Path, schema: Schema) -> None:
        self._schema = schema
        self._features = {name: CODECS[type(own)].declare(own) for name, own in schema.items()}
        label = schema.label
        self._numbers = label.length if isinstance(label, fields.Vector) else 0
        self._large = [
            n for n, own in schema.items() if isinstance(own, fields.Bytes | fields.List)
        ]
        tags = [name for name, own in schema.items() if isinstance(own, fields.Tags)]
        self._file = AppendFile(path, None)
        self._sink = _Sink(self._file)
        self._writer = pq.ParquetWriter(
            self._sink,
            pa.schema(
                {name: _arrow_type(feature) for name, feature in self._features.items()},
                {"huggingface": json.dumps({"info": {"features": self._features}})},
            ),
            compression="none",  # Image files gain nothing from these three.
            use_dictionary=[f"{name}.list.element" for name in tags],
            write_statistics=[
                name for name in schema if name not in (*schema.images, *self._large)
            ],
            write_batch_size=16,  # A page can end only between batches.
            use_content_defined_chunking=True,  # So the Hub takes only what has changed.
            write_page_index=True,
            write_page_checksum=True,
        )
        self._start_group()

    def append(self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed) -> None:
        for row, record in zip(rows, values, strict=True):
            sample = transfer.unpack(self._schema, row, record)
            for name in self._schema.images:
                self._files[name] += sample[name]
                sample[name] = len(sample[name])
                self._bytes += sample[name]
            self._names.append(utf8(row.name))
            self._samples.append(sample)
            self._bytes += _BYTES_PER_NUMBER * self._numbers
            self._bytes += sum(_size(sample[name]) for name in self._large)
            if self._bytes >= _GROUP_BYTES:
                self._write_group()

    def finish(self) -> State:
        if self._samples:
            self._write_group()
        self._writer.close()
        return self._file.finish()

    def close(self) -> None:
        self._sink.file = None  # pyarrow writes a footer even for a file that was abandoned.
        self._file.close()
        with contextlib.suppress(pa.ArrowException, OSError):
            self._writer.close()

    def _start_group(self) -> None:
        self._names, self._samples, self._bytes = list[str](), list[Sample](), 0
        self._files = {name: bytearray() for name in self._schema.images}

    def _write_group(self) -> None:
        table = pa.table({name: self._column(name) for name in self._schema})
        self._writer.write_table(table, row_group_size=len(self._samples))
        self._start_group()

    def _column(self, name: str) -> Any:
        field, values = self._schema[name], [sample[name] for sample in self._samples]
        if name not in self._schema.images:
            cells = [CODECS[type(field)].write(field, value) for value in values]
            return pa.array(cells, _arrow_type(self._features[name]))
        ends = array("i", accumulate(values, initial=0))
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(self._files[name])]
        files = pa.Array.from_buffers(pa.binary(), len(values), buffers)
        is_main = name == self._schema.images[0]
        names = pa.array(self._names if is_main else [None] * len(values), pa.string())
        return pa.StructArray.from_arrays([files, names], fields=list(_IMAGE))


def _size(cell: bytes | list[Any] | None) -> int:
    return len(cell or ()) * (1 if isinstance(cell, bytes) else _BYTES_PER_NUMBER)


def _arrow_type(feature: Feature | list[Feature]) -> Any:
    if isinstance(feature, list):
        return pa.list_(_arrow_type(feature[0]))
    match feature.get("_type"):
        case None | dict() | list():
            return pa.struct([(name, _arrow_type(part)) for name, part in feature.items()])
        case "Image":
            return _IMAGE
        case "Sequence":
            return pa.list_(_arrow_type(feature["feature"]), feature["length"])
    return pa.type_for_alias(feature.get("dtype", "int64"))
