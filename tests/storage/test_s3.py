"""Object storage as the source, against SeaweedFS."""

import random
import shutil
from dataclasses import replace

import pytest
from seaweed import BUCKET, DOWN
from seaweed import s3 as s3
from seaweed import s3_server as s3_server
from support import make_set, records, skipped_rows

import convert
from convert import ConvertError, Job
from convert.storage import url
from convert.storage.locations import open_root
from convert.storage.stream import RetryingFile

TOP = f"s3://{BUCKET}/photos"


@pytest.fixture(scope="module")
def expected(s3_server, tmp_path_factory):
    images = make_set(folder := tmp_path_factory.mktemp("photos"), 30)
    (images.root / images.names[20]).unlink()
    shutil.make_archive(folder / "images", "gztar", folder, "images")
    s3_server.client.put(f"{folder}/", f"{TOP}/", recursive=True)
    job = Job(images.root, images.list, folder / "expected", resize=16, shuffle=True, workers=1)
    convert.convert_imageset(job)
    return job


@pytest.fixture
def job(s3, expected, tmp_path):
    paths = {"root": f"{TOP}/images", "list_file": f"{TOP}/list.txt", "out": tmp_path / "db"}
    return replace(expected, **paths, retry_seconds=0.1)


@pytest.fixture
def sign_in(s3, monkeypatch):
    def with_keys(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        s3.client.clear_instance_cache()

    yield with_keys
    s3.client.clear_instance_cache()


def run(job, **changes):
    return convert.convert_imageset(replace(job, **changes))


@pytest.mark.parametrize("root", ["images", "images/", "images.tar.gz/images"])
def test_records_equal_the_local_ones(job, expected, root):
    run(job, root=f"{TOP}/{root}")
    assert records(job.out) == records(expected.out)
    assert [row[:3] for row in skipped_rows(job.out)] == [r[:3] for r in skipped_rows(expected.out)]


def test_class_folders(job):
    assert run(job, list_file=None).written == 29
    assert (job.out / "labels.txt").read_text().split() == ["c0", "c1", "c2"]


def test_a_wrong_root_and_wrong_keys_are_told_apart(job, expected, sign_in):
    with pytest.raises(ConvertError, match=f"there is no file {TOP}/other/c0/00000.jpg"):
        run(job, root=f"{TOP}/other")
    sign_in(AWS_SECRET_ACCESS_KEY="wrong")
    with pytest.raises(ConvertError, match=f"cannot reach {TOP}/images/c0/00000.jpg.*signature"):
        run(job, list_file=expected.list_file)


def test_failing_requests_and_broken_connections_are_tried_again(s3, job, expected):
    s3.fail_each_once()
    run(job, retry_seconds=30)
    assert records(job.out) == records(expected.out)


@pytest.mark.parametrize(
    "fault", [(403, "InvalidObjectState"), (400, "ExpiredToken"), (404, "NoSuchBucket")], ids=str
)
def test_a_fault_of_the_storage_is_never_a_skipped_image(s3, job, expected, fault):
    s3.fault = lambda verb, path: fault if verb == "GET" and "00017" in path else None
    with pytest.raises(ConvertError, match=rf"00017\.jpg failed .* {fault[1]}\. .* credentials"):
        run(job)
    s3.fault = lambda *_: None
    assert run(job, resume=True).skipped == 1
    assert records(job.out) == records(expected.out)


def test_the_permission_to_read_is_enough(s3, job, expected, tmp_path):
    """Without that to list, S3 refuses every object that is not there. SeaweedFS does not."""
    there = {f"/photos/images/{p.parent.name}/{p.name}" for p in expected.root.glob("*/*")}
    s3.fault = lambda verb, path: None if path in there else (403, "AccessDenied")
    lines = expected.list_file.read_text().splitlines(keepends=True)
    (tmp_path / "list.txt").write_text("".join(lines[:20]))
    assert run(job, list_file=tmp_path / "list.txt").written == 20
    with pytest.raises(ConvertError, match="a missing object is refused too"):
        run(job, list_file=expected.list_file, overwrite=True)
    with pytest.raises(ConvertError, match="Either ROOT is wrong, or the credentials"):
        run(job, root=f"{TOP}/other", list_file=expected.list_file, overwrite=True)


def test_the_listing_comes_a_page_at_a_time(s3):
    objects = {f"{BUCKET}/many/{number:04d}": b"" for number in range(1001)}
    s3.client.pipe(objects, batch_size=16)  # All at once would overflow the proxy's backlog.
    pages = []
    s3.fault = lambda verb, path: DOWN if pages.append(path) or len(pages) == 2 else None
    names = open_root(f"s3://{BUCKET}/many").names()
    assert (next(names), len(pages)) == (b"0000", 1)
    assert list(names) == [b"%04d" % number for number in range(1, 1001)]
    assert len(pages) == 3


def test_opening_an_object_takes_one_request(s3):
    s3.client.pipe_file(name := f"s3://{BUCKET}/opened", b"a.jpg 0")
    verbs = []
    s3.fault = lambda verb, _: verbs.append(verb)
    RetryingFile(name, 30).close()
    assert verbs == ["HEAD"]


def test_an_object_that_is_replaced_while_it_is_read(s3, monkeypatch):
    monkeypatch.setattr(url, "_BLOCK_BYTES", 1000)
    s3.client.pipe_file(name := f"s3://{BUCKET}/replaced", random.Random(0).randbytes(9000))
    with RetryingFile(name, 30) as file:
        assert len(file.read(10)) == 10
        s3.client.pipe_file(name, bytes(9000))
        file.seek(5000)
        with pytest.raises(ConvertError, match="written or replaced while it was read"):
            file.read(10)
