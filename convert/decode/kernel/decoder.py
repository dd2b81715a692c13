"""Batches through the kernel. A file that it declines goes to the CPU decoder."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from convert.decode import cpu
from convert.decode.base import Step, Work
from convert.decode.encode import kernel_encoder
from convert.decode.geometry import Region
from convert.decode.header import Header, read_header
from convert.decode.kernel import library
from convert.decode.pixels import upright
from convert.metrics import Metrics
from convert.picture import Pixels

_OWN_PIXELS_AT_ONCE = 32 << 20  # Outside the ring. So very large images go one by one.


class _Order(NamedTuple):
    """What the kernel is asked for one file."""

    request: library.Request
    pixels: Pixels | None = None
    is_as_stored: bool = False
    """The pixels still have to be turned and resized."""


class KernelDecoder:
    """Gives the same pixels as `CpuDecoder`, sooner."""

    bytes_at_once = 32 << 20

    def __init__(self, kernel: library.Kernel) -> None:
        self._kernel = kernel

    def read_header(self, data: bytes) -> Header:
        return self._kernel.read_header(data) or read_header(data)

    def decode(self, images: Iterable[Step], metrics: Metrics) -> Iterator[Step]:
        group, size = deque[tuple[Step, _Order | None]](), 0
        for image in images:
            group.append((image, None))
            if isinstance(image, Work):
                with contextlib.suppress(MemoryError):  # The CPU decoder will say so, in its turn.
                    group[-1] = image, _order(image)
                size += _own_bytes(image, group[-1][1])
            if size >= _OWN_PIXELS_AT_ONCE:
                yield from self._run(group, metrics)
                size = 0
        yield from self._run(group, metrics)

    def _run(self, group: deque[tuple[Step, _Order | None]], metrics: Metrics) -> Iterator[Step]:
        """Empties the group as it goes, so that each image's memory is free once it is stored."""
        ends = iter(self._kernel.run([order.request for _, order in group if order]))
        metrics.seconds.decode += metrics.lap()
        while group:
            image, order = group.popleft()
            if not isinstance(image, Work):
                yield image
            elif order and (end := next(ends)):
                yield _finished(image, order, end, metrics)
            else:
                order = None  # The next decoder needs that memory.
                yield cpu.decode_one(image, metrics)


def _own_bytes(image: Work, order: _Order | None) -> int:
    return (
        0 if not order or order.pixels is None or order.pixels is image.into else order.pixels.size
    )


def _order(image: Work) -> _Order | None:
    plan, data = image.plan, image.data
    policy, header, (source, target, canvas) = plan.policy, plan.header, plan.placement
    if not header.baseline or plan.reduction > 1:  # That is libjpeg-turbo's scaled decoding.
        return None
    if plan.keeps_file and not policy.for_mean:
        return _Order(library.to_check(data))
    scales = source[2:] != target[2:]
    in_steps = policy.resample == "antialias" if scales else header.orientation > 1
    if plan.keeps_file or policy.gray != plan.decodes_gray or in_steps:
        stored = np.empty((*header.size[::-1], 1 if plan.decodes_gray else 3), np.uint8)
        return _Order(library.to_decode(data, 1, Region(0, 0, *header.size), stored), stored, True)
    pixels = image.into
    if pixels is None and (kernel_encoder(plan) if policy.encoded else policy.planar):
        pixels = np.empty(plan.shape, np.uint8).transpose(1, 2, 0)
    elif pixels is None:
        pixels = np.empty((canvas[1], canvas[0], plan.shape[0]), np.uint8)
    inside = pixels
    if target[2:] != canvas:
        pixels[...] = 0
        inside = pixels[target.slices]
    return _Order(library.to_decode(data, header.orientation, source, inside), pixels)


def _finished(image: Work, order: _Order, end: int, metrics: Metrics) -> Work:
    plan = image.plan
    metrics.counts.kernel_decoded += 1
    if plan.keeps_file:
        image.plan = plan._replace(header=plan.header._replace(end=end))
    if order.pixels is not None and order.is_as_stored:
        image.pixels = cpu.fitted(upright(order.pixels, plan.header), plan, metrics)
    elif order.pixels is not None:
        image.pixels = cpu.in_srgb(order.pixels, plan, plan.placement)
    return image
