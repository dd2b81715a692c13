"""The type in which each format stores an image, when no option chooses one."""

import logging
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from frameworks import in_frameworks
from samples import by_pillow, on_cpu, through, turned, variants
from support import needs_module, photo

from convert import Job, convert_imageset, open_dataset
from convert.dataset.records import open_records
from convert.decode.cpu import CpuDecoder
from convert.decode.header import read_header
from convert.run.imageset import open_job

PHOTO, ICON = by_pillow("JPEG", photo(0, 200, 150)), by_pillow("PNG", photo(1, 8, 8))
LOSSY, LOSSLESS = (by_pillow("WEBP", photo(2), lossless=each) for each in (False, True))


def write(folder, files):
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def stored(out):
    records = open_records(out)
    return {
        records.labels(at).name.decode(): bytes(records.image(at).file)
        for at in range(len(records))
    }


def test_real_readers_get_each_type_without_loss(tmp_path):
    needs_module("pyarrow", "pip install pyarrow")
    kinds = ("jpeg", "png-RGB", "webp", "webp-lossless", "gif", "gif-animated", "ppm-RGB", "ppm-1")
    kinds += ("bmp-RGB", "bmp-P", "tiff-lzw", "tiff-L", "tiff-16", "tiff-CMYK")
    files = {f"{k}.{k.split('-')[0]}": data for k, data in variants().items() if k in kinds}
    root, lines = write(tmp_path / "images", files), {}
    for to in ("parquet", "tfrecord"):
        job = Job(root, None, tmp_path / to, to=to, workers=1, srgb=False)
        lines[to] = convert_imageset(job)._load_with
    changed = {name for name, file in stored(tmp_path / "parquet").items() if file != files[name]}
    assert changed == {"gif-animated.gif", "tiff-16.tiff", "tiff-CMYK.tiff"}
    script = f"""
        {lines["parquet"]}
        names = [image["path"] for image in dataset["train"].data["image"].to_pylist()]
        images = (np.asarray(row["image"]).tolist() for row in dataset["train"])
        result["parquet"] = dict(zip(names, images))
        {lines["tfrecord"]}
        import glob, tensorflow as tf
        result["tfrecord"] = {{
            row["image/filename"].decode(): row["image/encoded"].tolist()
            for row in dataset.as_numpy_iterator()
        }}
        result["formats"] = [
            tf.train.Example.FromString(raw).features.feature["image/format"].bytes_list.value[0]
            .decode()
            for raw in tf.data.TFRecordDataset(glob.glob("tfrecord/train-*")).as_numpy_iterator()
        ]
    """
    found = in_frameworks(script, tmp_path)
    assert sorted(found.pop("formats")) == ["JPEG"] + ["PNG"] * (len(files) - 1)
    assert stored(tmp_path / "tfrecord")["jpeg.jpeg"] == files.pop("jpeg.jpeg")
    for name, data in files.items():
        for to, images in found.items():
            assert np.array_equal(images[name], on_cpu(data).pixels[:, :, ::-1]), (to, name)


@pytest.mark.parametrize("to", ["parquet", "tfrecord"])
def test_only_an_option_makes_a_lossless_file_lossy(to):
    def kinds(**options):
        files = (PHOTO, LOSSY, LOSSLESS, ICON, turned("PNG", photo(0), 6))
        return [read_header(on_cpu(data, to=to, **options).file).kind for data in files]

    assert kinds(resize=16) == ["JPEG", "JPEG", "PNG", "PNG", "PNG"]
    assert kinds(gray=True) == ["JPEG", "PNG", "PNG", "PNG", "PNG"]
    assert kinds(encode_type="jpg") == ["JPEG"] * 5
    assert kinds(encode_type="png") == ["PNG"] * 5


def test_raw_pixels_become_pngs_and_not_ppms():
    (found,) = through(CpuDecoder(), [photo(0)], to="parquet")
    assert read_header(found.file).kind == "PNG"


def chosen_type(job, stored=None):
    return open_job(job, stored)[0].settings.schema.policy.encode_type


ICONS_AND_PHOTOS = {f"{n}.png": ICON for n in range(6)} | {f"{n}.jpg": PHOTO for n in range(5)}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("files", "kind"),
    [
        (ICONS_AND_PHOTOS, "jpg"),
        ({"a.png": by_pillow("PNG", photo(0, 400, 300)), "b.jpg": PHOTO, "c.jpg": PHOTO}, "png"),
        ({"a.webp": LOSSLESS}, "png"),
        ({"a.webp": LOSSY}, "jpg"),
        ({"a.jpg": ICON}, "png"),
    ],
)
def test_a_webdatasets_type_goes_by_bytes(tmp_path, files, kind, packed):
    root = write(tmp_path / "images", files)
    if packed:
        with tarfile.open(tmp_path / "images.tar", "w") as tar:
            tar.add(root, ".")
        root = tmp_path / "images.tar"
    job = Job(root, None, tmp_path / "out", to="webdataset")
    assert chosen_type(job) == kind
    assert chosen_type(replace(job, quality=80)) == "jpg"
    assert chosen_type(job, {"chosen": {"encode_type": "png"}}) == "png"


def test_an_archives_other_files_do_not_choose_the_type(tmp_path):
    masks = {f"{n:03}.png": by_pillow("PNG", photo(0)) for n in range(110)}
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        tar.add(write(tmp_path / "images", masks | {"z.jpg": PHOTO}), ".")
    (tmp_path / "list.txt").write_text("z.jpg 0\n")
    job = Job(tmp_path / "all.tar", tmp_path / "list.txt", tmp_path / "out", to="webdataset")
    assert chosen_type(job) == "jpg"


def test_a_webdataset_says_how_many_files_it_encoded_again(tmp_path, caplog):
    caplog.set_level(logging.INFO, "convert")
    root = write(tmp_path / "images", ICONS_AND_PHOTOS)
    convert_imageset(Job(root, None, tmp_path / "out", to="webdataset", workers=1))
    assert "Encoded 6 images again" in caplog.text
    assert stored(tmp_path / "out")["0.jpg"] == PHOTO
    assert len(open_dataset(tmp_path / "out")) == 11


@pytest.mark.parametrize("to", ["lmdb", "sframe"])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("keep_metadata", [False, True])
def test_only_files_on_their_side_or_not_gray_are_encoded_again(to, kind, keep_metadata):
    def header(data, **options):
        file = on_cpu(data, to=to, encoded=True, keep_metadata=keep_metadata, **options).file
        return read_header(file)

    upright = header(turned(kind, photo(0, 40, 24), 6))
    assert (upright.size, upright.orientation) == ((24, 40), 1)
    assert header(by_pillow(kind, photo(0)), gray=True).channels == 1
    gray = by_pillow("JPEG", photo(0), "L")
    assert on_cpu(gray, to=to, encoded=True, gray=True).file == gray
