"""A batch's way through a worker: read, plan, decode, encode, serialize.

Each stage is a function over the batch's images, and counts its own time. They are generators, so
only a few images' pixels are in memory at once. A bad image passes through as its reason.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from convert.decode import boxes
from convert.decode.base import Decoder, Step, Work
from convert.decode.encode import picture_of
from convert.decode.plan import plan_file, plan_pixels
from convert.entries import Row
from convert.errors import BadImageError
from convert.fields import Boxes, Schema
from convert.formats.base import Sample
from convert.metrics import Metrics
from convert.picture import Content, Picture, Pixels, Shape, copy_planes, shape_of, size_of
from convert.settings import ImagePolicy
from convert.stats import ENCODED_AGAIN, RecordStats
from convert.storage.readahead import Read, ReadAhead
from convert.workers.batch import Setup
from convert.workers.ring import SlotFiller

_ENCODED_AT_ONCE = 2 << 20


class File(NamedTuple):
    """One of a row's images, as the source has it."""

    policy: ImagePolicy
    name: bytes
    content: Content | BadImageError


Sound = tuple[Work, Picture]
Encoded = Sound | BadImageError


def read(
    reader: ReadAhead, ahead: Read, metrics: Metrics, from_root: bool
) -> Content | BadImageError:
    """Wait for a read that is in flight."""
    try:
        content: Content = reader.take(ahead)
    except BadImageError as error:
        return error
    finally:
        metrics.seconds.read += ahead.stall
        metrics.seconds.decode += metrics.lap() - ahead.stall  # Copying a cached file takes a core.
    size = size_of(content)
    metrics.counts.bytes_decoded += size
    if from_root:
        metrics.source_read(size, ahead.seconds)
        metrics.seconds.read_asleep += ahead.asleep
    return content


def plan(files: Iterable[File], decoder: Decoder, metrics: Metrics) -> Iterator[Step]:
    for policy, name, content in files:
        step: Step
        try:
            if isinstance(content, BadImageError):
                step = content
            elif isinstance(content, bytes):
                header = decoder.read_header(content)
                step = Work(name, content, plan_file(policy, name, content, header))
            else:
                step = Work(name, b"", plan_pixels(policy, name, content), content)
        except BadImageError as error:
            step = error.with_traceback(None)
        metrics.seconds.plan += metrics.lap()
        yield step


def decode(images: Iterable[Step], decoder: Decoder, metrics: Metrics) -> Iterator[Step]:
    """To pixels that are upright, resized and in sRGB. A file that is kept is only checked."""
    return decoder.decode(images, metrics)


def encode(images: Iterable[Step], metrics: Metrics) -> Iterator[Encoded]:
    """Some at a time. An encoder fills the cache, which slows the Python that follows it."""
    held, size = list[Encoded](), 0
    try:
        for image in images:
            held.append(result := _encoded(image) if isinstance(image, Work) else image)
            size += 0 if isinstance(result, BadImageError) else result[1].size
            metrics.seconds.encode += metrics.lap()
            if size >= _ENCODED_AT_ONCE:
                yield from held
                held, size = [], 0
    except (MemoryError, cv2.error):  # The caller names the first image that it has not had.
        yield from held
        raise
    yield from held


def _encoded(image: Work) -> Encoded:
    try:
        picture = picture_of(image)
    except BadImageError as error:
        return error.with_traceback(None)
    image.pixels = None  # The picture has them, if they are still needed.
    return image, picture


def serialize(
    row: Row, images: Sequence[Sound], setup: Setup, slot: SlotFiller, stats: RecordStats
) -> Shape:
    """Put a row's record in the slot, and return the shape of its main image.

    Raises BadImageError if its boxes do not fit its image.
    """
    main, picture = images[0]
    if main.into is not None and picture.pixels is main.into:
        slot.keep(row.number)
    else:
        sample = _sample(row, images, setup.schema, stats)
        setup.format.serialize(setup.schema, row, sample, partial(slot.allocate, row.number))
    if main.plan.policy.for_mean and picture.pixels is not None:
        _add_to_mean(picture.pixels, stats)
    return picture.shape


def frame(
    images: Iterable[Step], rows: Sequence[Row], setup: Setup, slot: SlotFiller
) -> Iterator[Step]:
    """A shortcut before `decode`: give the kernel each raw image's place in its record."""
    for row, image in zip(rows, images, strict=True):
        if isinstance(image, Work) and image.plan.header.by_kernel:
            shape = image.plan.shape
            if slot.fits(row.number, math.prod(shape)):
                reserve = partial(slot.reserve, row.number)
                image.into = setup.format.frame(setup.schema, row, shape, reserve)
        yield image


def _sample(row: Row, images: Sequence[Sound], schema: Schema, stats: RecordStats) -> Sample:
    sample: Sample = dict(zip(schema, (row.name, *row.values), strict=True))
    if isinstance(schema.label, Boxes):
        name, (image, _) = list(schema)[1], images[schema.images.index(schema.label.image)]
        sample[name] = boxes.moved(sample[name], image.plan, stats.counts)
    for name, (image, picture) in zip(schema.images, images, strict=True):
        sample[name] = picture
        if not image.plan.keeps_file and image.data and image.plan.policy.keeps_files:
            stats.note(ENCODED_AGAIN, image.name)
    return sample


def _add_to_mean(pixels: Pixels, stats: RecordStats) -> None:
    """In integers, so that any batching gives the same mean."""
    shape = shape_of(pixels)
    if stats.sums is None:
        stats.sums, stats.squares = np.zeros(shape, np.uint16), [0] * shape[0]
    if shape != stats.sums.shape:
        return  # The parent sees the shapes too, and stops the run.
    planes = np.empty(shape, np.uint8)
    copy_planes(pixels, planes.reshape(-1).data)
    stats.sums += planes
    for channel, plane in enumerate(planes):
        stats.squares[channel] += round(cv2.norm(plane, cv2.NORM_L2SQR))
