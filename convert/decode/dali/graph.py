"""The DALI pipeline. A GPU and `dali-cpu` share it, but for the decoder's arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convert.decode.base import ImagePolicy
from convert.decode.dali.request import Request, reduced
from convert.errors import require
from convert.picture import Pixels
from convert.system.gpu import dali_package

_Pair = Callable[[Request], Sequence[int]]
_MIRRORED, _UPSIDE_DOWN = (2, 3, 6, 7), (3, 4, 7, 8)
_ON_GPU = {
    "device": "mixed",
    "jpeg_fancy_upsampling": True,  # As libjpeg-turbo does.
    # With a smaller share, an image's place in its batch would choose between two decoders.
    "hw_decoder_load": 1.0,
    "affine": False,  # Or all workers pin their threads to the same cores.
}


class Graph:
    """DALI raises RuntimeError or MemoryError, and after either a graph must not be used again."""

    def __init__(self, policy: ImagePolicy, gpu: int | None, rows: int, threads: int) -> None:
        self._dali: Any = require("nvidia.dali", "the DALI path", dali_package(None), "cuda12")
        self._arguments: dict[str, tuple[_Pair, type]] = {}
        self._planar, self._rgb = (
            (policy.planar, policy.rgb) if not policy.encoded else (False, False)
        )
        self._pipeline = self._dali.Pipeline(rows, threads, gpu, prefetch_queue_depth=1)
        with self._pipeline:
            self._pipeline.set_outputs(self._define(policy, {} if gpu is None else _ON_GPU))
        self._pipeline.build()

    def run(self, requests: Sequence[Request]) -> list[Pixels]:
        inputs: dict[str, Any] = {
            name: np.array([pair(request)[::-1] for request in requests], kind)
            for name, (pair, kind) in self._arguments.items()
        }
        files = [np.frombuffer(request.data, np.uint8) for request in requests]
        images = self._pipeline.run(files=files, **inputs)[0].as_cpu()
        return [self._as_bgr(np.asarray(images[index])) for index in range(len(requests))]

    def _as_bgr(self, pixels: Pixels) -> Pixels:
        """A view: the memory stays in the order that the format stores."""
        pixels = pixels.transpose(1, 2, 0) if self._planar else pixels
        return pixels[..., ::-1] if self._rgb and pixels.shape[-1] == 3 else pixels

    def _define(self, policy: ImagePolicy, decoder: dict[str, Any]) -> Any:
        fn, types = self._dali.fn, self._dali.types
        files = fn.external_source(name="files", dtype=types.UINT8, ndim=1)
        images = fn.decoders.image(
            files, output_type=types.GRAY if policy.gray else types.RGB, **decoder
        )
        if policy.resample == "fast":
            for step in (2, 4, 8):
                images = self._halve(images, step)
        if policy.fit == "crop":
            # Resizing a region would blend in the pixels around it, which OpenCV never sees.
            images = self._window(
                images, lambda t: t.placement.source[:2], lambda t: t.placement.source[2:]
            )
        if policy.size:
            images = fn.resize(
                images,
                size=self._argument(lambda request: request.placement.target[2:], np.float32),
                interp_type=types.INTERP_LINEAR,
                antialias=policy.resample == "antialias",
            )
        if policy.fit == "pad":
            images = self._window(
                images,
                lambda request: (-request.placement.target.left, -request.placement.target.top),
                lambda request: request.placement.canvas,
            )
        if not (
            policy.gray or self._rgb
        ):  # The decoder could, but it would turn every source pixel.
            images = fn.color_space_conversion(images, image_type=types.RGB, output_type=types.BGR)
        if self._planar:  # With no other argument this only transposes, faster than `transpose`.
            images = fn.crop_mirror_normalize(images, dtype=types.UINT8, output_layout="CHW")
        return images

    def _halve(self, images: Any, step: int) -> Any:
        """Average 2x2 pixels of the images that are reduced this far, as scaled decoding does."""

        def size(request: Request) -> Sequence[int]:
            return reduced(request.upright, min(step, request.reduction))

        def start(request: Request) -> Sequence[int]:
            """An odd side has half a pair at the stored image's end, wherever EXIF turns that."""
            if step > request.reduction:
                return 0, 0
            width, height = reduced(request.upright, step // 2)
            turn = request.header.orientation
            return -(width % 2) * (turn in _MIRRORED), -(height % 2) * (turn in _UPSIDE_DOWN)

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
        """An input with a pair for each image. Ours go across and down, DALI's the other way."""
        name = f"argument{len(self._arguments)}"
        self._arguments[name] = pair, kind
        types = self._dali.types
        dtype = types.FLOAT if kind is np.float32 else types.INT32
        return self._dali.fn.external_source(name=name, dtype=dtype, ndim=1)
