"""Each shipped recipe on a miniature of its dataset, unpacked and as it is downloaded."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import cv2
import numpy as np
import pytest
from listing import pairs
from support import TOP, Datum, all_records, cli, peer, photo, pixels, program, records
from whole import by_name, jpeg, mask, saved, write

from convert import Job
from convert.catalog import FORMATS
from convert.cli.job_options import OPTIONS
from convert.commands.recipes import read_recipe
from convert.dataset.records import open_records
from convert.errors import ConvertError, UsageError
from convert.run.source import load

KEYS = [option.name for option in OPTIONS]
PLACES = ["a/airfield", "a/arena/hockey", "z/zen_garden"]
SYNSETS = ["n01440764", "n01443537", "n02119789"]
GROUND_TRUTH = "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt"
SAVE_META = """
import sys, numpy, scipy.io
fields = ["ILSVRC2012_ID", "WNID", "words", "num_children", "children"]
rows = [(1, "n02119789", "kit fox", 0, []), (2, "n01440764", "tench", 0, []),
        (3.0, "n01443537", "goldfish", 0, []), (1001, "n00001740", "entity", 3, [1, 2, 3])]
synsets = numpy.array(rows, [(field, object) for field in fields]).reshape(-1, 1)
scipy.io.savemat(sys.argv[1], {"synsets": synsets}, do_compression=True)
"""


def put(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        content = cv2.imencode(".jpg", photo(len(path.parent.name)))[1].tobytes()
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def pack(archive, folder, *names):
    """Move `names` from `folder` into an archive, or else all that is in it."""
    paths = [folder / name for name in names] or sorted(folder.iterdir())
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive, "w") as file:
            for path in (inner for top in paths for inner in top.rglob("*")):
                file.write(path, path.relative_to(folder))
    else:
        with tarfile.open(archive, "w:gz" if archive.suffix == ".gz" else "w") as file:
            for path in paths:
                file.add(path, path.name)
    for path in paths if names else [folder]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def run(recipe, root, out, *words, **options):
    return cli("run", recipe, "--root", root, "--out", out, "--workers=1", *words, **options)


def stored(out):
    return {key[9:].decode(): Datum.FromString(value).label for key, value in records(out)}


def listed(root, recipe):
    """The names and labels of each split whose images are there, without converting them."""
    splits = [split for split in read_recipe(recipe, KEYS) if not split.is_absent(root)]
    inputs = {split.name: split.locate(root) for split in splits}
    jobs = {n: Job(p["root"], p["list"], "out", classes=p["classes"]) for n, p in inputs.items()}
    return {name: dict(pairs(load(job)[0])) for name, job in jobs.items()}


def places(root, packed, edition="standard"):
    train = {f"/{name}/0000000{n}.jpg": label for label, name in enumerate(PLACES) for n in (1, 2)}
    val = {"Places365_val_00000001.jpg": 2, "Places365_val_00000002.jpg": 0}
    test = {"Places365_test_00000001.jpg": 0}
    for folder, names in (("data_256", train), ("val_256", val), ("test_256", test)):
        for name in names:
            put(root / f"{folder}/{name}")
    lists = {
        f"places365_train_{edition}.txt": train,
        "places365_val.txt": val,
        "categories_places365.txt": {f"/{name}": label for label, name in enumerate(PLACES)},
    }
    for name, rows in lists.items():
        put(root / name, "\n".join(f"{key} {label}" for key, label in rows.items()))
    if packed:
        pack(root / f"filelist_places365-{edition}.tar", root, *lists)
        pack(root / "data_256/z.tar", root / "data_256", "z")  # As the development kit describes.
        pack(root / f"train_256_places365{edition}.tar", root, "data_256")
        pack(root / "val_256.tar", root, "val_256")
        pack(root / "test_256.tar", root, "test_256")
    return {"train": train, "val": val, "test": test}


@pytest.mark.parametrize("packed", [False, True])
def test_places365(tmp_path, packed):
    splits, out = places(tmp_path / "in", packed), tmp_path / "out"
    run("places365", tmp_path / "in", out)
    assert {name: stored(out / name) for name in splits} == splits
    assert list(stored(out / "train")) != list(splits["train"])
    assert pixels(records(out / "val")[0][1]).shape == (256, 256, 3)
    assert (out / "mean.binaryproto").stat().st_size == 786_446
    assert (out / "train/labels.txt").read_text().split() == PLACES


def test_places365_challenge_and_easy_format(tmp_path):
    splits = places(tmp_path / "challenge", True, "challenge")
    assert listed(tmp_path / "challenge", "places365") == splits
    easy = {f"{name[2:].replace('/', '-')}/1.jpg": label for label, name in enumerate(PLACES)}
    for path in (f"{split}/{name}" for split in ("train", "val") for name in easy):
        put(tmp_path / "places365_standard" / path)
    assert listed(tmp_path, "places365") == {"train": easy, "val": easy}
    assert listed(tmp_path / "places365_standard", "places365") == {"train": easy, "val": easy}
    pack(tmp_path / "places365standard_easyformat.tar", tmp_path, "places365_standard")
    assert listed(tmp_path, "places365") == {"train": easy, "val": easy}


def imagenet(root, packed):
    train = {f"{s}/{s}_{n}.JPEG": label for label, s in enumerate(SYNSETS) for n in (10026, 18)}
    val = {f"ILSVRC2012_val_0000000{n}.JPEG": label for n, label in ((1, 1), (2, 2), (3, 0))}
    for folder, names in (("train", train), ("val", val)):
        for name in names:
            put(root / folder / name)
    if packed:
        for synset in SYNSETS:
            pack(root / f"train/{synset}.tar", root / "train" / synset)
        pack(root / "ILSVRC2012_img_train.tar", root / "train")
        pack(root / "ILSVRC2012_img_val.tar", root / "val")
    return {"train": train, "val": val}


@pytest.mark.parametrize("packed", [False, True])
def test_imagenet(tmp_path, packed):
    root, out = tmp_path / "in", tmp_path / "out"
    splits = imagenet(root, packed)
    refused = run("imagenet", root, out, status=1).stderr
    assert "imagenet.toml: in [splits.val], the labels are not in" in refused
    assert "ILSVRC2012_devkit_t12.tar.gz, from the same page, or Caffe's val.txt" in refused
    assert not out.exists()

    put(root / "val.txt", "".join(f"{name} {label}\n" for name, label in splits["val"].items()))
    assert "test: left out" in run("imagenet", root, out).stderr
    assert {name: stored(out / name) for name in splits} == splits
    assert (out / "mean.binaryproto").stat().st_size == 786_446


def test_imagenet_with_its_development_kit_or_sorted_folders(tmp_path):
    splits = imagenet(tmp_path, False)
    meta = put(tmp_path / GROUND_TRUTH, "3\n1\n2\n").with_name("meta.mat")
    subprocess.run([peer("turi") / "python", "-c", SAVE_META, meta], check=True)
    assert listed(tmp_path, "imagenet") == splits
    whole = meta.read_bytes()
    for cut in range(0, len(whole) - 20, 7):
        meta.write_bytes(whole[:cut])
        with pytest.raises(ConvertError, match=r"meta\.mat"):
            listed(tmp_path, "imagenet")
    meta.write_bytes(whole)
    pack(tmp_path / "ILSVRC2012_devkit_t12.tar.gz", tmp_path, "ILSVRC2012_devkit_t12")
    assert listed(tmp_path, "imagenet") == splits

    moved = {f"{SYNSETS[label]}/{name}": label for name, label in splits["val"].items()}
    shutil.rmtree(tmp_path / "val")
    for name in moved:
        put(tmp_path / "val" / name)
    assert listed(tmp_path, "imagenet")["val"] == moved


@pytest.mark.parametrize("packed", [False, True])
def test_cifar100(tmp_path, packed):
    root, out, made = tmp_path / "in", tmp_path / "out", {}
    for split, labels in (("train", [(11, 19), (0, 0), (19, 99)]), ("test", [(10, 49)])):
        planes = np.random.RandomState(len(labels)).randint(0, 256, (len(labels), 3072))
        made[split] = np.hstack([labels, planes]).astype(np.uint8)
        put(root / f"cifar-100-binary/{split}.bin", made[split].tobytes())
    if packed:
        pack(root / "cifar-100-binary.tar.gz", root, "cifar-100-binary")
    run("cifar100", root, out, "--scratch", tmp_path / "scratch")
    for split, rows in made.items():
        wanted = np.hstack([rows[:, 2:], np.eye(20)[rows[:, 0]], np.eye(100)[rows[:, 1]]])
        samples = np.fromfile(out / split / f"{split}.dat", "<f4").reshape(-1, 3072 + 20 + 100)
        assert np.array_equal(samples, wanted)
        assert f"[{split}_set]" in (out / split / "dataset.ini").read_text()
    assert not list(tmp_path.glob("scratch/*"))


def packed_cifar(folder):
    rows = np.random.RandomState(0).randint(0, 20, (4, 3074)).astype(np.uint8)
    put(folder / "bins/test.bin", rows.tobytes())
    pack(folder / "cifar.tar.gz", folder, "bins")
    return folder / "cifar.tar.gz/bins/test.bin", rows


def test_packed_cifar100_leaves_nothing_behind_when_killed(tmp_path):
    root, _ = packed_cifar(tmp_path)
    script = "import os, sys, convert, convert.run.source as sources\n"
    script += "kept = sources.load(convert.Job(sys.argv[1], None, 'out', scratch=sys.argv[2]))\n"
    script += "os.kill(os.getpid(), 9)"
    done = subprocess.run([sys.executable, "-c", script, root, tmp_path / "scratch"])
    assert done.returncode == -9
    assert not list((tmp_path / "scratch").iterdir())


def test_packed_cifar100_goes_shard_by_shard_but_not_to_a_cluster(tmp_path):
    (root, rows), out = packed_cifar(tmp_path), tmp_path / "out"
    for step in ("--only-shard=1", "--only-shard=0", "--resume"):
        cli("imageset", "--shards=2", "--workers=1", step, root, out)
    datums = [Datum.FromString(value) for _, value in all_records(out)]
    assert [datum.label for datum in datums] == rows[:, 1].tolist()
    assert [datum.data for datum in datums] == [r[2:].reshape(3, -1)[::-1].tobytes() for r in rows]
    with pytest.raises(UsageError, match=r"the workers cannot all read it\. Unpack"):
        load(Job(root, None, out, cluster="auto"))


@pytest.mark.parametrize("root", ["cifar.tar.gz", "bins"])
def test_the_cifar100_download_as_a_folder_points_to_its_recipe(tmp_path, root):
    packed_cifar(tmp_path)
    put(tmp_path / "bins/train.bin", bytes(3074))
    with pytest.raises(UsageError, match="convert run cifar100"):
        load(Job(tmp_path / root, None, "out"))


def test_cifar100_alone_has_its_fine_labels_and_is_checked(tmp_path):
    job = Job(put(tmp_path / "test.bin", bytes([3, 70] + [0] * 3072)), None, "out")
    assert pairs(load(job)[0]) == [("00000.ppm", 70)]
    for content, cause in (
        (bytes(3073), "cut short"),
        (bytes([20] * 3074), "record 1 has a label"),
    ):
        put(job.root, content)
        with pytest.raises(ConvertError, match=cause):
            load(job)


@pytest.mark.parametrize("packed", [False, True])
def test_coco(tmp_path, packed):
    root, out, names = tmp_path / "in", tmp_path / "out", ["000000000009.jpg", "000000000025.jpg"]
    images = [{"id": int(n[:-4]), "file_name": n, "width": 64, "height": 48} for n in names]
    box = {"id": 1, "image_id": 25, "category_id": 18, "bbox": [4, 6, 20.5, 10], "iscrowd": 0}
    document = {"images": images, "annotations": [box], "categories": [{"id": 18, "name": "dog"}]}
    for split in ("train2017", "val2017"):
        put(root / f"annotations/instances_{split}.json", json.dumps(document))
        for name in names:
            put(root / split / name)
        if packed:
            pack(root / f"{split}.zip", root, split)
    if packed:
        pack(root / "annotations_trainval2017.zip", root, "annotations")
    run("coco", root, out)
    show = "import sys, json, turicreate as tc\nfor out in sys.argv[1:]: print(json.dumps("
    show += "{row['path']: row['annotations'] for row in tc.SFrame(out)}))"
    command = [peer("turi") / "python", "-c", show, out / "train", out / "val"]
    frames = subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-2:]
    centred = {"x": 14.25, "y": 11, "width": 20.5, "height": 10}
    wanted = [{"label": "dog", "type": "rectangle", "coordinates": centred}]
    assert list(map(json.loads, frames)) == [{names[0]: [], names[1]: wanted}] * 2


OWN = """format_version = 1
source = "Ask the lab."
[options]
resize = [20, 10]
shard-size = 5
[splits.train]
root = "images"
list = "list.txt"
mean = "mean.binaryproto"
[splits.val]
root = "images"
gray = true
"""


def test_flags_override_a_recipe_and_dry_run_and_resume_work(photos, tmp_path):
    recipe, out = put(tmp_path / "own.toml", OWN.encode("utf-16")), tmp_path / "out"
    run(recipe, tmp_path, out, "--dry-run", "--only=val")
    assert not list(out.glob("*"))
    words = ["--resize-width=6", "--resize-height=4", "--shards=1", "--resume"]
    run(recipe, tmp_path, out, *words, "--only=train")
    assert not (out / "val").exists()
    before = (out / "train/data.mdb").stat().st_mtime_ns
    run(recipe, tmp_path, out, *words, "--report", tmp_path / "run.json")
    assert (out / "train/data.mdb").stat().st_mtime_ns == before
    assert pixels(records(out / "train")[0][1]).shape == (4, 6, 3)
    assert pixels(records(out / "val")[0][1]).shape == (4, 6, 1)
    assert json.loads((tmp_path / "run-val.json").read_text())["written"] == 12


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("resize =", "rezise =", "in [options], rezise is not a key. Did you mean resize?"),
        ("list =", "lists =", "in [splits.train], lists is not a key. Did you mean list?"),
        ("[options]", "[option]", "option is not a key. Did you mean options?"),
        ("[options]", "", "outside a table, resize is not a key."),
        ("version = 1", "version = 2", "format_version is 2, and this convert reads 1."),
        ("_version = 1", "-version = 2", "format_version is 2, and this convert reads 1."),
        ("gray = true", "quality = 200", "own.toml: in [splits.val], --quality is 200."),
        ("gray = true", "shards = 2", "own.toml: in [splits.val], --shards and --shard-size both"),
        ("gray = true", 'gray = "no"', "own.toml: in [splits.val], gray must be true or false."),
        ("gray = true", "seed = 1.5", "own.toml: in [splits.val], --seed is '1.5'. Give a whole"),
        ("shard-size = 5", "shard-size = 0", "own.toml: in [options], --shard-size is 0."),
        ("gray = true", 'to = "nntrainer"', "own.toml: in [splits.val], NNTrainer reads one file"),
        ("gray = true", "layouts = [{}, {list = 1}]", "in layout 2 of [splits.val], list must be"),
        ("gray = true", "gray = yes", "not valid TOML: Invalid value (at line 12"),
        ("splits.val", 'splits."../val"', "named with letters, digits, _ and -"),
        ('"list.txt"', "7", "own.toml: in [splits.train], list must be a path"),
    ],
)
def test_a_wrong_recipe_is_refused_before_any_work(photos, tmp_path, old, new, message):
    recipe = put(tmp_path / "own.toml", OWN.replace(old, new))
    assert message in run(recipe, tmp_path, tmp_path / "out", status=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("recipe", "status", "message"),
    [
        ("places", 2, "Did you mean places365?"),
        ("places365", 1, "places2.csail.mit.edu"),
        ("cifar100", 1, "Get the binary version"),
        ("coco", 1, "cocodataset.org"),
    ],
)
def test_what_is_missing_is_named_with_its_source(tmp_path, recipe, status, message):
    assert message in run(recipe, tmp_path, tmp_path / "out", status=status).stderr


def test_a_wrong_flag_is_not_blamed_on_the_recipe(photos, tmp_path):
    recipe = put(tmp_path / "own.toml", OWN)
    done = run(recipe, tmp_path, tmp_path / "out", "--quality=200", status=2)
    assert done.stderr.startswith("convert: error: --quality is 200.")


def two_splits(top, train="ant bee cat", val="ant cat"):
    for split, names in (("train", train), ("val", val)):
        for name in names.split():
            put(top / f"{split}/{name}/1.jpg")
    options = (
        'resize = 8\nencoded = false\n[splits.train]\nroot = "train"\nmean = "mean.binaryproto"'
    )
    return put(
        top / "r.toml", f'format_version = "1"\n[options]\n{options}\n[splits.val]\nroot = "val"'
    )


def test_the_splits_share_one_numbering_also_one_at_a_time(tmp_path):
    recipe, out = two_splits(tmp_path, "bee cat", "ant cat"), tmp_path / "out"
    assert (
        "val has no image of 1 of the 3 classes: bee"
        in run(recipe, tmp_path, out, "--only=val").stderr
    )
    run(recipe, tmp_path, out, "--resume")
    assert stored(out / "train") == {"bee/1.jpg": 1, "cat/1.jpg": 2}
    assert stored(out / "val") == {"ant/1.jpg": 0, "cat/1.jpg": 2}
    assert (out / "train/labels.txt").read_text() == (out / "val/labels.txt").read_text()


@pytest.mark.exhaustive(after=3)
@pytest.mark.parametrize("to", FORMATS)
def test_a_recipe_gives_way_to_any_format(tmp_path, to):
    if package := FORMATS[to].package:
        pytest.importorskip(package, reason=f'needs pip install ".[{to}]"')
    run(two_splits(tmp_path), tmp_path, out := tmp_path / "out", "--to", to)
    assert sorted(load(Job(out / "val", None, "again"))[0].main_classes) == [0, 2]
    assert (out / "mean.binaryproto").exists() == FORMATS[to].holds_pixels
    if FORMATS[to].suffix:
        assert list(open_records(out / "val").splits) == ["val"]


def test_only_the_options_that_another_format_refuses_give_way(photos, tmp_path):
    recipe = put(tmp_path / "own.toml", OWN.replace("[options]", '[options]\nencode-type = "webp"'))
    run(recipe, tmp_path, tmp_path / "out", "--to=tfrecord", "--only=train", "--mean=")
    stored = open_records(tmp_path / "out/train")
    assert (len(stored.info.stores), bytes(stored.image(0).file[:2])) == (3, b"\xff\xd8")
    put(recipe, OWN.replace("gray = true", "quality = 200"))
    assert "--quality is 200" in run(recipe, tmp_path, "out", "--to=webdataset", status=2).stderr


def test_the_flag_replaces_the_mean_of_every_split(tmp_path):
    recipe, out = two_splits(tmp_path), tmp_path / "out"
    put(recipe, recipe.read_text() + '\nmean = "val.binaryproto"')
    run(recipe, tmp_path, out, "--mean=")
    assert not list(out.rglob("*.binaryproto"))


def test_a_dry_run_ends_with_the_total(tmp_path):
    done = run(two_splits(tmp_path), tmp_path, tmp_path / "out", "--dry-run", "--price-per-hour=1")
    assert re.fullmatch(
        "Total for all splits: 5 images, .* cost of .*", done.stderr.splitlines()[-1]
    )


@pytest.mark.exhaustive
def test_the_wheel_carries_the_recipes(tmp_path):
    build = [program("uv", "uv"), "build", "--quiet", "--wheel", "--out-dir", tmp_path, TOP]
    subprocess.run(build, check=True, env=os.environ | {"CC": "false"})  # Without the kernel.
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    done = cli("run", "imagenet", "--root=.", "--out=out", cwd=tmp_path / "site", status=1)
    assert "in [splits.train], the images are not in" in done.stderr
    packed = {path.stem for path in tmp_path.glob("site/convert/pipelines/*.toml")}
    assert packed == {"cifar100", "coco", "imagenet", "places365"}


def test_a_recipes_masks_lie_in_its_root(tmp_path):
    write(tmp_path, {"all/images/train/0.jpg": jpeg(0), "all/masks/train/0.png": saved(mask(0))})
    split = '[splits.train]\nroot = "images/train"\nmasks = "masks/train"\nto = "webdataset"'
    run(
        put(tmp_path / "r.toml", f'format_version = "1"\n{split}'), tmp_path / "all", tmp_path / "o"
    )
    assert by_name(tmp_path / "o/train", "mask")["0.jpg"].tolist() == mask(0).tolist()
