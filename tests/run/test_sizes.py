"""Aspect buckets, fitting the long side, filters by size, stored sizes, and WebP."""

import csv
import json
import tarfile

import numpy as np
import pytest
from frameworks import in_frameworks
from hypothesis import given
from hypothesis import strategies as st
from support import cli, manifest, needs_module, photo
from whole import THREE, by_name, jpeg, mask, run, samples, saved, write

import convert
from convert import ConvertError, Job
from convert.decode import buckets
from convert.errors import DroppedError

SIZES = {"wide": (400, 200), "tall": (150, 330), "square": (300, 300), "small": (56, 40)}
FIELDS = ("width", "height", "original_width", "original_height")


@pytest.fixture
def photos(tmp_path):
    files = {f"{name}.jpg": jpeg(n, *size) for n, (name, size) in enumerate(SIZES.items())}
    return write(tmp_path / "in", files)


def sizes_of(out):
    return {name[:-4]: image.shape[1::-1] for name, image in by_name(out, "image").items()}


def dropped_rows(out):
    with open(out / "dropped.tsv", newline="") as file:
        return {row["name"]: row["reason"] for row in csv.DictReader(file, dialect="excel-tab")}


def test_the_buckets_of_512_are_kohyas_seventeen():
    tall = [(256, 832), (256, 896), (256, 960), (256, 1024), (320, 704), (320, 768), (384, 640)]
    wanted = {(512, 512), *tall, (448, 576), (576, 448), *(size[::-1] for size in tall)}
    assert buckets.usual_sides((512, 512), 64) == (256, 1024)
    assert buckets.sizes((512, 512), 64, (256, 1024)) == tuple(sorted(wanted))


@pytest.mark.parametrize(
    ("image", "canvas"),
    [
        ((4032, 3024), (1152, 896)),
        ((1920, 1080), (1344, 768)),
        ((512, 1984), (512, 1984)),
        ((9000, 600), (2048, 512)),
        ((700, 500), (640, 448)),
    ],
)
def test_an_image_takes_the_nearest_bucket_or_keeps_its_size(image, canvas):
    assert buckets.place(image, (1024, 1024), 64, (512, 2048), False).canvas == canvas


@given(st.tuples(st.integers(1, 5000), st.integers(1, 5000)), st.booleans())
def test_a_bucket_is_filled_from_inside_its_image(image, upscale):
    try:
        found = buckets.place(image, (512, 512), 64, (256, 1024), upscale)
    except DroppedError:
        assert (min(image) < 64, upscale) == (True, False)
        return
    left, top, width, height = found.source
    assert 0 <= left < left + width <= image[0]
    assert 0 <= top < top + height <= image[1]
    assert found.target[2:] == found.canvas
    assert (found.canvas[0] % 64, found.canvas[1] % 64) == (0, 0)
    assert upscale or not found.enlarges


@pytest.mark.parametrize(
    ("options", "wanted", "enlarged"),
    [
        ({"fit": "longer"}, [(128, 64), (58, 128), (128, 128), (56, 40)], 0),
        ({"fit": "longer", "upscale": True}, [(128, 64), (58, 128), (128, 128), (128, 91)], 1),
        ({"fit": "shorter"}, [(256, 128), (128, 282), (128, 128), (179, 128)], 1),
        ({"fit": "shorter", "upscale": False}, [(256, 128), (128, 282), (128, 128), (56, 40)], 0),
        ({"fit": "bucket", "bucket_step": 16}, [(176, 80), (80, 176), (128, 128), (48, 32)], 0),
        (
            {"fit": "bucket", "bucket_step": 32, "bucket_sides": (96, 160), "upscale": True},
            [(160, 96), (96, 160), (128, 128), (160, 96)],
            1,
        ),
        ({}, [(128, 128)] * 4, 1),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "dali-cpu"])
def test_sizes(photos, tmp_path, options, wanted, enlarged, device):
    if device != "cpu":
        needs_module("nvidia.dali", 'pip install ".[cuda12]"')
    job = Job(photos, None, tmp_path / "o", to="webdataset", resize=128, device=device, **options)
    result = convert.convert_imageset(job)
    assert sizes_of(job.out) == dict(zip(SIZES, wanted, strict=True))
    assert result.enlarged == enlarged
    assert result.kernel_decoded == (4 if device == "cpu" else result.kernel_decoded)


@pytest.mark.parametrize("device", ["cpu", "dali-cpu"])
def test_a_small_image_is_cut_and_not_scaled(photos, tmp_path, device):
    if device != "cpu":
        needs_module("nvidia.dali", 'pip install ".[cuda12]"')
    options = {"resize": 128, "fit": "bucket", "bucket_step": 16, "device": device}
    found = by_name(run(photos, None, tmp_path / "a", "lmdb", **options), "image")["small.jpg"]
    whole = by_name(run(photos, None, tmp_path / "b", "lmdb"), "image")["small.jpg"]
    assert np.abs(found.astype(int) - whole[4:36, 4:52]).max() <= (device != "cpu") * 2


def test_a_file_that_needs_no_resizing_is_kept(photos, tmp_path):
    with tarfile.open(
        run(photos, None, tmp_path / "o", resize=300, fit="longer") / "train-000000.tar"
    ) as tar:
        files = [tar.extractfile(own).read() for own in tar if own.name.endswith(".jpg")]
    kept = {name for name in SIZES if (photos / f"{name}.jpg").read_bytes() in files}
    assert kept == {"square", "small"}


def test_a_square_of_the_given_size_is_resized_if_that_is_no_bucket(photos, tmp_path):
    out = run(photos, None, tmp_path / "out", resize=300, fit="bucket", bucket_step=32)
    assert sizes_of(out)["square"] == (288, 288)


def test_boxes_masks_and_pairs_follow_a_bucket(tmp_path):
    files = {"m/0.png": saved(mask(0, 70, 40)), "e/0.png": saved(photo(1, 70, 40))}
    write(tmp_path, files | {"i/0.jpg": jpeg(0, 70, 40)})
    box = {"file_name": "0.jpg", "label": "ant", "xmin": 13, "ymin": 14, "xmax": 33, "ymax": 24}
    more = {"masks": tmp_path / "m", "pair": {"edge": tmp_path / "e"}, "bucket_step": 16}
    out = run(tmp_path / "i", [box], tmp_path / "out", resize=128, fit="bucket", **more)
    ((boxes, values, edge),) = convert.open_dataset(out, fields=("label", "mask", "edge"))
    assert boxes == [{"label": "ant", "left": 10, "top": 10, "width": 20, "height": 10}]
    assert np.array_equal(values, mask(0, 70, 40)[4:36, 3:67])
    assert np.array_equal(edge, photo(1, 70, 40)[4:36, 3:67])


@pytest.mark.parametrize("to", [*THREE, "sframe"])
def test_buckets_store_sizes_and_are_counted(photos, tmp_path, to):
    out = run(photos, None, tmp_path / "out", to, resize=128, fit="bucket", bucket_step=16)
    for name, *stored in convert.open_dataset(out, fields=("name", *FIELDS)):
        assert stored == [*sizes_of(out)[name[:-4]], *SIZES[name[:-4]]]
    assert manifest(out)["buckets"] == {"176x80": 1, "80x176": 1, "128x128": 1, "48x32": 1}


def test_the_commands_tell_of_buckets_drops_and_enlarging(photos, tmp_path):
    words = "--to=webdataset", "--resize=256", "--fit=bucket", "--upscale", "--max-aspect=2"
    said = cli("imageset", photos, tmp_path / "out", *words).stderr
    assert "Dropped 1 image by --max-aspect" in said
    assert "Enlarged 1 image." in said
    assert "1  256x256" in cli("inspect", tmp_path / "out").stdout
    assert (
        sum(json.loads(cli("inspect", "--json", tmp_path / "out").stdout)["buckets"].values()) == 3
    )


@pytest.mark.parametrize("to", THREE)
def test_a_datasets_sizes_follow_its_images(photos, tmp_path, to):
    first = run(photos, None, tmp_path / "a", to, resize=100, fit="longer", sizes=True)
    for name, options in ("b", {}), ("c", {"sizes": True}):
        out = run(first, None, tmp_path / name, to, resize=20, **options)
        found = {
            name: sizes for name, *sizes in convert.open_dataset(out, fields=("name", *FIELDS))
        }
        assert found["wide.jpg"] == [20, 20, 400, 200]


def test_a_tables_own_width_is_not_lost(photos, tmp_path):
    rows = [{"file_name": "wide.jpg", "width": "3 m"}]
    out = run(photos, rows, tmp_path / "out", keep="all", label=False, sizes=True)
    assert list(convert.open_dataset(out, fields=("width", "width_"))) == [(400, "3 m")]


@pytest.mark.parametrize("to", ["lmdb", *THREE])
def test_a_drop_is_no_skip(photos, tmp_path, to):
    cut = (photos / "small.jpg").read_bytes()[:-200]  # Only a decoder would notice.
    write(photos, {"cut.jpg": cut, "small.png": saved(photo(0, 149, 200))})
    limits = {"min_size": 150, "max_aspect": 2, "max_skipped": 0, "on_error": "stop"}
    result = convert.convert_imageset(Job(photos, None, tmp_path / "out", to=to, **limits))
    assert (result.written, result.skipped, result.dropped) == (2, 0, 4)
    assert result.dropped_by == {"min_size": 3, "max_aspect": 1}
    assert dropped_rows(tmp_path / "out")["tall.jpg"] == "it is 150x330, over --max-aspect 2"
    assert convert.verify(tmp_path / "out", decode=True)


def test_raw_records_are_filtered_too(photos, tmp_path):
    out = run(run(photos, None, tmp_path / "a", "lmdb"), None, tmp_path / "b", min_size=100)
    assert list(dropped_rows(out)) == ["small.jpg"]


def test_a_filter_that_leaves_nothing_is_named(photos, tmp_path):
    with pytest.raises(ConvertError, match="none of the 4 images pass --min-size"):
        run(photos, None, tmp_path / "out", min_size=999)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"resize": 64, "upscale": False}, "--noupscale is for --fit"),
        ({"upscale": True}, "needs a size"),
        ({"resize": 64, "bucket_step": 8}, "is for --fit bucket"),
        ({"resize": 32, "fit": "bucket"}, "smaller than one --bucket-step"),
        ({"resize": 256, "fit": "bucket", "bucket_sides": (100, 512)}, "multiples of 64"),
        ({"resize": 256, "fit": "bucket", "bucket_sides": (512, 128)}, "one on each side"),
        ({"resize": 64, "fit": "longer", "to": "nntrainer"}, "one shape"),
        ({"sizes": True, "to": "lmdb"}, "no place for --sizes"),
        ({"max_aspect": 0.5}, "from 1 on"),
        ({"encode_type": "webp", "to": "tfrecord"}, "cannot hold webp"),
    ],
)
def test_what_cannot_work_is_refused(photos, tmp_path, options, said):
    with pytest.raises(ConvertError, match=said):
        run(photos, None, tmp_path / "out", **options)


@pytest.fixture
def webp(tmp_path):
    files = {"i/0.webp": saved(photo(0, 40, 24), "WEBP"), "i/1.png": saved(photo(1, 40, 24))}
    write(tmp_path, files | {f"e/{n}.jpg": jpeg(n) for n in range(2)})
    options = {"encode_type": "webp", "pair": {"edge": tmp_path / "e"}, "shuffle": False}
    return [run(tmp_path / "i", None, tmp_path / to, to, **options) for to in THREE[:2]]


def test_webp_is_kept_or_made(webp, tmp_path):
    assert samples(webp[0]) == samples(webp[1])
    with tarfile.open(webp[0] / "train-000000.tar") as tar:
        files = {own.name: tar.extractfile(own).read() for own in tar}
    assert files["00000000.webp"] == (tmp_path / "i/0.webp").read_bytes()
    assert files["00000001.webp"][8:16] == files["00000001.edge.webp"][8:16] == b"WEBPVP8 "
    for number, out in enumerate(webp):
        assert convert.verify(out, decode=True)
        assert samples(run(out, None, tmp_path / f"again{number}")) == samples(out)


def test_the_consumers_open_webp(webp, tmp_path):
    found = in_frameworks(
        """
        import datasets, webdataset

        tar = webdataset.WebDataset("webdataset/train-000000.tar", shardshuffle=False)
        result["images"] = [[row["webp"].tolist() for row in tar.decode("rgb8")]] + [
            [np.array(row[key]).tolist() for row in datasets.load_dataset(f"./{name}")["train"]]
            for name, key in (("webdataset", "webp"), ("parquet", "image"))
        ]
        """,
        tmp_path,
    )
    wanted = [image.tolist() for image in convert.open_dataset(webp[0], fields="image")]
    assert found["images"] == [wanted] * 3
