"""Encoded records: when a file is stored as it is, and how it is encoded again otherwise."""

import cv2

from convert.decode.header import Header
from convert.errors import BadImageError
from convert.job import ENCODE_TYPES, Job, stores_encoded
from convert.picture import Pixels

DEFAULT_QUALITY = 95
_CAFFE_DECODES = ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP")


def keeps_file(job: Job, name: bytes, header: Header) -> bool:
    """Caffe 1.0's rule: a type with its dot keeps the files of that extension, and one without
    encodes them all again."""
    if not stores_encoded(job) or job.resize is not None or job.quality is not None:
        return False
    wanted = job.encode_type.lower()
    return header.kind in _CAFFE_DECODES and wanted in ("", "." + _extension(name))


def encode(job: Job, name: bytes, header: Header, pixels: Pixels) -> bytes:
    kind = job.encode_type.lower().removeprefix(".") or _extension(name)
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
        raise BadImageError(f"its {width}x{height} pixels cannot be encoded as {kind}")
    return data.tobytes()


def _extension(name: bytes) -> str:
    return name.rpartition(b".")[2].lower().decode("latin-1") if b"." in name else ""
