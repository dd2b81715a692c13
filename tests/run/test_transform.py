"""The user's own function, between decoding and encoding."""

import functools
import json
import os
import subprocess
import sys
import tarfile
import threading
import time

import numpy as np
import pytest
from packing import tar_of
from PIL import Image
from support import cli, manifest, needs_module, photo
from whole import THREE, by_name, jpeg, mask, run, samples, saved, write

import convert
from convert import ConvertError, Job
from convert.catalog import FORMATS
from convert.run.user_function import identity


def files_of(count=4):
    files = {f"{'ab'[n % 2]}/{n}.jpg": jpeg(n) for n in range(count)}
    return files | {name.replace("jpg", "txt"): f"Photo {name[2:-4]}".encode() for name in files}


@pytest.fixture
def photos(tmp_path):
    return write(tmp_path / "in", files_of())


def prepare(sample):
    if sample["name"] == "a/2.jpg":
        return None
    sample["caption"] = sample["caption"].lower()
    return sample | {"mean": sample["image"].mean(), "odd": sample["label"] or None}


@pytest.mark.parametrize("to", [*THREE, "sframe"])
def test_it_drops_samples_and_changes_and_adds_fields(photos, tmp_path, to):
    needs_module("pyarrow", "pip install pyarrow")
    job = Job(photos, None, tmp_path / "out", to=to, transform=prepare, max_skipped=0)
    result = convert.convert_imageset(job)
    assert (result.written, result.skipped, result.dropped_by) == (3, 0, {"transform": 1})
    assert by_name(job.out, "caption") == {
        "a/0.jpg": "photo 0",
        "b/1.jpg": "photo 1",
        "b/3.jpg": "photo 3",
    }
    assert by_name(job.out, "odd") == {"a/0.jpg": None, "b/1.jpg": 1, "b/3.jpg": 1}
    for image, mean in convert.open_dataset(job.out, fields=("image", "mean")):
        assert mean == pytest.approx(image.mean())
    assert manifest(job.out)["class_counts"] == {"0": 1, "1": 2}
    assert convert.verify(job.out, decode=True)


def test_tfrecord_declares_what_the_function_made(photos, tmp_path):
    out = run(photos, None, tmp_path / "out", "tfrecord", transform=prepare)
    features = json.loads((out / "features.json").read_text())["featuresDict"]["features"]
    assert ("sequence" in features["odd"], "sequence" in features["mean"]) == (True, False)


@pytest.mark.parametrize("name", ["in.tar", "in.tar.gz"])
def test_it_works_on_an_archive(tmp_path, name):
    write(tmp_path, {name: tar_of(files_of(), "w:gz" if "gz" in name else "w")})
    options = {"captions": ".txt", "transform": lambda s: s | {"words": s["caption"].split()}}
    listed = [{"file_name": name} for name in files_of() if name.endswith("jpg")]
    out = run(tmp_path / name, listed, tmp_path / "out", **options)
    assert by_name(out, "words")["b/3.jpg"] == ["Photo", "3"]


@pytest.mark.parametrize("options", [{}, {"resize": 16}, {"gray": True}, {"encode_type": "png"}])
@pytest.mark.parametrize("to", ["lmdb", "webdataset"])
def test_a_function_that_does_nothing_changes_no_byte(photos, tmp_path, to, options):
    write(photos, {"a/9.png": saved(photo(9, 40, 24)), "a/9.txt": "x"})
    plain = run(photos, None, tmp_path / "a", to, **options)
    out = run(photos, None, tmp_path / "b", to, transform=lambda sample: sample, **options)
    assert manifest(out)["checksum"] == manifest(plain)["checksum"]


@pytest.mark.parametrize("to", FORMATS)
def test_it_changes_the_image_its_size_and_the_label(photos, tmp_path, to):
    if package := FORMATS[to].package:
        needs_module(package, f'pip install ".[{to}]"')

    def red_strip(sample):
        sample["image"][:, :, 0] = 255
        return sample | {"image": sample["image"][:4, ::-1], "label": 1}

    options = {"resize": 16, "shuffle": False} | (
        {} if to == "nntrainer" else {"encode_type": "png"}
    )
    plain = convert.open_dataset(run(photos, None, tmp_path / "a", to, **options))
    out = run(photos, None, tmp_path / "b", to, transform=red_strip, **options)
    for (before, _), (image, label) in zip(plain, convert.open_dataset(out), strict=True):
        assert np.array_equal(image[..., 1:], before[:4, ::-1, 1:])
        assert (image[..., 0].min(), label) == (255, 1)
    assert manifest(out)["class_counts"] == {"1": 4}
    assert convert.verify(out)


@pytest.mark.parametrize("device", ["cpu", "dali-cpu"])
def test_a_change_in_place_is_stored_where_the_file_would_be_kept(photos, tmp_path, device):
    if device != "cpu":
        needs_module("nvidia.dali", 'pip install ".[cuda12]"')

    def paint(sample):
        sample["image"][:] = 200, 0, 0
        return sample

    for name, more in ("a", {}), ("b", {"resize": 16}):
        out = run(photos, None, tmp_path / name, transform=paint, device=device, **more)
        assert np.abs(by_name(out, "image")["a/0.jpg"] - np.array([200, 0, 0])).max() < 3


@pytest.mark.parametrize("to", THREE)
def test_boxes_masks_pairs_and_sizes(tmp_path, to):
    write(tmp_path, {"i/0.jpg": jpeg(0), "m/0.png": saved(mask(0))})
    box = {"file_name": "0.jpg", "label": "ant", "xmin": 20, "ymin": 4, "xmax": 40, "ymax": 12}

    def left_part(sample):
        assert (sample["label"][0]["left"], sample["width"]) == (10, 20)
        sample["label"][0]["top"] += 1
        image, values = sample["image"][:, :15], sample["mask"][:, :15]
        more = {"negative": Image.fromarray(255 - image), "deep": values.astype(np.uint16) * 300}
        return sample | {"image": image, "mask": values, "point": np.float32([1, 2])} | more

    options = {"masks": tmp_path / "m", "sizes": True, "resize": 20, "fit": "longer"}
    out = run(
        tmp_path / "i", [box], tmp_path / "o", to, transform=left_part, encode_type="png", **options
    )
    names = "image", "label", "mask", "negative", "deep", "point", "width"
    ((image, boxes, values, negative, deep, *cells),) = convert.open_dataset(out, fields=names)
    assert boxes == [pytest.approx({"label": "ant", "left": 10, "top": 3, "width": 5, "height": 4})]
    assert np.array_equal(values, mask(0)[1::2, 1:30:2])
    assert np.array_equal(deep, values.astype(int) * 300)
    assert np.array_equal(negative, 255 - image)
    assert cells == [[1, 2], 15]


@pytest.mark.parametrize("to", ["lmdb", "parquet", "sframe"])
def test_it_changes_tags_and_a_columns_type(photos, tmp_path, to):
    rows = [
        {"file_name": "a/0.jpg", "tags": "x", "n": "7"},
        {"file_name": "b/1.jpg", "tags": "y", "n": "x"},
    ]

    def swap(sample):
        return (
            sample
            | {"label": 1 - sample["label"]}
            | ({"n": len(sample["n"])} if "n" in sample else {})
        )

    options = {"label_column": "tags", "tags": " ", "keep": None if to == "lmdb" else "n"}
    out = run(photos, rows, tmp_path / "out", to, transform=swap, **options)
    assert by_name(out, "label")["a/0.jpg"].tolist() == [0, 1]
    assert to == "lmdb" or by_name(out, "n") == {"a/0.jpg": 1, "b/1.jpg": 1}


def test_its_random_numbers_do_not_depend_on_the_workers(tmp_path):
    root = write(tmp_path / "in", files_of(60))
    outs = [
        run(
            root,
            None,
            tmp_path / f"{seed}{workers}",
            transform=lambda s: s | {"x": s["rng"].random()},
            workers=workers,
            seed=seed,
        )
        for seed, workers in ((0, 1), (0, 3), (1, 1))
    ]
    assert samples(outs[0]) == samples(outs[1])
    assert len({x for out in outs for x in by_name(out, "x").values()}) == 120


def test_a_rare_sample_still_gets_its_field(tmp_path):
    root = write(tmp_path / "in", files_of(300))
    listed = convert.open_dataset(run(root, None, tmp_path / "a", shuffle=False)).names
    tried = {listed[int(n * 0.6180339887 % 1 * 300)] for n in range(100)}
    rare = next(name for name in listed if name not in tried)
    out = run(
        root, None, tmp_path / "b", transform=lambda s: s | {"x": 1} if s["name"] == rare else None
    )
    assert by_name(out, "x") == {rare: 1}
    with pytest.raises(ConvertError, match=f"at {rare}, --transform returned a field 'x', which"):
        run(
            root, None, tmp_path / "c", transform=lambda s: s | {"x": 1} if s["name"] == rare else s
        )


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (
            {"image": np.zeros((4, 4, 3))},
            r"an array of float64 with the shape \(4, 4, 3\) as 'image'",
        ),
        ({"image": None}, "no 'image'"),
        ({"label": "a"}, "'a' as 'label'. Give a number from 0 to 1"),
        ({"label": 2}, "2 as 'label'"),
        ({"name": "x"}, "another name"),
        ({"x": {1, 2}}, "A field holds text"),
        ({"x": [1, "a"]}, "one type"),
        ({"file_name": "x"}, "already have a field called file_name"),
    ],
)
def test_what_no_record_holds_is_named(photos, tmp_path, change, said):
    with pytest.raises(ConvertError, match=said):
        run(photos, None, tmp_path / "out", transform=lambda sample: sample | change)
    assert not (tmp_path / "out").exists()


def test_other_mistakes_are_named(photos, tmp_path):
    lock = threading.Lock()
    for to, function, said in [
        ("webdataset", lambda s: s["image"], "Return the dict, or None"),
        ("webdataset", lambda s: None, "none of the 4 images pass --transform"),
        ("webdataset", lambda s: s | {"x": s["label"] or "a"}, r"no one type \(\w+ or \w+\)"),
        ("webdataset", lambda s: lock and s, "cannot be sent to the workers"),
        ("webdataset", lambda s: sys.exit(0), "SystemExit"),
        ("webdataset", "absent_module:f", "no module 'absent_module'"),
        ("webdataset", "json:absent", "has no function 'absent'"),
        ("lmdb", lambda s: s | {"x": 1}, "LMDB records have no place"),
    ]:
        with pytest.raises(ConvertError, match=said):
            run(photos, None, tmp_path / "out", to, transform=function)


STEPS = """
import os

def flip(sample):
    if sample["name"] == "b/99.jpg" and os.path.exists("broken"):
        raise KeyError("no luck")
    return sample | {"image": sample["image"][:, ::-1]}
"""


def test_its_exception_stops_the_run_and_only_the_same_function_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"steps.py": STEPS, "broken": ""}))
    write(tmp_path / "in", files_of(100))
    words = "imageset", "in", "--to=webdataset", "--noshuffle", "--transform=steps:flip"
    command = [sys.executable, "-m", "convert", *words, "out"]
    said = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert "--transform failed at b/99.jpg:\nTraceback" in said
    assert ('steps.py", line 6, in flip' in said, "KeyError: 'no luck'" in said) == (True, True)
    assert "convert/workers" not in said
    (tmp_path / "broken").unlink()
    write(tmp_path, {"steps.py": STEPS.replace("[:, ::-1]", "[::-1]")})
    assert "--transform was" in cli(*words, "out", "--resume", status=1).stderr
    write(tmp_path, {"steps.py": f"# A comment changes nothing.\n{STEPS}"})
    cli(*words, "out", "--resume", "--report=r.json")
    assert json.loads((tmp_path / "r.json").read_text())["resumed"] > 0
    cli(*words[:-1], "--transform=steps.py:flip", "whole")
    assert samples("out") == samples("whole")


def test_functions_differ_by_their_code_and_by_what_they_use():
    def adder(amount):
        return lambda sample: sample + amount

    class Adder:
        def __init__(self, amount):
            self.amount = amount

        def __call__(self, sample):
            return sample + self.amount

    def make():
        uses = [1, 2, {"a"}, {"b"}, np.zeros(5000), np.arange(5000) == 2500, adder(1), adder(2)]
        partials = [functools.partial(max, amount) for amount in (1, 2)]
        return [*map(adder, uses), Adder(1), Adder(2), *partials, lambda s: s, lambda s: -s]

    assert len(set(map(identity, make()))) == len(make())
    assert list(map(identity, make())) == list(map(identity, make()))


NOTEBOOK = """
import sys, threading, time, numpy as np, convert
threading.Thread(target=time.sleep, args=(99,), daemon=True).start()
WORDS, unseeded = {"Photo", "of", "a", "cat"}, np.random.default_rng()

class Counter:
    def count(self, caption):
        return len(WORDS & set(caption.split())) + int(unseeded.random())

def prepare(sample):
    return sample | {"known": Counter().count(sample["caption"])}

job = convert.Job("in", None, "out", to="webdataset", transform=prepare, resume=True)
print(convert.convert_imageset(job).resumed)
"""


def test_a_notebooks_function_works_and_is_known_again(photos, tmp_path):
    command = [sys.executable, "-c", NOTEBOOK]
    said = [subprocess.check_output(command, cwd=tmp_path, text=True) for _ in range(2)]
    assert said == ["0\n", "4\n"]
    with tarfile.open(tmp_path / "out/train-000000.tar") as tar:
        assert json.load(tar.extractfile("00000000.json"))["known"] == 1


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda s: time.sleep(60), "took over --image-timeout 0.3"),
        (lambda s: os.abort(), "crashed"),
    ],
)
def test_a_hang_or_a_crash_skips_no_image(photos, tmp_path, function, said):
    with pytest.raises(ConvertError, match=f"--transform or the decoder {said}.* at a/0.jpg"):
        run(photos, None, tmp_path / "out", transform=function, image_timeout=0.3)
