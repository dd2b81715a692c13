"""Moving an image's boxes as its pixels move: turned upright, then cropped, scaled and padded."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from convert.decode import geometry
from convert.decode.geometry import Placement, Size, is_similar
from convert.decode.header import Header
from convert.decode.plan import Plan
from convert.errors import BadImageError
from convert.fields import AREA, Annotation, Rect

_ROUNDING = 1e-6
_FRACTIONS = (-1, -1)  # The frame of boxes that are given from 0 to 1 on the upright image.


def moved(annotation: Annotation, plan: Plan, counts: Counter[str]) -> tuple[Rect, ...]:
    """The boxes on the stored record. `counts` gains those that could not simply follow.

    Raises BadImageError if it is not known where on the image they lie.
    """
    if not annotation.rects:
        return ()
    header, upright = plan.header, plan.header.upright
    turns = not _was_drawn_upright(annotation.frame, header, plan.policy.box_frame)
    kept = []
    for rect in _in_pixels(annotation, header.size if turns else upright, counts):
        turned = _turned(rect, header.orientation, upright) if turns else rect
        if placed := _placed(turned, plan.placement, counts):
            kept.append(placed)
    return tuple(kept)


def inside(rects: Iterable[Rect], size: Size, counts: Counter[str]) -> tuple[Rect, ...]:
    """Clipped to an image of that size."""
    whole = geometry.cut_to(size, size)
    return tuple(filter(None, (_placed(rect, whole, counts) for rect in rects)))


def _was_drawn_upright(frame: Size | None, header: Header, box_frame: str) -> bool:
    """Otherwise the boxes lie on the image as its file stores it, before any turn.

    Only a size that fits the image one way round tells how it was shown to the annotator.
    """
    if box_frame == "upright" or frame == _FRACTIONS:
        return True
    stored, upright = header.size, header.upright
    if stored != upright and frame in (stored, upright):
        return frame == upright
    if frame and not (is_similar(frame, stored) and is_similar(frame, upright)):
        return is_similar(frame, upright)
    if box_frame == "auto" and header.orientation > 1:
        raise BadImageError(
            "its EXIF orientation turns it, and the annotation does not tell whether the boxes "
            "were drawn before or after that. Add --box-frame upright if they were drawn on the "
            "image as viewers show it, or else --box-frame stored"
        )
    return False


def _in_pixels(annotation: Annotation, image: Size, counts: Counter[str]) -> list[Rect]:
    """Images are often shrunk after they were annotated."""
    rects, frame = annotation
    if frame is None or frame == image:
        return list(rects)
    if frame == _FRACTIONS:
        return _scaled(rects, *image)
    if not is_similar(frame, image):
        raise BadImageError(
            f"its boxes are for an image of {frame[0]}x{frame[1]}, but it is {image[0]}x{image[1]}"
        )
    counts["boxes_rescaled"] += len(rects)
    return _scaled(rects, image[0] / frame[0], image[1] / frame[1])


def _scaled(rects: tuple[Rect, ...], x: float, y: float) -> list[Rect]:
    return [
        Rect(r.label, r.left * x, r.top * y, r.width * x, r.height * y, _with_area(r, x * y))
        for r in rects
    ]


def _with_area(rect: Rect, factor: float) -> tuple[tuple[str, Any], ...]:
    """COCO's `area` is in pixels too."""
    return tuple((name, own * factor if name == AREA else own) for name, own in rect.more)


def _turned(rect: Rect, orientation: int, upright: Size) -> Rect:
    label, left, top, width, height, more = rect
    if orientation >= 5:
        left, top, width, height = top, left, height, width
    if orientation in geometry.MIRRORED:
        left = upright[0] - left - width
    if orientation in geometry.UPSIDE_DOWN:
        top = upright[1] - top - height
    return Rect(label, left, top, width, height, more)


def _placed(rect: Rect, placement: Placement, counts: Counter[str]) -> Rect | None:
    source, target, _ = placement
    left, width = _overlap(rect.left - source.left, rect.width, source.width)
    top, height = _overlap(rect.top - source.top, rect.height, source.height)
    if not (width > _ROUNDING and height > _ROUNDING):
        counts["boxes_dropped"] += 1
        return None
    if max(rect.width - width, rect.height - height) > _ROUNDING:
        counts["boxes_clipped"] += 1
    x, y = target.width / source.width, target.height / source.height
    more = _with_area(rect, x * y * (width / rect.width) * (height / rect.height))
    left, top = target.left + left * x, target.top + top * y
    return Rect(rect.label, left, top, width * x, height * y, more)


def _overlap(start: float, length: float, side: int) -> tuple[float, float]:
    if start >= 0 and start + length <= side:
        return start, length
    return max(start, 0), min(start + length, side) - max(start, 0)
