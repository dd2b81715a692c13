"""A second real server, with exactly the manual's policy: from one machine, and from many."""

import contextlib
import json
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from faults import long_set, own_network, started, until, workers
from support import cli, make_set, needs_module, peer, write_list

from benchmarks import local_minio
from benchmarks.local_minio import OUT
from benchmarks.local_ray import ADDRESS, LocalRay, signal_node

SPLIT = "--split=train=0.6,val=0.4"


class Server:
    def __init__(self, network, minio):
        self.network, self.environment, self._client = network, minio.environment, minio.client
        self.prefix = [*network, *minio.environment]

    def mc(self, *words):
        done = subprocess.run([*self._client, *map(str, words)], check=True, capture_output=True)
        return done.stdout.decode()

    def names(self):
        return self.mc("find", "local/bucket").replace("local/bucket/", "").split()

    def holds(self, local, tmp_path):
        """Whether the bucket has these files in OUT, and nothing else."""
        shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
        self.mc("mirror", "local/bucket", copy)
        found = files(copy / "train")
        return found == files(local) and [path.name for path in copy.iterdir()] == ["train"]


def files(folder):
    """But for the content of wids's lists, whose URLs have a checksum only on a disk."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {p.relative_to(folder): p.name.startswith("wids") or p.read_bytes() for p in paths}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    needs_module("s3fs", "pip install s3fs")
    programs, folder = peer("minio"), tmp_path_factory.mktemp("minio")
    with own_network() as network, local_minio.running(programs, network, folder) as minio:
        yield Server(network, minio)


@pytest.fixture
def minio(server):
    yield server
    server.mc("rm", "--recursive", "--force", "local/bucket")


def with_copies(folder, count):
    """Some files are there twice, so that every machine needs the held-out ones' hashes."""
    root = make_set(folder, count).root
    shutil.copytree(root / "c0", root / "c0/copies")
    return root


def test_the_manuals_policy_is_enough_and_no_more(minio, tmp_path):
    images = make_set(tmp_path, 12)
    first = write_list(tmp_path / "first.txt", images.names[:8], images.labels[:8])
    job = "imageset", "--to=webdataset", "--workers=1", SPLIT, images.root
    for words in [first], [first, "--gray", "--overwrite"], [images.list, "--gray", "--append"]:
        cli(*job, words[0], OUT, *words[1:], prefix=minio.prefix)
        cli(*job, words[0], tmp_path / "local", *words[1:])
    assert minio.holds(tmp_path / "local", tmp_path)
    assert "12 records" in cli("verify", "--decode", OUT, prefix=minio.prefix).stdout
    said = cli(*job, first, f"{OUT}-other", prefix=minio.prefix, status=1).stderr
    assert "Access Denied" in said


@pytest.mark.exhaustive
def test_a_shard_in_several_parts_and_a_dry_run(minio, tmp_path):
    images = make_set(tmp_path, 8)
    job = "imageset", "--resize=1200", images.root, images.list, OUT
    cli(*job, "--dry-run", prefix=minio.prefix)
    assert minio.names() == []
    cli(*job, prefix=minio.prefix)
    assert "-" in json.loads(minio.mc("stat", "--json", "local/bucket/train/data.mdb"))["etag"]
    cli(*job, "--overwrite", prefix=minio.prefix)
    assert "is sound" in cli("verify", OUT, prefix=minio.prefix).stdout


@pytest.mark.exhaustive
def test_jobs_that_start_together_with_no_shared_disk(minio, tmp_path):
    job = "imageset", "--to=tfrecord", "--workers=1", "--shards=2", SPLIT, with_copies(tmp_path, 30)
    with contextlib.ExitStack() as stack:
        flags = ([f"--only-shard={n}", f"--scratch={tmp_path}/disk-{n}"] for n in range(4))
        jobs = [stack.enter_context(started(*job, OUT, *own, prefix=minio.prefix)) for own in flags]
        said = [own.communicate()[1] for own in jobs]
    assert [own.returncode for own in jobs] == [0] * 4, said
    assert not list(tmp_path.glob("disk-*/*"))
    cli(*job, OUT, "--resume", f"--report={tmp_path}/r", prefix=minio.prefix)
    assert json.loads((tmp_path / "r").read_text())["resumed"] == 40
    cli(*job, tmp_path / "local")
    assert (tmp_path / "local/dropped.tsv").exists()
    assert minio.holds(tmp_path / "local", tmp_path)


@pytest.mark.exhaustive
def test_ray_with_no_shared_disk_and_a_node_that_dies(minio, tmp_path):
    needs_module("ray", "pip install ray")
    images, scratch = long_set(tmp_path, 3000), tmp_path / "scratch"
    scratch.mkdir()
    own_disk = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs none {scratch} && exec "$@"',
        "-",
    ]
    job = (
        "imageset",
        "--to=webdataset",
        "--resize=48",
        "--shards=3",
        SPLIT,
        images.root,
        images.list,
    )
    more = f"--cluster={ADDRESS}", f"--scratch={scratch}", f"--report={tmp_path}/r"
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(LocalRay(minio.prefix, Path(folder))) as ray,
    ):
        ray.start_node(1, own_disk)
        second = ray.start_node(1, own_disk)
        with started(*job, OUT, *more, prefix=ray.prefix) as driver:
            until(lambda: driver.poll() is not None or "checkpoint" in "".join(minio.names()))
            until(lambda: driver.poll() is not None or workers(second))
            was_running = driver.poll() is None
            signal_node(second, signal.SIGKILL)
            said = driver.communicate()[1]
        assert (driver.returncode, was_running) == (0, True), said
        cli(*job, tmp_path / "local")
        assert minio.holds(tmp_path / "local", tmp_path)

        write_list(images.list, [*images.names, "c0/00000.jpg"], [n % 3 for n in range(3001)])
        assert "Added 1 record" in cli(*job, OUT, *more, "--append", prefix=ray.prefix).stderr
        cli(*job, tmp_path / "local", "--append")

        ray.start_node(1, ["env", "AWS_SECRET_ACCESS_KEY=wrong"])
        said = cli(*job, OUT, *more, "--overwrite", prefix=ray.prefix, status=1).stderr
    assert "node 127.0.0.4" in said
    assert "the credentials" in said
    assert minio.holds(tmp_path / "local", tmp_path)
