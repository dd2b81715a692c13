"""Object storage, against SeaweedFS in a network that has nothing but loopback."""

import json
import signal
import subprocess
import sys
import time
from typing import NamedTuple

import pytest
from faults import long_set, own_network, saved, started, until
from support import cli, needs_module, peer, records, skipped_rows

FLAGS = ["imageset", "--resize=16", "--shuffle", "--workers=1"]
UPLOAD = """
import s3fs, sys
store = s3fs.S3FileSystem()
store.exists("photos") or store.mkdir("photos")
store.put(sys.argv[1] + "/", "photos/", recursive=True)
"""


class Server(NamedTuple):
    client: list
    process: subprocess.Popen
    expected: object


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    needs_module("s3fs", "pip install s3fs")
    weed, folder = peer("seaweedfs") / "weed", tmp_path_factory.mktemp("s3")
    images = long_set(folder / "bucket", 400)
    subprocess.run(["tar", "-czf", "images.tar.gz", "images"], cwd=images.list.parent, check=True)
    cli(*FLAGS, images.root, images.list, folder / "expected")
    keys = [{"accessKey": "made-up", "secretKey": "also-made-up"}]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    (folder / "data").mkdir()
    flags = [
        "-ip=127.0.0.1",
        f"-dir={folder}/data",
        "-master.telemetry=false",
        "-master.peers=none",
    ]
    flags += [
        "-volume.max=20",
        "-master.volumeSizeLimitMB=16",
        "-s3",
        f"-s3.config={folder}/s3.json",
    ]
    with own_network() as network, open(folder / "log", "wb") as log:
        client = [*network, "env", f"HOME={folder}", "AWS_EC2_METADATA_DISABLED=true"]
        client += ["AWS_ENDPOINT_URL=http://127.0.0.1:8333", "AWS_DEFAULT_REGION=us-east-1"]
        client += ["AWS_ACCESS_KEY_ID=made-up", "AWS_SECRET_ACCESS_KEY=also-made-up"]
        client += ["AWS_MAX_ATTEMPTS=1"]
        upload = [*client, sys.executable, "-c", UPLOAD, images.list.parent]
        with subprocess.Popen(
            [*network, weed, "server", *flags], stderr=log, cwd=folder
        ) as process:
            try:
                until(lambda: not subprocess.run(upload, stderr=log).returncode)
                yield Server(client, process, folder / "expected")
            finally:
                process.kill()


@pytest.mark.parametrize("root", ["images", "images/", "images.tar.gz/images"])
def test_records_equal_the_local_ones(server, tmp_path, root):
    cli(
        *FLAGS, f"s3://photos/{root}", "s3://photos/list.txt", tmp_path / "db", prefix=server.client
    )
    assert records(tmp_path / "db") == records(server.expected)
    assert skipped_rows(tmp_path / "db") == skipped_rows(server.expected)


def test_class_folders(server, tmp_path):
    cli(*FLAGS, "s3://photos/images", tmp_path / "db", prefix=server.client)
    assert len(records(tmp_path / "db")) == 40
    assert (tmp_path / "db/labels.txt").read_text().split() == ["c0", "c1", "c2"]


def test_a_wrong_root_and_wrong_keys_are_told_apart(server, tmp_path):
    listed, out = server.expected.parent / "bucket/list.txt", tmp_path / "db"
    said = cli(*FLAGS, "s3://photos/other", listed, out, prefix=server.client, status=1).stderr
    assert "there is no file s3://photos/other/c0/00000.jpg" in said
    stranger = [*server.client, "AWS_SECRET_ACCESS_KEY=wrong"]
    said = cli(*FLAGS, "s3://photos/images", listed, out, prefix=stranger, status=1).stderr
    assert "cannot reach s3://photos/images/c0/00000.jpg" in said


def test_connections_that_break_are_tried_again(server, tmp_path):
    words = [*FLAGS, "--checkpoint-seconds=0.01", "--readers=1", "s3://photos/images"]
    link = [*server.client, "ip", "link", "set", "lo"]
    with started(*words, "s3://photos/list.txt", tmp_path / "db", prefix=server.client) as run:
        until(lambda: saved(tmp_path / "db"))
        server.process.send_signal(signal.SIGSTOP)
        subprocess.run([*server.client, "ss", "--kill", "dport", "8333"], capture_output=True)
        subprocess.run([*link, "down"], check=True)
        time.sleep(2)
        subprocess.run([*link, "up"], check=True)
        server.process.send_signal(signal.SIGCONT)
        assert run.wait() == 0
    assert records(tmp_path / "db") == records(server.expected)
