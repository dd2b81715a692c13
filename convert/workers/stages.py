"""A batch's way through a worker: read, plan, decode, encode, serialize.

Each stage is a function over the batch's images, and counts its own time. They are generators, so
only a few images' pixels are in memory at once. A bad image passes through as its reason.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from convert import fields
from convert.decode import boxes
from convert.decode.base import Decoder, Step, Work
from convert.decode.encode import picture_of
from convert.decode.plan import plan_file, plan_pixels
from convert.entries import Row
from convert.errors import BadImageError
from convert.formats.base import Sample
from convert.metrics import Metrics
from convert.picture import Content, Picture, size_of
from convert.policy import ImagePolicy
from convert.stats import ENCODED_AGAIN, RecordStats
from convert.storage.readahead import Read, ReadAhead
from convert.workers.batch import Setup
from convert.workers.ring import SlotFiller


class File(NamedTuple):
    """One of a row's images, as the source has it."""

    policy: ImagePolicy
    name: bytes
    content: Content | BadImageError


Encoded = tuple[Work, Picture] | BadImageError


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
    for image in images:
        result: Encoded
        try:
            result = (image, picture_of(image)) if isinstance(image, Work) else image
        except BadImageError as error:
            result = error.with_traceback(None)
        metrics.seconds.encode += metrics.lap()
        yield result


def serialize(
    row: Row,
    images: dict[str, tuple[Work, Picture]],
    setup: Setup,
    slot: SlotFiller,
    stats: RecordStats,
) -> Picture:
    """Put a row's record in the slot, and return its main picture.

    Raises BadImageError if its boxes do not fit its image.
    """
    main, result = next(iter(images.values()))
    if main.into is not None and main.pixels is main.into:
        slot.keep(row.number)
        return result
    sample: Sample = dict(zip(setup.schema, (row.name, *row.values), strict=True))
    for name, field in setup.schema.items():
        if isinstance(field, fields.Boxes):
            sample[name] = boxes.moved(sample[name], images[field.image][0].plan, stats.counts)
    for name, (image, picture) in images.items():
        sample[name] = picture
        if image.data and image.plan.policy.keeps_files and not image.plan.keeps_file:
            stats.note(ENCODED_AGAIN, image.name)
    setup.format.serialize(setup.schema, row, sample, partial(slot.allocate, row.number))
    return result


def frame(
    images: Iterable[Step], rows: Sequence[Row], setup: Setup, slot: SlotFiller
) -> Iterator[Step]:
    """A shortcut before `decode`: give the kernel each raw image's place in its record."""
    for row, image in zip(rows, images, strict=True):
        if isinstance(image, Work) and image.plan.header.baseline:
            shape = image.plan.shape
            if slot.fits(row.number, math.prod(shape)):
                reserve = partial(slot.reserve, row.number)
                image.into = setup.format.frame(setup.schema, row, shape, reserve)
        yield image
