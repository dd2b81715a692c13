"""Captions, masks and pairs, from every kind of SOURCE."""

import json
import shlex
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import tar_of, zip_of
from PIL import Image
from samples import turned
from seaweed import BUCKET
from seaweed import s3 as s3
from seaweed import s3_server as s3_server
from support import cli, manifest, photo, skipped_rows
from whole import THREE, by_name, jpeg, mask, run, samples, saved, splits_of, write

import convert
from convert import ConvertError, Job, captions
from convert.errors import BadImageError

COUNT = 5


def files_of(image, mask_name=None, caption=None, pair=None, count=COUNT):
    """Each argument is the pattern of a name."""
    makers = {
        image: jpeg,
        mask_name: lambda n: saved(mask(n), palette=True),
        caption: lambda n: f"café {n}\n".encode(),
        pair: lambda n: saved(photo(50 + n, 40, 24)),
    }
    return {p.format(n): make(n) for p, make in makers.items() if p for n in range(count)}


def number(name):
    return int("".join(filter(str.isdigit, name.rpartition("/")[2]))[0])


def check(out, *fields):
    wanted = {"mask": mask, "caption": "café {}".format, "edge": lambda n: photo(50 + n, 40, 24)}
    assert "label" not in manifest(out)["schema"]
    for field in fields:
        found = by_name(out, field)
        assert len(found) == COUNT
        assert all(
            np.array_equal(value, wanted[field](number(name))) for name, value in found.items()
        )


@pytest.mark.parametrize(
    ("image", "mask_name", "root", "source"),
    [
        ("d/{}.jpg", "d/{}_mask.png", "d", "_mask.png"),
        ("d/{}.jpg", "d/{}.png", "d", ".png"),
        ("d/images/{}.jpg", "d/masks/{}.png", "d", "masks/"),
        ("d/images/{}.jpg", "d/masks/{}.png", "d/images", "masks"),
        ("d/images/{}.jpg", "elsewhere/{}.png", "d", "elsewhere/"),
        ("d/images/{}.jpg", "d/masks/{}.png", "d", "d/masks/"),
        ("d/train/images/{}.jpg", "d/train/masks/{}.png", "d", "masks/"),
        ("d/images/training/{}.jpg", "d/annotations/training/{}.PNG", "d", "annotations/"),
        ("d/left/a/{}_leftImg.jpg", "d/gt/a/{}_gt_ids.png", "d/left", "d/gt/*_gt_ids.png"),
    ],
)
def test_masks_are_found(tmp_path, monkeypatch, image, mask_name, root, source):
    monkeypatch.chdir(write(tmp_path, files_of(image, mask_name)))
    check(run(root, None, tmp_path / "out", masks=source), "mask")


EVERYTHING = "set/images/{}.jpg", "set/masks/{}.png", "set/images/{}.txt", "set/edges/{}.png"
OPTIONS = {"masks": "masks/", "captions": ".txt", "pair": {"edge": "edges/"}}
PACKERS = {
    "a.tar": tar_of,
    "a.zip": zip_of,
    "a.tar.gz": lambda files: tar_of(dict(reversed(files.items())), "w:gz"),
}


@pytest.mark.parametrize("inside", ["", "/set/images"])
@pytest.mark.parametrize("archive", PACKERS)
def test_all_three_in_an_archive(tmp_path, archive, inside):
    write(tmp_path, {archive: PACKERS[archive](files_of(*EVERYTHING))})
    out = run(f"{tmp_path / archive}{inside}", None, tmp_path / "out", shards=2, **OPTIONS)
    check(out, "mask", "caption", "edge")


def test_in_disk_order_and_with_masks_in_an_archive_of_their_own(tmp_path):
    root = write(tmp_path, files_of(*EVERYTHING)) / "set"
    check(run(root, None, tmp_path / "disk", read_order="disk", **OPTIONS), "mask", "caption")
    write(tmp_path, {"m.tar.gz": tar_of(files_of(None, "{}.png"), "w:gz")})
    check(run(root / "images", None, tmp_path / "out", masks=tmp_path / "m.tar.gz"), "mask")
    assert (
        convert.dry_run(Job(root, None, tmp_path / "dry", to="webdataset", **OPTIONS)).images == 5
    )


def test_all_three_on_s3(s3, tmp_path):
    s3.client.pipe({f"{BUCKET}/whole/{name}": data for name, data in files_of(*EVERYTHING).items()})
    for at, root in enumerate(["set", "set/images"]):
        out = run(f"s3://{BUCKET}/whole/{root}", None, tmp_path / str(at), **OPTIONS)
        check(out, "mask", "caption", "edge")


def test_all_three_from_columns_and_a_spare_one_is_no_label(tmp_path):
    root = write(tmp_path, files_of(*EVERYTHING)) / "set"
    rows = [f"masks/{n}.png,images/{n}.jpg,café {n},edges/{n}.png,{n % 2}" for n in range(COUNT)]
    table = write(tmp_path, {"t.csv": "\n".join(["seg,photo,text,canny,kind", *rows])}) / "t.csv"
    words = "--masks=seg", "--captions=Text", "--pair=edge=canny", "--to=tfrecord"
    cli("imageset", *words, root, table, tmp_path / "out")
    check(tmp_path / "out", "mask", "caption", "edge")


@pytest.mark.parametrize("to", [*THREE, "sframe"])
def test_caption_files_need_no_flag(tmp_path, to):
    root = write(tmp_path / "in", files_of("{}.jpg", caption="{}.caption"))
    check(run(root, None, tmp_path / "out", to), "caption")


def test_they_are_not_read_where_they_are_declined_rare_or_have_no_place(tmp_path):
    root = write(tmp_path / "in", files_of("{}.jpg", caption="{}.txt"))
    assert list(manifest(run(root, None, tmp_path / "a", captions="none"))["schema"]) == ["image"]
    assert manifest(run(root, None, tmp_path / "b", "lmdb"))["written"] == COUNT
    write(root, files_of("more{}.jpg", count=8))
    assert manifest(run(root, None, tmp_path / "c"))["written"] == COUNT + 8
    with pytest.raises(ConvertError, match="LMDB has no place for --captions"):
        run(root, None, tmp_path / "d", "lmdb", captions=".txt")
    with pytest.raises(ConvertError, match="SFrame has no place for --masks"):
        run(root, None, tmp_path / "d", "sframe", masks=".png")


@given(
    st.lists(st.text("aé猫 ,", min_size=1).map("x{}x".format), min_size=1, max_size=3), st.data()
)
@settings(max_examples=60)
def test_a_caption_is_the_same_however_it_was_saved(lines, data):
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    newline, end = data.draw(st.sampled_from(["\n", "\r\n", "\r"])), data.draw(st.booleans())
    assert captions.read((newline.join(lines) + newline * end).encode(encoding)) == "\n".join(lines)


def test_a_code_page_is_read_only_where_it_is_plainly_western():
    assert captions.read("un café noir".encode("cp1252")) == "un café noir"
    for content in "一只黑猫在睡觉".encode("gbk"), "thé à la crème".encode()[:-3], jpeg(0), b" \n":
        with pytest.raises(BadImageError):
            captions.read(content)


def test_a_sample_is_skipped_whole_and_counts_towards_the_limit(tmp_path):
    files = files_of("{}.jpg", "{}_m.png", "{}.txt", count=7)
    del files["0_m.png"], files["1.txt"]
    files |= {"2_m.png": files["2_m.png"][:-40], "3_m.png": saved(mask(0, 20, 12)), "4.txt": ""}
    root, options = write(tmp_path / "in", files), {"masks": "_m.png", "captions": ".txt"}
    out = run(root, None, tmp_path / "out", **options)
    assert sorted(by_name(out, "mask")) == ["5.jpg", "6.jpg"]
    reasons = {row[0]: row[3] for row in skipped_rows(out)}
    assert reasons.pop("2.jpg").startswith("its mask 2_m.png: the PNG is truncated")
    assert reasons == {
        "0.jpg": "its mask 0_m.png: the file is missing",
        "1.jpg": "its caption 1.txt: the file is missing",
        "3.jpg": "its mask 3_m.png: it is 20x12, but the image is 40x24",
        "4.jpg": "its caption 4.txt: it is empty",
    }
    with pytest.raises(ConvertError, match="over --max-skipped 2"):
        run(root, None, tmp_path / "again", max_skipped=2, **options)
    write(root, files_of("{}.jpg", "{}_m.png", "{}.txt"))
    again = run(root, None, tmp_path / "again", max_skipped=2, resume=True, **options)
    assert manifest(again)["written"] == 7


@pytest.mark.parametrize("fit", ["crop", "pad", "shorter", "squash"])
def test_a_mask_and_a_pair_follow_every_turn_and_fit(tmp_path, fit):
    """The image shows its mask's classes as gray levels, so the two must agree afterwards."""
    classes = np.arange(12, dtype=np.uint8).reshape(3, 4).repeat(32, 0).repeat(32, 1)
    gray, files = np.dstack([classes * 20] * 3), {}
    for turn in range(1, 9):
        files[f"i/{turn}.jpg"], files[f"p/{turn}.jpg"] = (
            turned("JPEG", gray, turn),
            saved(gray, "JPEG"),
        )
        files[f"m/{turn}.png"] = saved(classes, palette=True)
    files |= {"i/9.jpg": files["i/6.jpg"], "p/9.jpg": files["i/6.jpg"]}
    files["m/9.png"] = saved(np.rot90(classes, -1))  # It was drawn on the upright image.
    root, options = write(tmp_path, files), {"masks": tmp_path / "m", "pair": {"p": tmp_path / "p"}}
    out = run(root / "i", None, tmp_path / "out", resize=(60, 50), fit=fit, **options)
    dataset = convert.open_dataset(out, fields=("image", "mask", "p"))
    assert len(dataset) == 9
    for image, values, pair in dataset:
        padding = values == 255
        assert padding.any() == (fit == "pad")
        assert set(values[~padding].tolist()) <= set(range(12))
        assert (np.abs(image[..., 0] - 20.0 * values)[~padding] < 8).mean() > 0.8
        assert image[padding].mean() < 4 if fit == "pad" else True
        assert np.abs(image.astype(int) - pair).mean() < 2


@pytest.mark.parametrize("to", THREE)
def test_a_mask_keeps_its_values_however_it_was_saved(tmp_path, to):
    values, deep = mask(1, most=2), mask(2, most=60_000, kind=np.uint16)
    ways = [
        (saved(values), values),
        (saved(values, palette=True, bits=1), values),
        (saved(values > 0), values),
        (saved(np.dstack([values] * 3)), values),
        (saved(np.dstack([*[values] * 3, values * 0 + 255])), values),
        (saved(deep), deep),
        (saved(deep.astype(np.int32), "TIFF"), deep),
        (saved(values, "BMP"), values),
    ]
    files = {f"{n}.m.png": way[0] for n, way in enumerate(ways)} | files_of(
        "{}.jpg", count=len(ways)
    )
    out = run(
        write(tmp_path / "in", files),
        None,
        tmp_path / "out",
        to,
        masks=".m.png",
        resize=20,
        mask_pad=7,
    )
    for name, found in by_name(out, "mask").items():
        wanted = ways[number(name)][1]
        assert found.dtype == wanted.dtype
        assert np.array_equal(found[4:16], wanted[1::2, 1::2])
        assert {*found[:4].ravel(), *found[16:].ravel()} == {7}


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        (files_of("images/{}.jpg", "masks/{}.png"), "--masks masks/"),
        (files_of("train/img/{}.jpg", "train/labels/{}.png"), "--masks labels/"),
        (files_of("{}.jpg", "{}_mask.png"), "--masks _mask.png"),
    ],
)
def test_masks_are_never_taken_for_images(tmp_path, files, advice):
    with pytest.raises(ConvertError, match=advice):
        run(root := write(tmp_path / "in", files), None, tmp_path / "out", "lmdb")
    check(run(root, None, tmp_path / "out", masks=advice.split()[1]), "mask")


def test_a_class_may_be_called_mask(tmp_path):
    root = write(tmp_path / "in", files_of("mask/{}.jpg") | files_of("bare/{}.jpg"))
    assert manifest(run(root, None, tmp_path / "out"))["classes"] == ["bare", "mask"]


def test_one_mask_cannot_serve_two_images(tmp_path):
    root = write(tmp_path, files_of("i/cat/{}.jpg", "m/{}.png") | files_of("i/dog/{}.jpg"))
    with pytest.raises(ConvertError, match=r"0\.png would go with both cat/0\.jpg and dog/0\.jpg"):
        run(root / "i", None, tmp_path / "out", masks=root / "m")


def test_cocos_captions_as_list_and_as_source(tmp_path):
    root = write(tmp_path / "in", files_of("{}.jpg", count=3))
    images = [{"id": 7 + n, "file_name": f"{n}.jpg"} for n in range(3)]
    said = [{"image_id": 7 + n % 2, "id": n, "caption": f"text {n} "} for n in range(3)]
    coco = (
        write(tmp_path, {"c.json": json.dumps({"images": images, "annotations": said})}) / "c.json"
    )
    for out in run(root, coco, tmp_path / "a"), run(root, None, tmp_path / "b", captions=coco):
        assert by_name(out, "caption") == {"0.jpg": "text 0", "1.jpg": "text 1"}
        assert by_name(out, "captions")["0.jpg"] == ["text 0", "text 2"]
        assert [(row[0], row[3]) for row in skipped_rows(out)] == [
            ("2.jpg", "its caption is missing")
        ]


def test_metadata_beside_the_images_of_each_split(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: pytest.fail("it waits"))
    monkeypatch.setattr("convert.storage.retry.time", clock)  # For the file that is missing.

    def row(n):
        return {
            "file_name": f"{n}.jpg",
            "text": f"café {n}",
            "mask_file_name": f"m/{n}.png",
            "tags": ["a"] * n,
        }

    files = files_of("train/{}.jpg", "train/m/{}.png") | files_of(
        "test/{}.jpg", "test/m/{}.png", count=1
    )
    files["train/metadata.jsonl"] = "\n".join(json.dumps(row(n)) for n in range(1, 6))
    files["test/metadata.csv"] = "file_name,text,mask_file_name\n0.jpg,café 0,m/0.png\n"
    del files["train/m/0.png"]
    out = run(write(tmp_path / "in", files), None, tmp_path / "out", "parquet")
    check(out, "caption", "mask")
    assert splits_of(out)["test"] == ["test/0.jpg"]
    assert by_name(out, "tags", "train")["train/2.jpg"] == ["a", "a"]
    assert sorted((row[0], row[3]) for row in skipped_rows(out)) == [
        ("train/0.jpg", "it is not in metadata.jsonl"),
        ("train/5.jpg", "the file is missing"),
    ]


def test_metadata_gives_the_label_unless_the_folders_do(tmp_path):
    rows = "file_name,label\na/0.jpg,x\n{}/1.jpg,y\n"
    for folder, classes in ("a", ["x", "y"]), ("b", ["a", "b"]):
        files = {
            "a/0.jpg": jpeg(0),
            f"{folder}/1.jpg": jpeg(1),
            "metadata.csv": rows.format(folder),
        }
        out = run(write(tmp_path / folder, files), None, tmp_path / f"out-{folder}")
        assert manifest(out)["classes"] == classes


VOC = (
    "<annotation><filename>{}.jpg</filename><object><name>a</name><difficult>1</difficult><bndbox>"
)
VOC += "<xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></object></annotation>"
COCO = {
    "images": [{"id": 9, "file_name": "0.jpg"}],
    "categories": [{"id": 18, "name": "a"}],
    "annotations": [
        {"id": 5, "image_id": 9, "category_id": 18, "bbox": [0, 0, 8, 8], "area": 40, "iscrowd": 1}
    ],
}


@pytest.mark.parametrize(
    ("files", "more"),
    [
        ({"train/0.jpg": jpeg(0), "train/0.xml": VOC.format(0)}, {"difficult": 1}),
        ({"JPEGImages/0.jpg": jpeg(0), "Annotations/0.xml": VOC.format(0)}, {"difficult": 1}),
        ({"train/0.jpg": jpeg(0), "train/_annotations.coco.json": json.dumps(COCO)}, {"id": 5}),
        (
            {"val2017/0.jpg": jpeg(0), "annotations/instances_val2017.json": json.dumps(COCO)},
            {"id": 5, "category_id": 18, "iscrowd": 1, "area": 10},
        ),
    ],
)
def test_a_detection_set_as_root_names_its_list(tmp_path, files, more):
    with pytest.raises(ConvertError) as refusal:
        run(write(tmp_path / "in", files), None, tmp_path / "out")
    root, listed = [word for word in str(refusal.value).split() if word.startswith("/")][1:]
    for to in THREE:
        ((box,),) = convert.open_dataset(
            run(root, listed, tmp_path / to, to, resize=20), fields="label"
        )
        assert more.items() <= box.items()


def test_yolos_rows_are_no_captions(tmp_path):
    files = files_of("a/{}.jpg") | {f"a/{n}.txt": "0 0.5 0.5 0.2 0.25\n" for n in range(COUNT)}
    schema = manifest(run(write(tmp_path / "in", files), None, tmp_path / "out"))["schema"]
    assert list(schema) == ["image", "objects"]


def test_a_format_that_cannot_mark_a_crowd_leaves_it_out(tmp_path, caplog):
    one = COCO["annotations"][0]
    coco = json.dumps(COCO | {"annotations": [one, one | {"iscrowd": 0}]})
    root = write(tmp_path / "in", {"0.jpg": jpeg(0), "c.json": coco})
    assert (
        len(convert.open_dataset(run(root, root / "c.json", tmp_path / "out", "sframe"))[0][1]) == 1
    )
    assert "left out 1 crowd region" in caplog.text


def test_nolabel_and_keep_all(tmp_path):
    root = write(tmp_path / "in", files_of("a/{}.jpg", count=1) | files_of("b/{}.jpg", count=1))
    assert list(manifest(run(root, None, tmp_path / "a", label=False))["schema"]) == ["image"]
    table = write(tmp_path, {"t.csv": "f,label,score,x\na/0.jpg,cat,0.5,7\n"}) / "t.csv"
    assert list(manifest(run(root, table, tmp_path / "b", keep="all"))["columns"]) == ["score", "x"]
    bare = manifest(run(root, table, tmp_path / "c", "parquet", keep="all", label=False))
    assert list(bare["schema"]) == ["image", "label_", "score", "x"]


def test_other_masks_are_another_job(tmp_path):
    root = write(tmp_path, files_of("i/{}.jpg", "m/{}.png") | files_of(None, "n/{}.png"))
    run(root / "i", None, root / "out", masks=root / "m")
    with pytest.raises(ConvertError, match="cannot resume"):
        run(root / "i", None, root / "out", masks=root / "n", resume=True)


def test_the_commands_know_the_fields(tmp_path):
    root = write(tmp_path, files_of(*EVERYTHING)) / "set"
    out = run(root, None, tmp_path / "out", **OPTIONS)
    said = cli("inspect", out, "--sheet", tmp_path / "sheet.png").stdout
    assert "caption (str), mask (mask), edge (pair)" in said
    plain = run(root / "images", None, tmp_path / "plain", shuffle=False)
    cli("inspect", plain, "--sheet", tmp_path / "plain.png")
    assert (
        Image.open(tmp_path / "sheet.png").tobytes() != Image.open(tmp_path / "plain.png").tobytes()
    )
    assert convert.verify(out, decode=True)
    assert not convert.audit(out).drop
    command = next(
        line
        for line in cli("export", out, tmp_path / "files").stdout.splitlines()
        if "imageset" in line
    )
    cli(*(words := shlex.split(command))[1:])
    assert samples(words[-1]) == samples(out)
    with pytest.raises(ConvertError, match=r"no field 'depth'. It has image, label, name, caption"):
        convert.open_dataset(out, fields=("image", "depth"))


def test_verify_decodes_another_programs_masks(tmp_path):
    files = {"0.jpg": jpeg(0), "0.cls": b"0", "0.mask.png": saved(mask(0))[:-40]}
    (fault,) = convert.verify(
        write(tmp_path, {"a.tar": tar_of(files)}) / "a.tar", decode=True
    ).faults
    assert "its mask.png: the PNG is truncated" in fault
