"""From a decoded image to what its record holds: pixels, its own file, or a new one."""

import cv2

from convert.decode import loaders, memory, metadata
from convert.decode.base import Work
from convert.decode.filetypes import png
from convert.decode.header import Header, read_header
from convert.decode.kernel.encoder import Encoder, encoder_for
from convert.decode.pixels import decode
from convert.decode.plan import Plan
from convert.errors import BadImageError
from convert.picture import Picture, Pixels, shape_of
from convert.settings import ImagePolicy

DEFAULT_QUALITY = 95


def picture_of(image: Work) -> Picture:
    """Raises BadImageError."""
    plan, pixels = image.plan, image.pixels
    if plan.keeps_file:
        file = as_stored(plan.policy, image.data, plan.header, image.end)
        shape = plan.header.channels, *plan.header.size[::-1]
        return Picture(shape, pixels if plan.policy.for_mean else None, file)
    assert pixels is not None
    if not plan.file_type:
        return Picture(shape_of(pixels), pixels)
    file = _encoded(pixels, plan)
    # The mean is of what training will see, after the encoder's losses.
    seen = decode(file, read_header(file), plan.policy.gray) if plan.policy.for_mean else None
    return Picture(shape_of(pixels), seen, file)


def as_stored(policy: ImagePolicy, data: bytes, header: Header, end: int = 0) -> bytes:
    """A file that is kept. Types come from names only for Caffe, which reads no metadata."""
    if not policy.keep_metadata:
        stripped = metadata.stripped(data, header, end)
        assert stripped is not None  # The plan has seen to that.
        data = stripped
        if header.kind == "JPEG":  # Nothing is left that a loader could trip on.
            return data
    return loaders.mended(data, header, for_pillow=not policy.type_from_name)


def takes_planes(plan: Plan) -> bool:
    """Whether its record is made sooner from pixels that lie one channel after another."""
    return bool(_kernel_encoder(plan)) if plan.policy.encoded else plan.policy.planar


def _kernel_encoder(plan: Plan) -> Encoder | None:
    """If the kernel can encode this image, which it does from planes."""
    if not plan.file_type.startswith("jp") or plan.policy.gray:
        return None
    return encoder_for(plan.policy.quality or DEFAULT_QUALITY)


def _encoded(pixels: Pixels, plan: Plan) -> bytes:
    if (encoder := _kernel_encoder(plan)) and (file := encoder.encode(pixels)):
        return file
    if plan.policy.pad_value is not None and pixels.shape[2] == 1:
        return png.of_regions(pixels[..., 0])
    kind, quality, options = plan.file_type, plan.policy.quality, []
    if kind.startswith("jp"):
        options = [cv2.IMWRITE_JPEG_QUALITY, quality or DEFAULT_QUALITY]
    elif kind == "webp" and (quality or not plan.policy.type_from_name):  # Caffe's is lossless.
        options = [cv2.IMWRITE_WEBP_QUALITY, quality or DEFAULT_QUALITY]
    try:
        encoded, data = cv2.imencode("." + kind, pixels, options)
    except cv2.error:
        encoded = False
    if not encoded:
        height, width, _ = pixels.shape
        memory.check_room((width, height))
        raise BadImageError(f"its {width}x{height} pixels cannot be encoded as {kind}")
    return data.tobytes()
