"""Converting pixels to sRGB by their colour profile.

Nearly every RGB profile is three curves and a matrix. We apply those ourselves, since Little CMS
would take several times as long as decoding does. It serves for all other profiles.
"""

import io
import struct
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from convert.decode.filetypes import bmp, extra_codecs, gif, heif, jpeg, jpeg_2000, png, tiff, webp
from convert.decode.header import Header
from convert.decode.kernel import library
from convert.picture import Pixels

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_Floats: TypeAlias = NDArray[np.float64]
Profile = bytes | tuple[int, int]
"""An ICC profile, or the numbers of the primaries and of the transfer curve in ITU-T H.273."""

_PROFILES: dict[str, Callable[[bytes], Profile]] = {
    "JPEG": jpeg.profile,
    "PNG": png.profile,
    "WEBP": webp.profile,
    "AVIF": heif.profile,
    "HEIC": heif.profile,
    "JPEG XL": extra_codecs.jpeg_xl_profile,
    "JPEG2000": jpeg_2000.profile,
    "BMP": bmp.profile,
    "GIF": gif.profile,
}
_WHITE = 16383  # In linear light. LINEAR_WHITE in kernel.h.
_PIXELS_AT_ONCE = 1 << 16
_LARGE_PROFILE = 1 << 16
_UNSEEN = 2  # The many copies of sRGB's own profile differ by up to this many levels.
_CODES = np.linspace(0, 1, 256)
_SRGB_TO_XYZ = [
    [0.43604, 0.38511, 0.14305],
    [0.22249, 0.71690, 0.06061],
    [0.01392, 0.09707, 0.71391],
]
# By their numbers in ITU-T H.273. The other primaries and curves of video are shown as sRGB's.
_PRIMARIES_TO_SRGB = {
    9: [[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0982]],
}
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0}
_PARAMETERS = (1, 3, 4, 5, 7)  # How many each type of an ICC profile's parametric curves has.
_SRGB_CURVE = np.where(_CODES < 0.04045, _CODES / 12.92, ((_CODES + 0.055) / 1.055) ** 2.4)
_LEVELS = np.interp(range(_WHITE + 1), _SRGB_CURVE * _WHITE, range(256)).round().astype(np.uint8)
_PROBE = np.minimum(np.array([[*np.ndindex(9, 9, 9)]]) * 32, 255).astype(np.uint8)
"""Colours from black to white."""


class Matrix(NamedTuple):
    """For each level of B, G and R: what it adds to sRGB's three in linear light, and padding."""

    shares: NDArray[np.int32]

    def apply(self, pixels: Pixels) -> None:
        if kernel := library.load():
            kernel.recolour(pixels, self.shares, _LEVELS)
            return
        rows = max(1, _PIXELS_AT_ONCE // pixels.shape[1])
        for top in range(0, len(pixels), rows):
            strip = pixels[top : top + rows]
            blue, green, red = (self.shares[at].take(strip[..., at], axis=0) for at in range(3))
            strip[...] = _LEVELS.take(blue + green + red, mode="clip")[..., :3]


class GrayCurve(NamedTuple):
    """The level in sRGB of each of the file's. It serves for one channel or three."""

    levels: Pixels

    def apply(self, pixels: Pixels) -> None:
        pixels[...] = cv2.LUT(np.ascontiguousarray(pixels), self.levels).reshape(pixels.shape)


class Transform(NamedTuple):
    """By Little CMS, which threads may share."""

    transform: "ImageCmsTransform"

    def apply(self, pixels: Pixels) -> None:
        pixels[...] = self.to_bgr(pixels[..., ::-1])

    def to_bgr(self, samples: Pixels) -> Pixels:
        """From the profile's own channels."""
        from PIL import Image

        image = Image.frombytes(self.transform.input_mode, samples.shape[1::-1], samples.tobytes())
        return np.ascontiguousarray(np.asarray(self.transform.apply(image))[..., ::-1])


Conversion: TypeAlias = Matrix | GrayCurve | Transform
"""`apply` changes B, G, R in place."""


def conversion(data: bytes, header: Header) -> Conversion | None:
    """For the pixels that `decode` gives. None if the file has no profile that changes them."""
    return None if _has_inks(header) else _for_file(data, header)


def for_inks(data: bytes, header: Header) -> Transform | None:
    """For a CMYK image, whose profile needs its four channels."""
    found = _for_file(data, header) if _has_inks(header) else None
    return found if isinstance(found, Transform) else None


def needs_colour(found: Conversion | None) -> bool:
    """If so, gray pixels can be made only after it."""
    return isinstance(found, Matrix | Transform)


def _has_inks(header: Header) -> bool:
    return header.page.photometric == tiff.CMYK if header.page else header.mode == "CMYK"


def _for_file(data: bytes, header: Header) -> Conversion | None:
    if not (profile := _profile(data, header)):
        return None
    space = profile[16:20] if isinstance(profile, bytes) else b"RGB "
    may_be_gray = header.channels == 1 or header.mode == "LA" or header.kind in ("HEIC", "AVIF")
    # As in browsers, an RGB profile also serves for a gray image, and other mismatches are ignored.
    usable = [b"CMYK"] if _has_inks(header) else [b"RGB ", b"GRAY"] if may_be_gray else [b"RGB "]
    if space not in usable:
        return None
    return _large(profile) if len(profile) > _LARGE_PROFILE else _small(profile)


def _profile(data: bytes, header: Header) -> Profile:
    """Empty if it has none, or if what holds it is damaged."""
    if header.page:
        return header.page.profile(data)
    if header.bare or header.kind not in _PROFILES:
        return b""
    try:
        return _PROFILES[header.kind](data)
    except (LookupError, struct.error, zlib.error):
        return b""


def _build(profile: Profile) -> Conversion | None:
    """None for one that changes nothing, and for a broken one."""
    try:
        with np.errstate(all="ignore"):
            found = _from_icc(profile) if isinstance(profile, bytes) else _from_numbers(*profile)
    except (ValueError, LookupError, OSError, struct.error):
        return None
    if isinstance(found, Transform) and found.transform.input_mode == "CMYK":
        return found
    found.apply(probed := _PROBE.copy())
    if probed[0, 0].max() > 64 or probed[0, -1].min() < 192:  # It loses black or white.
        return None
    return found if cv2.absdiff(probed, _PROBE).max() > _UNSEEN else None


_small, _large = lru_cache(maxsize=512)(_build), lru_cache(maxsize=4)(_build)


def _from_numbers(primaries: int, transfer: int) -> Matrix:
    curve = _CODES ** _GAMMAS[transfer] if transfer in _GAMMAS else _SRGB_CURVE
    return _matrix([curve] * 3, np.array(_PRIMARIES_TO_SRGB.get(primaries, np.eye(3))))


def _from_icc(profile: bytes) -> Conversion:
    spaces, signature, count = struct.unpack_from(">16x8s12x4s88xI", profile)
    if signature != b"acsp":
        raise ValueError("it is no ICC profile")
    table = struct.iter_unpack(">4sII", profile[132 : 132 + 12 * count])
    tags = {name: memoryview(profile)[start : start + size] for name, start, size in table}
    if spaces == b"RGB XYZ " and b"A2B0" not in tags:
        to_xyz = np.array([_fixed(tags[name], 8, 3) for name in (b"rXYZ", b"gXYZ", b"bXYZ")]).T
        curves = [_curve(tags[name]) for name in (b"rTRC", b"gTRC", b"bTRC")]
        return _matrix(curves, np.linalg.inv(_SRGB_TO_XYZ) @ to_xyz)
    from PIL import ImageCms

    mode = {b"GRAY": "L", b"RGB ": "RGB", b"CMYK": "CMYK"}[spaces[:4]]
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    found = Transform(ImageCms.ImageCmsTransform(own, srgb, mode, "RGB"))
    if mode == "L":
        return GrayCurve(found.to_bgr(np.arange(256, dtype=np.uint8)[None])[0, :, 1].copy())
    return found


def _fixed(tag: memoryview, start: int, count: int) -> _Floats:
    return np.frombuffer(tag, ">i4", count, start).astype(np.float64) / 65536


def _curve(tag: memoryview) -> _Floats:
    """The linear light of each of the 256 levels."""
    if bytes(tag[:4]) == b"curv":
        points = np.frombuffer(tag, ">u2", int.from_bytes(tag[8:12]), 12)
        if len(points) < 2:
            return _CODES ** (float(points[0]) / 256 if len(points) else 1.0)
        return np.asarray(np.interp(_CODES, np.linspace(0, 1, len(points)), points / 65535))
    if bytes(tag[:4]) != b"para":
        raise ValueError("it is no curve")
    kind = int.from_bytes(tag[8:10])
    given = _fixed(tag, 12, _PARAMETERS[kind])
    gamma, a, b, c, d, e, f = np.append(given, (1, 1, 0, 0, 0, 0, 0)[len(given) :])
    power = (a * _CODES + b).clip(0) ** gamma
    return np.asarray(power + c if kind < 3 else np.where(d <= _CODES, power + e, c * _CODES + f))


def _matrix(curves: list[_Floats], to_srgb: _Floats) -> Matrix:
    """From R, G and B. The darkest level becomes black, as in Little CMS."""
    light = np.array([(curve - curve[0]) / (1 - curve[0]) for curve in curves])
    shares = light[::-1, :, None] * to_srgb.T[::-1, None, ::-1]
    if not (np.abs(shares) < 100).all():
        raise ValueError("its numbers make no sense")
    padded = np.zeros((3, 256, 4), np.int32)
    padded[..., :3] = (shares * _WHITE).round()
    return Matrix(padded)
