"""TFRecord as a format: its features, and the side files of TensorFlow Datasets."""

import json
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from convert import fields
from convert.columns import BoxColumn
from convert.entries import Entries, Row
from convert.errors import UsageError
from convert.fields import Schema
from convert.formats.base import Allocate, Reader, Sample, join
from convert.formats.image_files import by_split, numbered_name
from convert.formats.indexed import INDEX_FOLDER, IndexedFormat
from convert.formats.manifest import Manifest, ShardEntry, Store
from convert.formats.tfrecord import example, reader
from convert.formats.tfrecord.codecs import (
    CODECS,
    OWN_FEATURES,
    Record,
    Stored,
    feature,
    supervised_keys,
)
from convert.options import SPLIT_NAME
from convert.paths import is_url
from convert.text import unique_names

_LABEL_MAP, _INFO, _FEATURES = "label_map.pbtxt", "dataset_info.json", "features.json"
_NAME_FILES: dict[type, str] = {
    fields.Class: "image.class.label.labels.txt",
    fields.Boxes: "image.object.class.label.labels.txt",
}
"""Where TFDS looks for the class names."""
_SHARD = rf"{SPLIT_NAME}-\d{{5}}-of-\d{{5,6}}"
_LARGEST_NAMED_OFFSET = 100_000


@dataclass
class TFRecord(IndexedFormat):
    """One set of shards serves both tf.data with ImageNet's names, and TFDS.

    It holds JPEG and PNG. TensorFlow gives a WebP or a GIF a fourth axis, and `decode_jpeg`
    refuses a BMP.
    """

    label_offset: int = 0

    own_names = "|".join(
        [
            _SHARD,
            rf"{INDEX_FOLDER}(/{_SHARD}\.idx)?",
            *map(re.escape, (_LABEL_MAP, _INFO, _FEATURES, *_NAME_FILES.values())),
        ]
    )
    image_library, float32_labels = "TensorFlow", True
    own_columns, codecs = OWN_FEATURES, CODECS

    def defaults(self, entries: Entries) -> dict[str, Any]:
        """To TensorFlow's detectors, 0 is the background."""
        own = {"label_offset": 1} if isinstance(entries.label, BoxColumn) else {}
        return super().defaults(entries) | own

    def check(self, entries: Entries, schema: Schema, splits: Collection[str]) -> None:
        if entries.classes and self.label_offset > _LARGEST_NAMED_OFFSET:
            raise UsageError(
                f"--label-offset is {self.label_offset:,}, but TFDS needs a name for every number "
                f"below the first class. With class names, give at most {_LARGEST_NAMED_OFFSET:,}."
            )
        if self.label_offset and isinstance(schema.label, fields.Vector):
            raise UsageError(
                f"{entries.origin} has several labels or fractions, which are stored as they are. "
                "Drop --label-offset."
            )
        super().check(entries, schema, splits)

    def path_of(self, split: str) -> str:
        return f"{split}-*"

    def renamed(self, shard: ShardEntry, number: int, count: int) -> ShardEntry:
        """TFDS makes the names from the number of shards."""
        return replace(shard, file=numbered_name(shard.split, number, count))

    def serialize(self, schema: Schema, row: Row, sample: Sample, allocate: Allocate) -> None:
        features, record = dict[str, bytes](), Record(row, sample, self.label_offset)
        for name, field in schema.items():
            features |= CODECS[type(field)].write(field, name, record)
        join(example.framed(example.build(features)), allocate)

    def index_line(self, record: memoryview, offset: int) -> bytes:
        return b"%d %d\n" % (offset, len(record))

    def scan(self, path: Path) -> bytes:
        return b"".join(b"%d %d\n" % (a, b - a) for a, b in pairwise([0, *reader.ends(path)]))

    def side_files(self, entries: Entries, manifest: Manifest, out: Path) -> dict[str, bytes]:
        self.add_index_checksums(manifest)
        label, offset, files = manifest.schema.label, self.label_offset, {}
        if label and label.classes and type(label) in _NAME_FILES:
            names = _tfds_class_names(label.titles, offset)
            files[_NAME_FILES[type(label)]] = "".join(f"{name}\n" for name in names)
        if isinstance(label, fields.Boxes):
            items = enumerate(label.titles, offset)
            quoted = ((n, json.dumps(name, ensure_ascii=False)) for n, name in items)
            files[_LABEL_MAP] = "".join(f"item {{ id: {n} name: {name} }}\n" for n, name in quoted)
        features: dict[str, Any] = {}
        last = max([int(entries.main_classes.max()), *map(int, manifest.class_counts or ())])
        stored = Stored(last, manifest.with_nulls or ())
        for name, field in manifest.schema.items():
            features |= CODECS[type(field)].declare(field, name, stored, offset)
        declared = feature("features_dict.FeaturesDict", featuresDict={"features": features})
        files[_FEATURES] = json.dumps(declared, indent=1)
        files[_INFO] = json.dumps(_tfds_info(manifest, features), indent=1)
        return {name: content.encode() for name, content in files.items()}

    def load_with(self, out: str, manifest: Manifest) -> str:
        copy, folder = "", out
        if is_url(out):  # TensorFlow no longer reads s3:// itself.
            source, folder = out.rstrip("/") + "/", posixpath.basename(out.rstrip("/"))
            copy = f"import s3fs; s3fs.S3FileSystem().get({source!r}, {folder!r}, True); "
        return (
            f"{copy}import tensorflow_datasets as tfds; dataset = tfds.builder_from_directory("
            f"{folder!r}).as_dataset({next(iter(by_split(manifest)))!r})"
        )

    def open_reader(self, store: Store, manifest: Manifest | None) -> Reader:
        if (lines := self.stored_lines(store)) is None:
            return reader.TFRecordReader(store, reader.ends(store.path), manifest)
        ends = (sum(map(int, line.split())) for line in lines.splitlines())
        return reader.TFRecordReader(store, ends, manifest)

    def flags_to_remake(self, manifest: Manifest | None) -> list[str]:
        offset = reader.label_offset(manifest)
        has_boxes = manifest is not None and manifest.boxes is not None
        return [f"--label-offset={offset}"] if offset or has_boxes else []


def _tfds_class_names(classes: Sequence[str], offset: int) -> list[str]:
    """TFDS reads a name from each line, and needs one for the numbers below the offset too."""
    fillers = ["background", *map(str, range(1, offset))][:offset]
    one_line = [" ".join(name.split()) for name in classes]
    names = unique_names([*one_line, *fillers])  # In a clash, the real class keeps its name.
    return names[len(classes) :] + names[: len(classes)]


def _tfds_info(manifest: Manifest, features: dict[str, Any]) -> dict[str, Any]:
    splits = [
        {
            "name": name,
            "shardLengths": [str(shard.written) for shard in shards],
            "numBytes": str(sum(shard.file_bytes or 0 for shard in shards)),
            "filepathTemplate": "{SPLIT}-{SHARD_X_OF_Y}",
        }
        for name, shards in by_split(manifest).items()
        if any(shard.written for shard in shards)  # TFDS fails on a split without records.
    ]
    info = {"name": "images", "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
    return info | supervised_keys(features)
