"""A batch's way through a worker: read, plan, decode, encode, serialize.

Each stage is a function over the batch's images, and counts its own time. They are generators, so
only a few images' pixels are in memory at once. A bad image passes through as its reason.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import cv2
import numpy as np

from convert import captions, text
from convert.decode import boxes
from convert.decode.base import Decoder, Step, Work
from convert.decode.encode import picture_of
from convert.decode.filetypes import png
from convert.decode.plan import Leader, plan_file, plan_pixels
from convert.entries import NO_VALUE, Row
from convert.errors import BadImageError
from convert.fields import Boxes, Bytes, Field, Schema
from convert.formats.base import Sample
from convert.metrics import Metrics
from convert.picture import Content, Picture, Pixels, Shape, copy_planes, shape_of, size_of
from convert.settings import ImagePolicy
from convert.stats import ENCODED_AGAIN, RecordStats, mask_kind, nulls
from convert.storage.readahead import Read, ReadAhead
from convert.workers.batch import Setup
from convert.workers.ring import SlotFiller

_ENCODED_AT_ONCE = 2 << 20


class File(NamedTuple):
    """One of a row's files, as the source has it."""

    policy: ImagePolicy | None
    """None unless it is an image."""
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


def plan(
    files: Iterable[File], decoder: Decoder, metrics: Metrics, per_row: int = 1
) -> Iterator[Step]:
    """One step for each image. A row's other images follow its first."""
    main: Step = BadImageError()
    for number, (policy, name, content) in enumerate(files):
        if policy is None:
            continue
        step, follows = main, number % per_row
        try:
            if isinstance(content, BadImageError):
                step = content
            elif not isinstance(content, bytes):
                step = Work(name, b"", plan_pixels(policy, name, content), content)
            elif not follows or isinstance(main, Work):
                leader = None
                if follows and isinstance(main, Work):
                    leader = Leader(main.plan.header, main.plan.placement)
                header = decoder.read_header(content)
                step = Work(name, content, plan_file(policy, name, content, header, leader))
        except BadImageError as error:
            step = error.with_traceback(None)
        main = main if follows else step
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


def assemble(
    row: Row, files: Sequence[File], images: Iterable[Encoded], schema: Schema
) -> tuple[Row, list[Sound]]:
    """A row with the values of its attached files, and its images. Raises BadImageError."""
    if len(files) == 1:
        return row, list(map(_sound, images))
    images, first = iter(images), len(row.values) - len(files) + 1
    sound, values = [_sound(next(images))], list(row.values[:first])
    for (title, field), file in zip(
        islice(schema.items(), 1 + first, None), files[1:], strict=True
    ):
        try:
            if file.policy:
                sound.append(_sound(next(images)))
            values.append(None if file.policy else _cell(field, file.content))
        except BadImageError as error:
            is_telling = str(error) != NO_VALUE and not file.name.startswith(title.encode() + b".")
            named = f" {text.show(file.name)}" if is_telling else ""
            raise BadImageError(f"its {text.show(title)}{named}: {error}") from None
    return row._replace(values=values), sound


def _sound(image: Encoded) -> Sound:
    if isinstance(image, BadImageError):
        raise image
    return image


def _cell(field: Field, content: Content | BadImageError) -> Any:
    """Only binary data may be missing."""
    if isinstance(content, BadImageError):
        if isinstance(field, Bytes) and str(content) == NO_VALUE:
            return None
        raise content
    return content if isinstance(field, Bytes) else captions.read(bytes(content))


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
    for name in schema.late:
        if sample[name] is None:
            stats.counts[nulls(name)] += 1
    if isinstance(schema.label, Boxes):
        name, (image, _) = list(schema)[1], images[schema.images.index(schema.label.image)]
        sample[name] = boxes.moved(sample[name], image.plan, stats.counts)
    for name, (image, picture) in zip(schema.images, images, strict=True):
        sample[name] = picture
        if image.plan.policy.pad_value is not None:
            stats.counts[mask_kind(name, (picture.file or b"")[png.BITS_AT], picture.shape[0])] += 1
        elif not image.plan.keeps_file and image.data and image.plan.policy.keeps_files:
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
