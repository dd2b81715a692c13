"""LMDB and LevelDB as formats. They hold the same records, and differ only in the store."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath

from convert.decode.base import ImagePolicy
from convert.decode.cpu import extension
from convert.decode.header import Header
from convert.entries import Entries
from convert.errors import log
from convert.formats.base import (
    Format,
    Framer,
    Reader,
    Serializer,
    State,
    Writer,
    check_float32_labels,
    is_sorted_by_class,
)
from convert.formats.caffe import datum, leveldb, lmdb, prototxt
from convert.formats.caffe.leveldb import LevelDbReader, LevelDbWriter
from convert.formats.caffe.lmdb import LmdbWriter
from convert.formats.caffe.lmdb_builder import PAGE
from convert.formats.caffe.lmdb_tree import Tree
from convert.formats.caffe.reader import CaffeReader
from convert.formats.caffe.writer import Backend, CaffeWriter, DatumPacker, PagePacker, PairWriter
from convert.formats.checksum import sum_records
from convert.formats.manifest import LABEL_STORE, Manifest, Store
from convert.job import Job
from convert.picture import Shape
from convert.plan import Shard

_DECODABLE = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")
_STORE_FOLDER = re.compile(rf"^(shard-\d{{5}}(/|$))?({LABEL_STORE}(/|$))?")


class Caffe(Format):
    """Datums under Caffe's keys."""

    backend: Backend
    open_store: Callable[[Path], Tree | LevelDbReader]
    checkpointed_items: Callable[[Path, State], Iterator[tuple[bytes, memoryview]]]

    def prepare(self, job: Job, entries: Entries) -> Job:
        check_float32_labels(entries)
        return super().prepare(job, entries)

    def advise(self, job: Job, entries: Entries) -> None:
        if not job.shuffle and is_sorted_by_class(entries):
            log.warning(
                f"{entries.origin} is sorted by class, and Caffe reads records in order, so each "
                "batch would hold one class. For a training set, add --shuffle."
            )

    def image_policy(self, job: Job) -> ImagePolicy:
        policy = super().image_policy(job)._replace(type_from_name=True, keeps=_can_keep)
        return policy._replace(exif_in_any_format=policy.encoded)

    def record_size(self, job: Job, shape: Shape) -> int:
        return math.prod(shape) + 16

    def stored_size(self, entries: Entries, record: int) -> float:
        return record + self._node_size(entries)

    def label_size(self, entries: Entries) -> float:
        count = entries.label_values
        return count and self.stored_size(entries, len(datum.of_floats([0] * count)))

    def _node_size(self, entries: Entries) -> float:
        """A key, which is a 9-byte prefix and the name, and the store's overhead for it."""
        return 9 + entries.name_bytes + 10

    def is_own_name(self, path: PurePath) -> bool:
        name = _STORE_FOLDER.sub("", path.as_posix())
        in_store = not name or re.fullmatch(self.info.store_files, name)
        return bool(in_store) or path.as_posix() == prototxt.NAME

    def serializer(self, job: Job, entries: Entries) -> Serializer:
        return datum.serialize

    def framer(self, job: Job) -> Framer:
        return datum.frame_pixels

    def open_writer(self, shard: Shard, folder: Path, state: State | None) -> Writer:
        writer = PairWriter if shard.entries.label_values else CaffeWriter
        return writer(folder, self.backend, state)

    def check_unfinished(self, shard: Shard, folder: Path, state: State) -> None:
        stores = {folder: state}
        if shard.entries.label_values:
            stores = {folder: state["images"], folder / LABEL_STORE: state["labels"]}
        for path, own in stores.items():
            items = self.checkpointed_items(path, own["store"])
            if sum_records(items, lambda: None).checksum != own["checksum"]:
                raise ValueError("its records have changed since its checkpoint")

    def side_files(
        self, job: Job, entries: Entries, manifest: Manifest, out: Path
    ) -> dict[str, bytes]:
        return prototxt.files(manifest, out)

    def open_reader(self, store: Store, manifest: Manifest | None) -> Reader:
        stores = [self.open_store(path) for path in (store.path, store.labels) if path]
        return CaffeReader(stores, manifest.classes if manifest else None)


class Lmdb(Caffe):
    """Caffe's default store: a B+tree in one file."""

    backend, open_store, packer = LmdbWriter, Tree, PagePacker()
    checkpointed_items = staticmethod(lmdb.checkpointed_items)

    def stored_size(self, entries: Entries, record: int) -> float:
        if record + (node := self._node_size(entries)) < PAGE / 2 - 8:
            return PAGE / ((PAGE - 16) // (record + node))
        return math.ceil((record + 16) / PAGE) * PAGE + node + 8  # Pages of its own.


class LevelDb(Caffe):
    """Caffe's other store: sorted tables and a log."""

    backend, open_store, packer = LevelDbWriter, LevelDbReader, DatumPacker()
    checkpointed_items = staticmethod(leveldb.checkpointed_items)


def _can_keep(policy: ImagePolicy, name: bytes, data: bytes, header: Header) -> bool:
    """Caffe 1.0's rule: a type with its dot keeps the files of that extension, and one without
    encodes them all again. Caffe would also keep a file that is on its side, or not gray."""
    if header.orientation != 1 or (policy.gray and header.channels != 1):
        return False
    as_named = policy.encode_type.lower() in ("", "." + extension(name))
    return policy.size is None and header.kind in _DECODABLE and as_named
