"""What the stages hand on, and what they let go of."""

import weakref

from samples import by_opencv, planned
from support import photo

from convert.decode.cpu import CpuDecoder
from convert.metrics import Metrics
from convert.workers import stages
from convert.workers.assembled import Assembled


def test_an_image_that_is_encoded_frees_its_pixels_before_the_next_is_decoded():
    decoder, metrics = CpuDecoder(), Metrics()
    plans = planned(decoder, [by_opencv(".png", photo(0))], encode_type="jpg")
    (image,) = stages.decode(plans, decoder, metrics)
    pixels = weakref.ref(image.pixels)
    (sample,) = stages.encode([Assembled(None, [image])], metrics)
    assert sample.pictures[0].file.startswith(b"\xff\xd8")
    assert pixels() is None
