"""The SFrame as a format: its sizes, its segments and its index files."""

import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePath

from convert.columns import BoxColumn
from convert.decode.filetypes import jpeg
from convert.decode.header import Header
from convert.entries import Attachment, Entries, Row
from convert.errors import UsageError
from convert.fields import Boxes, Schema
from convert.formats import append
from convert.formats.base import Allocate, Format, Reader, Sample, State, Writer
from convert.formats.checksum import of_bytes, to_text
from convert.formats.image_files import can_keep_file
from convert.formats.manifest import Manifest, Store
from convert.formats.sframe import blocks, index, writer
from convert.formats.sframe.blocks import BLOCK_ENTRY
from convert.formats.sframe.codecs import BOXES, CODECS, IMAGE, LABEL, NAME, columns
from convert.formats.sframe.reader import SFrameReader, SFrameRecords
from convert.picture import Pixels, Shape
from convert.plan import Shard
from convert.settings import ImagePolicy

_PNG_INTERLACE_AT = 28
_HUFFMAN_TABLES = 0xC4
_ROWS_SIZED = 256


@dataclass
class SFrame(Format):
    """Each shard is a segment, and each split's segments are one frame."""

    image_library, packer = "Turi Create", append.FilePacker()
    own_columns, codecs = (IMAGE, NAME, LABEL, BOXES), CODECS

    def __post_init__(self) -> None:
        self._frames: dict[Path, SFrameRecords] = {}

    def image_policy(self, policy: ImagePolicy) -> ImagePolicy:
        return policy._replace(planar=False, rgb=True, keeps=_can_keep)

    def check(self, entries: Entries, schema: Schema, splits: Collection[str]) -> None:
        for title in schema.others:
            if title != title.strip() or not title.isprintable():
                raise UsageError(f"an SFrame cannot have a column called {title!r}. Rename it.")
        super().check(entries, schema, splits)

    def raw_size(self, schema: Schema, shape: Shape) -> int:
        return math.prod(shape) + blocks.IMAGE_START

    def stored_size(self, entries: Entries, record: int) -> float:
        return record + BLOCK_ENTRY.itemsize + 8 + entries.name_bytes

    def label_size(self, entries: Entries) -> float:
        some = entries.spread(_ROWS_SIZED)
        columns = (c for c in entries.all_columns() if not isinstance(c, BoxColumn | Attachment))
        size = sum(len(CODECS[type(c.field)].write(c.field, c.values(some))) for c in columns)
        return size / len(some) + BLOCK_ENTRY.itemsize * isinstance(entries.label, BoxColumn)

    def is_own_name(self, path: PurePath, splits: Collection[str]) -> bool:
        name = path.as_posix()
        return name in index.index_files({}, {}) or bool(re.fullmatch(r"data\.\d{4,5}", name))

    def serialize(self, schema: Schema, row: Row, sample: Sample, allocate: Allocate) -> None:
        (picture, *values), label = sample.values(), schema.label
        boxes = CODECS[Boxes].write(label, values[0]) if isinstance(label, Boxes) else b""
        writer.serialize(picture, boxes, allocate)

    def frame(self, schema: Schema, row: Row, shape: Shape, allocate: Allocate) -> Pixels | None:
        has_boxes = isinstance(schema.label, Boxes)
        return None if has_boxes else writer.frame_pixels(shape, b"", allocate)[..., ::-1]

    def open_writer(
        self, schema: Schema, shard: Shard, folder: Path, state: State | None
    ) -> Writer:
        return writer.SegmentWriter(schema, folder, shard, state)

    def check_unfinished(self, shard: Shard, folder: Path, state: State) -> None:
        append.check_unchanged(folder / index.segment_name(shard.index), state["segment"])
        append.check_unchanged(folder / writer.LOG, state["log"])

    def side_files(self, entries: Entries, manifest: Manifest, out: Path) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for folder, shards in manifest.by_folder().items():
            segments = {shard.file or "": shard.written for shard in shards}
            own = index.index_files(columns(manifest.schema), segments)
            files |= {str(PurePath(folder, name)): content for name, content in own.items()}
        manifest.index_files = {name: to_text(of_bytes(content)) for name, content in files.items()}
        return files

    def open_reader(self, store: Store, manifest: Manifest | None) -> Reader:
        folder = store.path.parent if store.shard else store.path
        if (frame := self._frames.get(folder)) is None:
            frame = self._frames[folder] = SFrameRecords(SFrameReader(folder), manifest)
        return frame if store.written is None else frame.part(store.first_row, store.written)

    def load_with(self, out: str, manifest: Manifest) -> str:
        frame = os.path.join(out, manifest.shards[0].split or "").rstrip("/")
        return f"import turicreate; frame = turicreate.SFrame({frame!r})"


def _can_keep(policy: ImagePolicy, name: bytes, data: bytes, header: Header) -> bool:
    """Turi also takes a PNG of 16-bit gray, but garbles an interlaced one."""
    if header.kind == "PNG" and data[_PNG_INTERLACE_AT]:
        return False
    if header.kind == "JPEG" and all(m != _HUFFMAN_TABLES for m, _, _ in jpeg.segments_of(data)):
        return False  # A webcam's frame leaves them out, and Turi has no default.
    return can_keep_file(policy, name, data, header._replace(mode=header.mode.replace("I;16", "L")))
