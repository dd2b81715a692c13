"""What every row of the catalog must do. A new format is tested here by being in it."""

import json
import shutil

import cv2
import pytest
from faults import content, kill_before_checkpoint, status_of
from readback import flip, same
from support import cli, make_set, manifest, needs_module

import convert
from convert import ConvertError, Job
from convert.catalog import FORMATS
from convert.dataset.find import find

SIDE, SHARES = 40, {"train": 0.75, "val": 0.25}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    images = make_set(tmp_path_factory.mktemp("contract"), 120, "png", (SIDE, SIDE))
    (images.root / images.names[7]).unlink()
    return images


@pytest.fixture(params=FORMATS.values(), ids=FORMATS)
def options(request):
    """Lossless and in order in every format, and with as many shards as it can have."""
    if (info := request.param).package:
        needs_module(info.package, f"pip install {info.package}")
    return {"to": info.name, "shuffle": False} | ({"shards": 2} if info.has_shards else {})


def make(images, out, options, **more):
    convert.convert_imageset(
        Job(images.root, images.list, out, **{"workers": 1, **options, **more})
    )
    return out


def assert_holds_the_images(images, out):
    kept = [
        pair for at, pair in enumerate(zip(images.names, images.labels, strict=True)) if at != 7
    ]
    for (image, label), (name, expected) in zip(convert.open_dataset(out), kept, strict=True):
        assert same(image, cv2.imread(str(images.root / name))[..., ::-1])
        assert label == expected


def test_round_trip(images, tmp_path, options):
    assert_holds_the_images(images, out := make(images, tmp_path / "out", options))
    cli("verify", "--decode", out)


@pytest.mark.exhaustive(after=3)
def test_one_worker_against_several(images, tmp_path, options):
    more = {"shuffle": True, "split": SHARES}
    made = [make(images, tmp_path / str(n), options, workers=n, **more) for n in (1, 3)]
    assert content(made[0]) == content(made[1])


@pytest.mark.exhaustive(after=1)
def test_kill_and_resume(images, tmp_path, options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    words = ["imageset", *flags, "--workers=1", images.root, images.list, tmp_path / "out"]
    kill = kill_before_checkpoint(tmp_path / "out", 0, 3)
    if not FORMATS[options["to"]].checkpoints:  # Its only one is at a shard's end.
        kill = kill_before_checkpoint(tmp_path / "out", 1)
    assert status_of(*words, "--checkpoint-seconds=1e-6", prefix=kill)[0] != 0
    assert "resumed after" in cli(*words, "--resume").stderr
    assert content(tmp_path / "out") == content(make(images, tmp_path / "unbroken", options))


@pytest.mark.exhaustive(after=3)
def test_the_size_estimate(images, tmp_path, options):
    job = Job(images.root, images.list, tmp_path / "out", workers=1, resize=128, **options)
    predicted = convert.dry_run(job).output_bytes
    convert.convert_imageset(job)
    assert predicted == pytest.approx(find(job.out).size(), rel=0.05)


def test_a_flipped_byte(images, tmp_path, options):
    out = make(images, tmp_path / "out", options)
    file = max(find(out).files(), key=lambda path: path.stat().st_size)
    data = file.read_bytes()
    in_a_record = next(
        at for at in range(len(data) // 2, len(data), 64) if len(set(data[at : at + 64])) > 16
    )
    flip(file, in_a_record + 32)
    assert str(file.parent) in cli("verify", out, status=1).stderr


def test_use_as_a_source(images, tmp_path, options):
    source = make(images, tmp_path / "source", options)
    convert.convert_imageset(Job(source, None, tmp_path / "out", workers=1))
    assert_holds_the_images(images, tmp_path / "out")


def test_an_unknown_format_is_never_taken_for_another(images, tmp_path):
    with pytest.raises(ConvertError, match="Choose from"):
        Job(images.root, images.list, "out", to="parchment")
    out = shutil.copytree(make(images, tmp_path / "made", {}), tmp_path / "out")
    (out / "manifest.json").write_text(json.dumps(manifest(out) | {"format": "parchment"}))
    with pytest.raises(ConvertError, match=r"the format 'parchment', .* Upgrade convert"):
        convert.open_dataset(out)
