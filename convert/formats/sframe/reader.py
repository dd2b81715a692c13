"""Reading an SFrame by position: ours, or one that Turi Create saved."""

import contextlib
import copy
import math
import os
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import lz4.block
import numpy as np
from numpy.typing import NDArray

from convert.formats.base import Reader
from convert.formats.cells import FILE
from convert.formats.manifest import Manifest
from convert.formats.record import Image, Labels
from convert.formats.sframe import index
from convert.formats.sframe.blocks import BLOCK_ENTRY, LZ4, RAW, TuriImage, Type, unpack
from convert.formats.sframe.codecs import CODECS, IMAGE, NAME, columns, read_boxes, title
from convert.storage.pinned import PinnedFile, pin

_CACHED_BLOCKS = 4
_LZ4_MAX_RATIO = 255
_MAX_BLOCK_VALUES = 1 << 26  # In one block. A run of missing values takes no bytes, however long.
_BOX_TYPES = (Type.LIST, Type.DICT)
_LABEL_TYPES = (Type.STR, Type.INT, Type.FLOAT, Type.ARRAY)
_LABEL_NAMES = ("label", "labels", "class", "target", "category")


class _Blocks(NamedTuple):
    entries: NDArray[np.void]
    ends: NDArray[np.int64]
    """The row after each block's last."""


class SFrameReader:
    """Holds no file open, so it may be pickled, forked, and shared between threads.

    Values are int, float, str, list, dict, datetime, None, TuriImage, or NumPy arrays.
    """

    def __init__(self, folder: Path) -> None:
        self._rows, self._columns = index.read_index(folder)
        self.columns = {name: column.type for name, column in self._columns.items()}
        self._starts = {
            name: [0, *accumulate(part.rows for part in column.parts)]
            for name, column in self._columns.items()
        }
        self._files: dict[Path, PinnedFile] = {}
        for path in {part.file for column in self._columns.values() for part in column.parts}:
            with contextlib.suppress(OSError):  # The other segments may be all that is needed.
                self._files[path] = pin(path)
        self._footers: dict[Path, list[_Blocks]] = {}
        self._cache: dict[str, tuple[tuple[int, list[Any]], ...]] = {}

    def __len__(self) -> int:
        return self._rows

    def value(self, column: str, row: int) -> Any:
        recent = self._cache.get(column, ())
        for first_row, values in recent:
            if 0 <= row - first_row < len(values):
                return values[row - first_row]
        first_row, values = self._load(column, row)
        self._cache[column] = ((first_row, values), *recent[: _CACHED_BLOCKS - 1])
        return values[row - first_row]

    def _load(self, column: str, row: int) -> tuple[int, list[Any]]:
        """The first row of the block that holds this one, and its values."""
        starts = self._starts[column]
        number = bisect_right(starts, row) - 1
        part = self._columns[column].parts[number]
        with (
            index.reading(part.file),
            (self._files.get(part.file) or pin(part.file)).open() as file,
        ):
            entries, ends = self._blocks(part, file)
            block = int(ends.searchsorted(row - starts[number], "right"))
            at, stored, size, count, flags, _ = entries[block].item()
            file.seek(at)
            data = file.read(stored)
            values = unpack(_decompress(data, size) if flags & LZ4 else data, count, flags)
        return starts[number] + int(ends[block]) - count, values

    def _blocks(self, part: index.Part, file: BinaryIO) -> _Blocks:
        if part.file not in self._footers:
            self._footers[part.file] = _read_footer(file)
        footer = self._footers[part.file]
        ends = footer[part.column].ends if part.column < len(footer) else np.zeros(0)
        if (held := int(ends[-1]) if len(ends) else 0) != part.rows:
            raise ValueError(f"it holds {held:,} rows, but the index gives it {part.rows:,}")
        return footer[part.column]


def _read_footer(file: BinaryIO) -> list[_Blocks]:
    broken = ValueError("it is truncated, or its footer is broken")

    def number() -> int:
        return int.from_bytes(file.read(8), "little")

    end = file.seek(0, os.SEEK_END) - 8
    file.seek(max(end, 0))
    if not 0 <= (start := end - number()) <= end - 8:
        raise broken
    file.seek(start)
    columns = []
    for _ in range(number()):
        if (size := number() * BLOCK_ENTRY.itemsize) > end - file.tell():
            raise broken
        entries = np.frombuffer(file.read(size), BLOCK_ENTRY)
        outside = (entries["at"] > start) | (entries["stored"] > start - entries["at"])
        if outside.any() or (entries["values"] > _MAX_BLOCK_VALUES).any():
            raise broken
        columns.append(_Blocks(entries, np.cumsum(entries["values"], dtype=np.int64)))
    if file.tell() != end:
        raise broken
    return columns


def _decompress(data: bytes, size: int) -> bytes:
    if size >= min(2**31, _LZ4_MAX_RATIO * (len(data) + 1)):
        raise ValueError(f"a block of {len(data):,} bytes claims to hold {size:,}")
    try:
        return bytes(lz4.block.decompress(data, uncompressed_size=size))
    except lz4.block.LZ4BlockError:
        raise ValueError("a block does not decompress") from None


class SFrameRecords(Reader):
    """A frame's rows as images and labels. Without a manifest, names and types tell the columns."""

    def __init__(self, frame: SFrameReader, manifest: Manifest | None) -> None:
        self._frame, self._rows = frame, range(len(frame))
        self._schema = manifest and manifest.schema
        if not manifest:
            self._recognize(dict(frame.columns))
        elif frame.columns != columns(manifest.schema):
            raise ValueError("its columns are not those of its manifest")
        else:
            self.image_column, self._name, self.classes = IMAGE, NAME, manifest.classes

    def _recognize(self, columns: dict[str, Type]) -> None:
        images = [name for name, kind in columns.items() if kind == Type.IMAGE]
        if not images:
            raise ValueError(f"none of its columns holds images: {', '.join(map(repr, columns))}")
        self.image_column = "image" if "image" in images else images[0]
        self._name = _named(columns, ("path", "filename", "file"), (Type.STR,))
        self._label = _named(columns, _LABEL_NAMES, _LABEL_TYPES)
        self._boxes = _named(columns, ("annotations", "annotation"), _BOX_TYPES)
        if not self._boxes and (only := _only(columns, _BOX_TYPES)) and self._holds_boxes(only):
            self._boxes = only
        columns.pop(self._name, None)
        self._label = self._label or _only(columns, (Type.STR, Type.INT))
        own = self.image_column, self._name, self._label, self._boxes
        self._cells = [name for name in self._frame.columns if name not in own]
        self.classes = self._find_classes()
        self._numbers = {name: number for number, name in enumerate(self.classes or ())}

    def part(self, start: int, count: int) -> Self:
        """One segment's rows. It shares all that is known of the columns and the classes."""
        if start + count > len(self):
            raise ValueError(f"its frame has only {len(self):,} rows")
        part = copy.copy(self)
        part._rows = self._rows[start : start + count]
        return part

    def __len__(self) -> int:
        return len(self._rows)

    def labels(self, index: int) -> Labels:
        cell = partial(self._frame.value, row=self._rows[index])
        name = ((self._name and cell(self._name)) or "").encode("utf-8", "surrogateescape")
        if self._schema:
            return Labels.of(
                name, self._schema, lambda t, f: CODECS[type(f)].read(f, cell(title(t, f)))
            )
        labels = Labels(name, cells={title: _plain(cell(title)) for title in self._cells})
        if self._boxes:
            return labels._replace(rects=tuple(read_boxes(None, cell(self._boxes))))
        if not self._label or (value := cell(self._label)) is None:
            return labels
        if isinstance(value, str):
            return labels._replace(label=self._numbers[value], class_name=value)
        if self._frame.columns[self._label] in (Type.FLOAT, Type.ARRAY):
            return labels._replace(values=tuple(np.atleast_1d(value).astype(float).tolist()))
        return labels._replace(label=value)

    def image(self, index: int) -> Image:
        image = self._frame.value(self.image_column, self._rows[index])
        if image is None:
            raise ValueError("its image is missing")
        if image.format != RAW:
            return Image(image.data)
        shape = image.height, image.width, image.channels
        if image.channels not in (1, 3, 4) or not 0 < len(image.data) == math.prod(shape):
            raise ValueError(f"it has {len(image.data):,} values for a shape of {shape}")
        return Image(None, np.frombuffer(image.data, np.uint8).reshape(shape)[:, :, :3])

    def attachment(self, index: int, title: str) -> bytes | None:
        image = self._frame.value(title, self._rows[index])
        if image is not None and image.format == RAW:
            raise ValueError(f"its {title} is raw pixels, which are read only for the first image")
        return None if image is None else bytes(image.data)

    def _holds_boxes(self, column: str) -> bool:
        first = next(filter(None, (self._frame.value(column, row) for row in self._rows)), None)
        box = first[0] if isinstance(first, list) else first
        return isinstance(box, dict) and "coordinates" in box

    def _find_classes(self) -> list[str] | None:
        if self._boxes:
            boxes = (read_boxes(None, self._frame.value(self._boxes, row)) for row in self._rows)
            return sorted({rect.label for rects in boxes for rect in rects})
        if self._label and self._frame.columns[self._label] == Type.STR:
            return sorted({self._frame.value(self._label, row) for row in self._rows} - {None})
        return None


def _plain(value: Any) -> Any:
    if isinstance(value, TuriImage):
        return FILE
    return value.tolist() if isinstance(value, np.ndarray) else value


def _named(columns: dict[str, Type], names: Sequence[str], kinds: Sequence[Type]) -> str:
    """The column of one of these types that has the earliest of these names, if there is one."""
    fitting = [column for column, kind in columns.items() if kind in kinds]
    return next((column for name in names for column in fitting if column.lower() == name), "")


def _only(columns: dict[str, Type], kinds: Sequence[Type]) -> str:
    """The column of one of these types, if there is exactly one."""
    fitting = [column for column, kind in columns.items() if kind in kinds]
    return fitting[0] if len(fitting) == 1 else ""
