"""Writing one segment of a frame."""

import math
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from convert.columns import Column
from convert.entries import Row
from convert.fields import Schema
from convert.formats.append import AppendFile
from convert.formats.base import Allocate, Packed, State, TwoPartWriter, join
from convert.formats.sframe import blocks, index
from convert.formats.sframe.blocks import BLOCK_ENTRY, JPEG, PNG, RAW, TYPED
from convert.formats.sframe.codecs import BOXES, CODECS, NAME, columns, title
from convert.picture import Picture, Pixels, Shape
from convert.plan import Shard
from convert.system import disk
from convert.text import utf8

LOG = "rows.log"
_BLOCK_ROWS = 256
_ROWS_AT_ONCE = 256 * _BLOCK_ROWS

_Block: TypeAlias = tuple[int, int, int]
"""Its offset, its size, and its number of values."""


def serialize(picture: Picture, boxes: bytes, allocate: Allocate) -> None:
    """A record is a block of one image, and then a block of its boxes if the source has any."""
    if (file := picture.file) is not None:
        kind = JPEG if file.startswith(b"\xff\xd8") else PNG
        return join((blocks.image_head(picture.shape, kind, len(file)), file, boxes), allocate)
    pixels, rgb = picture.pixels, frame_pixels(picture.shape, boxes, allocate)
    assert pixels is not None
    if pixels.shape[2] == 3 and pixels.strides[1:] == (3, 1):
        cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, rgb)
    else:
        rgb[...] = pixels[:, :, ::-1]


def frame_pixels(shape: Shape, boxes: bytes, allocate: Allocate) -> Pixels:
    """Write a raw record's two ends, and return the room for its R, G, B pixels."""
    head = blocks.image_head(shape, RAW, size := math.prod(shape))
    record = allocate(len(head) + size + len(boxes))
    record[: len(head)], record[len(head) + size :] = head, boxes
    return np.ndarray((*shape[1:], shape[0]), np.uint8, record, len(head))


class SegmentWriter(TwoPartWriter[AppendFile]):
    """Appends the records as they come, and the names, the labels and the footer at the end.

    Only the footer says where a block lies, so until then a log beside the segment does. Nothing
    else is held back, which is why a checkpoint may fall on any row. A late field has a block
    for each row, after the row's batch.
    """

    def __init__(self, schema: Schema, folder: Path, shard: Shard, state: State | None) -> None:
        paths = {"segment": folder / index.segment_name(shard.index), "log": folder / LOG}
        super().__init__(AppendFile, paths, state)
        self._segment, self._log = self._parts.values()
        self._schema, self._shard = schema, shard
        self._late = {title(name, schema[name]): name for name in schema.late}
        late = (f"{part} {name}" for name in self._late for part in ("at", "size"))
        self._log_entry = np.dtype([(n, "<i8") for n in ("position", "at", "image", BOXES, *late)])

    @property
    def offset(self) -> int:
        return self._segment.offset

    def append(self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed) -> None:
        at, logged = self._segment.offset, list[tuple[int, ...]]()
        for row, value in zip(rows, values, strict=True):
            image = blocks.image_block_size(value)
            logged.append((row.number - self._shard.first_number, at, image, len(value) - image))
            at += len(value)
        self._segment.append(rows, values, packed)
        for name in self._late.values():
            field, place = self._schema[name], list(self._schema).index(name) - 1
            for number, row in enumerate(rows):
                block = CODECS[type(field)].write(field, [row.values[place]])
                logged[number] += self._segment.offset, len(block)
                self._segment.write([block])
        self._log.write([np.array(logged, self._log_entry).tobytes()])

    def finish(self) -> State:
        self.checkpoint()  # The log is about to be read.
        names, entries = list(columns(self._schema)), self._shard.entries
        batched = {NAME: self._write_column(None)}
        for name, column in zip(list(self._schema.given)[1:], entries.all_columns(), strict=True):
            if (own := title(name, column.field)) != BOXES and own not in self._late:
                batched[own] = self._write_column(column)
        start, rows = self._segment.offset, self._log.offset // self._log_entry.itemsize
        self._write_number(len(names))
        for name in names:
            if name in batched:
                self._write_number(len(batched[name]))
                self._write_entries(*np.array(batched[name], np.int64).reshape(-1, 3).T)
                continue
            self._write_number(rows)
            for logged in self._logged():
                if name in self._late:
                    self._write_entries(logged[f"at {name}"], logged[f"size {name}"], 1)
                    continue
                skip = logged["image"] if name == BOXES else 0
                self._write_entries(logged["at"] + skip, logged[name], 1)
        self._write_number(self._segment.offset - start)
        return self._segment.finish()

    def _write_column(self, column: Column | None) -> list[_Block]:
        """Without a column, the names."""
        entries, written = self._shard.entries, []
        for logged in self._logged():
            for start in range(0, len(logged), _BLOCK_ROWS):
                picked = self._shard.order[logged["position"][start : start + _BLOCK_ROWS]]
                if column is None:
                    block = blocks.of_strings([utf8(entries.name(i)).encode() for i in picked.data])
                else:
                    block = CODECS[type(column.field)].write(column.field, column.values(picked))
                written.append((self._segment.offset, len(block), len(picked)))
                self._segment.write([block])
        return written

    def _logged(self) -> Iterator[NDArray[np.void]]:
        with disk.writing(self._log.path), open(self._log.path, "rb") as log:
            while data := log.read(_ROWS_AT_ONCE * self._log_entry.itemsize):
                yield np.frombuffer(data, self._log_entry)

    def _write_number(self, number: int) -> None:
        self._segment.write([struct.pack("<Q", number)])

    def _write_entries(
        self, at: NDArray[np.int64], size: NDArray[np.int64], values: NDArray[np.int64] | int
    ) -> None:
        entries = np.zeros(len(at), BLOCK_ENTRY)
        entries["at"], entries["stored"], entries["size"] = at, size, size
        entries["values"], entries["flags"] = values, TYPED
        self._segment.write([entries.tobytes()])
