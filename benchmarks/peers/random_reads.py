"""Reads an LMDB's records in a random order: random_reads.py convert|planes|rgb STORE READS.

`planes` and `rgb` use py-lmdb and protobuf. The first stops at Caffe's planes of B, G and R; the
second goes on to the array that `convert.open_dataset` gives, by the quickest way that we know.
"""

import random
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

Reader = tuple[int, Callable[[int], tuple[Any, int]]]


def ours(store: str) -> Reader:
    from convert.dataset.training import open_dataset

    dataset = open_dataset(store)
    return len(dataset), dataset.__getitem__


def datum_class() -> Any:
    files, pools, factory = (  # By name, as protobuf comes without type stubs.
        import_module(f"google.protobuf.{name}")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    file, kinds = files.FileDescriptorProto(name="datum"), files.FieldDescriptorProto
    message = file.message_type.add(name="Datum")
    for number, name in enumerate(("channels", "height", "width", "data", "label"), 1):
        kind = kinds.TYPE_BYTES if name == "data" else kinds.TYPE_INT32
        message.field.add(name=name, number=number, label=kinds.LABEL_OPTIONAL, type=kind)
    pool = pools.DescriptorPool()
    pool.Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Datum"))


def theirs(store: str, rgb: bool) -> Reader:
    import lmdb

    transaction = lmdb.open(store, readonly=True, lock=False).begin()
    keys, parse = list(transaction.cursor().iternext(values=False)), datum_class().FromString

    def planes(index: int) -> tuple[Any, int]:
        datum = parse(transaction.get(keys[index]))
        shape = datum.channels, datum.height, datum.width
        return np.frombuffer(datum.data, np.uint8).reshape(shape), datum.label

    if not rgb:
        return len(keys), planes
    import cv2

    def image(index: int) -> tuple[Any, int]:
        (blue, green, red), label = planes(index)
        return cv2.merge((red, green, blue)), label

    return len(keys), image


if __name__ == "__main__":
    how, path, reads = sys.argv[1:]
    records, read = ours(path) if how == "convert" else theirs(path, rgb=how == "rgb")
    for position in random.Random(0).choices(range(records), k=int(reads)):
        read(position)
