"""Samples of more than 8 bits, and signed or floating-point ones: which are black and white.

Unsigned samples of up to 16 bits run from 0 to their largest value. For the rest only --range can
say, and so it is with a sensor's 12 bits in a file of 16.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convert.decode import pixels
from convert.decode.filetypes import extra_codecs, netpbm, signatures, tiff_samples
from convert.decode.header import Header
from convert.errors import BadImageError
from convert.picture import Pixels

Samples: TypeAlias = NDArray[Any]
_TWELVE_BITS = 4096
_STRAY_SHARE = 0.005  # Of an image's pixels, this many may be hot, dead or burned-in text.
_GIVE_RANGE = "Say which values are black and white with --range LO,HI, such as 0,4095 or 0,1"


def is_deep(header: Header) -> bool:
    return header.bits > 8 or header.numbers != "unsigned"


def scaled(data: bytes, header: Header, span: tuple[float, float]) -> Pixels:
    """The upright image as B, G, R, and alpha if it has any. What is not a number is black."""
    low, high = span
    colours, alpha = _stored(data, header)
    found = colours.astype(np.result_type(colours, np.float32))
    with np.errstate(all="ignore"):
        found -= low
        found *= 255 / (high - low)
    levels = np.nan_to_num(found, copy=False).clip(0, 255).round().astype(np.uint8)
    if header.page:
        levels = tiff_samples.picture(levels, alpha, header.page)
    bgr = pixels.to_bgr(pixels.upright(levels, header))
    if header.transparent and not header.page:
        return np.dstack([bgr, pixels.with_alpha(data, header)[0][..., 3]])
    return bgr


def check_kind(data: bytes, header: Header) -> None:
    """Raises BadImageError for samples that have no black and white of their own."""
    if header.numbers == "unsigned" and header.bits <= 16:
        return
    samples, _ = _stored(data, header)
    finite = samples[np.isfinite(samples)]
    if not finite.size:
        raise BadImageError(f"none of its {header.numbers} samples is a number")
    span = f"from {finite.min():.10g} to {finite.max():.10g}"
    raise BadImageError(f"it has {header.bits}-bit {header.numbers} samples {span}. {_GIVE_RANGE}")


def check_brightness(data: bytes, header: Header, decoded: Pixels | None = None) -> None:
    """Raises BadImageError for 16-bit samples that use only 12, and would be nearly black.

    With the `decoded` image, a bright one need not be read again.
    """
    if header.bits != 16 or (header.page and header.page.why_no_samples):
        return
    if decoded is not None and not header.from_samples and decoded.shape[2] < 4:
        few = max(1, decoded.size * _STRAY_SHARE / decoded.shape[2]) * decoded.shape[2]
        if np.count_nonzero(decoded > _TWELVE_BITS >> 8) > few:
            return
    samples, _ = _stored(data, header)
    peaks = np.maximum.reduce([samples[..., at] for at in range(samples.shape[2])])
    lit, bright = np.count_nonzero(peaks), np.count_nonzero(peaks >= _TWELVE_BITS)
    if bright <= max(1, lit * _STRAY_SHARE) < lit - bright:
        span = f"from {samples.min()} to {peaks[peaks < _TWELVE_BITS].max()}"
        stray = f", but for {bright:,} of its pixels" if bright else ""
        raise BadImageError(f"its 16-bit samples run only {span}{stray}. {_GIVE_RANGE}")


def _stored(data: bytes, header: Header) -> tuple[Samples, Samples | None]:
    """The values that the file holds for gray or R, G, B, and a TIFF's alpha."""
    if page := header.page:
        if reason := page.why_no_samples:
            raise BadImageError(reason)
        return tiff_samples.stored(data, page)
    if layout := netpbm.layout(data):
        found = netpbm.stored(data, layout)
    elif header.kind in extra_codecs.KINDS:
        found = extra_codecs.stored(data, header.kind, header.size, header.bits)
    elif header.kind == "JPEG2000" and header.numbers == "signed":
        found = _signed_jpeg_2000(data, header)
    else:
        found = pixels.unchanged(data, header)
        found = found[..., 2::-1] if found.shape[2] >= 3 else found
    return found[..., : 3 if found.shape[2] >= 3 else 1], None


def _signed_jpeg_2000(data: bytes, header: Header) -> Samples:
    """OpenCV refuses it. Pillow makes the samples unsigned, and shifts them to fill its own."""
    if header.channels != 1 or header.bits > 16:
        raise BadImageError(signatures.unsupported("a JPEG 2000 with signed colours"))
    with pixels.loaded(data, header) as image:
        found = np.atleast_3d(np.asarray(image))
    unsigned = found >> 8 * found.itemsize - header.bits
    return np.asarray(unsigned, np.int32) - (1 << header.bits - 1)
