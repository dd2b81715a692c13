"""--srgb gives the colours that Little CMS gives, for every type of file and on every decoder."""

import io
import random
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms
from samples import (
    DALI_DEVICES,
    by_opencv,
    by_pillow,
    chunk,
    dali_device,
    kernel_decoder,
    on_cpu,
    policy,
    segment,
    through,
)
from support import difference, needs_module, photo

from convert.decode import srgb
from convert.decode.header import read_header
from convert.decode.kernel import library
from convert.metrics import Metrics
from convert.workers.worker import open_decoder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")  # Of damaged metadata.
BGR = photo(0, 48, 32)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
P3_XYZ = (0.51512, 0.2412, -0.00105), (0.29198, 0.69225, 0.04189), (0.1571, 0.06657, 0.78407)
PROPHOTO_XYZ = (0.79767, 0.28804, 0), (0.13519, 0.71188, 0), (0.03134, 0.00009, 0.82491)


def fixed(*numbers):
    return struct.pack(f">{len(numbers)}i", *(round(number * 65536) for number in numbers))


def icc(space, tags, connection=b"XYZ "):
    white = fixed(0.9642, 1, 0.8249)
    tags = {b"wtpt": b"XYZ \0\0\0\0" + white, **tags}
    start, table, body = 132 + 12 * len(tags), b"", b""
    for name, content in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    fields = start + len(body), 2, b"mntr", space, connection, b"acsp", white, len(tags)
    return struct.pack(">I4xB3x4s4s4s12x4s28x12s48xI", *fields) + table + body


def sampled(*points):
    return struct.pack(f">4s4xI{len(points)}H", b"curv", len(points), *points)


def parametric(kind, *numbers):
    return struct.pack(">4s4xH2x", b"para", kind) + fixed(*numbers)


def matrix(primaries, *curves):
    tags = {}
    for name, xyz, curve in zip((b"r", b"g", b"b"), primaries, curves * 3, strict=False):
        tags |= {name + b"XYZ": b"XYZ \0\0\0\0" + fixed(*xyz), name + b"TRC": curve}
    return icc(b"RGB ", tags)


def lookup(space, lab_of_corner):
    """A profile that is a table, as those of printers are."""
    channels, ramp = len(space.strip()), bytes(range(256))
    corners = [round(n) for corner in np.ndindex(*[2] * channels) for n in lab_of_corner(*corner)]
    head = b"mft1\0\0\0\0" + bytes([channels, 3, 2, 0]) + fixed(*np.eye(3).ravel())
    return icc(space, {b"A2B0": head + ramp * channels + bytes(corners) + ramp * 3}, b"Lab ")


P3 = matrix(P3_XYZ, parametric(3, 2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045))
RGB_PROFILES = {
    "Display P3": P3,
    "ProPhoto": matrix(PROPHOTO_XYZ, sampled(461)),
    "linear": matrix(P3_XYZ, sampled()),
    "three curves": matrix(P3_XYZ, sampled(0, 9000, 65535), parametric(0, 2), sampled(600)),
    "offsets": matrix(
        P3_XYZ,
        parametric(1, 2, 1.1, -0.1),
        parametric(2, 2, 1.1, -0.1, 0),
        parametric(4, 2, 0.9, 0.1, 0.4, 0.1, 0, 0),
    ),
    "table": lookup(
        b"RGB ", lambda r, g, b: (85 * (r + g + b), 128 + 50 * (r - g), 128 + 50 * (g - b))
    ),
}
GRAY = icc(b"GRAY", {b"kTRC": sampled(384)})
CMYK = lookup(
    b"CMYK",
    lambda c, m, y, k: ((255 - 70 * (c + m + y)) * (1 - k), 128 + 40 * (m - c), 128 + 40 * (y - c)),
)


def by_little_cms(image, profile):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image[..., ::-1])
    shown = ImageCms.profileToProfile(image, io.BytesIO(profile), SRGB, outputMode="RGB")
    return np.asarray(shown)[..., ::-1].copy()


def assert_converted(data, profile, **options):
    plain = on_cpu(data, **options).pixels
    expected = by_little_cms(plain, profile)
    assert difference(plain, expected).mean() > 2
    assert difference(on_cpu(data, srgb=True, **options).pixels, expected).max() <= 2


@pytest.mark.parametrize("name", RGB_PROFILES)
def test_each_kind_of_rgb_profile(name):
    data = by_pillow("PNG", BGR, icc_profile=RGB_PROFILES[name])
    assert_converted(data, RGB_PROFILES[name])
    assert_converted(data, RGB_PROFILES[name], resize=9)
    gray = cv2.cvtColor(on_cpu(data, srgb=True, resize=9).pixels, cv2.COLOR_BGR2GRAY)
    assert not difference(on_cpu(data, srgb=True, resize=9, gray=True).pixels, gray).any()


def in_jpeg_parts(profile):
    parts = [b"\2\2" + profile[100:], b"\1\2" + profile[:100]]
    jpeg = by_opencv(".jpg", BGR)
    return jpeg[:2] + b"".join(segment(0xE2, b"ICC_PROFILE\0" + part) for part in parts) + jpeg[2:]


def in_bmp(profile):
    body = BGR[::-1].tobytes()
    fields = 124, 48, 32, 1, 24, b"DEBM", 124 + len(body), len(profile)
    return (
        struct.pack("<2s8xI", b"BM", 138)
        + struct.pack("<IiiHH40x4s52xII4x", *fields)
        + body
        + profile
    )


def in_gif(profile):
    gif = by_pillow("GIF", BGR, "P")
    parts = [profile[at : at + 255] for at in range(0, len(profile), 255)]
    blocks = b"".join(bytes([len(part)]) + part for part in [*parts, b""])
    at = 13 + (6 << (gif[10] & 7))
    return b"GIF89a" + gif[6:at] + b"\x21\xff\x0bICCRGBG1012" + blocks + gif[at:]


def in_jpeg_2000(profile):
    file = bytearray(by_pillow("JPEG2000", BGR))
    outer, at = file.index(b"jp2h") - 4, file.index(b"colr") - 4
    file[at : at + 15] = struct.pack(">I4sB2x", 11 + len(profile), b"colr", 2) + profile
    file[outer : outer + 4] = (int.from_bytes(file[outer : outer + 4]) + len(profile) - 4).to_bytes(
        4
    )
    return bytes(file)


def in_avif(profile):
    needs_module("PIL.AvifImagePlugin", "pip install --upgrade pillow")
    return by_pillow("AVIF", BGR, icc_profile=profile)


def in_jpeg_xl(profile):
    needs_module("pylibjxl", 'pip install ".[codecs]"')
    import pylibjxl

    return pylibjxl.encode(BGR[..., ::-1].copy(), lossless=True, icc=profile)


@pytest.mark.parametrize(
    "holder",
    ["JPEG", "TIFF", "WEBP", in_jpeg_parts, in_bmp, in_gif, in_jpeg_2000, in_avif, in_jpeg_xl],
)
def test_each_type_of_file(holder):
    assert_converted(holder(P3) if callable(holder) else by_pillow(holder, BGR, icc_profile=P3), P3)


def as_display_p3(heif):
    at = heif.index(b"nclx") + 4
    return heif[:at] + struct.pack(">HH", 12, 13) + heif[at + 4 :]


def test_display_p3_by_its_numbers():
    png = by_opencv(".png", BGR)
    assert_converted(png[:33] + chunk(b"cICP", bytes([12, 13, 0, 1])) + png[33:], P3)
    assert_converted(as_display_p3(avif := in_avif(b"")), P3)
    assert srgb.conversion(avif, read_header(avif)) is None


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_gray_profile(kind):
    data = by_pillow(kind, BGR, "L", icc_profile=GRAY)
    expected = by_little_cms(Image.open(io.BytesIO(data)), GRAY)
    assert difference(on_cpu(data).pixels, expected).mean() > 10
    assert difference(on_cpu(data, srgb=True).pixels, expected).max() <= 1
    assert difference(on_cpu(data, srgb=True, gray=True).pixels, expected[..., 1]).max() <= 1


def test_a_gray_image_with_an_rgb_profile():
    profile = RGB_PROFILES["ProPhoto"]
    assert_converted(by_pillow("JPEG", BGR, "L", icc_profile=profile), profile)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_a_cmyk_profile_on_a_turned_image(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = Image.open(io.BytesIO(by_pillow(kind, BGR, "CMYK")))
    expected = np.rot90(by_little_cms(stored, CMYK), -1).copy()
    data = by_pillow(kind, BGR, "CMYK", icc_profile=CMYK, exif=exif)
    assert difference(on_cpu(data).pixels, expected).mean() > 10
    assert difference(on_cpu(data, srgb=True).pixels, expected).max() <= 1
    gray = cv2.resize(cv2.cvtColor(expected, cv2.COLOR_BGR2GRAY), (9, 9))
    assert difference(on_cpu(data, srgb=True, gray=True, resize=9).pixels, gray).max() <= 1


def test_the_pad_and_the_background_keep_their_colours():
    tinted = lookup(b"RGB ", lambda r, g, b: (20 + 78 * (r + g + b), 138, 128))
    data = by_pillow("PNG", BGR, icc_profile=tinted)
    padded = on_cpu(data, srgb=True, resize=48, fit="pad").pixels
    assert difference(padded[8:40], by_little_cms(BGR, tinted)).max() <= 1
    assert not padded[:8].any()
    image = Image.fromarray(np.dstack([BGR[..., ::-1], np.tri(32, 48, dtype=np.uint8) * 255]))
    image.save(file := io.BytesIO(), "PNG", icc_profile=P3)
    found = on_cpu(file.getvalue(), srgb=True, background="#336699").pixels
    assert tuple(found[0, -1]) == (0x99, 0x66, 0x33)
    assert difference(found[:, :1], by_little_cms(BGR, P3)[:, :1]).max() <= 2


def test_only_a_kept_file_has_its_profile():
    data = by_pillow("JPEG", BGR, icc_profile=P3)
    assert P3 in on_cpu(data, to="webdataset", encode_type="jpg", srgb=True).file
    stored = on_cpu(data, to="webdataset", encode_type="png", srgb=True).file
    assert "icc_profile" not in Image.open(io.BytesIO(stored)).info
    assert np.array_equal(on_cpu(stored).pixels, on_cpu(data, srgb=True).pixels)


@pytest.mark.parametrize(
    "profile",
    [SRGB.tobytes(), P3[:200], b"no profile", GRAY, CMYK, matrix([(0, 0, 0)] * 3, sampled())],
    ids=["sRGB", "cut", "text", "gray", "CMYK", "black"],
)
def test_a_profile_that_is_idle_broken_or_for_other_channels_is_left_out(profile):
    data = by_pillow("JPEG", BGR, icc_profile=profile)
    assert srgb.conversion(data, read_header(data)) is None


def test_damage_to_a_profile_costs_no_image():
    chance, png = random.Random(0), by_opencv(".png", BGR)
    for sound in [*RGB_PROFILES.values(), GRAY, CMYK] * 20:
        profile = bytearray(sound)
        profile[chance.randrange(min(400, len(profile)))] = chance.choice([0, 1, 128, 255])
        mode = {GRAY: "L", CMYK: "CMYK"}.get(sound, "RGB")
        data = by_pillow("JPEG", BGR, mode, icc_profile=bytes(profile))
        assert on_cpu(data, srgb=True).pixels.shape == BGR.shape
    for content in (b"", b"p\0\0no zlib", b"p\0\0" + zlib.compress(P3)[:50]):
        data = png[:33] + chunk(b"iCCP", content) + png[33:]
        assert np.array_equal(on_cpu(data, srgb=True).pixels, BGR)


JPEGS = [by_pillow("JPEG", BGR, icc_profile=each) for each in (b"", P3, RGB_PROFILES["table"])]
JPEGS.append(by_pillow("JPEG", BGR, "L", icc_profile=GRAY))
JOBS = [
    {"srgb": True, **options}
    for options in (
        {},
        {"resize": 16, "fit": "pad"},
        {"resize": 16, "fit": "pad", "resample": "antialias"},
        {"resize": 16, "fit": "crop", "gray": True},
        {"resize": 16, "to": "sframe", "encoded": False},
        {"resize": 16, "encode_type": "jpg", "mean": "mean"},
    )
]


@pytest.mark.parametrize("options", JOBS, ids=str)
def test_the_kernel_gives_the_same_bytes_as_the_libraries(options, monkeypatch):
    found = through(kernel_decoder(), JPEGS, metrics := Metrics(), **options)
    assert metrics.counts.kernel_decoded == len(JPEGS)
    monkeypatch.setattr(library, "load", lambda: None)
    for data, picture in zip(JPEGS, found, strict=True):
        assert np.array_equal(picture.pixels, on_cpu(data, **options).pixels)


@pytest.mark.parametrize("options", JOBS[:-1], ids=str)
@pytest.mark.parametrize("device", DALI_DEVICES)
def test_dali_converts_too(device, options):
    decoder = open_decoder(policy(**options), dali_device(device))
    found = through(decoder, JPEGS, **options)
    for data, picture in zip(JPEGS, found, strict=True):
        assert difference(picture.pixels, on_cpu(data, **options).pixels).mean() < 1
