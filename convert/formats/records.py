"""A picture and its label as the bytes of one record. This runs in the workers."""

from collections.abc import Callable

from convert.entries import Row
from convert.formats import nntrainer
from convert.formats.caffe import datum
from convert.formats.planes import copy_planes
from convert.formats.sframe import writer as sframe
from convert.job import Job
from convert.picture import Picture

Allocate = Callable[[int], memoryview]


def serialize(job: Job, row: Row, picture: Picture, allocate: Allocate) -> None:
    """Build the record in the memory that `allocate` gives, which the writer reads directly."""
    if job.to == "sframe":
        sframe.serialize(row, picture, allocate)
    elif job.to == "nntrainer":
        assert picture.pixels is not None
        nntrainer.serialize(job, row, picture.pixels, allocate)
    else:
        _datum(row, picture, allocate)


def _datum(row: Row, picture: Picture, allocate: Allocate) -> None:
    tail = datum.tail(row.label, encoded=picture.file is not None)
    if picture.file is not None:
        _framed(datum.encoded_head(len(picture.file)), len(picture.file), tail, allocate)[:] = (
            picture.file
        )
    else:
        assert picture.pixels is not None
        body = _framed(datum.raw_head(picture.shape), picture.pixels.size, tail, allocate)
        copy_planes(picture.pixels, body)


def _framed(head: bytes, size: int, tail: bytes, allocate: Allocate) -> memoryview:
    """Write a record's head and tail, and return the room for the `size` bytes between them."""
    end = len(head) + size
    record = allocate(end + len(tail))
    record[: len(head)], record[end:] = head, tail
    return record[len(head) : end]
