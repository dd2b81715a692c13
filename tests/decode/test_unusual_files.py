"""Files that are sound but unusual give the right pixels, or the true reason."""

import io
import random
import struct
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from samples import by_opencv, chunk, on_cpu, policy, through, turned
from support import difference, needs_module, photo

from convert import Job
from convert.decode.filetypes import png
from convert.errors import BadImageError, UsageError
from convert.system.gpu import Device
from convert.workers.worker import open_decoder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")  # Of damaged metadata.
BGR = photo(0, 40, 24)
RGB, GRAY = BGR[..., ::-1].copy(), BGR[..., 0].copy()
ALPHA = np.tile(np.linspace(0, 255, 40).astype(np.uint8), (24, 1))
PNG = by_opencv(".png", BGR)
# Both are 32x16, red on the left and blue on the right. One is to be turned clockwise, and the
# other's lower half is transparent.
HEIC = {path.stem: path.read_bytes() for path in Path(__file__).with_name("heic").iterdir()}
CODECS = 'pip install ".[codecs]"'


def reason(data, **options):
    with pytest.raises(BadImageError) as caught:
        on_cpu(data, **options)
    return str(caught.value)


def saved(kind, samples, **options):
    image = samples if isinstance(samples, Image.Image) else Image.fromarray(samples)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tiff(samples, order="<", big=False, compression=1):
    """In layouts that Pillow does not write."""
    height, width, channels = (samples := np.atleast_3d(samples)).shape
    body = samples.astype(samples.dtype.newbyteorder(order)).tobytes()
    start, number = 16 if big else 8, "uif".index(samples.dtype.kind) + 1
    tags = {256: width, 257: height, 258: 8 * samples.itemsize, 259: compression}
    tags |= {262: 2 if channels == 3 else 1, 273: start, 277: channels, 279: len(body), 339: number}
    head = ("HHHQ", 43, 8, 0) if big else ("HI", 42)
    entries = [
        struct.pack(order + ("HHQH6x" if big else "HHIH2x"), t, 3, 1, v) for t, v in tags.items()
    ]
    return b"".join(
        [
            b"II" if order == "<" else b"MM",
            struct.pack(order + head[0], *head[1:], start + len(body)),
            body,
            struct.pack(order + ("Q" if big else "H"), len(tags)),
            *entries,
            bytes(8),
        ]
    )


def pam(samples, kind):
    fields = f"WIDTH 40\nHEIGHT 24\nDEPTH {samples.shape[2]}\nMAXVAL 255\nTUPLTYPE {kind}"
    return f"P7\n{fields}\nENDHDR\n".encode() + samples.tobytes()


def jpeg_xl(samples):
    needs_module("pylibjxl", CODECS)
    import pylibjxl

    return pylibjxl.encode(samples, lossless=True)


def test_heic_is_upright_and_in_bgr_order():
    needs_module("pi_heif", CODECS)
    found = on_cpu(HEIC["turned"]).pixels
    assert found.shape == (32, 16, 3)
    assert difference(found[[4, 28], 8], [(0, 0, 255), (255, 0, 0)]).max() < 8
    assert on_cpu(HEIC["turned"], gray=True, resize=9).shape == (1, 9, 9)
    assert on_cpu(HEIC["turned"], to="sframe").file.startswith(b"\xff\xd8")
    found = on_cpu(HEIC["alpha"], background="lime").pixels
    assert difference(found[[2, 13], 4], [(0, 0, 255), (0, 255, 0)]).max() < 8
    assert "the HEIC is truncated or damaged" in reason(HEIC["turned"][:-40])


def test_jpeg_xl_gives_its_exact_pixels():
    assert np.array_equal(on_cpu(jpeg_xl(RGB)).pixels, BGR)
    assert np.array_equal(on_cpu(jpeg_xl(GRAY), gray=True).pixels[..., 0], GRAY)
    assert np.array_equal(on_cpu(jpeg_xl(GRAY)).pixels, np.dstack([GRAY] * 3))
    assert "the JPEG XL is truncated or damaged" in reason(jpeg_xl(RGB)[:-40])


@pytest.mark.parametrize(
    ("data", "module", "name"),
    [(HEIC["turned"], "pi_heif", "HEIC"), (b"\xff\x0a" + bytes(30), "pylibjxl", "JPEG XL")],
    ids=["heic", "jxl"],
)
def test_without_the_extra_the_reason_has_the_command(data, module, name, monkeypatch):
    for each in (module, "pillow_heif"):
        monkeypatch.setitem(sys.modules, each, None)
    assert f"it is a {name} image" in reason(data)
    assert f"pip install {module.replace('_', '-')}" in reason(data)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_avif_is_turned_upright(orientation):
    data = turned("AVIF", BGR, orientation)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))[..., ::-1]
    assert difference(on_cpu(data).pixels, expected).mean() < 2


def transparent_files():
    rgba, key = np.dstack([RGB, ALPHA]), int(GRAY[0, 0])
    gray = np.dstack([GRAY] * 3)
    keyed = np.dstack([gray, (key != GRAY) * 255])
    palette = Image.fromarray(GRAY).convert("P")
    return {
        "png": (saved("PNG", rgba), rgba),
        "png-16": (by_opencv(".png", np.dstack([BGR, ALPHA]).astype(np.uint16) * 257), rgba),
        "png-gray": (saved("PNG", np.dstack([GRAY, ALPHA])), np.dstack([gray, ALPHA])),
        "png-gray-key": (saved("PNG", GRAY, transparency=key), keyed),
        "png-16-key": (saved("PNG", GRAY.astype(np.uint16) * 257, transparency=key * 257), keyed),
        "png-colour-key": (saved("PNG", gray, transparency=(key,) * 3), keyed),
        "png-palette": (saved("PNG", palette, transparency=key), keyed),
        "gif": (saved("GIF", palette, transparency=key), keyed),
        "tiff": (saved("TIFF", rgba), rgba),
        "webp": (saved("WEBP", rgba, lossless=True), rgba),
        "jpeg-2000": (saved("JPEG2000", rgba), rgba),
        "pam": (pam(rgba, "RGB_ALPHA"), rgba),
    }


def on_colour(rgba, colour):
    image = Image.fromarray(rgba.astype(np.uint8))
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, colour), image))[
        ..., 2::-1
    ]


@pytest.mark.parametrize("name", transparent_files())
def test_transparency_shows_the_background(name):
    data, rgba = transparent_files()[name]
    expected = on_colour(rgba, "#336699")
    assert difference(on_cpu(data, background="#336699").pixels, expected).max() <= 1
    gray = on_cpu(data, background="#336699", gray=True).pixels
    assert difference(gray, cv2.cvtColor(expected, cv2.COLOR_BGR2GRAY)).max() <= 1
    if name != "pam":
        by_caffe = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
        assert np.array_equal(on_cpu(data).pixels, by_caffe)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_a_blended_image_is_turned_once(kind):
    exif, rgba = Image.Exif(), np.dstack([RGB, ALPHA])
    exif[0x0112] = 6
    found = on_cpu(saved(kind, rgba, exif=exif, lossless=True), background="red").pixels
    assert difference(found, np.rot90(on_colour(rgba, "red"), -1)).max() <= 1


def test_alpha_that_hides_nothing_changes_nothing():
    data = saved("PNG", np.dstack([RGB, np.full_like(ALPHA, 255)]))
    assert np.array_equal(on_cpu(data, background="red").pixels, BGR)
    for to in ("lmdb", "sframe"):
        assert on_cpu(data, to=to, encoded=True, background="red").file == data


@pytest.mark.parametrize("to", ["lmdb", "sframe"])
def test_a_file_is_not_kept_if_the_background_would_change_it(to):
    for name in ("png", "png-gray-key"):
        data, rgba = transparent_files()[name]
        assert on_cpu(data, to=to, encoded=True).file == data
        stored = on_cpu(data, to=to, encoded=True, background="white").file
        assert stored != data
        assert difference(on_cpu(stored).pixels, on_colour(rgba, "white")).mean() < 5
    assert on_cpu(PNG, to=to, encoded=True, background="white").file == PNG


@pytest.mark.parametrize("colour", ["whit", "#12345", "#ffffff80", "rgb(300,0,0)", "255"])
def test_a_bad_colour_is_refused(colour):
    with pytest.raises(UsageError, match="--background is"):
        Job("root", None, "out", background=colour)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (tiff(np.dstack([RGB, RGB, GRAY])), "a TIFF with 7 channels"),
        (tiff(RGB, compression=34712), "compressed as JPEG 2000"),
        (by_opencv(".jpg", BGR).replace(b"\xc0\0\x11\x08", b"\xc1\0\x11\x0c"), "12-bit samples"),
        (b"8BPS" + bytes(40), "a Photoshop image"),
        (b'<?xml version="1.0"?>\n<!-- A ring -->\n<svg>', "an SVG drawing"),
        (b"RIFF\0\0\0\0AVI LIST", "not an image, but a video"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_reason_says_what_the_file_is(data, said):
    assert said in reason(data)
    assert reason(data, encoded=True) == reason(data)


FRACTIONS = RGB / np.float32(255)
# Each file, its range, and the picture in it.
DEEP = {
    "png": (by_opencv(".png", TWELVE_BITS := (BGR / 255 * 4095).astype(np.uint16)), "0,4095", BGR),
    "gray png": (by_opencv(".png", TWELVE_BITS[..., 0]), "0,4095", GRAY),
    "tiff": (by_opencv(".tif", TWELVE_BITS), "0,4095", BGR),
    "ppm": (by_opencv(".ppm", TWELVE_BITS), "0,4095", BGR),
    "jpeg 2000": (saved("JPEG2000", TWELVE_BITS[..., 0].copy()), "0,4095", GRAY),
    "8 bits in 16": (by_opencv(".png", BGR.astype(np.uint16)), "0,255", BGR),
    "ct": (tiff(ALPHA.astype(np.int16) * 8 - 1024, ">"), "-1024,1016", ALPHA),
    "signed bytes": (tiff((ALPHA - np.int16(128)).astype(np.int8)), "-128,127", ALPHA),
    "signed jpeg 2000": (saved("JPEG2000", ALPHA ^ 128, signed=True), "-128,127", ALPHA),
    "int32": (tiff(GRAY.astype(np.int32)), "0,255", GRAY),
    "uint32": (tiff(ALPHA.astype(np.uint32) * 0x01010101), "0,4294967295", ALPHA),
    "float16": (tiff(FRACTIONS.astype(np.float16)), "0,1", BGR),
    "float32": (tiff(FRACTIONS), "0,1", BGR),
    "float64": (tiff(RGB / 255, big=True), "0,1", BGR),
    "predictor": (
        saved("TIFF", FRACTIONS[..., 2].copy(), compression="tiff_lzw", tiffinfo={317: 3}),
        "0,1",
        GRAY,
    ),
    "no data": (tiff(np.where(ALPHA, GRAY, np.nan).astype("f4")), "0,255", GRAY * (ALPHA > 0)),
    "gray pfm": (by_opencv(".pfm", FRACTIONS[..., 2].copy()), "0,1", GRAY),
    "pfm": (by_opencv(".pfm", BGR / np.float32(255)), "0,1", BGR),
    "radiance": (by_opencv(".hdr", BGR / np.float32(256)), "0,1", BGR),
}


@pytest.mark.parametrize("name", DEEP)
def test_samples_without_a_white_are_skipped_and_a_range_shows_them(name):
    data, span, picture = DEEP[name]
    assert "--range LO,HI" in reason(data)
    for options in ({"encoded": True}, {"to": "parquet"}, {"gray": True, "resize": 8}):
        assert reason(data, **options) == reason(data)
    options = {"range": tuple(map(float, span.split(","))), "gray": picture.ndim == 2}
    assert difference(on_cpu(data, **options).pixels, picture).max() <= 1 + 2 * (name == "radiance")
    stored = on_cpu(data, to="parquet", encode_type="png", **options).file
    assert np.array_equal(on_cpu(stored, **options).pixels, on_cpu(data, **options).pixels)


@pytest.mark.parametrize("options", [{}, {"encoded": True}, {"gray": True}], ids=str)
def test_one_pixel_never_decides(options):
    hot, black = TWELVE_BITS.copy(), np.zeros_like(TWELVE_BITS)
    hot[3, 3], black[3, 3] = 65535, 100
    assert "to 4095, but for 1 of its pixels" in reason(by_opencv(".png", hot), **options)
    spiked = FRACTIONS.copy()
    spiked[3, 3], spiked[4, 4] = 1000, -9999
    assert "from -9999 to 1000." in reason(tiff(spiked), **options)
    mask = np.pad(np.full((2, 2), 65535, np.uint16), 50)
    for samples in (black, mask, TWELVE_BITS * 2):
        assert on_cpu(by_opencv(".png", samples), **options).shape[1:] == samples.shape[:2]


def test_a_range_clips_and_leaves_alpha_orientation_and_8_bit_images_alone():
    data = by_opencv(".png", np.dstack([TWELVE_BITS, ALPHA * np.uint16(257)]))
    assert "--range LO,HI" in reason(data, background="white")
    exif = chunk(b"eXIf", b"MM\0*" + struct.pack(">IHHHIH6x", 8, 1, 0x0112, 3, 1, 6))
    found = on_cpu(data[:33] + exif + data[33:], range=(1024, 3072), background="red").pixels
    rgb = np.interp(TWELVE_BITS[..., ::-1], (1024, 3072), (0, 255)).round()
    assert difference(found, np.rot90(on_colour(np.dstack([rgb, ALPHA]), "red"), -1)).max() <= 1
    assert np.array_equal(on_cpu(PNG, range=(0, 4095)).pixels, BGR)
    assert on_cpu(PNG, encoded=True, range=(0, 4095)).file == PNG


def test_a_range_is_in_the_values_of_a_file_that_gives_its_depth():
    needs_module("pi_heif", CODECS)
    pgm = b"P5 2 1 1023\n" + struct.pack(">HH", 100, 1000)
    assert on_cpu(pgm, gray=True, range=(0, 510)).pixels.ravel().tolist() == [50, 255]
    ramp = on_cpu(HEIC["gray-10-bits"]).pixels
    assert difference(on_cpu(HEIC["gray-10-bits"], range=(0, 2046)).pixels, ramp // 2).max() <= 1


ONLY_OPENCV = {
    "big-endian BigTIFF": tiff(RGB, ">", big=True),
    "Sun raster": by_opencv(".ras", BGR),
    "PAM": pam(RGB, "RGB"),
}


@pytest.mark.parametrize("name", ONLY_OPENCV)
def test_what_caffe_converts_is_converted(name):
    assert np.array_equal(on_cpu(ONLY_OPENCV[name]).pixels, BGR)
    assert on_cpu(ONLY_OPENCV[name], gray=True).pixels.shape == (24, 40, 1)
    assert "truncated" in reason(ONLY_OPENCV[name][:-300])


ODD_CHUNKS = {
    "long text": lambda: chunk(b"zTXt", b"k\0\0" + zlib.compress(bytes(2 << 20))),
    "long XMP": lambda: chunk(b"iTXt", XMP + zlib.compress(b" " * (2 << 20))),
    "long profile": lambda: chunk(b"iCCP", b"p\0\0" + zlib.compress(bytes(2 << 20))),
    "wrong checksum": lambda: chunk(b"tEXt", b"k\0v", spoil=1),
    "short resolution": lambda: chunk(b"pHYs", b"\0"),
    "short gamma": lambda: chunk(b"gAMA", b"\0"),
    "huge private chunk": lambda: chunk(b"prVt", bytes(9 << 20), spoil=1),
}
XMP = b"XML:com.adobe.xmp\0\1\0\0\0"


@pytest.mark.parametrize("at", [33, -12], ids=["before", "after"])
@pytest.mark.parametrize("name", ODD_CHUNKS)
def test_odd_metadata_does_not_cost_a_png(name, at):
    data = PNG[:at] + ODD_CHUNKS[name]() + PNG[at:]
    assert np.array_equal(on_cpu(data).pixels, BGR)
    assert np.array_equal(on_cpu(data, gray=True).pixels, on_cpu(PNG, gray=True).pixels)
    assert (on_cpu(data, encoded=True, keep_metadata=True).file == data) is True
    assert np.array_equal(Image.open(io.BytesIO(on_cpu(data, to="sframe").file)), RGB)


def test_a_png_with_ordinary_metadata_is_kept_without_being_decoded():
    data = PNG[:33] + chunk(b"tEXt", b"k\0v") + PNG[33:]
    assert png.is_plainly_sound(data)
    assert on_cpu(data, to="sframe").file == PNG


def test_a_png_that_passes_the_check_decodes():
    chance, passed = random.Random(0), 0
    lines = b"".join(b"\0" + line.tobytes() for line in RGB[:, :3])
    head = png.SIGNATURE + chunk(b"IHDR", struct.pack(">IIBB3x", 3, 24, 8, 2))
    for _ in range(300):
        changed, at = bytearray(lines), chance.randrange(len(lines))
        changed[at : at + chance.choice([0, 1, 1, 1, 2])] = chance.randbytes(1)
        stream = zlib.compress(changed)[: chance.choice([None, None, -1, -9])]
        data = head + chunk(b"IDAT", stream, chance.random() < 0.1) + chunk(b"IEND", b"")
        if png.is_plainly_sound(data):
            passed += 1
            Image.open(io.BytesIO(data)).load()
            assert cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR) is not None
    assert 30 < passed < 150


def test_corruption_of_an_unusual_file_gives_a_record_or_a_reason():
    files = [*ONLY_OPENCV.values(), *HEIC.values(), tiff(GRAY.astype(np.float32))]
    files += [data for data, _ in transparent_files().values()]
    chance, converted = random.Random(0), 0
    for sound in files * 25:
        data = bytearray(sound)
        data[chance.randrange(-130, 130)] = chance.randrange(256)
        options = {"gray": chance.random() < 0.3, "background": chance.choice([None, "red"])}
        options |= {"srgb": True, "range": chance.choice([None, (0, 255)])}
        try:
            shape = on_cpu(bytes(data), resize=(9, 7), **options).pixels.shape
        except BadImageError:
            continue
        assert shape == (7, 9, 1 if options["gray"] else 3)
        converted += 1
    assert 25 < converted < 25 * len(files)


@pytest.mark.parametrize("fit", ["squash", "crop", "pad", "shorter"])
@pytest.mark.parametrize("side", [5, 7], ids=["height", "width"])
def test_a_jpeg_with_a_side_of_0_is_skipped(fit, side):
    data = by_opencv(".jpg", photo(0))
    at = data.index(b"\xff\xc0") + side
    decoder = open_decoder(policy(), Device("cpu"))
    (result,) = through(decoder, [data[:at] + bytes(2) + data[at + 2 :]], resize=8, fit=fit)
    assert "damaged in its header" in str(result)
