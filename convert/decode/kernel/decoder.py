"""Images through the kernel. A file that it declines goes to the CPU decoder."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from convert.decode import cpu, geometry
from convert.decode.base import Step, Work
from convert.decode.encode import takes_planes
from convert.decode.header import Header, read_header
from convert.decode.kernel import library
from convert.metrics import Metrics
from convert.picture import Pixels

_OWN_PIXELS_AT_ONCE = 8 << 20  # Outside the ring. So very large images go one by one.


class _Order(NamedTuple):
    """What the kernel is asked for one file. With neither, it only checks."""

    request: library.Request | None = None
    pixels: Pixels | None = None
    own_bytes: int = 0


_CHECK = _Order()


class KernelDecoder:
    """Gives the same pixels as `CpuDecoder`, sooner.

    The kernel takes a group of files without a break. It fills the cache, so Python that ran
    between two images would take twice as long.
    """

    bytes_at_once = 16 << 20

    def __init__(self, kernel: library.Kernel) -> None:
        self._kernel = kernel

    def read_header(self, data: bytes) -> Header:
        return self._kernel.read_header(data) or read_header(data)

    def decode(self, images: Iterable[Step], metrics: Metrics) -> Iterator[Step]:
        group, size = deque[tuple[Step, _Order | None]](), 0
        for image in images:
            order = _order(image) if isinstance(image, Work) else None
            group.append((image, order))
            size += order.own_bytes if order else 0
            if size >= _OWN_PIXELS_AT_ONCE:
                yield from self._run(group, metrics)
                size = 0
        yield from self._run(group, metrics)

    def _run(self, group: deque[tuple[Step, _Order | None]], metrics: Metrics) -> Iterator[Step]:
        """Empties the group as it goes, so that each image's memory is free once it is stored."""
        files = [(i.data, order.request) for i, order in group if order and isinstance(i, Work)]
        ends = iter(self._kernel.run(files))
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


def _order(image: Work) -> _Order | None:
    plan, policy, header = image.plan, image.plan.policy, image.plan.header
    if not header.by_kernel:
        return None
    if plan.keeps_file and not policy.needs_pixels:
        return _CHECK
    source, target, canvas = plan.placement_in(geometry.reduced(header.upright, plan.reduction))
    try:
        inside = pixels = _canvas(image)
    except MemoryError:  # The CPU decoder will say so, in its turn.
        return None
    if target[2:] != canvas:
        pixels[...] = 0
        inside = pixels[target.slices]
    how = header.orientation, plan.reduction, policy.antialiases
    request = library.Request(library.image(inside), *source, *how)
    return _Order(request, pixels, 0 if pixels is image.into else pixels.size)


def _canvas(image: Work) -> Pixels:
    """Room for the pixels, laid out as the next stage wants them."""
    plan, (channels, height, width) = image.plan, image.plan.shape
    if plan.policy.gray != plan.decodes_gray:
        return np.empty((height, width, 3), np.uint8)
    if image.into is not None:
        return image.into
    if plan.policy.for_transform:  # R, G, B in memory, as the user's function gets them.
        return np.empty((height, width, channels), np.uint8)[..., ::-1]
    if takes_planes(plan):
        return np.empty((channels, height, width), np.uint8).transpose(1, 2, 0)
    return np.empty((height, width, channels), np.uint8)


def _finished(image: Work, order: _Order, end: int, metrics: Metrics) -> Work:
    plan, image.end = image.plan, end
    metrics.counts.kernel_decoded += 1
    if order.pixels is not None:
        image.pixels = cpu.in_srgb(order.pixels, plan, plan.placement)
    return image
