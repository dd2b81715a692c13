"""One image's way through the CPU: decode, resize, and encode again if the record wants that."""

from convert.decode import boxes, geometry
from convert.decode.encode import encode, keeps_file, turi_decodes
from convert.decode.header import Header, read_header
from convert.decode.orientation import with_orientation
from convert.decode.pixels import decode
from convert.decode.resize import resize
from convert.entries import Row
from convert.job import Job, stores_encoded, target_size
from convert.picture import Picture, Pixels, shape_of
from convert.stats import Metrics


def picture(job: Job, row: Row, data: bytes, metrics: Metrics) -> Picture:
    header = read_header(data)
    if job.to == "sframe":
        header = with_orientation(data, header)
    if keeps_file(job, row.name, header) and (job.to != "sframe" or turi_decodes(data, header)):
        kept = _kept(job, data, header)
        metrics.lap("decode")
        return kept._replace(rects=boxes.moved(job, row.annotation, header, metrics.counts))
    size, reduction = target_size(job), 1
    if job.resample == "fast":
        upright = geometry.upright_size(header.size, header.orientation)
        reduction = geometry.reduction(upright, size, job.fit)
    pixels = decode(data, header, job.gray, reduction)
    metrics.lap("decode")
    if size:
        decoded = pixels.shape[1], pixels.shape[0]
        if reduction > 1 and header.kind == "JPEG":
            placement = geometry.within(geometry.place(upright, size, job.fit), upright, decoded)
        else:
            placement = geometry.place(decoded, size, job.fit)
        pixels = resize(pixels, placement, job.resample == "antialias")
        metrics.lap("resize")
    return finished(job, row, header, pixels, metrics)


def finished(job: Job, row: Row, header: Header, pixels: Pixels, metrics: Metrics) -> Picture:
    """The last steps, for pixels that any device has decoded and resized."""
    file = encode(job, row.name, header, pixels) if stores_encoded(job) else None
    seen: Pixels | None = pixels
    if file is not None:
        # The mean is of what training will see, after the encoder's losses.
        seen = None if job.mean is None else decode(file, read_header(file), job.gray)
    rects = boxes.moved(job, row.annotation, header, metrics.counts)
    return Picture(shape_of(pixels), seen, file, rects)


def _kept(job: Job, data: bytes, header: Header) -> Picture:
    if job.mean is not None:
        pixels = decode(data, header, job.gray)
        return Picture((header.channels, *shape_of(pixels)[1:]), pixels, data)
    decode(data, header, gray=True, reduction=8)  # The cheapest decoding that finds all damage.
    return Picture((header.channels, header.size[1], header.size[0]), None, data)
