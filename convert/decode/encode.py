"""Encoded records: pixels as the bytes of an image file again."""

import cv2

from convert.decode import memory
from convert.decode.base import ImagePolicy
from convert.decode.header import Header
from convert.errors import BadImageError
from convert.job import ENCODE_TYPES
from convert.picture import Pixels

DEFAULT_QUALITY = 95


def encode(policy: ImagePolicy, name: bytes, header: Header, pixels: Pixels) -> bytes:
    kind = policy.encode_type.lower().removeprefix(".")
    if not kind and policy.type_from_name:
        kind = extension(name)
    if kind not in ENCODE_TYPES:
        kind = "jpg" if header.kind == "JPEG" else "png"
    if kind in ("ppm", "pgm"):
        kind = "pnm"  # The same files, with the variant chosen by the channels.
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
