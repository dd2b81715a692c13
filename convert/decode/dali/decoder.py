"""Batches through DALI. An image that it cannot or should not take goes to the CPU decoder."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import simplejpeg

from convert.decode import cpu
from convert.decode.base import ImagePolicy, Room
from convert.decode.dali.graph import Graph
from convert.decode.dali.request import Request, is_sound, make_request
from convert.decode.geometry import Placement, Region
from convert.decode.header import read_header
from convert.entries import Row
from convert.errors import BadImageError, ConvertError
from convert.picture import Picture, Pixels
from convert.stats import Metrics
from convert.system.gpu import Device

_PIXELS_AT_ONCE = {"gpu": 128_000_000, "dali-cpu": 8_000_000}
_OUT_OF_MEMORY = re.compile(
    r"(?i)can't allocate|cannot allocate|allocation failed|bad_alloc|out.of.memory|ALLOCATOR_FAIL"
)


class DaliDecoder:
    """Runs the graph, and finds the image to blame when a batch fails."""

    bytes_at_once = sys.maxsize

    def __init__(self, policy: ImagePolicy, device: Device) -> None:
        self._policy, self._device = policy, device
        self._map = ThreadPoolExecutor(device.threads).map if device.threads > 1 else map
        self.rows = device.batch_rows or 1
        """How many images DALI is given at once. It halves whenever memory runs out."""
        self._graph = self._start()

    def pictures(
        self, items: list[tuple[Row, bytes]], metrics: Metrics, room: Room | None = None
    ) -> Iterator[Picture | BadImageError]:
        requests = [self._request(row, data) for row, data in items]
        if self._policy.check_jpegs and not self._device.warns:
            requests = list(
                self._map(
                    lambda request: request if request and is_sound(request) else None, requests
                )
            )
        groups = _groups(filter(None, requests), _PIXELS_AT_ONCE[self._device.name])
        results = (pixels for group in groups for pixels in self._heeding(group))
        for (row, data), request in zip(items, requests, strict=True):
            pixels = next(results) if request else None
            metrics.lap("decode")
            try:
                if request and pixels is not None:
                    picture = cpu.finished(self._policy, row, request.header, pixels, metrics)
                else:
                    picture = cpu.picture(self._policy, row, data, metrics)
                    metrics.counts["cpu_decoded"] += 1
            except BadImageError as error:
                metrics.lap("decode")
                yield error.with_traceback(None)  # Which would keep the batch's memory.
            else:
                yield picture

    def _request(self, row: Row, data: bytes) -> Request | None:
        request = make_request(self._policy, data)
        return (
            None if request and self._policy.keeps_file(row.name, data, request.header) else request
        )

    def _heeding(self, requests: list[Request]) -> list[Pixels | None]:
        """A warning names no image, so after one, all are checked."""
        if not (self._policy.check_jpegs and self._device.warns):
            return self.decode(requests)
        with _captured_stderr() as warnings:
            decoded = self.decode(requests)
        pairs = zip(requests, decoded, strict=True)
        return [None if warnings and not is_sound(request) else pixels for request, pixels in pairs]

    def decode(self, requests: list[Request]) -> list[Pixels | None]:
        """None for an image that DALI refuses. It fails the whole batch, whose rest is redone."""
        if not requests:
            return []
        if len(requests) > (rows := self.rows):
            return self.decode(requests[:rows]) + self.decode(requests[rows:])
        try:
            return list(self._graph.run(requests))
        except (RuntimeError, MemoryError) as error:
            complaint = _complaint(error)
        del self._graph  # Its memory must be free before the next one takes any.
        if _OUT_OF_MEMORY.search(complaint):
            self._shrink(len(requests), complaint)
            self._graph = self._start()
            return self.decode(requests)
        self._graph = self._start()  # If this works, the fault was an image's and not the device's.
        if len(requests) == 1:
            return [None]
        named = re.search(r"sample #(\d+)", complaint)
        if named and (index := int(named[1])) < len(requests):
            rest = self.decode(requests[:index] + requests[index + 1 :])
            return [*rest[:index], None, *rest[index:]]
        return self.decode(requests[: len(requests) // 2]) + self.decode(
            requests[len(requests) // 2 :]
        )

    def _start(self) -> Graph:
        while True:
            try:
                return self._tested_graph()
            except (RuntimeError, MemoryError) as error:
                complaint = _complaint(error)
            if not _OUT_OF_MEMORY.search(complaint):
                raise ConvertError(
                    f"DALI does not work on {self._place}: {complaint}. See convert doctor."
                )
            self._shrink(self.rows, complaint)

    def _tested_graph(self) -> Graph:
        graph = Graph(self._policy, self._device.gpu, self.rows, self._device.threads)
        # A full batch, since the first one sets the hardware decoder's share for good.
        graph.run([_blank()] * self.rows)
        return graph

    def _shrink(self, rows: int, complaint: str) -> None:
        if rows == 1:
            raise ConvertError(
                f"{self._place} has no memory for even one image: {complaint}. "
                "Free some, or use fewer --workers."
            )
        self.rows = rows // 2

    @property
    def _place(self) -> str:
        return "the CPU" if self._device.gpu is None else f"GPU {self._device.gpu}"


def _groups(requests: Iterable[Request], most_pixels: int) -> Iterator[list[Request]]:
    group: list[Request] = []
    pixels = 0
    for request in requests:
        if (pixels := pixels + request.pixels) > most_pixels:
            yield group
            group, pixels = [], request.pixels
        group.append(request)
    yield group


def _blank() -> Request:
    data = simplejpeg.encode_jpeg(np.zeros((64, 64, 3), np.uint8), colorsubsampling="420")
    box = Region(0, 0, 32, 32)
    return Request(data, read_header(data), 1, Placement(box, box, (32, 32)))


def _complaint(error: Exception) -> str:
    """DALI's message on one line, without the traceback and the phrases that it wraps it in."""
    message = str(error).rpartition("encountered:")[2]
    message = re.sub(r"Critical error in pipeline:|Current pipeline object is .*", "", message)
    message = " ".join(message.split()).rstrip(". ")
    return f"out of memory ({message})" if isinstance(error, MemoryError) else message


@contextlib.contextmanager
def _captured_stderr() -> Iterator[bytearray]:
    """Afterwards, all that any thread of this process wrote to descriptor 2 meanwhile."""
    said = bytearray()
    ours, theirs = os.pipe()
    for end in (ours, theirs):
        os.set_blocking(end, False)  # What does not fit in the pipe is dropped.
    before = os.dup(2)
    try:
        os.dup2(theirs, 2)
        yield said
        with contextlib.suppress(BlockingIOError):
            said += os.read(ours, 1 << 16)
    finally:
        os.dup2(before, 2)
        for descriptor in (before, ours, theirs):
            os.close(descriptor)
