"""Batches through the kernel. A file that it declines goes to the CPU decoder."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convert.decode import cpu, geometry, srgb
from convert.decode.base import ImagePolicy, Room
from convert.decode.geometry import Placement, Region
from convert.decode.header import Header
from convert.decode.kernel import library
from convert.decode.kernel.encoder import Encoder, encoder_for
from convert.decode.pixels import upright
from convert.entries import Row
from convert.errors import BadImageError
from convert.picture import Picture, Pixels, shape_of
from convert.stats import Metrics

_OWN_PIXELS_AT_ONCE = 32 << 20  # Outside the ring. So very large images go one by one.


class _Work(NamedTuple):
    """What the kernel is asked for one file."""

    header: Header
    request: library.Request
    pixels: Pixels | None = None
    placement: Placement | None = None
    """If the pixels are as the file stores them, and still have to be turned and resized."""
    keeps_file: bool = False
    in_place: bool = False
    encoder: Encoder | None = None
    to_srgb: tuple[Region, srgb.Conversion] | None = None
    """Where the image lies in its record, and how its colours are to be converted."""

    @property
    def bytes_outside_ring(self) -> int:
        return 0 if self.pixels is None or self.in_place else self.pixels.size


class KernelDecoder:
    """Gives the same pictures as `CpuDecoder`, sooner."""

    bytes_at_once = 32 << 20

    def __init__(self, policy: ImagePolicy, kernel: library.Kernel) -> None:
        self._policy, self._kernel, self._fallback = policy, kernel, cpu.CpuDecoder(policy)
        self._encoder = None
        if policy.encoded and policy.size and policy.fit != "shorter" and not policy.gray:
            self._encoder = encoder_for(kernel, policy.size, policy.quality or cpu.DEFAULT_QUALITY)

    def pictures(
        self, items: list[tuple[Row, bytes]], metrics: Metrics, room: Room | None = None
    ) -> Iterator[Picture | BadImageError]:
        waiting = deque(items)
        while waiting:
            group, size = deque[tuple[Row, bytes, _Work | None]](), 0
            while waiting and size < _OWN_PIXELS_AT_ONCE:
                row, data = waiting.popleft()
                work = self._plan(row, data, room)
                group.append((row, data, work))
                size += work.bytes_outside_ring if work else 0
            done = iter(self._kernel.run([work.request for _, _, work in group if work]))
            metrics.lap("decode")
            while group:
                row, data, work = group.popleft()
                if work and (end := next(done)):
                    try:
                        yield self._finish(row, data, work, end, metrics)
                    except BadImageError as error:  # Its boxes do not fit, or it cannot be encoded.
                        yield error.with_traceback(None)
                else:
                    work = None  # The next decoder needs that memory.
                    yield from self._fallback.pictures([(row, data)], metrics)

    def _plan(self, row: Row, data: bytes, room: Room | None) -> _Work | None:
        if not (header := self._kernel.read_header(data)):
            return None
        try:
            return self._work_for(row, data, header, room)
        except (BadImageError, MemoryError):
            return None  # The CPU decoder will say so, in its turn.

    def _work_for(self, row: Row, data: bytes, header: Header, room: Room | None) -> _Work | None:
        policy, channels = self._policy, 1 if self._policy.gray else 3
        geometry.check_pixels(header.size)
        if (keeps := policy.keeps_file(row.name, data, header)) and not policy.for_mean:
            return _Work(header, library.to_check(data), keeps_file=True)
        sides = geometry.upright_size(header.size, header.orientation)
        if policy.reduction(sides) > 1:
            return None  # That is libjpeg-turbo's scaled decoding.
        source, target, canvas = placement = geometry.place(sides, policy.size, policy.fit)
        scales = source[2:] != target[2:]
        conversion = srgb.conversion(data, header) if policy.srgb and not keeps else None
        to_srgb = (target, conversion) if conversion else None
        if gray_last := policy.gray and srgb.needs_colour(conversion):
            channels = 3
        in_steps = policy.resample == "antialias" if scales else header.orientation > 1
        if keeps or gray_last or in_steps:
            stored = np.empty((*header.size[::-1], channels), np.uint8)
            request = library.to_decode(data, 1, Region(0, 0, *header.size), stored)
            return _Work(header, request, stored, placement, keeps, to_srgb=to_srgb)
        shape = channels, canvas[1], canvas[0]
        pixels = in_slot = room(row, shape) if room else None
        encoder = self._encoder
        if encoder and not cpu.encoding(policy, row.name, header).startswith("jp"):
            encoder = None
        if pixels is None and (encoder or (policy.planar and not policy.encoded)):
            pixels = np.empty(shape, np.uint8).transpose(1, 2, 0)
        elif pixels is None:
            pixels = np.empty((*shape[1:], channels), np.uint8)
        into = pixels
        if target[2:] != canvas:
            pixels[...] = 0
            into = pixels[target.slices]
        request = library.to_decode(data, header.orientation, source, into)
        in_place = in_slot is not None
        return _Work(header, request, pixels, in_place=in_place, encoder=encoder, to_srgb=to_srgb)

    def _finish(self, row: Row, data: bytes, work: _Work, end: int, metrics: Metrics) -> Picture:
        policy, header, pixels = self._policy, work.header, work.pixels
        metrics.counts["kernel_decoded"] += 1
        if pixels is not None and work.placement:
            pixels = upright(pixels, header)
            pixels = cpu.resize(pixels, work.placement, policy.resample == "antialias")
            metrics.lap("resize")
        if work.keeps_file or pixels is None:
            return cpu.kept(policy, row, header._replace(end=end), data, pixels, metrics)
        if work.to_srgb:
            pixels = cpu.converted(pixels, *work.to_srgb, policy.gray)
        if work.in_place:
            return Picture(shape_of(pixels), pixels, in_place=True)
        file = work.encoder.encode(pixels) if work.encoder else None
        return cpu.finished(policy, row, header, pixels, metrics, file)
