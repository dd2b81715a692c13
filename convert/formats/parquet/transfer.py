"""A sample on its way from a worker to the writer, which alone can encode Parquet's columns.

A record is the main image's file, any other images' files, and the boxes as JSON. Each part but
the first ends in its size. The writer has the other values in the row. The manifest's
`record_bytes` counts these records, so their size must not change.
"""

import json

from convert import fields
from convert.entries import Row
from convert.fields import Schema
from convert.formats.base import Allocate, Sample, join
from convert.formats.record import from_objects, to_objects

_SIZE_BYTES = 5


def pack(schema: Schema, sample: Sample, allocate: Allocate) -> None:
    main, *others = (sample[name].file for name in schema.images)
    boxes = b""
    if isinstance(schema.label, fields.Boxes):
        boxes = json.dumps(to_objects(schema.label, sample[list(schema)[1]])).encode()
    sized = (part + len(part).to_bytes(_SIZE_BYTES) for part in (*others, boxes))
    join([main, *sized], allocate)


def unpack(schema: Schema, row: Row, record: memoryview) -> Sample:
    """Each image is a view of its file."""
    sample: Sample = dict(zip(schema, (row.name, *row.values), strict=True))
    record, boxes = _without_last(record)
    if isinstance(schema.label, fields.Boxes):
        sample[list(schema)[1]] = from_objects(schema.label, json.loads(bytes(boxes)))
    for name in reversed(schema.images[1:]):
        record, sample[name] = _without_last(record)
    return sample | {schema.images[0]: record}


def _without_last(record: memoryview) -> tuple[memoryview, memoryview]:
    """What comes before the last part, and that part."""
    start = -_SIZE_BYTES - int.from_bytes(record[-_SIZE_BYTES:])
    return record[:start], record[start:-_SIZE_BYTES]
