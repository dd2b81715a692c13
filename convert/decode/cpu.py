"""Decoding and resizing with the CPU's libraries."""

from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from convert.decode import antialias, levels, masks, srgb
from convert.decode.base import Step, Work
from convert.decode.geometry import Placement
from convert.decode.header import read_header
from convert.decode.pixels import (
    blended,
    decode,
    from_bgr,
    inks,
    is_read_by_opencv,
    turned,
    with_alpha,
    with_channel_axis,
)
from convert.decode.plan import Plan, plan_file, without_keeping
from convert.errors import BadImageError
from convert.metrics import Metrics
from convert.picture import Pixels

_GRAY_WEIGHTS, _GRAY_BITS = np.array([1868, 9617, 4899], np.int32), 14


class CpuDecoder:
    """Takes every kind of file. The other decoders leave it to decide which ones are skipped."""

    bytes_at_once = 0
    read_header = staticmethod(read_header)

    def decode(self, images: Iterable[Step], metrics: Metrics) -> Iterator[Step]:
        for image in images:
            yield decode_one(image, metrics) if isinstance(image, Work) else image


def decode_one(image: Work, metrics: Metrics) -> Step:
    try:
        if image.plan.header.by_kernel:  # It has not vouched for the rest of the file.
            policy, leader, header = image.plan.policy, image.plan.leader, read_header(image.data)
            image.plan = plan_file(policy, image.name, image.data, header, leader)
        if image.plan.policy.pad_value is not None:
            image.pixels = masks.placed(image.data, image.plan)
            metrics.seconds.decode += metrics.lap()
            return image
        pixels = (
            _from_file(image) if image.pixels is None else _from_pixels(image.pixels, image.plan)
        )
        metrics.seconds.decode += metrics.lap()
        if pixels is not None:
            image.pixels = _fitted(pixels, image.plan, metrics)
    except BadImageError as error:
        return error.with_traceback(None)  # Which would keep the image's memory.
    return image


def _from_pixels(pixels: Pixels, plan: Plan) -> Pixels:
    """Gray has the weights of OpenCV's readers, from which `cvtColor` differs a little."""
    if pixels.shape[2] == plan.shape[0]:
        return pixels
    if not plan.policy.gray:
        return np.repeat(pixels, 3, axis=2)
    gray = (pixels @ _GRAY_WEIGHTS + (1 << _GRAY_BITS - 1)) >> _GRAY_BITS
    return gray.astype(np.uint8)[..., None]


def _from_file(image: Work) -> Pixels | None:
    """Upright, and at its own size. A file that is kept gives pixels only if they are needed."""
    data, policy, header = image.data, image.plan.policy, image.plan.header
    if policy.range and levels.is_deep(header):
        return _on_background(image, levels.scaled(data, header, policy.range))
    levels.check_kind(data, header)
    pixels = None
    if header.transparent and policy.background:
        bgra, as_decoded = with_alpha(data, header)
        if bgra[:, :, 3].min() < 255:
            levels.check_brightness(data, header)
            image.plan = without_keeping(image.plan, image.name, data)
            return _on_background(image, bgra)
        if as_decoded and not policy.gray:  # It is opaque, and need not be decoded twice.
            pixels = bgra
    if image.plan.keeps_file:
        is_checked_below = policy.needs_pixels and header.kind == "JPEG"
        if is_checked_below or is_read_by_opencv(data, header):
            seen = decode(data, header, image.plan.decodes_gray) if policy.needs_pixels else None
            levels.check_brightness(data, header, seen)
            return seen
        image.plan = without_keeping(image.plan, image.name, data)
    if pixels is None:
        pixels = _decoded(data, image.plan)
    levels.check_brightness(data, header, pixels)
    return from_bgr(pixels, image.plan.decodes_gray)


def _on_background(image: Work, pixels: Pixels) -> Pixels:
    """Without alpha. The background is in sRGB already, so a profile is applied before it."""
    if pixels.shape[2] == 4 and (background := image.plan.policy.background):
        if conversion := image.plan.conversion:
            conversion.apply(pixels[..., :3])
            image.plan = image.plan._replace(conversion=None)
        pixels = blended(pixels, background)
    return from_bgr(pixels, image.plan.decodes_gray)


def _decoded(data: bytes, plan: Plan) -> Pixels:
    """Inks are converted here, since their profile needs all four channels."""
    pixels = decode(data, plan.header, plan.decodes_gray, plan.reduction)  # It finds any damage.
    transform = srgb.for_inks(data, plan.header) if plan.policy.srgb else None
    if transform and (cmyk := inks(data, plan.header)) is not None:
        return transform.to_bgr(cmyk)
    return pixels


def _fitted(pixels: Pixels, plan: Plan, metrics: Metrics) -> Pixels:
    """Resized, and in sRGB."""
    pixels = turned(pixels, plan.turn)
    placement = plan.placement_in((pixels.shape[1], pixels.shape[0]))
    if plan.policy.resize:
        pixels = resize(pixels, placement, plan.policy.antialiases)
    pixels = in_srgb(pixels, plan, placement)
    metrics.seconds.resize += metrics.lap()
    return pixels


def in_srgb(pixels: Pixels, plan: Plan, placement: Placement) -> Pixels:
    """In place where that can be. A pad around the image stays as it is."""
    if not plan.conversion:
        return pixels
    pixels = np.require(pixels, requirements="W")
    plan.conversion.apply(pixels[placement.target.slices])
    return from_bgr(pixels, plan.policy.gray)


def resize(pixels: Pixels, placement: Placement, antialiases: bool) -> Pixels:
    source, target, canvas = placement
    pixels = pixels[source.slices]
    size = target.width, target.height
    if size != (source.width, source.height):
        if antialiases:
            pixels = antialias.resized(pixels, size)
        else:
            pixels = with_channel_axis(cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR))
    if size == canvas:
        return pixels
    padded = np.zeros((canvas[1], canvas[0], pixels.shape[2]), np.uint8)
    padded[target.slices] = pixels
    return padded
