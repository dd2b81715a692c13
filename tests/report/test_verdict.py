"""The verdict names the limit that was caused, and its advice gains about what it promises."""

import json
import os
import re
from dataclasses import replace

import pytest
from faults import slow_writes, slowdisk
from listing import entries_of, resolved
from support import cli, make_set, write_list

from convert.metrics import Counts, Seconds, Status
from convert.report import verdict
from convert.report.stage_load import Load
from convert.run.imageset import run_setup
from convert.run.strategy import Strategy
from convert.storage.profile import StorageProfile
from convert.text import parse_size


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Copies of one photo, which takes a core a few milliseconds."""
    images = make_set(tmp_path_factory.mktemp("verdict"), 1, size=(1000, 750))
    names = [f"{number}.jpg" for number in range(600)]
    for name in names:
        (images.root / name).write_bytes((images.root / images.names[0]).read_bytes())
    return images._replace(names=names, list=write_list(images.list, names, [0] * len(names)))


def run(images, folder, *flags, prefix=()):
    words = ["--resize=64", "--shuffle", "--overwrite", f"--report={folder}/r.json", *flags]
    said = cli("imageset", *words, images.root, images.list, folder / "db", prefix=prefix).stderr
    return json.loads((folder / "r.json").read_text()) | {"said": said}


def assert_the_promise_is_kept(before, after):
    """Other tests share the cores, so this allows for a factor of two."""
    gained = before["throughput"][-1]["seconds"] / after["throughput"][-1]["seconds"]
    assert f"{before['gain']:.1f} times as fast" in before["verdict"]
    assert before["gain"] / 2 < gained < before["gain"] * 2
    assert gained > 1


@pytest.mark.exhaustive
def test_read_latency(images, tmp_path):
    network = slowdisk("network", images.root)
    before = run(images, tmp_path, "--readers=1", "--workers=1", prefix=network)
    assert (before["bottleneck"], "Dropping --readers" in before["said"]) == ("read-latency", True)
    assert "limit: read-latency" in before["said"]
    assert sum(stage["share"] for stage in before["stages"].values()) == pytest.approx(1)
    assert_the_promise_is_kept(before, run(images, tmp_path, "--workers=1", prefix=network))
    table, _, sentence = before["said"].partition("Could handle")[2].rpartition("Reading limits")
    rates = re.findall(r"at ([\d,]+ images/s)", sentence)
    assert [rate in table for rate in rates] == [True] * max(1, len(rates))


@pytest.mark.exhaustive
def test_slow_seeks(images, tmp_path):
    spinning = slowdisk("spinning", images.root)
    before = run(images, tmp_path, "--read-order=list", prefix=spinning)
    assert (before["bottleneck"], "--read-order disk" in before["said"]) == ("read-latency", True)
    assert_the_promise_is_kept(before, run(images, tmp_path, "--read-order=disk", prefix=spinning))


@pytest.mark.exhaustive
def test_read_bandwidth(tmp_path):
    images = make_set(tmp_path, 100)
    for number, name in enumerate(images.names):
        os.truncate(images.root / name, 1_000_000 + number % 4 * 1_000_000)
    spinning = slowdisk("spinning", images.root)
    before = run(images, tmp_path, "--read-order=disk", prefix=spinning)
    assert before["bottleneck"] == "read-bandwidth"
    rate = parse_size(re.search(r"Storage for ROOT that gives (.*?)/s", before["verdict"])[1])
    faster = [*spinning, "env", f"SLOWDISK_MODEL=8 20000 0.1 {rate / 1e6}"]
    assert_the_promise_is_kept(before, run(images, tmp_path, "--read-order=disk", prefix=faster))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("disk", "rate", "flags"), [("OUT", 1.5e6, []), ("--scratch", 2e7, ["--read-order=disk"])]
)
def test_a_slow_disk(images, tmp_path, disk, rate, flags):
    before = run(images, tmp_path, *flags, prefix=slow_writes(tmp_path, rate))
    assert before["bottleneck"] == "write"
    rate = parse_size(re.search(f"A disk for {disk} that takes (.*?)/s", before["verdict"])[1])
    assert_the_promise_is_kept(
        before, run(images, tmp_path, *flags, prefix=slow_writes(tmp_path, rate))
    )


@pytest.mark.exhaustive
def test_a_dry_run_finds_slow_scratch_space(images, tmp_path, tmp_path_factory):
    flags = "--read-order=disk", f"--scratch={tmp_path}/new/scratch", "--dry-run"
    found = run(images, tmp_path, *flags, prefix=slow_writes(tmp_path_factory.mktemp("c"), 1e7))
    assert (found["bottleneck"], "A disk for --scratch" in found["verdict"]) == ("write", True)
    assert os.listdir(tmp_path) == ["r.json"]


@pytest.mark.exhaustive
def test_too_few_workers(images, tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    two = ["taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))]
    long = images._replace(list=write_list(tmp_path / "long", images.names * 3, [0] * 1800))
    before = run(long, tmp_path, "--workers=1", "--resample=antialias", prefix=two)
    assert (before["bottleneck"], "--workers 2 would" in before["verdict"]) == ("decode", True)
    after = run(long, tmp_path, "--workers=2", "--resample=antialias", prefix=two)
    assert 0.5 < before["seconds"] / after["seconds"] / before["gain"] < 2
    ends = [0, *(point["seconds"] for point in after["throughput"])]
    rates = (point["images_per_second"] for point in after["throughput"])
    assert sum(
        (b - a) * r for a, b, r in zip(ends, ends[1:], rates, strict=False)
    ) == pytest.approx(1800, rel=0.1)


@pytest.mark.exhaustive
def test_waiting_for_a_core_is_not_slow_storage(images, tmp_path):
    """Twelve workers share one core, and read the same cached file."""
    one = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    same = images._replace(list=write_list(tmp_path / "same", images.names[:1] * 900, [0] * 900))
    found = run(same, tmp_path, "--workers=12", prefix=one)
    assert (found["bottleneck"], found["stages"]["read"]["share"] < 0.1) == ("decode", True)


def test_a_short_run_gets_no_advice():
    found = judged(converting=0.4, decode=0.01, disk=0.39)
    assert (found["verdict"], "gain" in found) == (verdict.TOO_SHORT, False)


def test_workers_that_a_slow_disk_leaves_without_work_count_against_the_disk():
    stages = judged(workers=64, converting=10, decode=40, disk=10, write=10)["stages"]
    assert stages["write"]["share"] == pytest.approx(60 / 64)
    assert stages["decode"]["waiting_seconds"] == pytest.approx(600)


def judged(workers=2, **seconds):
    status = Status(workers=workers, writers=1)
    status.metrics.seconds = Seconds(**seconds)
    status.metrics.counts = Counts(images=10_000, bytes_written=2 * 10**9)
    strategy = Strategy("cpu", "list", StorageProfile(), None)
    setting = replace(run_setup(resolved(entries_of("a")).settings, strategy), cores=2)
    return verdict.figures(Load(status, setting))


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
    assert advice in judged(converting=10, decode=20, **others)["verdict"]
