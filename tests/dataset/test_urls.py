"""A dataset at a URL reads as the same dataset on a disk does, and only as far as it must."""

import functools
import gzip
import http.server
import json
import pickle
import re
import shutil
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
from foreign_shards import SUFFIXES, write_shard
from seaweed import BUCKET, DOWN
from seaweed import s3 as s3
from seaweed import s3_server as s3_server
from support import cli, make_set, manifest, needs_module

import convert
from convert import ConvertError, Job
from convert.catalog import FORMATS
from convert.storage.pinned import first_bytes
from convert.storage.remote_path import RemotePath
from convert.storage.retry import retrying_for


def made(folder, to, count=12, **options):
    if package := FORMATS[to].package:
        needs_module(package, f"pip install {package}")
    images = make_set(folder, count)
    options = {"resize": 48, "shards": 2 if FORMATS[to].has_shards else None} | options
    job = Job(images.root, images.list, folder / "out", to=to, workers=1, **options)
    return Path(convert.convert_imageset(job).out)


def uploaded(s3, folder):
    url = f"s3://{BUCKET}/{uuid.uuid4().hex}/out"
    for path in filter(Path.is_file, folder.rglob("*")):
        s3.client.pipe_file(f"{url}/{path.relative_to(folder)}", path.read_bytes())
    return url


def samples(dataset):
    return [(image.tobytes(), label) for image, label in dataset]


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize("to", FORMATS)
def test_every_command_gives_what_it_does_from_a_disk(s3, tmp_path, to):
    local = made(tmp_path, to, split={"train": 0.5, "val": 0.5}, split_stable=False)
    found = []
    for number, place in enumerate([local, uploaded(s3, local)]):
        (own := tmp_path / str(number)).mkdir()
        dataset = convert.open_dataset(place, split="val")
        cli("export", "--workers=1", place, own / "files")
        cli("inspect", f"--sheet={own}/files/images/sheet.png", place)
        cli("mean", "--workers=1", place, own / "mean")
        cli("imageset", "--workers=1", "--to=webdataset", place, own / "again")
        audit = json.loads(cli("audit", "--json", "--workers=1", place, status=None).stdout)
        files = {p.name: p.read_bytes() for p in (own / "files/images").rglob("*.*")}
        assert (len(dataset), len(files), audit["records"]) == (6, 13, 12)
        found += [
            samples(pickle.loads(pickle.dumps(dataset))),
            (files, (own / "mean").read_bytes(), manifest(own / "again")["checksum"]),
        ]
    assert found[:2] == found[2:]


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize("to", ["lmdb", "webdataset", "tfrecord", "sframe"])
def test_only_the_ranges_that_are_needed_are_read(s3, tmp_path, to):
    local = made(tmp_path, to, 160, resize=256, encode_type="png")
    url, size, requests = uploaded(s3, local), manifest(local)["record_bytes"], []
    s3.fault, s3.sent = lambda *request: requests.append(request), 0
    assert json.loads(cli("inspect", "--json", url).stdout)["records"] == 160
    assert len(requests) == 2
    dataset = convert.open_dataset(url)
    assert np.array_equal(dataset[100][0], convert.open_dataset(local)[100][0])
    assert s3.sent < size / 8
    s3.sent = 0
    cli("imageset", "--workers=1", "--limit=3", url, tmp_path / "three")
    assert s3.sent < size * (0.25 if to in ("lmdb", "sframe") else 1.3)  # For the names.
    requests.clear()
    s3.sent = 0
    assert len(samples(dataset)) == 160
    assert len(requests) < 60
    assert s3.sent < 1.2 * size


def test_a_replaced_or_unreachable_object_is_an_error_and_no_damage(s3, tmp_path):
    url = uploaded(s3, made(tmp_path, "webdataset"))
    dataset, shard = convert.open_dataset(url), f"{url}/train-000001.tar"
    s3.client.pipe_file(shard, s3.client.cat_file(shard)[::-1])
    with pytest.raises(ConvertError, match=f"{url} was replaced"):
        dataset[11]
    assert convert.verify(url, workers=1).faults[0].startswith(f"{shard}: its checksum")
    s3.fault = lambda _, path: DOWN if path.endswith(".tar") else None
    with retrying_for(0.1), pytest.raises(ConvertError, match="Check the storage"):
        convert.open_dataset(url)[0]


CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: 'data/a-*'}
  - {split: test, path: '**/b-*'}
dataset_info:
  features:
  - {name: label, dtype: {class_label: {names: [ant, bee, cat, dog]}}}
---
"""


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".tar.gz"])
def test_another_programs_shards_are_read_as_from_a_disk(s3, tmp_path, suffix):
    local, plain = tmp_path / "hub", suffix.removesuffix(".gz")
    for name, labels in {"a-0": [0, 1], "a-1": [3], "b-0": [2, 1]}.items():
        shard = write_shard(local / f"data/{name}{plain}", labels)
        if suffix != plain:
            shard.rename(packed := shard.with_name(name + suffix))
            packed.write_bytes(gzip.compress(packed.read_bytes()))
    (local / "README.md").write_text(CARD)
    url = uploaded(s3, local)
    inside = url.removeprefix(f"s3://{BUCKET}") + "/"
    s3.fault = lambda _, path: None if inside[1:] in path else (403, "AccessDenied")
    for part, split, labels in [
        ("", "train", [0, 1, 3]),
        ("", "test", [2, 1]),
        (f"/data/a-1{suffix}", None, [3]),
        (f"/data/a-{{0..1}}{suffix}", None, [0, 1, 3]),
        ("/*/b-*", None, [2, 1]),
    ]:
        dataset = convert.open_dataset(url + part, split=split)
        assert (dataset.targets, list(dataset.classes)) == (labels, ["ant", "bee", "cat", "dog"])
        assert samples(dataset) == samples(convert.open_dataset(f"{local}{part}", split=split))
    for name, root in {"near": local, "far": url}.items():
        convert.convert_imageset(Job(root, None, tmp_path / name, to="webdataset", workers=1))
    near, far = (manifest(tmp_path / name) for name in ("near", "far"))
    assert (far["checksum"], far["written"]) == (near["checksum"], 5)
    assert not convert.verify(url, workers=1, decode=True).faults
    assert json.loads(cli("inspect", "--json", url).stdout)["records"] == 5


def test_a_dataset_grows_beside_the_shards_that_a_pattern_names(s3, tmp_path):
    for number in range(2):
        write_shard(tmp_path / f"hub/{number}.tar", [number], ["ant", "bee"])
    url = uploaded(s3, tmp_path / "hub")
    second = s3.client.cat_file(f"{url}/1.tar")
    s3.client.rm_file(f"{url}/1.tar")
    job = Job(f"{url}/*.tar", None, f"{url}/lmdb", append=True, workers=1, scratch=tmp_path)
    assert convert.convert_imageset(job).written == 1
    s3.client.pipe_file(f"{url}/1.tar", second)
    assert convert.convert_imageset(job).added == 1
    assert convert.open_dataset(job.out).targets == [0, 1]


@pytest.mark.parametrize("answer", [DOWN, (403, "AccessDenied")], ids=["failing", "refusing"])
def test_a_card_that_cannot_be_read_is_not_passed_over(s3, tmp_path, answer):
    write_shard(tmp_path / "data/a-0.tar", [0])
    (tmp_path / "README.md").write_text(CARD)
    url = uploaded(s3, tmp_path)
    s3.fault = lambda _, path: answer if path.endswith("/out/README.md") else None
    with retrying_for(0.1), pytest.raises(ConvertError, match=r"cannot read .*README\.md"):
        convert.open_dataset(url)


def test_what_is_no_dataset_is_named(s3):
    url = f"s3://{BUCKET}/{uuid.uuid4().hex}/out"
    s3.client.pipe_file(f"{url}/notes.txt", b"No shard is here.")
    for place, said in [
        (url, "is not a dataset: it holds no manifest.json"),
        (f"{url}-other", "is missing"),
        (f"{url}?signed=SECRET", r"out\?\.+ Give a path, or a URL without a query"),
    ]:
        with pytest.raises(ConvertError, match=said):
            convert.open_dataset(place)


def test_a_store_of_caffes_needs_no_manifest_unless_it_is_unfinished(s3, tmp_path):
    (local := made(tmp_path, "lmdb", shards=None)).joinpath("manifest.json").unlink()
    url = uploaded(s3, local)
    assert samples(convert.open_dataset(url)) == samples(convert.open_dataset(local))
    s3.client.pipe_file(f"{url}.partial/job.json", b"{}")
    with pytest.raises(ConvertError, match="is unfinished"):
        convert.open_dataset(url)


class Ranges(http.server.SimpleHTTPRequestHandler):
    """It lists no folder, and sends ranges only of what lies under /ranges."""

    def do_GET(self):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (span and self.path.startswith("/ranges")):
            return super().do_GET()
        content = Path(self.translate_path(self.path)).read_bytes()[int(span[1]) : int(span[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        return self.wfile.write(content)

    def list_directory(self, path):
        self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("to", ["webdataset", "lmdb"])
def test_over_http(tmp_path, to):
    needs_module("aiohttp", "pip install fsspec aiohttp")
    shutil.copytree(local := made(tmp_path, to), tmp_path / "ranges")
    handler = functools.partial(Ranges, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        top = f"http://127.0.0.1:{server.server_port}"
        try:
            dataset = convert.open_dataset(f"{top}/ranges")
            assert samples(dataset) == samples(convert.open_dataset(local))
            assert "12 records" in cli("verify", "--workers=1", f"{top}/ranges").stdout
            (tmp_path / "large").write_bytes(b"head" + bytes(1 << 20))
            assert first_bytes(RemotePath(f"{top}/large"), 4) == b"head"
            with pytest.raises(ConvertError, match="does not send parts of a file"):
                samples(convert.open_dataset(f"{top}/out"))
        finally:
            server.shutdown()
