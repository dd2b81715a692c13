"""Segmentation sets as they are downloaded: the error's advice gives the right dataset."""

import re
import shlex
import shutil

import numpy as np
import pytest
from support import manifest, needs_module, photo, skipped_rows
from whole import by_name, jpeg, mask, run, saved, splits_of, write

from convert import ConvertError


def tree(images, *masks):
    files = {own.format(n): saved(mask(n)) for own in masks for n in range(2)}
    kind = "PNG" if images.endswith(".png") else "JPEG"
    return files | {images.format(n): saved(photo(n, 40, 24), kind) for n in range(2)}


def city(place):
    kinds = (f"gtFine/{place}_0{{}}_19_gtFine_{kind}.png" for kind in ("color", "labelIds"))
    return tree(f"leftImg8bit/{place}_0{{}}_19_leftImg8bit.png", *kinds)


def camvid(ending):
    return tree("train/a{}.png", f"train{ending}/a{{}}.png") | tree(
        "val/b{}.png", f"val{ending}/b{{}}.png"
    )


CITYSCAPES = city("train/bonn/bonn") | city("train/ulm/ulm") | city("val/lindau/lindau")
CARVANA = tree("train/c_0{}.jpg", "train_masks/c_0{}_mask.gif")


@pytest.mark.parametrize(
    ("files", "given", "count"),
    [
        (CITYSCAPES, None, 6),
        (CITYSCAPES, "gtFine/", 6),
        (CITYSCAPES, "_gtFine_labelIds.png", 6),
        (CARVANA, "train_masks", 2),
        (CARVANA | tree("test/d_0{}.jpg"), None, 2),
        (camvid("annot"), None, 2),
        (camvid("_labels"), None, 2),
        (tree("img_dir/train/{}.jpg", "ann_dir/train/{}.png"), None, 2),
        (tree("images/a_{}.jpg", "annotations/trimaps/a_{}.png"), None, 2),
        (
            tree("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "SegmentationObject/{}.png"),
            None,
            2,
        ),
        (tree("images/images/{}.jpg", "mask/images/{}.png"), None, 2),
        (tree("{}.jpg", "{}.png"), None, 2),
    ],
)
def test_the_advice_gives_each_image_its_mask(tmp_path, files, given, count):
    root = write(tmp_path / "in", files)
    with pytest.raises(ConvertError) as caught:
        run(root, None, tmp_path / "out", masks=given)
    source = re.findall(r"--masks (\S+?)[.,]?(?: |$)", str(caught.value))[-1]
    root = next(iter(re.findall(r"give (\S+) as ROOT", str(caught.value))), root)
    out = run(root, None, tmp_path / "out", masks=shlex.split(source)[0])
    found = by_name(out, "mask")
    assert len(found) == count
    assert "label" not in manifest(out)["schema"]
    for name, own in found.items():
        assert np.array_equal(own, mask(int(re.search(r"(\d)(_19_|\.)", name)[1])))


@pytest.mark.parametrize("path", ["images/{}/{{}}.jpg", "{}/images/{{}}.jpg"])
def test_a_class_among_the_images_may_sound_like_masks(tmp_path, path):
    root = write(tmp_path / "in", tree(path.format("segway")) | tree(path.format("bike")))
    assert len(manifest(run(root, None, tmp_path / "out"))["classes"]) == 2


def test_a_photograph_may_be_there_as_jpeg_and_as_png(tmp_path):
    root = write(tmp_path / "in", tree("{}.jpg") | tree("{}.png"))
    assert len(by_name(run(root, None, tmp_path / "out"), "label")) == 4


def test_classes_stay_beside_masks_where_the_test_split_has_none(tmp_path):
    files = {}
    for folder in "train/cat", "train/dog", "test":
        files |= tree(f"images/{folder}/{{}}.jpg", f"masks/{folder}/{{}}.png")
    out = run(write(tmp_path / "in", files), None, tmp_path / "out", masks="masks/")
    assert manifest(out)["classes"] == ["cat", "dog"]
    assert splits_of(out).keys() == {"train", "test"}


def test_metadata_may_be_a_parquet_file(tmp_path):
    needs_module("pyarrow", "pip install pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    root = write(tmp_path / "in", {"0.jpg": jpeg(0)})
    pq.write_table(pa.table({"file_name": ["0.jpg"], "text": ["a cat"]}), root / "metadata.parquet")
    out = run(root, None, tmp_path / "out")
    assert by_name(out, "caption") == {"0.jpg": "a cat"}
    assert not skipped_rows(out)


@pytest.mark.parametrize(
    ("name", "source"), [("{}_mask.png", "_mask.png"), ("masks/{}.png", "masks/")]
)
def test_a_tar_with_captions_and_masks_of_other_stems_is_no_webdataset(tmp_path, name, source):
    files = {"0.txt": "a cat", "1.txt": "a dog"} | tree("{}.jpg", name)
    root = shutil.make_archive(tmp_path / "in", "tar", write(tmp_path / "in", files))
    with pytest.raises(ConvertError, match=f"--masks {source}"):
        run(root, None, tmp_path / "out")
    out = run(root, None, tmp_path / "out", masks=source)
    assert by_name(out, "caption") == {"0.jpg": "a cat", "1.jpg": "a dog"}


def test_cityscapes_two_archives(tmp_path):
    top = write(tmp_path, CITYSCAPES)
    images, masks = (shutil.make_archive(top / f, "zip", top, f) for f in ("leftImg8bit", "gtFine"))
    out = run(images, None, tmp_path / "out", masks=f"{masks}/*_gtFine_labelIds.png")
    found = by_name(out, "mask", "val")
    assert np.array_equal(found["leftImg8bit/val/lindau/lindau_01_19_leftImg8bit.png"], mask(1))


def test_a_class_without_masks_does_not_hide_those_of_the_others(tmp_path):
    files = tree("a/{}.jpg", "a/{}_mask.png") | tree("b/{}.jpg", "b/{}_mask.png") | tree("c/{}.jpg")
    with pytest.raises(ConvertError, match=r"--masks _mask\.png"):
        run(write(tmp_path / "in", files), None, tmp_path / "out")


def test_a_yolo_set_may_have_masks(tmp_path):
    rows = {f"labels/{n}.txt": "0 .5 .5 .2 .2" for n in range(2)}
    root = write(tmp_path / "in", tree("images/{}.jpg", "masks/{}.png") | rows)
    found = by_name(run(root, None, tmp_path / "out", masks="masks/"), "mask")
    assert found.keys() == {"images/0.jpg", "images/1.jpg"}
