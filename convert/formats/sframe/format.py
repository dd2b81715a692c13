"""The SFrame as a format: its plans, and its rows as images and labels."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from convert.catalog import FormatInfo
from convert.decode.base import ImagePolicy
from convert.decode.header import Header
from convert.entries import Entries, Rect
from convert.errors import UsageError
from convert.formats import append
from convert.formats.append import AppendFormat
from convert.formats.base import Framer, Reader, Serializer, State, Writer
from convert.formats.checksum import of_bytes, to_text
from convert.formats.image_files import is_as_wanted
from convert.formats.manifest import Manifest, Store
from convert.formats.record import Image, Labels
from convert.formats.sframe import index, pack, writer
from convert.formats.sframe.reader import SFrameReader
from convert.formats.sframe.values import BLOCK_ENTRY, Type
from convert.job import Job
from convert.picture import Shape
from convert.plan import Shard

_PNG_INTERLACE_AT = 28
_LABEL_TYPES = (Type.STR, Type.INT, Type.FLOAT, Type.ARRAY)
_CELL_TYPES = (Type.STR, Type.INT, Type.FLOAT)
_LABEL_NAMES = ("label", "labels", "class", "target", "category")


class SFrame(AppendFormat):
    """Each shard is a segment, and each split's segments are one frame."""

    own_columns = ("image", "path", "label", "annotations")

    def __init__(self, info: FormatInfo) -> None:
        super().__init__(info)
        self._frames: dict[Path, SFrameReader] = {}

    def prepare(self, job: Job, entries: Entries) -> Job:
        for title in entries.columns:
            if title != title.strip() or not title.isprintable():
                raise UsageError(f"an SFrame cannot have a column called {title!r}. Rename it.")
        return super().prepare(job, entries)

    def image_policy(self, job: Job) -> ImagePolicy:
        policy = super().image_policy(job)
        return policy._replace(exif_in_any_format=True, planar=False, rgb=True, keeps=_keeps)

    def record_size(self, job: Job, shape: Shape) -> int:
        return math.prod(shape) + pack.IMAGE_START

    def stored_size(self, entries: Entries, record: int) -> float:
        return record + BLOCK_ENTRY.itemsize + 8 + entries.name_bytes

    def label_size(self, entries: Entries) -> float:
        kept = sum(8 + len(column.texts) / len(column) for column in entries.columns.values())
        return kept + self._label_size(entries)

    def _label_size(self, entries: Entries) -> float:
        if entries.boxes:
            return BLOCK_ENTRY.itemsize
        if entries.classes and entries.values is None:
            lengths = np.array([len(pack.utf8(name)) for name in entries.classes])
            return 8 + float(lengths[entries.labels].mean())
        return 8 * (entries.labelled + entries.label_values)

    def is_own_name(self, path: PurePath) -> bool:
        name = path.parts[0]
        return name in index.index_files({}, {}) or bool(re.fullmatch(r"data\.\d+", name))

    def file_name(self, shard: Shard) -> str:
        return index.segment_name(shard.index)

    def serializer(self, job: Job, entries: Entries) -> Serializer:
        return writer.serialize

    def framer(self, job: Job) -> Framer:
        return writer.frame

    def open_writer(self, shard: Shard, folder: Path, state: State | None) -> Writer:
        return writer.SegmentWriter(folder, shard, state)

    def check_unfinished(self, shard: Shard, folder: Path, state: State) -> None:
        super().check_unfinished(shard, folder, state["segment"])
        append.check(folder / writer.LOG, state["log"])

    def side_files(
        self, job: Job, entries: Entries, manifest: Manifest, out: Path
    ) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for folder, shards in manifest.by_folder().items():
            segments = {shard.file or "": shard.written for shard in shards}
            own = index.index_files(writer.columns(entries), segments)
            files |= {str(PurePath(folder, name)): content for name, content in own.items()}
        manifest.index_files = {name: to_text(of_bytes(content)) for name, content in files.items()}
        return files

    def open_reader(self, store: Store, manifest: Manifest | None) -> Reader:
        folder = store.path.parent if store.shard else store.path
        if (frame := self._frames.get(folder)) is None:
            frame = self._frames[folder] = SFrameReader(folder)
        end = store.first_row + (len(frame) if store.written is None else store.written)
        return SFrameRecords(frame, range(store.first_row, end), manifest)

    def load_with(self, out: str, manifest: Manifest) -> str:
        frame = os.path.join(out, manifest.shards[0].split or "").rstrip("/")
        return f"import turicreate; frame = turicreate.SFrame({frame!r})"


def _keeps(policy: ImagePolicy, name: bytes, data: bytes, header: Header) -> bool:
    """Turi also takes a PNG of 16-bit gray, but garbles an interlaced one."""
    if header.kind == "PNG" and data[_PNG_INTERLACE_AT]:
        return False
    return is_as_wanted(policy, name, data, header._replace(mode=header.mode.replace("I;16", "L")))


class SFrameRecords(Reader):
    """Some rows of a frame, as images and labels."""

    def __init__(self, frame: SFrameReader, rows: range, manifest: Manifest | None) -> None:
        if rows.stop > len(frame):
            raise ValueError(f"its frame has only {len(frame):,} rows")
        self._frame, self._rows = frame, rows
        kept = (manifest and manifest.columns) or {}
        columns = {name: kind for name, kind in frame.columns.items() if name not in kept}
        images = [name for name, kind in columns.items() if kind == Type.IMAGE]
        if not images:
            raise ValueError(f"none of its columns holds images: {', '.join(map(repr, columns))}")
        self._image = "image" if "image" in images else images[0]
        self._name = _take(columns, ("path", "filename", "file"), (Type.STR,), or_only=False)
        self._label = _take(columns, _LABEL_NAMES, _LABEL_TYPES, or_only=False)
        self._boxes = _take(columns, ("annotations", "annotation"), (Type.LIST, Type.DICT), False)
        if not self._boxes and (only := _take(columns, (), (Type.LIST, Type.DICT), True)):
            first = next(filter(None, (frame.value(only, row) for row in rows)), None)
            box = first[0] if isinstance(first, list) else first
            self._boxes = only if isinstance(box, dict) and "coordinates" in box else None
        self._label = self._label or _take(columns, (), (Type.STR, Type.INT), or_only=True)
        self._cells = [*kept, *(name for name, kind in columns.items() if kind in _CELL_TYPES)]
        self.classes = (manifest and manifest.classes) or self._find_classes()
        self._numbers: Mapping[str, int] | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def labels(self, index: int) -> Labels:
        row = self._rows[index]
        name = (self._name and self._frame.value(self._name, row)) or ""
        cells = {title: self._frame.value(title, row) for title in self._cells}
        labels = Labels(name.encode("utf-8", "surrogateescape"), cells=cells)
        if self._boxes:
            return labels._replace(rects=_rects(self._frame.value(self._boxes, row)))
        if not self._label:
            return labels
        value = self._frame.value(self._label, row)
        if isinstance(value, str):
            self._numbers = self._numbers or {name: n for n, name in enumerate(self.classes or ())}
            if value not in self._numbers:
                raise ValueError(f"its label {value!r} is none of the classes")
            return labels._replace(label=self._numbers[value], class_name=value)
        if self._frame.columns[self._label] in (Type.FLOAT, Type.ARRAY):
            values = np.nan if value is None else value
            return labels._replace(values=tuple(np.atleast_1d(values).astype(float).tolist()))
        return labels._replace(label=-1 if value is None else value)

    def image(self, index: int) -> Image:
        image = self._frame.value(self._image, self._rows[index])
        if image is None:
            raise ValueError("its image is missing")
        if image.encoded:
            return Image(image.data)
        shape = image.height, image.width, image.channels
        if image.channels not in (1, 3, 4) or not 0 < len(image.data) == math.prod(shape):
            raise ValueError(f"it has {len(image.data):,} values for a shape of {shape}")
        return Image(None, np.frombuffer(image.data, np.uint8).reshape(shape)[:, :, :3])

    def _find_classes(self) -> list[str] | None:
        if self._boxes:
            boxes = (_rects(self._frame.value(self._boxes, row)) for row in self._rows)
            return sorted({rect.label for rects in boxes for rect in rects})
        if self._label and self._frame.columns[self._label] == Type.STR:
            return sorted({self._frame.value(self._label, row) for row in self._rows} - {None})
        return None


def _take(
    columns: dict[str, Type], names: Sequence[str], kinds: Sequence[Type], or_only: bool
) -> str | None:
    """Remove and return the column with one of these names, or else the only one of its kind."""
    fitting = [name for name, kind in columns.items() if kind in kinds]
    found = [column for name in names for column in fitting if column.lower() == name]
    if not found and not (or_only and len(fitting) == 1):
        return None
    del columns[chosen := (found or fitting)[0]]
    return chosen


def _rects(value: Any) -> tuple[Rect, ...]:
    """A row has a list of boxes, one bare box, or nothing. Turi gives a box by its centre."""
    rects = []
    try:
        for box in [value] if isinstance(value, dict) and value else value or ():
            x, y, width, height = (
                float(box["coordinates"][key]) for key in ("x", "y", "width", "height")
            )
            rects.append(Rect(str(box["label"]), x - width / 2, y - height / 2, width, height))
    except (KeyError, TypeError, IndexError, ValueError):
        raise ValueError("a box lacks its label or its coordinates") from None
    return tuple(rects)
