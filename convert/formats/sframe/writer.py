"""Writing one segment of a frame."""

import contextlib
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
from convert.formats.base import UNPACKED, Allocate, Packed, State, Writer
from convert.formats.sframe import index, pack
from convert.formats.sframe.codecs import BOXES, CODECS, NAME, columns, title
from convert.formats.sframe.values import BLOCK_ENTRY, JPEG, PNG, RAW, TYPED
from convert.picture import Picture, Pixels, Shape
from convert.plan import Shard
from convert.system import disk
from convert.text import utf8

LOG = "rows.log"
_LOG_ENTRY = np.dtype([(field, "<i8") for field in ("position", "at", "image", "annotations")])
_BLOCK_ROWS = 256
_ROWS_AT_ONCE = 256 * _BLOCK_ROWS

_Block: TypeAlias = tuple[int, int, int]
"""Its offset, its size, and its number of values."""


def serialize(picture: Picture, boxes: bytes, allocate: Allocate) -> None:
    """A record is a block of one image, and then a block of its boxes if the source has any."""
    channels, height, width = picture.shape
    file, pixels = picture.file, picture.pixels
    kind = RAW if file is None else JPEG if file.startswith(b"\xff\xd8") else PNG
    end = pack.IMAGE_START + (channels * height * width if file is None else len(file))
    record = allocate(end + len(boxes))
    record[: pack.IMAGE_START] = pack.image_head(picture.shape, kind, end - pack.IMAGE_START)
    record[end:] = boxes
    if file is not None:
        record[pack.IMAGE_START : end] = file
        return
    assert pixels is not None
    rgb = np.ndarray(pixels.shape, np.uint8, record, pack.IMAGE_START)
    if channels == 3 and pixels.strides[1:] == (3, 1):
        cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, rgb)
    else:
        rgb[...] = pixels[:, :, ::-1]


def frame_pixels(shape: Shape, allocate: Allocate) -> Pixels:
    record = allocate(pack.IMAGE_START + math.prod(shape))
    record[: pack.IMAGE_START] = pack.image_head(shape, RAW, math.prod(shape))
    return np.ndarray((*shape[1:], shape[0]), np.uint8, record, pack.IMAGE_START)[..., ::-1]


class SegmentWriter(Writer):
    """Appends the records as they come, and the names, the labels and the footer at the end.

    Only the footer says where a block lies, so until then a log beside the segment does. Nothing
    else is held back, which is why a checkpoint may fall on any row.
    """

    def __init__(self, schema: Schema, folder: Path, shard: Shard, state: State | None) -> None:
        self._schema, self._shard = schema, shard
        with contextlib.ExitStack() as stack:
            path = folder / index.segment_name(shard.index)
            self._segment = AppendFile(path, state and state["segment"])
            stack.callback(self._segment.close)
            self._log = AppendFile(folder / LOG, state and state["log"])
            stack.callback(self._log.close)
            self._closing = stack.pop_all()

    @property
    def offset(self) -> int:
        return self._segment.size

    def append(
        self, rows: Sequence[Row], values: Sequence[memoryview], packed: Packed = UNPACKED
    ) -> None:
        at, logged = self._segment.size, []
        for row, value in zip(rows, values, strict=True):
            image = pack.image_block_size(value)
            logged.append((row.number - self._shard.first_number, at, image, len(value) - image))
            at += len(value)
        self._segment.append(rows, values, packed)
        self._log.write([np.array(logged, _LOG_ENTRY).tobytes()])

    def checkpoint(self) -> State:
        return {"segment": self._segment.checkpoint(), "log": self._log.checkpoint()}

    def finish(self) -> State:
        self.checkpoint()  # The log is about to be read.
        names, entries = list(columns(self._schema)), self._shard.entries
        batched = {NAME: self._write_column(None)}
        for name, column in zip(list(self._schema)[1:], entries.all_columns(), strict=True):
            if (own := title(name, column.field)) != BOXES:
                batched[own] = self._write_column(column)
        start, rows = self._segment.size, self._log.size // _LOG_ENTRY.itemsize
        self._write_number(len(names))
        for name in names:
            if name in batched:
                self._write_number(len(batched[name]))
                self._write_entries(*np.array(batched[name], np.int64).reshape(-1, 3).T)
                continue
            self._write_number(rows)
            for logged in self._logged():
                skip = logged["image"] if name == BOXES else 0
                self._write_entries(logged["at"] + skip, logged[name], 1)
        self._write_number(self._segment.size - start)
        return self._segment.finish()

    def close(self) -> None:
        self._closing.close()

    def _write_column(self, column: Column | None) -> list[_Block]:
        """Without a column, the names."""
        entries, blocks = self._shard.entries, []
        for logged in self._logged():
            for start in range(0, len(logged), _BLOCK_ROWS):
                picked = self._shard.order[logged["position"][start : start + _BLOCK_ROWS]]
                if column is None:
                    block = pack.strings([utf8(entries.name(i)).encode() for i in picked.tolist()])
                else:
                    block = CODECS[type(column.field)].write(column.field, column.values(picked))
                blocks.append((self._segment.size, len(block), len(picked)))
                self._segment.write([block])
        return blocks

    def _logged(self) -> Iterator[NDArray[np.void]]:
        with disk.writing(self._log.path), open(self._log.path, "rb") as log:
            while data := log.read(_ROWS_AT_ONCE * _LOG_ENTRY.itemsize):
                yield np.frombuffer(data, _LOG_ENTRY)

    def _write_number(self, number: int) -> None:
        self._segment.write([struct.pack("<Q", number)])

    def _write_entries(
        self, at: NDArray[np.int64], size: NDArray[np.int64], values: NDArray[np.int64] | int
    ) -> None:
        entries = np.zeros(len(at), BLOCK_ENTRY)
        entries["at"], entries["stored"], entries["size"] = at, size, size
        entries["values"], entries["flags"] = values, TYPED
        self._segment.write([entries.tobytes()])
