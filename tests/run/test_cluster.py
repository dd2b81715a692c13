"""Many machines: a real Ray cluster on loopback, and job arrays without Ray."""

import contextlib
import json
import shutil
import signal
import tempfile
from pathlib import Path

import psutil
import pytest
from faults import LongJob, own_network, saved, started, until, with_site
from support import cli, make_set, manifest, needs_module, write_list

from benchmarks.local_ray import ADDRESS, LocalRay
from convert.run.pools import cores_per_task

ON_RAY = f"--cluster={ADDRESS}"

SLOW_STORAGE = """
import os, time
def slow_open(path, *arguments, real=os.open, **options):
    time.sleep(0.005 * (".jpg" in str(path)))
    return real(path, *arguments, **options)
os.open = slow_open
"""


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """Longer than the usual one, so that two shards are surely under way at the same time."""
    return LongJob(tmp_path_factory.mktemp("long"), 4500)


@contextlib.contextmanager
def nodes(*cores, wrapper=()):
    needs_module("ray", "pip install ray")
    with (
        own_network() as network,
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(LocalRay(network, Path(folder))) as cluster,
    ):
        cluster.nodes = [cluster.start_node(own, wrapper) for own in cores]
        yield cluster


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    """With few --readers, its slow storage makes a shard last until both nodes are at work."""
    path = with_site(tmp_path_factory.mktemp("slow"), SLOW_STORAGE)["PYTHONPATH"]
    with nodes(1, 1, wrapper=["env", f"PYTHONPATH={path}"]) as cluster:
        yield cluster


def file_sizes(images):
    return [(images.root / name).stat().st_size for name in images.names if "gone" not in name]


def test_the_result_and_the_figures_add_up_across_nodes(ray, long, tmp_path):
    flags = ON_RAY, "--readers=2", f"--report={tmp_path}/r"
    cli(*long.words(tmp_path / "db", *flags), prefix=ray.prefix)
    assert long.gave(tmp_path / "db")
    report = json.loads((tmp_path / "r").read_text())
    sizes = file_sizes(long.images)
    assert (report["bytes_read"], report["workers"]) == (sum(sizes), 2)
    assert report["bottleneck"] == "read-latency"


@pytest.mark.parametrize(
    ("packed", "flags"),
    [
        (False, ["--to=sframe", "--shards=2", "--device=dali-cpu"]),
        (True, ["--to=nntrainer", "--split=train=0.7,val=0.3"]),
    ],
    ids=["sframe-dali", "nntrainer-tar-split"],
)
def test_other_formats_sources_and_devices_give_the_local_files(ray, tmp_path, packed, flags):
    needs_module("nvidia.dali", "pip install nvidia-dali-cuda120")
    root = make_set(tmp_path, 30).root
    shutil.copytree(root / "c0", root / "c0/copies")
    source = shutil.make_archive(tmp_path / "all", "tar", root) if packed else root
    job = ["imageset", "--resize=16", "--shuffle", *flags, source, out := tmp_path / "out"]

    def taken():
        files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
        shutil.rmtree(out)
        return files

    cli(*job)
    expected = taken()
    cli(*job, ON_RAY, prefix=ray.prefix)
    assert len(expected) > 4
    assert (out / "dropped.tsv" in expected) == packed
    assert taken() == expected


@pytest.mark.parametrize(
    ("cores", "shards", "each"),
    [(1, 9, 1), (7, 9, 7), (10, 9, 5), (64, 0, 64), (64, 2, 32), (64, 500, 4)],
)
def test_a_large_node_is_split_between_tasks_but_never_left_idle(cores, shards, each):
    assert cores_per_task(cores, shards) == each


def test_limits_hold_for_all_nodes_together(ray, long, tmp_path):
    more = ON_RAY, "--max-skipped=30"  # Of 46, and no shard has so many.
    said = cli(*long.words(tmp_path / "db", *more), prefix=ray.prefix, status=1).stderr
    assert "--max-skipped 30" in said
    assert not (tmp_path / "db").exists()


@pytest.mark.parametrize(("stop", "then"), [(signal.SIGKILL, []), (signal.SIGTERM, [ON_RAY])])
def test_a_stopped_driver_resumes(ray, long, tmp_path, stop, then):
    out = tmp_path / "db"
    with started(*long.words(out, ON_RAY), prefix=ray.prefix) as driver:
        until(lambda: saved(out) > 300)
        driver.send_signal(stop)
        said = driver.communicate()[1]
    assert stop == signal.SIGKILL or (driver.returncode, "--resume" in said) == (143, True)
    cli(*long.words(out, "--resume", f"--report={tmp_path}/r", *then), prefix=ray.prefix)
    assert json.loads((tmp_path / "r").read_text())["resumed"] > 300
    assert long.gave(out)


def test_a_node_that_dies_costs_only_its_last_moments(long, tmp_path):
    out = tmp_path / "db"
    words = long.words(out, ON_RAY, f"--report={tmp_path}/r")
    with nodes(0, 1) as ray, started(*words, prefix=ray.prefix) as driver:
        until(Path(f"{out}.partial/work/00000").exists)
        doomed = ray.nodes[1].children(recursive=True)  # Finding them takes as long as a shard.
        until(lambda: any(200 < saved(out, f"{shard:05d}") < 1000 for shard in range(3)))
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        ray.start_node(1)
        said = driver.communicate()[1]
    assert driver.returncode == 0, said
    assert long.gave(out)
    sizes = file_sizes(long.images)
    last_tasks = json.loads((tmp_path / "r").read_text())["bytes_read"]
    assert last_tasks < sum(sizes) - 200 * min(sizes)


def test_a_node_that_cannot_see_the_source_is_named(long, tmp_path):
    hide = f'mount -t tmpfs none {long.images.root} && exec "$@"'
    with nodes(1) as ray:
        ray.start_node(1, ["unshare", "--mount", "sh", "-c", hide, "sh"])
        said = cli(*long.words(tmp_path / "db", ON_RAY), prefix=ray.prefix, status=1).stderr
    assert "node 127.0.0.3" in said
    assert f"there is no file {long.images.root}" in said
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_a_job_array(long, tmp_path):
    out = tmp_path / "db"
    with (
        started(*long.words(out, "--only-shard=2", "--workers=1")) as first,
        started(*long.words(out, "--only-shard=0", "--workers=1")) as second,
    ):
        assert (first.wait(), second.wait()) == (0, 0)
    assert not out.exists()
    assert "0 to 2" in cli(*long.words(out, "--only-shard=3"), status=1).stderr
    assert "This shard" in cli(*long.words(out, "--only-shard=1")).stderr
    assert "is complete" in cli(*long.words(out, "--resume")).stderr
    assert long.gave(out)


@pytest.mark.exhaustive
@pytest.mark.parametrize("to", ["lmdb", "sframe"])
def test_a_task_given_up_for_dead_cannot_damage_its_successors_shard(long, tmp_path, to):
    out = tmp_path / "db"
    task = long.words(out, f"--to={to}", "--only-shard=1", "--workers=1")
    with started(*task) as stalled:
        until(lambda: saved(out) > 100)
        stalled.send_signal(signal.SIGSTOP)
        Path(f"{out}.partial/shard-1.lock").unlink()  # As when a file server ends a client's lease.
        with started(*task) as successor:
            until(Path(f"{out}.partial/work/00001/1").exists)
            stalled.send_signal(signal.SIGCONT)
            assert "another task has taken" in stalled.communicate()[1]
            assert successor.wait() == 0
    cli(*long.words(out, f"--to={to}", "--resume"))
    cli("verify", out)
    cli(*long.words(unbroken := tmp_path / "unbroken", f"--to={to}"))
    assert manifest(out) == manifest(unbroken)


def test_a_function_from_a_module_that_only_this_machine_has(ray, tmp_path):
    images = make_set(tmp_path / "in", 12)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/helpers.py").write_text("def flip(image): return image[:, ::-1]")
    (tmp_path / "own/steps.py").write_text(
        "import helpers\n"
        "def prepare(s): return s | {'image': helpers.flip(s['image']), 'x': s['rng'].random()}"
    )
    words = (
        "imageset",
        "--to=tfrecord",
        "--shards=2",
        f"--transform={tmp_path}/own/steps.py:prepare",
    )
    cli(*words, images.root, images.list, tmp_path / "a", ON_RAY, prefix=ray.prefix)
    cli(*words, images.root, images.list, tmp_path / "b")
    assert manifest(tmp_path / "a")["checksum"] == manifest(tmp_path / "b")["checksum"]


def test_a_dataset_grows(ray, tmp_path):
    images = make_set(tmp_path / "in", 12)
    first = write_list(tmp_path / "first.txt", images.names[:8], images.labels[:8])
    words = (
        "imageset",
        "--to=webdataset",
        "--shard-size=2",
        "--split=train=0.5,val=0.5",
        images.root,
    )
    for out, more, prefix in ("a", [ON_RAY], ray.prefix), ("b", [], ()):
        cli(*words, first, tmp_path / out)
        cli(*words, images.list, tmp_path / out, "--append", *more, prefix=prefix)
    assert manifest(tmp_path / "a") == manifest(tmp_path / "b")
    assert manifest(tmp_path / "a")["written"] == 12
