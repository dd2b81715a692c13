"""Whole conversions on DALI, beside the same ones on the CPU."""

import json
import math
import os
import re
import signal
import site
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from samples import DALI_DEVICES, END, dali_device, turned, variants
from support import (
    CONVERT,
    TOP,
    Datum,
    all_records,
    cli,
    difference,
    make_set,
    manifest,
    photo,
    pixels,
    skipped_rows,
    write_list,
)

import convert
from convert.job import Job
from convert.run.device_trial import DeviceTrial
from convert.run.imageset import open_job
from convert.run.sample import Sample


@pytest.fixture(params=DALI_DEVICES)
def device(request):
    return dali_device(request.param).name


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Forty JPEGs, two images for the CPU decoder, and four to skip."""
    images = make_set(tmp_path_factory.mktemp("mixed"), 46)
    files = variants()
    others = [files["gif"], files["png-16"], turned("JPEG", photo(0), 6)]
    others += [b"", files["jpeg"][:900], files["jpeg"][:900] + END]
    for name, data in zip(images.names[3::7], others, strict=False):
        (images.root / name).write_bytes(data)
    (images.root / images.names[0]).unlink()
    return images


def imageset(images, out, device, *options, **settings):
    words = "--device", device, "--workers", 1, *options, images.root, images.list, out
    return cli("imageset", *words, **settings)


def test_records_and_skips_are_the_cpus(mixed, tmp_path, device):
    outs = tmp_path / "cpu", tmp_path / device
    for out in outs:
        options = "--resize", "40x30", "--fit", "pad", "--shuffle", "--shards", 3
        done = imageset(mixed, out, out.name, *options, "--mean", f"{out}.mean")
    assert "The CPU decoded 2 images" in done.stderr
    assert [manifest(out)["device"] for out in outs] == ["cpu", device]
    assert len(skipped_rows(outs[0])) == 4
    assert skipped_rows(outs[0]) == skipped_rows(outs[1])
    for (key, value), (our_key, ours) in zip(*map(all_records, outs), strict=True):
        assert (key, Datum.FromString(value).label) == (our_key, Datum.FromString(ours).label)
        assert difference(pixels(value), pixels(ours)).mean() < 1
    means = [np.frombuffer(Path(f"{out}.mean").read_bytes()[-14400:], "<f4") for out in outs]
    assert np.abs(means[0] - means[1]).max() < 1


@pytest.mark.parametrize(
    "options",
    [
        ["--to", "sframe", "--noencoded"],
        ["--to", "sframe", "--encode-type", "png", "--gray"],
        ["--to", "nntrainer"],
    ],
    ids=" ".join,
)
def test_the_other_formats(mixed, tmp_path, device, options):
    for name in ("cpu", device):
        imageset(mixed, tmp_path / name, name, "--resize", "40x30", *options)
    cpu, ours = (list(convert.open_dataset(tmp_path / name)) for name in ("cpu", device))
    assert len(ours) == 42
    for (expected, label), (image, our_label) in zip(cpu, ours, strict=True):
        assert np.array_equal(label, our_label)
        assert difference(image, expected).mean() < 1


def test_a_resume_keeps_the_device_and_gives_the_same_bytes(mixed, tmp_path, device):
    images = mixed._replace(list=write_list(tmp_path / "list", mixed.names * 40, mixed.labels * 40))
    options = "--resize", "24", "--shards", "40", "--max-skipped=100%"
    imageset(images, tmp_path / "whole", device, *options, "--workers", 2)
    words = "--device", device, "--workers", "1", *options, images.root, images.list
    with subprocess.Popen([*CONVERT, "imageset", *words, tmp_path / "broken"]) as run:
        while run.poll() is None and not list(tmp_path.glob("*broken*/work/*/*/checkpoint*")):
            time.sleep(0.005)
        time.sleep(0.02)
        run.send_signal(signal.SIGKILL)
    assert run.returncode == -signal.SIGKILL
    report = tmp_path / "report.json"
    imageset(images, tmp_path / "broken", "auto", *options, "--resume", "--report", report)
    assert 0 < json.loads(report.read_text())["resumed"] < 40 * 46
    assert manifest(tmp_path / "broken")["device"] == device
    assert all_records(tmp_path / "broken") == all_records(tmp_path / "whole")


def test_a_trial_runs_both_paths_on_the_jobs_own_images(mixed, device, tmp_path):
    """`race` would hide a trial that fails, by choosing the CPU."""
    job = Job(mixed.root, mixed.list, tmp_path / "out", resize=32, workers=1)
    trial = DeviceTrial(Sample(open_job(job)[0]))
    assert all(0 < trial.pace_on(name).rate < math.inf for name in ("cpu", device))
    assert not job.out.exists()


@pytest.mark.parametrize("option", ["--device=gpu", "--gpus=0"])
def test_a_gpu_that_is_asked_for_and_absent_is_an_error(mixed, tmp_path, option):
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = cli("imageset", option, mixed.root, mixed.list, tmp_path / "out", status=1, env=hidden)
    assert re.search("cannot work: .*NVIDIA driver", done.stderr)
    assert not list(tmp_path.iterdir())


def test_without_dali_the_rest_works_and_its_devices_give_the_command(mixed, tmp_path):
    (packages := tmp_path / "packages").mkdir()
    for package in Path(site.getsitepackages()[0]).iterdir():
        if not package.name.startswith("nvidia"):
            (packages / package.name).symlink_to(package)
    without = {
        "program": [sys.executable, "-S", "-m", "convert"],
        "env": {**os.environ, "PYTHONPATH": f"{TOP}{os.pathsep}{packages}"},
    }
    for device in ("gpu", "dali-cpu"):
        done = imageset(mixed, tmp_path / "out", device, status=1, **without)
        assert "Install it with: pip install nvidia-dali-cuda1" in done.stderr
    imageset(mixed, tmp_path / "out", "auto", **without)
    assert manifest(tmp_path / "out")["written"] == 42


def test_without_the_check_only_damage_inside_the_data_gets_through(mixed, device, tmp_path):
    imageset(mixed, tmp_path / "db", device, "--resize=16", "--nocheck-jpegs")
    assert [row[0] for row in skipped_rows(tmp_path / "db")] == [
        mixed.names[i] for i in (0, 24, 31)
    ]
