"""Writing stored records again, with other labels, names or numbers. No image is decoded."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from convert import text
from convert.dataset.checks import expectations, mismatch
from convert.dataset.find import unreadable
from convert.dataset.records import Records
from convert.entries import Row
from convert.errors import ConvertError
from convert.fields import Annotation, Bytes, Schema
from convert.formats import manifest, record
from convert.formats.base import Format, Packed, Sample, State
from convert.formats.caffe.format import Caffe
from convert.formats.caffe.writer import CaffeWriter
from convert.formats.checksum import Expected, Sum, of_records
from convert.formats.manifest import Store
from convert.picture import Picture
from convert.plan import Shard
from convert.stats import RecordStats, extremes
from convert.system import disk

_BATCH_BYTES, _BATCH_RECORDS = 4 << 20, 1024


def copy_records(
    kind: Format, schema: Schema, shard: Shard, records: Records, folder: Path, keeps_numbers: bool
) -> tuple[RecordStats, State]:
    """The shard's entries are a listing of `records`. They give all but the files."""
    stats, schema = RecordStats(), Schema(schema)  # No field is late.
    titles = list(shard.entries.schema(schema.policy))[1:]
    rows, values, size = list[Row](), list[memoryview](), 0

    def allocate(length: int) -> memoryview:
        values.append(memoryview(bytearray(length)))
        return values[-1]

    disk.make_folder(folder)
    with contextlib.closing(kind.open_writer(schema, shard, folder, None)) as writer:
        for start in range(0, len(shard), _BATCH_RECORDS):
            for row in (listed := shard.rows(start, start + _BATCH_RECORDS)):
                sample = _sample(schema, dict(zip(titles, row.values, strict=True)), row, records)
                number = _stored_number(row, records) if keeps_numbers else row.number
                rows.append(row := row._replace(number=number, values=list(sample.values())[1:]))
                kind.serialize(schema, row, sample, allocate)
                stats.shapes = extremes(stats.shapes | {sample[schema.images[0]].shape: ""})
                if (size := size + len(values[-1])) >= _BATCH_BYTES or row.line == listed[-1].line:
                    writer.append(rows, values, Packed())
                    stats.add(RecordStats(len(rows), size))
                    rows, values, size = [], [], 0
            records.release()
        return stats, writer.finish()


def _stored_number(row: Row, records: Records) -> int:
    number = records.read(row.line - 1, lambda reader, at: reader.number(at))
    return row.number if number is None else number


def _sample(schema: Schema, listed: Sample, row: Row, records: Records) -> Sample:
    at, sample = row.line - 1, dict[str, Any]()
    for title, field in schema.items():
        if not sample:
            sample[title] = records.read(at, lambda reader, own: _picture(reader.image(own)))
        elif title in schema.images:
            sample[title] = _picture(record.Image(records.attachment(at, title)))
        elif isinstance(field, Bytes):
            sample[title] = records.attachment(at, title)
        else:
            value = listed[title] if title in schema.others else row.values[0]
            sample[title] = value.rects if isinstance(value, Annotation) else value
    return sample


def _picture(image: record.Image) -> Picture:
    if image.pixels is None:
        return Picture(image.shape(), None, bytes(image.file or b""))
    return Picture(image.shape(), image.pixels[..., ::-1])


def join_stores(kind: Caffe, stores: Iterable[Store], folder: Path) -> State:
    """Caffe's stores, whose keys follow each other, as one. The Datums stay as they are."""
    writers: dict[str, CaffeWriter] = {}
    with contextlib.ExitStack() as stack:
        for store in stores:
            parts = ("checksum", folder), ("labels_checksum", folder / manifest.LABEL_STORE)
            for (key, place), expected in zip(parts, expectations(store), strict=False):
                if key not in writers:
                    writers[key] = CaffeWriter(kind.backend, place, None)
                    stack.callback(writers[key].close)
                for keys, values in datum_batches(kind, expected):
                    writers[key].put(keys, values)
        return {key: writer.finish()["checksum"] for key, writer in writers.items()}


def datum_batches(
    kind: Caffe, expected: Expected
) -> Iterator[tuple[list[bytes], list[memoryview]]]:
    """Keys and values. The last batch comes only if the store is what was expected."""
    keys, values, size, count, total = list[bytes](), list[memoryview](), 0, 0, 0
    try:
        with contextlib.closing(kind.open_store(expected.path)) as store:
            for key, value in store.items():
                if size >= _BATCH_BYTES or len(keys) >= _BATCH_RECORDS:
                    yield keys, values
                    keys, values, size = [], [], 0
                keys.append(key)
                values.append(memoryview(bytes(value)))
                size, count, total = (
                    size + len(value),
                    count + 1,
                    total + of_records([key], [value]),
                )
    except (ValueError, OSError) as error:
        raise unreadable(expected.path, error) from None
    if fault := mismatch(expected, [Sum(count, total, 0)]):
        raise ConvertError(f"{text.show(expected.path)} is damaged: {fault}.")
    yield keys, values
