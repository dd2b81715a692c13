"""Files that are stored without being encoded again lose their private data, and nothing else."""

import io
import random
import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms
from samples import (
    END,
    by_pillow,
    chunk,
    kernel_decoder,
    on_cpu,
    segment,
    through,
    variants,
)
from support import needs_module, photo

from convert import Job, convert_imageset
from convert.catalog import FORMATS
from convert.decode import metadata
from convert.decode.header import read_header
from convert.errors import BadImageError

SECRET = b"PatientName=Doe"
PIXELS = photo(0, 40, 24)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
CLEAN = {
    "jpeg": by_pillow("JPEG", PIXELS),
    "profile": by_pillow("JPEG", PIXELS, icc_profile=PROFILE),
    "adobe": by_pillow("JPEG", PIXELS, keep_rgb=True),
    "progressive": by_pillow("JPEG", PIXELS, progressive=True),
    "restarts": by_pillow("JPEG", PIXELS, restart_marker_blocks=1),
    "png": by_pillow("PNG", PIXELS, icc_profile=PROFILE, dpi=(72, 72)),
    "palette": by_pillow("PNG", PIXELS, "P", transparency=3),
    "webp": by_pillow("WEBP", PIXELS, "RGBA", icc_profile=PROFILE),
    "lossless": by_pillow("WEBP", PIXELS, lossless=True, icc_profile=PROFILE),
    "tiff": by_pillow("TIFF", PIXELS, icc_profile=PROFILE),
    "bmp": by_pillow("BMP", PIXELS, "P"),
    "ppm": by_pillow("PPM", PIXELS),
    "gif": by_pillow("GIF", PIXELS, "P", transparency=3, duration=10),
}


def inserted(data, at, content):
    return data[:at] + content + data[at:]


def exif():
    tags = Image.Exif()
    tags[0x013B] = SECRET.decode()
    return tags


def private_files():
    """Each with the name of the clean file that it must become."""
    found, thumbnail = {}, by_pillow("JPEG", photo(1, 8, 8), comment=SECRET)
    segments = {
        "exif": segment(0xE1, exif().tobytes() + thumbnail),
        "xmp": segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + SECRET),
        "iptc": segment(0xED, b"Photoshop 3.0\0" + SECRET),
        "comment": segment(0xFE, SECRET + END),
        "jfxx": segment(0xE0, b"JFXX\0\x10" + thumbnail),
        "mpf": segment(0xE2, b"MPF\0" + SECRET),
        "unknown": segment(0xEB, SECRET),
    }
    for base in ("jpeg", "profile", "adobe", "progressive", "restarts"):
        jpeg = CLEAN[base]
        for name, content in segments.items():
            for where, at in (("first", 2), ("late", jpeg.rindex(b"\xff\xda")), ("last", -2)):
                found[f"{base}, {name} {where}"] = base, inserted(jpeg, at, content)
        found[f"{base}, second picture"] = base, jpeg + thumbnail
        found[f"{base}, stray bytes"] = base, inserted(jpeg, jpeg.index(b"\xff\xdb"), SECRET)
    jfif = segment(0xE0, CLEAN["jpeg"][6:18] + b"\5\1" + SECRET)
    found["JFIF's thumbnail"] = "jpeg", b"\xff\xd8" + jfif + CLEAN["jpeg"][20:]
    for base in ("png", "palette"):
        for kind in (b"tEXt", b"zTXt", b"iTXt", b"eXIf", b"prVt"):
            for at in (33, -12):
                found[f"{base}, {kind} at {at}"] = (
                    base,
                    inserted(CLEAN[base], at, chunk(kind, SECRET)),
                )
    described = {"icc_profile": PROFILE, "exif": exif(), "xmp": SECRET}
    found["webp"] = "webp", by_pillow("WEBP", PIXELS, "RGBA", **described)
    found["lossless"] = "lossless", by_pillow("WEBP", PIXELS, lossless=True, **described)
    found["ppm"] = "ppm", inserted(CLEAN["ppm"], 3, b"#" + SECRET + b"\n")
    found["gif"] = "gif", by_pillow("GIF", PIXELS, "P", transparency=3, duration=10, comment=SECRET)
    bmp = CLEAN["bmp"]
    (start,) = struct.unpack_from("<I", bmp, 10)
    gap = bmp[:10] + struct.pack("<I", start + len(SECRET)) + inserted(bmp, start, SECRET)[14:]
    found["bmp"] = "bmp", gap
    trailed = {f"{base}, trailer": (base, data + SECRET) for base, data in CLEAN.items()}
    return found | {name: each for name, each in trailed.items() if each[0] != "tiff"}


PRIVATE = private_files()


def strip(data):
    header = read_header(data)
    return metadata.stripped(data, header)


def by_both(data):
    found = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    return np.asarray(Image.open(io.BytesIO(data))).tolist(), found.tolist()


def test_a_clean_file_stays_as_it_is():
    assert {name: strip(data) for name, data in CLEAN.items()} == CLEAN


def test_a_private_file_becomes_the_clean_one():
    assert all(SECRET in data for _, data in PRIVATE.values())
    assert [name for name, (base, data) in PRIVATE.items() if strip(data) != CLEAN[base]] == []


@pytest.mark.parametrize("options", [{}, {"keep_metadata": True}, {"mean": "mean"}])
def test_the_kernel_stores_the_same(options):
    settings = {"to": "sframe", **options}
    files = [data for _, data in PRIVATE.values() if data.startswith(b"\xff\xd8")]
    found = [each.file for each in through(kernel_decoder(), files, **settings)]
    assert found == [on_cpu(data, **settings).file for data in files]
    assert any(SECRET in file for file in found) == ("keep_metadata" in options)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits"])
@pytest.mark.parametrize("mode", ["RGB", "P", "1"])
def test_a_tiff_keeps_its_first_page_and_its_profile(compression, mode):
    tags = {270: SECRET.decode(), 700: SECRET, 278: 5}
    second = Image.frombytes("L", (len(SECRET), 1), SECRET)
    more = {"save_all": True, "append_images": [second], "icc_profile": PROFILE}
    data = by_pillow("TIFF", PIXELS, mode, tiffinfo=tags, compression=compression, **more)
    stored = strip(data + SECRET)
    image = Image.open(io.BytesIO(stored))
    assert (SECRET in stored, image.n_frames, image.info["icc_profile"]) == (False, 1, PROFILE)
    assert (by_both(stored), strip(stored)) == (by_both(data), stored)


def test_every_variant_keeps_its_pixels():
    for name, data in variants().items():
        assert by_both(strip(data)) == by_both(data), name


@pytest.mark.parametrize("to", ["lmdb", "parquet"])
def test_what_cannot_be_stripped_is_encoded_again_without_loss(to):
    text = b"P2\n#" + SECRET + b"\n2 1\n255\n7 200\n"
    tiffs = [{"big_tiff": True}, {"compression": "jpeg"}]
    for data in (text, *(by_pillow("TIFF", PIXELS, description=SECRET, **each) for each in tiffs)):
        name = b"a.pgm" if data is text else b"a.tif"
        found = on_cpu(data, name=name, to=to, encoded=True)
        assert SECRET in data
        assert SECRET not in found.file
        assert np.array_equal(on_cpu(found.file).pixels, on_cpu(data).pixels)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_whatever_happened_to_a_file_it_is_skipped_or_keeps_its_pixels():
    chance, stored = random.Random(0), 0
    files = [data for name, (_, data) in PRIVATE.items() if "," not in name or "ve, exif" in name]
    for data in [*files, *CLEAN.values()] * 25:
        damaged = bytearray(data)
        for _ in range(2):
            at = chance.choice([chance.randrange(120), -chance.randrange(1, 120)])
            damaged[at] = chance.choice([0, 1, 2, 4, 255])
        try:
            before = on_cpu(bytes(damaged)).pixels
            file = on_cpu(bytes(damaged), encoded=True, background="none").file
        except BadImageError:
            continue
        if file == strip(bytes(damaged)):
            assert np.array_equal(on_cpu(file).pixels, before)
            stored += 1
    assert stored > 100


@pytest.mark.exhaustive(after=3)
@pytest.mark.parametrize("to", [to for to, info in FORMATS.items() if info.encodings != ()])
def test_no_format_stores_private_data_unless_it_is_asked_to(tmp_path, to):
    if package := FORMATS[to].package:
        needs_module(package, f"pip install {package}")
    (root := tmp_path / "images").mkdir()
    for number, (base, data) in enumerate(PRIVATE.values()):
        (root / f"{number}.{read_header(CLEAN[base]).kind.lower()}").write_bytes(data)

    def has_secret(source, name, **options):
        job = Job(source, None, tmp_path / name, to=to, encoded=True, workers=1, **options)
        assert convert_imageset(job).written == len(PRIVATE)
        return any(SECRET in f.read_bytes() for f in (tmp_path / name).rglob("*") if f.is_file())

    assert has_secret(root, "kept", keep_metadata=True)
    assert not has_secret(root, "from files", resize=None if "db" in to else (40, 24))
    assert not has_secret(tmp_path / "kept", "from a dataset")
