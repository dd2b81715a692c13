"""One image's way through the CPU: decode, resize, and encode again if the record wants that."""

from collections.abc import Iterator

from convert.decode import boxes, geometry
from convert.decode.base import ImagePolicy
from convert.decode.encode import encode
from convert.decode.header import Header, read_header, with_orientation
from convert.decode.pixels import decode
from convert.decode.resize import resize
from convert.entries import Row
from convert.errors import BadImageError
from convert.picture import Picture, Pixels, shape_of
from convert.stats import Metrics


class CpuDecoder:
    """The decoder that takes every kind of file, and has the last word on skipping one."""

    takes_batches = False

    def __init__(self, policy: ImagePolicy) -> None:
        self._policy = policy

    def pictures(
        self, items: list[tuple[Row, bytes]], metrics: Metrics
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
    if policy.exif_in_any_format:
        header = with_orientation(data, header)
    if policy.keeps_file(row.name, data, header):
        kept = _kept(policy, data, header)
        metrics.lap("decode")
        return kept._replace(rects=boxes.moved(policy, row.annotation, header, metrics.counts))
    size, reduction = policy.size, 1
    if policy.resample == "fast":
        upright = geometry.upright_size(header.size, header.orientation)
        reduction = geometry.reduction(upright, size, policy.fit)
    pixels = decode(data, header, policy.gray, reduction)
    metrics.lap("decode")
    if size:
        decoded = pixels.shape[1], pixels.shape[0]
        if reduction > 1 and header.kind == "JPEG":
            placement = geometry.within(geometry.place(upright, size, policy.fit), upright, decoded)
        else:
            placement = geometry.place(decoded, size, policy.fit)
        pixels = resize(pixels, placement, policy.resample == "antialias")
        metrics.lap("resize")
    return finished(policy, row, header, pixels, metrics)


def finished(
    policy: ImagePolicy, row: Row, header: Header, pixels: Pixels, metrics: Metrics
) -> Picture:
    """The last steps, for pixels that any device has decoded and resized."""
    file = encode(policy, row.name, header, pixels) if policy.encoded else None
    seen: Pixels | None = pixels
    if file is not None:
        # The mean is of what training will see, after the encoder's losses.
        seen = decode(file, read_header(file), policy.gray) if policy.for_mean else None
    rects = boxes.moved(policy, row.annotation, header, metrics.counts)
    return Picture(shape_of(pixels), seen, file, rects)


def _kept(policy: ImagePolicy, data: bytes, header: Header) -> Picture:
    if policy.for_mean:
        pixels = decode(data, header, policy.gray)
        return Picture((header.channels, *shape_of(pixels)[1:]), pixels, data)
    decode(data, header, gray=True, reduction=8)  # The cheapest decoding that finds all damage.
    return Picture((header.channels, header.size[1], header.size[0]), None, data)
