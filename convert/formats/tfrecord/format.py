"""TFRecord as a format: its features, and the side files of TensorFlow Datasets."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from convert.decode.header import JPEG_START
from convert.entries import Entries, Row
from convert.errors import UsageError
from convert.formats.base import Allocate, Reader, Serializer, check_float32_labels
from convert.formats.image_files import (
    DEFAULT_SPLIT,
    Fields,
    by_split,
    unique_names,
    utf8,
)
from convert.formats.indexed import INDEX_FOLDER, IndexedFormat
from convert.formats.manifest import Manifest, Store
from convert.formats.tfrecord import example, reader
from convert.formats.tfrecord.example import floats, integers, strings
from convert.formats.tfrecord.reader import (
    BOX_EDGES,
    BOX_LABEL,
    BOX_TEXT,
    IMAGE,
    LABEL,
    LABELS,
    NAME,
    TEXT,
)
from convert.job import Job
from convert.options import SPLIT_NAME
from convert.picture import Picture
from convert.plan import Shard

_LABEL_MAP, _INFO, _FEATURES = "label_map.pbtxt", "dataset_info.json", "features.json"
_NAME_FILES = {
    "one": "image.class.label.labels.txt",
    "boxes": "image.object.class.label.labels.txt",
}
"""Where TFDS looks for the class names."""
_SHARD = rf"{SPLIT_NAME}-\d{{5}}-of-\d{{5,6}}"
_SYNSET = re.compile(r"n[0-9]{8}")
_LARGEST_NAMED_OFFSET = 100_000
_CELLS: dict[str, tuple[Callable[..., bytes], str]] = {
    "str": (lambda *values: strings(*map(str.encode, values)), "string"),
    "int": (integers, "int64"),
    "float": (floats, "float32"),
    "bool": (integers, "bool"),
}
"""For each kind of column, how a cell is stored, and TFDS's name for that."""


class TFRecord(IndexedFormat):
    """One set of shards serves both tf.data with ImageNet's names, and TFDS.

    It holds JPEG and PNG. TensorFlow gives a WebP or a GIF a fourth axis, and `decode_jpeg`
    refuses a BMP.
    """

    own_names = "|".join(
        [
            _SHARD,
            rf"{INDEX_FOLDER}(/{_SHARD}\.idx)?",
            *map(re.escape, (_LABEL_MAP, _INFO, _FEATURES, *_NAME_FILES.values())),
        ]
    )
    image_library = "TensorFlow"
    own_columns = reader.OWN_FEATURES

    def prepare(self, job: Job, entries: Entries) -> Job:
        check_float32_labels(entries)
        if entries.classes and (job.label_offset or 0) > _LARGEST_NAMED_OFFSET:
            raise UsageError(
                f"--label-offset is {job.label_offset:,}, but TFDS needs a name for every number "
                f"below the first class. With class names, give at most {_LARGEST_NAMED_OFFSET:,}."
            )
        if entries.boxes and job.label_offset is None:  # To its detectors, 0 is the background.
            job = replace(job, label_offset=1)
        return super().prepare(job, entries)

    def file_name(self, shard: Shard) -> str:
        return f"{shard.split or DEFAULT_SPLIT}-{shard.number:05d}-of-{shard.count:05d}"

    def path_of(self, split: str) -> str:
        return f"{split}-*"

    def serializer(self, job: Job, entries: Entries) -> Serializer:
        return partial(_serialize, job.label_offset or 0, Fields.of(entries))

    def index_line(self, record: memoryview, offset: int) -> bytes:
        return b"%d %d\n" % (offset, len(record))

    def scan(self, path: Path) -> bytes:
        return b"".join(b"%d %d\n" % (a, b - a) for a, b in pairwise([0, *reader.ends(path)]))

    def side_files(
        self, job: Job, entries: Entries, manifest: Manifest, out: Path
    ) -> dict[str, bytes]:
        self.add_index_checksums(manifest)
        offset = job.label_offset or 0
        fields, files = Fields.of(entries), {}
        if fields.classes and fields.labels in _NAME_FILES:
            names = _tfds_class_names(fields.classes, offset)
            files[_NAME_FILES[fields.labels]] = "".join(f"{name}\n" for name in names)
        if fields.labels == "boxes":
            items = enumerate(fields.classes, offset)
            quoted = ((n, json.dumps(name, ensure_ascii=False)) for n, name in items)
            files[_LABEL_MAP] = "".join(f"item {{ id: {n} name: {name} }}\n" for n, name in quoted)
        count = offset + (len(fields.classes) or int(entries.labels.max()) + 1)
        files[_FEATURES] = json.dumps(_tfds_features(job, entries, count), indent=1)
        files[_INFO] = json.dumps(_tfds_info(manifest, fields), indent=1)
        return {name: content.encode() for name, content in files.items()}

    def load_with(self, out: str, manifest: Manifest) -> str:
        return (
            "import tensorflow_datasets as tfds; dataset = "
            f"tfds.builder_from_directory({out!r}).as_dataset({next(iter(by_split(manifest)))!r})"
        )

    def open_reader(self, store: Store, manifest: Manifest | None) -> Reader:
        if (lines := self.stored_lines(store)) is None:
            return reader.TFRecordReader(store.path, reader.ends(store.path), manifest)
        ends = (sum(map(int, line.split())) for line in lines.splitlines())
        return reader.TFRecordReader(store.path, ends, manifest)

    def flags_to_remake(self, manifest: Manifest | None) -> list[str]:
        offset = reader.label_offset(manifest)
        has_boxes = manifest is not None and manifest.boxes is not None
        return [f"--label-offset={offset}"] if offset or has_boxes else []


def _serialize(offset: int, fields: Fields, row: Row, picture: Picture, allocate: Allocate) -> None:
    assert picture.file is not None
    channels, height, width = picture.shape
    features = {
        IMAGE: strings(picture.file),
        NAME: strings(utf8(row.name).encode()),
        "image/format": strings(b"JPEG" if picture.file.startswith(JPEG_START) else b"PNG"),
        "image/colorspace": strings(b"GRAY" if channels == 1 else b"RGB"),
        "image/height": integers(height),
        "image/width": integers(width),
        "image/channels": integers(channels),
    }
    if fields.labels == "one":
        has_class = row.label >= 0  # With the offset, -1 would turn into a class.
        features[LABEL] = integers(row.label + offset if has_class else row.label)
        if fields.classes:
            name = fields.classes[row.label] if has_class else ""
            features[TEXT] = strings(name.encode())
            if _SYNSET.fullmatch(name or fields.classes[0]):
                features["image/class/synset"] = features[TEXT]
    elif fields.labels == "several":
        features[LABELS] = floats(*row.values)
    elif fields.labels == "boxes":
        features |= _boxes(offset, fields, row, picture)
    for (title, column), cell in zip(fields.columns.items(), row.cells, strict=True):
        features[title] = _CELLS[column][0](*(() if cell is None else (cell,)))
    record = b"".join(example.framed(example.build(features)))
    allocate(len(record))[:] = record


def _boxes(offset: int, fields: Fields, row: Row, picture: Picture) -> dict[str, bytes]:
    _, height, width = picture.shape
    numbers = [fields.number_of[rect.label] for rect in picture.rects]
    edges = [
        (r.left / width, r.top / height, (r.left + r.width) / width, (r.top + r.height) / height)
        for r in picture.rects
    ]
    source_id = dict(zip(fields.columns, row.cells, strict=True)).get("image_id", row.number)
    return {
        "image/source_id": strings(b"" if source_id is None else str(source_id).encode()),
        BOX_LABEL: integers(*(number + offset for number in numbers)),
        BOX_TEXT: strings(*(fields.classes[number].encode() for number in numbers)),
        **{name: floats(*(box[at] for box in edges)) for at, name in enumerate(BOX_EDGES)},
    }


def _tfds_class_names(classes: Sequence[str], offset: int) -> list[str]:
    """TFDS reads a name from each line, and needs one for the numbers below the offset too."""
    fillers = ["background", *map(str, range(1, offset))][:offset]
    one_line = [" ".join(name.split()) for name in classes]
    names = unique_names([*one_line, *fillers])  # In a clash, the real class keeps its name.
    return names[len(classes) :] + names[: len(classes)]


def _tfds_info(manifest: Manifest, fields: Fields) -> dict[str, Any]:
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
    target = {"one": LABEL, "several": LABELS}.get(fields.labels)
    return info | ({"supervisedKeys": {"input": IMAGE, "output": target}} if target else {})


def _tfds_features(job: Job, entries: Entries, classes: int) -> dict[str, Any]:
    fields, shape = Fields.of(entries), {"dimensions": ["-1", "-1", "1" if job.gray else "3"]}
    label = _node("class_label_feature.ClassLabel", classLabel={"numClasses": str(max(classes, 1))})
    features = {
        IMAGE: _node("image_feature.Image", image={"shape": shape, "dtype": "uint8"}),
        NAME: _tensor("string"),
    }
    if fields.labels == "one":
        features[LABEL] = label
    elif fields.labels == "several":
        features[LABELS] = _tensor("float32", entries.label_values)
    elif fields.labels == "boxes":
        features |= dict.fromkeys(BOX_EDGES, _sequence(_tensor("float32")))
        features[BOX_LABEL] = _sequence(label)
    for title, column in zip(fields.columns, entries.columns.values(), strict=True):
        cell = _tensor(_CELLS[column.kind][1])
        features[title] = _sequence(cell) if column.missing.any() else cell
    return _node("features_dict.FeaturesDict", featuresDict={"features": features})


def _node(name: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": f"tensorflow_datasets.core.features.{name}", **content}


def _tensor(dtype: str, *shape: int) -> dict[str, Any]:
    described = {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": "none"}
    return _node("tensor_feature.Tensor", tensor=described)


def _sequence(feature: dict[str, Any]) -> dict[str, Any]:
    return _node("sequence_feature.Sequence", sequence={"feature": feature, "length": "-1"})
