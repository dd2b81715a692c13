"""The CPU decoder beside OpenCV, whose pixels Caffe stores."""

import random
import struct
import subprocess
import sys
import types
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from samples import (
    END,
    by_opencv,
    by_pillow,
    on_cpu,
    segment,
    turned,
    variants,
    with_new_jfif,
    with_stray_bytes,
)
from support import difference, photo

from convert.errors import BadImageError
from convert.formats.record import Image as Stored

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")  # Of damaged metadata.
FILES = variants()
JPEG = FILES["jpeg"]
both_colours = pytest.mark.parametrize("gray", [False, True], ids=["colour", "gray"])


def opencv(data, gray=False):
    flags = cv2.IMREAD_GRAYSCALE if gray else cv2.IMREAD_COLOR
    return np.atleast_3d(cv2.imdecode(np.frombuffer(data, np.uint8), flags))


def pixels_or_none(data, **options):
    try:
        return on_cpu(data, **options).pixels
    except BadImageError:
        return None


@both_colours
@pytest.mark.parametrize("name", FILES)
def test_every_variant_has_opencvs_pixels(name, gray):
    expected = opencv(FILES[name], gray)
    allowed = 1 if name == "jpeg-cmyk" else 0
    assert difference(on_cpu(FILES[name], gray=gray).pixels, expected).max() <= allowed
    resized = on_cpu(FILES[name], gray=gray, resize=(32, 50))
    assert resized.shape == (1 if gray else 3, 50, 32)
    assert difference(resized.pixels, cv2.resize(expected, (32, 50))).max() <= allowed


def test_sixteen_bits_are_scaled_and_not_clipped():
    ramp = np.linspace(0, 65535, 64).astype(np.uint16).reshape(8, 8)
    assert difference(on_cpu(by_opencv(".png", ramp), gray=True).pixels, ramp >> 8).max() <= 1


@both_colours
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_the_image_as_in_opencv(kind, orientation, gray):
    for order in "<>":
        data = turned(kind, photo(0, 40, 24), orientation, order)
        found = on_cpu(data, gray=gray).pixels
        assert found.shape[:2] == ((40, 24) if orientation >= 5 else (24, 40))
        if kind != "WEBP" or not cv2.__version__.startswith("4.11"):  # That one does not turn it.
            assert not difference(found, opencv(data, gray)).any()


@pytest.mark.parametrize("exif", [b"", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\xff\xff"])
def test_broken_exif_leaves_the_pixels_alone(exif):
    data = JPEG[:2] + segment(0xE1, b"Exif\0\0" + exif) + JPEG[2:]
    assert not difference(on_cpu(data).pixels, opencv(JPEG)).any()


@both_colours
def test_each_fit(gray):
    data = turned("JPEG", photo(4, 60, 120), 6)
    whole = opencv(data, gray)  # 120 wide and 60 high.
    small = np.atleast_3d(cv2.resize(whole, (40, 20)))
    expected = {
        "squash": cv2.resize(whole, (40, 40)),
        "crop": cv2.resize(whole[:, 30:90], (40, 40)),
        "pad": np.pad(small, ((10, 10), (0, 0), (0, 0))),
        "shorter": cv2.resize(whole, (80, 40)),
    }
    for fit, pixels in expected.items():
        assert not difference(on_cpu(data, gray=gray, resize=40, fit=fit).pixels, pixels).any()


@both_colours
def test_antialias_is_pillows_bilinear(gray):
    data = by_opencv(".png", np.random.RandomState(0).randint(0, 256, (90, 150, 3), np.uint8))
    middle = Image.fromarray(opencv(data, gray)[:, 30:120].squeeze())
    expected = np.asarray(middle.resize((20, 20), Image.Resampling.BILINEAR))
    found = on_cpu(data, gray=gray, resize=20, fit="crop", resample="antialias").pixels
    assert difference(found, expected).max() <= 1


@pytest.mark.parametrize(("side", "factor"), [(200, 1), (120, 2), (60, 4), (30, 8), (5, 8)])
def test_fast_is_opencvs_reduced_decoding(side, factor):
    data = turned("JPEG", photo(5, 323, 245), 8)
    flags = getattr(cv2, f"IMREAD_REDUCED_COLOR_{factor}", cv2.IMREAD_COLOR)
    expected = cv2.resize(cv2.imdecode(np.frombuffer(data, np.uint8), flags), (side, side))
    assert not difference(on_cpu(data, resize=side, resample="fast").pixels, expected).any()


@pytest.mark.parametrize(("side", "factor"), [(200, 1), (100, 2), (40, 4), (13, 8)])
def test_draft_is_pillows_bilinear_of_the_reduced_decoding(side, factor):
    data = turned("JPEG", np.random.RandomState(0).randint(0, 256, (245, 323, 3), np.uint8), 8)
    flags = getattr(cv2, f"IMREAD_REDUCED_COLOR_{factor}", cv2.IMREAD_COLOR)
    reduced = Image.fromarray(cv2.imdecode(np.frombuffer(data, np.uint8), flags))
    expected = np.asarray(reduced.resize((side, side), Image.Resampling.BILINEAR))
    assert difference(on_cpu(data, resize=side, resample="draft").pixels, expected).max() <= 1


sides = st.tuples(st.integers(1, 90), st.integers(1, 90))


@given(sides, sides, st.sampled_from(["squash", "crop", "pad", "shorter"]), st.integers(1, 8))
def test_resampling_never_changes_the_shape(image, size, fit, orientation):
    data = turned("JPEG", photo(0, *image), orientation)
    size = size[0] // 4 + 1, size[1] // 4 + 1
    (shape,) = {
        on_cpu(data, resize=size, fit=fit, resample=resample).pixels.shape
        for resample in ("linear", "antialias", "draft", "fast")
    }
    if fit == "shorter":
        assert min(shape[1] - size[0], shape[0] - size[1]) == 0
    else:
        assert shape == (size[1], size[0], 3)


HARMLESS = pytest.mark.parametrize("quirk", [bytes, with_stray_bytes, with_new_jfif])


@HARMLESS
def test_a_jpeg_that_lacks_only_its_end_marker_is_kept(quirk):
    assert not difference(on_cpu(quirk(JPEG)[:-2]).pixels, opencv(JPEG)).any()


@HARMLESS
@pytest.mark.parametrize("ending", [b"", END, bytes(4000)], ids=["cut", "closed", "zeros"])
@pytest.mark.parametrize("name", ["jpeg", "jpeg-progressive", "jpeg-restarts", "jpeg-gray"])
def test_a_harmless_quirk_does_not_hide_truncation(name, ending, quirk):
    for options in ({}, {"gray": True}, {"encoded": True}, {"resize": 8, "resample": "fast"}):
        with pytest.raises(BadImageError, match=r"truncated|damaged"):
            on_cpu(quirk(FILES[name])[:-100] + ending, **options)


@HARMLESS
def test_a_jpeg_cut_inside_an_escaped_byte_is_refused(quirk):
    data = quirk(JPEG)
    with pytest.raises(BadImageError, match="truncated"):
        on_cpu(data[: data.rindex(b"\xff\0") + 1])


def test_stray_bytes_do_not_hide_a_hole():
    data = with_stray_bytes(FILES["jpeg-restarts"])
    at = data.index(b"\xff\xd2")
    with pytest.raises(BadImageError, match="damaged"):
        on_cpu(data[: at - 40] + data[at:])


def test_a_progressive_jpeg_cut_between_scans_is_refused():
    data = FILES["jpeg-progressive"]
    with pytest.raises(BadImageError, match="truncated"):
        on_cpu(data[: data.rindex(b"\xff\xc4")])


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=15)
@given(st.data())
def test_a_file_cut_anywhere_is_refused_or_whole(name, draws):
    data = FILES[name]
    lost = draws.draw(st.integers(1, 12) | st.integers(1, len(data)))
    gray = draws.draw(st.booleans())
    found = pixels_or_none(data[:-lost], gray=gray)
    # Where Pillow stands in for OpenCV, it rounds gray another way.
    allowed = 1 if gray and name.startswith(("png", "bmp")) else 0
    assert found is None or difference(found, on_cpu(data, gray=gray).pixels).max() <= allowed


@pytest.mark.parametrize("name", FILES)
def test_corruption_gives_a_record_or_a_reason(name):
    chance, converted = random.Random(name), 0
    for number in range(40):
        # Every eighth file is only followed by noise, which spoils no pixel.
        data = bytearray(FILES[name] + b"\n" * 400 * (number % 8 == 0))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(chance.choice([40, 300, len(data)])) % len(data)
            at = len(data) - 99 if number % 8 == 0 else at
            data[at : at + chance.choice([0, 1, 1, 1, 9])] = chance.randbytes(1)
        gray, resample = chance.random() < 0.5, chance.choice(["linear", "fast"])
        found = pixels_or_none(bytes(data), resize=(9, 7), gray=gray, resample=resample)
        assert found is None or found.shape == (7, 9, 1 if gray else 3)
        converted += found is not None
    assert 5 <= converted < 40


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "the file is empty"),
        (b"<!DOCTYPE html><html>", "it is not an image: it begins with b'<!DOCTYPE"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "it is not an image"),
        (JPEG[:30], "truncated or damaged in its header"),
        (JPEG[: JPEG.index(b"\xff\xc0")] + END, "truncated or damaged in its header"),
        (JPEG[:-200], "the JPEG is truncated"),
        (FILES["png-RGB"][:-200], "the PNG is truncated or damaged"),
    ],
    ids=range(7),
)
def test_reasons(data, reason):
    with pytest.raises(BadImageError, match=reason):
        on_cpu(data)


def _claiming(kind, side):
    if kind == "jpeg":
        at = JPEG.index(b"\xff\xc0") + 5
        return JPEG[:at] + struct.pack(">HH", side, side) + JPEG[at + 4 :]
    if kind == "png":
        png = FILES["png-RGB"]
        chunk = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
        return png[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:]
    if kind == "bmp":
        return FILES["bmp-RGB"][:18] + struct.pack("<II", side, side) + FILES["bmp-RGB"][26:]
    if kind == "gif":
        return FILES["gif"][:6] + struct.pack("<HH", side, side) + FILES["gif"][10:]
    return b"P6 %d %d 255 " % (side, side)


@pytest.mark.parametrize("kind", ["jpeg", "png", "bmp", "gif", "ppm"])
def test_the_pixel_limit_is_judged_from_the_header(kind):
    with pytest.raises(BadImageError, match="60000x60000 pixels, past the limit of 500,000,000"):
        on_cpu(_claiming(kind, 60_000))


@pytest.mark.filterwarnings("error")
def test_pillows_own_limit_neither_applies_nor_is_lifted_for_a_moment(monkeypatch):
    class Watched(types.ModuleType):
        def __setattr__(self, name, value):
            assert name != "MAX_IMAGE_PIXELS"
            super().__setattr__(name, value)

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    Image.__class__ = Watched
    try:
        for data in FILES.values():
            assert on_cpu(data).shape == (3, 45, 61)
            assert Stored(data).rgb().shape[:2] == (45, 61)
    finally:
        Image.__class__ = types.ModuleType


def test_a_caller_that_lets_pillow_load_half_an_image_gets_none_stored(tmp_path):
    (tmp_path / "in/a").mkdir(parents=True)
    (tmp_path / "in/a/whole.bmp").write_bytes(FILES["bmp-RGB"])
    (tmp_path / "in/a/half.bmp").write_bytes(FILES["bmp-RGB"][:4000])
    program = """if True:
        import os
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # With one thread, it forks its workers.
        import convert, PIL.ImageFile
        PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True
        assert convert.convert_imageset(convert.Job("in", None, "out", workers=1)).written == 1
        assert PIL.ImageFile.LOAD_TRUNCATED_IMAGES
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_sliver_that_would_grow_past_the_limit_is_refused():
    with pytest.raises(BadImageError, match="resized, it would have"):
        on_cpu(by_pillow("PNG", photo(0, 9000, 1)), resize=256, fit="shorter")


@pytest.mark.parametrize("at", [-14, -40, 60])
def test_a_png_whose_checksum_fails_is_refused(at):
    data = bytearray(cv2.imencode(".png", photo(0))[1])
    data[at] ^= 1
    assert pixels_or_none(bytes(data)) is None
