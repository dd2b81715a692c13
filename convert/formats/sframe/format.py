"""The SFrame as a format."""

import math
import re
from pathlib import Path, PurePath

import numpy as np

from convert.catalog import FormatInfo
from convert.decode.base import ImagePolicy
from convert.decode.header import Header, jpeg_segments
from convert.entries import Entries
from convert.formats import appendfile
from convert.formats.appendfile import AppendFormat
from convert.formats.base import Reader, Serializer, State, Writer
from convert.formats.checksum import of_bytes, to_text
from convert.formats.manifest import Manifest, Store
from convert.formats.sframe import index, pack, writer
from convert.formats.sframe.reader import SFrameReader
from convert.formats.sframe.records import SFrameRecords
from convert.formats.sframe.values import BLOCK_ENTRY
from convert.job import Job
from convert.picture import Shape
from convert.plan import Shard

_DECODES = {"JPEG": ("L", "RGB"), "PNG": ("1", "L", "I;16", "P", "RGB", "RGBA")}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_PNG_INTERLACE_AT = 28


class SFrame(AppendFormat):
    """Each shard is a segment, and each split's segments are one frame."""

    def __init__(self, info: FormatInfo) -> None:
        super().__init__(info)
        self._frames: dict[Path, SFrameReader] = {}

    def image_policy(self, job: Job) -> ImagePolicy:
        policy = super().image_policy(job)
        return policy._replace(exif_in_any_format=True, planar=False, rgb=True, keeps=_keeps)

    def record_size(self, job: Job, shape: Shape) -> int:
        return math.prod(shape) + pack.IMAGE_START

    def stored_size(self, entries: Entries, record: int) -> float:
        return record + BLOCK_ENTRY.itemsize + 8 + entries.name_bytes

    def label_size(self, entries: Entries) -> float:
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

    def serializer(self, job: Job) -> Serializer:
        return writer.serialize

    def open_writer(self, shard: Shard, folder: Path, state: State | None) -> Writer:
        return writer.SegmentWriter(folder, shard, state)

    def check_unfinished(self, shard: Shard, folder: Path, state: State) -> None:
        super().check_unfinished(shard, folder, state["segment"])
        appendfile.check(folder / writer.LOG, state["log"])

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
        return SFrameRecords(
            frame, range(store.first_row, end), manifest.classes if manifest else None
        )


def _keeps(policy: ImagePolicy, name: bytes, data: bytes, header: Header) -> bool:
    """Turi neither turns an image upright nor converts its channels as it decodes. It also lacks
    arithmetic JPEG, and garbles interlaced PNG."""
    wanted = policy.encode_type.lower().removeprefix(".")
    if header.mode not in _DECODES.get(header.kind, ()) or header.orientation != 1:
        return False
    if wanted and wanted.startswith("jp") != (header.kind == "JPEG"):
        return False
    fixes_channels = policy.gray or policy.size or policy.for_mean
    if policy.size not in (None, header.size) or (
        fixes_channels and header.channels != (1 if policy.gray else 3)
    ):
        return False
    if header.kind == "PNG":
        return not data[_PNG_INTERLACE_AT]
    return any(marker in _HUFFMAN_FRAMES for marker, _, _ in jpeg_segments(data))
