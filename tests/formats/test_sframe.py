"""The SFrames that we write, as real Turi Create sees them."""

import io
import json
import struct
import zlib

import cv2
import numpy as np
import pytest
from listing import entries_of, resolved
from PIL import Image
from samples import on_cpu
from support import cli, difference, make_set, manifest, photo, write_list
from turi import in_turi

from convert import Job, convert_imageset
from convert.entries import Row
from convert.formats import checksum
from convert.formats.sframe.reader import SFrameReader
from convert.picture import Picture

CLASSES = ["c0", "c1", "é 猫"]
BOX = {"x": 20.0, "y": 13.0, "width": 20.0, "height": 10.0}
USE = """
    from turicreate.toolkits import _image_feature_extractor
    from turicreate.toolkits.object_detector import object_detector, util

    for name in ["raw", "split/train", "split/val", "odd", "vectors", "boxes", "bare"]:
        frame = tc.SFrame(name)
        columns = {column: list(frame[column]) for column in frame.column_names()}
        np.savez(name + ".npz", *[np.atleast_3d(i.pixel_data) for i in columns.pop("image")])
        result[name] = {"types": [kind.__name__ for kind in frame.column_types()], **columns}
    result["vectors"]["label"] = [list(vector) for vector in result["vectors"]["label"]]

    def pairs(frame):
        return [[row["path"], row["label"], int(row["image"].pixel_data.sum())] for row in frame]
    frame = tc.SFrame("raw")
    first, second = frame.random_split(0.7, seed=1)
    frame[frame["label"] == 1].save("filtered")
    result["used"] = {
        "all": pairs(frame), "parts": [pairs(first), pairs(second)], "slice": pairs(frame[250:350]),
        "filtered": pairs(tc.SFrame("filtered")), "sorted": pairs(frame.sort("path", False)),
    }

    class MeanColour:  # Stands in for the pretrained network, which Turi would download.
        def extract_features(self, frame, feature, **options):
            return tc.SArray([list(i.pixel_data.mean((0, 1))) for i in frame[feature]])
    _image_feature_extractor._create_feature_extractor = lambda name: MeanColour()
    result["classes"] = [
        sorted(tc.image_classifier.create(
            tc.SFrame(name), "label", validation_set=None, verbose=False, max_iterations=2).classes)
        for name in ["raw", "split/train"]
    ]

    frame = tc.SFrame("boxes")
    object_detector._raise_error_if_not_detection_sframe(frame, "image", "annotations", True)
    result["stacked"] = list(util.stack_annotations(frame["annotations"]))
"""


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def interlaced_png(rgb):
    def chunk(kind, data):
        return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))

    passes = zip((0, 0, 4, 0, 2, 0, 1), (0, 4, 0, 2, 0, 1, 0), (8, 8, 8, 4, 4, 2, 2), strict=True)
    rows = [row for y, x, step in passes for row in rgb[y::step, x :: step // 2 if y else step]]
    head = struct.pack(">II5B", rgb.shape[1], rgb.shape[0], 8, 2, 0, 0, 1)
    body = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", body) + chunk(b"IEND", b"")


def odd_files():
    """Those that Turi decodes as they are, and those that it does not."""
    image = Image.fromarray(photo(1)[..., ::-1])
    kept = {
        "plain.jpg": saved(image, "JPEG", subsampling=0),
        "progressive.jpg": saved(image, "JPEG", subsampling=0, progressive=True),
        "gray.jpg": saved(image.convert("L"), "JPEG"),
        "png named.jpg": saved(image, "PNG"),
        "alpha.png": saved(image.convert("RGBA"), "PNG"),
        "palette.png": saved(image.convert("P"), "PNG"),
        "one bit.png": saved(image.convert("1"), "PNG"),
        "deep.png": cv2.imencode(".png", photo(1).astype(np.uint16) * 257)[1].tobytes(),
    }
    changed = {
        "cmyk.jpg": saved(image.convert("CMYK"), "JPEG"),
        "turned.jpg": saved(image, "JPEG", exif=turned(6)),
        "turned.png": saved(image, "PNG", exif=turned(3)),
        "gray alpha.png": saved(image.convert("LA"), "PNG"),
        "transparent.png": saved(image.convert("P"), "PNG", transparency=0),
        "interlaced.png": interlaced_png(np.asarray(image)),
        "other.bmp": saved(image, "BMP"),
        "other.webp": saved(image, "WEBP"),
        "other.tif": saved(image, "TIFF"),
    }
    return kept, changed


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """One folder of frames, as Turi takes seconds to start."""
    folder = tmp_path_factory.mktemp("frames")
    images = make_set(folder, 30, "png", (20, 14))

    def run(source, name, root=images.root, **options):
        options |= {"to": "sframe", "shuffle": False, "workers": 1}
        convert_imageset(Job(root, source, folder / name, **options))

    names = [*images.names * 20, *["missing.png"] * 300]
    write_list(folder / "long.txt", names, [*images.labels * 20, *[0] * 300])
    run(folder / "long.txt", "raw", encoded=False, shards=3, max_skipped=300)
    (folder / "vectors.txt").write_text("c0/00000.png 1 -0.1\nc1/00001.png 1e30 3\n")
    run(folder / "vectors.txt", "vectors", multi_label=True, gray=True, encoded=False)
    (folder / "bare.txt").write_text("c0/00000.png\n")
    run(folder / "bare.txt", "bare", resize=(10, 7), encode_type="jpg")

    rows = [f"{name},{CLASSES[i % 3]}\n" for i, name in enumerate(images.names)]
    (folder / "named.csv").write_text("path,label\n" + "".join(rows))
    words = "--to sframe --split train=0.8,val=0.2 --nosplit-stable --shards 2 --workers 1"
    words += " --resize 8 --fit squash --resample linear"
    cli("imageset", images.root, folder / "named.csv", folder / "split", *words.split())

    coco = {
        "images": [{"id": i, "file_name": images.names[i]} for i in range(3)],
        "categories": [{"id": 5, "name": CLASSES[2]}],
        "annotations": [
            {"id": 1, "image_id": 0, "category_id": 5, "bbox": [5, 4, 10, 5]},
            {"id": 2, "image_id": 2, "category_id": 5, "bbox": [15, 0, 10, 7]},
            {"id": 3, "image_id": 2, "category_id": 5, "bbox": [30, 0, 10, 7]},
        ],
    }
    (folder / "coco.json").write_text(json.dumps(coco))
    run(folder / "coco.json", "boxes", resize=(40, 28))

    (folder / "files").mkdir()
    kept, changed = odd_files()
    for name, data in (kept | changed).items():
        (folder / "files" / name).write_bytes(data)
    write_list(folder / "odd.txt", kept | changed, range(len(kept | changed)))
    run(folder / "odd.txt", "odd", folder / "files")
    return folder, images


@pytest.fixture(scope="module")
def turi(made):
    return in_turi(USE, made[0])


def turi_pixels(folder, name):
    with np.load(folder / f"{name}.npz") as arrays:
        return list(arrays.values())


def test_raw_pixels_and_numbers_in_segments_of_which_one_is_empty(made, turi):
    folder, images = made
    assert [shard["written"] for shard in manifest(folder / "raw")["shards"]] == [300, 300, 0]
    rows = {"path": images.names * 20, "label": images.labels * 20}
    assert turi["raw"] == {"types": ["Image", "str", "int"], **rows}
    expected = [photo(i % 30, 20, 14)[..., ::-1] for i in range(30)] * 20
    assert np.array_equal(turi_pixels(folder, "raw"), expected)


def test_splitting_slicing_filtering_sorting_and_saving(turi):
    used = turi["used"]
    assert all(used["parts"])
    assert sorted(used["parts"][0] + used["parts"][1]) == sorted(used["all"])
    assert used["slice"] == used["all"][250:350]
    assert used["filtered"] == [row for row in used["all"] if row[1] == 1]
    assert used["sorted"] == sorted(used["all"], reverse=True)


def test_each_split_is_a_frame_with_class_names(made, turi):
    folder, images = made
    train, val = turi["split/train"], turi["split/val"]
    assert train["types"] == ["Image", "str", "str"]
    assert sorted(val["label"]) == sorted(CLASSES * 2)
    assert sorted(train["path"] + val["path"]) == sorted(images.names)
    for path, label, pixels in zip(
        val["path"], val["label"], turi_pixels(folder, "split/val"), strict=True
    ):
        assert label == CLASSES[images.names.index(path) % 3]
        source = cv2.imread(str(images.root / path))
        assert np.array_equal(pixels[..., ::-1], cv2.resize(source, (8, 8)))
    assert (folder / "split/labels.txt").read_text().splitlines() == CLASSES
    assert manifest(folder / "split")["classes"] == CLASSES


def test_the_classifier_fits(turi):
    assert turi["classes"] == [[0, 1, 2], CLASSES]


def test_the_detector_accepts_the_boxes(made, turi):
    assert turi["boxes"]["types"] == ["Image", "str", "list", "int"]
    first, second, third = turi["boxes"]["annotations"]
    assert first == [{"label": CLASSES[2], "type": "rectangle", "coordinates": BOX}]
    assert second == []
    assert [box["coordinates"] for box in third] == [{"x": 35, "y": 7, "width": 10, "height": 14}]
    assert [(box["row_id"], box["x"]) for box in turi["stacked"]] == [(0, 20), (2, 35)]
    counts = manifest(made[0] / "boxes")["boxes"]
    assert counts == {"clipped": 1, "dropped": 1, "rescaled": 0}


def test_several_labels_are_an_array_and_none_are_no_column(made, turi):
    assert turi["vectors"]["label"] == [[1, -0.1], [1e30, 3]]
    gray = cv2.imread(str(made[1].root / "c0/00000.png"), cv2.IMREAD_GRAYSCALE)
    assert not difference(turi_pixels(made[0], "vectors")[0], gray).any()
    assert turi["bare"] == {"types": ["Image", "str"], "path": ["c0/00000.png"]}
    assert turi_pixels(made[0], "bare")[0].shape == (7, 10, 3)


def test_files_are_untouched_exactly_where_turi_decodes_them(made):
    frame, (kept, changed) = SFrameReader(made[0] / "odd"), odd_files()
    stored = {frame.value("path", i): frame.value("image", i).data for i in range(len(frame))}
    assert list(stored) == [*kept, *changed]
    assert {name for name, data in (kept | changed).items() if stored[name] == data} == set(kept)


def test_turi_sees_the_right_picture_in_every_kind_of_file(made, turi):
    for name, pixels in zip(turi["odd"]["path"], turi_pixels(made[0], "odd"), strict=True):
        rgb = cv2.imread(str(made[0] / "files" / name), cv2.IMREAD_COLOR_RGB)
        if name == "transparent.png":
            rgb[np.asarray(Image.open(made[0] / "files" / name)) == 0] = 255
        error = difference(np.broadcast_to(pixels[..., :3], rgb.shape), rgb)
        lossy = name in ("cmyk.jpg", "turned.jpg")
        assert error.mean() < 4 if lossy else error.max() <= 1, name


def test_the_checksums_cover_every_file_of_the_frames(made):
    out = made[0] / "split"
    content = manifest(out)
    recorded = {f"{s['path']}/{s['file']}": s["checksum"] for s in content["shards"]}
    found = {
        str(p.relative_to(out)): checksum.to_text(checksum.of_file(p)) for p in out.glob("*/*")
    }
    assert found == recorded | content["index_files"]


@pytest.mark.parametrize(
    ("name", "options", "untouched"),
    [
        ("plain.jpg", {"resize": (64, 48)}, True),
        ("plain.jpg", {"resize": (48, 64)}, False),
        ("plain.jpg", {"encode_type": "jpeg"}, True),
        ("plain.jpg", {"encode_type": "png"}, False),
        ("plain.jpg", {"quality": 80}, False),
        ("plain.jpg", {"gray": True}, False),
        ("gray.jpg", {"gray": True}, True),
        ("gray.jpg", {"resize": (64, 48)}, False),
        ("alpha.png", {"mean": "mean"}, False),
    ],
)
def test_a_file_is_kept_only_if_it_is_what_was_asked_for(name, options, untouched):
    data = odd_files()[0][name]
    picture = on_cpu(data, name=name.encode(), to="sframe", **options)
    assert (picture.file == data) == untouched
    assert picture.shape[0] == (1 if "gray" in options else 3)


@pytest.mark.parametrize("to", ["sframe", "nntrainer"])
def test_pixels_may_lie_in_memory_in_any_order(to):
    def record(pixels):
        memory = bytearray()

        def allocate(size):
            memory.extend(b"\xff" * size)
            return memoryview(memory)

        kind, schema, *_ = resolved(entries_of("a", [0]), to=to, encoded=False).settings
        sample = {"image": Picture((3, 48, 64), pixels), "label": 0}
        kind.serialize(schema, Row(0, b"a", 1, (0,)), sample, allocate)
        return memory

    bgr = photo(0)
    planar = bgr.transpose(2, 0, 1).copy().transpose(1, 2, 0)
    rgb, wider = bgr[..., ::-1].copy()[..., ::-1], np.hstack([bgr, bgr])[:, :64]
    assert record(bgr) == record(planar) == record(rgb) == record(wider)
