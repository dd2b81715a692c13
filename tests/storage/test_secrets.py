"""No user part or query value of a URL reaches any file or message."""

import functools
import http.server
import json
import os
import shutil
import threading

import pytest
from faults import status_of
from hypothesis import given
from hypothesis import strategies as st
from support import as_first_release, cli, make_set, manifest, needs_module

import convert
from convert import ConvertError, Job, text
from convert.storage.locations import open_root
from convert.storage.retry import retrying_for

FORMS = [
    "http://me:SECRET@{host}/{path}",
    "http://me@example.org:SECRET@{host}/{path}",
    "http://SECRET@{host}/{path}",
    "http://{host}/{path}?expires=1&sig=SECRET",
]
BROKEN_FORMS = ["http://me:SECRET/SECRET@{host}/{path}", "unknown://SECRET@{host}/{path}"]
DIRECT = os.environ | {"no_proxy": "127.0.0.1"}


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_HEAD(self):
        return self.send_error(500) if "broken" in self.path else super().do_HEAD()

    def do_GET(self):
        if "broken" in self.path:
            return self.send_error(500)
        return (
            self.send_error(403)
            if "00007" in self.path and "deny" in self.path
            else super().do_GET()
        )

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    needs_module("aiohttp", "pip install fsspec aiohttp")
    images = make_set(folder := tmp_path_factory.mktemp("served"), 12)
    shutil.copytree(images.root, folder / "deny")
    (images.root / images.names[2]).unlink()
    shutil.make_archive(folder / "all", "tar", folder, "images")
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield images, f"127.0.0.1:{server.server_port}"
        server.shutdown()


def assert_no_secret(folder, said):
    assert "SECRET" not in said
    assert not [f for f in folder.rglob("*") if f.is_file() and b"SECRET" in f.read_bytes()]


@pytest.mark.parametrize("root", ["images", "all.tar/images"])
@pytest.mark.parametrize("form", FORMS)
def test_a_run_from_urls(served, tmp_path, form, root):
    urls = [form.format(host=served[1], path=path) for path in (root, "list.txt")]
    reports = [f"--report={tmp_path}/r.{kind}" for kind in ("json", "html")]
    words = ["imageset", "--workers=1", "--resume", *reports]
    said = cli(*words, "--on-error=stop", *urls, tmp_path / "out", status=1, env=DIRECT).stderr
    assert_no_secret(tmp_path, said)
    renewed = [url.replace("SECRET", "SECRET2") for url in urls]
    assert_no_secret(tmp_path, cli(*words, *renewed, tmp_path / "out", env=DIRECT).stderr)
    assert manifest(tmp_path / "out")["written"] == 11


@pytest.mark.parametrize("form", FORMS + BROKEN_FORMS)
def test_every_place_that_a_url_may_be_given(served, tmp_path, form):
    images, out = served[0], tmp_path / "out"
    url, quick = functools.partial(form.format, host=served[1]), "--retry-seconds=0.1"
    for words in [
        ("imageset", quick, url(path="deny"), images.list, out),
        ("imageset", quick, url(path="none"), images.list, out),
        ("imageset", quick, url(path="none.tar"), out),
        ("imageset", images.root, images.list, url(path="out")),
        ("imageset", f"--resize={url(path='x')}", images.root, out),
        ("verify", out, url(path="x")),
        ("run", url(path="r.toml"), "--root=.", f"--out={out}"),
    ]:
        status, said = status_of(*words, env=DIRECT)
        assert (status > 0, "convert: error:" in said) == (True, True)
        assert_no_secret(tmp_path, said)


def test_a_failing_web_server_is_not_a_missing_file(served, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with retrying_for(0.1):
        root = open_root(f"http://{served[1]}/images")
    assert not root.exists(b"none.jpg")
    with pytest.raises(ConvertError, match=r"cannot reach .*broken\.jpg: 500"):
        root.exists(b"broken.jpg")


def test_urls_among_a_lists_names(photos, tmp_path):
    with open(photos.list, "a") as file:
        file.write(
            "https://me:SECRET@example.org/a.jpg 0\nhttps://example.org/b?sig=SECRET.jpg 0\n"
        )
    (out := tmp_path / "made").mkdir()
    result = convert.convert_imageset(Job(photos.root, photos.list, out / "db", workers=1))
    assert result.skipped == 2
    assert_no_secret(out, str(result))


def test_the_api_and_an_older_manifest(photos, tmp_path):
    with pytest.raises(ConvertError) as caught:
        Job(photos.root, None, "out", cluster=["ray://SECRET@head"])
    convert.convert_imageset(Job(photos.root, photos.list, tmp_path / "db", workers=1))
    content = as_first_release(manifest(tmp_path / "db"))
    content["settings"]["root"] = "http://SECRET@host/images"
    (tmp_path / "db/manifest.json").write_text(json.dumps(content))
    shown = [cli("inspect", *flags, tmp_path / "db").stdout for flags in ([], ["--json"])]
    assert "SECRET" not in "".join([str(caught.value), *shown])


PIECE = st.text("aZ09-_.~%+=&!$*,;:@", max_size=6)


@given(PIECE, PIECE, st.sampled_from(["", "u:", "u:p/", "u:p?", "u:p#", "u:p "]), PIECE)
def test_any_user_part_and_query(before, after, start, key):
    url = f"s3://{start}{before}SECRET{after}@host:9000/a/b.tar?{key}SECRET{after}"
    shown = text.without_secrets(f"cannot read {url}: it is gone.")
    assert "SECRET" not in shown
    assert shown.endswith(": it is gone.")
    assert text.without_secrets(shown) == shown


@pytest.mark.parametrize(
    "words",
    [
        "s3://bucket/icon@2x.png",
        "http://host:8080/a@b",
        "http://[::1]:80/a@b",
        "there is no file s3://bucket/a#1.jpg. Is ROOT right? If so, a=b",
        "cannot reach s3://bucket: ask me@example.org",
        "what?.jpg",
    ],
)
def test_words_without_a_secret_stay(words):
    assert text.without_secrets(words) == words
