"""Files whose samples the libraries misread give the picture that they hold, or a reason.

The small files beside this one are ramps of 32x16 pixels, from black on the left to white.
"""

import io
import random
import struct
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from samples import by_opencv, chunk, on_cpu
from support import difference, needs_module, photo

from convert.errors import BadImageError
from convert.fields import Annotation, Rect
from convert.formats.record import Image as Stored

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")  # Of damaged metadata.
HERE = Path(__file__).parent
RGB = photo(0, 41, 24)
GRAY, OPAQUE = RGB[..., :1], np.full((24, 41, 1), 255, np.uint8)
RAMP = np.tile(np.linspace(0, 255, 32).round().astype(np.uint8), (16, 1))[..., None]
CODECS = 'pip install ".[codecs]"'
PREVIEW = {254: [1]}


def assert_stored_as(data, rgb, within=1):
    """In raw records, and in files as their consumer decodes them."""
    bgr = np.ascontiguousarray(np.broadcast_to(rgb, (*rgb.shape[:2], 3))[..., ::-1], np.uint8)
    gray, small = cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY), cv2.resize(bgr, (9, 7))
    assert difference(on_cpu(data).pixels, bgr).max() <= within
    assert difference(on_cpu(data, gray=True).pixels, gray).max() <= within
    assert difference(on_cpu(data, resize=(9, 7)).pixels, small).max() <= within
    for options in (
        {"encoded": True, "encode_type": ".png"},
        {"to": "webdataset", "encode_type": "png"},
    ):
        file = on_cpu(data, name=b"a.png", **options).file
        found = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)
        assert difference(found, bgr).max() <= within


def assert_skipped(data, reason):
    for options in ({}, {"gray": True, "resize": 8}, {"encoded": True}, {"to": "webdataset"}):
        with pytest.raises(BadImageError, match=reason):
            on_cpu(data, **options)


def netpbm(variant, samples, white):
    height, width, channels = samples.shape
    if variant == 7:
        head = f"P7\nWIDTH {width}\nHEIGHT {height}\nDEPTH {channels}\nMAXVAL {white}\nENDHDR\n"
    else:
        head = f"P{variant}\n# 8 8 255\n{width} {height}\n{white}\n"
    if variant < 4:
        return (head + " ".join(map(str, samples.ravel())) + "\n").encode()
    return head.encode() + samples.astype(">u2" if white > 255 else "u1").tobytes()


@pytest.mark.parametrize("white", [1, 15, 100, 255, 256, 4095, 65535])
def test_white_is_what_a_netpbm_header_says(white):
    for variant, picture in ((2, GRAY), (3, RGB), (5, GRAY), (6, RGB), (7, GRAY), (7, RGB)):
        samples = (picture / 255 * white).round().astype(int)
        data = netpbm(variant, samples, white)
        assert_stored_as(data, (samples * 255 / white).round(), within=2)
        assert_skipped(data[:-40], "truncated")


def test_samples_above_white_are_damage():
    assert_skipped(netpbm(5, GRAY, 15), "samples outside 0 to 15")


def page(file, samples, photometric, more=None, bits=8, layout=""):
    """Appends a page to a TIFF, makes it the first one, and gives its offset."""
    order = "<" if file.startswith(b"II") else ">"
    (height, width, channels), tiled = samples.shape, "tiled" in layout
    samples = (samples / 255 * (2**bits - 1)).round().astype("u2" if bits > 8 else "u1")
    across, down = (16, 16) if tiled else (width, 7)
    if tiled:
        samples = np.pad(samples, ((0, -height % 16), (0, -width % 16), (0, 0)))
    starts, sizes = [], []
    for plane in np.dsplit(samples, channels) if "planar" in layout else [samples]:
        for top, left in ((y, x) for y in range(0, height, down) for x in range(0, width, across)):
            piece = plane[top : top + down, left : left + across]
            if "deflated" in layout:
                piece = np.diff(piece, axis=1, prepend=piece[:, :1] * 0)
            body = piece.astype(piece.dtype.newbyteorder(order)).tobytes()
            if bits % 8:
                rows = piece.reshape(len(piece), -1, 1) >> np.arange(bits)[::-1] & 1
                body = np.packbits(rows.reshape(len(piece), -1), axis=1).tobytes()
            body = zlib.compress(body) if "deflated" in layout else body
            starts, sizes = [*starts, len(file)], [*sizes, len(body)]
            file += body
    tags = {256: [width], 257: [height], 258: [bits] * channels, 262: [photometric]}
    tags |= {277: [channels], 284: [1 + ("planar" in layout)], 259: [1], **(more or {})}
    tags |= {259: [8], 317: [2]} if "deflated" in layout else {}
    tags |= {322: [16], 323: [16], 324: starts, 325: sizes} if tiled else {}
    tags |= {} if tiled else {273: starts, 278: [down], 279: sizes}
    table = struct.pack(order + "H", len(tags))
    for tag, values in sorted(tags.items()):
        field = struct.pack(f"{order}{len(values)}I", *values)
        if len(values) > 1:
            file += field
            field = struct.pack(order + "I", len(file) - len(field))
        table += struct.pack(order + "HHI", tag, 4, len(values)) + field
    offset = len(file)
    file += table + file[4:8]
    file[4:8] = struct.pack(order + "I", offset)
    return offset


def empty(order="<"):
    return bytearray(b"II*\0" if order == "<" else b"MM\0*") + bytes(4)


def tiff(*arguments, order="<", **options):
    page(file := empty(order), *arguments, **options)
    return bytes(file)


PAGES = {
    "gray": ((GRAY, 1), GRAY),
    "white is zero": ((255 - GRAY, 0), GRAY),
    "gray and alpha": ((np.dstack([GRAY, OPAQUE]), 1, {338: [2]}), GRAY),
    "three bands": ((RGB, 1, {338: [0, 0]}), RGB),
    "three bands, undeclared": ((RGB, 1), RGB),
    "three bands and alpha": ((np.dstack([RGB, OPAQUE]), 1, {338: [0, 0, 2]}), RGB),
    "rgb": ((RGB, 2), RGB),
    "rgb and infrared": ((np.dstack([RGB, GRAY]), 2, {338: [0]}), RGB),
    "cmyk": ((np.dstack([255 - RGB, 255 - OPAQUE]), 5), RGB),
}


@pytest.mark.exhaustive(after=9)
@pytest.mark.parametrize("name", PAGES)
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_a_tiff_in_every_layout(name, bits):
    arguments, picture = PAGES[name]
    layouts = ["", "planar", "tiled", "planar tiled"]
    for layout in layouts + [f"{each} deflated" for each in layouts if bits != 12]:
        for order in "<>":
            data = tiff(*arguments, bits=bits, layout=layout, order=order)
            assert_stored_as(data, picture)
            ranged = on_cpu(data, range=(0, 2**bits - 1)).pixels
            assert difference(ranged, on_cpu(data).pixels).max() <= 1


@pytest.mark.parametrize("bands", [2, 4, 13])
def test_other_numbers_of_bands_are_skipped(bands):
    data = tiff(np.dstack([GRAY] * bands), 1, {338: [0] * (bands - 1)})
    assert_skipped(data, f"{bands} channels .* nothing says which are red")


@pytest.mark.parametrize("layout", ["", "tiled", "planar"])
def test_a_tiff_is_not_filled_up_with_black(layout):
    assert_skipped(tiff(RGB, 2, {257: [60]}, layout=layout), "too few strips or tiles")


def test_the_alpha_of_bands_shows_the_background():
    data = tiff(np.dstack([RGB, OPAQUE * 0]), 1, {338: [0, 0, 2]})
    assert (on_cpu(data, background="red").pixels == (0, 0, 255)).all()


@pytest.mark.parametrize("photometric", [1, 2])
def test_boxes_turn_with_a_tiff(photometric):
    boxes = Annotation((Rect("a", 0, 0, 4, 2),), None)
    data = tiff(RGB, photometric, {274: [6]})
    found = on_cpu(data, annotation=boxes, to="sframe", encode_type="png", box_frame="stored")
    assert np.array_equal(Stored(found.file).rgb(), np.rot90(RGB, -1))
    assert found.rects == (Rect("a", 22, 0, 2, 4),)


@pytest.mark.parametrize("below", [False, True], ids=["next", "below"])
@pytest.mark.parametrize("photometric", [1, 2])
def test_a_preview_in_front_is_passed_over(below, photometric):
    offset = page(file := empty(), RGB, photometric)
    if below:
        file[4:8] = bytes(4)
    page(file, RGB[::4, ::4], 2, PREVIEW | ({330: [offset]} if below else {}))
    assert_stored_as(bytes(file), RGB)


def test_a_preview_is_taken_only_if_the_file_never_had_more():
    assert_stored_as(tiff(RGB, 2, PREVIEW), RGB)
    assert_skipped(tiff(RGB, 2, PREVIEW | {330: [99_999]}), "only its preview is left")


def raw_file(photometric, tags):
    offset = page(file := empty(), GRAY, photometric, bits=16)
    file[4:8] = bytes(4)
    page(file, RGB[::4, ::4], 2, tags | {330: [offset]})
    return bytes(file)


def test_a_cameras_raw_file_is_skipped():
    page(canon := empty() + b"CR\2\0" + bytes(4), RGB, 2)
    files = [raw_file(32803, PREVIEW), raw_file(32803, {}), raw_file(34892, PREVIEW)]
    files += [raw_file(1, PREVIEW | {50706: [1]}), tiff(GRAY, 32803, bits=16), bytes(canon)]
    for data in [*files, b"IIRO" + bytes(40), b"\0MRM" + bytes(40)]:
        assert_skipped(data, "a camera's raw file")
    assert np.array_equal(Stored(files[0]).rgb(), RGB[::4, ::4])  # As an older dataset holds it.


def sample(path):
    if module := {".heic": "pi_heif", ".jxl": "pylibjxl"}.get(Path(path).suffix):
        needs_module(module, CODECS)
    return (HERE / path).read_bytes()


@pytest.mark.parametrize(
    ("path", "within"),
    [
        ("heic/gray-10-bits.heic", 2),
        ("heic/gray-video-range.heic", 2),
        ("jxl/animated.jxl", 0),
        ("jxl/sampled-curve.jxl", 12),  # It is lossy, and its curve is near sRGB's.
        ("4-bits.jp2", 9),
    ],
)
def test_a_ramp_runs_from_black_to_white(path, within):
    assert_stored_as(sample(path), RAMP, within)


def test_twelve_bits_in_a_jpeg_xl_of_sixteen():
    assert_skipped(data := sample("jxl/12-bits-in-16.jxl"), "--range LO,HI")
    assert difference(on_cpu(data, range=(0, 4095), gray=True).pixels, RAMP).max() <= 1


def test_either_binding_of_libheif_will_do(monkeypatch):
    data = sample("heic/gray-10-bits.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", sys.modules["pi_heif"])
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    assert_stored_as(data, RAMP, 2)


def avif(samples, **options):
    needs_module("PIL.AvifImagePlugin", "pip install --upgrade pillow")
    Image.fromarray(samples).save(file := io.BytesIO(), "AVIF", quality=100, **options)
    return file.getvalue()


@pytest.mark.parametrize("levels", ["limited", "full"])
def test_gray_avif_in_either_range(levels):
    assert_stored_as(avif(RAMP[..., 0], range=levels, subsampling="4:0:0"), RAMP, 2)


def with_curve(data, number):
    at = data.index(b"nclx") + 6
    return data[:at] + number.to_bytes(2) + data[at + 2 :]


@pytest.mark.parametrize(("number", "name"), [(16, "PQ"), (18, "HLG")])
def test_hdr_is_skipped(number, name):
    png = by_opencv(".png", RGB)
    reason = f"an HDR image in the {name} curve"
    assert_skipped(png[:33] + chunk(b"cICP", bytes([9, number, 0, 1])) + png[33:], reason)
    assert_stored_as(png[:33] + chunk(b"cICP", bytes([1, 13, 0, 1])) + png[33:], RGB[..., ::-1])
    assert_skipped(with_curve(avif(RGB), number), reason)
    assert_skipped(with_curve(sample("heic/gray-10-bits.heic"), number), reason)
    assert_skipped(sample("jxl/pq.jxl"), "an HDR image in the PQ curve")


def test_corruption_gives_a_record_or_a_reason():
    files = [netpbm(variant, GRAY // 3, 300) for variant in (2, 5, 7)]
    files += [tiff(RGB, 1, layout="tiled deflated"), tiff(RGB, 2, bits=12, layout="planar")]
    files += [tiff(RGB, 1), raw_file(2, PREVIEW), avif(RAMP[..., 0], subsampling="4:0:0")]
    files += [sample("jxl/animated.jxl"), sample("4-bits.jp2")]
    chance, converted = random.Random(0), 0
    for sound in files * 60:
        data = bytearray(sound)
        data[chance.randrange(-150, 60)] = chance.choice([0, 1, 2, chance.randrange(256)])
        try:
            options = {"srgb": True, "range": chance.choice([None, (0, 255)])}
            assert on_cpu(bytes(data), resize=(9, 7), **options).pixels.shape == (7, 9, 3)
        except BadImageError:
            continue
        converted += 1
    assert 60 < converted < 60 * len(files)
