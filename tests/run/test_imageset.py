"""The main job, through the Python API."""

import dataclasses
import os

import cv2
import numpy as np
import pytest
import xxhash
from support import (
    Blob,
    Datum,
    all_records,
    cli,
    difference,
    make_set,
    manifest,
    needs_module,
    photo,
    pixels,
    records,
    skipped_rows,
    write_list,
)

from convert import ConvertError, Job, convert_imageset, merge
from convert.catalog import FORMATS


def run(images, out, **fields):
    return convert_imageset(Job(images.root, images.list, out, **fields))


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    images = make_set(tmp_path_factory.mktemp("many"), 600)
    for name in images.names[5::100]:
        (images.root / name).write_bytes(b"")
    return images


@pytest.fixture(scope="module")
def single(many):
    out = many.list.parent / "single"
    run(many, out, resize=24, shuffle=True, mean=out / "mean.binaryproto", workers=1)
    return out


def test_keys_labels_and_pixels(photos, tmp_path):
    run(photos, tmp_path / "db", resize=(40, 30))
    found = records(tmp_path / "db")
    assert [key.decode() for key, _ in found] == [
        f"{i:08d}_{n}" for i, n in enumerate(photos.names)
    ]
    for (_, value), name, label in zip(found, photos.names, photos.labels, strict=True):
        assert Datum.FromString(value).label == label
        expected = cv2.resize(cv2.imread(str(photos.root / name)), (40, 30))
        assert difference(pixels(value), expected).max() <= 1


def test_any_worker_count_gives_the_same_dataset(many, single, tmp_path):
    out = tmp_path / "db"
    run(many, out, resize=24, shuffle=True, mean=tmp_path / "mean", workers=3)
    assert records(out) == records(single)
    for name in ("manifest.json", "skipped.tsv", "mean.binaryproto"):
        assert (out / name).read_bytes() == (single / name).read_bytes()


def test_the_seed_fixes_the_order_in_every_release(photos, tmp_path):
    run(photos, tmp_path / "db", shuffle=True, seed=42)
    order = [photos.names.index(key[9:].decode()) for key, _ in records(tmp_path / "db")]
    assert order == [10, 9, 0, 8, 5, 2, 1, 11, 4, 7, 3, 6]


def test_the_manifest_describes_the_records(single):
    content, found = manifest(single), records(single)
    assert (content["format_version"], content["written"], content["skipped"]) == (2, 594, 6)
    assert content["shape"] == {"channels": [3, 3], "height": [24, 24], "width": [24, 24]}
    assert content["class_counts"] == {"0": 198, "1": 198, "2": 198}
    assert content["settings"]["resize"] == [24, 24]
    hashes = (xxhash.xxh3_64_intdigest(v, xxhash.xxh3_64_intdigest(k)) for k, v in found)
    assert int(content["checksum"], 16) == sum(hashes) % 2**64


def test_the_mean_and_deviation_are_exact(single):
    stack = np.stack([pixels(value) for _, value in records(single)]).astype(float)
    mean = Blob.FromString((single / "mean.binaryproto").read_bytes()).data
    assert np.array_equal(np.float32(mean), np.float32(stack.mean(0).transpose(2, 0, 1)).ravel())
    assert manifest(single)["channel_mean"] == pytest.approx(stack.mean((0, 1, 2)), rel=1e-12)
    assert manifest(single)["channel_std"] == pytest.approx(stack.std((0, 1, 2)), rel=1e-9)


def test_white_images_do_not_overflow_the_sums(tmp_path):
    cv2.imwrite(str(tmp_path / "white.png"), np.full((2, 2, 3), 255, np.uint8))
    listed = write_list(tmp_path / "list", ["white.png"] * 4000, [0] * 4000)
    result = convert_imageset(Job(tmp_path, listed, tmp_path / "db", mean=tmp_path / "mean"))
    assert (result.channel_mean, result.channel_std) == ([255] * 3, [0] * 3)


def test_quality_and_the_mean_of_encoded_records(photos, tmp_path):
    fields = {"resize": 64, "encode_type": "jpg"}
    fine = run(photos, tmp_path / "fine", **fields)
    rough = run(photos, tmp_path / "rough", **fields, quality=10, mean=tmp_path / "mean")
    assert rough.record_bytes < fine.record_bytes / 2
    stack = np.stack([pixels(value) for _, value in records(tmp_path / "rough")])
    assert rough.channel_mean == pytest.approx(stack.mean((0, 1, 2)), rel=1e-12)


@pytest.mark.exhaustive
def test_very_large_images_among_small_ones(photos, tmp_path):
    cv2.imwrite(str(photos.root / "large.jpg"), photo(0, 4000, 3000))
    names = [*photos.names * 20, "large.jpg", "large.jpg", *photos.names]
    write_list(photos.list, names, [0] * len(names))
    run(photos, tmp_path / "db")
    found = records(tmp_path / "db")
    assert [key[9:].decode() for key, _ in found] == names
    for index in (239, 240, 241, 242):
        assert not difference(
            pixels(found[index][1]), cv2.imread(str(photos.root / names[index]))
        ).any()


@pytest.fixture
def spoiled(photos):
    whole = (photos.root / photos.names[0]).read_bytes()
    contents = {"empty.jpg": b"", "cut.jpg": whole[:-300], "=page.jpg": b"<html>\t\n"}
    for name, content in contents.items():
        (photos.root / name).write_bytes(content)
    (photos.root / "folder.jpg").mkdir()
    os.mkfifo(photos.root / "pipe.jpg")
    bad = ["gone.jpg", *contents, "folder.jpg", "pipe.jpg"]
    write_list(photos.list, [*photos.names[:2], *bad, *photos.names[2:]], range(18))
    return photos


def test_bad_images_are_skipped_with_reasons(spoiled, tmp_path):
    done = cli("imageset", "--resize=8", spoiled.root, spoiled.list, tmp_path / "db")
    assert "Skipped 6 images" in done.stderr
    assert [int(key[:8]) for key, _ in records(tmp_path / "db")] == [0, 1, *range(8, 18)]
    rows = skipped_rows(tmp_path / "db")
    assert [row[:3] for row in rows[2:4]] == [["cut.jpg", "4", "5"], ["./=page.jpg", "5", "6"]]
    words = ["missing", "empty", "truncated", "not an image", "folder", "pipe"]
    assert all(word in row[3] for word, row in zip(words, rows, strict=True))


def test_repaired_images_are_converted_alone_and_merged_in(spoiled, tmp_path):
    run(spoiled, tmp_path / "db", resize=8)
    for name in ("gone.jpg", "=page.jpg"):
        (spoiled.root / name).write_bytes((spoiled.root / spoiled.names[0]).read_bytes())
    run(spoiled._replace(list=tmp_path / "db/skipped.tsv"), tmp_path / "more", resize=8)
    assert merge([tmp_path / "db", tmp_path / "more"], tmp_path / "all").written == 14
    added = [(k, Datum.FromString(v).label) for k, v in records(tmp_path / "all")[12:]]
    assert added == [(b"00000012_gone.jpg", 2), (b"00000013_=page.jpg", 5)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"on_error": "stop"}, r"list.txt:3: gone.jpg: the file is missing"),
        ({"max_skipped": 5}, r"over --max-skipped 5. One is .*list.txt:"),
    ],
)
def test_stopping_at_bad_images_and_going_on(spoiled, tmp_path, fields, message):
    with pytest.raises(ConvertError, match=message):
        run(spoiled, tmp_path / "db", **fields)
    assert not (tmp_path / "db").exists()
    assert run(spoiled, tmp_path / "db", max_skipped=6, resume=True).written == 12


@pytest.mark.parametrize("fields", [{"check_size": True}, {"mean": "mean"}])
def test_one_shape_is_checked_with_both_names(photos, tmp_path, monkeypatch, fields):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConvertError, match=r"list.txt:2: c1/00001.jpg .*3x65x47.*:1: .*3x70x40"):
        run(photos, "db", **fields)
    assert sorted(os.listdir()) == ["images", "list.txt"]


def test_a_wrong_root_names_a_path_that_was_tried(photos, tmp_path):
    with pytest.raises(ConvertError, match=f"no file {tmp_path}/c0/00000.jpg"):
        run(photos._replace(root=tmp_path), tmp_path / "db")


def test_no_usable_image_leaves_no_store(photos, tmp_path):
    for name in photos.names:
        (photos.root / name).write_bytes(b"")
    with pytest.raises(ConvertError, match="none of the 12 images"):
        run(photos, tmp_path / "db")
    assert not list(tmp_path.glob("db*"))


@pytest.mark.parametrize(
    ("labels", "fields", "warning"),
    [
        ([0] * 6 + [1] * 6, {"resize": 8}, "sorted by class"),
        ([0] * 6 + [1] * 6, {"resize": 8, "shuffle": True}, None),
        ([1, 2, 5] * 4, {"resize": 8}, "num_output: 6"),
        ([0, 1, -1] * 4, {"resize": 8}, "list.txt:3: the label -1 is negative"),
        ([0, 1] * 6, {}, "mixed shapes"),
    ],
)
def test_warnings(photos, tmp_path, labels, fields, warning):
    write_list(photos.list, photos.names, labels)
    warnings = run(photos, tmp_path / "db", **fields).warnings
    assert [warning in said for said in warnings] == ([True] if warning else [])


def test_one_gray_file_under_encoded_is_named(tmp_path):
    images = make_set(tmp_path, 12, size=(20, 20))
    cv2.imwrite(str(images.root / images.names[7]), photo(0, 20, 20)[:, :, 0])
    (warning,) = run(images, tmp_path / "db", encoded=True).warnings
    assert "mixed channels" in warning
    assert "c1/00007.jpg is 1x20x20" in warning


def test_existing_output_is_replaced_only_on_request_and_success(photos, tmp_path):
    out, mean = tmp_path / "db", tmp_path / "mean"
    run(photos, out, resize=8, mean=mean)
    before = records(out)
    for job, message in [
        (Job(photos.root, photos.list, out), "db already exists"),
        (Job(photos.root, photos.list, tmp_path / "new", mean=mean), "mean already exists"),
        (Job(photos.root, photos.list, out, overwrite=True, check_size=True), "one shape"),
        (Job(photos.root, out / "skipped.tsv", out, overwrite=True), "would delete the input"),
        (Job(photos.root, photos.list, photos.root / "c0", overwrite=True), "not a dataset"),
        (Job(photos.root, photos.list, tmp_path / "new", report=photos.list), "would replace"),
        (Job(photos.root, photos.list, tmp_path / "new", mean=photos.list / "m"), "cannot write"),
    ]:
        with pytest.raises(ConvertError, match=message):
            convert_imageset(job)
    assert records(out) == before
    run(photos, out, resize=9, overwrite=True)
    assert pixels(records(out)[0][1]).shape == (9, 9, 3)
    assert sorted(os.listdir(tmp_path)) == ["db", "images", "list.txt", "mean"]


def test_a_folder_of_the_users_named_like_ours_is_left_alone(photos, tmp_path):
    (tmp_path / "db.partial").mkdir()
    (tmp_path / "db.partial/notes").touch()
    with pytest.raises(ConvertError, match="in the way"):
        run(photos, tmp_path / "db", overwrite=True)
    assert os.listdir(tmp_path / "db.partial") == ["notes"]


@pytest.mark.parametrize(
    ("fields", "shards"),
    [({"shards": 7}, 7), ({"shard_size": 250}, 3), ({"shard_size": "300kB"}, 5)],
)
def test_shards_hold_the_unsharded_records(many, single, tmp_path, fields, shards):
    out = tmp_path / "db"
    run(many, out, resize=24, shuffle=True, mean=tmp_path / "mean", **fields)
    assert records(*(out / f"shard-{i:05d}" for i in range(shards))) == records(single)
    assert manifest(out)["checksum"] == manifest(single)["checksum"]
    assert (tmp_path / "mean").read_bytes() == (single / "mean.binaryproto").read_bytes()
    assert skipped_rows(out) == skipped_rows(single)
    cli("merge", out, tmp_path / "merged")
    assert records(tmp_path / "merged") == records(single)


def test_shards_by_bytes_of_records_that_vary(many, tmp_path):
    run(many, tmp_path / "db", shard_size="2MB", shuffle=True)
    sizes = [path.stat().st_size for path in sorted(tmp_path.glob("db/*/data.mdb"))]
    assert len(all_records(tmp_path / "db")) == 594
    assert sizes[:-1] == pytest.approx([2e6] * 3, rel=0.1)


def test_merge_refuses_a_damaged_shard(photos, tmp_path):
    run(photos, tmp_path / "db", shards=2)
    path = tmp_path / "db/shard-00001/data.mdb"
    content = bytearray(path.read_bytes())
    content[content.index(records(path.parent)[0][1]) + 100] ^= 1
    path.write_bytes(content)
    with pytest.raises(ConvertError, match="shard-00001 is damaged"):
        merge([tmp_path / "db"], tmp_path / "merged")
    assert not list(tmp_path.glob("merged*"))


def test_resume_with_nothing_begun_and_with_nothing_left(photos, tmp_path):
    job = Job(photos.root, photos.list, tmp_path / "db", resize=8, mean=tmp_path / "m", resume=True)
    assert convert_imageset(job).resumed == 0
    (tmp_path / "m").unlink()
    again = convert_imageset(dataclasses.replace(job, workers=3))
    assert (again.resumed, again.written, (tmp_path / "m").exists()) == (12, 12, True)
    with pytest.raises(ConvertError, match=r"--resize was \[8, 8\] and is now \[9, 9\]"):
        convert_imageset(dataclasses.replace(job, resize=9))


@pytest.mark.parametrize("part", ["val", "train/shard-00001", "train/shard-00000/labels"])
def test_overwriting_never_takes_a_part_out_of_a_dataset(photos, tmp_path, part):
    whole = tmp_path / "whole"
    run(photos, whole, resize=8, split={"train": 0.5, "val": 0.5}, shards=2, multi_label=True)
    cause = "is a part of the dataset"
    with pytest.raises(ConvertError, match=cause):
        run(photos, whole / part, overwrite=True)
    with pytest.raises(ConvertError, match=f"{cause}|would delete the input"):
        merge([whole / "train/shard-00000"], whole / part, overwrite=True)
    cli("verify", whole)


def test_a_file_in_the_place_of_a_folder_is_named(photos):
    with pytest.raises(ConvertError, match=f"{photos.list} is not a folder"):
        run(photos, photos.list / "sets/db")


@pytest.mark.parametrize("to", FORMATS)
def test_no_finished_file_has_a_local_path_that_its_consumer_does_not_need(spoiled, tmp_path, to):
    if package := FORMATS[to].package:
        needs_module(package, f"pip install {package}")
    run(spoiled, outs := tmp_path / "outs/first", to=to, resize=8, workers=1)
    convert_imageset(Job(outs, None, outs.with_name("again"), to=to, workers=1))
    if FORMATS[to].store_files:
        merge([outs, outs.with_name("again")], outs.with_name("merged"), to=to)
    files = (file for file in outs.parent.rglob("*") if file.is_file())
    telling = {file.name for file in files if bytes(tmp_path) in file.read_bytes()}
    assert telling <= {"dataset.ini"}
