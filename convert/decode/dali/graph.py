"""The DALI pipeline. A GPU and `dali-cpu` share it, but for the decoder's arguments."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from convert.decode.dali.pinned import PinnedMemory
from convert.decode.dali.request import Request
from convert.decode.geometry import MIRRORED, UPSIDE_DOWN, reduced
from convert.errors import require
from convert.picture import Pixels
from convert.settings import ImagePolicy
from convert.system.gpu import DALI_PACKAGE, Device

_Pair = Callable[[Request], Sequence[int]]
_ON_GPU = {
    "device": "mixed",
    "jpeg_fancy_upsampling": True,  # As libjpeg-turbo does.
    "affine": False,  # Otherwise all workers pin their threads to the same cores.
}
_WITH_HARDWARE = {
    # With a smaller share, an image's place in its batch would choose between two decoders.
    "hw_decoder_load": 1.0,
    # Otherwise its buffers grow again and again, and the GPU waits each time.
    "preallocate_width_hint": 1024,
    "preallocate_height_hint": 1024,
}
# Otherwise the CPU does the Huffman decoding, most of the work, of images under a megapixel.
_WITHOUT_HARDWARE = {"hybrid_huffman_threshold": 0}
_pinned_memory = cache(PinnedMemory)


class Output(NamedTuple):
    """A batch's results, still in DALI's memory. They outlast the graph's next run."""

    images: Any
    pinned: PinnedMemory | None
    """If they are on a GPU."""
    planar: bool
    rgb: bool

    def fetch(self) -> list[Pixels]:
        """Views as B, G, R. The memory stays in the order that the format stores."""
        images = self._from_gpu(self.pinned) if self.pinned else list(map(np.asarray, self.images))
        if self.planar:
            images = [image.transpose(1, 2, 0) for image in images]
        return [image[..., ::-1] for image in images] if self.rgb else images

    def _from_gpu(self, pinned: PinnedMemory) -> list[Pixels]:
        """In one copy, as a pipeline's outputs lie end to end."""
        shapes = self.images.shape()
        *starts, size = accumulate(map(math.prod, shapes), initial=0)
        memory = pinned.fetch(self.images.data_ptr(), size)
        places = zip(shapes, starts, strict=True)
        return [np.ndarray(shape, np.uint8, memory, start) for shape, start in places]


class Graph:
    """DALI raises RuntimeError or MemoryError, and after either a graph must not be used again."""

    def __init__(self, policy: ImagePolicy, device: Device, rows: int, has_hardware: bool) -> None:
        self._dali: Any = require("nvidia.dali", "the DALI path", DALI_PACKAGE, "cuda12")
        self._arguments: dict[str, tuple[_Pair, type]] = {}
        self._gpu, self._planar = device.gpu, policy.planar and not policy.encoded
        self._rgb = policy.rgb and not (policy.encoded or policy.gray)
        decoder = _ON_GPU | (_WITH_HARDWARE if has_hardware else _WITHOUT_HARDWARE)
        self._pipeline = self._dali.Pipeline(
            rows, device.threads, device.gpu, prefetch_queue_depth=1, exec_dynamic=True
        )
        with self._pipeline:
            self._pipeline.set_outputs(self._define(policy, {} if device.gpu is None else decoder))
        self._pipeline.build()

    def run(self, requests: Sequence[Request]) -> Output:
        inputs: dict[str, Any] = {
            name: np.array([pair(request)[::-1] for request in requests], kind)
            for name, (pair, kind) in self._arguments.items()
        }
        files = [np.frombuffer(request.data, np.uint8) for request in requests]
        (images,) = self._pipeline.run(files=files, **inputs)
        # Here, where threads take turns, so that they cannot each make one.
        pinned = None if self._gpu is None else _pinned_memory(self._gpu)
        return Output(images, pinned, self._planar, self._rgb)

    def _define(self, policy: ImagePolicy, decoder: dict[str, Any]) -> Any:
        fn, types = self._dali.fn, self._dali.types
        files = fn.external_source(name="files", dtype=types.UINT8, ndim=1, no_copy=True)
        images = fn.decoders.image(
            files, output_type=types.GRAY if policy.gray else types.RGB, **decoder
        )
        if policy.reduces:
            for step in (2, 4, 8):
                images = self._halve(images, step)
        if policy.fit in ("crop", "bucket"):
            # Resizing a region would blend in the pixels around it, which OpenCV never sees.
            images = self._window(
                images,
                lambda request: request.placement.source[:2],
                lambda request: request.placement.source[2:],
            )
        if policy.resize:
            images = fn.resize(
                images,
                size=self._argument(lambda request: request.placement.target[2:], np.float32),
                interp_type=types.INTERP_LINEAR,
                antialias=policy.antialiases,
            )
        if policy.fit == "pad":
            images = self._window(
                images,
                lambda request: (-request.placement.target.left, -request.placement.target.top),
                lambda request: request.placement.canvas,
            )
        if not (policy.gray or self._rgb):  # The decoder could, but for every source pixel.
            images = fn.color_space_conversion(images, image_type=types.RGB, output_type=types.BGR)
        if self._planar:  # With no other argument this only transposes, faster than `transpose`.
            images = fn.crop_mirror_normalize(images, dtype=types.UINT8, output_layout="CHW")
        return images

    def _halve(self, images: Any, step: int) -> Any:
        """Average 2x2 pixels of the images that are reduced this far, as scaled decoding does."""

        def size(request: Request) -> Sequence[int]:
            return reduced(request.header.upright, min(step, request.reduction))

        def start(request: Request) -> Sequence[int]:
            """An odd side has half a pair at the stored image's end, wherever EXIF turns that."""
            if step > request.reduction:
                return 0, 0
            width, height = reduced(request.header.upright, step // 2)
            turn = request.header.orientation
            return -(width % 2) * (turn in MIRRORED), -(height % 2) * (turn in UPSIDE_DOWN)

        def end(request: Request) -> Sequence[int]:
            scale = 2 if step <= request.reduction else 1
            return [
                at + scale * side for at, side in zip(start(request), size(request), strict=True)
            ]

        return self._dali.fn.resize(
            images,
            size=self._argument(size, np.float32),
            roi_start=self._argument(start, np.float32),
            roi_end=self._argument(end, np.float32),
            interp_type=self._dali.types.INTERP_LINEAR,
            antialias=False,
        )

    def _window(self, images: Any, corner: _Pair, size: _Pair) -> Any:
        """A part of each image, black where it reaches outside."""
        return self._dali.fn.slice(
            images,
            start=self._argument(corner, np.int32),
            shape=self._argument(size, np.int32),
            axes=[0, 1],
            out_of_bounds_policy="pad",
        )

    def _argument(self, pair: _Pair, kind: type) -> Any:
        """An input with a pair for each image. Our pairs are (x, y), and DALI's are (y, x)."""
        name = f"argument{len(self._arguments)}"
        self._arguments[name] = pair, kind
        types = self._dali.types
        dtype = types.FLOAT if kind is np.float32 else types.INT32
        return self._dali.fn.external_source(name=name, dtype=dtype, ndim=1)
