"""Shards as other programs write them, without a manifest."""

import io
import json
import tarfile

import cv2
from support import needs_module, photo

from convert import Job
from convert.formats.tfrecord import example
from convert.run.source import load

PNG = cv2.imencode(".png", photo(0, 8, 6))[1].tobytes()
SUFFIXES = (".tar", ".parquet", ".tfrecord")


def write_shard(path, labels, classes=None, **fields):
    """A label is a number, a name or None. With `classes`, a number is stored with its name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    {".tar": _tar, ".parquet": _parquet, ".tfrecord": _tfrecord}[path.suffix](
        path, labels, classes, fields
    )
    return path


def write_examples(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(b"".join(example.framed(example.build(r))) for r in records))
    return path


def entries_of(path, **options):
    return load(Job(path, None, "out", **options))[0]


def _name(label, classes):
    if isinstance(label, str):
        return label
    return classes[label] if classes and label is not None and label >= 0 else None


def _tar(path, labels, classes, fields):
    with tarfile.open(path, "w") as tar:
        for at, label in enumerate(labels):
            key = "class_name" if isinstance(label, int) else "label"
            described = {key: name} if (name := _name(label, classes)) else {}
            files = {"png": PNG, "json": json.dumps(described).encode(), **fields}
            files |= {"cls": b"%d" % label} if isinstance(label, int) else {}
            for ending, content in files.items():
                member = tarfile.TarInfo(f"{at}.{ending}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def _parquet(path, labels, classes, fields):
    needs_module("pyarrow", "pip install pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    features = {"label": {"_type": "ClassLabel", "names": classes}} if classes else {}
    columns = {"image": [{"bytes": PNG, "path": None}] * len(labels), "label": labels}
    columns |= {title: [value] * len(labels) for title, value in fields.items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=2)


def _tfrecord(path, labels, classes, fields):
    records = []
    for label in labels:
        records.append({key: example.strings(v) for key, v in {"image": PNG, **fields}.items()})
        if isinstance(label, int):
            records[-1]["label"] = example.integers(label)
        if name := _name(label, classes):
            records[-1]["image/class/text"] = example.strings(name.encode())
    write_examples(path, *records)
