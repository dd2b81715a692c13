"""Batches through DALI. An image that it cannot or should not take goes to a decoder on the CPU."""

import re
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import simplejpeg

from convert.decode import cpu
from convert.decode.base import Decoder, Step, Work
from convert.decode.dali import log
from convert.decode.dali.graph import Graph, Output
from convert.decode.dali.request import Request, make_request, without_damaged
from convert.decode.geometry import Placement, Region
from convert.decode.header import read_header
from convert.errors import ConvertError
from convert.metrics import Metrics
from convert.picture import Pixels
from convert.settings import ImagePolicy
from convert.system.gpu import Device, DeviceError, DeviceLostError

_PIXELS_AT_ONCE = {"gpu": 128_000_000, "dali-cpu": 16_000_000}
_OUT_OF_MEMORY = re.compile(
    r"(?i)can't allocate|cannot allocate|allocation failed|bad_alloc|out.of.memory|ALLOCATOR_FAIL"
)


class DaliDecoder:
    """Runs the graph, and finds the image to blame when a batch fails.

    Several threads may use it at once. They take turns only at the graph.
    """

    bytes_at_once = 64 << 20

    def __init__(self, policy: ImagePolicy, device: Device, on_cpu: Decoder) -> None:
        self._policy, self._device, self._on_cpu = policy, device, on_cpu
        self.read_header = on_cpu.read_header
        self._graph_lock = threading.Lock()
        self.rows = device.batch_rows or 1
        """How many images DALI is given at once. It halves whenever memory runs out."""
        self.has_hardware = device.gpu is not None
        """Whether DALI found a hardware decoder. Until it has started, we suppose so."""
        if device.gpu is not None:
            log.switch_on()
        self._graph: Graph | None = self._start(DeviceError)

    def decode(self, images: Iterable[Step], metrics: Metrics) -> Iterator[Step]:
        waiting = deque(images)
        requests = [self._request(image) for image in waiting]
        if self._policy.check_jpegs:
            started = time.thread_time()
            requests = without_damaged(requests)
            metrics.seconds.check += time.thread_time() - started
        groups = _groups(filter(None, requests), _PIXELS_AT_ONCE[self._device.name])
        decoded = (pixels for group in groups for pixels in self.run(group, metrics))
        rest = deque(image for image, request in zip(waiting, requests, strict=True) if not request)
        declined = self._on_cpu.decode((rest.popleft() for _ in range(len(rest))), metrics)
        for request in requests:
            image = waiting.popleft()
            if request and isinstance(image, Work) and (pixels := next(decoded)) is not None:
                image.pixels = cpu.in_srgb(pixels, image.plan, request.placement)
            else:
                image = next(self._on_cpu.decode([image], metrics) if request else declined)
                metrics.counts.cpu_decoded += isinstance(image, Work)
            yield image

    def _request(self, image: Step) -> Request | None:
        """The graph is built for one policy."""
        if isinstance(image, Work) and image.plan.policy == self._policy and image.plan.turn == 1:
            return make_request(image)
        return None

    def run(self, requests: list[Request], metrics: Metrics) -> list[Pixels | None]:
        """None for an image that DALI refuses."""
        with self._graph_lock:
            started = time.perf_counter()
            outputs = self._run(requests, metrics)
            metrics.seconds.dali += time.perf_counter() - started
        try:
            decoded = [pixels for each in outputs for pixels in (each.fetch() if each else [None])]
        except RuntimeError as error:
            raise DeviceLostError(f"{self._device.place} failed: {error}.") from None
        metrics.seconds.decode += metrics.lap()
        return decoded

    def _run(self, requests: list[Request], metrics: Metrics) -> list[Output | None]:
        """A bad image fails its whole batch. Then the rest is redone, and None takes its place."""
        if not requests:
            return []
        if len(requests) > (rows := self.rows):
            return self._run(requests[:rows], metrics) + self._run(requests[rows:], metrics)
        if self._graph is None:
            raise DeviceLostError(f"{self._device.place} failed.")
        try:
            with log.captured() as said:
                output = self._graph.run(requests)
        except (RuntimeError, MemoryError) as error:
            complaint = _complaint(error)
        else:
            self._count(len(requests), said, metrics)
            return [output]
        self._graph = None  # Its memory must be free before the next one takes any.
        if lacks_memory := _OUT_OF_MEMORY.search(complaint):
            self._shrink(len(requests), complaint)
        self._graph = self._start(DeviceLostError)  # If this works, the fault was an image's.
        if lacks_memory:
            return self._run(requests, metrics)
        if len(requests) == 1:
            return [None]
        named = re.search(r"sample #(\d+)", complaint)
        if named and (at := int(named[1])) < len(requests):
            before, after = requests[:at], requests[at + 1 :]
            return [*self._run(before, metrics), None, *self._run(after, metrics)]
        half = len(requests) // 2
        return self._run(requests[:half], metrics) + self._run(requests[half:], metrics)

    def _count(self, images: int, said: bytearray, metrics: Metrics) -> None:
        if self._device.gpu is None:
            return
        on_cpu = len(set(log.ON_CPU.findall(said)))
        metrics.counts.gpu_decoded += images - on_cpu
        metrics.counts.cpu_decoded += on_cpu
        metrics.counts.dali_fell_back += on_cpu
        if self.has_hardware:
            metrics.counts.hardware_decoded += images - len(set(log.IN_SOFTWARE.findall(said)))

    def _start(self, failure: type[DeviceError]) -> Graph:
        while True:
            try:
                return self._tested_graph()
            except (RuntimeError, MemoryError) as error:
                complaint = _complaint(error)
            if not _OUT_OF_MEMORY.search(complaint):
                raise failure(f"DALI does not work on {self._device.place}: {complaint}.")
            self._shrink(self.rows, complaint)

    def _tested_graph(self) -> Graph:
        with log.captured() as said:
            graph = Graph(self._policy, self._device, self.rows, self.has_hardware)
            # A full batch, since the first one sets the hardware decoder's share for good.
            graph.run([_blank_request()] * self.rows).fetch()
        if self.has_hardware and not log.FOUND_HARDWARE.search(said):
            self.has_hardware = False
            del graph
            return self._tested_graph()
        return graph

    def _shrink(self, rows: int, complaint: str) -> None:
        if rows == 1:
            raise ConvertError(
                f"{self._device.place} has no memory for even one image: {complaint}. "
                "Free some, use fewer --workers, or use --device cpu."
            )
        self.rows = rows // 2


def _groups(requests: Iterable[Request], most_pixels: int) -> Iterator[list[Request]]:
    group: list[Request] = []
    pixels = 0
    for request in requests:
        if (pixels := pixels + request.pixels) > most_pixels:
            yield group
            group, pixels = [], request.pixels
        group.append(request)
    yield group


def _blank_request() -> Request:
    data = simplejpeg.encode_jpeg(np.zeros((64, 64, 3), np.uint8), colorsubsampling="420")
    box = Region(0, 0, 32, 32)
    return Request(data, read_header(data), 1, Placement(box, box, (32, 32)), 64 * 64)


def _complaint(error: Exception) -> str:
    """DALI's message on one line, without the traceback and the phrases that it wraps it in."""
    message = str(error).rpartition("encountered:")[2]
    message = re.sub(r"Critical error in pipeline:|Current pipeline object is .*", "", message)
    message = " ".join(message.split()).rstrip(". ")
    return f"out of memory ({message})" if isinstance(error, MemoryError) else message
