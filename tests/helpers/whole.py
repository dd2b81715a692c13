"""Sources with splits, captions, masks and pairs, and what a dataset holds of them."""

import io

import numpy as np
from PIL import Image
from support import needs_module, photo

import convert
from convert import Job

THREE = ("webdataset", "parquet", "tfrecord")


def saved(pixels, kind="PNG", palette=False, **options):
    image, file = Image.fromarray(pixels), io.BytesIO()
    if palette:
        image.putpalette(np.random.RandomState(0).bytes(768))
    image.save(file, kind, **options)
    return file.getvalue()


def jpeg(seed, width=40, height=24):
    return saved(photo(seed, width, height), "JPEG")


def mask(seed, width=40, height=24, most=21, kind=np.uint8):
    return np.random.RandomState(seed).randint(0, most, (height, width)).astype(kind)


def write(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return top


def run(root, listed, out, to="webdataset", **options):
    if to == "parquet":
        needs_module("pyarrow", "pip install pyarrow")
    convert.convert_imageset(Job(root, listed, out, to=to, **{"workers": 1} | options))
    return out


def by_name(out, field, split="all"):
    return dict(convert.open_dataset(out, split=split, fields=("name", field)))


def splits_of(out):
    dataset = convert.open_dataset(out, split="all")
    return {name: sorted(dataset.names[at] for at in own) for name, own in dataset.splits.items()}


def samples(out):
    """Every field of every record, with the splits and the classes, as values that compare."""
    names = convert.open_dataset(out, split="all").fields
    dataset = convert.open_dataset(out, split="all", fields=names)

    def plain(value):
        if isinstance(value, np.ndarray):
            return value.dtype.str, value.shape, value.tobytes()
        return value

    rows = [dict(zip(names, map(plain, row), strict=True)) for row in dataset]
    return dataset.classes, dataset.splits, rows
