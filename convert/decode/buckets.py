"""Aspect buckets: a few sizes of about one area. They are those of kohya's training scripts."""

import math
from functools import cache, lru_cache

from convert.decode import geometry
from convert.decode.geometry import Placement, Size
from convert.errors import DroppedError


def usual_sides(size: Size, step: int) -> tuple[int, int]:
    """Half and twice the side of a square of that area, widened to whole steps."""
    side = math.isqrt(math.prod(size))
    return max(step, side // 2 // step * step), -(-2 * side // step) * step


@cache
def sizes(size: Size, step: int, sides: tuple[int, int]) -> tuple[Size, ...]:
    """In the order in which they win a tie."""
    area, (least, most) = math.prod(size), sides
    side = math.isqrt(area) // step * step
    found = {(side, side)}
    for width in range(least, most + 1, step):
        if (height := min(most, area // width // step * step)) >= least:
            found |= {(width, height), (height, width)}
    return tuple(sorted(found))


@lru_cache(maxsize=4096)
def place(image: Size, size: Size, step: int, sides: tuple[int, int], upscale: bool) -> Placement:
    """Raises DroppedError for an image that would be cut to nothing."""
    (width, height), buckets = image, sizes(size, step, sides)
    nearest = min(buckets, key=lambda bucket: abs(bucket[0] / bucket[1] - width / height))
    bucket = image if image in buckets else nearest
    if upscale or (width >= bucket[0] and height >= bucket[1]):
        return geometry.place(image, bucket, "crop")
    if min(image) < step:
        raise DroppedError("bucket_step", f"it is {width}x{height}, under --bucket-step {step}")
    return geometry.cut_to(image, (width - width % step, height - height % step))
