"""Files that we decode and a loader does not: what is stored of them, and what `verify` says."""

import io
import pickle
import random
import struct
import tarfile

import cv2
import numpy as np
import pytest
from frameworks import in_frameworks
from PIL import Image
from readback import write_lmdb
from samples import (
    by_pillow,
    chunk,
    kernel_decoder,
    on_cpu,
    segment,
    through,
)
from support import Datum, photo
from turi import in_turi

import convert
from convert.decode import loaders
from convert.decode.filetypes import jpeg
from convert.errors import BadImageError
from convert.fields import Annotation, Rect
from convert.formats.record import Image as Stored

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")  # Of damaged metadata.
JPEG, PNG = (by_pillow(kind, photo(0, 40, 24), dpi=(72, 72)) for kind in ("JPEG", "PNG"))
XMP = b'<rdf:Description tiff:Orientation="6"/>'


def exif(*entries):
    rows = b"".join(struct.pack(">HHI4s", *entry) for entry in entries)
    return b"MM\0*" + struct.pack(">IH", 8, len(entries)) + rows + bytes(4)


def jpeg_with(content):
    return JPEG[:2] + content + JPEG[2:]


def png_with(content, at=33):
    return PNG[:at] + content + PNG[at:]


UPRIGHT, SIDEWAYS = (0x112, 3, 1, b"\0\1\0\0"), (0x112, 3, 1, b"\0\6\0\0")
ODD_EXIF = {
    "no TIFF": b"nothing like a TIFF",
    "cut": b"II*\0",
    "a LONG": exif((0x112, 4, 1, b"\0\0\0\6")),
    "two orientations": exif(UPRIGHT, SIDEWAYS),
    "its name twice": b"Exif\0\0" + exif(SIDEWAYS),
}
ODD = {
    "no end marker": JPEG[:-2],
    "stray bytes": jpeg_with(b"\0\0"),
    "two start markers": jpeg_with(b"\xff\xd8"),
    "JPEG, XMP": jpeg_with(segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + XMP)),
    "short JFIF": jpeg_with(segment(0xE0, b"JFIF\0")),
    "short Adobe": jpeg_with(segment(0xEE, b"Adobe")),
    "short profile": jpeg_with(segment(0xE2, b"ICC_PROFILE\0")),
    "short resource": jpeg_with(segment(0xED, b"Photoshop 3.0\08BIM\4\4")),
    **{f"JPEG, {name}": jpeg_with(segment(0xE1, b"Exif\0\0" + e)) for name, e in ODD_EXIF.items()},
    **{f"PNG, {name}": png_with(chunk(b"eXIf", e)) for name, e in ODD_EXIF.items()},
    "PNG, late EXIF": png_with(chunk(b"eXIf", ODD_EXIF["a LONG"]), -12),
    "PNG, XMP": png_with(chunk(b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP)),
    "PNG, wrong last checksum": PNG[:-1] + b"\0",
    "PNG, unknown critical chunk": png_with(chunk(b"ABCD", b"")),
}


def sound(data):
    return PNG if data.startswith(PNG[:8]) else JPEG


def options(data, to, keep_metadata=True):
    kind = "png" if sound(data) is PNG else "jpg"
    return {"to": to, "encode_type": kind, "keep_metadata": keep_metadata}


def is_refused(data, library):
    try:
        Stored(data).check(library, must_be_upright=True)
    except (ValueError, BadImageError):
        return True
    return False


@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize("keep", [False, True])
def test_it_is_mended_without_loss_and_its_boxes_stay(name, keep):
    data, box = ODD[name], Rect("a", 1, 2, 30, 5)
    found = on_cpu(data, annotation=Annotation((box,), None), **options(data, "webdataset", keep))
    image = Image.open(io.BytesIO(found.file))
    assert np.array_equal(image, Image.open(io.BytesIO(sound(data))))
    assert image.getexif().get(0x112, 1) == 1
    assert (found.shape, found.rects) == ((3, 24, 40), (box,))
    assert np.array_equal(on_cpu(data).pixels, on_cpu(sound(data)).pixels)


@pytest.mark.parametrize("name", [name for name, data in ODD.items() if sound(data) is JPEG])
def test_opencv_reads_what_is_stored_for_caffe(name):
    stored = on_cpu(ODD[name], encoded=True, keep_metadata=True).file
    found = cv2.imdecode(np.frombuffer(stored, np.uint8), cv2.IMREAD_UNCHANGED)
    assert np.array_equal(found, on_cpu(JPEG).pixels)
    assert (stored == ODD[name]) == (not is_refused(ODD[name], "OpenCV"))


def test_the_kernel_stores_the_same():
    found = through(kernel_decoder(), ODD.values(), to="webdataset")
    assert [each.file for each in found] == [on_cpu(d, to="webdataset").file for d in ODD.values()]


def test_pillow_is_not_asked_about_ordinary_metadata(monkeypatch):
    data = png_with(chunk(b"eXIf", exif(UPRIGHT)))
    assert on_cpu(data, **options(data, "webdataset")).file == data
    monkeypatch.setattr(loaders, "_pillows_objection", None)
    xmp = segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + XMP.replace(b"6", b"1"))
    data = jpeg_with(segment(0xE1, b"Exif\0\0" + exif(UPRIGHT)) + xmp)
    assert on_cpu(data, **options(data, "webdataset")).file == data


def test_pillow_takes_what_is_stored_whatever_happened_to_the_metadata():
    resolution = (0x11A, 5, 1, b"\0\0\0\x08"), (0x128, 3, 1, b"\0\2\0\0")
    metadata = segment(0xE1, b"Exif\0\0" + exif(UPRIGHT, *resolution))
    chance, mended = random.Random(0), 0
    for _ in range(400):
        data = bytearray(jpeg_with(metadata))
        for _ in range(2):
            data[chance.randrange(2, len(metadata) + 20)] = chance.choice([0, 1, 2, 4, 6, 255])
        try:
            stored = on_cpu(bytes(data), to="webdataset", keep_metadata=True).file
        except BadImageError:
            continue
        (image := Image.open(io.BytesIO(stored))).load()
        assert image.getexif().get(0x112) not in range(2, 9)
        mended += stored != data
    assert mended > 20


TRY_EACH = """
    import pickle
    def fails(read, file):
        try:
            return not np.array_equal(read(file), read(sound[file[:4] == b"\\x89PNG"]))
        except Exception:
            return True
    sound, before, after = pickle.load(open("files", "rb"))
    for library, read in readers.items():
        result[library] = [[fails(read, file) for file in files] for files in (before, after)]
"""


def assert_as_strict(run, readers, to, files, folder, laxer=()):
    """The library fails on none of what we store, and on the sources that `verify` refuses."""
    stored = [
        on_cpu(data, **options(data, to, keep)).file
        for data in files.values()
        for keep in (False, True)
    ]
    (folder / "files").write_bytes(pickle.dumps([(JPEG, PNG), list(files.values()), stored], 2))
    for library, (before, after) in run(readers + TRY_EACH, folder).items():
        failed = {name for name, fails in zip(files, before, strict=True) if fails}
        refused = {name for name, data in files.items() if is_refused(data, library)}
        assert failed <= refused <= failed | set(laxer), library
        assert len(failed) > 2
        assert not any(after), library


def test_real_loaders(tmp_path):
    readers = """
    import datasets, tensorflow as tf, webdataset
    def by_both(file):
        image = np.asarray(datasets.Image().decode_example({"bytes": file, "path": None}))
        assert np.array_equal(image, webdataset.imagehandler("rgb8")("jpg", file))
        return image
    readers = {"Pillow": by_both, "TensorFlow": tf.io.decode_image}"""
    laxer = ("PNG, wrong last checksum", "PNG, unknown critical chunk")  # Pillow overlooks these.
    assert_as_strict(in_frameworks, readers, "webdataset", ODD, tmp_path, laxer)


def test_real_turi(tmp_path):
    readers = """
    def by_turi(file):
        name = "a.png" if file[:4] == b"\\x89PNG" else "a.jpg"
        with open(name, "wb") as copy:
            copy.write(file)
        return tc.Image(name).pixel_data
    readers = {"Turi Create": by_turi}"""
    # A webcam leaves the standard tables out. That file is encoded again, so its pixels change.
    tableless = jpeg.with_only(JPEG, [s for s in jpeg.segments_of(JPEG) if s[0] != 0xC4])
    assert is_refused(tableless, "Turi Create")
    assert not is_refused(on_cpu(tableless, to="sframe").file, "Turi Create")
    assert_as_strict(in_turi, readers, "sframe", ODD, tmp_path)


def test_verify_is_as_strict_as_each_formats_loader(tmp_path):
    files = [JPEG, ODD["no end marker"], ODD["JPEG, no TIFF"], ODD["JPEG, XMP"]]
    (tmp_path / "tars").mkdir()
    with tarfile.open(tmp_path / "tars/000000.tar", "w") as tar:
        for number, data in enumerate(files):
            for ending, content in (("jpg", data), ("cls", b"0")):
                (member := tarfile.TarInfo(f"{number}.{ending}")).size = len(content)
                tar.addfile(member, io.BytesIO(content))
    datums = [Datum(data=data, encoded=True).SerializeToString() for data in files]
    write_lmdb(tmp_path / "db", [(b"%d" % number, datum) for number, datum in enumerate(datums)])
    for name, causes in (("tars", ["no end marker", "Pillow cannot"]), ("db", ["no end marker"])):
        faults = convert.verify(tmp_path / name, decode=True, workers=1).faults
        assert [cause in line for cause, line in zip(causes, faults, strict=True)] == [True] * len(
            causes
        )
