"""A batch's way through a worker: read, plan, decode, assemble, transform, encode, serialize.

Each stage is a function over the batch's images, or later its samples, and counts its own time.
They are generators, so only a few images' pixels are in memory at once. A bad image passes through
as its reason.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from convert.fields import Annotation, Boxes, Bytes, Field, Schema
from convert.formats.base import Sample
from convert.metrics import Metrics
from convert.picture import Content, Pixels, Shape, copy_planes, shape_of, size_of
from convert.settings import ImagePolicy
from convert.stats import ENCODED_AGAIN, ENLARGED, IN_BUCKET, WITHOUT, RecordStats, mask_kind
from convert.storage.readahead import Read, ReadAhead
from convert.workers.assembled import Assembled
from convert.workers.batch import Outcome, Setup
from convert.workers.ring import SlotFiller
from convert.workers.transform import Transformer

_BYTES_AT_ONCE = 2 << 20


class File(NamedTuple):
    """One of a row's files, as the source has it."""

    policy: ImagePolicy | None
    """None unless it is an image."""
    name: bytes
    content: Content | BadImageError
    hashed: int = 0
    """Of a row's main file. It is taken while that is still in the processor's cache."""


Progress = Assembled | BadImageError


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
    for number, (policy, name, content, _) in enumerate(files):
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


def assemble(
    rows: Sequence[Row], files: Sequence[File], images: Iterator[Step], schema: Schema
) -> Iterator[Progress]:
    """Each row with its images, and with the values of its other files."""
    per_row, more_images = len(files) // len(rows), len(schema.given.images) - 1
    adds = schema.policy.size_fields or len(schema) > len(schema.given)
    for number, (row, main) in enumerate(zip(rows, images, strict=True)):
        others = list(islice(images, more_images)) if more_images else []
        if isinstance(main, BadImageError):
            yield main
            continue
        sample = Assembled(row, [main])
        try:
            if per_row > 1:
                own = files[number * per_row + 1 : (number + 1) * per_row]
                _attach(sample, own, iter(others), schema.given)
        except BadImageError as error:
            yield error.with_traceback(None)
            continue
        if adds:
            sample.set(schema, sample.sizes())
        yield sample


def _attach(
    sample: Assembled, files: Sequence[File], images: Iterator[Step], given: Schema
) -> None:
    """Raises BadImageError."""
    values = list(sample.row.values[: -len(files)])
    for (title, field), file in zip(list(given.items())[-len(files) :], files, strict=True):
        try:
            if file.policy:
                sample.images.append(_sound(next(images)))
            values.append(None if file.policy else _cell(field, file.content))
        except BadImageError as error:
            is_telling = str(error) != NO_VALUE and not file.name.startswith(title.encode() + b".")
            named = f" {text.show(file.name)}" if is_telling else ""
            raise BadImageError(f"its {text.show(title)}{named}: {error}") from None
    sample.row = sample.row._replace(values=values)


def _sound(image: Step) -> Work:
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


def transform(
    samples: Iterable[Progress], function: Transformer, outcome: Outcome
) -> Iterator[Progress]:
    def step(sample: Assembled) -> int:
        try:
            function.apply(sample, outcome)
        finally:
            outcome.metrics.seconds.transform += outcome.metrics.lap()
        return sum(image.pixels.size for image in sample.images if image.pixels is not None)

    return _some_at_a_time(samples, step)


def encode(samples: Iterable[Progress], metrics: Metrics) -> Iterator[Progress]:
    def step(sample: Assembled) -> int:
        size = 0
        for image in sample.images:
            sample.pictures.append(picture := picture_of(image))
            image.pixels = None  # The picture has them, if they are still needed.
            size += picture.size
        metrics.seconds.encode += metrics.lap()
        return size

    return _some_at_a_time(samples, step)


def _some_at_a_time(
    samples: Iterable[Progress], step: Callable[[Assembled], int]
) -> Iterator[Progress]:
    """`step` returns the bytes that its sample then holds. Each stage fills the cache, so Python
    takes twice as long if they alternate with every sample."""
    held, size = list[Progress](), 0
    try:
        for sample in samples:
            try:
                size += step(sample) if isinstance(sample, Assembled) else 0
            except BadImageError as error:
                sample = error.with_traceback(None)
            held.append(sample)
            if size >= _BYTES_AT_ONCE:
                yield from held
                held, size = [], 0
    except (MemoryError, cv2.error):  # The caller names the first image that it has not had.
        yield from held
        raise
    yield from held


def serialize(sample: Assembled, setup: Setup, slot: SlotFiller, stats: RecordStats) -> Shape:
    """Put its record in the slot, and return the shape of its main image.

    Raises BadImageError if its boxes do not fit its image.
    """
    row, main, picture = sample.row, sample.images[0], sample.pictures[0]
    if main.into is not None and picture.pixels is main.into:
        slot.keep(row.number)
    else:
        values = _values(sample, setup.schema, stats)
        setup.format.serialize(setup.schema, row, values, partial(slot.allocate, row.number))
    policy = main.plan.policy
    if policy.for_mean and picture.pixels is not None:
        _add_to_mean(picture.pixels, stats)
    if policy.resize and main.plan.placement.enlarges:
        stats.counts[ENLARGED] += 1
    if policy.fit == "bucket":
        stats.counts[f"{IN_BUCKET}{picture.shape[2]}x{picture.shape[1]}"] += 1
    if sample.counts:
        stats.counts.update(sample.counts)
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


def _values(sample: Assembled, schema: Schema, stats: RecordStats) -> Sample:
    values: Sample = dict(zip(schema, (sample.row.name, *sample.row.values), strict=True))
    for name in schema.late:
        if values[name] is None:
            stats.counts[WITHOUT + name] += 1
    if isinstance(schema.label, Boxes) and isinstance(values[name := list(schema)[1]], Annotation):
        values[name] = boxes.moved(values[name], sample.images[0].plan, stats.counts)
    for name, image, picture in zip(schema.images, sample.images, sample.pictures, strict=True):
        values[name] = picture
        if image.plan.policy.pad_value is not None:
            stats.counts[mask_kind(name, (picture.file or b"")[png.BITS_AT], picture.shape[0])] += 1
        elif not image.plan.keeps_file and image.data and image.plan.policy.keeps_files:
            stats.note(ENCODED_AGAIN, image.name)
    return values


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
