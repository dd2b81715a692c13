"""One image's way through the CPU: decode, resize, and encode again if the record wants that."""

from collections.abc import Iterator

import cv2
import numpy as np

from convert.catalog import ENCODE_TYPES
from convert.decode import boxes, geometry, levels, memory, srgb, transparency
from convert.decode.base import ImagePolicy, Room
from convert.decode.geometry import Placement, Region, Size
from convert.decode.header import Header, read_header, with_orientation
from convert.decode.pixels import (
    decode,
    from_bgr,
    inks,
    is_read_by_opencv,
    with_alpha,
    with_channel_axis,
)
from convert.entries import Rect, Row
from convert.errors import BadImageError
from convert.picture import Picture, Pixels, shape_of
from convert.stats import Metrics

DEFAULT_QUALITY = 95


class CpuDecoder:
    """Takes every kind of file. The other decoders leave it to decide which ones are skipped."""

    bytes_at_once = 0

    def __init__(self, policy: ImagePolicy) -> None:
        self._policy = policy

    def pictures(
        self, items: list[tuple[Row, bytes]], metrics: Metrics, room: Room | None = None
    ) -> Iterator[Picture | BadImageError]:
        for row, data in items:
            result: Picture | BadImageError
            try:
                result = picture(self._policy, row, data, metrics)
            except BadImageError as error:
                result = error.with_traceback(None)  # Which would keep the image's memory.
            yield result


def picture(policy: ImagePolicy, row: Row, data: bytes, metrics: Metrics) -> Picture:
    header = read_header(data)
    if header.refusal:
        raise BadImageError(header.refusal)
    if policy.exif_in_any_format or row.annotation:
        header = with_orientation(data, header)
    pixels, is_changed = None, False
    if span := policy.range if levels.is_deep(header) else None:
        pixels, is_changed = levels.scaled(data, header, span), True
    else:
        levels.check_kind(data, header)
        if header.transparent and policy.background:  # Only its pixels tell if it may be kept.
            bgra, as_decoded = with_alpha(data, header)
            is_changed = transparency.shows_through(bgra)
            header = header._replace(transparent=is_changed)
            pixels = bgra if is_changed or (as_decoded and not policy.gray) else None
    if not is_changed and _may_keep(policy, row, data, header):
        seen = decode(data, header, policy.gray) if policy.for_mean else None
        levels.check_brightness(data, header, seen)
        metrics.lap("decode")
        return kept(policy, row, header, data, seen, metrics)
    conversion = srgb.conversion(data, header) if policy.srgb else None
    if pixels is None:
        pixels = _decoded(policy, data, header, policy.gray and not srgb.needs_colour(conversion))
    if not span:
        levels.check_brightness(data, header, pixels)
    if is_changed and pixels.shape[2] == 4 and policy.background:
        if conversion:  # Now, since the background is in sRGB already.
            conversion.apply(pixels[..., :3])
        pixels, conversion = transparency.blended(pixels, policy.background), None
    pixels = from_bgr(pixels, policy.gray and not srgb.needs_colour(conversion))
    metrics.lap("decode")
    placement = _placement(policy, header, (pixels.shape[1], pixels.shape[0]))
    if policy.size:
        pixels = resize(pixels, placement, policy.resample == "antialias")
        metrics.lap("resize")
    if conversion:
        pixels = converted(pixels, placement.target, conversion, policy.gray)
    return finished(policy, row, header, pixels, metrics)


def _may_keep(policy: ImagePolicy, row: Row, data: bytes, header: Header) -> bool:
    return policy.keeps_file(row.name, data, header) and (
        (policy.for_mean and header.kind == "JPEG") or is_read_by_opencv(data, header)
    )


def _decoded(policy: ImagePolicy, data: bytes, header: Header, gray: bool) -> Pixels:
    """Inks are converted here, since their profile needs all four channels."""
    upright = geometry.upright_size(header.size, header.orientation)
    pixels = decode(data, header, gray, policy.reduction(upright))  # It also finds any damage.
    transform = srgb.for_inks(data, header) if policy.srgb else None
    if transform and (cmyk := inks(data, header)) is not None:
        return transform.to_bgr(cmyk)
    return pixels


def _placement(policy: ImagePolicy, header: Header, decoded: Size) -> Placement:
    upright = geometry.upright_size(header.size, header.orientation)
    if header.kind == "JPEG" and decoded != upright:  # It was reduced as it was decoded.
        return geometry.within(geometry.place(upright, policy.size, policy.fit), upright, decoded)
    return geometry.place(decoded, policy.size, policy.fit)


def converted(pixels: Pixels, image: Region, conversion: srgb.Conversion, gray: bool) -> Pixels:
    """In sRGB, and in place where that can be. A pad around the `image` stays as it is."""
    pixels = np.require(pixels, requirements="W")
    conversion.apply(pixels[image.slices])
    return from_bgr(pixels, gray)


def kept(
    policy: ImagePolicy,
    row: Row,
    header: Header,
    data: bytes,
    pixels: Pixels | None,
    metrics: Metrics,
) -> Picture:
    """A file that is stored without being encoded again, with its pixels if the mean needs them."""
    sides = header.size[::-1] if pixels is None else shape_of(pixels)[1:]
    file = policy.as_stored(data, header)
    return Picture((header.channels, *sides), pixels, file, _rects(policy, row, header, metrics))


def finished(
    policy: ImagePolicy,
    row: Row,
    header: Header,
    pixels: Pixels,
    metrics: Metrics,
    file: bytes | None = None,
) -> Picture:
    """The last steps, for pixels that any device has decoded, resized and perhaps encoded."""
    if policy.encoded and file is None:
        file = _encode(policy, row.name, header, pixels)
    rects = _rects(policy, row, header, metrics)
    if policy.encoded and not policy.size and policy.quality is None:
        metrics.note("images_encoded_again", row.name)
    seen: Pixels | None = pixels
    if file is not None:
        # The mean is of what training will see, after the encoder's losses.
        seen = decode(file, read_header(file), policy.gray) if policy.for_mean else None
    return Picture(shape_of(pixels), seen, file, rects)


def _rects(policy: ImagePolicy, row: Row, header: Header, metrics: Metrics) -> tuple[Rect, ...]:
    return boxes.moved(policy, row.annotation, header, metrics.counts) if row.annotation else ()


def resize(pixels: Pixels, placement: Placement, antialias: bool) -> Pixels:
    source, target, canvas = placement
    pixels = pixels[source.slices]
    size = target.width, target.height
    if size != (source.width, source.height):
        if antialias:
            pixels = _antialiased(pixels, size)
        else:
            pixels = with_channel_axis(cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR))
    if size == canvas:
        return pixels
    padded = np.zeros((canvas[1], canvas[0], pixels.shape[2]), np.uint8)
    padded[target.slices] = pixels
    return padded


def _antialiased(pixels: Pixels, size: Size) -> Pixels:
    """A triangle filter as wide as the reduction: Pillow's bilinear, which is slower."""
    height, width, channels = pixels.shape
    try:
        import cykooz_resizer as fast
    except ImportError:
        from PIL import Image

        image = Image.fromarray(pixels if channels == 3 else pixels[:, :, 0])
        return with_channel_axis(np.asarray(image.resize(size, Image.Resampling.BILINEAR)))
    kind = fast.PixelType.U8x3 if channels == 3 else fast.PixelType.U8
    result = fast.ImageData(*size, kind)
    options = fast.ResizeOptions(fast.ResizeAlg.convolution(fast.FilterType.bilinear))
    fast.Resizer().resize(fast.ImageData(width, height, kind, pixels.tobytes()), result, options)
    return np.frombuffer(result.get_buffer(), np.uint8).reshape(size[1], size[0], channels)


def encoding(policy: ImagePolicy, name: bytes, header: Header) -> str:
    """The extension of the type in which an image is encoded again."""
    kind = policy.encode_type.lower().removeprefix(".")
    if not kind and policy.type_from_name:
        kind = extension(name)
    if kind not in ENCODE_TYPES:
        is_lossy = header.kind in ("JPEG", "HEIC") or (header.lossy and policy.lossy_as_jpeg)
        kind = "jpg" if is_lossy else "png"
    # PNM is the same files, with the variant chosen by the channels.
    return "pnm" if kind in ("ppm", "pgm") else kind


def _encode(policy: ImagePolicy, name: bytes, header: Header, pixels: Pixels) -> bytes:
    kind = encoding(policy, name, header)
    options = []
    if kind.startswith("jp"):
        options = [cv2.IMWRITE_JPEG_QUALITY, policy.quality or DEFAULT_QUALITY]
    elif kind == "webp" and policy.quality:
        options = [cv2.IMWRITE_WEBP_QUALITY, policy.quality]
    try:
        encoded, data = cv2.imencode("." + kind, pixels, options)
    except cv2.error:
        encoded = False
    if not encoded:
        height, width, _ = pixels.shape
        memory.check_room((width, height))
        raise BadImageError(f"its {width}x{height} pixels cannot be encoded as {kind}")
    return data.tobytes()


def extension(name: bytes) -> str:
    return name.rpartition(b".")[2].lower().decode("latin-1") if b"." in name else ""
