"""Boxes must land where the rectangles that were drawn under them land."""

import io
from collections import Counter

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from samples import on_cpu, policy

from convert.decode import boxes
from convert.decode.header import Header
from convert.decode.plan import plan_file
from convert.errors import BadImageError
from convert.fields import Annotation, Rect

SIZE = 320, 200
DRAWN = {
    "blue": Rect("blue", 120, 16, 48, 32),
    "green": Rect("green", 32, 96, 80, 64),
    "red": Rect("red", 272, 152, 32, 40),
}
GEOMETRY = [
    {},
    {"resize": (100, 130)},
    {"resize": 90, "fit": "crop"},
    {"resize": (150, 110), "fit": "pad", "resample": "antialias"},
    {"resize": 75, "fit": "shorter"},
    {"resize": 70, "fit": "crop", "resample": "fast", "encoded": False},
]


def drawing(kind, orientation):
    pixels = np.zeros((SIZE[1], SIZE[0], 3), np.uint8)
    for channel, (_, left, top, width, height, _) in enumerate(DRAWN.values()):
        pixels[top : top + height, left : left + width, channel] = 255
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
    Image.fromarray(pixels[..., ::-1]).save(file, kind, exif=exif, **options.get(kind, {}))
    return file.getvalue()


def found_in(bgr):
    planes = zip(DRAWN, cv2.split(bgr), strict=True)
    rects = [Rect(name, *cv2.boundingRect((plane > 127).astype("u1"))) for name, plane in planes]
    return tuple(rect for rect in rects if rect.width)


def edges(rects):
    return np.array([(left, top, left + w, top + h) for _, left, top, w, h, _ in rects])


def check(data, annotation, **options):
    picture = on_cpu(data, annotation=annotation, to="sframe", **options)
    pixels = picture.pixels
    if picture.file:  # Turi does not look at EXIF.
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
        pixels = cv2.imdecode(np.frombuffer(picture.file, np.uint8), flags)
    seen = found_in(pixels)
    assert [rect.label for rect in picture.rects] == [rect.label for rect in seen]
    assert np.abs(edges(picture.rects) - edges(seen)).max() <= (1.2 if "resize" in options else 0)
    return picture.box_counts


def plan_for(size, orientation, **options):
    header = Header("JPEG", size, "RGB", orientation)
    return plan_file(policy(to="sframe", **options), b"a", b"", header)


@pytest.mark.parametrize("options", GEOMETRY, ids=str)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_follow_every_turn_and_fit(orientation, options):
    frame = "stored" if 2 <= orientation <= 4 else "auto"
    annotation = Annotation(tuple(DRAWN.values()), SIZE)
    counts = check(drawing("JPEG", orientation), annotation, box_frame=frame, **options)
    cropped = {"boxes_clipped": 1, "boxes_dropped": 1}
    assert counts == (cropped if options.get("fit") == "crop" else {})


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_other_formats_turn_too(orientation, kind):
    for options in GEOMETRY[:2]:
        check(
            drawing(kind, orientation),
            Annotation(tuple(DRAWN.values()), None),
            box_frame="stored",
            **options,
        )


@pytest.mark.parametrize("orientation", range(2, 9))
def test_boxes_drawn_on_the_upright_image_are_not_turned(orientation):
    data = drawing("JPEG", orientation)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    rects = found_in(np.asarray(upright)[..., ::-1])
    assert not check(data, Annotation(rects, None), box_frame="upright", resize=100, fit="pad")
    if orientation >= 5:  # Its size shows on which of the two they were drawn.
        assert not check(data, Annotation(rects, upright.size), resize=100, fit="pad")


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_boxes_from_0_to_1_are_shares_of_the_upright_image(orientation):
    data = drawing("JPEG", orientation)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    sides = np.array(upright.size * 2)
    rects = [Rect(r.label, *r.edges / sides) for r in found_in(np.asarray(upright)[..., ::-1])]
    assert not check(data, Annotation(tuple(rects), (-1, -1)), resize=100, fit="pad")


def test_boxes_of_a_larger_copy_are_scaled_and_reported():
    rects = tuple(Rect(name, *(3 * side for side in rect.edges)) for name, rect in DRAWN.items())
    counts = check(drawing("PNG", 6), Annotation(rects, (960, 600)))
    assert counts["boxes_rescaled"] == 3


@pytest.mark.parametrize("orientation", [1, 6])
def test_boxes_for_other_proportions_are_refused_with_both_sizes(orientation):
    with pytest.raises(BadImageError, match="for an image of 416x416, but it is 320x200"):
        check(drawing("PNG", orientation), Annotation(tuple(DRAWN.values()), (416, 416)))


@pytest.mark.parametrize(
    ("size", "orientation", "frame"), [(SIZE, 6, None), (SIZE, 3, SIZE), ((99, 99), 8, (99, 99))]
)
def test_a_frame_that_the_size_does_not_settle_is_refused(size, orientation, frame):
    plan = plan_for(size, orientation)
    with pytest.raises(BadImageError, match="--box-frame upright"):
        boxes.moved(Annotation(tuple(DRAWN.values()), frame), plan, Counter())
    assert boxes.moved(Annotation((), frame), plan, Counter()) == ()


@given(
    st.lists(st.builds(Rect, st.just("a"), *[st.floats(-500, 500)] * 4, st.just(())), max_size=6),
    st.integers(1, 8),
    st.sampled_from(GEOMETRY[1:4]),
)
def test_every_box_is_inside_the_record_or_counted_as_dropped(rects, orientation, options):
    plan, counts = plan_for(SIZE, orientation, box_frame="stored", **options), Counter()
    kept = boxes.moved(Annotation(tuple(rects), None), plan, counts)
    assert len(kept) + counts["boxes_dropped"] == len(rects)
    width, height = np.broadcast_to(options["resize"], 2) + 1e-9
    for left, top, right, bottom in edges(kept):
        assert 0 <= left < right <= width
        assert 0 <= top < bottom <= height
