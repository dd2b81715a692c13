"""Where an image's pixels land in its record. Every decoder follows this one calculation."""

from functools import lru_cache
from typing import NamedTuple

from convert.errors import BadImageError
from convert.options import MAX_PIXELS

Size = tuple[int, int]
"""Width, height."""
# The EXIF orientations that flip the image across, and down, after any transposition.
MIRRORED, UPSIDE_DOWN = (2, 3, 6, 7), (3, 4, 7, 8)


class Region(NamedTuple):
    """A rectangle of whole pixels."""

    left: int
    top: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """Its rows and columns, to index an image with."""
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class Placement(NamedTuple):
    """The `source` part of the upright image is scaled into the `target` part of the canvas."""

    source: Region
    target: Region
    canvas: Size

    @property
    def enlarges(self) -> bool:
        return self.target.width > self.source.width or self.target.height > self.source.height


@lru_cache(maxsize=1024)  # Most sets have a few sizes over and over.
def place(image: Size, size: Size | None, fit: str, upscale: bool = True) -> Placement:
    canvas = size or image
    source, target = image, canvas
    if fit == "crop":
        source = _scaled(canvas, min(image[0] / canvas[0], image[1] / canvas[1]))
    elif fit == "pad":
        target = _scaled(image, min(canvas[0] / image[0], canvas[1] / image[1]))
    elif fit in ("shorter", "longer"):
        scale = (max if fit == "shorter" else min)(canvas[0] / image[0], canvas[1] / image[1])
        canvas = target = _scaled(image, scale if upscale else min(scale, 1))
        check_pixels(canvas, "resized, it would have")
    return Placement(_centred(source, image), _centred(target, canvas), canvas)


def cut_to(image: Size, size: Size) -> Placement:
    """Its centre, without scaling."""
    return Placement(_centred(size, image), Region(0, 0, *size), size)


def reduction(placement: Placement) -> int:
    """How many times smaller a JPEG may be decoded without then being enlarged.

    The decoder also scales by other eighths, but those are slower than a full decode.
    """
    source, target, _ = placement
    spare = min(source.width // target.width, source.height // target.height)
    return next(factor for factor in (8, 4, 2, 1) if factor <= max(spare, 1))


def reduced(size: Size, reduction: int) -> Size:
    """Rounded up, as libjpeg does."""
    return -(-size[0] // reduction), -(-size[1] // reduction)


def within(placement: Placement, image: Size, copy: Size) -> Placement:
    """The same placement for a reduced copy, whose rounded sides must not change the record's."""
    _, _, width, height = placement.source
    size = _scaled((width, height), copy[0] / image[0], copy[1] / image[1])
    return placement._replace(source=_centred(size, copy))


def is_similar(first: Size, second: Size) -> bool:
    """Whether one is the other scaled, with the sides rounded to whole pixels."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


def check_pixels(size: Size, subject: str = "it has") -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise BadImageError(
            f"{subject} {size[0]}x{size[1]} pixels, past the limit of {MAX_PIXELS:,}"
        )


def _scaled(size: Size, across: float, down: float | None = None) -> Size:
    return max(1, int(size[0] * across + 0.5)), max(1, int(size[1] * (down or across) + 0.5))


def _centred(inner: Size, outer: Size) -> Region:
    return Region((outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2, *inner)
