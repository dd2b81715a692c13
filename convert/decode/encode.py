"""Encoded records: when a file is stored as it is, and how it is encoded again otherwise."""

import cv2

from convert.decode import memory
from convert.decode.header import Header, jpeg_segments
from convert.errors import BadImageError
from convert.job import ENCODE_TYPES, Job, stores_encoded, target_size
from convert.picture import Pixels

DEFAULT_QUALITY = 95
_CAFFE_DECODES = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")
_TURI_DECODES = {"JPEG": ("L", "RGB"), "PNG": ("1", "L", "I;16", "P", "RGB", "RGBA")}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_PNG_INTERLACE_AT = 28


def keeps_file(job: Job, name: bytes, header: Header) -> bool:
    if not stores_encoded(job) or job.quality is not None:
        return False
    if job.to == "sframe":
        return header.mode in _TURI_DECODES.get(header.kind, ()) and _needs_no_change(job, header)
    # Caffe 1.0's rule: a type with its dot keeps the files of that extension, and one without
    # encodes them all again.
    as_named = job.encode_type.lower() in ("", "." + _extension(name))
    return job.resize is None and header.kind in _CAFFE_DECODES and as_named


def turi_decodes(data: bytes, header: Header) -> bool:
    """What the header does not show: Turi lacks arithmetic JPEG, and garbles interlaced PNG."""
    if header.kind == "PNG":
        return not data[_PNG_INTERLACE_AT]
    return any(marker in _HUFFMAN_FRAMES for marker, _, _ in jpeg_segments(data))


def _needs_no_change(job: Job, header: Header) -> bool:
    """Turi neither turns an image upright nor converts its channels as it decodes."""
    size, wanted = target_size(job), job.encode_type.lower().removeprefix(".")
    if wanted and wanted.startswith("jp") != (header.kind == "JPEG"):
        return False
    if (job.gray or size or job.mean is not None) and header.channels != (1 if job.gray else 3):
        return False
    return header.orientation == 1 and size in (None, header.size)


def encode(job: Job, name: bytes, header: Header, pixels: Pixels) -> bytes:
    kind = job.encode_type.lower().removeprefix(".")
    if not kind and job.to != "sframe":
        kind = _extension(name)
    if kind not in ENCODE_TYPES:
        kind = "jpg" if header.kind == "JPEG" else "png"
    if kind in ("ppm", "pgm"):
        kind = "pnm"  # The same files, with the variant chosen by the channels.
    options = []
    if kind.startswith("jp"):
        options = [cv2.IMWRITE_JPEG_QUALITY, job.quality or DEFAULT_QUALITY]
    elif kind == "webp" and job.quality:
        options = [cv2.IMWRITE_WEBP_QUALITY, job.quality]
    try:
        encoded, data = cv2.imencode("." + kind, pixels, options)
    except cv2.error:
        encoded = False
    if not encoded:
        height, width, _ = pixels.shape
        memory.check_room((width, height))
        raise BadImageError(f"its {width}x{height} pixels cannot be encoded as {kind}")
    return data.tobytes()


def _extension(name: bytes) -> str:
    return name.rpartition(b".")[2].lower().decode("latin-1") if b"." in name else ""
