"""The verdict names the limit, and advises on it. A benchmark times what the advice gains."""

import json
import os
import re

import pytest
from faults import slow_writes, slowdisk
from listing import entries_of, resolved
from support import cli, make_set

from convert.decode.kernel import library
from convert.metrics import Counts, Seconds, Status
from convert.report import verdict
from convert.report.verdict import Load, RunSetup
from convert.storage.profile import StorageProfile

SLOW_SEEKS = StorageProfile(100_000, 0.008, random_rate=100, disk_rate=1000)


def run(images, folder, *flags, prefix):
    words = ["--resize=8", "--workers=1", f"--report={folder}/r.json", *flags]
    said = cli("imageset", *words, images.root, images.list, folder / "db", prefix=prefix).stderr
    return json.loads((folder / "r.json").read_text()), said


@pytest.mark.exhaustive
def test_a_real_run_that_does_little_but_wait_for_its_files(tmp_path):
    images = make_set(tmp_path, 300)
    found, said = run(images, tmp_path, "--readers=1", prefix=slowdisk("network", images.root))
    assert (found["bottleneck"], "Dropping --readers" in said) == ("read-latency", True)
    assert "limit: read-latency" in said
    assert f"{found['gain']:.1f} times as fast" in found["verdict"]
    assert sum(stage["share"] for stage in found["stages"].values()) == pytest.approx(1)
    table, _, sentence = said.partition("Could handle")[2].rpartition("Reading limits")
    rates = re.findall(r"at ([\d,]+ images/s)", sentence)
    assert [rate in table for rate in rates] == [True] * max(1, len(rates))
    points = found["throughput"]
    starts = [0, *(point["seconds"] for point in points[:-1])]
    periods = zip(starts, points, strict=True)
    done = sum((point["seconds"] - start) * point["images_per_second"] for start, point in periods)
    assert done == pytest.approx(300, rel=0.1)


@pytest.mark.exhaustive
def test_a_dry_run_finds_slow_scratch_space(tmp_path, tmp_path_factory):
    images = make_set(elsewhere := tmp_path_factory.mktemp("large"), 100)
    for name in images.names:
        os.truncate(images.root / name, 500_000)
    flags = "--read-order=disk", f"--scratch={tmp_path}/new/scratch", "--dry-run"
    found, _ = run(images, tmp_path, *flags, prefix=slow_writes(elsewhere, 1e7))
    assert (found["bottleneck"], "A disk for --scratch" in found["verdict"]) == ("write", True)
    assert os.listdir(tmp_path) == ["r.json"]


def judged(seconds, *, workers=2, order="list", profile=None, by_kernel=0, **options):
    """The figures of a made-up run on two cores, which read 10,000 files and wrote 2 GB."""
    status, profile = Status(workers=workers, writers=1), profile or StorageProfile(100_000)
    status.metrics.seconds = Seconds(**seconds)
    status.metrics.latencies[0] = 10_000
    status.metrics.counts = Counts(
        images=10_000,
        bytes_read=10_000 * profile.file_bytes,
        bytes_written=2 * 10**9,
        kernel_decoded=by_kernel,
    )
    settings = resolved(entries_of("a"), workers=workers, **options).settings
    info, policy = settings.format.info, settings.schema.policy
    setup = RunSetup(settings.runtime, info, policy, "cpu", order, profile, cores=2)
    return verdict.figures(Load(status, setup))


@pytest.mark.parametrize(
    ("seconds", "setup", "bottleneck", "advice"),
    [
        (
            {"converting": 100, "read": 160, "decode": 40},
            {"readers": 1},
            "read-latency",
            "Dropping --readers would make it 5.0 times",
        ),
        (
            {"converting": 100, "read": 170, "decode": 30},
            {"profile": SLOW_SEEKS},
            "read-latency",
            "--read-order disk would make it 4.0 times",
        ),
        (
            {"sweep_read": 200, "converting": 50, "decode": 100},
            {"order": "disk", "profile": StorageProfile(2_000_000, 0.028, 1e-8)},
            "read-bandwidth",
            "Storage for ROOT that gives 400.0 MB/s would make it 2.5 times",
        ),
        (
            {"converting": 100, "disk": 100, "decode": 50},
            {},
            "write",
            "A disk for OUT that takes 80.0 MB/s would make it 4.0 times",
        ),
        (
            {"sweep_write": 100, "converting": 25, "decode": 50},
            {"order": "disk"},
            "write",
            "A disk for --scratch that takes 40.0 MB/s would make it 2.5 times",
        ),
        (
            {"converting": 100, "decode": 100, "worker_cpu": 100},
            {"workers": 1},
            "decode",
            "--workers 2 would make it 2.0 times",
        ),
    ],
    ids=["latency", "seeks", "bandwidth", "OUT", "scratch", "workers"],
)
def test_each_limit_has_its_advice(seconds, setup, bottleneck, advice):
    found = judged(seconds, **setup)
    assert found["bottleneck"] == bottleneck
    assert advice in found["verdict"]


@pytest.mark.parametrize(
    ("resample", "file_bytes", "advised"),
    [
        ("linear", 1_100_000, ["fast"]),
        ("antialias", 1_100_000, ["draft"]),
        ("antialias", 100_000, []),
        ("draft", 1_100_000, []),
        ("fast", 1_100_000, []),
    ],
)
def test_scaled_decoding_is_advised_only_where_it_gains(resample, file_bytes, advised):
    options = {"profile": StorageProfile(file_bytes), "resize": 8, "resample": resample}
    found = judged({"converting": 10, "decode": 20}, **options)
    assert re.findall(r"--resample (\w+)", found["verdict"]) == advised


def test_it_tells_whether_the_kernel_is_in_use(monkeypatch):
    seconds = {"converting": 10, "decode": 20}
    assert "The JPEG kernel is in use." in judged(seconds, by_kernel=1)["verdict"]
    monkeypatch.setattr(library, "why_not", lambda: ("it is switched off", "Switch it on"))
    assert "not in use, as it is switched off. Switch it on." in judged(seconds)["verdict"]


def test_the_workers_longest_stage_is_named():
    found = judged({"converting": 10, "decode": 4, "encode": 16})
    assert found["verdict"].startswith("Encoding limits")


def test_a_short_run_gets_no_advice():
    found = judged({"converting": 0.4, "decode": 0.01, "disk": 0.39})
    assert (found["verdict"], found["bottleneck"]) == (verdict.TOO_SHORT, None)


def test_no_limit_is_named_if_no_stage_was_busy():
    found = judged({"converting": 10, "decode": 1, "disk": 0.9})
    assert (found["verdict"], found["bottleneck"], "gain" in found) == (verdict.IDLE, None, False)


def test_workers_that_a_slow_disk_leaves_without_work_count_against_the_disk():
    stages = judged({"converting": 10, "decode": 40, "disk": 10, "write": 10}, workers=64)["stages"]
    assert stages["write"]["share"] == pytest.approx(60 / 64)
    assert stages["decode"]["waiting_seconds"] == pytest.approx(600)


@pytest.mark.parametrize(
    ("others", "advice"),
    [
        ({"disk": 2.5}, "6 more cores would make it 4.0 times as fast; then the disk is the limit"),
        ({"disk": 1, "main_cpu": 5}, "2.0 times as fast; then the main process is the limit"),
        ({"disk": 0.01}, "About 14 more cores would make it 8.0 times as fast."),
        ({"disk": 9.5}, "The disk is nearly as busy"),
    ],
)
def test_a_gain_is_bounded_by_the_next_stage(others, advice):
    assert advice in judged({"converting": 10, "decode": 20, **others})["verdict"]
