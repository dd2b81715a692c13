"""Writing one Parquet file. `datasets` ignores a feature unless its Arrow type matches exactly."""

import contextlib
import io
import json
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from convert.entries import Row
from convert.formats.append import AppendFile
from convert.formats.base import UNPACKED, Packed, State, Writer
from convert.formats.card import DTYPES
from convert.formats.image_files import Fields, pillow_mode, utf8
from convert.formats.parquet.format import TAIL

_GROUP_BYTES = 8 << 20  # Reading one record means reading its group.
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_OBJECTS = pa.struct(
    [("bbox", pa.list_(pa.list_(pa.float32(), 4))), ("category", pa.list_(pa.int64()))]
)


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

    def __init__(self, path: Path, fields: Fields) -> None:
        self._fields, self._gray = fields, False
        self._writer: Any = None
        self._file = AppendFile(path, None)
        self._sink = _Sink(self._file)
        self._start_group()

    def append(
        self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed = UNPACKED
    ) -> None:
        for row, value in zip(rows, values, strict=True):
            boxes, self._gray = TAIL.unpack(value[-TAIL.size :])
            self._rows.append(row)
            self._images += value[: -TAIL.size - boxes]
            self._ends.append(len(self._images))
            if boxes:
                self._objects.append(json.loads(bytes(value[-TAIL.size - boxes : -TAIL.size])))
            if len(self._images) >= _GROUP_BYTES:
                self._write_group()

    def checkpoint(self) -> None:
        return None

    def finish(self) -> State:
        self._write_group().close()
        return self._file.finish()

    def close(self) -> None:
        self._sink.file = None  # pyarrow writes a footer even for a file that was abandoned.
        self._file.close()
        if self._writer is not None:
            with contextlib.suppress(pa.ArrowException, OSError):
                self._writer.close()

    def _start_group(self) -> None:
        self._rows: list[Row] = []
        self._objects: list[dict[str, Any]] = []
        self._images, self._ends = bytearray(), array("i", [0])

    def _write_group(self) -> Any:
        table = self._table()
        if self._writer is None:
            described = json.dumps({"info": {"features": _features(self._fields, self._gray)}})
            self._writer = pq.ParquetWriter(
                self._sink,
                table.schema.with_metadata({"huggingface": described}),
                compression="none",  # Image files gain nothing from these three.
                use_dictionary=False,
                write_statistics=[name for name in table.column_names if name != "image"],
                write_batch_size=16,  # A page can end only between batches.
                write_page_index=True,
                write_page_checksum=True,
            )
        if self._rows:
            self._writer.write_table(table, row_group_size=len(self._rows))
        self._start_group()
        return self._writer

    def _table(self) -> Any:
        rows, fields = self._rows, self._fields
        buffers = [None, pa.py_buffer(self._ends), pa.py_buffer(self._images)]
        files = pa.Array.from_buffers(pa.binary(), len(rows), buffers)
        names = pa.array([utf8(row.name) for row in rows], pa.string())
        columns = {"image": pa.StructArray.from_arrays([files, names], fields=list(_IMAGE))}
        if fields.labels == "one":
            columns["label"] = pa.array([row.label for row in rows], pa.int64())
        elif fields.labels == "several":
            columns["labels"] = pa.array([row.values for row in rows], pa.list_(pa.float64()))
        elif fields.labels == "boxes":
            columns["objects"] = pa.array(self._objects, _OBJECTS)
        for at, (title, kind) in enumerate(fields.columns.items()):
            columns[title] = pa.array([row.cells[at] for row in rows], DTYPES[kind])
        return pa.table(columns)


def _features(fields: Fields, gray: bool) -> dict[str, Any]:
    def value(dtype: str) -> dict[str, Any]:
        return {"_type": "Value", "dtype": dtype}

    def sequence(feature: dict[str, Any], length: int = -1) -> dict[str, Any]:
        return {"_type": "Sequence", "feature": feature, "length": length}

    label = {"_type": "ClassLabel", "names": fields.classes} if fields.classes else value("int64")
    own: dict[str, dict[str, Any]] = {
        "none": {},
        "one": {"label": label},
        "several": {"labels": sequence(value("float64"))},
        "boxes": {
            "objects": {
                "bbox": sequence(sequence(value("float32"), 4)),
                "category": sequence(label),
            }
        },
    }
    kept = {title: value(DTYPES[kind]) for title, kind in fields.columns.items()}
    return {
        "image": {"_type": "Image", "mode": pillow_mode(gray)},
        **own[fields.labels],
        **kept,
    }
