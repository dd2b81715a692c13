"""LMDB and LevelDB as formats. They hold the same records, and differ only in the store."""

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import Any, ClassVar

from convert import fields
from convert.decode.header import Header
from convert.decode.plan import extension
from convert.entries import Entries, Row
from convert.errors import log
from convert.fields import Schema
from convert.formats.base import Allocate, Format, Reader, Sample, State, Writer, is_sorted_by_class
from convert.formats.caffe import datum, prototxt
from convert.formats.caffe.leveldb import LevelDbReader, LevelDbWriter
from convert.formats.caffe.lmdb_builder import PAGE, LmdbWriter
from convert.formats.caffe.lmdb_tree import Tree
from convert.formats.caffe.reader import CaffeReader
from convert.formats.caffe.writer import Backend, CaffeWriter, DatumPacker, PagePacker, PairWriter
from convert.formats.checksum import sum_records
from convert.formats.manifest import LABEL_STORE, Manifest, Store
from convert.picture import Pixels, Shape
from convert.plan import Shard
from convert.settings import ImagePolicy

_DECODABLE = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")
_STORE_FOLDER = re.compile(rf"^(shard-\d{{5}}(/|$))?({LABEL_STORE}(/|$))?")


class Caffe(Format):
    """Datums under Caffe's keys."""

    backend: ClassVar[Backend]
    open_store: ClassVar[type[Tree | LevelDbReader]]
    codecs: ClassVar[Mapping[type[fields.Field], Any]] = {
        fields.Image: None,
        fields.Class: lambda field, label: label,
        fields.Vector: lambda field, values: int(values[0]) if field.starts_with_class else 0,
        fields.Tags: lambda field, tags: int(0 in tags),
    }
    """A Datum's one label, from each type of label. Several go whole into a second store."""
    float32_labels = True

    def defaults(self, entries: Entries) -> dict[str, Any]:
        """Caffe's nets are served with Caffe's preprocessing, so its stores keep that."""
        return {"fit": "squash", "resample": "linear", "shuffle": False, "srgb": False}

    def image_policy(self, policy: ImagePolicy) -> ImagePolicy:
        return policy._replace(type_from_name=True, keeps=_can_keep)

    def advise(self, entries: Entries, is_shuffled: bool) -> None:
        if not is_shuffled and is_sorted_by_class(entries):
            log.warning(
                f"{entries.origin} is sorted by class, and Caffe reads records in order, so each "
                "batch would hold one class. For a training set, add --shuffle."
            )

    def raw_size(self, schema: Schema, shape: Shape) -> int:
        return math.prod(shape) + 16

    def stored_size(self, entries: Entries, record: int) -> float:
        return record + self._node_size(entries)

    def label_size(self, entries: Entries) -> float:
        vector = _vector(entries)
        return self.stored_size(entries, len(datum.of_floats([0] * vector.length))) if vector else 0

    def _node_size(self, entries: Entries) -> float:
        """A key, which is a 9-byte prefix and the name, and the store's overhead for it."""
        return 9 + entries.name_bytes + 10

    def is_own_name(self, path: PurePath, splits: Collection[str]) -> bool:
        name = _STORE_FOLDER.sub("", path.as_posix())
        in_store = not name or re.fullmatch(self.info.store_files, name)
        return bool(in_store) or path.as_posix() == prototxt.NAME

    def serialize(self, schema: Schema, row: Row, sample: Sample, allocate: Allocate) -> None:
        datum.serialize(next(iter(sample.values())), self._label(schema, row), allocate)

    def frame(self, schema: Schema, row: Row, shape: Shape, allocate: Allocate) -> Pixels:
        return datum.frame_pixels(shape, self._label(schema, row), allocate)

    def _label(self, schema: Schema, row: Row) -> int:
        field = schema.label
        return self.codecs[type(field)](field, row.values[0]) if field else 0

    def open_writer(
        self, schema: Schema, shard: Shard, folder: Path, state: State | None
    ) -> Writer:
        if isinstance(schema.label, fields.Vector):
            return PairWriter(self.backend, folder, state, schema.label)
        return CaffeWriter(self.backend, folder, state)

    def check_unfinished(self, shard: Shard, folder: Path, state: State) -> None:
        stores = {folder: state}
        if _vector(shard.entries):
            stores = {folder: state["images"], folder / LABEL_STORE: state["labels"]}
        for path, own in stores.items():
            items = self.backend.saved_items(path, own["store"])
            if sum_records(items, lambda: None).checksum != own["checksum"]:
                raise ValueError("its records have changed since its checkpoint")

    def side_files(self, entries: Entries, manifest: Manifest, out: Path) -> dict[str, bytes]:
        return prototxt.files(manifest, out)

    def open_reader(self, store: Store, manifest: Manifest | None) -> Reader:
        stores = [self.open_store(path) for path in (store.path, store.labels) if path]
        return CaffeReader(stores, manifest.classes if manifest else None)


class Lmdb(Caffe):
    """Caffe's default store: a B+tree in one file."""

    backend, open_store, packer = LmdbWriter, Tree, PagePacker()

    def stored_size(self, entries: Entries, record: int) -> float:
        if record + (node := self._node_size(entries)) < PAGE / 2 - 8:
            return PAGE / ((PAGE - 16) // (record + node))
        return math.ceil((record + 16) / PAGE) * PAGE + node + 8  # Pages of its own.


class LevelDb(Caffe):
    """Caffe's other store: sorted tables and a log."""

    backend, open_store, packer = LevelDbWriter, LevelDbReader, DatumPacker()


def _vector(entries: Entries) -> fields.Vector | None:
    field = entries.label_field
    return field if isinstance(field, fields.Vector) else None


def _can_keep(policy: ImagePolicy, name: bytes, data: bytes, header: Header) -> bool:
    """Caffe 1.0's rule: a type with its dot keeps the files of that extension, and one without
    encodes them all again. Caffe would also keep a file that is on its side, or not gray."""
    if header.orientation != 1 or (policy.gray and header.channels != 1):
        return False
    as_named = policy.encode_type.lower() in ("", "." + extension(name))
    return policy.resize is None and header.kind in _DECODABLE and as_named
