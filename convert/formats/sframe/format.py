"""The SFrame as a format: its sizes, its segments and its index files."""

import math
import os
import re
from pathlib import Path, PurePath

import numpy as np

from convert.catalog import FormatInfo
from convert.decode.base import ImagePolicy
from convert.decode.header import Header, jpeg_segments
from convert.entries import Entries
from convert.errors import UsageError
from convert.formats import append
from convert.formats.append import AppendFormat
from convert.formats.base import Framer, Reader, Serializer, State, Writer
from convert.formats.checksum import of_bytes, to_text
from convert.formats.image_files import can_keep_file, utf8
from convert.formats.manifest import Manifest, Store
from convert.formats.sframe import index, pack, writer
from convert.formats.sframe.reader import SFrameReader
from convert.formats.sframe.records import SFrameRecords
from convert.formats.sframe.values import BLOCK_ENTRY
from convert.job import Job
from convert.picture import Shape
from convert.plan import Shard

_PNG_INTERLACE_AT = 28
_HUFFMAN_TABLES = 0xC4


class SFrame(AppendFormat):
    """Each shard is a segment, and each split's segments are one frame."""

    image_library = "Turi Create"
    own_columns = ("image", "path", "label", "annotations")

    def __init__(self, info: FormatInfo) -> None:
        super().__init__(info)
        self._frames: dict[Path, SFrameRecords] = {}

    def prepare(self, job: Job, entries: Entries) -> Job:
        for title in entries.columns:
            if title != title.strip() or not title.isprintable():
                raise UsageError(f"an SFrame cannot have a column called {title!r}. Rename it.")
        return super().prepare(job, entries)

    def image_policy(self, job: Job) -> ImagePolicy:
        policy = super().image_policy(job)
        return policy._replace(exif_in_any_format=True, planar=False, rgb=True, keeps=_can_keep)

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
            lengths = np.array([len(utf8(name).encode()) for name in (*entries.classes, "")])
            return 8 + float(lengths[entries.labels].mean())  # -1 takes the last, which is empty.
        return 8 * (entries.labelled + entries.label_values)

    def is_own_name(self, path: PurePath) -> bool:
        name = path.as_posix()
        return name in index.index_files({}, {}) or bool(re.fullmatch(r"data\.\d{4,5}", name))

    def file_name(self, shard: Shard) -> str:
        return index.segment_name(shard.index)

    def serializer(self, job: Job, entries: Entries) -> Serializer:
        return writer.serialize

    def framer(self, job: Job) -> Framer:
        return writer.frame_pixels

    def open_writer(self, shard: Shard, folder: Path, state: State | None) -> Writer:
        return writer.SegmentWriter(folder, shard, state)

    def check_unfinished(self, shard: Shard, folder: Path, state: State) -> None:
        super().check_unfinished(shard, folder, state["segment"])
        append.check_unchanged(folder / writer.LOG, state["log"])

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
            frame = self._frames[folder] = SFrameRecords(SFrameReader(folder), manifest)
        return frame if store.written is None else frame.part(store.first_row, store.written)

    def load_with(self, out: str, manifest: Manifest) -> str:
        frame = os.path.join(out, manifest.shards[0].split or "").rstrip("/")
        return f"import turicreate; frame = turicreate.SFrame({frame!r})"


def _can_keep(policy: ImagePolicy, name: bytes, data: bytes, header: Header) -> bool:
    """Turi also takes a PNG of 16-bit gray, but garbles an interlaced one."""
    if header.kind == "PNG" and data[_PNG_INTERLACE_AT]:
        return False
    if header.kind == "JPEG" and all(m != _HUFFMAN_TABLES for m, _, _ in jpeg_segments(data)):
        return False  # A webcam's frame leaves them out, and Turi has no default.
    return can_keep_file(policy, name, data, header._replace(mode=header.mode.replace("I;16", "L")))
