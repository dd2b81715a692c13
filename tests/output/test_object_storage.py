"""OUT as an s3:// URL, against SeaweedFS."""

import itertools
import json
import os
import random
import re
import signal
import threading
import time
import uuid
from dataclasses import replace

import pytest
from faults import started, until
from seaweed import BUCKET, DOWN, LOST
from seaweed import s3 as s3
from seaweed import s3_server as s3_server
from support import cli, make_set, needs_module

import convert
from convert import ConvertError, Job
from convert.catalog import FORMATS
from convert.commands import inspect
from convert.commands.verify import verify_one
from convert.dataset import named
from convert.output.lease import Lease
from convert.storage import s3 as storage
from convert.storage.url import connect
from convert.system.threads import in_parallel


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    images = make_set(tmp_path_factory.mktemp("images"), 24, size=(32, 32))
    (images.root / images.names[1]).unlink()
    return images


@pytest.fixture
def job(images, tmp_path, s3):
    out = f"s3://{BUCKET}/{uuid.uuid4().hex}/out"
    options = {"workers": 1, "shards": 3, "retry_seconds": 0.1, "scratch": tmp_path / "scratch"}
    return Job(images.root, images.list, out, **options)


def run(job, **changes):
    return convert.convert_imageset(replace(job, **changes))


def objects(s3, job):
    """All in and beside OUT."""
    top = job.out.removeprefix("s3://").rpartition("/")[0] + "/"
    names = [name for name in s3.client.find(top) if name.startswith(top) and name[-1] != "/"]
    return {name.removeprefix(top): s3.client.cat_file(name) for name in names}


def faults(url, decode=False):
    return [
        line for one in named.datasets(url) for line in verify_one(one, decode, 1, False).faults
    ]


def fail(s3, job, method, part, **changes):
    """A run that ends because the server keeps failing such requests."""
    s3.fault = lambda verb, path: DOWN if verb == method and part in path else None
    with pytest.raises(ConvertError, match=r"cannot \w+ s3://.*Check the storage") as caught:
        run(job, **changes)
    s3.fault = lambda *_: None
    return caught.value


def assert_equals_a_local_run(s3, job, local):
    run(job, out=local)
    files = {f"out/{p.relative_to(local)}": p for p in local.rglob("*") if p.is_file()}
    found = objects(s3, job)
    assert found.keys() == files.keys()
    for name in ("out/manifest.json", "out/skipped.tsv"):
        assert found[name] == files[name].read_bytes()
    assert faults(job.out, decode=True) == []


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize("info", FORMATS.values(), ids=FORMATS)
def test_every_format_goes_on_from_an_empty_disk(s3, job, tmp_path, info):
    if info.package:
        needs_module(info.package, f"pip install {info.package}")
    shards = 2 if info.has_shards else None
    job = replace(job, to=info.name, shards=shards, split={"train": 0.5, "val": 0.5})
    job = replace(job, split_stable=False)
    error = fail(s3, job, "PUT", "/work/00001/checkpoint")
    assert "--resume" in error.__notes__[0]
    assert "out/manifest.json" not in objects(s3, job)
    assert run(job, resume=True, scratch=tmp_path / "other").resumed == (6 if shards else 12)
    assert not list((tmp_path / "other").iterdir())
    assert_equals_a_local_run(s3, job, tmp_path / "local")
    facts = [
        inspect.gather_one(one, False)
        for at in (job.out, tmp_path / "local")
        for one in named.datasets(at)
    ]
    assert facts[0] == facts[1]


def test_a_kill_and_another_machine(s3, job, tmp_path):
    words = ["imageset", "--workers=1", "--shards=3", "--retry-seconds=1", job.root, job.list_file]
    (tmp_path / "temporary").mkdir()
    with started(*words, job.out, env=os.environ | {"TMPDIR": f"{tmp_path}/temporary"}) as process:
        s3.fault = lambda verb, path: (
            (os.killpg(process.pid, signal.SIGKILL) or DOWN) if "out/shard-00002" in path else None
        )
        assert process.wait() == -signal.SIGKILL
    assert len(list((tmp_path / "temporary").rglob("data.mdb"))) == 1
    uploaded = []
    s3.fault = lambda verb, path: uploaded.append(path) if verb == "PUT" else None
    assert run(job, resume=True).resumed == 16
    assert [path.split("/")[-2] for path in uploaded if path.endswith("data.mdb")] == [
        "shard-00002"
    ]
    assert [path for path in uploaded if "/out/" in path][-1].endswith("/manifest.json")
    assert_equals_a_local_run(s3, job, tmp_path / "local")


def test_one_shard_converts_while_another_uploads_and_no_more(s3, job):
    counts = []

    def stores():
        return len(list(job.scratch.glob("*/work/*/*/store")))

    def watch(verb, path):
        if verb == "PUT" and path.endswith("data.mdb"):
            if not counts:
                until(lambda: stores() > 1)
            counts.append(stores())

    s3.fault = watch
    run(job, shards=8)
    assert (len(counts), max(counts)) == (8, 2)


def test_failing_requests_and_lost_answers(s3, job, tmp_path):
    s3.fail_each_once()
    run(job, retry_seconds=30, shards=None, mean=tmp_path / "mean")
    s3.fault = lambda *_: None
    assert objects(s3, job)["out/mean.binaryproto"] == (tmp_path / "mean").read_bytes()
    (tmp_path / "mean").unlink()
    assert_equals_a_local_run(
        s3, replace(job, shards=None, mean=tmp_path / "mean"), tmp_path / "db"
    )


def test_a_complete_dataset(s3, job, tmp_path):
    run(job, report=[tmp_path / "r.json", tmp_path / "r.html"])
    assert json.loads((tmp_path / "r.json").read_text())["out"] == job.out
    assert job.out in (tmp_path / "r.html").read_text()
    before = objects(s3, job)
    assert run(job, resume=True).resumed == 24
    with pytest.raises(ConvertError, match="Add --overwrite to replace it"):
        run(job)
    with pytest.raises(ConvertError, match="--gray was false and is now true"):
        run(job, resume=True, gray=True)
    with pytest.raises(ConvertError, match="not a dataset"):
        run(job, out=f"{job.out}/shard-00001", overwrite=True)
    assert objects(s3, job) == before
    s3.client.rm_file(f"{job.out}/shard-00001/data.mdb")
    with pytest.raises(ConvertError, match=f"{job.out}/shard-00001 is damaged: .* is missing"):
        run(job, resume=True)


def test_overwrite_keeps_the_old_until_the_new_is_complete(s3, job, tmp_path):
    run(job)
    old, new = objects(s3, job), replace(job, shards=2, gray=True)
    fail(s3, new, "PUT", "/skipped.tsv", overwrite=True)
    fail(s3, new, "PUT", "/replaced", resume=True)
    assert old.items() <= objects(s3, job).items()
    last = f"{job.out.partition(BUCKET)[2]}/manifest.json"
    fail(s3, new, "PUT", last, resume=True, scratch=tmp_path / "second")
    assert faults(f"{job.out}.partial/out") == []
    assert "out/manifest.json" not in objects(s3, job)
    assert run(new, resume=True, scratch=tmp_path / "third").resumed == 24
    assert_equals_a_local_run(s3, new, tmp_path / "local")


def test_a_second_overwrite_first_completes_an_interrupted_swap(s3, job, tmp_path):
    run(job)
    new = replace(job, shards=2, gray=True)
    fail(s3, new, "DELETE", "/out/shard-00002/", overwrite=True)
    with pytest.raises(ConvertError, match="the file is missing"):
        run(job, overwrite=True, on_error="stop")
    assert_equals_a_local_run(s3, new, tmp_path / "local")


def test_staged_shards_without_a_manifest_are_not_dropped_during_a_swap(s3, job, tmp_path):
    run(job)
    new = replace(job, shards=2, gray=True)
    fail(s3, new, "DELETE", "/out/shard-00002/", overwrite=True)
    s3.client.rm_file(f"{job.out}.partial/out/manifest.json")
    with pytest.raises(ConvertError, match="Run that command with --resume"):
        run(job, overwrite=True)
    assert run(new, resume=True).resumed == 24
    assert_equals_a_local_run(s3, new, tmp_path / "local")


def test_overwrite_keeps_the_objects_that_the_user_added(s3, job, tmp_path):
    run(job)
    added = ["LICENSE", "model.pth.tar", "shard-00001/notes", "README.md"]
    for name in added:
        s3.client.pipe_file(f"{job.out}/{name}", name.encode())
    run(new := replace(job, to="webdataset"), overwrite=True)
    for name in added:
        kept = f"{job.out}/{name}".replace("README.md", "README.md.old")
        assert s3.client.cat_file(kept) == name.encode()
        s3.client.rm_file(kept)
    assert_equals_a_local_run(s3, new, tmp_path / "local")


def test_a_run_that_loses_its_lease_in_the_swap_deletes_nothing_more(s3, job):
    run(job, shards=6)
    deleted = []

    def take_over(verb, path):
        if verb == "DELETE" and "/out/shard-" in path:
            deleted.append(path)
            s3.client.pipe_file(f"{job.out}.partial/convert.lock", b"theirs")

    s3.fault = take_over
    with pytest.raises(ConvertError, match=r"another run has taken .* over"):
        run(job, shards=None, overwrite=True)
    assert len(deleted) == 1


def test_unfinished_work_is_resumed_or_replaced_only_when_asked(s3, job, tmp_path):
    fail(s3, job, "PUT", "/out/manifest.json")
    with pytest.raises(ConvertError, match="Add --resume to go on"):
        run(job)
    with pytest.raises(ConvertError, match="is unfinished"):
        faults(job.out)
    s3.client.pipe_file(notes := f"{job.out}/notes", b"mine")
    before = objects(s3, job)
    for flag, refusal in (("resume", "notes is in the way"), ("overwrite", "not a dataset")):
        with pytest.raises(ConvertError, match=refusal):
            run(job, **{flag: True})
    assert objects(s3, job) == before
    s3.client.rm_file(notes)
    run(job, shards=2, overwrite=True)
    assert_equals_a_local_run(s3, replace(job, shards=2), tmp_path / "local")


def test_what_was_lost_or_damaged_is_converted_again(s3, job, tmp_path):
    fail(s3, job, "PUT", "/out/manifest.json")
    s3.client.rm_file(f"{job.out}/shard-00000/data.mdb")
    s3.client.pipe_file(f"{job.out}.partial/work/00002/checkpoint", b"{}")
    s3.fault = lambda verb, path: DOWN if verb == "DELETE" and "job.json" in path else None
    result = run(job, resume=True)
    assert result.resumed == 8
    assert sum("converted again" in warning for warning in result.warnings) == 2
    assert "is complete, but" in result.warnings[-1]
    s3.fault = lambda *_: None
    assert run(job, resume=True).resumed == 24
    assert_equals_a_local_run(s3, job, tmp_path / "local")


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("out/photo.jpg", "not a dataset"),
        ("out/manifest.json", "not a dataset"),
        ("out", "is an object"),
        ("out.partial/out/photo.jpg", "is not ours"),
    ],
)
def test_what_is_no_dataset_is_never_deleted(s3, job, name, refusal):
    s3.client.pipe_file(job.out.removesuffix("out") + name, b"{}")
    with pytest.raises(ConvertError, match=refusal):
        run(job, overwrite=True)
    assert objects(s3, job) == {name: b"{}"}
    assert not list(job.scratch.iterdir())


def test_nor_is_an_input_or_another_dataset(s3, job):
    run(job)
    s3.client.pipe_file(f"{job.out}/inner/manifest.json", b'{"made_by": "convert"}')
    with pytest.raises(ConvertError, match=f"would delete {job.out}/inner, inside it"):
        run(job, overwrite=True)
    path = job.out.removeprefix("s3://")
    for url in (job.out, f"s3a://{path}", f"simplecache::{job.out}", f"http://localhost/{path}"):
        with pytest.raises(ConvertError, match="would delete the input"):
            run(job, overwrite=True, list_file=f"{url}/list.txt")


def test_an_object_that_appears_during_the_run_stays(s3, job):
    def intrude(verb, path):
        if verb == "PUT" and path.endswith("00001/data.mdb"):
            s3.fault = lambda *_: None
            s3.client.pipe_file(BUCKET + path, b"theirs")

    s3.fault = intrude
    with pytest.raises(ConvertError, match=r"00001/data\.mdb is in the way"):
        run(job)
    assert objects(s3, job)["out/shard-00001/data.mdb"] == b"theirs"


def test_two_runs_at_once(s3, job):
    place = storage.Prefix(f"{job.out}.partial", 0.1)
    (first := Lease(place, "out", 2)).acquire()
    with pytest.raises(ConvertError, match="another run is writing"):
        run(job, overwrite=True)
    first.release()

    def take_over(verb, path):
        if verb == "PUT" and path.endswith("00000/checkpoint"):
            s3.client.pipe_file(f"{place.url}/convert.lock", b"theirs")

    s3.fault = take_over
    with pytest.raises(ConvertError, match=r"another run has taken .* over"):
        run(job)
    found = objects(s3, job)
    assert found["out.partial/convert.lock"] == b"theirs"
    assert "out/shard-00001/data.mdb" not in found


def test_of_runs_that_start_together_one_gets_the_lock(s3, job):
    leases = [Lease(storage.Prefix(job.out, 5), "out", 2) for _ in range(2)]
    together, writes = threading.Barrier(2), itertools.count()

    def hold(verb, path):
        if verb == "PUT" and next(writes) < 2:
            together.wait(60)

    def acquire(lease):
        try:
            lease.acquire()
        except ConvertError:
            return None
        return lease

    s3.fault = hold
    (winner,) = filter(None, in_parallel(acquire, leases))
    winner.release()


def test_no_try_at_a_write_passes_the_fence(s3, job):
    tries = []

    def fence():
        if tries:
            raise ConvertError("taken over")

    s3.fault = lambda verb, path: tries.append(verb) or (503, "SlowDown")
    with pytest.raises(ConvertError, match="taken over"):
        storage.Prefix(job.out, 5, fence).write("a", b"content")
    assert tries == ["PUT"]


@pytest.mark.parametrize("fault", [LOST, (503, "SlowDown"), (400, "XAmzContentSHA256Mismatch")])
def test_large_objects_go_in_parts(s3, job, tmp_path, monkeypatch, fault):
    (file := tmp_path / "large").write_bytes(content := random.Random(0).randbytes(11 << 20))
    monkeypatch.setattr(storage, "_UPLOADED_PART", 5 << 20)
    place, key = storage.Prefix(job.out, 5), job.out.removeprefix(f"s3://{BUCKET}/") + "/a"
    s3.client.call_s3("create_multipart_upload", Bucket=BUCKET, Key=key)
    sent = []

    def second_part_fails_once(verb, path):
        sent.extend(re.findall(r"partNumber=(\d)", path))
        return fault if "partNumber=2" in path and sent.count("2") == 1 else None

    s3.fault = second_part_fails_once
    etag = place.upload("a", file, {"run": "1"}, replace=False)
    assert (sorted(sent), dict(place.objects())["a"].version) == (list("1223"), etag.strip('"'))
    assert place.head("a").metadata == {"run": "1"}
    with pytest.raises(storage.ConflictError):
        place.upload("a", file, {}, replace=False)
    assert not s3.client.call_s3("list_multipart_uploads", Bucket=BUCKET, Prefix=key).get("Uploads")
    monkeypatch.setattr(storage, "_COPIED_PART", 6 << 20)
    (place / "copy").copy("a", place, len(content))
    assert place.read("copy/a") == content


def test_a_lost_answer_to_the_last_step_of_an_upload_costs_nothing(s3, job, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_UPLOADED_PART", 5 << 20)
    answers = [LOST]
    s3.fault = lambda verb, path: (
        verb == "POST" and "uploadId" in path and answers and answers.pop()
    )
    assert run(job, shards=1, resize=400, retry_seconds=5).written == 23
    assert (answers, faults(job.out)) == ([], [])


def test_a_slow_copy_is_waited_for_longer_than_other_requests(s3, job, monkeypatch):
    import s3fs

    storage.Prefix(job.out, 5).write("a", b"content")
    monkeypatch.setattr(s3fs.S3FileSystem, "read_timeout", 0.2)
    s3fs.S3FileSystem.clear_instance_cache()
    s3.fault, place = lambda verb, path: time.sleep(0.5), storage.Prefix(job.out, 0)
    place.copy("b", place, 7, "a")
    with pytest.raises(ConvertError, match="cannot read"):
        place.read("b")
    s3.fault = lambda *_: None
    monkeypatch.undo()
    s3fs.S3FileSystem.clear_instance_cache()
    assert storage.Prefix(job.out, 5).read("b") == b"content"


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"out": f"s3://{BUCKET}"}, "Name a folder in a bucket"),
        ({"out": f"s3://me:SECRET@{BUCKET}/a"}, f"OUT is s3://{BUCKET}/a. Name a folder"),
        ({"out": "s3://no-such-bucket/out"}, "bucket does not exist"),
        ({"root": f"s3://{BUCKET}", "list_file": None}, "inside ROOT"),
    ],
)
def test_what_cannot_work_is_refused_first(s3, job, changes, refusal):
    with pytest.raises(ConvertError, match=refusal):
        run(job, **changes)
    assert objects(s3, job) == {}


def test_inspect_and_verify_a_recipes_folder(s3, job):
    top = job.out.removesuffix("/out")
    run(job, out=f"{top}/train")
    run(job, out=f"{top}/val", shards=None)
    found = json.loads(cli("inspect", "--json", top).stdout)["datasets"]
    assert {name: facts["shards"] for name, facts in found.items()} == {"train": 3, "val": 1}
    stored = s3.client.cat_file(shard := f"{top}/train/shard-00001/data.mdb")
    s3.client.pipe_file(shard, stored.replace(b"00000009_", b"00000009-"))
    s3.client.rm_file(f"{top}/train/shard-00002/data.mdb")
    result = convert.verify(top)
    assert (bool(result), result.records) == (False, 46)
    blamed = [line.partition(": ")[0] for line in result.faults]
    assert blamed == [f"{top}/train/shard-00001", f"{top}/train/shard-00002"]
    assert faults(f"{top}/train/shard-00000") == []
    s3.fault = lambda verb, path: (403, "AccessDenied") if path.endswith(".mdb") else None
    with pytest.raises(ConvertError, match="Check the credentials"):
        faults(top)


@pytest.mark.parametrize(("to", "shards"), [("webdataset", 3), ("tfrecord", 3), ("lmdb", None)])
@pytest.mark.parametrize("failing", [None, "/work/", "/out/skipped.tsv", "/out/manifest.json"])
def test_a_dataset_grows_in_place(s3, job, images, tmp_path, to, shards, failing):
    lines = images.list.read_text().splitlines(keepends=True)
    (first := tmp_path / "first.txt").write_text("".join(lines[:18]))
    job = replace(job, to=to, shards=shards, split={"train": 0.5, "val": 0.5})
    run(job, list_file=first)
    before, touched = objects(s3, job), []
    if failing:
        fail(
            s3, job, "PUT", failing if "work" in failing else job.out[-8:-4] + failing, append=True
        )
        assert to == "lmdb" or faults(job.out) == []
    s3.fault = lambda verb, path: touched.append(path) if verb in ("PUT", "GET") else None
    assert run(job, append=True, resume=True, scratch=tmp_path / "other").written == 23
    kept = [name for name in before if name.endswith(".tar")]
    assert not [path for path in touched if path.endswith(tuple(kept))]
    assert faults(job.out, decode=True) == []
    run(job, list_file=first, out=tmp_path / "local")
    run(job, append=True, out=tmp_path / "local")
    local = (
        p.relative_to(tmp_path / "local") for p in (tmp_path / "local").rglob("*") if p.is_file()
    )
    assert objects(s3, job).keys() == {f"out/{path}" for path in local}


def test_a_store_that_matches_only_a_bare_etag_as_ceph_does(s3, job):
    s3.quirk = lambda _, __, headers: (
        '"' in headers.get("If-Match", "") and (412, "PreconditionFailed")
    )
    lease = Lease(storage.Prefix(f"{job.out}.partial", 1), "out", 1)
    lease.acquire()
    lease.renew()
    lease.release()
    assert run(job).written == run(job, overwrite=True).written == 23
    assert faults(job.out) == []


@pytest.mark.parametrize(
    ("header", "answer", "said"),
    [
        ("If-None-Match", (501, "NotImplemented"), "lacks conditional writes"),
        ("If-None-Match", (412, "PreconditionFailed"), "refuses each conditional write"),
        ("If-None-Match", (403, "SignatureDoesNotMatch"), "CHECKSUM_CALCULATION=when_required"),
        ("x-amz-copy-source", (501, "NotImplemented"), "or copies"),
    ],
)
def test_what_a_store_lacks_is_named_before_any_shard(s3, job, header, answer, said):
    run(job)
    before = objects(s3, job)
    s3.quirk = lambda _, __, headers: header in headers and answer
    with pytest.raises(ConvertError, match=said):
        run(job, overwrite=True)
    assert {name: own for name, own in objects(s3, job).items() if "job.json" not in name} == before


def test_a_policy_that_allows_only_what_is_under_out(s3, job):
    own = f"prefix={job.out.split('/', 3)[3]}"
    s3.quirk = lambda _, path, __: (
        ("list-type" in path and f"{own}/" not in path and f"{own}.partial/" not in path)
        and (403, "AccessDenied")
    )
    assert run(job).written == run(job, overwrite=True).written == 23


def test_a_store_that_refuses_a_missing_object_as_aws_may(s3, job):
    s3.missing = 403
    assert run(job).written == 23
    assert faults(job.out) == []


def test_a_lock_that_goes_as_it_is_taken_over_is_a_404_on_aws(s3, job):
    s3.client.pipe_file(lock := f"{job.out}.partial/convert.lock", b"")

    def release(_, __, headers):
        if "If-Match" in headers:
            s3.quirk = lambda *_: None
            s3.client.rm_file(lock)
            return 404, "NoSuchKey"

    s3.client.setxattr(lock, holder="dead")
    s3.quirk, lease = release, Lease(storage.Prefix(f"{job.out}.partial", 1), "out", 1)
    lease.dead_holder = "dead"
    lease.acquire()
    assert lease.is_held
    lease.release()


def test_the_lock_is_not_written_for_each_shard_which_r2_would_refuse(s3, job):
    writes = []

    def as_r2(verb, path):
        if verb == "PUT" and path.endswith("convert.lock"):
            writes.append(time.monotonic())
            return len(writes) > 1 and writes[-1] - writes[-2] < 1 and (429, "TooManyRequests")

    s3.fault = as_r2
    assert run(job, shards=8, retry_seconds=30).written == 23
    assert all(later - earlier > 4 for earlier, later in itertools.pairwise(writes))


def test_a_copy_may_take_longer_than_any_other_request(s3, job, monkeypatch):
    import s3fs

    run(job := replace(job, shards=None))
    monkeypatch.setattr(s3fs.S3FileSystem, "read_timeout", 2)  # It is 15.
    s3fs.S3FileSystem.clear_instance_cache()
    copies = []

    def delay(_, path, headers):
        if "x-amz-copy-source" in headers and path.endswith("data.mdb"):
            copies.append(time.sleep(2.5))

    s3.quirk = delay
    try:
        assert run(job, overwrite=True, retry_seconds=30).written == 23
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
    assert len(copies) == 1


@pytest.mark.exhaustive(after=1)
@pytest.mark.parametrize("hangs", [False, True], ids=["failing", "hanging"])
def test_one_ctrl_c_ends_a_run_whose_store_has_gone(s3, job, tmp_path, hangs):
    gone, ended = threading.Event(), threading.Event()

    def fault(verb, path):
        if gone.is_set() or (verb == "PUT" and "/out/shard-00001" in path):
            gone.set()
            ended.wait(300 * hangs)
            return DOWN

    flags = "--workers=1", "--shards=3", "--retry-seconds=999", f"--scratch={job.scratch}"
    s3.fault = fault
    with started("imageset", *flags, job.root, job.list_file, job.out) as process:
        until(gone.is_set)
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    ended.set()
    s3.fault = lambda *_: None
    assert (process.returncode, "--resume" in said) == (130, True)
    assert run(job, resume=True).resumed >= 8
    assert faults(job.out) == []


def test_a_job_array_with_no_shared_disk(s3, job, tmp_path):
    job = replace(job, shards=None, shard_size=6, split={"train": 0.5, "val": 0.5})
    job = replace(job, to="webdataset", split_stable=False)
    for number in (3, 0):
        assert not run(job, only_shard=number, scratch=tmp_path / str(number)).complete
        assert not list((tmp_path / str(number)).iterdir())
    assert run(job, only_shard=0).resumed == 6
    fail(s3, job, "PUT", "/out/train-000001.tar", only_shard=1, scratch=tmp_path / "lost")
    assert run(job, resume=True).resumed == 12
    assert_equals_a_local_run(s3, job, tmp_path / "local")
    assert run(job, only_shard=1).complete


@pytest.mark.parametrize("rival", ["convert.lock", "job.json"])
def test_a_job_of_an_array_stops_once_another_run_has_the_work(s3, job, rival):
    def take_over(verb, path):
        if verb == "HEAD" and path.endswith("data.mdb"):
            s3.client.pipe_file(f"{job.out}.partial/{rival}", b"theirs")

    s3.fault = take_over
    with pytest.raises(ConvertError, match=r"another run has taken .* over"):
        run(job, only_shard=1)
    assert "out/shard-00001/data.mdb" not in objects(s3, job)


def test_a_dry_run_times_the_upload_and_leaves_nothing(s3, job):
    job.scratch.mkdir()
    s3.fault = lambda verb, _: time.sleep(1) if verb == "PUT" else None
    forecast = convert.dry_run(replace(job, shards=12))
    assert forecast.seconds > 6  # Two shards are uploaded at a time.
    assert (objects(s3, job), list(job.scratch.iterdir())) == ({}, [])
    s3.fault = lambda verb, _: (403, "AccessDenied") if verb == "PUT" else None
    with pytest.raises(ConvertError, match="Check the credentials"):
        convert.dry_run(job)


def test_the_users_settings_for_the_client_stay(s3, monkeypatch):
    import fsspec

    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"read_timeout": 77}})
    settings = connect("s3://tests/a", read_timeout=900)[0].config_kwargs
    assert (settings["read_timeout"], settings["max_pool_connections"]) == (77, 128)


def test_the_line_for_tensorflow_first_copies_the_dataset(s3, job, tmp_path, monkeypatch):
    line = run(job, to="tfrecord")._load_with
    monkeypatch.chdir(tmp_path)
    exec(line.partition("import tensorflow_datasets")[0].rstrip("; "), {})
    assert "builder_from_directory('out')" in line
    assert convert.verify("out").records == 23
