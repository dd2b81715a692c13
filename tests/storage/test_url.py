"""The names of files behind a URL."""

import functools
import http.server
import os
import threading
from itertools import islice

import pytest
from packing import contents_of, sweep_of, take, tar_of
from support import needs_module, write_list

from convert import ConvertError, Job
from convert.entries import Row
from convert.metrics import Metrics
from convert.run.source import load


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def served(tmp_path):
    needs_module("aiohttp", "pip install fsspec aiohttp")
    handler = functools.partial(Quiet, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def objects():
    """Those of fsspec's store in memory, which takes a key as it stands, as S3 does."""
    needs_module("fsspec", "pip install fsspec")
    import fsspec

    yield (system := fsspec.filesystem("memory"))
    system.store.clear()


def test_names_are_quoted_over_http(served, tmp_path):
    names = ["c#1.jpg", "d%20e.jpg", "d e.jpg", "f?.jpg", "100%.jpg", "é+&.jpg", "g h.jpg"]
    files = {f"my class/{name}": name.encode() for name in names}
    (tmp_path / "set/my class").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "set" / name).write_bytes(content)
    assert contents_of(f"{served}/set") == files
    files["my%20class/g%20h.jpg"] = b"g h.jpg"
    listed = write_list(tmp_path / "L", list(files), range(len(files)))
    assert contents_of(f"{served}/set", listed) == files


def test_an_archive_that_is_replaced_behind_its_url(served, tmp_path):
    (path := tmp_path / "a.tar").write_bytes(tar_of({"a/0.png": b"0", "b/1.png": b"1"}))
    os.utime(path, (0, 0))
    entries, root = load(Job(f"{served}/a.tar", None, "out"))
    found = root.sweep(sweep := sweep_of(entries), Metrics())
    take(islice(found, 1), sweep, {})
    path.write_bytes(tar_of({"a/0.png": b"2", "b/1.png": b"3"}))
    with pytest.raises(ConvertError, match=r"a\.tar has changed during the run"):
        list(found)


def test_keys_that_a_file_system_would_spell_otherwise(objects, tmp_path):
    keys = ["cat/0.png", "cat//1.png", "./dog/2.png", "/dog/3.png"]
    objects.pipe({f"/set/{key}": key.encode() for key in keys})
    names = ["cat/0.png", "cat/1.png", "dog/2.png", "dog/3.png"]
    assert contents_of("memory://set") == {n: k.encode() for n, k in zip(names, keys, strict=True)}
    listed = write_list(tmp_path / "L", ["./cat/0.png", "cat//1.png"], [0, 0])
    assert list(contents_of("memory://set", listed).values()) == [b"cat/0.png", b"cat//1.png"]
    objects.pipe("/set/cat/1.png", b"another")
    with pytest.raises(ConvertError, match=r"cat//1\.png and another object are both cat/1\.png"):
        contents_of("memory://set")


def test_a_listed_object_that_is_removed_stops_the_run(objects):
    objects.pipe({"/set/cat/0.png": b"0", "/set/dog/1.png": b"1"})
    entries, root = load(Job("memory://set", None, "out", retry_seconds=0.01))
    root.check(entries)
    objects.rm("/set/dog/1.png")
    with pytest.raises(ConvertError, match=r"dog/1\.png was there when the run began"):
        root.read(Row(0, b"dog/1.png", 0))
